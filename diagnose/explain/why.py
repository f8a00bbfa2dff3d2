"""Following one fact through a conversation, to say why the model did not use it. Pure.

Whether a call had the fact is read from its text. Why it had not is read from its transition.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tapeduck.diagnose.explain.tree import Line, Tree, Turn
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link.forks import Relation
from tapeduck.diagnose.link.prompt import json_object
from tapeduck.store.errors import UsageError
from tapeduck.store.ids import short_id
from tapeduck.terminal import count_of
from tapeduck.wire.jsontext import as_text
from tapeduck.wire.meaning import SYSTEM, USER
from tapeduck.wire.passages import rank, split_passages, unescaped

Verdict = Literal["never_sent", "dropped", "lost_in_summary", "present", "unknown"]
Cause = Literal["window", "code_change", "bug", "branch", "unknown"]

UNRECORDED = "whose call was not recorded"

_LOSSES = ("history_clipped", "message_dropped", "system_prompt_dropped", "history_rewritten", "tool_pairing")
_FORKS: dict[Relation, tuple[str, str]] = {
    "restart": ("history_clipped", "which starts over with none of the history"),
    "race": ("lost_update", "which ran at the same time as another turn"),
    "lost turn": ("stale_history", "which goes on without an earlier turn"),
    "switch": ("stale_history", "which goes on from another branch"),
    "edit": ("stale_history", "which edits an earlier message"),
    "regeneration": ("stale_history", "which asks an earlier question again"),
}
"""The kind of finding that would make each a bug, and how it reads."""
_STALE = ("race", "lost turn", "switch")
_MOST_NAMED = 8
_LETTER = r"[^\W_\u0590-\u1dff\u2000-\U0010ffff]"  # of the scripts that put spaces around every word
_JSON_SPACE = r"\\[nrt]"
_NO_ID = "With no conversation id, a call that lost all the history would not be seen here."


class Step(Struct, frozen=True):
    call_id: str
    turn: int | None
    roles: tuple[str, ...]
    """Of the request's messages that hold the fact."""
    depth: float | None
    """How far into the context it first stands, from 0 to 1, by characters."""
    in_reply: bool
    is_read: bool
    """False where some of what the model was given is not at hand."""


class Lack(Struct, frozen=True):
    """A call whose history should have had the fact."""

    call_id: str
    turn: int | None
    lost_at: str
    """The call at which its branch lost it."""
    reason: str


