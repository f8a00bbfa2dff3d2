"""Moving the tail into the tables."""

import glob
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow
from duckdb import DuckDBPyConnection

from tapeduck.store.db import database, schema
from tapeduck.store.db.engine import adjust
from tapeduck.store.db.row_groups import appending
from tapeduck.store.db.tail import (
    PieceIds,
    Progress,
    batch_of,
    is_readable,
    read_progress,
    referred_ids,
)
from tapeduck.store.folder import Folder, sync
from tapeduck.store.losses import loss
from tapeduck.store.records import Row

_TRANSACTION_BYTES = 32 << 20
_TRANSACTION_FILES = 200
_MOVE_SETTINGS: dict[str, str | int] = {
    "async_threads": 0,  # reading ahead would hold several files in memory at once
    "write_buffer_row_group_count": 1,  # compress each row group as it fills, and use its memory again
    "checkpoint_threshold": "0B",  # commit straight to the file, and not first to the write-ahead log
}
_OF_THE_SYSTEM = (
    duckdb.IOException,
    duckdb.OutOfMemoryException,
    duckdb.FatalException,
    duckdb.InterruptException,
)


def last_progress(folder: Folder) -> Progress:
    """That of the last batch, be it in the tail or in the tables."""
    with database.reading(folder) as connection:
        stored = _stored_progress(connection, folder)
    files = folder.tail_files()
    return read_progress(files[-1]) if files and batch_of(files[-1]) > stored.batch else stored


def tail_has_gaps(folder: Folder) -> bool:
    with database.reading(folder) as connection:
        taken = _stored_progress(connection, folder).batch
    waiting = [batch for batch in map(batch_of, folder.tail_files()) if batch > taken]
    return max(waiting, default=taken) != taken + len(waiting)


def _stored_progress(connection: DuckDBPyConnection, folder: Folder) -> Progress:
    cursor = connection.execute("FROM archive.store.progress")
    names, rows = [column[0] for column in cursor.description], cursor.fetchall()
    return (
        Progress.from_values(dict(zip(names, rows[0], strict=True)), folder.database) if rows else Progress()
    )


def move_tail(connection: DuckDBPyConnection, folder: Folder, ids: PieceIds) -> None:
    """A transaction notes the files that it took. They are deleted while no reader can have them open."""
    adjust(connection, **_MOVE_SETTINGS)
    taken = _stored_progress(connection, folder).batch
    files = folder.tail_files()
    waiting = [file for file in files if batch_of(file) > taken]
    move = _Move(connection, folder, waiting, ids)
    for group in _groups(waiting):
        if not move.take(group):
            for file in group:
                move.salvage(file)
    _delete(files)


class _Move:
    """Takes the waiting files in transactions, and tells `ids` which pieces were renamed or lost."""

    def __init__(
        self, connection: DuckDBPyConnection, folder: Folder, waiting: Sequence[Path], ids: PieceIds
    ) -> None:
        self._connection, self._folder, self._waiting, self._ids = connection, folder, waiting, ids
        self._referred_ids = cache(referred_ids)

    def take(self, group: list[Path], left_out: Sequence[str] = (), *, trial: bool = False) -> bool:
        """Returns False if something in the files is at fault, and then nothing is taken."""
        if not all(map(is_readable, group)):  # DuckDB checks no checksum, and later calls share these pieces
            return False
        connection = self._connection
        connection.register("awaited", self._referred_to_after(group[-1]))
        connection.begin()
        try:
            _view_as_moving(connection, group, left_out)
            _note_gaps(connection, _stored_progress(connection, self._folder), group)
            renamed = _insert(connection, batch_of(group[-1]))
            lacks_pieces = _note_missing_pieces(connection)
            if left_out:
                cause = f"set aside in damaged/{group[0].name}: the tables refused a part of it"
                _note(connection, loss(len(left_out), cause))
        except (duckdb.Error, UnicodeDecodeError) as error:
            connection.rollback()
            if isinstance(error, _OF_THE_SYSTEM):
                raise
            return False
        if trial:
            connection.rollback()
            return True
        connection.commit()
        self._ids.rename(renamed)
        if lacks_pieces:
            self._ids.clear()
        return True

    def salvage(self, file: Path) -> None:
        """Takes all of a file but the calls that the tables refuse, and keeps a copy of it."""
        if self.take([file]):
            return
        copy = self._folder.damaged / file.name
        copy.parent.mkdir(mode=0o700, exist_ok=True)
        shutil.copy(file, copy)
        sync(copy)
        if is_readable(file) and self._take_all_but_refused(file):
            return
        # If a later file is taken, the gap before it counts the calls.
        cause = f"set aside in damaged/{file.name}: it cannot be read"
        _note(self._connection, loss(None, cause, is_damage=True))
        self._ids.clear()
        file.unlink()

    def _referred_to_after(self, last: Path) -> Any:
        later = [self._referred_ids(file) for file in self._waiting if file > last]
        return pyarrow.table({"id": pyarrow.chunked_array(later, pyarrow.int64())})

    def _take_all_but_refused(self, file: Path) -> bool:
        _view_as_moving(self._connection, [file], ())
        found = self._connection.execute("SELECT DISTINCT call_id FROM moving WHERE call_id IS NOT NULL")
        everyone = [call_id for (call_id,) in found.fetchall()]

        def refused(calls: list[str]) -> list[str]:
            if not calls or self.take([file], sorted(set(everyone) - set(calls)), trial=True):
                return []
            half = len(calls) // 2
            return refused(calls[:half]) + refused(calls[half:]) if half else calls

        return self.take([file], everyone, trial=True) and self.take([file], refused(everyone))


