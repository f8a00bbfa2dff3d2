"""Opening archive.duckdb, which one process may write or many may read.

tapeduck's own readers and writers queue fairly: a writer shuts a turnstile and waits for the readers
inside to leave. Other DuckDB clients know only DuckDB's own lock, so opening is also retried.
"""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import duckdb
from duckdb import DuckDBPyConnection

from tapeduck.store.db import row_groups, schema
from tapeduck.store.db.engine import adjust, memory_connection
from tapeduck.store.errors import TapeduckError
from tapeduck.store.folder import Folder, refuse_newer, sync
from tapeduck.store.locks import FileLock, own_descriptors, restore_own_lock

T = TypeVar("T")

_WRITE_OPTIONS = f"STORAGE_VERSION 'v2.0.0', ROW_GROUP_SIZE {row_groups.ROWS}"
_FRUGAL_MEMORY = "384MiB"
_REMEDIES = {
    "No space left": "Free some space.",
    "Permission denied": "Check the file's owner and mode.",
    "Read-only file system": "Use a copy on a disk that can be written.",
}
_HOLDER = re.compile(r"held in (.{1,1000}?) \(PID (\d+)\)")


class Busy(TapeduckError):
    """Another process has the file open."""

    def __init__(self, path: Path, holder: str) -> None:
        super().__init__(f"{path} is held open by {holder}. Close that, then try again.")
        self.holder = holder


class Unreadable(TapeduckError):
    def __init__(self, path: Path, error: Exception) -> None:
        remedy = next(
            (remedy for cause, remedy in _REMEDIES.items() if cause in str(error)),
            "Put a backup in its place, or move it away to start an empty one.",
        )
        super().__init__(f"Cannot open {path}: {str(error).rstrip('.')}. {remedy}")


@dataclass
class _Reader:
    held: ExitStack
    """Closes the connection, and frees the locks."""
    connection: DuckDBPyConnection
    version: int
    shows_tail: bool | None = None
    """None until its views are chosen."""


class _Kept(threading.local):
    def __init__(self) -> None:
        self.readers: dict[Path, list[_Reader]] = {}
        """For each folder that this thread keeps open, the readers that are not in use."""


_kept = _Kept()


@contextmanager
def kept_open(folder: Folder) -> Iterator[None]:
    """This thread's reads share a connection, for opening costs more than most queries do.

    No other writer gets in meanwhile, so the block should be brief. A write of its own ends the sharing.
    """
    is_outermost = folder.root not in _kept.readers
    _kept.readers.setdefault(folder.root, [])
    try:
        yield
    finally:
        if is_outermost:
            _stop_keeping(folder)


@contextmanager
def reading(folder: Folder, timeout: float = 30.0) -> Iterator[DuckDBPyConnection]:
    """A read-only connection whose views include this folder's own tail. Hold it briefly."""
    with _reader(folder, timeout) as reader:
        connection, tail = reader.connection, folder.tail if folder.tail_files() else None
        if reader.shows_tail != bool(tail):
            if reader.shows_tail is not None:
                connection.execute("USE archive")
            if not schema.views_are_current(connection, folder.tail, tail):
                # The stored views are an older version's, or would read the tail of the folder that this was.
                schema.use_stand_in_views(connection, "archive.store", tail)
            reader.shows_tail = bool(tail)
        yield connection


@contextmanager
def writing(folder: Folder, timeout: float, threads: int = 1) -> Iterator[DuckDBPyConnection]:
    """The file, open for writing. Only the archiver may call this."""
    _stop_keeping(folder)
    with _queued(folder, timeout, shared=False), memory_connection(stays_empty=True) as connection:
        _prepare_writer(connection, folder, threads)
        _attach(connection, folder.database, _WRITE_OPTIONS, timeout)
        _known_version(connection, folder)
        yield connection


def stored_version(folder: Folder, timeout: float = 30.0) -> int:
    """The format of the file, which is refused if it is newer than this code."""
    with _reader(folder, timeout) as reader:
        return reader.version


@contextmanager
def _reader(folder: Folder, timeout: float) -> Iterator[_Reader]:
    idle = _kept.readers.get(folder.root)
    reader = idle.pop() if idle else _open_reader(folder, timeout)
    with reader.held:
        yield reader
        if idle is not None and _kept.readers.get(folder.root) is idle:
            reader.connection.abort()  # a result that was not read to its end would block the next query
            idle.append(replace(reader, held=reader.held.pop_all()))


