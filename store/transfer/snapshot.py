"""Calls as one stand-alone DuckDB file: an archive of its own, with the same views.

It is built as the archiver builds any other, so it holds no byte of a call that was not selected.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from tapeduck.store.archive import Archive
from tapeduck.store.db import database, schema
from tapeduck.store.db.tables import move_tail
from tapeduck.store.db.tail import Progress, write_batch
from tapeduck.store.errors import TapeduckError
from tapeduck.store.folder import FORMAT_VERSION, Folder
from tapeduck.store.ingest.decoder import Decoder
from tapeduck.store.records import Call, Row
from tapeduck.store.selection import Selection
from tapeduck.store.transfer.batches import BATCH_BYTES, batches
from tapeduck.store.transfer.fields import BadRecord

_OWN_TABLES = ("call_rows", "pieces", "progress")
_ROWS_A_BATCH = 1000
_BATCHES_A_MOVE = 10


def write_snapshot(path: Path, calls: Iterable[Call], rows: Iterable[Row]) -> None:
    with TemporaryDirectory(dir=path.parent) as scratch:
        folder = Folder(Path(scratch))
        folder.create()
        database.create(folder.database)
        progress = Progress()
        for some_calls, some_rows in _parts(calls, iter(rows)):
            progress = write_batch(folder, progress, some_calls, some_rows, {})
            if progress.batch % _BATCHES_A_MOVE == 0:
                _move(folder)
        _move(folder)
        folder.database.replace(path)


def side_rows(archive: Archive, selection: Selection) -> Iterator[Row]:
    """Findings, replay results and the like: all of them, or those about the selected calls."""
    tables = {name: columns for name, columns in schema.tables().items() if name not in _OWN_TABLES}
    calls, values = archive.resolve(selection).query()
    runs = " UNION ".join(
        f"SELECT run_id FROM store.all_{name} WHERE call_id IN ({calls})"
        for name, columns in tables.items()
        if {"run_id", "call_id"} <= columns.keys()
    )
    for name, columns in tables.items():
        if selection == Selection():
            condition = "true"
        elif "call_id" in columns:
            condition = f"call_id IN ({calls})"
        elif "run_id" in columns and runs:
            condition = f"run_id IN ({runs})"
        else:
            continue
        with archive.stream(f"FROM store.all_{name} WHERE {condition}", values) as (names, _, rows):
            yield from (Row(name, dict(zip(names, row, strict=True))) for row in rows)


def read_snapshot(path: Path, decoder: Decoder) -> Iterator[tuple[float, Call]]:
    """Each call of a stand-alone file or a whole archive, with the share read so far. Neither is changed."""
    with TemporaryDirectory() as scratch:
        folder = Folder.at(path)
        if not folder.exists():
            folder = Folder(Path(scratch))
            folder.database.symlink_to(path.resolve())
        archive = Archive(folder.root)
        try:
            total, is_older = archive.count(Selection()), database.stored_version(folder) < FORMAT_VERSION
            for number, call in enumerate(archive.calls(), start=1):
                yield min(1.0, number / max(total, 1)), decoder.upgraded(call) if is_older else call
        except (TapeduckError, duckdb.Error) as error:
            raise BadRecord(str(error).replace(str(folder.database), "it").rstrip(".")) from None


def _parts(calls: Iterable[Call], rows: Iterator[Row]) -> Iterator[tuple[list[Call], list[Row]]]:
    for batch in batches(calls):
        yield batch, []
    some: list[Row] = []
    size = 0
    for row in rows:
        some.append(row)
        size += sum(len(value) for value in row.values.values() if isinstance(value, bytes))
        if len(some) >= _ROWS_A_BATCH or size >= BATCH_BYTES:
            yield [], some
            some, size = [], 0
    yield [], some


def _move(folder: Folder) -> None:
    with database.writing(folder, timeout=30) as connection:
        move_tail(connection, folder)
