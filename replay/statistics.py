"""A candidate's rate of change above the control's, its interval, and what that decides. Pure.

Calls of one conversation rise and fall together, so conversations are what is resampled. A plain
bootstrap never draws what it has not seen, and gives 0 ± 0 for a change that is merely rare. So this
is a Bayesian bootstrap (random weights) with one more, imagined, conversation: all changed for the
upper bound, all the other way for the lower. benchmarks/interval_coverage.py measures its coverage.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import pyarrow
import pyarrow.compute as vector

FEWEST_CONVERSATIONS = 30
_DRAWS = 4000
# For a yes-or-no outcome, 1 gives the Clopper-Pearson interval, which is wider than need be, and 0.5
# that of Jeffreys, whose coverage dips to 92% where changes are rare.
_IMAGINED_WEIGHT = 0.7
_MOST_GROWTH = 1024


class Cluster(NamedTuple):
    calls: int
    excess: int
    """How many more of them the candidate changed than the control did."""


ClusterCounts = Mapping[Cluster, float]
"""How many conversations there are of each kind."""


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float
    calls: int
    conversations: int


@dataclass(frozen=True)
class Decision:
    outcome: Literal["pass", "fail", "undecided"]
    reason: str
    more_calls: int | None = None
    """Roughly how many would decide it, if the rates hold."""


def interval(clusters: ClusterCounts, *, paired: bool, seed: int = 0) -> Interval | None:
    """The 95% interval. Without a control it is not `paired`, and the rate cannot be negative."""
    calls = sum(cluster.calls * count for cluster, count in clusters.items())
    if not calls:
        return None
    estimate = sum(cluster.excess * count for cluster, count in clusters.items()) / calls
    excess = total = pyarrow.repeat(0.0, _DRAWS)
    # The weights of like conversations add up to one gamma variate, so the work does not grow with the run.
    for slot, (cluster, count) in enumerate(sorted(clusters.items()), start=1):
        weights = _weights(seed, slot, count)
        excess = vector.add(excess, vector.multiply(weights, float(cluster.excess)))
        total = vector.add(total, vector.multiply(weights, float(cluster.calls)))
    # As long as the conversation that a random call is in: long ones are what moves the rate.
    length = sum(cluster.calls**2 * count for cluster, count in clusters.items()) / calls
    imagined = vector.multiply(_weights(seed, 0, _IMAGINED_WEIGHT), length)
    total = vector.add(total, imagined)
    low = _quantile(vector.divide(vector.subtract(excess, imagined) if paired else excess, total), 0.025)
    high = _quantile(vector.divide(vector.add(excess, imagined), total), 0.975)
    return Interval(
        estimate, min(low, estimate), max(high, estimate), round(calls), round(sum(clusters.values()))
    )


def decide(
    clusters: ClusterCounts,
    margin: float,
    *,
    paired: bool,
    seed: int = 0,
    noise: float = 0,
    advise: bool = True,
) -> Decision:
    """`noise` is the control's rate. A change shows only on the other calls, so a pass is harder."""
    found, bar = interval(clusters, paired=paired, seed=seed), margin * (1 - noise)
    if found is None:
        return Decision("undecided", "no call could be compared")
    if found.low > margin:
        return Decision("fail", f"the interval is above the margin of {margin:.1%}")
    if _is_decided(found, margin, bar):
        return Decision("pass", f"the interval is below the margin of {margin:.1%}")
    if noise >= 1 - margin:
        return Decision(
            "undecided", f"the control is at {noise:.0%} itself, which leaves no room to see a change"
        )
    reason = f"the interval includes the margin of {margin:.1%}"
    if found.high < bar:
        reason = f"a pass needs {FEWEST_CONVERSATIONS} conversations, and there are {found.conversations}"
    elif found.high < margin:
        reason = f"under the control's noise of {noise:.0%}, a change of {margin:.1%} shows as only {bar:.1%}"
    return Decision(
        "undecided", reason, _more_calls(clusters, margin, bar, paired, seed, found.calls) if advise else None
    )


def _is_decided(found: Interval | None, margin: float, bar: float) -> bool:
    if found is None:
        return False
    return found.low > margin or (found.high < bar and found.conversations >= FEWEST_CONVERSATIONS)


def _more_calls(
    clusters: ClusterCounts, margin: float, bar: float, paired: bool, seed: int, calls: int
) -> int | None:
    """None if the rate is so near the margin that no likely number would do."""

    def decides(growth: float) -> bool:
        grown = {cluster: count * growth for cluster, count in clusters.items()}
        return _is_decided(interval(grown, paired=paired, seed=seed), margin, bar)

    too_few, enough = 1.0, float(_MOST_GROWTH)
    if not decides(enough):
        return None
    while enough / too_few > 1.1:
        middle = math.sqrt(too_few * enough)
        too_few, enough = (too_few, middle) if decides(middle) else (middle, enough)
    more = math.ceil(calls * (enough - 1))
    step = 10 ** max(0, len(str(more)) - 2)
    return int(math.ceil(more / step) * step)


@lru_cache(maxsize=512)
def _weights(seed: int, slot: int, conversations: float) -> Any:
    draw = random.Random(f"{seed} {slot}").gammavariate
    return pyarrow.array([draw(conversations, 1.0) for _ in range(_DRAWS)], pyarrow.float64())


def _quantile(values: Any, share: float) -> float:
    return float(vector.quantile(values, share)[0].as_py())
