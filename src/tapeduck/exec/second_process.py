"""A second process, which does the archive's part of a recorded run.

Loading the proxy and loading the archiver each take longer than a short program does, and Python loads
one module at a time. In two processes they overlap, and no call waits for the archiver's imports.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator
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
    def __init__(self, pipe: Connection, folder: Folder) -> None:
        self._pipe, self._folder = pipe, folder
        self._submitted = 0
        self._results: list[Any] = []
        self._check_format = self.submit(partial(refuse_newer_archive, folder))
        self.submit(_load_archiver)

    def open_to_calls(self, config: Config) -> None:
        """A new archive's file is made meanwhile. If that fails, the run's end will say why."""
        self._check_format()
        open_to_calls(self._folder, config)
        self.submit(partial(_create_database, self._folder))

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
def second_process(folder: Folder, *, is_wanted: bool) -> Iterator[SecondProcess]:
    """Enter it before any thread starts. The process ends when its pipe closes, however this one ends."""
    ours, theirs = Pipe()
    pid = None
    # Once DuckDB is loaded there is little left to gain, and a fork would lack its threads.
    if is_wanted and "duckdb" not in sys.modules:
        gc.freeze()  # or each collection would copy the pages that the two share
        with suppress(OSError):
            pid = os.fork()
    if pid == 0:
        ours.close()
        _work(theirs)
    theirs.close()
    try:
        yield SecondProcess(ours, folder)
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


def _load_archiver() -> None:
    from tapeduck.store.db import schema
    from tapeduck.store.pricing import Pricing

    for module in ("tapeduck.wiring", "tapeduck.store.ingest.archiver", "tapeduck.diagnose.live"):
        import_module(module)
    schema.tables()
    Pricing().estimate("gpt-4o", 1, 1)  # which loads the price list


def _create_database(folder: Folder) -> None:
    from tapeduck.store.db import database
    from tapeduck.store.ingest import coordination

    with coordination.archiver_lock(folder).attempt() as mine:
        if mine and not folder.database.exists():
            database.create(folder.database)
