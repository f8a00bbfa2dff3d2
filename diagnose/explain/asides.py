"""Side calls and sub-agents, each under the turn that it serves. Pure.

They are no branches: the conversation does not go on from them.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tapeduck.diagnose.explain.tree import Line, Tree
from tapeduck.store.records import Call
from tapeduck.wire.meaning import RESULT

_NEXT_RESULTS = 32
"""How many tool results may come before a sub-agent's own: more than apps run in parallel."""
_SHORTEST_REPLY = 8
"""In characters. A guardrail's "safe" or "true" stands in tool results by chance."""


@dataclass(frozen=True)
class Aside:
    """One side call, or all the calls of one sub-agent."""

    name: str
    turns: Sequence[int]
    """Indexes in `Tree.turns`, oldest first."""


Asides = Mapping[int | None, Sequence[Aside]]
"""By the index of the turn that they serve, which may be a sub-agent's. None if there is no such turn."""


def asides_of(tree: Tree) -> Asides:
    """One whose caller is unknown goes with the turn that came last before it."""
    own = [at for at, turn in enumerate(tree.turns) if turn.relation != "side"]
    indexes: dict[str | None, int] = {turn.call.call_id: at for at, turn in enumerate(tree.turns)}
    openings = _openings(tree)
    members: dict[int, list[int]] = defaultdict(list)
    for at, opening in openings.items():
        members[opening].append(at)
    results = [line for line in tree.lines if line.hash[0] == RESULT]
    served: dict[int, int | None] = {}
    found: dict[int | None, list[Aside]] = {}
    for opening, turns in members.items():
        call = tree.turns[opening].call
        caller = above = indexes.get(call.caller_call_id)
        while above in openings and openings[above] != opening:
            above = served.get(openings[above])
        if above in openings:  # imported links may run in a circle
            caller = None
        nearest = own[max(bisect_right(own, opening) - 1, 0)] if own else None
        served[opening] = nearest if caller is None else caller
        name = _name(call, len(turns), [line for line in results if line.turn > opening][:_NEXT_RESULTS])
        found.setdefault(served[opening], []).append(Aside(name, turns))
    return found


def nested_under(asides: Asides, index: int | None) -> Iterator[tuple[Aside, int, int]]:
    """Each call that serves this turn, however indirectly: its aside, its index, and its depth from 1."""
    waiting = [(aside, at, 1) for aside in asides.get(index, ()) for at in aside.turns][::-1]
    while waiting:
        aside, at, depth = waiting.pop()
        yield aside, at, depth
        waiting += [(inner, turn, depth + 1) for inner in asides.get(at, ()) for turn in inner.turns][::-1]


def host_of(asides: Asides, index: int) -> int:
    """The turn of the conversation itself under which a call stands. Without one, the outermost call."""
    served = {at: host for host, group in asides.items() for aside in group for at in aside.turns}
    while (host := served.get(index)) is not None:
        index = host
    return index


def _openings(tree: Tree) -> dict[int, int]:
    """For each call that is no turn of the conversation itself, the first call of its aside."""
    openings: dict[int, int] = {}
    for at, turn in enumerate(tree.turns):
        if turn.relation == "side":
            is_opening = turn.parent is None or turn.call.caller_call_id is not None
            openings[at] = at if is_opening or turn.parent not in openings else openings[turn.parent]
    return openings


def _name(opening: Call, calls: int, results: Sequence[Line]) -> str:
    """A sub-agent with a single call is told from a side call by this: its reply is a tool's result."""
    if opening.purpose or not opening.protocol.is_conversation:
        return f"side call ({opening.purpose or opening.endpoint})"
    reply = (opening.reply_text or "").strip()
    is_tool = len(reply) >= _SHORTEST_REPLY and any(reply in (line.text or "") for line in results)
    return "sub-agent" if calls > 1 or is_tool else "side call"
