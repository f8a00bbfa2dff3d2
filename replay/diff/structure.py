"""JSON values and tool calls, compared by path."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rapidfuzz.distance import Prefix

from tapeduck.replay.diff.words import quoted
from tapeduck.wire.differences import ABSENT, json_differences
from tapeduck.wire.jsontext import NotJSON, loads, to_column
from tapeduck.wire.message import ToolCall
from tapeduck.wire.paths import IGNORED, Path, parse_path, without, write_path

_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)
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
    for path in map(parse_path, ignore):
        old, new = (_without(value, path, tool) for value in (old, new))
    found = json_differences(old, new)
    return [
        _describe(*one) for one in found if (one.old, one.new) not in ((IGNORED, ABSENT), (ABSENT, IGNORED))
    ]


def tool_call_changes(
    old: Sequence[ToolCall], new: Sequence[ToolCall], ignore: Sequence[str] = ()
) -> list[str]:
    """Ids and order do not matter: each call is paired with the closest one of its name."""
    reasons = []
    for name in dict.fromkeys(call.full_name for call in (*old, *new)):
        before, after = (
            [arguments(call) for call in calls if call.full_name == name] for calls in (old, new)
        )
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


def _describe(path: Path, was: Any, now: Any) -> str:
    name = quoted(write_path(path)) or "the value"
    if was is ABSENT or now is ABSENT:
        return f"{name} {_show(now)} added" if was is ABSENT else f"{name} {_show(was)} removed"
    if isinstance(was, str) and isinstance(now, str):
        # Long texts are quoted from near where they part, or both quotes would read the same.
        start = Prefix.similarity(was, now) - _LEAD
        was, now = (f"…{was[start:]}", f"…{now[start:]}") if start > _LEAD else (was, now)
    return f"{name} {_show(was)} → {_show(now)}"


def _show(value: Any) -> str:
    return quoted(to_column(value))


def _without(value: Any, path: Path, tool: str | None) -> Any:
    value = without(value, path)
    return value if tool is None else without({tool: value}, path).get(tool)
