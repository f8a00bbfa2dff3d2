"""A conversation as a tree of turns over lines, where each line is one message, however often it was sent.

Pure. `Tree.cells` gives what a picture of messages against turns needs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal, TypeVar

from tapeduck.diagnose.explain.blocks import ToolUses, message_text, tool_uses
from tapeduck.diagnose.explain.quotes import SHORTEST_QUOTE, is_quoted, repeated_rows
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link.align import shared_blocks
from tapeduck.diagnose.link.node import Setup
from tapeduck.diagnose.link.prompt import read_prompt, read_window
from tapeduck.diagnose.link.references import ReplyItem, reply_items, resolved
from tapeduck.diagnose.link.summaries import PROMPT_SIZES, has_gained_a_summary
from tapeduck.store.records import Call
from tapeduck.wire.meaning import REPLY, RESULT, SILENT, SYSTEM, TOOL_CALL, USER
from tapeduck.wire.message import Message, Part, Text, ToolCall, ToolUse
from tapeduck.wire.stored import StoredMessage, restore

Relation = Literal["opening", "next", "retry", "regeneration", "branch", "side"]
"""`side` is for a side call, and for every call of a sub-agent."""
T = TypeVar("T")
Cell = Literal["sent", "foreign", "reply", "quoted", "dropped", "summarised"]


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
    messages: tuple[Message, ...] = ()
    """The message, after silent ones that came with it, such as reasoning. Empty if no text was kept."""
    answers: ToolUses = field(default_factory=dict)
    """The tool calls whose results it holds."""
    repeated: frozenset[int] = frozenset()
    """Where it quotes the history, the rows of `text` that earlier messages had."""

    @property
    def new_text(self) -> str:
        """Without those rows."""
        text = self.text or ""
        if not self.repeated:
            return text
        return "\n".join(row for at, row in enumerate(text.split("\n")) if at not in self.repeated)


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
    quoted: tuple[int, ...] = ()
    """Earlier lines that are not sent as messages, and are not lost either: a sent line quotes them."""
    replaced: tuple[int, ...] = ()
    """The lost lines that are a system prompt, where another one took its place."""

    @property
    def dropped(self) -> tuple[int, ...]:
        return tuple(number for number in self.lost if number not in self.replaced)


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

    def index_of(self, call_id: str) -> int | None:
        return next((at for at, turn in enumerate(self.turns) if turn.call.call_id == call_id), None)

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
            quoted: dict[int, Cell] = dict.fromkeys(turn.quoted, "quoted")
            columns.append(gone | quoted | sent | dict.fromkeys(turn.reply, "reply"))
        return columns


def build_tree(calls: Iterable[Call], findings: Iterable[Finding] = ()) -> Tree:
    """`calls` are one conversation's, with their links. Without its response, a reply is only its text."""
    builder = _Builder(findings)
    for call in sorted(calls, key=lambda call: (call.started_at, call.turn or 0)):
        builder.add(call)
    return Tree(builder.lines, builder.turns)


def _with_silent(hashed: Sequence[tuple[str, T]]) -> list[list[T]]:
    """Groups that each end with a spoken message. Silent ones at the very end are a group of their own."""
    groups: list[list[T]] = [[]]
    for digest, message in hashed:
        groups[-1].append(message)
        groups += [] if digest[0] == SILENT else [[]]
    return [group for group in groups if group]


def _reply_messages(call: Call) -> list[tuple[str, Message | None]]:
    """The hash of each message of the reply's first choice, and the message if its text was kept."""
    hashes = call.reply_hashes if call.protocol.has_itemised_replies else call.reply_hashes[:1]
    if call.response is not None:
        return list(zip(hashes, call.reply().messages, strict=False))
    said = [Text(text)] if (text := call.reply_text or call.refusal) else []
    uses = [ToolUse(made.id, made.name, made.arguments) for made in call.own_tool_calls]
    found: list[tuple[str, Message | None]] = []
    for digest in hashes:
        parts: list[Part] = []
        if not call.protocol.has_itemised_replies:
            parts = [*said, *uses]
        elif digest[0] == TOOL_CALL:
            parts, uses = [*uses[:1]], uses[1:]
        elif digest[0] == REPLY:
            parts, said = [*said], []
        found.append((digest, Message("assistant", tuple(parts)) if call.tier == "full" else None))
    return found


