"""Moving the tail into the tables."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from duckdb import DuckDBPyConnection

from tapeduck.store.db import schema
from tapeduck.store.db.tail import PROGRESS_COLUMNS, Progress, batch_of
from tapeduck.store.folder import Folder

_TRANSACTION_BYTES = 32 << 20
_TRANSACTION_FILES = 200


def stored_progress(connection: DuckDBPyConnection, folder: Folder) -> Progress:
    row = connection.execute(f"SELECT {', '.join(PROGRESS_COLUMNS)} FROM archive.store.progress").fetchone()
    return Progress.from_row(row, folder.database) if row else Progress()


def move_tail(connection: DuckDBPyConnection, folder: Folder) -> None:
    """A transaction notes the files that it took. They are deleted while no reader can have them open."""
    taken = stored_progress(connection, folder).batch
    waiting = folder.tail_files()
    for group in _groups([file for file in waiting if batch_of(file) > taken]):
        connection.begin()
        _insert(connection, group)
        connection.commit()
    _delete(waiting)


def _delete(taken: Sequence[Path]) -> None:
    for file in taken:
        file.unlink()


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


def _insert(connection: DuckDBPyConnection, group: list[Path]) -> None:
    paths = ", ".join(schema.literal(glob.escape(str(file))) for file in group)
    connection.execute(
        f"CREATE OR REPLACE TEMP VIEW moving AS FROM read_parquet([{paths}], hive_partitioning = false)"
    )
    columns = {table: schema.column_list(own) for table, own in schema.tables().items()}
    parts = {part for (part,) in connection.execute("SELECT DISTINCT part FROM moving").fetchall()}
    if "call_rows" in parts:
        connection.execute(schema.script("move.sql").format_map(columns))
    for table in sorted(parts - {"call_rows", "pieces"}):
        connection.execute(
            f"INSERT INTO store.{table} SELECT {columns[table]} FROM moving WHERE part = ?", [table]
        )
    if "links" in parts:
        connection.execute(schema.script("relink.sql"))
    connection.execute("DELETE FROM store.progress WHERE batch < ?", [batch_of(group[-1])])
