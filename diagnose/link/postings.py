"""Which nodes bear which mark.

Marks are random, so writing each to its place in a large table would cost a page apiece. Recent ones
wait in memory, backed by a log that is only appended to, and reach the table in sorted bulk. Most
marks of childless calls are withdrawn before that.
"""

import sqlite3
from bisect import insort
from collections.abc import Collection
from typing import Any

from msgspec import msgpack

from tapeduck.wire.compression import zstd

_MOST_RECENT = 60_000


class Postings:
    SCHEMA = """
        CREATE TABLE marks (mark INTEGER, node INTEGER, PRIMARY KEY (mark, node)) WITHOUT ROWID;
        CREATE TABLE recent_marks (changes BLOB);"""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._run = db, db.cursor().execute
        self._recent: dict[int, list[int]] = {}
        self._unsaved: list[tuple[int, int]] = []
        """Each a mark and a node. The node is negative where the mark was withdrawn."""
        for (changes,) in self._run("SELECT changes FROM recent_marks ORDER BY rowid").fetchall():
            for mark, node in unpacked(changes):
                (self.add if node > 0 else self.remove)(mark, abs(node))
        self._logged, self._unsaved = len(self._unsaved), []

    def add(self, mark: int, node: int) -> None:
        nodes = self._recent.setdefault(mark, [])
        if not nodes or node > nodes[-1] or node not in nodes:
            insort(nodes, node)
            self._unsaved.append((mark, node))

    def remove(self, mark: int, node: int) -> None:
        nodes = self._recent.get(mark, [])
        if node not in nodes:
            self._run("DELETE FROM marks WHERE mark = ? AND node = ?", (mark, node))
            return
        nodes.remove(node)
        self._unsaved.append((mark, -node))
        if not nodes:
            del self._recent[mark]

    def latest(self, mark: int, limit: int) -> list[int]:
        nodes = self._recent.get(mark, [])[: -limit - 1 : -1]
        if len(nodes) < limit:
            query = "SELECT node FROM marks WHERE mark = ? ORDER BY node DESC LIMIT ?"
            if older := self._run(query, (mark, limit)).fetchall():
                return sorted({*nodes, *(node for (node,) in older)}, reverse=True)[:limit]
        return nodes

    def in_use(self, marks: Collection[int]) -> set[int]:
        """One query, where most of many marks will turn out to have no node."""
        query = "SELECT value FROM json_each(?) WHERE EXISTS (SELECT 1 FROM marks WHERE mark = value)"
        older = self._run(query, (str(list(marks)),)) if marks else ()
        return {mark for (mark,) in older} | (self._recent.keys() & marks)

    def save(self) -> None:
        """In the open transaction."""
        if self._logged + len(self._unsaved) >= _MOST_RECENT:
            rows = [(mark, node) for mark in sorted(self._recent) for node in self._recent[mark]]
            self._db.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?)", rows)
            self._run("DELETE FROM recent_marks")
            self._recent, self._unsaved, self._logged = {}, [], 0
        elif self._unsaved:
            self._run("INSERT INTO recent_marks VALUES (?)", (packed(self._unsaved),))
            self._logged, self._unsaved = self._logged + len(self._unsaved), []


def packed(items: list[Any]) -> bytes:
    return zstd.compress(msgpack.encode(items), options={zstd.CompressionParameter.checksum_flag: 1})


def unpacked(blob: bytes) -> list[Any]:
    try:
        return list(msgpack.decode(zstd.decompress(blob)))
    except zstd.ZstdError as error:
        raise sqlite3.DatabaseError(error) from error
