"""The one thread that opens the archive.

DuckDB's lock on the file belongs to the process, and closing any connection frees it for all. With
one thread, no page can unlock the file under another, and the event loop never waits for the disk.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import TypeVar

import duckdb
from duckdb import DuckDBPyConnection

from tapeduck.store.archive import Archive
from tapeduck.store.ingest import coordination

T = TypeVar("T")

_RESPITE_SECONDS = 30.0


class Reader:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.lag: str | None = None
        """Why recent calls may be missing."""
        self._next_try = 0.0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="archive")

    async def read(self, work: Callable[[Archive], T]) -> T:
        """Runs the work on an archive that has caught up. If the visitor leaves, its query is stopped."""
        opening = _Opening(self.archive)

        def caught_up() -> T:
            self._catch_up()
            with opening.kept_open():
                return work(opening)

        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, copy_context().run, caught_up
            )
        except asyncio.CancelledError:
            opening.interrupt()
            raise

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _catch_up(self) -> None:
        """A stuck archiver takes seconds to give up on, so not every page waits for it."""
        archive = self.archive
        if archive.folder.exists() and time.monotonic() >= self._next_try:
            self.lag = coordination.catch_up(archive.folder, archive.settings, archive.linking)
            self._next_try = time.monotonic() + _RESPITE_SECONDS if self.lag else 0.0


class _Opening(Archive):
    """The archive for one page, whose query another thread can stop."""

    def __init__(self, archive: Archive) -> None:
        super().__init__(archive.folder.root, archive.settings)
        self._connection: DuckDBPyConnection | None = None

    @contextmanager
    def connect(self) -> Iterator[DuckDBPyConnection]:
        with super().connect() as self._connection:
            yield self._connection

    def interrupt(self) -> None:
        if self._connection is not None:
            with suppress(duckdb.ConnectionException):  # it has just been closed
                self._connection.interrupt()
