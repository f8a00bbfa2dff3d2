"""The tail: one immutable Parquet file for each batch of rows that the tables have yet to take.

A message is written once, as a *piece* with an id, in the file of the first call that sent it. Later calls
hold only that id, whether the piece is still in the tail or has moved into the tables:

    file 1   pieces 1 system, 2 user       call [1, 2]
    file 2   pieces 3 assistant, 4 user    call [1, 2, 3, 4]

Each file also has one `progress` row that says how far each journal had been read, so its rename is the
commit of both.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import pyarrow
import pyarrow.parquet
from msgspec import Struct
from msgspec.structs import asdict

from tapeduck.store.db import schema
from tapeduck.store.db.engine import memory_connection
from tapeduck.store.db.rows import CALL_COLUMNS, call_row, piece_columns
from tapeduck.store.folder import FORMAT_VERSION, Folder, refuse_newer, replacing
from tapeduck.store.journal.reader import Cursor
from tapeduck.store.records import Call, Row
from tapeduck.wire.jsontext import present
from tapeduck.wire.stored import StoredMessage

_GENERATION_PIECES = 100_000
"""About 13 MB of ids: the histories of 1,000 long conversations."""
_GROUP_ROWS = 4096
"""In a large file, a reader of calls can then skip most of the pieces."""


class Progress(Struct, frozen=True):
    batch: int = 0
    next_piece_id: int = 0
    cursors: dict[str, Cursor] = {}
    format: int = FORMAT_VERSION
    sealed_calls: int = 0

    @classmethod
    def from_values(cls, values: dict[str, Any], source: Path) -> "Progress":
        refuse_newer(values["format"], source)
        cursors = msgspec.json.decode(values["cursors"], type=dict[str, Cursor])
        return msgspec.convert(present(values) | {"cursors": cursors}, cls)

    def as_values(self) -> dict[str, Any]:
        return asdict(self) | {"cursors": msgspec.json.encode(self.cursors)}


class PieceIds:
    """The ids of recent pieces, by digest. A forgotten one is written again, and the move drops it.

    Two generations bound its size at no cost to a hit.
    """

    def __init__(self) -> None:
        self.young: dict[bytes, int] = {}
        self.old: dict[bytes, int] = {}

    def age(self) -> None:
        if len(self.young) > _GENERATION_PIECES:
            self.old, self.young = self.young, {}

    def rename(self, ids: Iterable[tuple[bytes, int]]) -> None:
        self.young.update(ids)
        self.age()

    def clear(self) -> None:
        """For when pieces may have been lost or erased."""
        self.young, self.old = {}, {}


def batch_file(folder: Folder, batch: int) -> Path:
    return folder.tail / f"{batch:012d}.parquet"


def batch_of(file: Path) -> int:
    return int(file.stem)


def read_progress(file: Path) -> Progress:
    with pyarrow.parquet.ParquetFile(file) as opened:
        last = opened.read(Progress.__struct_fields__, use_threads=False)[-1:].to_pylist()[0]
    return Progress.from_values(last, file)


def referred_ids(file: Path) -> Any:
    """An Arrow array of the pieces that its calls refer to. A damaged file has none."""
    try:
        with pyarrow.parquet.ParquetFile(file) as opened:
            messages, tools = opened.read(["message_ids", "tools_id"], use_threads=False).columns
    except (pyarrow.ArrowException, OSError) as error:
        _raise_if_of_the_system(error)
        return pyarrow.array([], pyarrow.int64())
    return pyarrow.concat_arrays([messages.combine_chunks().flatten(), *tools.chunks]).unique()


def is_readable(file: Path) -> bool:
    try:
        with pyarrow.parquet.ParquetFile(file, page_checksum_verification=True) as opened:
            for group in range(opened.num_row_groups):
                opened.read_row_group(group, use_threads=False).validate(full=True)
    except (pyarrow.ArrowException, OSError) as error:
        _raise_if_of_the_system(error)
        return False
    return True


def _raise_if_of_the_system(error: Exception) -> None:
    """Then the file may be sound."""
    if getattr(error, "errno", None) or isinstance(error, MemoryError):
        raise error


class Misfit(Exception):
    """Some value fits no column."""


def write_batch(
    folder: Folder,
    before: Progress,
    ids: PieceIds,
    calls: Iterable[Call],
    rows: Iterable[Row],
    cursors: dict[str, Cursor],
) -> Progress:
    """The file is not compressed: it lives for a minute, and the tables compress what they take."""
    try:
        table, after = _batch(before, ids, calls, rows, cursors)
        with replacing(batch_file(folder, after.batch)) as draft:
            pyarrow.parquet.write_table(
                table,
                draft,
                compression="none",
                use_dictionary=False,
                row_group_size=_GROUP_ROWS,
                write_statistics=["part", "call_id", "started_at", "id", "file_batch"],
                store_schema=False,
                write_page_checksum=True,
            )
    except BaseException:
        ids.clear()  # it has learned of pieces that were never written
        raise
    ids.age()
    return after


def misfit(entry: Call | Row) -> str | None:
    """Why this entry cannot be written, if it cannot."""
    try:
        _batch(
            Progress(),
            PieceIds(),
            [entry] if isinstance(entry, Call) else [],
            [entry] if isinstance(entry, Row) else [],
            {},
        )
    except Misfit as error:
        return str(error)
    except Exception as error:
        return f"it could not be laid out ({type(error).__name__})"
    return None


def _batch(
    before: Progress, ids: PieceIds, calls: Iterable[Call], rows: Iterable[Row], cursors: dict[str, Cursor]
) -> tuple[Any, Progress]:
    pieces: list[StoredMessage] = []

    def add(message: StoredMessage) -> int:
        piece_id = ids.old.get(message.digest)
        if piece_id is None:
            pieces.append(message)
            piece_id = before.next_piece_id + len(pieces)
        ids.young[message.digest] = piece_id
        return piece_id

    known = ids.young.get
    call_rows = [
        call_row(
            call,
            [known(message.digest) or add(message) for message in call.messages],
            None if call.tools is None else known(call.tools.digest) or add(call.tools),
        )
        for call in calls
    ]
    after = Progress(
        before.batch + 1,
        before.next_piece_id + len(pieces),
        cursors,
        sealed_calls=before.sealed_calls + len(call_rows),
    )
    parts = {
        "call_rows": _part("call_rows", dict(zip(CALL_COLUMNS, zip(*call_rows, strict=True), strict=False))),
        "pieces": _part("pieces", piece_columns(before.next_piece_id + 1, pieces)),
    }
    by_table: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        by_table.setdefault(row.table, []).append(row.values)
    for table, values in by_table.items():
        if table not in schema.tables() or table in parts or table == "progress":
            raise Misfit(f"no table {table} takes rows")
        parts[table] = _side_part(table, values)
    parts["progress"] = _side_part("progress", [after.as_values()])

    table = pyarrow.concat_tables([_empty(), *parts.values()], promote_options="default")
    return table.append_column("file_batch", pyarrow.repeat(after.batch, len(table))), after


def _side_part(table: str, rows: Sequence[Mapping[str, Any]]) -> Any:
    return _part(table, {name: [row.get(name) for row in rows] for name in schema.tables()[table]})


def _part(table: str, columns: Mapping[str, Sequence[Any]]) -> Any:
    types, arrays = _empty().schema, {}
    for name, values in columns.items():
        try:
            arrays[name] = _array(values, types.field(name).type)
        except (ValueError, TypeError, OverflowError) as error:
            raise Misfit(f"{table}.{name} cannot hold its value ({type(error).__name__})") from None
    part = pyarrow.table(arrays)
    return part.append_column("part", pyarrow.repeat(table, len(part)))


def _array(values: Sequence[Any], kind: Any) -> Any:
    """Most columns hold one value throughout, which is then converted only once."""
    if len(values) > 1 and values[0] is values[-1] and values.count(values[0]) == len(values):
        return pyarrow.repeat(pyarrow.scalar(values[0], kind), len(values))
    return pyarrow.array(values, kind)


@cache
def _empty() -> Any:
    """A table with every column, so that all files have one schema."""
    nulls = schema.typed_nulls(schema.tail_columns())
    with memory_connection() as connection:
        return connection.sql(f"SET TimeZone = 'UTC'; SELECT {nulls} WHERE false").to_arrow_table()
