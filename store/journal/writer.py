"""One writer's journal: its lock, its rotating segments, and the thread that syncs them.

An append is one write(2), so it survives the death of the process at once, and a power cut after
the next sync. The archiver takes a segment for closed when a later one has bytes.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from tapeduck.store.errors import TapeduckError
from tapeduck.store.folder import Folder, open_private, sync
from tapeduck.store.journal.format import NO_CALL, SEGMENT_START, Kind, lock_path, pack, segment_path
from tapeduck.store.locks import is_held, try_lock
from tapeduck.store.records import Call, Row

SYNC_SECONDS = 0.5
SEGMENT_SECONDS = 5.0
SEGMENT_BYTES = 32 << 20
_NOTICE_SIZE = 512


class Notice(Struct):
    """What a writer says of itself. It is rewritten in place in the lock file, which a full disk allows."""

    role: str = ""
    pid: int = 0
    in_flight: int = 0
    lost: int = 0
    """Calls that it could not record, wholly or in part."""
    failure: str | None = None
    """Why it cannot append just now."""


def read_notice(lock: Path) -> Notice:
    try:
        return msgspec.json.decode(lock.read_bytes(), type=Notice)
    except (OSError, ValueError):
        return Notice()


def notices(folder: Folder) -> dict[str, Notice]:
    """By writer id. A dead writer's notice counts until the archiver has taken its losses."""
    return {lock.stem: read_notice(lock) for lock in folder.journal.glob("*.lock")}


def live_writers(folder: Folder) -> list[Notice]:
    return [notice for name, notice in notices(folder).items() if is_held(lock_path(folder.journal, name))]


def is_recording(folder: Folder) -> bool:
    return any(writer.role == "proxy" for writer in live_writers(folder))


class Journal:
    """Safe to use from several threads. If its files cannot be opened, it keeps trying."""

    def __init__(self, folder: Folder, role: str) -> None:
        self.marker = os.urandom(8)
        self.notice = Notice(role, os.getpid())
        self.syncing_since: float | None = None
        self._folder = folder
        self._mutex = threading.Lock()
        self._lock: int | None = None
        self._segment: int | None = None
        self._number = 0
        self._opened_at = 0.0
        self._written = self._synced = 0
        self._published = b""
        self._closing = threading.Event()
        self._maintain()
        self._thread = threading.Thread(target=self._keep_synced, name="journal-sync", daemon=True)
        self._thread.start()

    def append(self, records: bytes) -> None:
        """Appends packed records, or raises OSError. A reader skips whatever part of them was written."""
        with self._mutex:
            if self._segment is None:
                raise OSError(self.notice.failure or "the journal is closed")
            try:
                written = os.write(self._segment, records)
                while written < len(records):
                    written += os.write(self._segment, records[written:])
            except OSError as error:
                self.notice.failure = error.strerror
                raise
            self._written += written

    def add_call(self, call: Call) -> None:
        self._add(Kind.CALL, call)

    def add_row(self, table: str, values: dict[str, Any]) -> None:
        self._add(Kind.ROW, Row(table, values))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with suppress(OSError):
            self._publish()
            self._sync()
        with self._mutex:
            for descriptor in (self._segment, self._lock):
                if descriptor is not None:
                    os.close(descriptor)
            self._segment = self._lock = None

    def _add(self, kind: Kind, value: Struct) -> None:
        try:
            self.append(pack(self.marker, kind, NO_CALL, time.time(), body=msgspec.msgpack.encode(value)))
        except OSError as error:
            raise TapeduckError(
                f"Cannot write to {self._folder.journal}: {error.strerror or error}."
            ) from None

    def _keep_synced(self) -> None:
        while not self._closing.wait(SYNC_SECONDS):
            self._maintain()

    def _maintain(self) -> None:
        try:
            if self._lock is None or os.fstat(self._lock).st_nlink == 0:
                self._take_lock()
            self._publish()
            self._sync()
            if self._rotation_is_due():
                self._rotate()
        except OSError as error:
            if self._segment is None or self.notice.failure:
                self.notice.failure = error.strerror

    def _take_lock(self) -> None:
        # Our files are gone, or never were. Appending to a deleted segment would lose records unseen.
        self._swap(None)
        for part in (self._folder.root, self._folder.journal):
            part.mkdir(mode=0o700, exist_ok=True)
        # Locked before it has its name, or the archiver could take us for dead.
        path = lock_path(self._folder.journal, self.marker.hex())
        draft = path.with_suffix(".tmp")
        descriptor = open_private(draft)
        try:
            try_lock(descriptor)
            os.write(descriptor, b" " * _NOTICE_SIZE)
            draft.rename(path)
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        if self._lock is not None:
            os.close(self._lock)
        self._lock, self._published = descriptor, b""

    def _publish(self) -> None:
        text = msgspec.json.encode(self.notice).ljust(_NOTICE_SIZE)
        if text != self._published and self._lock is not None:
            os.pwrite(self._lock, text, 0)
            self._published = text

    def _sync(self) -> None:
        written = self._written
        if self._segment is not None and written != self._synced:
            self.syncing_since = time.monotonic()
            try:
                os.fsync(self._segment)
            finally:
                self.syncing_since = None
            self._synced = written

    def _rotation_is_due(self) -> bool:
        if self._segment is None or self.notice.failure or os.fstat(self._segment).st_nlink == 0:
            return True
        aged = time.monotonic() - self._opened_at > SEGMENT_SECONDS
        return self._written > (0 if aged else SEGMENT_BYTES)

    def _rotate(self) -> None:
        path = segment_path(self._folder.journal, self.marker.hex(), self._number + 1)
        segment = open_private(path, os.O_WRONLY | os.O_APPEND | os.O_TRUNC)
        try:
            self._swap(segment)
        except OSError:
            if self._segment != segment:
                os.close(segment)
            raise
        sync(self._folder.journal)

    def _swap(self, segment: int | None) -> None:
        with self._mutex:
            if segment is not None:
                os.write(segment, SEGMENT_START)
                self._number += 1
                self.notice.failure = None
            old, self._segment = self._segment, segment
            self._opened_at, self._written, self._synced = time.monotonic(), 0, 0
        if old is not None:
            try:
                os.fsync(old)
            finally:
                os.close(old)


@contextmanager
def open_journal(folder: Folder, role: str) -> Iterator[Journal]:
    """A journal for the length of one job, such as a replay run or an import."""
    folder.create()
    journal = Journal(folder, role)
    try:
        yield journal
    finally:
        journal.close()
