"""A note that calls from some moment on have yet to be linked. It outlives a job that is killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

from tapeduck.store.folder import Folder, replacing

Job = Literal["import", "migration"]


def note(folder: Folder, job: Job, since: datetime) -> None:
    if (noted := _read(folder, job)) is None or since < noted:
        with replacing(_path(folder, job)) as draft:
            draft.write_text(since.isoformat())


@contextmanager
def taken(folder: Folder, job: Job) -> Iterator[datetime | None]:
    """The moment in the note, if there is one. The note goes once the block has ended well."""
    since = _read(folder, job)
    yield since
    if since is not None:
        _path(folder, job).unlink(missing_ok=True)


def _path(folder: Folder, job: Job) -> Path:
    return folder.run / f"{job}.unlinked"


def _read(folder: Folder, job: Job) -> datetime | None:
    try:
        return datetime.fromisoformat(_path(folder, job).read_text())
    except FileNotFoundError:
        return None
