"""One branch of a conversation as a chat, with each message once. Pure."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tapeduck.diagnose.explain.tree import Tree, Turn, message_text
from tapeduck.store.records import Call, Message
from tapeduck.wire.messages import RESULT, SILENT, SYSTEM, TOOL_CALL, USER

_LONGEST = 50_000
_STYLES = {SYSTEM: "system", USER: "user", RESULT: "result", SILENT: "system"}
_WRITTEN_CALL = re.compile(r"^→ ([^\s(]+)\(", re.MULTILINE)


@dataclass(frozen=True)
class Bubble:
    """A message, ready to be shown."""

    number: int
    role: str
    style: str
    text: str | None
    """None where it was not kept."""
    tool_calls: Sequence[tuple[str, str]]
    chars: int
    left_out: int
    """How many characters are too many for a page."""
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
    return _bubble(number, line.role, line.hash[0], line.text, line.chars, badge)


def message_bubble(position: int, message: Message) -> Bubble:
    role = message.kind if message.hash[0] == SILENT and message.kind != "message" else message.role
    return _bubble(position, role, message.hash[0], message_text(message), message.chars, None)


def _bubble(number: int, role: str, voice: str, text: str | None, chars: int, badge: str | None) -> Bubble:
    left_out = max(len(text or "") - _LONGEST, 0)
    text = text and text[:_LONGEST]
    calls: list[tuple[str, str]] = []
    if text and voice == TOOL_CALL:
        text, *rest = _WRITTEN_CALL.split(text)
        text = text.rstrip()
        calls = [
            (name, tail.rstrip().removesuffix(")")) for name, tail in zip(rest[::2], rest[1::2], strict=True)
        ]
    return Bubble(number, role, _STYLES.get(voice, "assistant"), text, calls, chars, left_out, badge)


def _side_calls(tree: Tree, path: Sequence[int]) -> dict[int, list[Call]]:
    """Each goes after the turn that came last before it."""
    starts = [tree.turns[index].call.started_at for index in path]
    found: dict[int, list[Call]] = defaultdict(list)
    for index, turn in enumerate(tree.turns):
        if turn.relation == "side" and index != path[-1]:
            found[path[max(bisect_right(starts, turn.call.started_at) - 1, 0)]].append(turn.call)
    return found
