"""A conversation as a tree of turns over lines, where each line is one message, however often it was sent.

Pure. `Tree.cells` gives what a picture of messages against turns needs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link.align import shared_blocks
from tapeduck.diagnose.link.node import Setup
from tapeduck.diagnose.link.prompt import read_prompt, read_window
from tapeduck.diagnose.link.summaries import PROMPT_SIZES, has_gained_a_summary
from tapeduck.store.records import Call, Message, ToolCall
from tapeduck.wire.messages import (
    REPLY,
    SILENT,
    SYSTEM,
    TOOL_CALL,
    USER,
    message_value,
    tool_calls_of,
)

Relation = Literal["opening", "next", "retry", "regeneration", "branch", "side"]
Cell = Literal["sent", "foreign", "reply", "dropped", "summarised"]


@dataclass(frozen=True)
class Line:
    hash: str
    role: str
    text: str | None
    """With its tool calls written out. None where no text was kept."""
    chars: int
    turn: int
    """The index in `Tree.turns` of the call that first sent it, or gave it as its reply."""
    is_foreign: bool = False
    """Whether it came in with a leak from another conversation."""


@dataclass(frozen=True)
class Turn:
    """One call. Its messages are indexes in `Tree.lines`."""

    call: Call
    parent: int | None
    relation: Relation
    sent: tuple[int, ...]
    """In order. For a chained Responses request, also what the provider held."""
    reply: tuple[int, ...]
    added: tuple[int, ...]
    """What was sent that the parent neither sent nor replied."""
    lost: tuple[int, ...]
    summary: tuple[int, ...]
    """The added lines that stand in for the lost ones, if any do."""
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Tree:
    lines: Sequence[Line]
    turns: Sequence[Turn]
    """Oldest first."""

    def path(self, index: int) -> list[int]:
        """The turns from an opening to this one."""
        found = [index]
        while (parent := self.turns[found[-1]].parent) is not None:
            found.append(parent)
        return found[::-1]

    def latest(self) -> int:
        """The last turn of the conversation itself, as opposed to a side call or a sub-agent."""
        own = [at for at, turn in enumerate(self.turns) if turn.relation != "side"] or range(len(self.turns))
        deepest = max(own, key=lambda at: (self.turns[at].call.turn or 0, at))
        # The deepest call may itself be for a title, so the one before it sets the pattern.
        usual = Setup.of(read_prompt(self.turns[self.path(deepest)[-2:][0]].call))
        for at in reversed(own):
            turn = self.turns[at]
            is_tied = turn.parent is not None or bool(turn.findings)
            if at == deepest or (is_tied and Setup.of(read_prompt(turn.call)).has_prompt_of(usual)):
                return at
        return deepest

    def cells(self, path: Sequence[int]) -> list[dict[int, Cell]]:
        """For each turn of a path, the state of every line that it has had by then."""
        columns: list[dict[int, Cell]] = []
        gone: dict[int, Cell] = {}
        for turn in (self.turns[at] for at in path):
            gone |= dict.fromkeys(turn.lost, "summarised" if turn.summary else "dropped")
            sent: dict[int, Cell] = {n: "foreign" if self.lines[n].is_foreign else "sent" for n in turn.sent}
            columns.append(gone | sent | dict.fromkeys(turn.reply, "reply"))
        return columns


def build_tree(calls: Iterable[Call], findings: Iterable[Finding] = ()) -> Tree:
    """`calls` are those of one conversation, with their links. They need no bodies."""
    builder = _Builder(findings)
    for call in sorted(calls, key=lambda call: (call.started_at, call.turn or 0)):
        builder.add(call)
    return Tree(builder.lines, builder.turns)


def message_text(message: Message) -> str | None:
    """What a message says, with its tool calls written out."""
    if message.raw is None:
        return None
    calls = tool_calls_of(message_value(message) or {}) if message.tool_call_ids else []
    return _written(message.text, calls) + (f" [{message.media} attached]" if message.media else "")


def _written(text: str | None, calls: Iterable[ToolCall]) -> str:
    return "\n".join(filter(None, [text, *(f"→ {made.name}({made.arguments or ''})" for made in calls)]))


class _Builder:
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.lines: list[Line] = []
        self.turns: list[Turn] = []
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        for finding in findings:
            self._findings[finding.call_id].append(finding)
        self._by_call: dict[str | None, int] = {}
        self._by_hash: dict[str, list[int]] = defaultdict(list)
        self._children: dict[int | None, list[Turn]] = defaultdict(list)

    def add(self, call: Call) -> None:
        parent = self._by_call.get(call.parent_call_id)
        before = () if parent is None else self.turns[parent].sent + self.turns[parent].reply
        findings = tuple(self._findings[call.call_id])
        has_leak = any(finding.kind == "cross_conversation_leak" for finding in findings)
        sent = self._sent(call, parent, before, has_leak)
        known, kept = set(before), set(sent)
        added, lost = tuple(n for n in sent if n not in known), tuple(n for n in before if n not in kept)
        turn = Turn(
            call=call,
            parent=parent,
            relation=self._relation(call, parent, sent),
            sent=sent,
            reply=self._reply(call),
            added=added,
            lost=lost,
            summary=() if has_leak or call.purpose else self._stand_ins(call, parent, sent, added, lost),
            findings=findings,
        )
        self._by_call[call.call_id] = len(self.turns)
        self.turns.append(turn)
        self._children[parent] += [] if call.purpose else [turn]

    def _sent(
        self, call: Call, parent: int | None, before: tuple[int, ...], has_leak: bool
    ) -> tuple[int, ...]:
        messages = [message for message in call.messages if message.hash[0] != SILENT]
        is_chained = parent is not None and read_prompt(call).is_chained
        old = [self.lines[n].hash for n in before]
        new = [message.hash for message in messages]
        numbers: list[int | None] = [None] * len(messages)
        for start, at, size in () if is_chained else shared_blocks(old, new):
            numbers[at : at + size] = before[start : start + size]
        used = set(numbers)
        shared = {n for sibling in self._children[parent] for n in sibling.added}
        for at in [at for at, number in enumerate(numbers) if number is None]:
            # What comes last is new, even if it was said before, unless a sibling has sent it too.
            is_last = at == len(messages) - 1
            seen = (
                n for n in reversed(self._by_hash[new[at]]) if n not in used and (n in shared or not is_last)
            )
            number = next(seen, None)
            if number is None:
                message = messages[at]
                is_foreign = has_leak and not is_last and new[at][0] != SYSTEM
                number = self._line(new[at], message.role, message_text(message), message.chars, is_foreign)
            numbers[at] = number
            used.add(number)
        own = tuple(number for number in numbers if number is not None)
        return self._chained(call, parent, before, own) if parent is not None and is_chained else own

    def _chained(
        self, call: Call, parent: int, before: tuple[int, ...], own: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The provider holds all that came before, but for the `instructions`."""
        held = before[_has_instructions(self.turns[parent].call) :]
        lead = _has_instructions(call)
        return own[:lead] + tuple(n for n in held if n not in own) + own[lead:]

    def _reply(self, call: Call) -> tuple[int, ...]:
        hashes = [part for part in call.reply_hashes if part[0] != SILENT]
        text, calls = call.reply_text or call.refusal, list(call.tool_calls)
        numbers = []
        for part in hashes[:1] if call.endpoint == "chat" else hashes:
            if call.endpoint == "chat":
                written = _written(text, calls)
            elif part[0] == TOOL_CALL:
                written, calls = _written(None, calls[:1]), calls[1:]
            else:
                written, text = text or "", None
            numbers.append(
                self._line(part, "assistant", written if call.tier == "full" else None, len(written))
            )
        return tuple(numbers)

    def _line(self, digest: str, role: str, text: str | None, chars: int, is_foreign: bool = False) -> int:
        self._by_hash[digest].append(len(self.lines))
        self.lines.append(Line(digest, role, text, chars, len(self.turns), is_foreign))
        return len(self.lines) - 1

    def _relation(self, call: Call, parent: int | None, sent: tuple[int, ...]) -> Relation:
        if call.purpose:
            return "side"
        siblings = self._children[parent]
        if twin := next((turn for turn in reversed(siblings) if turn.sent[-1:] == sent[-1:]), None):
            return "retry" if twin.call.outcome != "ok" or call.retry_count else "regeneration"
        if parent is None:
            return "opening"
        if any(turn.call.outcome == "ok" for turn in siblings):
            return "branch"
        return "retry" if siblings else "next"

    def _stand_ins(
        self,
        call: Call,
        parent: int | None,
        sent: tuple[int, ...],
        added: tuple[int, ...],
        lost: tuple[int, ...],
    ) -> tuple[int, ...]:
        """A summary is new, stands before the kept turns, and takes the place of several messages."""
        turns_lost = sum(self.lines[n].hash[0] != SYSTEM for n in lost)
        if parent is None or turns_lost < 2:
            return ()
        kept = [at for at, n in enumerate(sent) if n not in added and self.lines[n].hash[0] != SYSTEM]
        stop = kept[min(2, len(kept) - 1)] if kept else len(sent) - 1
        new = [n for n in sent[:stop] if n in added and self.lines[n].turn == len(self.turns)]
        spoken = [n for n in new if self.lines[n].hash[0] in (USER, REPLY)]
        prompts = [n for n in new if self.lines[n].hash[0] == SYSTEM]
        is_declared = read_window(call.window_config).summarises or "summary_call_id" in (call.assembly or "")
        is_in_prompt = bool(prompts) and (is_declared or self._has_grown_by_a_summary(parent, sent))
        return (*(prompts if is_in_prompt else ()), *spoken[: turns_lost - 1])

    def _has_grown_by_a_summary(self, parent: int, sent: tuple[int, ...]) -> bool:
        recent = [self.turns[parent]]
        while recent[0].parent is not None and len(recent) < PROMPT_SIZES:
            recent.insert(0, self.turns[recent[0].parent])
        before = [prompt for prompt, _ in groupby(self._system(turn.sent) for turn in recent)]
        sizes = [sum(line.chars for line in prompt) for prompt in before]
        now = self._system(sent)
        size = sum(line.chars for line in now)
        return len(now) > len(before[-1]) or has_gained_a_summary(sizes, size, (line.text for line in now))

    def _system(self, sent: tuple[int, ...]) -> list[Line]:
        return [self.lines[n] for n in sent if self.lines[n].hash[0] == SYSTEM]


def _has_instructions(call: Call) -> bool:
    first = call.messages[0] if call.messages else None
    return first is not None and first.hash[0] == SYSTEM and (first.raw or b'"').startswith(b'"')
