"""Nodes, and the marks by which they are found again, in SQLite. It holds hashes and ids, but no text.

Neighbouring nodes are much alike, so they are compressed together, in pages. Of what was said, a node keeps
only what it adds to its *base*. That is its parent, but every 16th turn builds on the 16th before it, every
256th on the 256th, and so on, so that loading one takes few steps. Nothing is kept until `commit`.
"""

import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, islice, pairwise
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from tapeduck.diagnose.link.marks import home_mark, side_mark
from tapeduck.diagnose.link.node import UNSAID, Key, Node
from tapeduck.diagnose.link.postings import Postings, packed, unpacked

CANDIDATES = 6
"""How many of the latest calls are worth a look, where a mark or a conversation has more."""

_FORMAT = 9
_STRIDE = 16
_PAGE_NODES, _UNSAVED_PAGES = 32, 8
_BUSIEST_TURN = 256
"""So many calls of sub-agents and side jobs may stand between two turns."""
_SIDE_CALLS = 64
_CACHED_BYTES, _NODE_BYTES = 8 << 20, 1500
_SETTINGS = """PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -8192; PRAGMA journal_size_limit = 4194304"""
_SCHEMA = f"""BEGIN; {Postings.SCHEMA}
    CREATE TABLE pages (number INTEGER PRIMARY KEY, nodes BLOB);
    CREATE TABLE progress AS SELECT NULL AS batch, 1 AS next_id;
    PRAGMA user_version = {_FORMAT}; COMMIT"""

_read_page = lru_cache(maxsize=16)(unpacked)
_encode = msgpack.Encoder(enc_hook=bytes.fromhex).encode
_decode = msgpack.Decoder(tuple[int | None, Node], dec_hook=lambda _, key: Key(key.hex())).decode