class Trace(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    conclusion: str
    call_id: str
    """The call at which the fact was first lost, else the last one."""
    turn: int | None
    cause: Cause | None = None
    summary_call_id: str | None = None
    finding: Finding | None = None
    depth: float | None = None
    lacking: Sequence[Lack] = ()
    steps: Sequence[Step] = ()


def trace_fact(tree: Tree, spellings: Sequence[str], end: int | None = None) -> Trace:
    """For the whole main thread, or for the one call `end`. Any of the `spellings` counts as the fact."""
    return _Search(tree, fact_pattern(spellings), end).trace()


def fact_pattern(spellings: Iterable[str]) -> re.Pattern[str]:
    """Whole words and numbers only, in a `_plain` text: J-123 is not in J-1234, nor 120 in 120,000."""
    choices = []
    for wanted in map(_plain, spellings):
        if not wanted:
            raise UsageError("Give the text to look for, such as an order number.")
        start = rf"(?:(?<!{_LETTER})|(?<={_JSON_SPACE}))" if re.match(_LETTER, wanted[0]) else ""
        end = rf"(?!{_LETTER})" if re.match(_LETTER, wanted[-1]) else ""
        words = f"(?: |{_JSON_SPACE})+".join(map(re.escape, wanted.split()))
        whole = rf"(?<!\d\.){words}(?!\.0*[1-9]|,\d{{3}}\b)" if wanted.isdigit() else words
        choices.append(start + whole + end)
    return re.compile("|".join(choices))


def holds(text: str | None, pattern: re.Pattern[str]) -> bool:
    return pattern.search(_plain(text or "")) is not None


class _Search:
    def __init__(self, tree: Tree, pattern: re.Pattern[str], end: int | None) -> None:
        self._tree, self._end = tree, end
        found = (pattern.search(_plain(line.text or "")) for line in tree.lines)
        self._offsets = {number: match.start() for number, match in enumerate(found) if match}
        followed = set(users_turns(tree))
        if end is not None:
            followed = {*(at for at in followed if at < end), *tree.path(end)}
        self._steps = {at: self._step(tree.turns[at]) for at in sorted(followed)}

    def trace(self) -> Trace:
        turns, steps, last = self._tree.turns, self._steps, max(self._steps)
        first = next((at for at, step in steps.items() if step.roles or step.in_reply), None)
        losses = {} if first is None else self._losses(first)
        asked = [at for at in steps if at >= (first or 0)]
        if self._end is not None:
            asked, losses = [last], {last: losses[last]} if last in losses and not steps[last].roles else {}
        unread = [turns[at] for at in asked if not (steps[at].roles or steps[at].is_read)]
        if losses:
            trace = self._all_losses(losses)
        elif unread:
            doubt = "was not kept or not seen, so the fact cannot be followed."
            trace = _at(unread[0], "unknown", f"Some text of {_name(unread[0])} {doubt}")
        elif steps[last].roles:
            trace = self._present(last, first or 0)
        else:
            trace = self._never_sent(last)
        return replace(trace, steps=list(steps.values()))

    def _holds(self, lines: Iterable[int]) -> bool:
        return any(number in self._offsets for number in lines)

    def _step(self, turn: Turn) -> Step:
        lines, offsets = self._tree.lines, self._offsets
        holding = [number for number in turn.sent if number in offsets and number not in turn.unread]
        depth = None
        if holding:
            sizes = [lines[number].chars for number in turn.sent]
            before = sum(sizes[: turn.sent.index(holding[0])]) + offsets[holding[0]]
            depth = min(1.0, before / (sum(sizes) or 1))
        roles = tuple(lines[number].role for number in holding)
        in_reply = self._holds(turn.reply)
        return Step(turn.call.call_id, turn.call.turn, roles, depth, in_reply, is_read=not turn.is_partial)

    def _losses(self, first: int) -> dict[int, Trace]:
        """For each later call that lacked the fact, where its branch lost it."""
        turns, steps = self._tree.turns, self._steps
        losses: dict[int, Trace] = {}
        for at, step in steps.items():
            turn, parent = turns[at], turns[at].parent
            # Another try at the reply that first gave the fact is no later call.
            is_again = not steps[first].roles and turn.sent == turns[first].sent
            if at <= first or is_again or not step.is_read or (step.roles and not self._is_said_again(turn)):
                continue
            if turn.role != "main" and (parent is None or turns[parent].role == "main"):
                losses[at] = self._withheld(turn)
            elif parent is not None and parent in steps and (steps[parent].roles or steps[parent].in_reply):
                losses[at] = self._lost(at)
            else:
                losses[at] = losses[parent] if parent is not None and parent in losses else self._forked(turn)
            if step.roles and losses[at].cause == "window":
                del losses[at]
        return losses

    def _is_said_again(self, turn: Turn) -> bool:
        """Whether the history has lost it here, and only the new question brings it back."""
        if self._holds((*turn.quoted, *turn.sent[:-1])) or turn.sent[-1] not in turn.added or turn.summary:
            return False
        return self._holds(turn.dropped) or turn.relation in ("restart", "lost turn", "switch")

    def _lost(self, at: int) -> Trace:
        """The parent had the fact."""
        turn, path = self._tree.turns[at], [self._tree.turns[one] for one in self._tree.path(at)]
        if turn.summary or self._holds(turn.unread):
            return self._summarised(turn)
        # A history that keeps sliding is reported where it first slid.
        finding = _finding([turn], _LOSSES)
        if turn.dropped and not finding:
            if turn.window.limits:
                return _dropped(turn, "window", f" by the declared window ({turn.window}).")
            finding = _finding(path, ["history_clipped", "message_dropped"])
        start = next((step for step, other in enumerate(path) if finding in other.findings), len(path) - 1)
        old, new = path[max(start - 1, 0)].call.code_version, path[start].call.code_version
        proof = f" {finding.kind} at turn {path[start].call.turn}: {finding.detail}" if finding else ""
        if old and new and old != new:
            how = f" after the code changed from {old} to {new}.{proof}"
            return _dropped(turn, "code_change", how, finding)
        if finding and finding.severity != "info":
            return _dropped(turn, "bug", f" by a bug.{proof}", finding)
        how = f" where the app changed or left out the message that held it.{proof}"
        return _dropped(turn, "unknown", how, finding)

    def _summarised(self, turn: Turn) -> Trace:
        turns, declared = self._tree.turns, as_text(json_object(turn.call.assembly).get("summary_call_id"))
        earlier = [one.call for one in turns if one.call.started_at < turn.call.started_at]
        marked = next((call.call_id for call in reversed(earlier) if call.purpose == "summary"), None)
        writer = declared or turn.summary_call_id or marked
        if turn.unread:
            block = self._tree.lines[turn.sent[turn.sent.index(turn.unread[-1]) + 1]]
            writer = turns[block.turn].call.call_id
        by = f"made by call {short_id(writer)}" if writer else UNRECORDED
        conclusion = f"Lost in the summary {by}, which replaced the older turns at {_name(turn)}."
        if any(self._holds(one.reply) for one in turns if one.call.call_id == writer and one.role != "main"):
            conclusion += " That call's reply has the fact, so the app cut or changed it."
        return replace(_at(turn, "lost_in_summary", conclusion), summary_call_id=writer)

    def _withheld(self, turn: Turn) -> Trace:
        """The call is not in the main thread."""
        found = (one for other in self._tree.turns for one in other.findings if one.kind == "history_clipped")
        finding = next((one for one in found if one.related_call_id == turn.call.call_id), None)
        if self._end is None and not any(set(turn.reply) & set(one.added) for one in self._tree.turns):
            doubt = "lacks the history. It is a side call, or a turn that lost it."
            return _at(turn, "unknown", f"The later {_name(turn)} {doubt}")
        cause: Cause = "bug" if finding and finding.severity != "info" else "unknown"
        return _dropped(turn, cause, ", which was not sent that part of the history.", finding)

    def _forked(self, turn: Turn) -> Trace:
        """No call on its branch had the fact."""
        # Of two turns in a race, only the one that ended last saw the other.
        is_racing = any(one.relation == "race" and one.parent == turn.parent for one in self._tree.turns)
        relation = "race" if is_racing and turn.relation == "next" else turn.relation
        if relation not in _FORKS:
            return _dropped(turn, "branch", ", which continues no call that had it.")
        kind, what = _FORKS[relation]
        # A bug that recurs is reported once, and at first it cannot be told from a user's doing.
        others = [one for one in self._tree.turns if one.parent == turn.parent or relation in _STALE]
        found = [one for other in (turn, *others) for one in other.findings if one.kind == kind]
        finding = min(found, key=lambda one: one.severity == "info", default=None)
        cause: Cause = "bug" if finding and finding.severity != "info" else "branch"
        proof = f" {finding.kind} at call {short_id(finding.call_id)}: {finding.detail}" if finding else ""
        return _dropped(turn, cause, f", {what}.{proof}", finding)

    def _all_losses(self, losses: dict[int, Trace]) -> Trace:
        turns, last = self._tree.turns, max(self._steps)
        first, *others = {loss.call_id: loss for loss in losses.values()}.values()
        first_sentences = [one.conclusion.partition(". ")[0].removesuffix(".") + "." for one in others]
        said = [first.conclusion, *first_sentences[:_MOST_NAMED]]
        without = [short_id(turns[at].call.call_id) for at in losses if not self._steps[at].roles]
        if len(without) > len(said):
            named = ", ".join(without[:_MOST_NAMED]) + (" and more" if len(without) > _MOST_NAMED else "")
            said.append(f"{count_of(len(without), 'call')} lacked it: {named}.")
        if self._steps[last].roles:
            said.append(f"It is back at {_name(turns[last])}.")
        lacking = [
            Lack(turns[at].call.call_id, turns[at].call.turn, loss.call_id, loss.conclusion)
            for at, loss in losses.items()
        ]
        return replace(first, conclusion=" ".join(said), lacking=lacking)

    def _present(self, last: int, first: int) -> Trace:
        turns, step = self._tree.turns, self._steps[last]
        turn, doubts = turns[last], []
        pressure = _finding([turns[at] for at in self._tree.path(last)], ["window_pressure"])
        if self._end is None:
            unaware = [one for at, one in enumerate(turns) if at > first and self._may_need_it(at, last)]
            if unaware:
                doubts.append(f"But {_name(unaware[-1])}, of a {unaware[-1].role}, was not given it.")
            if turn.call.inferred:
                doubts.append(_NO_ID)
        ending = "so that call had it" if doubts else "so if the reply needed it, the model ignored it"
        if step.in_reply:
            ending = "and the reply uses it"
        elif turn.call.outcome != "ok":
            ending = f"but the outcome of that call was {turn.call.outcome}"
        elif pressure:
            ending = f"so the model had it, unless the provider cut the input. {pressure.detail[:-1]}"
        said = f"Still present at {_name(turn)}, {step.depth:.0%} into the context, {ending}."
        return replace(_at(turn, "present", " ".join([said, *doubts])), depth=step.depth, finding=pressure)

    def _may_need_it(self, at: int, last: int) -> bool:
        """A sub-agent may, and so may a call after the last turn that is marked as nothing else."""
        turn = self._tree.turns[at]
        is_unmarked = at > last and turn.parent is None and bool(turn.sent) and not turn.call.purpose
        return (turn.role == "sub-agent" or is_unmarked) and not self._holds(turn.sent)

    def _never_sent(self, last: int) -> Trace:
        turns = self._tree.turns
        holders = [one for one in turns if self._holds((*one.added, *one.reply))]
        where = "No request of this conversation holds it"
        if any(step.in_reply for step in self._steps.values()):
            where = "It is only in the last reply"
        elif holders:
            kind = "later" if holders[0].role == "main" else "side"
            where = f"It first stands in the {kind} call {short_id(holders[0].call.call_id)}"
        conclusion = f"Never sent. {where}, so look at the app's input and storage."
        if not holders and any(turn.call.redacted for turn in turns):
            conclusion += " But some values here were redacted, and only a whole one can be found."
        return _at(turns[last], "never_sent", conclusion)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", unescaped(text).casefold()).split())


def users_turns(tree: Tree) -> list[int]:
    """The main thread, and the calls that look like side calls only because they lost so much."""
    main, turns, lines = tree.main(), tree.turns, tree.lines
    history = {number for at in main for number in turns[at].added if number not in turns[at].summary}
    spoken = (lines[n] for at in main for n in (*turns[at].added, *turns[at].reply))
    said = [{*split_passages(line.text or "")} for line in spoken if line.key.voice != SYSTEM]
    openings = {turn.thread: at for at, turn in reversed(list(enumerate(turns)))}

    def may_be_one(at: int, turn: Turn) -> bool:
        is_undecoded = turn.call.protocol.is_conversation and not turn.sent
        is_fallback = at > main[-1] and turns[main[-1]].call.outcome != "ok"
        is_new_job = turn.role == "side job" and not turn.call.inferred and openings[turn.thread] == at
        is_news = is_new_job and _is_news([lines[number] for number in turn.sent], said)
        return is_undecoded or is_fallback or is_news or not history.isdisjoint(turn.reply)

    others = [at for at, turn in enumerate(turns) if not turn.call.purpose and may_be_one(at, turn)]
    return sorted({main[-1], *others, *(at for at in main if turns[at].role == "main")})


def _is_news(sent: Sequence[Line], said: Iterable[set[str]]) -> bool:
    """A side call would quote the conversation: a telling passage, or all of a message such as "Yes"."""
    if not sent or sent[-1].key.voice != USER or not (asked := sent[-1].text):
        return False
    whole, own = "\n".join(line.text or "" for line in sent), set(split_passages(asked))
    return not any(text <= own or any(rank(one) and one in whole for one in text) for text in said if text)


def _at(turn: Turn, verdict: Verdict, conclusion: str) -> Trace:
    return Trace(verdict=verdict, conclusion=conclusion, call_id=turn.call.call_id, turn=turn.call.turn)


def _dropped(turn: Turn, cause: Cause, how: str, finding: Finding | None = None) -> Trace:
    return replace(_at(turn, "dropped", f"Dropped at {_name(turn)}{how}"), cause=cause, finding=finding)


def _name(turn: Turn) -> str:
    call = f"call {short_id(turn.call.call_id)}"
    return f"turn {turn.call.turn} ({call})" if turn.call.turn else call


def _finding(turns: Sequence[Turn], kinds: Sequence[str]) -> Finding | None:
    return next((f for turn in reversed(turns) for f in turn.findings if f.kind in kinds), None)
