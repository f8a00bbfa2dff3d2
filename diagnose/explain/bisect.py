"""Finding the first turn after which the model can no longer answer a question, by asking it."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from msgspec import Struct

from tapeduck.diagnose.explain.tree import Tree
from tapeduck.store.errors import Inconclusive, UsageError
from tapeduck.wire.meaning import USER

Verdict = Literal["found", "unstable", "never_right", "still_right"]


class Point(Struct, frozen=True):
    """A turn after which the question can be put."""

    call_id: str
    turn: int | None
    reply: str | None
    """What to append, with the question. None where the request already asks it."""


class Probe(Struct, frozen=True):
    call_id: str
    turn: int | None
    is_right: bool
    answer: str


class Bisection(Struct, frozen=True):
    verdict: Verdict
    last_right: Probe | None
    first_wrong: Probe | None
    probes: Sequence[Probe]


Prober = Callable[[Point], Awaitable[Probe]]


def plan(tree: Tree, end: int | None, expect: re.Pattern[str], ask: str | None) -> tuple[str, list[Point]]:
    """The question (by default the user's last), and the points from the first that mentions the answer."""
    turns = [tree.turns[at] for at in tree.path(tree.latest() if end is None else end)]
    if any(turn.call.tier == "metadata" for turn in turns):
        raise Inconclusive("The text of this conversation was not kept, so it cannot be sent again.")
    own: list[Point] = []
    if ask is None:
        asking = [at for at, t in enumerate(turns) if t.sent and tree.lines[t.sent[-1]].key.voice == USER]
        if not asking:
            raise UsageError("No turn of this conversation ends with a question. Give one with --ask.")
        last = turns[asking[-1]]
        ask, turns = tree.lines[last.sent[-1]].text or "", turns[: asking[-1]]
        own = [Point(last.call.call_id, last.call.turn, None)]
    mentions = {number for number, line in enumerate(tree.lines) if expect.search(line.text or "")}
    start = next((at for at, turn in enumerate(turns) if mentions.intersection(turn.sent + turn.reply)), 0)
    answered = [turn.call for turn in turns[start:] if turn.call.reply_text and not turn.call.own_tool_calls]
    points = [Point(call.call_id, call.turn, call.reply_text) for call in answered]
    if len(points + own) < 2:
        raise Inconclusive("There are fewer than two answered turns to compare.")
    return ask, points + own


async def search(points: Sequence[Point], probe: Prober, repeats: int) -> Bisection:
    """A binary search, which then asks `repeats` more times on each side of the boundary."""
    probes: list[Probe] = []

    async def ask(at: int) -> Probe:
        probes.append(await probe(points[at]))
        return probes[-1]

    low, high = 0, len(points) - 1
    if (wrong := await ask(high)).is_right:
        return Bisection("still_right", wrong, None, probes)
    if not (right := await ask(low)).is_right:
        return Bisection("never_right", None, right, probes)
    while high - low > 1:
        middle = (low + high) // 2
        if (found := await ask(middle)).is_right:
            low, right = middle, found
        else:
            high, wrong = middle, found
    again = [(await ask(at)).is_right == (at == low) for _ in range(repeats) for at in (low, high)]
    return Bisection("found" if all(again) else "unstable", right, wrong, probes)
