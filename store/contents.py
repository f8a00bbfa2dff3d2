"""Reading what an archive holds just now.

Every method opens the file briefly, so a long job never keeps the archiver out.
"""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import duckdb
from duckdb import DuckDBPyConnection

from tapeduck.store.db import database, schema
from tapeduck.store.db.engine import beware_of
from tapeduck.store.db.rows import CALL_COLUMNS, PIECE_COLUMNS, SKELETON_COLUMNS, read_call, read_piece
from tapeduck.store.decoder import Decoder
from tapeduck.store.errors import TapeduckError, UsageError
from tapeduck.store.folder import Folder
from tapeduck.store.pricing import Pricing
from tapeduck.store.privacy.keys import Keys
from tapeduck.store.privacy.redactor import Redactor
from tapeduck.store.privacy.rules import needs_redaction
from tapeduck.store.recorded_settings import with_recorded
from tapeduck.store.records import Call, Row
from tapeduck.store.selection import MIN_ENDING, PROVIDER_ID_CALLS, Selection, provider_id_values
from tapeduck.store.settings import StoreSettings

Parameters = Sequence[Any] | Mapping[str, Any]
RowStream = tuple[list[str], list[str], Iterator[tuple[Any, ...]]]
IdKind = Literal["call", "conversation", "run"]

_ID_VIEWS = {"call": "calls", "conversation": "calls", "run": "replay_runs"}
_LISTS = {"call": "tapeduck calls", "conversation": "tapeduck calls", "run": "tapeduck runs"}
_CALL_TABLES = ("call_rows", "pieces", "progress")
_PAGE_CALLS = 2000
_PAGE_BYTES = 48 << 20
_SHORT_LIST = 200


