"""The gate: a candidate passes only if it does overall, and for each sort of change by itself. Pure.

Noise of one sort thus never excuses a change of another. Since every test must pass, having several makes
a wrong pass no more likely. benchmarks/gate_safety.py measures that.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from tapeduck.replay.statistics import Cluster, ClusterCounts, Decision, decide

ERROR, ANSWERS = "error", "answers"
_SORTS = {
    "refusal": "refusals",
    "schema": "broken schemas",
    "format": "the format",
    "tool": "the tools called",
    "tool_count": "the tools called",
    "argument": "tool arguments",
    "value": "JSON values",
    "part": "unread parts",
    "finish": "finish reasons",
    "text": "empty replies",
    ERROR: "errors",
}
"""By the kind of change. Every other kind is one way in which the answer changed."""


class Outcome(NamedTuple):
    """What counts against the candidate on one call, and against the control: the sorts of change."""

    changed: frozenset[str]
    noise: frozenset[str]

    @classmethod
    def of(cls, kinds: Collection[str], noise: Collection[str]) -> "Outcome":
        return cls(*(frozenset(_SORTS.get(kind, ANSWERS) for kind in side) for side in (kinds, noise)))


Conversations = Mapping[tuple[Outcome, ...], int]
"""How many conversations went each way."""


def excess(conversations: Conversations, sorts: Collection[str] | None = None) -> ClusterCounts:
    clusters: Counter[Cluster] = Counter()
    for calls, count in conversations.items():
        above = sum(_has(one.changed, sorts) - _is_noise(one, sorts) for one in calls)
        clusters[Cluster(len(calls), above)] += count
    return clusters


def gate(
    conversations: Conversations, margin: float, *, paired: bool, seed: int = 0, advise: bool = True
) -> Decision:
    """`advise` also works out how many more calls would decide, which is slow."""

    def decided(sorts: Collection[str] | None) -> Decision:
        noise = _noise(conversations, sorts)
        found = decide(
            excess(conversations, sorts), margin, paired=paired, seed=seed, noise=noise, advise=advise
        )
        return replace(found, reason=f"for {' and '.join(sorts)}, {found.reason}") if sorts else found

    decisions = [decided(None)]
    if paired:
        seen = sorted({sort for calls in conversations for one in calls for sort in one.changed})
        decisions += [decided([sort]) for sort in seen]
        risen = [s for s in seen if sum(c.excess * n for c, n in excess(conversations, [s]).items()) > 0]
        # Small rises add up, whatever fell. The data chose these sorts, so they can only withhold a pass.
        if len(risen) > 1 and (together := decided(risen)).outcome != "pass":
            decisions.append(replace(together, outcome="undecided"))
    return min(decisions, key=lambda decision: ("fail", "undecided", "pass").index(decision.outcome))


def _has(found: frozenset[str], sorts: Collection[str] | None) -> bool:
    return bool(found) if sorts is None else not found.isdisjoint(sorts)


def _is_noise(outcome: Outcome, sorts: Collection[str] | None) -> bool:
    """Noise can explain a changed answer, but not the lack of one."""
    return _has(outcome.noise, sorts) and _SORTS[ERROR] not in outcome.changed


def _noise(conversations: Conversations, sorts: Collection[str] | None) -> float:
    noisy = sum(_is_noise(one, sorts) * count for calls, count in conversations.items() for one in calls)
    return noisy / (sum(len(calls) * count for calls, count in conversations.items()) or 1)