def _note_missing_pieces(connection: DuckDBPyConnection) -> bool:
    """Whether there are any. A lost file leaves a gap, so an archive with no damage on record has none."""
    if not connection.execute("FROM store.losses WHERE is_damage LIMIT 1").fetchall():
        return False
    [(calls,)] = connection.execute(schema.script("without_request.sql")).fetchall()
    if calls:
        cause = "calls lost their requests, which resent messages from a tail file that is missing or damaged"
        _note(connection, loss(calls, cause, is_damage=True))
    return bool(calls)


def _note_gaps(connection: DuckDBPyConnection, before: Progress, group: list[Path]) -> None:
    if batch_of(group[-1]) == before.batch + len(group):
        return
    batches = f"""SELECT file_batch, max(sealed_calls), count(*) FILTER (part = 'call_rows')
        {_rows_of(group)} GROUP BY ALL ORDER BY file_batch"""
    last, sealed = before.batch, before.sealed_calls
    for batch, total, calls in connection.execute(batches).fetchall():
        if batch > last + 1:
            missing = (
                f"tail file {last + 1} is"
                if batch == last + 2
                else f"tail files {last + 1} to {batch - 1} are"
            )
            cause = f"{missing} missing or damaged; `tapeduck export` is the safe way to copy a live archive"
            _note(connection, loss(total - calls - sealed, cause, is_damage=True))
        last, sealed = batch, total


def _note(connection: DuckDBPyConnection, row: Row) -> None:
    marks = ", ".join("?" * len(row.values))
    connection.execute(
        f"INSERT INTO store.{row.table} ({', '.join(row.values)}) VALUES ({marks})", [*row.values.values()]
    )


def _delete(taken: Sequence[Path]) -> None:
    for file in taken:
        file.unlink(missing_ok=True)


def _groups(waiting: Sequence[Path]) -> Iterator[list[Path]]:
    """A tail that grew for an hour is moved in parts, to bound the memory."""
    group: list[Path] = []
    size = 0
    for file in waiting:
        group.append(file)
        size += file.stat().st_size
        if size >= _TRANSACTION_BYTES or len(group) >= _TRANSACTION_FILES or file == waiting[-1]:
            yield group
            group, size = [], 0


def _rows_of(group: list[Path]) -> str:
    paths = ", ".join(schema.literal(glob.escape(str(file))) for file in group)
    return f"FROM read_parquet([{paths}], hive_partitioning = false)"


def _view_as_moving(connection: DuckDBPyConnection, group: list[Path], left_out: Sequence[str]) -> None:
    rows = _rows_of(group)
    if left_out:
        rows += f" WHERE call_id IS NULL OR call_id NOT IN ({', '.join(map(schema.literal, left_out))})"
    connection.execute(f"CREATE OR REPLACE TEMP VIEW moving AS {rows}")


def _insert(connection: DuckDBPyConnection, last_batch: int) -> list[tuple[bytes, int]]:
    """Returns the digest and the first id of each piece that was stored already."""
    renamed = []
    columns = {table: schema.column_list(own) for table, own in schema.tables().items()}
    parts = {part for (part,) in connection.execute("SELECT DISTINCT part FROM moving").fetchall()}
    with ExitStack() as tables:
        for table in sorted(parts - {"progress", "links", "losses"}):
            tables.enter_context(appending(connection, table))
        if parts & {"call_rows", "pieces"}:
            connection.execute(schema.script("move.sql").format_map(columns))
            renamed = connection.execute("SELECT digest, kept FROM renamed").fetchall()
        for table in sorted(parts - {"call_rows", "pieces"}):
            connection.execute(
                f"INSERT INTO store.{table} SELECT {columns[table]} FROM moving WHERE part = ?", [table]
            )
    if "links" in parts:
        connection.execute(schema.script("relink.sql"))
    connection.execute("DELETE FROM store.progress WHERE batch < ?", [last_batch])
    return renamed
