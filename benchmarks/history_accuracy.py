"""How often the history checks are right, on real agent conversations.

Run from the repository's root: python -m benchmarks.history_accuracy [--rounds N] [--seed N]
A planted fault counts only if its kind is reported at the call where it starts, and nothing else
above `info` is reported in its conversation.
"""

import argparse
from collections import defaultdict

from tests.diagnose.faults import FAULTS
from tests.diagnose.habits import HABITS
from tests.diagnose.scoring import run_healthy, run_planted
from tests.support import corpus

NAMINGS = {
    "with ids": {"ids": True, "users": True},
    "users only": {"ids": False, "users": True},
    "no ids": {"ids": False, "users": False},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--misses", action="store_true", help="describe each trial that went wrong")
    options = parser.parse_args()
    conversations = corpus.read("conversations.jsonl.gz")

    for name, naming in NAMINGS.items():
        findings, recovered = run_healthy(conversations, options.seed, **naming)
        loud = sum(finding.severity != "info" for finding in findings)
        print(f"healthy, {name}: {recovered} of {len(conversations)} recovered exactly; ", end="")
        print(f"{loud} findings above info, {len(findings) - loud} info")
    for title, plants in (("faults", FAULTS), ("harmless habits", HABITS)):
        trials = {name: rounds(conversations, plants, naming, options) for name, naming in NAMINGS.items()}
        report(title, trials)
        if options.misses:
            describe_misses(trials)


def rounds(conversations, plants, naming, options):
    """Every third round uses the Responses API."""
    trials = []
    for number in range(options.rounds):
        api = "responses" if number % 3 == 2 else "chat"
        trials += run_planted(conversations, plants, f"{options.seed}/{number}", api=api, **naming)
    return trials


def report(title, trials):
    rows = defaultdict(lambda: defaultdict(list))
    for name, own in trials.items():
        for trial in own:
            rows[trial.kind or trial.name][name].append(trial.is_right)
    rows = dict(sorted(rows.items()))
    rows["all"] = {name: [trial.is_right for trial in own] for name, own in trials.items()}
    rows["linked as one conversation"] = {name: [t.is_whole for t in own] for name, own in trials.items()}
    if title == "faults":
        rows["above info, cache_break aside"] = {
            name: [t.is_right and t.hit.severity != "info" for t in own if t.kind != "cache_break"]
            for name, own in trials.items()
        }
    print(f"\n{title:38}" + "".join(f"{name:>18}" for name in trials))
    for label, row in rows.items():
        print(f"{label:38}" + "".join(f"{share(row[name]):>18}" for name in trials))


def share(marks):
    return f"{sum(marks)}/{len(marks)} {sum(marks) / len(marks):6.1%}" if marks else "-"


def describe_misses(trials):
    for name, own in trials.items():
        for trial in (trial for trial in own if not trial.is_right):
            site = trial.site
            steps = {step.call_id: number for number, step in enumerate(site.script)}
            others = [f"{f.kind} at {steps[f.call_id]}: {f.detail[:90]}" for f in trial.others]
            named = "named" if trial.hit else "not named"
            print(
                f"{name}: {trial.name} at {site.k}{'' if site.lasts else ' only'}, {named}",
                *others[:2],
                sep="; ",
            )


if __name__ == "__main__":
    main()
