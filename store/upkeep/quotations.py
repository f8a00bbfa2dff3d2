"""Finding a person's messages, and their passages, inside everyone else's text, in one pass over it."""

import json
import re
from datetime import datetime

import pyarrow
from ahocorasick_rs import AhoCorasick
from duckdb import DuckDBPyConnection

from tapeduck.wire.jsontext import to_column
from tapeduck.wire.passages import PARTICULAR, rank, split_passages

_SHORTEST = 20
_LONGEST = 400
"""Of a longer message, this much of its start stands for the whole."""
_PAGE = 500
_SETS_OFF = re.compile(r"[\n:>\"'\]*-] *\Z")
_MATCH = pyarrow.schema(
    {"id": "int64", "call_id": "string", "is_reply": "bool", "quote": "int64", "length": "int64"}
    | {"said_at": pyarrow.timestamp("us", "UTC"), "is_whole": "bool", "is_set_off": "bool"}
)


def find_quotations(connection: DuckDBPyConnection) -> None:
    """Fills the table `matches` from `spoken` and `searched`: see forget.sql."""
    quotes: dict[str, tuple[datetime, bool]] = {}
    for text, said_at in connection.execute("FROM spoken ORDER BY said_at").fetchall():
        whole = [text[:_LONGEST]] * (len(text) >= _SHORTEST)
        for quote in [*whole, *(one for one in split_passages(text) if rank(one) & PARTICULAR)]:
            for spelling in (quote, to_column(quote)[1:-1], json.dumps(quote)[1:-1]):
                quotes.setdefault(spelling[:_LONGEST], (said_at, quote in whole))
    patterns, facts, found = list(quotes), list(quotes.values()), []
    matcher = AhoCorasick(patterns)
    cursor = connection.execute("FROM searched WHERE text != '' AND ?", [bool(patterns)])
    while page := cursor.fetchmany(_PAGE):
        for *place, text in page:
            matches = matcher.find_matches_as_indexes(text, overlapping=True)
            for number, start, end in {match[0]: match for match in reversed(matches)}.values():
                is_set_off = _SETS_OFF.search(text, max(0, start - 8), start) is not None
                found.append(
                    dict(
                        zip(
                            _MATCH.names,
                            (*place, number, end - start, *facts[number], is_set_off),
                            strict=True,
                        )
                    )
                )
    connection.register("matches", pyarrow.Table.from_pylist(found, _MATCH))
