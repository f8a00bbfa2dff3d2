"""Appending to the journal without ever failing or stalling a call.

Appends are made in line, for only then is a record safe before the client has its answer. If the disk
turns slow, they go through a bounded queue until it recovers. What cannot be written is counted.
"""

import logging
import threading
import time
from collections import deque
from typing import Protocol

from tapeduck.store.journal.writer import Journal

log = logging.getLogger(__name__)

SLOW_APPEND_SECONDS = 0.1
SLOW_SYNC_SECONDS = 2.0
QUEUE_BYTES = 64 << 20
_MAX_UNFINISHED = 10_000


class Owner(Protocol):
    """The call that some records belong to."""

    lost: bool
    written: bool
    """Some of it reached the journal."""

    def last_words(self) -> bytes:
        """A record that closes the call after a loss."""


class Recorder:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.is_stopping = False
        self._queue: deque[tuple[Owner, bytes]] = deque()
        self._queued_bytes = 0
        self._mutex = threading.Lock()
        self._drainer: threading.Thread | None = None
        self._is_slow = False
        self._unfinished: deque[Owner] = deque(maxlen=_MAX_UNFINISHED)
        self._complained = False

    @property
    def is_slow(self) -> bool:
        """Whether records may be waiting in memory."""
        syncing = self.journal.syncing_since
        stalled = syncing is not None and time.monotonic() - syncing > SLOW_SYNC_SECONDS
        return self._is_slow or stalled or self._drainer is not None

    def append(self, owner: Owner, records: bytes) -> None:
        if not self.is_slow:
            self._write(owner, records)
            return
        with self._mutex:
            if fits := self._queued_bytes + len(records) <= QUEUE_BYTES:
                self._queue.append((owner, records))
                self._queued_bytes += len(records)
            if self._drainer is None:
                self._drainer = threading.Thread(target=self._drain, name="journal-queue", daemon=True)
                self._drainer.start()
        if not fits:
            self._lose(owner, "the disk is too slow")

    def close(self) -> None:
        if drainer := self._drainer:
            drainer.join(30)
        self.journal.close()

    def _drain(self) -> None:
        while True:
            with self._mutex:
                if not self._queue:
                    self._drainer = None
                    return
                owner, records = self._queue.popleft()
                self._queued_bytes -= len(records)
            self._write(owner, records)

    def _write(self, owner: Owner, records: bytes) -> None:
        if owner.lost:
            return
        began = time.monotonic()
        try:
            self.journal.append(records)
        except OSError as error:
            self._lose(owner, error.strerror or str(error))
        else:
            owner.written = True
            if self._complained:
                self._resume()
        self._is_slow = time.monotonic() - began > SLOW_APPEND_SECONDS

    def _lose(self, owner: Owner, cause: str) -> None:
        with self._mutex:
            if owner.lost:
                return
            owner.lost = True
            self.journal.notice.lost += 1
            if owner.written or self._drainer is not None:
                self._unfinished.append(owner)
        if not self._complained:
            self._complained = True
            log.error("Calls are not being recorded: %s.", cause)

    def _resume(self) -> None:
        with self._mutex:
            owners = [owner for owner in self._unfinished if owner.written]
            self._unfinished.clear()
        try:
            self.journal.append(b"".join(owner.last_words() for owner in owners))
        except OSError:
            self._unfinished.extend(owners)
        else:
            self._complained = False
            log.warning("Recording has resumed; %d calls were lost so far.", self.journal.notice.lost)
