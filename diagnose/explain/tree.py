"""A conversation as a tree of turns over lines, where each line is one message, however often it was sent.

It decides nothing. The tracker goes over the calls, and this puts the text to its transitions.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise, starmap
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tapeduck.diagnose.checks.context import Context
from tapeduck.diagnose.explain.rows import repeated_rows
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link.forks import Relation
from tapeduck.diagnose.link.node import ASSISTANT, UNSAID, Key, Node, Role, key_of
from tapeduck.diagnose.link.prompt import Window, has_references
from tapeduck.diagnose.offline import review_calls
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.diagnose.tracker import Review
from tapeduck.store.records import Call
from tapeduck.wire.blocks import ToolUses, message_text, tool_uses
from tapeduck.wire.meaning import REPLY, RESULT, SILENT, SYSTEM, TOOL_CALL
from tapeduck.wire.message import Message, Part, Text, ToolCall, ToolUse
from tapeduck.wire.stored import StoredMessage, restore

Cell = Literal["sent", "foreign", "reply", "quoted", "dropped", "summarised"]


class Line(Struct, frozen=True):
    key: Key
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
    answers: ToolUses = {}
    """The tool calls whose results it holds."""
    repeated: frozenset[int] = frozenset()
    """Where it quotes the history, the rows of `text` that earlier messages had."""

    @property
    def new_text(self) -> str:
        """Without those rows."""
        rows = enumerate((self.text or "").split("\n"))
        return "\n".join(row for at, row in rows if at not in self.repeated)


class Turn(Struct, frozen=True, kw_only=True):
    """One call. Its messages are indexes in `Tree.lines`, and other calls indexes in `Tree.turns`."""

    call: Call
    findings: tuple[Finding, ...]
    parent: int | None
    relation: Relation = "side"
    role: Role = "side job"
    thread: str = ""
    skipped: int | None = None
    """The turn that it goes on without."""
    window: Window = Window()
    sent: tuple[int, ...]
    """In order. For a chained Responses request, also what the provider held."""
    reply: tuple[int, ...]
    added: tuple[int, ...]
    """What was sent that the parent neither sent nor replied."""
    quoted: tuple[int, ...] = ()
    """Earlier lines that are not sent as messages, and are not lost either: a sent line quotes them."""
    dropped: tuple[int, ...] = ()
    """What it lost or summarised of the parent's history."""
    replaced: tuple[int, ...] = ()
    """What else of the parent's is gone: it has another message in its place, or was never said here."""
    summary: tuple[int, ...] = ()
    """The lines that stand in for the lost ones, if any do."""
    summary_call_id: str | None = None
    unread: tuple[int, ...] = ()
    """What was sent, but stands before a compaction block, so that the provider ignores it."""
    is_partial: bool = False
    """Whether the model was given something whose text is not at hand."""


class Tree(Struct, frozen=True):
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

    def main(self) -> list[int]:
        """The calls of the main thread, or all where there is none."""
        every = list(range(len(self.turns)))
        return [at for at in every if self.turns[at].role == "main"] or every

    def latest(self) -> int:
        return self.main()[-1]

    def cells(self, path: Sequence[int]) -> list[dict[int, Cell]]:
        """For each turn of a path, the state of every line that it has had by then."""
        columns: list[dict[int, Cell]] = []
        gone: dict[int, Cell] = {}
        for turn in (self.turns[at] for at in path):
            gone |= dict.fromkeys(turn.dropped, "dropped")
            gone |= dict.fromkeys(turn.dropped + turn.replaced if turn.summary else (), "summarised")
            sent: dict[int, Cell] = {n: "foreign" if self.lines[n].is_foreign else "sent" for n in turn.sent}
            quoted: dict[int, Cell] = dict.fromkeys(turn.quoted, "quoted")
            columns.append(gone | quoted | sent | dict.fromkeys(turn.reply, "reply"))
        return columns


def build_tree(
    calls: Iterable[Call], findings: Iterable[Finding] = (), settings: CheckSettings | None = None
) -> Tree:
    """`calls` are one conversation's, with their links. Without its response, a reply is only its text."""
    in_order = sorted(calls, key=lambda call: (call.started_at, call.turn or 0))
    reviews = {review.call.call_id: review for review in review_calls(in_order, settings)}
    builder = _Builder(findings)
    for call in in_order:
        builder.add(call, reviews[call.call_id])
    return Tree(builder.lines, builder.turns)


