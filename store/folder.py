"""The layout of an archive folder, and the way files in it are written."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tapeduck.store.errors import NoRoom, UsageError

FORMAT_VERSION = 3
"""Of the folder as a whole: the tables, the tail files and the journals."""

DEFAULT_NAME = "archive"

_OWN_NAMES = (
    "archive.duckdb",
    "cache",
    "damaged",
    "journal",
    "run",
    "salt",
    "settings.json",
    "shipped",
    "suites.txt",
    "tail",
)
_COPY_GROWTH = 1.5
"""A new file is written through a log and a tail, which stand beside it for a moment."""
_PARQUET_MARK = b"PAR1"
_SPARE_BYTES = 16 << 20


@dataclass(frozen=True)
class Folder:
    root: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Folder":
        """The archive in this folder, or in the folder of this `archive.duckdb`."""
        root = Path(path).expanduser().resolve()
        return cls(root.parent if root.name == "archive.duckdb" and root.is_file() else root)

    @cached_property
    def database(self) -> Path:
        return self.root / "archive.duckdb"

    @cached_property
    def journal(self) -> Path:
        return self.root / "journal"

    @cached_property
    def tail(self) -> Path:
        return self.root / "tail"

    @property
    def damaged(self) -> Path:
        """Journal bytes that were set aside because they could not be read."""
        return self.root / "damaged"

    @property
    def cache(self) -> Path:
        """Indexes that can be built again from the archive. Every rewrite empties it."""
        return self.root / "cache"

    @property
    def salt(self) -> Path:
        return self.root / "salt"

    @property
    def settings(self) -> Path:
        return self.root / "settings.json"

    @property
    def suites(self) -> Path:
        """The suites that calls were copied to, for `forget` to reach."""
        return self.root / "suites.txt"

    @cached_property
    def run(self) -> Path:
        """Locks, and what running processes say of themselves."""
        return self.root / "run"

    @cached_property
    def newest_batch(self) -> Path:
        """The number of the last tail file, until it has moved. No gap would show that one to be missing."""
        return self.run / "newest-batch"

    @property
    def writable(self) -> bool:
        return os.access(self.root, os.W_OK)

    def exists(self) -> bool:
        return self.database.is_file() or (self.journal.is_dir() and self._holds_a_journal())

    def create(self) -> None:
        try:
            self._refuse_foreign()
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for part in (self.journal, self.tail, self.run):
                part.mkdir(mode=0o700, exist_ok=True)
            if not self.database.exists():
                self.hide_from_git()
        except OSError as error:
            reason = "it is a file" if self.root.is_file() else error.strerror
            raise UsageError(f"Cannot use {self.root} as the archive folder: {reason}.") from None

    def _refuse_foreign(self) -> None:
        """The default folder may be anybody's. In one that was chosen, only our own names must be free."""
        names = {path.name for path in self.root.glob("[!.]*")} - {"lost+found"}  # as on a new volume
        if self.exists():  # asked last, since another process may be making it just now
            return
        if self.root.name != DEFAULT_NAME:
            names &= {part.name for part in (self.cache, self.damaged, self.tail, self.journal)}
        paths = [self.root / name for name in sorted(names - {self.salt.name})]
        if taken := [path for path in paths if not path.is_dir() or any(path.iterdir())]:
            example = f"{taken[0].name}/" if taken[0].is_dir() else taken[0].name
            raise UsageError(
                f"{self.root} is no archive, and holds other files, such as {example}. "
                "Name a new folder with --archive."
            )

    def _holds_a_journal(self) -> bool:
        return all(file.suffix in (".log", ".lock", ".tmp") for file in self.journal.glob("[!.]*"))

    def hide_from_git(self) -> None:
        """Else `git add .` would commit what users said. Other files in the folder are left in sight."""
        ignore = self.root / ".gitignore"
        with suppress(OSError):  # a full disk must not stop the proxy
            ignore.touch(0o600)
            theirs = ignore.read_bytes().splitlines()
            is_shared = any(path.name not in (*_OWN_NAMES, ignore.name) for path in self.root.iterdir())
            names = (*_OWN_NAMES, "*.duckdb.*", *([] if theirs else [ignore.name]))
            patterns = [f"/{name}".encode() for name in names] if is_shared or theirs else [b"*"]
            if b"*" not in theirs and (missing := [one for one in patterns if one not in theirs]):
                with ignore.open("ab") as file:
                    file.write(b"\n".join([b"\n# tapeduck's archive", *missing, b""]))

    def require_room(self, size: int, job: str) -> None:
        """Raises NoRoom unless a copy of this size fits, and leaves the proxy some room to record in."""
        needed, free = int(size * _COPY_GROWTH) + _SPARE_BYTES, shutil.disk_usage(self.root).free
        if free < needed:
            raise NoRoom(
                f"There is no room for {job}: that needs {needed / 1e6:,.0f} MB, and the disk of {self.root} "
                f"has {free / 1e6:,.0f} MB free. Nothing was changed. Free some space, or move the folder."
            )

    def tail_files(self) -> list[Path]:
        return sorted(self.tail.glob("*.parquet"), key=str)

    def cut_tail_files(self) -> list[Path]:
        """Those that lack Parquet's closing mark. One of them makes every query fail."""
        cut = []
        for path in self.tail_files():
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - len(_PARQUET_MARK)))
                if file.read(len(_PARQUET_MARK)) != _PARQUET_MARK:
                    cut.append(path)
        return cut


def refuse_newer(version: int, what: Path) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{what} has format {version}, and this tapeduck reads up to format {FORMAT_VERSION}. "
            "Upgrade tapeduck, or use another folder with --archive. Nothing was changed."
        )


def open_private(path: Path, flags: int = os.O_RDWR) -> int:
    """Opens a file, creating it readable by its owner alone."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def flush(descriptor: int) -> None:
    """On macOS, fsync leaves the bytes in the drive's own cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # not every file system has it
                raise
        else:
            return
    os.fsync(descriptor)


def is_at(descriptor: int, path: Path) -> bool:
    """Whether this open file still has that name."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a private temporary file that takes the place of `path` whole, or not at all."""
    draft = path.with_name(path.name + ".tmp")
    os.close(open_private(draft, os.O_WRONLY | os.O_TRUNC))
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(path)
        if durable:
            sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)
