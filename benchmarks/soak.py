"""A bounded soak with kills, cancels and a reader that holds the file: python -m benchmarks.soak

1,000 streams stay open throughout. The first half has the kills, so that the second shows whether
memory grows. It fails unless every call that a client received whole is in the archive exactly once.
"""

import asyncio
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop

from benchmarks.rig import processes, texts
from benchmarks.rig.load import Connection, Tally
from tapeduck.store.upkeep.verify import verify

CALLS, STREAMS, PLAIN_CLIENTS, LONGEST_SECONDS = 110_000, 1000, 8, 1200
_READER = """
import duckdb, sys, time
while True:
    try:
        with duckdb.connect(sys.argv[1], read_only=True) as db:
            time.sleep(20)
            db.sql("SELECT count(*) FROM messages").fetchall()
        time.sleep(5)
    except duckdb.IOException:
        time.sleep(0.2)
"""


class Soak:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._stack, self._folder = stack, folder
        self._gateway, self._port = stack.enter_context(processes.gateway()), processes.free_port()
        self._rng = random.Random(1)
        self.answered, self.events = Tally(), Counter[str]()
        self.peaks = [0.0] * 4
        self.start()

    @property
    def share_done(self) -> float:
        return len(self.answered.call_ids) / CALLS

    def start(self) -> None:
        serve = processes.tapeduck(self._gateway, self._folder, "--workers", 2, port=self._port)
        self.proxy = self._stack.enter_context(serve)

    async def run(self) -> None:
        clients = [self._client(chunks) for chunks in [8] * STREAMS + [0] * PLAIN_CLIENTS]
        await asyncio.wait_for(asyncio.gather(self._kill(), self._watch(), *clients), LONGEST_SECONDS)

    async def _client(self, chunks: int) -> None:
        requests = texts.streamed() if chunks else texts.small()
        while self.share_done < 1:
            await asyncio.sleep(self._rng.random())
            try:
                async with Connection(self._port) as connection:
                    while self.share_done < 1 and not (chunks and self._rng.random() < 0.05):
                        await connection.call(next(requests), self.answered, chunks, 500)
                        self.answered.chunk_delays.clear()
                        await asyncio.sleep(0 if chunks else 0.005)
                    if chunks:
                        await connection.begin(next(requests), chunks, 500)
                        self.events["cancels"] += 1
            except (OSError, asyncio.IncompleteReadError):
                self.events["tries that met a kill"] += 1

    async def _kill(self) -> None:
        await asyncio.sleep(5)
        while self.share_done < 0.45:
            if self._rng.random() < 0.3:
                self.proxy.process.kill()
                await asyncio.sleep(1)
                await asyncio.to_thread(self.start)
                self.events["kills of serve"] += 1
            elif children := self.proxy.family()[1:]:
                with suppress(ProcessLookupError):
                    os.kill(self._rng.choice(children), signal.SIGKILL)
                    self.events["kills of the archiver or a worker"] += 1
            await asyncio.sleep(self._rng.uniform(3, 8))

    async def _watch(self) -> None:
        while (share := self.share_done) < 1:
            with suppress(OSError):
                quarter = int(share * 4)
                self.peaks[quarter] = max(self.peaks[quarter], sum(self.proxy.megabytes()))
            await asyncio.sleep(0.5)


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            soak = Soak(stack, Path(folder))
            reader = subprocess.Popen([sys.executable, "-c", _READER, f"{folder}/archive.duckdb"])
            stack.callback(reader.wait)
            stack.callback(reader.kill)
            uvloop.run(soak.run())
        archive, answered = soak.proxy.archive, soak.answered.call_ids
        archive.catch_up()
        soak.proxy.check_archived(answered)
        assert list(verify(archive)) == []
        outcomes = dict(archive.query("SELECT outcome, count(*) FROM calls GROUP BY ALL ORDER BY ALL").rows)
    print(f"{len(answered):,} answered calls in {time.monotonic() - began:.0f} s: none lost, none twice")
    print(f"Along the way: {dict(soak.events)}\nIn the archive: {outcomes}")
    print("Peak memory of all processes, by quarter:", ", ".join(f"{peak:.0f} MB" for peak in soak.peaks))


if __name__ == "__main__":
    main()
