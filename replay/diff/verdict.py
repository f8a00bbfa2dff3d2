"""The verdict on a pair of replies, with its reasons. To add a rule for prose, list it in `_PROSE_RULES`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tapeduck.replay.diff.facts import fact_changes
from tapeduck.replay.diff.schemas import misfits
from tapeduck.replay.diff.stance import is_refusal, negation_changes
from tapeduck.replay.diff.structure import (
    arguments,
    as_document,
    embedded_document,
    tool_call_changes,
    value_changes,
)
from tapeduck.replay.diff.swaps import swap_changes
from tapeduck.replay.diff.vectors import lowest_cosine
from tapeduck.replay.diff.words import similarity
from tapeduck.wire.jsontext import canonical, omit
from tapeduck.wire.message import ToolCall, strip_thinking
from tapeduck.wire.reply import Reply
from tapeduck.wire.request import Request

Verdict = Literal["same", "reworded", "changed", "error", "skipped"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

LITTLE_IN_COMMON = 0.3
SAME_COSINE, CLOSE_COSINE = 0.9999, 0.99
_MOST_REASONS = 12
_PROSE_RULES = (fact_changes, negation_changes)
_IDLE_SPACE = re.compile(r"(?<![A-Za-z]) | (?![A-Za-z])")
_NATURAL_ENDS = ("stop", "tool_calls", "function_call", "end_turn", "eos", "eos_token", "stop_sequence")


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    reasons: tuple[str, ...] = ()
    similarity: float | None = None


def compare(old: Reply, new: Reply, request: Request | None = None, ignore: Sequence[str] = ()) -> Comparison:
    """`request` is the one that `new` answers, whose schemas it should fit."""
    before, after = spoken(old.final_text, old.refusal), spoken(new.final_text, new.refusal)
    in_text = [] if before.split() == after.split() else _text_changes(before, after, ignore)
    reasons = [
        *tool_call_changes(old.tool_calls, new.tool_calls, ignore),
        *_other_changes(old, new),
        *_schema_changes(old, new, request or Request()),
        *_refusal_changes(old, new),
        *_finish_changes(old.finish_reason, new.finish_reason),
    ]
    if not (reasons or in_text) and _is_same(before, after) and _asides(old) == _asides(new):
        return Comparison("same", (), 1.0)
    # Where a tool is called, the call is the answer, and a remark beside it may come or go.
    is_remark = bool(old.tool_calls and new.tool_calls) and not (before and after)
    if before and after and not in_text and not _is_same(before, after):
        in_text = ["the texts have little in common"] if similarity(before, after) < LITTLE_IN_COMMON else []
    reasons += [] if is_remark else in_text
    alike = similarity(transcript(before, old.tool_calls), transcript(after, new.tool_calls))
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS - 1 :] = [f"and {len(reasons) - _MOST_REASONS + 1} more"]
    if reasons:
        return Comparison("changed", tuple(reasons), alike)
    return Comparison("reworded", ("the wording differs, and no checked fact does",), alike)


def compare_embeddings(old: Reply, new: Reply) -> Comparison:
    try:
        cosine = lowest_cosine(old, new)
    except ValueError as error:
        return Comparison("changed", (str(error),))
    if cosine >= SAME_COSINE:
        return Comparison("same", (), cosine)
    return Comparison("reworded" if cosine >= CLOSE_COSINE else "changed", (f"cosine {cosine:.4f}",), cosine)


def spoken(text: str | None, refusal: str | None = None) -> str:
    """What a user would read."""
    return strip_thinking(text or refusal or "").strip()


def transcript(text: str, calls: Sequence[ToolCall]) -> str:
    """A reply as one text, in which the order of parallel calls and of keys makes no difference."""
    made = sorted(f"{call.full_name}({canonical(arguments(call)).decode()})" for call in calls)
    return "\n".join(filter(None, [text, *made]))


def _is_same(before: str, after: str) -> bool:
    """Given that no value differs, two JSON documents are the same."""
    if "".join(before.split()) == "".join(after.split()) and _squeezed(before) == _squeezed(after):
        return True
    return bool(as_document(before) and as_document(after))


def _squeezed(text: str) -> str:
    """Without white space, but for that which tells "now here" from "nowhere"."""
    return _IDLE_SPACE.sub("", " ".join(text.split()))


def _text_changes(before: str, after: str, ignore: Sequence[str]) -> list[str]:
    if not (before and after):
        return ["the reply no longer has text" if before else "the reply now has text"]
    was, now = as_document(before), as_document(after)
    if was and now:
        fence = (
            [f"the JSON is {'now' if now[1] else 'no longer'} in a code fence"] if was[1] != now[1] else []
        )
        return value_changes(was[0], now[0], ignore) + fence
    if was or now:
        return [f"the reply is {'now' if now else 'no longer'} JSON"]
    if (old := embedded_document(before)) and (new := embedded_document(after)):
        return value_changes(old[0], new[0], ignore) + _prose_changes(old[1], new[1])
    return _prose_changes(before, after)


def _prose_changes(before: str, after: str) -> list[str]:
    """A swap is looked for last, since it would often repeat a reason in other words."""
    return [reason for rule in _PROSE_RULES for reason in rule(before, after)] or swap_changes(before, after)


def _other_changes(old: Reply, new: Reply) -> list[str]:
    """What no rule can read is compared as JSON, less the ids that differ every time."""
    before, after = ([omit(part.raw, "id", "call_id") for part in reply.other_parts] for reply in (old, new))
    return [f"an unread part: {change}" for change in value_changes(before, after)]


def _asides(reply: Reply) -> tuple[str, list[str]]:
    """Commentary, and what hosted tools gave. They are no answer, but if they differ nothing is `same`."""
    commentary = "" if reply.text == reply.final_text else " ".join(spoken(reply.text).split())
    return commentary, sorted(call.output or "" for call in reply.tool_calls)


def _schema_changes(old: Reply, new: Reply, request: Request) -> list[str]:
    faults = misfits(new, request)
    known = misfits(old, request) if faults else {}
    return [f"{what} no longer fits its schema ({why})" for what, why in faults.items() if what not in known]


def _refusal_changes(old: Reply, new: Reply) -> list[str]:
    was, now = (bool(reply.refusal) or is_refusal(spoken(reply.final_text)) for reply in (old, new))
    return [] if was == now else ["now refuses" if now else "no longer refuses"]


def _finish_changes(old: str | None, new: str | None) -> list[str]:
    if old is None or new is None:
        return []
    is_alike = old.lower() == new.lower() or (old.lower() in _NATURAL_ENDS and new.lower() in _NATURAL_ENDS)
    return [] if is_alike else [f"finish reason {old} → {new}"]
