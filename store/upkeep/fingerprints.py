"""The fingerprints of the text that a copy strips, by which those calls can still be linked and checked."""

from collections.abc import Callable
from typing import Any

import pyarrow
from duckdb import DuckDBPyConnection

from tapeduck.store.db.rows import read_tool_calls
from tapeduck.wire.passages import Passages, reply_passages
from tapeduck.wire.stored import message_passages

_REPLIES = """
    SELECT call_id, reply_text, tool_calls FROM source_calls
    WHERE tier = 'full' AND call_id IN (FROM stripped)"""
_PIECES = """
    SELECT id, hash, coalesce(
        CASE WHEN plain THEN raw ->> (CASE WHEN raw ^@ '"' THEN '$' ELSE '$.content' END) ELSE text END, ''
    )
    FROM source_pieces SEMI JOIN to_strip USING (id)"""
_ROWS_AT_ONCE = 256


def fingerprint_stripped(connection: DuckDBPyConnection) -> None:
    """Fills the two tables that strip.sql leaves empty."""
    _fill(
        connection,
        "reply_fingerprints",
        _REPLIES,
        lambda text, made: reply_passages(text, read_tool_calls(made)),
    )
    _fill(connection, "piece_fingerprints", _PIECES, message_passages)


def _fill(connection: DuckDBPyConnection, table: str, query: str, read: Callable[..., Passages]) -> None:
    """The query gives a key, and the arguments of `read`."""
    connection.execute(query)
    batches: list[Any] = []
    while rows := connection.fetchmany(_ROWS_AT_ONCE):
        found = pyarrow.array([read(*row[1:]) or None for row in rows], pyarrow.list_(pyarrow.int64()))
        batches.append(pyarrow.table({"key": [row[0] for row in rows], "fingerprints": found}))
    if batches:
        connection.from_arrow(pyarrow.concat_tables(batches)).insert_into(table)
