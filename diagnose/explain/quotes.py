"""Histories that an app pastes into one message, read row by row. Pure.

Such a request drops every earlier message, and yet the model still sees what they said.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable

_SPEAKER = re.compile(r"^\W*\w+(?: \w+)?:(?:\s+|$)")
"""Such as `Human: `. A template may call the same words a question now, and the user's in the next turn."""

SHORTEST_QUOTE = 20
"""In characters. Less, such as "yes" or "thanks", stands in a new message by chance."""


def is_quoted(text: str, inside: str, repeated: Collection[int] = ()) -> bool:
    """Whether all that a message said is still there. Its `repeated` rows were quotes themselves."""
    said = [row for at, row in enumerate(_rows(text)) if row and at not in repeated]
    return bool(said) and all(row in inside for row in said)


def repeated_rows(text: str, earlier: Iterable[str]) -> frozenset[int]:
    """The rows of a text that the earlier texts had. What is said once more than before is new."""
    unused = Counter(row for one in earlier for row in _rows(one))
    repeated: set[int] = set()
    for at, row in enumerate(_rows(text)):
        if unused[row] > 0 if row else at - 1 in repeated:
            unused[row] -= 1
            repeated.add(at)
    return frozenset(repeated)


def _rows(text: str) -> list[str]:
    return [_SPEAKER.sub("", row.strip()) for row in text.split("\n")]