def _with_silent(hashes: Sequence[str]) -> list[range]:
    """Stretches that each end with a spoken message. Silent ones at the very end are one of their own."""
    ends = [at for at, digest in enumerate(hashes, 1) if key_of(digest).voice != SILENT or at == len(hashes)]
    return list(starmap(range, pairwise([0, *ends])))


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
        elif key_of(digest).voice == TOOL_CALL:
            parts, uses = [*uses[:1]], uses[1:]
        elif key_of(digest).voice == REPLY:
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
        self._by_key: dict[Key, list[int]] = defaultdict(list)
        self._by_place: dict[int | None, dict[int, int]] = {None: {}}
        """For each turn, the line at each place of what its branch has said."""
        self._uses: dict[str | None, ToolUse | ToolCall] = {}
        self._added_after: dict[int | None, set[int]] = defaultdict(set)

    def add(self, call: Call, review: Review) -> None:
        context, node = review.context, review.node
        parent = self._by_call.get(call.parent_call_id) if context and context.link.parent else None
        sent, quoted, by_position = self._sent(call, context, parent)
        held = set(self._held(parent))
        turn = Turn(
            call=call,
            findings=tuple(self._findings[call.call_id]),
            parent=parent,
            sent=sent,
            quoted=quoted,
            added=tuple(number for number in sent if number not in held),
            reply=self._reply(call),
            is_partial=call.tier != "full" or call.cut or context is None,
        )
        if quoted and parent is not None:
            self._fold_quotes(turn, self.turns[parent])
        self._by_place[len(self.turns)] = self._places(turn, node) if node else {}
        self._added_after[parent].update(turn.added)
        self._by_call[call.call_id] = len(self.turns)
        self.turns.append(self._with_transition(turn, context, by_position) if context else turn)

    def _held(self, index: int | None) -> tuple[int, ...]:
        """A turn's request and reply, which its child should have."""
        if index is None:
            return ()
        turn = self.turns[index]
        return tuple(n for n in (*turn.quoted, *turn.sent, *turn.reply) if self.lines[n].key.voice != SILENT)

    def _places(self, turn: Turn, node: Node) -> dict[int, int]:
        history = [n for n in (*turn.quoted, *turn.sent) if self.lines[n].key.voice != SYSTEM]
        replied = [number for number in turn.reply if self.lines[number].key.voice != SILENT]
        found = dict(zip(node.sent_places, history, strict=False)) | dict(enumerate(replied, len(node.said)))
        found.pop(UNSAID, None)
        return found

    def _with_transition(self, turn: Turn, context: Context, by_position: dict[int, int]) -> Turn:
        prompt, link, transition = context.prompt, context.link, context.transition
        summary, skipped, compaction = transition.summary, transition.fork.skipped, prompt.compaction
        lost = {self._by_place[turn.parent].get(place) for _, places in transition.losses for place in places}
        kept = {*turn.sent, *turn.quoted}
        if turn.parent is not None and link.change.is_echoed:
            kept.update(set(self.turns[turn.parent].reply) - lost)  # it may have come back in another form
        # The tracker links a call that the archive has not, but here it is no turn.
        role = "side job" if link.role == "main" and turn.call.turn is None else link.role
        gone = [number for number in self._held(turn.parent) if number not in kept and not link.is_aside]
        prompts = [number for number in gone if self.lines[number].key.voice == SYSTEM]
        lost.update(prompts[sum(self.lines[number].key.voice == SYSTEM for number in turn.added) :])
        block = by_position.get(prompt.call.messages.index(compaction)) if compaction else None
        unread = turn.sent[: turn.sent.index(block)] if block is not None else ()
        is_held_elsewhere = prompt.is_chained and (turn.parent is None or self.turns[turn.parent].is_partial)
        is_encrypted = compaction is not None and block is None
        positions = summary.positions if summary and turn.sent else ()
        return replace(
            turn,
            relation=transition.fork.relation if role == "main" else "side",
            role=role,
            thread=link.thread,
            skipped=self._by_call.get(skipped.call_id) if skipped else None,
            window=prompt.window,
            dropped=tuple(number for number in gone if number in lost),
            replaced=tuple(number for number in gone if number not in lost),
            summary=tuple(by_position.get(at, turn.sent[-1]) for at in positions),
            summary_call_id=summary.writer.call_id if summary and summary.writer else None,
            unread=tuple(number for number in unread if self.lines[number].key.voice != SYSTEM),
            is_partial=turn.is_partial or is_held_elsewhere or is_encrypted or has_references(prompt.call),
        )

    def _sent(
        self, call: Call, context: Context | None, parent: int | None
    ) -> tuple[tuple[int, ...], tuple[int, ...], dict[int, int]]:
        """The lines that the model was given, those that they quote, and the line of each message."""
        messages, before = context.prompt.call.messages if context else call.messages, self._by_place[parent]
        is_chained = context is not None and parent is not None and context.prompt.is_chained
        places = iter(context.link.change.places if context and not is_chained else ())
        used: set[int] = set()
        quoted: list[int] = []
        for key in context.prompt.keys[: context.prompt.pasted] if context else ():
            number = self._known(key, before.get(next(places, UNSAID)), used)
            quoted += self._by_key[key][-1:] if number is None else [number]
            used.update(quoted[-1:])
        last_reply = max((at for at, one in enumerate(messages) if one.voice in ASSISTANT), default=-1)
        own: dict[int, int] = {}
        for group in _with_silent([one.hash for one in messages]):
            at, key = group[-1], key_of(messages[group[-1]].hash)
            if key.voice == SILENT:
                continue
            kept = None if key.voice == SYSTEM else before.get(next(places, UNSAID))
            # What awaits an answer is new even if it was said before, unless a sibling has sent it too.
            is_open = at == len(messages) - 1 or (key.voice == RESULT and at > last_reply) or is_chained
            among = self._added_after[parent] if is_open and key.voice != SYSTEM else None
            number = self._known(key, kept, used, among)
            own[at] = self._new_line(call, messages, group, parent) if number is None else number
            used.add(own[at])
        sent = tuple(own.values())
        if is_chained and parent is not None:
            # The provider holds all that came before, but for the `instructions`.
            held = self._held(parent)[_has_instructions(self.turns[parent].call) :]
            lead = _has_instructions(call)
            sent = sent[:lead] + tuple(number for number in held if number not in used) + sent[lead:]
        return sent, tuple(quoted), own

    def _known(self, key: Key, kept: int | None, used: set[int], among: set[int] | None = None) -> int | None:
        """The line that the transition names, else the latest with this key."""
        if kept is not None and self.lines[kept].key == key:
            return kept
        unused = (number for number in reversed(self._by_key[key]) if number not in used)
        return next((number for number in unused if among is None or number in among), None)

    def _new_line(
        self, call: Call, messages: Sequence[StoredMessage], group: range, parent: int | None
    ) -> int:
        at, message = group[-1], messages[group[-1]]
        replied = () if parent is None else self.turns[parent].call.reply_hashes
        unseen = [messages[one] for one in group if one == at or messages[one].hash not in replied]
        typed = tuple(filter(None, (restore(call.protocol, one) for one in unseen)))
        if message.voice == RESULT:
            # An app may give tool calls ids of its own when it sends them back.
            asking = [one for one in messages[:at] if message.answers in one.tool_call_ids][-1:]
            self._uses |= tool_uses(filter(None, (restore(call.protocol, one) for one in asking)))
        has_leak = any(finding.kind == "cross_conversation_leak" for finding in self._findings[call.call_id])
        is_foreign = has_leak and at < len(messages) - 1 and message.voice != SYSTEM
        role = "tool" if message.voice == RESULT else message.role  # one protocol sends them as the user
        return self._line(message.hash, role, typed, message.chars, is_foreign)

    def _fold_quotes(self, turn: Turn, parent: Turn) -> None:
        """A new line that quotes the history learns which of its rows the parent had."""
        earlier = [self.lines[n].text or "" for n in (*parent.sent, *parent.reply) if n not in turn.sent]
        for number in turn.added:
            line = self.lines[number]
            if line.turn == len(self.turns) and "\n" in (line.text or "") and line.key.voice != RESULT:
                self.lines[number] = replace(line, repeated=repeated_rows(line.text or "", earlier))

    def _reply(self, call: Call) -> tuple[int, ...]:
        numbers, replied = [], _reply_messages(call)
        for group in _with_silent([digest for digest, _ in replied]):
            typed, digest = tuple(filter(None, (replied[at][1] for at in group))), replied[group[-1]][0]
            if key_of(digest).voice != SILENT or any(message.parts for message in typed):
                numbers.append(self._line(digest, "assistant", typed, len(message_text(*typed) or "")))
        return tuple(numbers)

    def _line(
        self, digest: str, role: str, messages: tuple[Message, ...], chars: int, is_foreign: bool = False
    ) -> int:
        key = key_of(digest)
        self._by_key[key].append(len(self.lines))
        self._uses |= tool_uses(messages)
        results = (result.id for message in messages for result in message.results)
        answers = {wanted: self._uses[wanted] for wanted in results if wanted in self._uses}
        text = message_text(*messages)
        self.lines.append(Line(key, role, text, chars, len(self.turns), is_foreign, messages, answers))
        return len(self.lines) - 1


def _has_instructions(call: Call) -> bool:
    first = call.messages[0] if call.messages else None
    return first is not None and first.voice == SYSTEM and (first.raw is None or first.stands_apart)
