"""File locks. The kernel frees one when its holder dies, so a free lock proves that the holder is gone.

These are flock(2) locks: they can be shared, and they also exclude another thread of the same process.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tapeduck.store.folder import open_private


class FileLock:
    def __init__(self, path: Path, *, shared: bool = False) -> None:
        self.path = path
        self._mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        self._descriptor: int | None = None

    def acquire(self, timeout: float = 0.0) -> bool:
        descriptor = open_private(self.path)
        deadline = time.monotonic() + timeout
        while not try_lock(descriptor, self._mode):
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return False
            time.sleep(0.005)
        self._descriptor = descriptor
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    @contextmanager
    def attempt(self, timeout: float = 0.0) -> Iterator[bool]:
        """Yields whether the lock was had in time, and frees it afterwards."""
        try:
            yield self.acquire(timeout)
        finally:
            self.release()


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: Path) -> bool:
    """Whether someone holds this lock exclusively."""
    try:
        with path.open("rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
