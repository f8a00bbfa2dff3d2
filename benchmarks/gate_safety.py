"""How often a candidate that is worse than the margin passes the gate. Exits 1 if ever above 5%.

python -m benchmarks.gate_safety [--trials 400]

Both models change a share of their answers by chance. The candidate also really changes a further share
of all calls, which is the hardest case: only just above the margin.
"""

import argparse
import itertools
import random
import sys
from collections import Counter

from benchmarks.interval_coverage import LENGTHS
from tapeduck.replay.gate import Outcome, gate

TARGET, MARGIN = 0.05, 0.05


def simulate(rng, conversations, harm, noise, kind, length):
    """The harm strikes whole conversations."""
    found = Counter()
    for _ in range(conversations):
        harmed = [kind] * (rng.random() < harm)
        calls = [
            Outcome.of(harmed + ["number"] * (rng.random() < noise), ["number"] * (rng.random() < noise))
            for _ in range(LENGTHS[length](rng))
        ]
        found[tuple(calls)] += 1
    return found


def pass_rate(trials, conversations, harm, noise, margin, kind, length):
    rng = random.Random(f"{conversations} {harm} {noise} {kind} {length}")
    runs = (simulate(rng, conversations, harm, noise, kind, length) for _ in range(trials))
    return sum(gate(run, margin, paired=True, advise=False).outcome == "pass" for run in runs) / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="simulated runs for each case")
    trials, highest = parser.parse_args().trials, 0
    print("noise  conversations  length     passes: harm like the noise, a refusal, no harm")
    for noise, conversations, length in itertools.product(
        (0, 0.1, 0.5, 0.95), (100, 1000), ("1 call", "1-8 calls")
    ):
        cases = [(1.01 * MARGIN, "number"), (1.01 * MARGIN, "refusal"), (0, "number")]
        rates = [pass_rate(trials, conversations, harm, noise, MARGIN, kind, length) for harm, kind in cases]
        # A few hundred trials are a point or two off, so a close case gets ten times as many.
        for at in (at for at in (0, 1) if rates[at] > TARGET / 2):
            harm, kind = cases[at]
            rates[at] = pass_rate(10 * trials, conversations, harm, noise, MARGIN, kind, length)
        highest = max(highest, *rates[:2])
        print(
            f"{noise:>5.0%}{conversations:>15}  {length:<11}",
            *(f"{rate:>7.1%}" for rate in rates),
            flush=True,
        )
    print(f"Highest for a harmful candidate: {highest:.1%}. Target: at most {TARGET:.0%}.")
    sys.exit(highest > TARGET)


if __name__ == "__main__":
    main()
