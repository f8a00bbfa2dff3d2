"""A share of calls, and its 95% interval. Pure.

Calls of one conversation rise and fall together, so conversations are what is resampled. A plain
bootstrap never draws what it has not seen, and gives 0 ± 0 for a change that is merely rare. So this
is a Bayesian bootstrap (random weights) with one more, imagined, conversation: all changed for the
upper bound, all the other way for the lower. benchmarks/interval_coverage.py measures its coverage.

A call that nothing has read is *open*. It counts towards the upper bound and not the lower, until a
person's marks on a random sample say what share of such calls to count.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow
import pyarrow.compute as vector

_DRAWS = 4000
_ZEROS = pyarrow.array([0.0] * _DRAWS, pyarrow.float64())
# For a yes-or-no outcome, 1 gives the Clopper-Pearson interval, which is wider than need be, and 0.5
# that of Jeffreys, whose coverage dips to 92% where changes are rare.
_IMAGINED_WEIGHT = 0.7


class Cluster(NamedTuple):
    calls: int
    excess: int
    """How many of them count against the candidate, less those that count for it."""
    open: int = 0


ClusterCounts = Mapping[Cluster, float]
"""How many conversations there are of each kind."""


class Sample(NamedTuple):
    """A person's marks on a random sample of the open calls."""

    accepted: int = 0
    rejected: int = 0


NO_SAMPLE = Sample()


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float
    calls: int
    conversations: int


def interval(
    clusters: ClusterCounts, *, signed: bool, seed: int = 0, sample: Sample = NO_SAMPLE
) -> Interval | None:
    """A rate is `signed` if calls can also count for the candidate."""
    calls, excess, unread = (sum(one[at] * count for one, count in clusters.items()) for at in range(3))
    if not calls:
        return None
    estimate = (excess + unread * sample.rejected / (sum(sample) or 1)) / calls
    drawn_calls, drawn_excess, drawn_open = _drawn_totals(clusters, seed)
    # As long as the conversation that a random call is in: long ones are what moves the rate.
    length = sum(cluster.calls**2 * count for cluster, count in clusters.items()) / calls
    imagined = _times(_weights(seed, 0, _IMAGINED_WEIGHT), length)

    def bound(open_share: Any, imagined_sign: float, quantile: float) -> float:
        counted = vector.add(drawn_excess, vector.multiply(drawn_open, open_share))
        counted = vector.add(counted, _times(imagined, imagined_sign))
        rates = vector.divide(counted, vector.add(drawn_calls, imagined))
        return float(vector.quantile(rates, quantile)[0].as_py())

    fewest_rejected, most_rejected = _rejected_shares(sample, seed)
    low, high = bound(fewest_rejected, -1.0 if signed else 0.0, 0.025), bound(most_rejected, 1.0, 0.975)
    conversations = round(sum(clusters.values()))
    return Interval(estimate, min(low, estimate), max(high, estimate), round(calls), conversations)


def _drawn_totals(clusters: ClusterCounts, seed: int) -> list[Any]:
    """Like conversations' weights add up to one gamma variate, so the work does not grow with the run."""
    totals = [_ZEROS] * len(Cluster._fields)
    for slot, (cluster, count) in enumerate(sorted(clusters.items()), start=1):
        weights = _weights(seed, slot, count)
        totals = [
            vector.add(total, _times(weights, value)) for total, value in zip(totals, cluster, strict=True)
        ]
    return totals


def _times(draws: Any, factor: float) -> Any:
    """Arrow takes twenty times as long to guess the type of a number as to multiply by it."""
    return vector.multiply(draws, pyarrow.scalar(float(factor), pyarrow.float64()))


def _rejected_shares(sample: Sample, seed: int) -> tuple[Any, Any]:
    """With one imagined mark either way. So with no sample, they are none and all."""
    accepted, rejected = _weights(seed, -1, sample.accepted), _weights(seed, -2, sample.rejected)
    imagined = _weights(seed, -3, _IMAGINED_WEIGHT)
    marks = vector.add(vector.add(accepted, rejected), imagined)
    return vector.divide(rejected, marks), vector.divide(vector.add(rejected, imagined), marks)


@lru_cache(maxsize=512)
def _weights(seed: int, slot: int, count: float) -> Any:
    if not count:
        return _ZEROS
    draw = random.Random(f"{seed} {slot}").gammavariate
    return pyarrow.array([draw(count, 1.0) for _ in range(_DRAWS)], pyarrow.float64())
