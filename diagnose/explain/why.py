"""Following one fact through a conversation, to say why the model did not use it. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tapeduck.diagnose.explain.tree import Tree, Turn
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link.prompt import json_object, read_window
from tapeduck.store.ids import short_id
from tapeduck.store.records import Call
from tapeduck.wire.jsontext import as_text
from tapeduck.wire.passages import unescaped

Verdict = Literal["never_sent", "dropped", "lost_in_summary", "present", "unknown"]
Cause = Literal["window", "code_change", "bug", "branch", "unknown"]

_LOSSES = ("history_clipped", "message_dropped", "system_prompt_dropped", "history_rewritten", "tool_pairing")
_FORKS = ("lost_update", "stale_history", "history_clipped")
_UNEXPLAINED_FORK = " An edit or a regeneration does that, and so does a turn that was not stored or loaded."


@dataclass(frozen=True)
class Step:
    call_id: str
    turn: int | None
    roles: tuple[str, ...]
    """Of the request's messages that hold the fact."""
    depth: float | None
    """How far into the context it first stands, from 0 to 1, by characters."""
    in_reply: bool


@dataclass(frozen=True, kw_only=True)
class Trace:
    verdict: Verdict
    conclusion: str
    call_id: str
    """The call at which the fact was lost, else the last one."""
    turn: int | None
    cause: Cause | None = None
    summary_call_id: str | None = None
    finding: Finding | None = None
    depth: float | None = None
    steps: Sequence[Step] = ()


def trace_fact(tree: Tree, text: str, end: int | None = None, others: Sequence[Call] = ()) -> Trace:
    """Follows the path to the turn `end`, or to the latest. `others` may have written its summaries."""
    path = tree.path(tree.latest() if end is None else end)
    turns = [tree.turns[at] for at in path]
    wanted = fact_pattern(text)
    found = (wanted.search(_plain(line.text or "")) for line in tree.lines)
    offsets = {number: match.start() for number, match in enumerate(found) if match}
    steps = [_step(tree, turn, offsets) for turn in turns]
    held = [at for at, step in enumerate(steps) if step.roles or (step.in_reply and at < len(steps) - 1)]
    losses = [
        _lost(tree, turns[: at + 2], offsets, others)
        for at in held
        if at + 1 < len(steps) and _is_lost(turns[at + 1], offsets) and turns[at + 1].call.tier == "full"
    ]
    if losses:
        said = " Then, after it was said again: ".join(loss.conclusion for loss in losses)
        again = f" It was said again, and is present at {_name(turns[-1])}." * bool(steps[-1].roles)
        trace = replace(losses[0], conclusion=said + again)
    elif steps[-1].roles:
        trace = _present(turns, steps[-1])
    elif any(turn.call.tier == "metadata" for turn in turns[held[-1] if held else 0 :]):
        trace = _at(
            turns[-1], "unknown", "The text of these calls was not kept, so the fact cannot be followed."
        )
    elif held:
        trace = _lost(tree, turns[: held[-1] + 2], offsets, others)
    else:
        trace = _elsewhere(tree, path, offsets, steps[-1])
    if trace.verdict == "never_sent" and any(turn.call.redacted for turn in turns):
        trace = replace(trace, conclusion=f"{trace.conclusion} But some values here were redacted.")
    return replace(trace, steps=steps)


def fact_pattern(text: str) -> re.Pattern[str]:
    """Whole words and numbers only, in a `_plain` text: J-123 is not in J-1234."""
    wanted = _plain(text)
    start, end = (bool(re.match(r"(?a:\w)", edge)) for edge in (wanted[:1], wanted[-1:]))
    return re.compile(r"(?<![a-z0-9])" * start + re.escape(wanted) + r"(?![a-z0-9])" * end)


def holds(text: str | None, pattern: re.Pattern[str]) -> bool:
    return pattern.search(_plain(text or "")) is not None


