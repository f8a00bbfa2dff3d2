"""Where two JSON values differ. Key order and 1.0 for 1 make no difference."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from tapeduck.wire.jsontext import canonical, whole_numbers
from tapeduck.wire.paths import Path

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "ABSENT"})()


class JsonDifference(NamedTuple):
    path: Path
    old: Any
    """ABSENT for a value that was added. Likewise `new`, for one that was removed."""
    new: Any


def json_differences(old: Any, new: Any, path: Path = ()) -> Iterator[JsonDifference]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from json_differences(old.get(key, ABSENT), new.get(key, ABSENT), (*path, key))
    elif isinstance(old, list) and isinstance(new, list):
        yield from _list_differences(old, new, path)
    elif old is ABSENT or new is ABSENT or _key(old) != _key(new):
        yield JsonDifference(path, old, new)


def _list_differences(old: list[Any], new: list[Any], path: Path) -> Iterator[JsonDifference]:
    """Aligned first, so that one new item is not reported as a change to all that follow it."""
    numbers: dict[bytes, int] = {}
    before, after = ([numbers.setdefault(_key(item), len(numbers)) for item in side] for side in (old, new))
    old_at = new_at = 0
    for old_end, new_end, size in Levenshtein.opcodes(before, after).as_matching_blocks():
        pairs = zip_longest(old[old_at:old_end], new[new_at:new_end], fillvalue=ABSENT)
        for offset, (was, now) in enumerate(pairs):
            yield from json_differences(was, now, (*path, (old_at if now is ABSENT else new_at) + offset))
        old_at, new_at = old_end + size, new_end + size


def _key(value: Any) -> bytes:
    """As JSON, where true is not 1. NaN would be written as null."""
    return canonical(whole_numbers(value)) if value == value else b"NaN"