def _open_reader(folder: Folder, timeout: float) -> _Reader:
    with ExitStack() as held:
        held.enter_context(_queued(folder, timeout, shared=True))
        connection = held.enter_context(memory_connection(stays_empty=True))
        _attach(connection, folder.database, "READ_ONLY", timeout)
        version = _known_version(connection, folder)
        return _Reader(held.pop_all(), connection, version)


def _stop_keeping(folder: Folder) -> None:
    for reader in _kept.readers.pop(folder.root, []):
        reader.held.close()


def _known_version(connection: DuckDBPyConnection, folder: Folder) -> int:
    version = schema.version_of(connection)
    refuse_newer(version, folder.database)
    if version == 0:
        raise TapeduckError(
            f"{folder.database} is not a tapeduck archive. Use another folder with --archive."
        )
    return version


def create(path: Path, tail: Path | None = None) -> None:
    """Makes an empty archive file, whole or not at all."""
    with memory_connection() as connection, new_file(connection, path):
        schema.install_views(connection, tail)


@contextmanager
def new_file(connection: DuckDBPyConnection, path: Path, block_size: int = 65536) -> Iterator[None]:
    """Makes an empty archive the connection's current database. At the end it takes the place of `path`."""
    # DuckDB sets a new file's mode itself, so the draft waits in a private folder.
    workshop = path.with_name(f".{path.name}.new")
    workshop.mkdir(mode=0o700, exist_ok=True)
    draft = workshop / "archive.duckdb"
    try:
        _empty(workshop)
        adjust(connection, max_vacuum_tasks=0)
        connection.execute("USE memory; DETACH DATABASE IF EXISTS fresh")
        connection.execute(
            f"ATTACH {schema.literal(draft)} AS fresh ({_WRITE_OPTIONS}, BLOCK_SIZE {block_size:d})"
        )
        connection.execute("USE fresh")
        schema.create_tables(connection)
        yield
        connection.execute("CHECKPOINT fresh; USE memory; DETACH fresh")
        draft.chmod(0o600)
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        _empty(workshop)
        workshop.rmdir()


def _empty(workshop: Path) -> None:
    for leftover in workshop.iterdir():
        leftover.unlink()


def frugally(connection: DuckDBPyConnection, work: Callable[[], T]) -> T:
    """Runs a pass over all the text, every block of which DuckDB would otherwise keep in memory.

    Work that does not fit the limit is done again without one, so it must be safe to repeat.
    """
    adjust(connection, memory_limit=_FRUGAL_MEMORY)
    try:
        return work()
    except duckdb.OutOfMemoryException:
        connection.execute("RESET memory_limit")
        return work()


def spill_into(connection: DuckDBPyConnection, folder: Folder) -> None:
    """What does not fit in memory goes where the next writer clears it away."""
    adjust(connection, temp_directory=str(folder.run / f"spill-{os.getpid()}"))


def _prepare_writer(connection: DuckDBPyConnection, folder: Folder, threads: int) -> None:
    for spill in folder.run.glob("spill*"):  # what a killed process left there would escape `forget`
        shutil.rmtree(spill, ignore_errors=True)
    spill_into(connection, folder)
    adjust(connection, max_vacuum_tasks=0)  # see row_groups.py
    adjust(connection, threads=min(os.cpu_count() or 1, threads))


@contextmanager
def _queued(folder: Folder, timeout: float, *, shared: bool) -> Iterator[None]:
    with ExitStack() as held:
        # A read-only folder has no locks, and no writer of ours to queue with.
        with suppress(OSError), FileLock(folder.run / "turnstile.lock").attempt(timeout) as passed:
            if not (
                passed
                and held.enter_context(FileLock(folder.run / "file.lock", shared=shared).attempt(timeout))
            ):
                raise Busy(folder.database, "another tapeduck command")
        if not shared and own_descriptors(folder.database):
            raise Busy(folder.database, "a DuckDB connection of this very process")
        try:
            yield
        finally:
            restore_own_lock(folder.database)


def _attach(connection: DuckDBPyConnection, path: Path, options: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection.execute(f"ATTACH {schema.literal(path)} AS archive ({options}); USE archive")
        except duckdb.Error as error:
            if "Could not set lock" not in str(error):
                raise Unreadable(path, error) from None
            if time.monotonic() >= deadline:
                holder = _HOLDER.search(str(error))
                raise Busy(path, f"{holder[1]} (PID {holder[2]})" if holder else "another process") from None
            time.sleep(0.02)
        else:
            return
