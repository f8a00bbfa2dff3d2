"""Row groups that are bounded by bytes, so that a write costs what it adds, whatever came before.

DuckDB would merge a table's last row groups at every checkpoint, up to a number of rows. With large
images in them, each move would write hundreds of megabytes again. So its merging is turned off, and a
move itself writes the last rows anew only while they are few and small.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from duckdb import DuckDBPyConnection

from tapeduck.store.db import schema

ROWS = 8192
_OPEN_BYTES = 3 << 20  # what is written anew leaves as much free space behind in the file
_COPIED_BYTES = 32 << 20


@contextmanager
def appending(connection: DuckDBPyConnection, table: str) -> Iterator[None]:
    """Within a transaction. What is inserted meanwhile shares a row group with the table's open rows."""
    found = connection.execute(
        "DELETE FROM store.open_rows WHERE table_name = ? RETURNING open_rows", [table]
    ).fetchone()
    open_rows = found[0] if found else 0
    before = _one(connection, f"SELECT count(*) FROM store.{table}") - open_rows
    if open_rows:
        source = _last_rows(connection, table, open_rows)
        connection.execute(
            f"""CREATE OR REPLACE TEMP TABLE reopened AS {source} ORDER BY rowid;
            DELETE {source}; INSERT INTO store.{table} FROM reopened; DROP TABLE reopened"""
        )
    yield
    # They are measured now, while they are not yet compressed.
    open_rows = _one(connection, f"SELECT count(*) FROM store.{table}") - before
    if 0 < open_rows < ROWS:
        size = _one(connection, f"SELECT sum({_size(table)}) {_last_rows(connection, table, open_rows)}")
        if size <= _OPEN_BYTES:
            connection.execute("INSERT INTO store.open_rows VALUES (?, ?)", [table, open_rows])


def _last_rows(connection: DuckDBPyConnection, table: str, count: int) -> str:
    last = f"SELECT rowid FROM store.{table} ORDER BY rowid DESC LIMIT ?"
    return f"FROM store.{table} WHERE rowid >= {_one(connection, f'SELECT min(rowid) FROM ({last})', count)}"


def copy_in_parts(connection: DuckDBPyConnection, table: str, rows: str, order: str) -> None:
    """Fills a table of the database `fresh` from a query, a bounded stretch of `order` at a time."""
    stretches = connection.execute(
        f"""SELECT min(place)::VARCHAR, max(place)::VARCHAR, typeof(min(place)) FROM (
            SELECT place, sum(size) OVER (ORDER BY place) // {_COPIED_BYTES} AS part
            FROM (SELECT {order} AS place, {_size(table)} AS size FROM ({rows}))
        ) GROUP BY part ORDER BY part"""
    ).fetchall()
    columns = schema.column_list(schema.tables()[table])
    for start, end, kind in stretches:
        connection.execute(
            f"""INSERT INTO fresh.store.{table} SELECT {columns} FROM ({rows})
            WHERE {order} BETWEEN ?::{kind} AND ?::{kind} ORDER BY {order}""",
            [start, end],
        )
        connection.execute("CHECKPOINT fresh")


def _size(table: str) -> str:
    lengths = {"VARCHAR": "strlen", "BLOB": "octet_length"}
    columns = schema.tables()[table].items()
    return " + ".join(
        ["0", *(f'coalesce({lengths[kind]}("{name}"), 0)' for name, kind in columns if kind in lengths)]
    )


def _one(connection: DuckDBPyConnection, sql: str, *values: object) -> int:
    found: int = connection.execute(sql, values).fetchall()[0][0]
    return found
