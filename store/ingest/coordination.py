"""Who does the archiver's work, and how the others wait for it.

The archiver of `serve` holds the lock for as long as it runs. Any other command nudges it and waits,
or does the work itself if the lock is free. A rewrite makes it step aside. A command that stands in
for it keeps its counts, and leaves word of what `serve` has yet to log.
"""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from tapeduck.store.errors import NoRoom, TapeduckError
from tapeduck.store.folder import Folder, open_private, replacing
from tapeduck.store.ingest.counters import count_calls
from tapeduck.store.ingest.linking import LinkingFactory
from tapeduck.store.journal.writer import is_recording
from tapeduck.store.locks import FileLock, is_held
from tapeduck.store.records import Call, Row
from tapeduck.store.settings import StoreSettings

if TYPE_CHECKING:
    from tapeduck.store.ingest.archiver import Archiver

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10.0
"""How long to wait for an archiver that shows no sign of progress."""
MAX_HEALTHY_LAG_SECONDS = 60.0
_QUIET_SECONDS = 3.0
_MAX_UNLOGGED = 20_000


class ArchiverReport(Struct):
    """What the archiver of `serve` last said of itself. Times are epoch seconds."""

    pid: int = 0
    updated_at: float = 0.0
    caught_up_at: float = 0.0
    """All that was journalled before this moment is in the archive."""
    moved_at: float = 0.0
    holder: str | None = None
    """The process that kept the last move out of the file."""
    error: str | None = None
    counters: dict[str, float] = {}
    """For the metrics: see `counters.py`."""
    unlogged_calls: list[str] = []
    """The ids of calls that a command sealed while a proxy ran. Likewise the causes of losses."""
    unlogged_losses: list[str] = []


class _Wait:
    """Says now and then what a command is waiting for."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._tell_at = folder, time.monotonic() + _QUIET_SECONDS

    def tell(self) -> None:
        if time.monotonic() >= self._tell_at:
            self._tell_at = time.monotonic() + 3 * _QUIET_SECONDS
            with suppress(FileNotFoundError):
                left = sum(file.stat().st_size for file in self._folder.journal.glob("*.log"))
                log.warning(
                    "Waiting for the latest calls to be archived: %.0f MB of journal are left.", left / 1e6
                )


def archiver_lock(folder: Folder) -> FileLock:
    return FileLock(folder.run / "archiver.lock")


def handover_lock(folder: Folder) -> FileLock:
    return FileLock(folder.run / "handover.lock")


def read_report(folder: Folder) -> ArchiverReport:
    try:
        return msgspec.json.decode((folder.run / "archiver.json").read_bytes(), type=ArchiverReport)
    except (OSError, ValueError):
        return ArchiverReport()


def write_report(folder: Folder, report: ArchiverReport) -> None:
    with suppress(OSError), replacing(folder.run / "archiver.json", durable=False) as draft:
        draft.write_bytes(msgspec.json.encode(report))


def nudge(folder: Folder, work: str) -> None:
    """Asks the archiver to `seal` or `move` now."""
    os.close(open_private(folder.run / f"{work}.wanted"))


def take_nudge(folder: Folder, work: str) -> bool:
    try:
        (folder.run / f"{work}.wanted").unlink()
    except OSError:
        return False
    return True


def catch_up(
    folder: Folder,
    settings: StoreSettings,
    linking: LinkingFactory | None,
    *,
    move: bool = False,
    upgrade: bool = False,
) -> str | None:
    """Brings in all that was journalled before now, and with `move` into the tables. Else says why not.

    With `upgrade` there is work even if nothing was journalled, since the archive has an older format.
    """
    asked = time.time()
    if not folder.writable:
        waiting = any(folder.journal.glob("*.log"))
        return "the folder is read-only, so calls still in its journal are missing" if waiting else None
    heard, report, wait = time.monotonic(), ArchiverReport(), _Wait(folder)
    try:
        while _is_behind(folder, move) or upgrade:
            folder.create()
            with archiver_lock(folder).attempt() as mine:
                if mine:
                    _settle(folder, settings, linking)
                    return None
            before, report = report, read_report(folder)
            wait.tell()
            if (
                report.caught_up_at >= asked
                and not folder.cut_tail_files()
                and (not move or report.moved_at >= asked)
            ):
                return None
            if report.updated_at != before.updated_at and not (report.error or (move and report.holder)):
                heard = time.monotonic()
            if time.monotonic() - heard > PATIENCE_SECONDS or time.time() - asked > 6 * PATIENCE_SECONDS:
                return _lag(report)
            if report.updated_at < asked:
                nudge(folder, "move" if move else "seal")
            time.sleep(0.01)
    except NoRoom as error:
        return str(error).removesuffix(".")
    except OSError as error:
        return f"calls still in the journal are missing ({error.strerror or error})"
    return None


@contextmanager
def take_over(
    folder: Folder, settings: StoreSettings, linking: LinkingFactory | None, timeout: float = 120.0
) -> Iterator["Archiver"]:
    """Becomes the archiver, making that of `serve` step aside meanwhile. The proxy goes on journalling."""
    folder.create()
    with handover_lock(folder).attempt(timeout) as asked, archiver_lock(folder).attempt(timeout) as mine:
        if not (asked and mine):
            raise TapeduckError(
                f"Another tapeduck command is working on {folder.root}. Try again when it ends."
            )
        with closing(_stand_in(folder, settings, linking)) as archiver:
            yield archiver


def is_served(folder: Folder) -> bool:
    """Whether an archiver is at work."""
    return is_held(archiver_lock(folder).path)


def _is_behind(folder: Folder, move: bool) -> bool:
    if not folder.database.exists() or any(folder.journal.glob("*.log")) or folder.cut_tail_files():
        return True
    has_tail = bool(folder.tail_files()) or folder.newest_batch.exists()
    return has_tail and (move or not is_served(folder))


def _settle(folder: Folder, settings: StoreSettings, linking: LinkingFactory | None) -> None:
    from tapeduck.store.db.database import Busy

    with closing(_stand_in(folder, settings, linking)) as archiver:
        until, wait = time.time(), _Wait(folder)
        while not archiver.seal(until):
            wait.tell()
        with suppress(Busy):
            archiver.move(0.5, keep_tail=False)


def _stand_in(folder: Folder, settings: StoreSettings, linking: LinkingFactory | None) -> "Archiver":
    from tapeduck.store.ingest.archiver import (
        Archiver,  # pyarrow is slow to import, and most readers need none
    )

    def leave_word(calls: Sequence[Call], rows: Sequence[Row]) -> None:
        if not is_recording(folder):
            return
        report = read_report(folder)
        count_calls(report.counters, calls, rows)
        report.unlogged_calls += [call.call_id for call in calls if call.source == "proxy"]
        report.unlogged_losses += [row.values["cause"] for row in rows if row.table == "losses"]
        del report.unlogged_calls[:-_MAX_UNLOGGED], report.unlogged_losses[:-_MAX_UNLOGGED]
        write_report(folder, report)

    return Archiver(folder, settings, linking, leave_word)


def _lag(report: ArchiverReport) -> str:
    behind = f"{time.time() - report.caught_up_at:.0f} s" if report.caught_up_at else "an unknown time"
    cause = (
        report.error or (report.holder and f"the file is held by {report.holder}") or "it is busy or stuck"
    )
    return f"the archiver is {behind} behind ({cause}), so recent calls may be missing"
