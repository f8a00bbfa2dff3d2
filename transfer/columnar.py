"""Calls as Parquet, one row each, in types that Spark, DuckDB and pandas all read.

Exports and shipped files have this one schema. A row stands alone: it repeats its whole history.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from tapeduck.store.db import schema
from tapeduck.store.db.engine import memory_connection
from tapeduck.store.db.rows import CALL_FIELDS
from tapeduck.store.errors import BadRecord
from tapeduck.store.records import Call, batches
from tapeduck.transfer.call_fields import MARK, to_fields

_HEADERS = ("request_headers", "response_headers")
_PAIRS = "STRUCT(name VARCHAR, value VARCHAR)[]"
_MESSAGE = """STRUCT(
    role VARCHAR, kind VARCHAR, content VARCHAR, hash VARCHAR, digest BLOB,
    chars INTEGER, media INTEGER, tool_call_ids VARCHAR[], answers VARCHAR, also_answers VARCHAR[],
    passages BIGINT[]
)"""
_AS_STORED = (
    *CALL_FIELDS,
    "reply_hashes",
    "reply_item_ids",
    "reply_passages",
    "key_tag",
    "tool_calls",
    "chunk_sizes",
    "chunk_ms",
)
_ROWS_READ = 128


def write_parquet(file: IO[bytes], calls: Iterable[Call], host: str | None = None) -> int:
    """Returns the number of rows."""
    count = 0
    with pyarrow.parquet.ParquetWriter(
        file, _schema(), compression="zstd", write_page_checksum=True
    ) as writer:
        for batch in batches(calls):
            rows = [to_fields(call) | {"host": host} for call in batch]
            writer.write_table(pyarrow.Table.from_pylist(rows, _schema()))
            count += len(rows)
    return count


def read_parquet(path: Path) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each row's fields, with the share of the file read so far."""
    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            if MARK not in file.schema_arrow.names:
                raise BadRecord("this Parquet file was not written by `tapeduck export` or `tapeduck ship`")
            pages = file.iter_batches(_ROWS_READ, use_threads=False)
            number = 0
            for number, row in enumerate((row for page in pages for row in page.to_pylist()), start=1):
                yield (
                    number / file.metadata.num_rows,
                    row | {name: _pairs(row.get(name)) for name in _HEADERS},
                )
            if number != file.metadata.num_rows:
                raise ValueError(f"it should have {file.metadata.num_rows:,} rows, and has {number:,}")
    except (pyarrow.ArrowException, OSError, ValueError, ArithmeticError) as error:
        raise BadRecord(f"the Parquet file is damaged or incomplete ({error})") from None


def _pairs(headers: Any) -> Any:
    if not isinstance(headers, list):
        return headers
    return [tuple(pair.values()) if isinstance(pair, dict) else pair for pair in headers]


@cache
def _schema() -> Any:
    stored = schema.tables()["call_rows"]
    types = {MARK: "INTEGER", "host": "VARCHAR"} | {name: stored[name] for name in _AS_STORED}
    types |= {"messages": f"{_MESSAGE}[]", "tools": _MESSAGE, "request": "BLOB", "response": "BLOB"}
    types |= dict.fromkeys(_HEADERS, _PAIRS)
    nulls = schema.typed_nulls(types)
    with memory_connection() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        row: Any = connection.sql(f"SELECT {nulls}").to_arrow_table()
    return row.schema