class _Builder:
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.lines: list[Line] = []
        self.turns: list[Turn] = []
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        for finding in findings:
            self._findings[finding.call_id].append(finding)
        self._by_call: dict[str | None, int] = {}
        self._by_hash: dict[str, list[int]] = defaultdict(list)
        self._items: dict[str, ReplyItem] = {}
        self._uses: dict[str | None, ToolUse | ToolCall] = {}
        self._quoting: set[int] = set()
        self._children: dict[int | None, list[Turn]] = defaultdict(list)

    def add(self, call: Call) -> None:
        self._items |= {item.reference: item for item in reply_items(call)}
        parent = self._by_call.get(call.parent_call_id)
        held = () if parent is None else self.turns[parent].sent + self.turns[parent].reply
        before = tuple(number for number in held if self.lines[number].hash[0] != SILENT)
        findings = tuple(self._findings[call.call_id])
        has_leak = any(finding.kind == "cross_conversation_leak" for finding in findings)
        sent = self._sent(call, parent, before, has_leak)
        known, kept = set(before), set(sent)
        added, lost = tuple(n for n in sent if n not in known), tuple(n for n in before if n not in kept)
        # The linker gives no turn to a side call, nor to the calls of a sub-agent.
        is_side = bool(call.purpose) or call.turn is None
        summary = () if has_leak or is_side else self._stand_ins(call, parent, sent, added, lost)
        was_quoted = () if parent is None else tuple(n for n in self.turns[parent].quoted if n not in kept)
        quoted = self._quoted(sent, added, lost, was_quoted)
        turn = Turn(
            call=call,
            parent=parent,
            relation="side" if is_side else self._relation(call, parent, sent),
            sent=sent,
            reply=self._reply(call),
            added=added,
            lost=tuple(n for n in was_quoted + lost if n not in quoted),
            summary=summary,
            findings=findings,
            quoted=tuple(quoted),
            replaced=self._prompts(lost)[: len(self._prompts(added))],
        )
        self._by_call[call.call_id] = len(self.turns)
        self.turns.append(turn)
        self._children[parent] += [] if is_side else [turn]

    def _sent(
        self, call: Call, parent: int | None, before: tuple[int, ...], has_leak: bool
    ) -> tuple[int, ...]:
        groups = _with_silent(
            [(message.hash, message) for message in resolved(call, self._items.get).messages]
        )
        messages = [group[-1] for group in groups if group[-1].hash[0] != SILENT]
        is_chained = parent is not None and read_prompt(call).is_chained
        old = [self.lines[n].hash for n in before]
        new = [message.hash for message in messages]
        numbers: list[int | None] = [None] * len(messages)
        for start, at, size in () if is_chained else shared_blocks(old, new):
            numbers[at : at + size] = before[start : start + size]
        used = set(numbers)
        shared = {n for sibling in self._children[parent] for n in sibling.added}
        last_reply = max((at for at, digest in enumerate(new) if digest[0] in (REPLY, TOOL_CALL)), default=-1)
        replied = () if parent is None else self.turns[parent].call.reply_hashes
        for at in [at for at, number in enumerate(numbers) if number is None]:
            # The last message, results that await a reply, and all that is added to a chain are new,
            # even if they were said before, unless a sibling has sent them too.
            is_last, voice = at == len(messages) - 1, new[at][0]
            is_new = is_last or (voice == RESULT and at > last_reply) or (is_chained and voice != SYSTEM)
            seen = (
                n for n in reversed(self._by_hash[new[at]]) if n not in used and (n in shared or not is_new)
            )
            number = next(seen, None)
            if number is None:
                message = messages[at]
                is_foreign = has_leak and not is_last and voice != SYSTEM
                unseen = [one for one in groups[at] if one is message or one.hash not in replied]
                typed = tuple(filter(None, (restore(call.protocol, one) for one in unseen)))
                if voice == RESULT:
                    self._note_uses(call, message, messages[:at])
                role = "tool" if voice == RESULT else message.role  # one protocol sends them as the user
                number = self._line(new[at], role, typed, message.chars, is_foreign)
            numbers[at] = number
            used.add(number)
        own = tuple(number for number in numbers if number is not None)
        return self._chained(call, parent, before, own) if parent is not None and is_chained else own

    def _note_uses(self, call: Call, result: StoredMessage, earlier: Sequence[StoredMessage]) -> None:
        """An app may give tool calls ids of its own when it sends them back."""
        asking = (one for one in reversed(earlier) if result.answers in one.tool_call_ids)
        if (stored := next(asking, None)) and (message := restore(call.protocol, stored)):
            self._uses |= tool_uses([message])

    def _quoted(
        self, sent: Sequence[int], added: Sequence[int], lost: tuple[int, ...], was_quoted: tuple[int, ...]
    ) -> dict[int, Line]:
        """Those of the unsent lines that a sent one quotes. A new line that does so learns its `repeated`."""
        unsent = {n: self.lines[n] for n in was_quoted + lost if self.lines[n].hash[0] != SYSTEM}
        if not unsent:
            return {}
        fresh = [
            n for n in added if self.lines[n].turn == len(self.turns) and self.lines[n].hash[0] != RESULT
        ]
        # While every line that quotes is still sent, so are its quotes, and only the new ones are read.
        is_intact = self._quoting.isdisjoint(lost)
        found = {n: unsent[n] for n in was_quoted if is_intact}
        read = fresh if is_intact else [n for n in sent if n in fresh or n in self._quoting]
        inside = "\n".join(self.lines[n].text or "" for n in read)
        new = {n: line for n, line in unsent.items() if n not in found and _is_quoted_in(line, inside)}
        if sum(line.chars for line in new.values()) < SHORTEST_QUOTE:
            return found
        self._quoting.update(fresh)
        earlier = [self.lines[n].text or "" for n in lost if n in unsent]
        for number in fresh:
            if "\n" in (text := self.lines[number].text or ""):
                self.lines[number] = replace(self.lines[number], repeated=repeated_rows(text, earlier))
        return found | new

    def _chained(
        self, call: Call, parent: int, before: tuple[int, ...], own: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The provider holds all that came before, but for the `instructions`."""
        held = before[_has_instructions(self.turns[parent].call) :]
        lead = _has_instructions(call)
        return own[:lead] + tuple(n for n in held if n not in own) + own[lead:]

    def _reply(self, call: Call) -> tuple[int, ...]:
        numbers = []
        for group in _with_silent([(pair[0], pair) for pair in _reply_messages(call)]):
            typed = tuple(message for _, message in group if message)
            if group[-1][0][0] != SILENT or any(message.parts for message in typed):
                numbers.append(self._line(group[-1][0], "assistant", typed, len(message_text(*typed) or "")))
        return tuple(numbers)

    def _line(
        self, digest: str, role: str, messages: tuple[Message, ...], chars: int, is_foreign: bool = False
    ) -> int:
        self._by_hash[digest].append(len(self.lines))
        self._uses |= tool_uses(messages)
        results = (result.id for message in messages for result in message.results)
        answers = {wanted: self._uses[wanted] for wanted in results if wanted in self._uses}
        text = message_text(*messages)
        self.lines.append(Line(digest, role, text, chars, len(self.turns), is_foreign, messages, answers))
        return len(self.lines) - 1

    def _relation(self, call: Call, parent: int | None, sent: tuple[int, ...]) -> Relation:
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
        return [self.lines[n] for n in self._prompts(sent)]

    def _prompts(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n for n in numbers if self.lines[n].hash[0] == SYSTEM)


def _is_quoted_in(line: Line, text: str) -> bool:
    """An app writes a tool call out in a form of its own, so that is known by its id."""
    ids = [use for use in tool_uses(line.messages) if use and len(use) >= SHORTEST_QUOTE]
    return (bool(ids) and all(use in text for use in ids)) or is_quoted(line.text or "", text, line.repeated)


def _has_instructions(call: Call) -> bool:
    first = call.messages[0] if call.messages else None
    return first is not None and first.hash[0] == SYSTEM and (first.raw is None or first.stands_apart)
