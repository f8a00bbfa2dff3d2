"""How often a verdict agrees with the labels on real pairs of replies. Exits 1 under a target.

python -m benchmarks.verdict_accuracy [--tuning] [--meaning [MODEL]] [--pairs N]

Each set is halved by a hash, so that all pairs for one prompt, or all edits of one summary, fall into the
same half. Work on the rules with --tuning alone: the other half gives the published figures.
"""

import argparse
import sys
import time
from hashlib import sha256

from tapeduck.replay.diff.verdict import compare
from tapeduck.wire.message import Message
from tapeduck.wire.reply import Reply
from tapeduck.wire.request import Request
from tests.support import corpus

# Balanced accuracy: by the rules alone, and with --meaning.
TARGETS = {
    "questions": (0.75, 0.80),
    "arithmetic": (0.95, 0.95),
    "reasoning": (0.95, 0.95),
    "choices": (0.98, 0.98),
    "summaries": (0.70, 0.80),
}


def is_for_tuning(pair):
    return sha256(pair["old" if pair["set"] == "summaries" else "prompt"].encode()).digest()[0] % 2 == 0


def shuffled(pairs):
    return sorted(pairs, key=lambda pair: sha256((pair["old"] + pair["new"]).encode()).digest())


def as_call(pair):
    old, new = (Reply(choices=((Message.of("assistant", pair[side]),),)) for side in ("old", "new"))
    return old, new, Request(messages=(Message.of("user", pair["prompt"]),))


def share_changed(pairs, reader):
    found = [compare(*as_call(pair)) for pair in pairs]
    if reader:
        found = reader.reconsider(found, strict=False)
    return sum(one.verdict == "changed" for one in found) / len(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="the half that rules may be fitted to")
    parser.add_argument("--meaning", metavar="MODEL", nargs="?", const="", help="with an entailment model")
    parser.add_argument("--pairs", type=int, help="at most so many of each label in a set")
    flags, reader, missed = parser.parse_args(), None, False
    if flags.meaning is not None:
        from tapeduck.replay.diff.meaning import MeaningReader
        from tapeduck.replay.entailment import load_entailment
        from tapeduck.replay.settings import ReplaySettings

        reader = MeaningReader(load_entailment(flags.meaning or ReplaySettings().meaning_model, print))
    half = shuffled(pair for pair in corpus.read("replies.jsonl.gz") if is_for_tuning(pair) == flags.tuning)
    print("set          pairs   caught  false alarms  balanced  target  ms a pair")
    for name, targets in TARGETS.items():
        differing, alike = (
            [pair for pair in half if pair["set"] == name and pair["differs"] == label][: flags.pairs]
            for label in (True, False)
        )
        start, pairs, target = time.perf_counter(), len(differing) + len(alike), targets[bool(reader)]
        caught, alarms = share_changed(differing, reader), share_changed(alike, reader)
        balanced, each = (caught + 1 - alarms) / 2, 1000 * (time.perf_counter() - start) / pairs
        print(
            f"{name:<12}{pairs:>6}{caught:>9.1%}{alarms:>14.1%}{balanced:>10.1%}{target:>8.0%}{each:>11.1f}",
            flush=True,
        )
        missed |= balanced < target
    sys.exit(missed)


if __name__ == "__main__":
    main()
