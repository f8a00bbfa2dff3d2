"""One branch of a conversation as a chat, with each message once. Pure."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from tapeduck.diagnose.explain.tree import Tree, Turn
from tapeduck.store.records import Call
from tapeduck.wire.meaning import REPLY, RESULT, SYSTEM, USER
from tapeduck.wire.message import (
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolResult,
    ToolUse,
    as_plain_text,
)
from tapeduck.wire.stored import restore

_LONGEST = 50_000
_STYLES = {SYSTEM: "system", USER: "user", RESULT: "result"}
_PARALLEL_CALLS = 64
"""How far back a result's call is looked for."""


@dataclass(frozen=True)
class Block:
    """A part of a message, ready to be shown."""

    label: str | None
    """None for words that are said. Anything else is folded, under this label."""
    text: str
    name: str = ""
    left_out: int = 0
    """How many characters are too many for a page."""


@dataclass(frozen=True)
class Bubble:
    """A message, ready to be shown."""

    number: int
    role: str
    style: str
    blocks: Sequence[Block] | None
    """None where its text was not kept."""
    chars: int
    badge: str | None = None


@dataclass(frozen=True)
class TurnView:
    """What one turn brought."""

    turn: Turn
    before: Call | None
    siblings: Sequence[Call]
    """The calls that continue the same history, this one among them."""
    asked: Sequence[Bubble]
    answered: Sequence[Bubble]
    restored: int
    """How many messages came back that are shown further up."""
    side_calls: Sequence[Call]


def children_of(tree: Tree) -> dict[int | None, list[int]]:
    """The turns that follow each turn, without side calls. The openings follow None."""
    children: dict[int | None, list[int]] = defaultdict(list)
    for index, turn in enumerate(tree.turns):
        if turn.relation != "side":
            children[turn.parent].append(index)
    return children


def heirs_of(tree: Tree) -> dict[int, int]:
    """For each turn that is continued, the child with the longest future. Of equals, the latest."""
    heights, heirs = [0] * len(tree.turns), {}
    for index, turn in reversed(list(enumerate(tree.turns))):
        if turn.parent is not None and turn.relation != "side" and heights[index] >= heights[turn.parent]:
            heights[turn.parent], heirs[turn.parent] = heights[index] + 1, index
    return heirs


def branch_through(tree: Tree, index: int | None) -> list[int]:
    """The latest branch if this turn is on it, else the longest one that it is on."""
    latest = tree.path(tree.latest())
    if index is None or index in latest:
        return latest
    heirs = heirs_of(tree)
    while index in heirs:
        index = heirs[index]
    return tree.path(index)


def turn_views(tree: Tree, path: Sequence[int]) -> list[TurnView]:
    children, asides = children_of(tree), _side_calls(tree, path)
    shown: set[int] = set()
    found = []
    for index in path:
        turn = tree.turns[index]
        new = [number for number in turn.added if number not in shown]
        shown.update(new, turn.reply)
        siblings = [index] if turn.relation == "side" else children[turn.parent]
        found.append(
            TurnView(
                turn=turn,
                before=None if turn.parent is None else tree.turns[turn.parent].call,
                siblings=[tree.turns[sibling].call for sibling in siblings],
                asked=[line_bubble(tree, turn, number) for number in new],
                answered=[line_bubble(tree, turn, number) for number in turn.reply],
                restored=len(turn.added) - len(new),
                side_calls=asides[index],
            )
        )
    return found


def line_bubble(tree: Tree, turn: Turn, number: int) -> Bubble:
    line = tree.lines[number]
    badge = "foreign" if line.is_foreign else "summary" if number in turn.summary else None
    earlier = (
        (tree.lines[n] for n in reversed(turn.sent[: turn.sent.index(number)]))
        if line.hash[0] == RESULT and number in turn.sent
        else ()
    )
    names = tool_names(message for before in islice(earlier, _PARALLEL_CALLS) for message in before.messages)
    return _bubble(number, line.role, line.hash[0], line.messages, line.chars, names, badge)


def request_bubbles(call: Call) -> list[Bubble]:
    typed = [restore(call.protocol, stored) for stored in call.messages]
    names = tool_names(filter(None, typed))
    return [
        _bubble(at, stored.role, stored.hash[0], [message] if message else [], stored.chars, names)
        for at, (stored, message) in enumerate(zip(call.messages, typed, strict=True))
    ]


def reply_bubbles(call: Call) -> list[Bubble]:
    choices = call.reply().choices
    numbered = [(at, message) for at, choice in enumerate(choices) for message in choice]
    names = tool_names(message for _, message in numbered)
    return [
        _bubble(number, "assistant", REPLY, [message], 0, names, "choice" if at else None)
        for number, (at, message) in enumerate(numbered)
    ]


def tool_names(messages: Iterable[Message]) -> dict[str | None, str]:
    """By the id of each tool use. Of two with one id, the first is meant."""
    uses = [part for message in messages for part in message.parts if isinstance(part, ToolUse)]
    return {use.id: use.name or "" for use in reversed(uses)}


def _bubble(
    number: int,
    role: str,
    voice: str,
    messages: Sequence[Message],
    chars: int,
    names: dict[str | None, str],
    badge: str | None = None,
) -> Bubble:
    style, names = _STYLES.get(voice, "assistant"), names | tool_names(messages)
    parts = [part for message in messages for part in message.readable_parts]
    blocks = [_block(part, role if style == "system" else None, names) for part in parts]
    return Bubble(number, role, style, blocks if messages else None, chars, badge)


def _block(part: Part, words_label: str | None, names: dict[str | None, str]) -> Block:
    label: str | None = type(part).__name__.lower()
    text, name = as_plain_text(part), ""
    match part:
        case Text():
            label = words_label
        case Reasoning():
            text = text or "The provider gives it only encrypted."
        case ToolUse():
            label = "hosted tool call" if part.kind == "hosted" else "tool call"
            text, name = part.arguments or "", ".".join(filter(None, [part.namespace, part.name]))
        case ToolResult():
            label, name = (
                "tool error" if part.is_error else "tool result",
                names.get(part.id) or part.id or "",
            )
        case Media():
            label = part.kind
        case Opaque():
            label = part.kind
    return Block(label, text[:_LONGEST], name, max(len(text) - _LONGEST, 0))


def _side_calls(tree: Tree, path: Sequence[int]) -> dict[int, list[Call]]:
    """Each goes after the turn that came last before it."""
    starts = [tree.turns[index].call.started_at for index in path]
    found: dict[int, list[Call]] = defaultdict(list)
    for index, turn in enumerate(tree.turns):
        if turn.relation == "side" and index != path[-1]:
            found[path[max(bisect_right(starts, turn.call.started_at) - 1, 0)]].append(turn.call)
    return found
