"""A second process, which does the archive's part of a recorded run.

Loading the proxy and loading the archiver each take longer than a short program does, and Python loads
one module at a time. In two processes they overlap, and no call waits for the archiver's imports.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar, cast

from tapeduck.config import Config
from tapeduck.serve.opening import open_to_calls, refuse_newer_archive
from tapeduck.store.folder import Folder

T = TypeVar("T")


class SecondProcess:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._submitted = 0
        self._results: list[Any] = []
        self.submit(_load_duckdb)

    def open_to_calls(self, config: Config) -> None:
        """It goes on to what the run's end would wait for. If that fails, the end will say why."""
        folder = Folder.at(config.archive)
        if folder.database.exists():
            self.submit(partial(refuse_newer_archive, folder))()
        open_to_calls(folder, config)
        self.submit(partial(_load_archiver, folder))

    def submit(self, work: Callable[[], T]) -> Callable[[], T]:
        """Returns the way to wait for the result.

        If there is no process, or it has failed, that does the work here. So it must be safe to repeat.
        """
        number = self._submitted
        self._submitted += 1
        with suppress(OSError):
            self._pipe.send(work)

        def result() -> T:
            with suppress(EOFError, OSError):
                while len(self._results) <= number:
                    self._results.append(self._pipe.recv())
                return cast(T, self._results[number])
            return work()

        return result


@contextmanager
def second_process(*, is_wanted: bool) -> Iterator[SecondProcess]:
    """Enter it before any thread starts. The process ends when its pipe closes, however this one ends."""
    ours, theirs = Pipe()
    pid = None
    # Once DuckDB is loaded there is little left to gain, and a fork would lack its threads.
    if is_wanted and "duckdb" not in sys.modules:
        with suppress(OSError):
            pid = os.fork()
    if pid == 0:
        ours.close()
        _work(theirs)
    theirs.close()
    try:
        yield SecondProcess(ours)
    finally:
        ours.close()
        if pid is not None:
            with suppress(ChildProcessError):  # where SIGCHLD is ignored
                os.waitpid(pid, 0)


def _work(pipe: Connection) -> NoReturn:
    try:
        gc.set_threshold(400_000)  # as in the archiver's own process
        while True:
            work = pipe.recv()
            pipe.send(work())
    finally:
        os._exit(0)


def _load_duckdb() -> None:
    with import_module("tapeduck.store.db.engine").memory_connection():
        pass


def _load_archiver(folder: Folder) -> None:
    from tapeduck.store.db import database, schema
    from tapeduck.store.ingest import coordination
    from tapeduck.store.pricing import Pricing

    def prepare_database() -> None:
        with coordination.archiver_lock(folder).attempt() as mine:
            if mine and not folder.database.exists():
                database.create(folder.database)
        schema.tables()

    with ThreadPoolExecutor(1) as thread:  # DuckDB lets go of the GIL, so the imports go on meanwhile
        thread.submit(prepare_database)
        for module in ("tapeduck.wiring", "tapeduck.store.ingest.archiver", "tapeduck.diagnose.live"):
            import_module(module)
        Pricing().estimate("gpt-4o", 1, 1)  # which loads the price list
