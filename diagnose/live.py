"""The archiver's linking, and the index that it keeps in the archive's cache folder.

The index is committed only once a batch is sealed, so it is never ahead of the archive. Where it is
behind, missing or damaged, it learns the latest calls from the archive again.
"""

import logging
import os
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import starmap

from tapeduck.diagnose.findings import finding_row
from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.offline import by_ending, findings_by_call, linked_calls
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.diagnose.tracker import LINKABLE, Tracker
from tapeduck.store.archive import Archive
from tapeduck.store.folder import Folder, open_private
from tapeduck.store.records import Call, Row
from tapeduck.store.selection import Selection

log = logging.getLogger(__name__)

REBUILT_CALLS = 100_000
"""How far back a new index reaches, so that building it holds up the archiver only so long."""

_INDEX_FILE = "conversations.sqlite"
_LONGEST_CALL = timedelta(minutes=15)
_SLACK = 10_000


class LiveLinking:
    def __init__(self, archive: Archive, settings: CheckSettings, batch: int) -> None:
        self._archive, self._settings, self._batch = archive, settings, batch
        try:
            self._open()
        except sqlite3.DatabaseError as error:
            self._start_over(error)

    def review(self, calls: Sequence[Call]) -> tuple[Sequence[Call], Sequence[Row]]:
        if not (self._archive.folder.cache / _INDEX_FILE).exists():
            self.close()
            self._open()
        try:
            reviews = list(map(self._tracker.review, calls))
        except sqlite3.DatabaseError as error:
            self.close()
            self._start_over(error)
            reviews = list(map(self._tracker.review, calls))
        sealed_now = {call.call_id for call in calls}
        moves = {move.call_id: move for review in reviews for move in review.moved}
        rows = [move.as_row() for call_id, move in moves.items() if call_id not in sealed_now]
        return linked_calls(reviews), [*starmap(finding_row, findings_by_call(reviews).items()), *rows]

    def sealed(self, batch: int) -> None:
        self._batch = batch
        self._index.commit(batch)

    def close(self) -> None:
        self._index.close()

    def _start_over(self, error: sqlite3.DatabaseError) -> None:
        if isinstance(error, sqlite3.OperationalError):
            raise error  # such as a full disk, which a new index would not mend
        log.warning("The index of conversations is built again, for it cannot be used: %s.", error)
        self._open(afresh=True)

    def _open(self, *, afresh: bool = False) -> None:
        self._index = open_index(self._archive.folder, afresh=afresh)
        try:
            if (self._index.batch or 0) > self._batch:
                raise sqlite3.DatabaseError("it is ahead of the archive, as after a backup was put back")
            self._tracker = Tracker(self._index, self._settings, self._archive.pricing)
            if self._batch and self._index.batch != self._batch:
                self._learn()
                self._index.commit(self._batch)
        except BaseException:
            self.close()
            raise

    def _learn(self) -> None:
        index, numbers = self._index, range(1, self._index.next_id)
        newest = index.outline(numbers[-1]).started if numbers else None
        since = datetime.fromtimestamp(newest / 1000, UTC) - _LONGEST_CALL if newest else None
        sql, values = Selection(since=since, where=LINKABLE, limit=REBUILT_CALLS).query("call_id, started_at")
        listed = self._archive.query(f"SELECT call_id FROM ({sql}) ORDER BY started_at", values).rows
        known = {index.outline(number).call_id for number in numbers[-len(listed) - _SLACK :]}
        unknown = [call_id for (call_id,) in listed if call_id not in known]
        for call in by_ending(self._archive.paged(unknown, bodies=False)):
            self._tracker.review(call)


def open_index(folder: Folder, *, afresh: bool = False) -> Index:
    """Only the holder of the archiver lock may. SQLite gives its side files the mode of the main one."""
    folder.cache.mkdir(mode=0o700, exist_ok=True)
    for suffix in ("-wal", "-shm", "") if afresh else ():
        (folder.cache / f"{_INDEX_FILE}{suffix}").unlink(missing_ok=True)
    os.close(open_private(folder.cache / _INDEX_FILE))
    return Index(folder.cache / _INDEX_FILE)
