"""What differs between two replies' texts: as JSON, code or tables, by a marked answer, or as prose."""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from tapeduck.replay.diff.blocks import code_changes, split_code, split_tables
from tapeduck.replay.diff.changes import Change, worst
from tapeduck.replay.diff.context import Context
from tapeduck.replay.diff.marked import chosen_answer, marked_answer
from tapeduck.replay.diff.prose import prose_changes
from tapeduck.replay.diff.rules import Rules
from tapeduck.replay.diff.structure import as_document, embedded_document, value_changes
from tapeduck.replay.diff.words import quoted, words

_IDLE_SPACE = re.compile(r"(?<![A-Za-z]) | (?![A-Za-z])")
_WORDS_WITHOUT_WORKING = 30
_WORDS_OF_A_VALUE = 3


def text_changes(before: str, after: str, context: Context, rules: Rules) -> tuple[list[Change], bool]:
    """The changes, and whether they are those of plain prose."""
    if before == after:
        return [], False
    if not (before and after):
        return [Change("text", "action", quoted(before) or None, quoted(after) or None)], False
    was, now = as_document(before), as_document(after)
    if was and now:
        return value_changes(was[0], now[0], rules.ignore) + _format("in a code fence", was[1], now[1]), False
    if was or now:
        return _format("JSON", bool(was), bool(now)), False
    changes, old, new = _embedded_changes(before, after, rules)
    if is_respaced(old, new):
        return changes, False
    in_prose = _with_tables(old, new, context) if old and new else []
    in_answer = _answer_changes(before, after, context, rules)
    if in_answer is None and (old == before or new == after):
        return changes + in_prose, not (changes or any(change.kind == "cell" for change in in_prose))
    if in_answer or (in_answer == [] and (rules.answer or _has_working(before) or _has_working(after))):
        return in_answer + changes + _as_details(
            in_prose, lambda change: _is_mixed_up(change, context)
        ), False
    # The answer, code or JSON stands. What else is said may come or go, but not conflict.
    return changes + _as_details(in_prose, lambda change: bool(change.old and change.new)), False


def _embedded_changes(before: str, after: str, rules: Rules) -> tuple[list[Change], str, str]:
    """Those of the code and JSON within two texts, and the prose that is left of each."""
    (old_code, old), (new_code, new) = split_code(before), split_code(after)
    changes = list(code_changes(old_code, new_code, rules.ignore))
    if (was := embedded_document(old)) and (now := embedded_document(new)):
        return changes + value_changes(was[0], now[0], rules.ignore), was[1], now[1]
    return changes, old, new


def is_respaced(before: str, after: str) -> bool:
    """Whether only white space differs, and none that tells "now here" from "nowhere", or "1 5" from "15"."""
    if words(before) != words(after):
        return False
    old, new = (_IDLE_SPACE.sub("", " ".join(text.split())) for text in (before, after))
    return old == new


def _format(name: str, was: bool, now: bool) -> list[Change]:
    return [] if was == now else [Change("format", "action", name if was else None, name if now else None)]


def _as_details(changes: list[Change], still_counts: Callable[[Change], bool]) -> list[Change]:
    return [
        change if change.impact == "action" or still_counts(change) else replace(change, impact="detail")
        for change in changes
        if change.kind != "topic"
    ]


def _has_working(text: str) -> bool:
    return "=" in text or len(words(text)) > _WORDS_WITHOUT_WORKING


def _is_mixed_up(change: Change, context: Context) -> bool:
    """Another value, in place of an identifier or of what a tool gave, is a fault even in the working."""
    if not (change.old and change.new):
        return False
    return context.tools_gave(change.old) or (
        change.kind in ("identifier", "address") and context.holds(change.old)
    )


def _answer_changes(before: str, after: str, context: Context, rules: Rules) -> list[Change] | None:
    """None unless the replies mark their answers."""
    if rules.answer:
        was, now = chosen_answer(before, rules.answer), chosen_answer(after, rules.answer)
    else:
        was, now = marked_answer(before, context.instructions), marked_answer(after, context.instructions)
    if was and now:
        return [Change("answer", "answer", quoted(was), quoted(now))] if _differ(was, now, context) else []
    return [Change("answer", "answer", quoted(was), None)] if was and rules.answer else None


def _differ(was: str, now: str, context: Context) -> bool:
    """Whether two answers or cells do. In so few words, every one counts."""
    if was.casefold().split() == now.casefold().split():
        return False
    changes = prose_changes(was, now, context)
    if worst(changes) == "answer":
        return True
    before, after = (set(words(text)) for text in (was, now))
    has_digits = any(map(str.isdigit, was)) and any(map(str.isdigit, now))
    is_value = max(len(before), len(after)) <= _WORDS_OF_A_VALUE and not has_digits
    return is_value and not (before and after and (before <= after or after <= before))


def _with_tables(before: str, after: str, context: Context) -> list[Change]:
    (old, old_prose), (new, new_prose) = split_tables(before), split_tables(after)
    if old.keys().isdisjoint(new):
        return prose_changes(before, after, context)
    in_prose = prose_changes(old_prose, new_prose, context) if old_prose.strip() and new_prose.strip() else []
    return [*_cell_changes(old, new, context), *(change for change in in_prose if change.kind != "topic")]


def _cell_changes(old: dict[str, str], new: dict[str, str], context: Context) -> Iterator[Change]:
    for place in old | new:
        was, now = old.get(place), new.get(place)
        if was is None or now is None or _differ(was, now, context):
            values = was and quoted(was), now and quoted(now)
            yield Change("cell", "detail" if was is None else "answer", *values, quoted(place))
