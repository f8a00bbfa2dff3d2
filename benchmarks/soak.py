"""A bounded soak with kills, cancels, a reader, a renamed folder and erasures: python -m benchmarks.soak

1,000 streams stay open throughout. The first half has the kills, so that the second shows whether
memory grows. It fails unless every call that a client received whole is archived exactly once, in the old
folder or the new, and was not cut short there without that being counted.
"""

import argparse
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
from tapeduck.store.archive import Archive
from tapeduck.store.settings import Retention
from tapeduck.store.upkeep.forget import Subject, forget
from tapeduck.store.upkeep.prune import prune
from tapeduck.store.upkeep.verify import verify
from tests.support.traffic import chat, record, user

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
    def __init__(self, stack: ExitStack, folder: Path, calls: int) -> None:
        self._stack, self._folder, self._calls = stack, folder, calls
        self._gateway, self._port = stack.enter_context(processes.gateway()), processes.free_port()
        self._rng = random.Random(1)
        self.answered, self.events = Tally(), Counter[str]()
        self.peaks = [0.0] * 4
        self.start()

    @property
    def share_done(self) -> float:
        return len(self.answered.call_ids) / self._calls

    def start(self) -> None:
        serve = processes.tapeduck(self._gateway, self._folder, "--workers", 2, port=self._port)
        self.proxy = self._stack.enter_context(serve)

    async def run(self) -> None:
        clients = [self._client(chunks) for chunks in [8] * STREAMS + [0] * PLAIN_CLIENTS]
        await asyncio.wait_for(
            asyncio.gather(self._kill(), self._upkeep(), self._watch(), *clients), LONGEST_SECONDS
        )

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

    async def _upkeep(self) -> None:
        """The two calls that are erased are dated long ago, and no client made them."""
        await self._until(0.55)
        self._folder.rename(self._folder.with_name("old"))
        self._folder.mkdir(exist_ok=True)
        self.events["renames"] += 1
        await self._until(0.6)
        await asyncio.to_thread(self._erase)

    def _erase(self) -> None:
        archive = self.proxy.archive
        record(archive, [chat([user("Forget me")], meta={"user": "ann"}), chat([user("Prune me")])])
        self.events["calls forgotten"] += forget(
            archive, Subject(user="ann"), scrub_leaks=False, wait=60
        ).calls
        self.events["calls pruned"] += prune(archive, Retention(metadata="1d"), wait=60).dropped

    async def _until(self, share: float) -> None:
        while self.share_done < share:
            await asyncio.sleep(0.1)

    async def _watch(self) -> None:
        while (share := self.share_done) < 1:
            with suppress(OSError):
                quarter = int(share * 4)
                self.peaks[quarter] = max(self.peaks[quarter], sum(self.proxy.megabytes()))
            await asyncio.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=CALLS)
    calls, hard = parser.parse_args().calls, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "archive"
        folder.mkdir()
        with ExitStack() as stack:
            soak = Soak(stack, folder, calls)
            reader = subprocess.Popen([sys.executable, "-c", _READER, f"{folder}/archive.duckdb"])
            stack.callback(reader.wait)
            stack.callback(reader.kill)
            uvloop.run(soak.run())
        archives, answered = [Archive(folder.with_name("old")), Archive(folder)], soak.answered.call_ids
        outcomes, counted = [], 0
        for archive in archives:
            archive.catch_up()
            assert list(verify(archive)) == []
            outcomes += archive.query("SELECT call_id, outcome FROM calls").rows
            counted += archive.query("SELECT coalesce(sum(lost_calls), 0) FROM losses").rows[0][0]
    archived = dict(outcomes)
    assert len(archived) == len(outcomes), "a call is archived twice"
    assert archived.keys() >= set(answered), "an answered call is in neither folder"
    broken = sum(archived[call_id] != "ok" for call_id in answered)
    assert broken <= counted, f"{broken} answered calls are not whole, and {counted} losses are counted"
    assert soak.events["calls forgotten"] == soak.events["calls pruned"] == 1
    print(f"{len(answered):,} answered calls in {time.monotonic() - began:.0f} s: none missing, none twice")
    print(f"{broken:,} were in flight at the rename, and {counted:,} losses are counted")
    print(f"Along the way: {dict(soak.events)}\nIn the archives: {dict(Counter(archived.values()))}")
    print("Peak memory of all processes, by quarter:", ", ".join(f"{peak:.0f} MB" for peak in soak.peaks))


if __name__ == "__main__":
    main()
