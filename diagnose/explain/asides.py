"""A conversation's threads, and each run of a side job or a sub-agent under the turn that it serves. Pure."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from tapeduck.diagnose.explain.tree import Tree, Turn
from tapeduck.wire.meaning import SYSTEM


class Thread(Struct, frozen=True):
    number: int
    name: str
    prompt: str
    """The system prompt that it began with, by which a reader knows the job."""
    turns: Sequence[int]


class Aside(Struct, frozen=True):
    """One run of a side job, or all the calls of one sub-agent."""

    name: str
    turns: Sequence[int]
    """Indexes in `Tree.turns`, oldest first."""


Asides = Mapping[int | None, Sequence[Aside]]
"""By the index of the turn that they serve, which may be a sub-agent's. None if there is no such turn."""


def threads_of(tree: Tree) -> dict[str, Thread]:
    """By their ids, the main one first."""
    members: dict[str, list[int]] = defaultdict(list)
    for at in dict.fromkeys([*tree.main(), *range(len(tree.turns))]):
        members[tree.turns[at].thread].append(at)
    threads = {}
    for number, (thread, turns) in enumerate(members.items(), 1):
        opening = tree.turns[turns[0]]
        prompts = [tree.lines[n].text or "" for n in opening.sent if tree.lines[n].key.voice == SYSTEM]
        threads[thread] = Thread(number, _name(opening), next(iter(prompts), ""), turns)
    return threads


def asides_of(tree: Tree) -> Asides:
    """One whose caller is unknown goes with the turn that came last before it."""
    own = [at for at, turn in enumerate(tree.turns) if turn.relation != "side"]
    indexes: dict[str | None, int] = {turn.call.call_id: at for at, turn in enumerate(tree.turns)}
    openings = _openings(tree)
    members: dict[int, list[int]] = defaultdict(list)
    for at, opening in openings.items():
        members[opening].append(at)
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
        found.setdefault(served[opening], []).append(Aside(_name(tree.turns[opening]), turns))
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


def _name(opening: Turn) -> str:
    call = opening.call
    if opening.role == "side job" and (call.purpose or not call.protocol.is_conversation):
        return f"side call ({call.purpose or call.endpoint})"
    return {"main": "main thread", "side job": "side call", "sub-agent": "sub-agent"}[opening.role]