def _plain(text: str) -> str:
    return " ".join(unescaped(text).casefold().split())


def _is_lost(turn: Turn, offsets: dict[int, int]) -> bool:
    """Whether all the earlier copies are gone, even if the new question brings the fact back."""
    holding = [number for number in turn.sent if number in offsets]
    is_new_question = len(turn.sent) > 1 and holding == [turn.sent[-1]] and turn.sent[-1] in turn.added
    return not holding or (
        is_new_question and any(number in offsets for number in turn.lost) and len(turn.lost) > 1
    )


def _step(tree: Tree, turn: Turn, offsets: dict[int, int]) -> Step:
    holding = [number for number in turn.sent if number in offsets]
    depth = None
    if holding:
        sizes = [tree.lines[number].chars for number in turn.sent]
        depth = min(
            1.0, (sum(sizes[: turn.sent.index(holding[0])]) + offsets[holding[0]]) / (sum(sizes) or 1)
        )
    roles = tuple(tree.lines[number].role for number in holding)
    return Step(turn.call.call_id, turn.call.turn, roles, depth, any(n in offsets for n in turn.reply))


def _at(turn: Turn, verdict: Verdict, conclusion: str) -> Trace:
    return Trace(verdict=verdict, conclusion=conclusion, call_id=turn.call.call_id, turn=turn.call.turn)


def _name(turn: Turn) -> str:
    return f"turn {turn.call.turn or '?'} (call {short_id(turn.call.call_id)})"


def _finding(turns: Sequence[Turn], kinds: Sequence[str]) -> Finding | None:
    return next((f for turn in reversed(turns) for f in turn.findings if f.kind in kinds), None)


def _present(turns: Sequence[Turn], step: Step) -> Trace:
    pressure = _finding(turns, ["window_pressure"])
    ending = "so if the reply needed it, the model ignored it"
    if step.in_reply:
        ending = "and the reply uses it"
    elif turns[-1].call.outcome != "ok":
        ending = f"but the outcome of that call was {turns[-1].call.outcome}"
    elif pressure:
        ending = f"so the model had it, unless the provider cut the input. {pressure.detail[:-1]}"
    conclusion = f"Still present at {_name(turns[-1])}, {step.depth:.0%} into the context, {ending}."
    return replace(_at(turns[-1], "present", conclusion), depth=step.depth, finding=pressure)


def _lost(tree: Tree, turns: Sequence[Turn], offsets: dict[int, int], others: Sequence[Call]) -> Trace:
    """The last of `turns` is the first without the fact."""
    turn = turns[-1]
    if turn.summary:
        writer = _summary_call(tree, turn, others)
        by = f"made by call {short_id(writer)}" if writer else "whose call was not recorded"
        conclusion = f"Lost in the summary {by}, which replaced the older turns at {_name(turn)}."
        made = next((other for other in tree.turns if other.call.call_id == writer), None)
        if made and any(number in offsets for number in made.reply):
            conclusion += " That call's reply has the fact, so the app cut or changed it."
        return replace(_at(turn, "lost_in_summary", conclusion), summary_call_id=writer)
    cause, why, finding = _cause(turns)
    return replace(_at(turn, "dropped", f"Dropped at {_name(turn)} {why}"), cause=cause, finding=finding)


def _cause(turns: Sequence[Turn]) -> tuple[Cause, str, Finding | None]:
    turn = turns[-1]
    has_window = read_window(turn.call.window_config).limits
    # A history that keeps sliding is reported where it first slid.
    finding = _finding([turn], _LOSSES) or (None if has_window else _finding(turns, ["history_clipped"]))
    if has_window and not finding and _has_shrunk(turn):
        return "window", f"by the declared window, {turn.call.window_config}.", None
    start = next((at for at, other in enumerate(turns) if finding in other.findings), len(turns) - 1)
    old, new = turns[max(start - 1, 0)].call.code_version, turns[start].call.code_version
    proof = f" {finding.kind} at turn {turns[start].call.turn}: {finding.detail}" if finding else ""
    if old and new and old != new:
        return "code_change", f"after the code changed from {old} to {new}.{proof}", finding
    if finding and finding.severity != "info":
        return "bug", f"by a bug.{proof}", finding
    return "unknown", f"where the app changed or left out the message that held it.{proof}", finding