@dataclass(frozen=True)
class Result:
    columns: list[str]
    types: list[str]
    rows: list[tuple[Any, ...]]

    def dicts(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


class Contents:
    def __init__(self, path: str | os.PathLike[str], settings: StoreSettings | None = None) -> None:
        self.folder = Folder.at(path)
        self.settings = with_recorded(self.folder, settings or StoreSettings())
        self.keys = Keys(self.settings.privacy, self.folder)
        self.pricing = Pricing(self.settings.models)

    @contextmanager
    def connect(self) -> Iterator[DuckDBPyConnection]:
        """A read-only connection. While it is open the tail grows, so close it soon."""
        with database.reading(self.folder) as connection:
            yield connection

    def kept_open(self) -> AbstractContextManager[None]:
        """For several reads in a row, which then open the file once."""
        return database.kept_open(self.folder)

    def query(self, sql: str, parameters: Parameters = ()) -> Result:
        with self.connect() as connection, sql_errors():
            beware_of(connection, sql)
            cursor = connection.execute(sql, parameters or None)
            return Result(*_describe(cursor), cursor.fetchall())

    @contextmanager
    def stream(self, sql: str, parameters: Parameters = ()) -> Iterator[RowStream]:
        """Column names, types and rows. The rows wait in a temporary file, so a slow reader holds no lock."""
        with tempfile.SpooledTemporaryFile(_PAGE_BYTES) as spool:
            with self.connect() as connection, sql_errors():
                beware_of(connection, sql)
                cursor = connection.execute(sql, parameters or None)
                columns, types = _describe(cursor)
                pages = 0
                while rows := cursor.fetchmany(_PAGE_CALLS):
                    pickle.dump(rows, spool)
                    pages += 1
            spool.seek(0)
            yield columns, types, chain.from_iterable(pickle.load(spool) for _ in range(pages))

    def find_id(self, kind: IdKind, text: str) -> str | None:
        """The id that is `text`, or the only one that ends with it. A call also has its provider's ids."""
        column, source = f"{kind}_id", _ID_VIEWS[kind]
        with self.connect() as connection:
            if connection.execute(f"SELECT 1 FROM {source} WHERE {column} = ? LIMIT 1", [text]).fetchone():
                return text
            if kind == "conversation" and (stored := self.spellings(text)[-1]) != text:
                text = stored
            found = []
            if len(text) >= MIN_ENDING:
                search = f"SELECT DISTINCT {column} FROM {source} WHERE suffix({column}, ?) LIMIT 4"
                found = [str(row[0]) for row in connection.execute(search, [text]).fetchall()]
            if kind == "call" and not found and (values := provider_id_values(text)):
                rows = connection.execute(f"{PROVIDER_ID_CALLS} ORDER BY call_id LIMIT 4", values).fetchall()
                if len(found := [str(row[0]) for row in rows]) > 1:
                    raise UsageError(f"Several calls have the id {text!r}. Give one of {', '.join(found)}.")
        if len(found) > 1:
            raise UsageError(
                f"Several {kind}s end with {text!r}, such as {', '.join(found)}. Give more of the id."
            )
        return found[0] if found else None

    def resolve_id(self, kind: IdKind, text: str) -> str:
        if found := self.find_id(kind, text):
            return found
        raise UsageError(f"No {kind} has an id that ends with {text!r}. `{_LISTS[kind]}` lists them.")

    def resolve(self, selection: Selection) -> Selection:
        """The selection with its ids and text as the archive has them, ready for `Selection.query`."""
        if selection.conversation is not None:
            whole = self.find_id("conversation", selection.conversation)
            selection = replace(selection, conversation=whole or selection.conversation)
        if selection.user is not None and (stored := self.spellings(selection.user)[-1]) != selection.user:
            found = self.query("SELECT 1 FROM calls WHERE user_id = ? LIMIT 1", [stored]).rows
            selection = replace(selection, user=stored) if found else selection
        if selection.text is not None and (stored := self.spellings(selection.text)[-1]) != selection.text:
            selection = replace(selection, redacted_text=stored)
        return selection

    def spellings(self, name: str) -> list[str]:
        """An app's id or a text to look for, and what the redaction rules make of it."""
        privacy = self.settings.privacy
        if not needs_redaction(name, privacy):  # then the salt, which this shell may lack, is not needed
            return [name]
        return [name, Redactor(privacy, Decoder(), self.folder).text(name)]

    def count(self, selection: Selection) -> int:
        sql, values = self.resolve(selection).query()
        return int(self.query(f"SELECT count(*) FROM ({sql})", values).rows[0][0])

    def call(self, call_id: str) -> Call:
        """One call, by its id or a unique ending."""
        return self.load([self.resolve_id("call", call_id)])[0]

    def calls(self, selection: Selection | None = None, *, bodies: bool = True) -> Iterator[Call]:
        """The selected calls, oldest first, a page at a time. Without `bodies` they also lack headers."""
        for page in self._pages(self.resolve(selection or Selection())):
            yield from self.load(page, bodies=bodies)

    def paged(self, call_ids: Sequence[str], *, bodies: bool = True) -> Iterator[Call]:
        """Like `load`, but a page of bounded size at a time."""
        sizes = "SELECT call_id, coalesce(request_bytes + response_bytes, 0) FROM store.all_call_rows"
        for start in range(0, len(call_ids), _PAGE_CALLS):
            some = call_ids[start : start + _PAGE_CALLS]
            with self.connect() as connection:
                found = dict(_fetch(connection, sizes, "call_id", some))
            for page in _by_size((call_id, found.get(call_id, 0)) for call_id in some):
                yield from self.load(page, bodies=bodies)

    def load(self, call_ids: Sequence[str], *, bodies: bool = True) -> list[Call]:
        """These calls, in this order. An id that is not in the archive is passed over.

        Their hashes are plain, so one that is to be written anywhere must go through `keys.keyed`.
        """
        if not call_ids:
            return []
        columns = ", ".join(CALL_COLUMNS if bodies else SKELETON_COLUMNS)
        ids_at = CALL_COLUMNS.index("message_ids")
        with self.connect() as connection:
            rows = _fetch(connection, f"SELECT {columns} FROM store.all_call_rows", "call_id", call_ids)
            wanted = set(chain.from_iterable([*row[ids_at], row[ids_at + 1]] for row in rows)) - {None}
            select = f"SELECT {', '.join(PIECE_COLUMNS)} FROM store.piece_texts"
            pieces = {row[0]: read_piece(row) for row in _fetch(connection, select, "id", sorted(wanted))}
        if len(pieces) < len(wanted):
            raise TapeduckError("A call refers to a message that is missing. `tapeduck verify` tells which.")
        found = {row[0]: row for row in rows}
        return [
            self.keys.plain(read_call(found[call_id], pieces)) for call_id in call_ids if call_id in found
        ]

    def side_rows(self, selection: Selection) -> Iterator[Row]:
        """Findings, replay results and the like: all of them, or those about the selected calls."""
        tables = {name: columns for name, columns in schema.tables().items() if name not in _CALL_TABLES}
        calls, values = self.resolve(selection).query()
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
            with self.stream(f"FROM store.all_{name} WHERE {condition}", values) as (names, _, rows):
                yield from (Row(name, dict(zip(names, row, strict=True))) for row in rows)

    def _pages(self, selection: Selection) -> Iterator[list[str]]:
        """The ids are fixed at the start, and held as Arrow: 50 bytes a call."""
        sql, values = selection.query(
            "call_id, started_at, coalesce(request_bytes + response_bytes, 0) AS size"
        )
        with self.connect() as connection, sql_errors():
            ordered = f"SELECT call_id, size FROM ({sql}) ORDER BY started_at, call_id"
            listed: Any = connection.sql(ordered, params=values).to_arrow_table()
        for batch in listed.to_batches(_PAGE_CALLS):
            yield from _by_size(zip(batch[0].to_pylist(), batch[1].to_pylist(), strict=True))


def _by_size(calls: Iterable[tuple[str, int]]) -> Iterator[list[str]]:
    page: list[str] = []
    page_size = 0
    for call_id, call_size in calls:
        page.append(call_id)
        page_size += call_size
        if page_size >= _PAGE_BYTES:
            yield page
            page, page_size = [], 0
    if page:
        yield page


@contextmanager
def sql_errors() -> Iterator[None]:
    """Turns DuckDB's complaint about a user's SQL into an error that is shown without a traceback."""
    try:
        yield
    except duckdb.Error as error:
        raise UsageError(str(error)) from None


def _describe(cursor: DuckDBPyConnection | None) -> tuple[list[str], list[str]]:
    if cursor is None or cursor.description is None:
        raise UsageError("The query holds no statement.")
    return [column[0] for column in cursor.description], [str(column[1]) for column in cursor.description]


def _fetch(
    connection: DuckDBPyConnection, select: str, key: str, wanted: Sequence[Any]
) -> list[tuple[Any, ...]]:
    """With a short list DuckDB skips row groups one by one. A long one gets a range and a join."""
    if not wanted:
        return []
    if len(wanted) <= _SHORT_LIST:
        return connection.execute(
            f"{select} WHERE {key} IN ({', '.join('?' * len(wanted))})", wanted
        ).fetchall()
    condition = f"{key} BETWEEN ? AND ? AND {key} IN (SELECT unnest(?))"
    return connection.execute(
        f"{select} WHERE {condition}", [min(wanted), max(wanted), list(wanted)]
    ).fetchall()