class Index:
    batch: int | None
    """The archive's last batch at the last commit."""
    next_id: int

    def __init__(self, path: Path | None = None) -> None:
        """Without a path it is temporary: in memory while it is small, then in a file without a name."""
        self._db = sqlite3.connect(path or "", isolation_level=None, check_same_thread=False)
        try:
            self._db.executescript(_SETTINGS)
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found == 0:
                self._db.executescript(_SCHEMA)
            elif found != _FORMAT:
                raise sqlite3.DatabaseError(f"it has format {found}")
            self._db.execute("BEGIN")
            self.batch, self.next_id = self._db.execute("SELECT * FROM progress").fetchone()
            self.marks = Postings(self._db)
        except sqlite3.Error:
            self._db.close()
            raise
        self._unsaved: dict[int, list[bytes]] = {}
        self._young: dict[int, Node] = {}
        self._old: dict[int, Node] = {}
        self._young_bytes = 0

    def commit(self, batch: int | None) -> None:
        self._save()
        self._db.execute("UPDATE progress SET batch = ?, next_id = ?", (batch, self.next_id))
        self._db.execute("COMMIT")
        self._db.execute("BEGIN")
        self.batch = batch

    def close(self) -> None:
        self._db.close()

    def put(self, node: Node) -> Node:
        """Adds the node with the number `next_id`, or replaces an earlier one."""
        if len(self._unsaved) > _UNSAVED_PAGES:
            self._save()
        number, at = divmod(node.id - 1, _PAGE_NODES)
        page = self._unsaved[number] = self._page(number)
        page[at : at + 1] = [_encoded(node, self._base(node))]
        self.next_id = max(self.next_id, node.id + 1)
        return self._cached(node)

    def enlist(self, node: Node) -> None:
        """Files it with its conversation and its parent: when it is new, and after each change of place."""
        home = home_mark(node.conversation)
        self.marks.add(home, node.id)
        if not node.is_aside:
            self.marks.add(node.parent or ~home, node.id)
        if node.is_side and (node.is_aside or node.parent is None):
            self.marks.add(side_mark(node.conversation), node.id)

    def node(self, number: int) -> Node:
        return self._young.get(number) or self._cached(self._old.get(number) or self._load(number))

    def outline(self, number: int) -> Node:
        """Quicker than `node`, for a caller that will not read its history."""
        return self._young.get(number) or self._old.get(number) or self._stored(number)[1]

    def parent(self, node: Node) -> Node | None:
        return None if node.parent is None else self.node(node.parent)

    def marked(self, mark: int, limit: int = CANDIDATES) -> list[Node]:
        """Latest first, as are all the lists below."""
        return [self.node(number) for number in self.marks.latest(mark, limit)]

    def latest(self, conversation: str | None, limit: int = CANDIDATES) -> list[Node]:
        found = self.marked(home_mark(conversation), limit)
        return [node for node in found if node.conversation == conversation]

    def turns(self, conversation: str | None, limit: int | None = CANDIDATES) -> Iterator[Node]:
        """The latest calls of its main thread. They are loaded only as they are needed."""
        calls = map(self.node, self._members(conversation, _BUSIEST_TURN)) if conversation else ()
        return islice((n for n in calls if n.conversation == conversation and not n.is_side), limit)

    def side_calls(self, conversation: str | None) -> list[Node]:
        """The calls with which its side jobs and sub-agents began their latest runs."""
        found = self.marked(side_mark(conversation), _SIDE_CALLS)
        return [node for node in found if node.conversation == conversation and node.is_side]

    def ancestry(self, node: Node | None) -> Iterator[Node]:
        """The node, its parent, and so on."""
        while node:
            yield node
            node = self.parent(node)

    def children(self, parent: Node | None, conversation: str | None, limit: int = 8) -> list[Node]:
        """The latest turns there that continue `parent`, or that open the conversation."""
        number = parent.id if parent else None
        found = self.marked(number or ~home_mark(conversation), limit)
        return [n for n in found if not n.is_aside and n.parent == number and n.conversation == conversation]

    def child(self, node: Node) -> Node | None:
        return next(iter(self.children(node, node.conversation, 1)), None)

    def end_of(self, node: Node, *, in_its_turn: bool = False) -> Node:
        """The latest call on the way down from it, or only down its tool loop."""
        while (child := self.child(node)) and not (in_its_turn and child.questions != node.questions):
            node = child
        return node

    def find(self, conversation: str | None, call_id: str | None) -> Node | None:
        calls = map(self.outline, self._members(conversation, self.next_id)) if call_id else ()
        return next((self.node(call.id) for call in calls if call.call_id == call_id), None)

    def _members(self, conversation: str | None, limit: int) -> Iterator[int]:
        """Most callers stop at the first or the second."""
        yield from self.marks.latest(home_mark(conversation), 2)
        yield from self.marks.latest(home_mark(conversation), limit)[2:]

    def _base(self, node: Node) -> Node | None:
        steps, number = 1, node.parent
        while node.depth % (steps * _STRIDE) == 0:
            steps *= _STRIDE
        for _ in range(steps - 1):
            number = number and self.outline(number).parent
        return self.node(number) if number else None

    def _cached(self, node: Node) -> Node:
        """Two generations bound the cache at no cost to a hit."""
        self._young_bytes += _NODE_BYTES + 16 * len(node.said)
        if self._young_bytes > _CACHED_BYTES:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young[node.id] = node
        return node

    def _load(self, number: int) -> Node:
        base, node = self._stored(number)
        said = (self.node(base).said if base else ()) + node.said
        if node.places is None:
            return replace(node, said=said, sent=said)
        places, unsaid = tuple(accumulate(node.places)), iter(node.sent)
        sent = tuple([next(unsaid) if place == UNSAID else said[place] for place in places])
        return replace(node, said=said, sent=sent, places=places)

    def _stored(self, number: int) -> tuple[int | None, Node]:
        page, at = divmod(number - 1, _PAGE_NODES)
        return _decode(self._page(page)[at])

    def _page(self, number: int) -> list[bytes]:
        if number in self._unsaved:
            return self._unsaved[number]
        row = self._db.execute("SELECT nodes FROM pages WHERE number = ?", (number,)).fetchone()
        return list(_read_page(row[0])) if row else []

    def _save(self) -> None:
        rows = [(number, packed(page)) for number, page in self._unsaved.items()]
        self._db.executemany("INSERT OR REPLACE INTO pages VALUES (?, ?)", rows)
        self._unsaved = {}
        self.marks.save()


def _encoded(node: Node, base: Node | None) -> bytes:
    """Of `sent`, only the keys that were not said are kept, and of `places` the steps, which are mostly 1."""
    pairs = zip(node.sent, node.places or (), strict=False)
    unsaid = tuple([key for key, place in pairs if place == UNSAID])
    steps = node.places and tuple([place - before for before, place in pairwise((0, *node.places))])
    added = node.said[len(base.said) if base else 0 :]
    return _encode((base and base.id, replace(node, said=added, sent=unsaid, places=steps)))