def _has_shrunk(turn: Turn) -> bool:
    """Whether more messages were lost than were put in their places."""
    added = set(turn.added)
    last_kept = max((at for at, number in enumerate(turn.sent) if number not in added), default=0)
    return len(turn.lost) > len(added.intersection(turn.sent[:last_kept]))


def _summary_call(tree: Tree, turn: Turn, others: Sequence[Call]) -> str | None:
    if declared := as_text(json_object(turn.call.assembly).get("summary_call_id")):
        return declared
    summary = _plain(" ".join(tree.lines[number].text or "" for number in turn.summary))
    earlier = [c for c in (*(t.call for t in tree.turns), *others) if c.started_at < turn.call.started_at]
    quoted = [c for c in earlier if (reply := _plain(c.reply_text or "")) and reply in summary]
    if writer := max(quoted, key=lambda call: (len(call.reply_text or ""), call.started_at), default=None):
        is_telling = 4 * len(writer.reply_text or "") >= min(len(summary), 160)
        if is_telling:
            return writer.call_id
    return next((call.call_id for call in reversed(earlier) if call.purpose == "summary"), None)


def _elsewhere(tree: Tree, path: Sequence[int], offsets: dict[int, int], last: Step) -> Trace:
    """The fact is in no request of this path."""
    turns = [tree.turns[at] for at in path]
    homes = [turn for turn in tree.turns if any(n in offsets for n in (*turn.added, *turn.reply))]
    homes = [
        turn for turn in homes if turn is not turns[-1] and turn.call.started_at <= turns[-1].call.started_at
    ]
    if not (home := next((turn for turn in homes if turn.relation != "side"), None)):
        where = (
            "It is only in the last reply" if last.in_reply else "No request of this conversation holds it"
        )
        where = f"Only the side call {short_id(homes[0].call.call_id)} holds it" if homes else where
        return _at(turns[-1], "never_sent", f"Never sent. {where}, so look at the app's input and storage.")
    own = {tree.turns[at].call.call_id for at in tree.path(tree.turns.index(home))}
    fork = next((turn for turn in turns if turn.call.call_id not in own), turns[-1])
    finding = _fork_finding(tree, turns, fork, home, own)
    said = (
        f"Dropped at {_name(fork)}: it was said at {_name(home)}, "
        "on a branch that this one does not continue."
    )
    cause: Cause = "bug" if finding and finding.severity != "info" else "branch"
    said += f" {finding.kind}: {finding.detail}" if finding else _UNEXPLAINED_FORK
    return replace(_at(fork, "dropped", said), cause=cause, finding=finding)


def _fork_finding(tree: Tree, turns: Sequence[Turn], fork: Turn, home: Turn, own: set[str]) -> Finding | None:
    """What explains that `turns` leave the branch of `home` at `fork`. `own` are the calls up to `home`."""
    after = {home.call.call_id}
    for turn in tree.turns:
        after |= {turn.call.call_id} if turn.call.parent_call_id in after else set()
    branch = own | after
    found = [f for turn in turns for f in turn.findings if f.related_call_id in branch and f.kind in _FORKS]
    # A history that is left out on every turn is reported only at the first of them.
    siblings = [turn for turn in tree.turns if turn.parent == fork.parent and turn.relation != "side"]
    calls = {turn.call.call_id for turn in siblings}
    earlier = [f for turn in siblings for f in turn.findings if f.kind in _FORKS and f.kind != "lost_update"]
    found = found or [f for f in earlier if f.related_call_id in calls]
    return min(found, key=lambda finding: finding.severity == "info", default=None)
