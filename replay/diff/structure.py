"""JSON values and tool calls, compared by path."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from rapidfuzz.distance import Prefix

from tapeduck.replay.diff.words import quoted
from tapeduck.store.records import ToolCall
from tapeduck.wire.jsontext import NotJSON, loads, to_column

Path = tuple[str | int, ...]

_ABSENT = object()
_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)
_STEP = re.compile(r"[^.\[\]]+")
_MOST_PAIRED = 30
_LEAD = 15


def as_document(text: str) -> tuple[Any, bool] | None:
    """The object or array that is all of the text, and whether a code fence is around it."""
    fenced = _FENCE.fullmatch(text)
    inner = (fenced[1] if fenced else text).strip()
    try:
        return (loads(inner), fenced is not None) if inner.startswith(("{", "[")) else None
    except NotJSON:
        return None


def embedded_document(text: str) -> tuple[Any, str] | None:
    """The one object, or array of objects, within some prose, and that prose."""
    start, end = text.find("{"), text.rfind("}") + 1
    if start < 0 or end <= start:
        return None
    head, tail = text[:start].rstrip(), text[end:].lstrip()
    is_array = head.endswith("[") and tail.startswith("]")
    found = as_document(f"[{text[start:end]}]" if is_array else text[start:end])
    return (found[0], f"{head}\n{tail}") if found else None


def value_changes(old: Any, new: Any, ignore: Sequence[str] = (), tool: str | None = None) -> list[str]:
    """An ignored path covers all below it, and may start with the tool's name."""
    patterns = [_pattern(text) for text in ignore]
    return [
        _describe(path, was, now)
        for path, was, now in _differences(old, new, ())
        if not any(p.match(_key(path)) or (tool and p.match(_key((tool, *path)))) for p in patterns)
    ]


def tool_call_changes(
    old: Sequence[ToolCall], new: Sequence[ToolCall], ignore: Sequence[str] = ()
) -> list[str]:
    """Ids and order do not matter: each call is paired with the closest one of its name."""
    reasons = []
    for name in dict.fromkeys(call.name for call in (*old, *new)):
        before, after = ([arguments(call) for call in calls if call.name == name] for calls in (old, new))
        if not (before and after):
            reasons.append(f"{name} {'no longer' if before else 'now'} called")
            continue
        if len(before) != len(after):
            reasons.append(f"calls to {name}: {len(before)} → {len(after)}")
        reasons += [f"{name}: {change}" for change in _paired_changes(before, after, ignore, name)]
    return reasons


def arguments(call: ToolCall) -> Any:
    """Parsed, or else the text as the model wrote it."""
    try:
        return loads((call.arguments or "").strip() or "{}")
    except NotJSON:
        return call.arguments


def show_path(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def _paired_changes(
    before: list[Any], after: list[Any], ignore: Sequence[str], name: str | None
) -> Iterator[str]:
    if len(before) > _MOST_PAIRED or len(after) > _MOST_PAIRED:
        for was, now in zip(sorted(before, key=to_column), sorted(after, key=to_column), strict=False):
            yield from value_changes(was, now, ignore, name)
        return
    pairs = [
        (value_changes(was, now, ignore, name), i, j)
        for i, was in enumerate(before)
        for j, now in enumerate(after)
    ]
    old_left, new_left = set(range(len(before))), set(range(len(after)))
    for changes, i, j in sorted(pairs, key=lambda pair: len(pair[0])):
        if i in old_left and j in new_left:
            old_left.remove(i)
            new_left.remove(j)
            yield from changes


def _differences(old: Any, new: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), (*path, key))
    elif isinstance(old, list) and isinstance(new, list):
        for index in range(max(len(old), len(new))):
            was, now = (values[index] if index < len(values) else _ABSENT for values in (old, new))
            yield from _differences(was, now, (*path, index))
    elif isinstance(old, bool) != isinstance(new, bool) or (old != new and repr(old) != repr(new)):
        yield path, old, new  # in Python, True is 1 and NaN is not NaN


def _describe(path: Path, was: Any, now: Any) -> str:
    name = quoted(show_path(path)) or "the value"
    if was is _ABSENT or now is _ABSENT:
        return f"{name} {_show(now)} added" if was is _ABSENT else f"{name} {_show(was)} removed"
    if isinstance(was, str) and isinstance(now, str):
        # Long texts are quoted from near where they part, or both quotes would read the same.
        start = Prefix.similarity(was, now) - _LEAD
        was, now = (f"…{was[start:]}", f"…{now[start:]}") if start > _LEAD else (was, now)
    return f"{name} {_show(was)} → {_show(now)}"


def _show(value: Any) -> str:
    return quoted(to_column(value))


def _key(path: Path) -> str:
    return "".join(f"{step}\0" for step in path)


@lru_cache(maxsize=64)
def _pattern(text: str) -> re.Pattern[str]:
    """`*` is any one key or index, and `**` any number of them."""
    wild = {"*": "[^\0]*\0", "**": "(?:[^\0]*\0)*"}
    steps = _STEP.findall(re.sub(r"^\$(?=[.\[])", "", text).replace("[]", "[*]").replace("..", ".**."))
    return re.compile("".join(wild.get(step) or re.escape(step) + "\0" for step in steps) or "(?!)")
