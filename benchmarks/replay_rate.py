"""Replay's rate against a gateway that takes 200 ms, as a share of the ideal. Exits 1 under 90%.

python -m benchmarks.replay_rate

The recorded and the new replies are the corpus's real pairs, so each is diffed as it would be in use.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from statistics import median

from benchmarks.rig.replaying import CONCURRENCY, compared, replay_command, slow_gateway
from tapeduck.config import load_config
from tapeduck.wiring import archive_for
from tests.support import corpus, traffic

CALLS, LATENCY, TARGET, ROUNDS = 10_000, 0.2, 0.9, 3


def one_round(pairs):
    """The seconds from the first request to the last answer, and those of the whole command."""
    bodies = [json.dumps(traffic.completion(pair["new"])).encode() for pair in pairs]
    recorded = (
        traffic.chat([traffic.user(pair["prompt"])], traffic.assistant(pair["old"]), params={"seed": number})
        for number, pair in enumerate(pairs)
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        slow_gateway(LATENCY, lambda seen: bodies[seen.json["seed"]]) as (url, answered),
    ):
        traffic.record(archive_for(load_config("/dev/null", {"archive": folder})), recorded)
        started = time.perf_counter()
        command = replay_command(folder, url)
        done = subprocess.run(command, capture_output=True, check=True, cwd=folder, env={})
        whole = time.perf_counter() - started
    assert compared(done.stdout) == len(answered) == len(pairs)
    return answered[-1] - answered[0] + LATENCY, whole


def main():
    pairs = list(islice(cycle(corpus.read("replies.jsonl.gz")), CALLS))
    sending, whole = map(median, zip(*(one_round(pairs) for _ in range(ROUNDS)), strict=True))
    ideal = CALLS * LATENCY / CONCURRENCY
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{CALLS:,} calls at concurrency {CONCURRENCY}; the ideal is {CALLS / ideal:.0f} a second")
    print(f"first request to last answer: {CALLS / sending:.0f} a second, {ideal / sending:.1%} of the ideal")
    print(f"with start-up and the report: {CALLS / whole:.0f} a second, {ideal / whole:.1%} of the ideal")
    print(f"CPU: {1000 * (used.ru_utime + used.ru_stime) / CALLS / ROUNDS:.2f} ms a call")
    sys.exit(ideal / sending < TARGET)


if __name__ == "__main__":
    main()
