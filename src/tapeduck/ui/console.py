"""Running a visitor's SQL, each query in a process of its own. `confined.py` is that process."""

import asyncio
import signal
import sys
from contextlib import suppress

import msgspec

from tapeduck.store.folder import Folder
from tapeduck.ui.confined import OUT_OF_MEMORY, Query, QueryOutcome

_AT_ONCE = 2


class Console:
    def __init__(self, folder: Folder, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        self._places = asyncio.Semaphore(_AT_ONCE)

    async def ask(self, sql: str, *, as_csv: bool) -> QueryOutcome:
        async with self._places:
            status, output = await _run(Query(str(self._folder.root), sql, as_csv, self._seconds))
        if status == 0:
            return msgspec.msgpack.decode(output, type=QueryOutcome)
        if status == -signal.SIGALRM:
            return QueryOutcome(
                error=f"The query was stopped after {self._seconds:g} s. "
                "--sql-timeout allows more, and `tapeduck sql` has no limit."
            )
        return QueryOutcome(
            error=f"The query's process ended with status {status}. Most likely: {OUT_OF_MEMORY}"
        )


async def _run(job: Query) -> tuple[int, bytes]:
    """Its standard input stays open, so that the kernel tells it however we end."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "tapeduck.ui.confined"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    assert child.stdin
    assert child.stdout
    try:
        child.stdin.write(msgspec.json.encode(job) + b"\n")
        output = await child.stdout.read()
        return await child.wait(), output
    finally:
        child.stdin.close()
        with suppress(ProcessLookupError):
            child.kill()
