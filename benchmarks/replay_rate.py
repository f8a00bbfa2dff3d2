"""Replay's rate against a gateway that takes 200 ms, as a share of the ideal. Exits 1 under 90%.

python -m benchmarks.replay_rate
"""

import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.rig.archives import SEED_CALLS, build
from benchmarks.rig.replaying import CONCURRENCY, compared, replay_command, slow_gateway

LATENCY, TARGET, ROUNDS = 0.2, 0.9, 3


def one_round(calls):
    """The seconds from the first request to the last answer, and those of the whole command."""
    with tempfile.TemporaryDirectory() as folder, slow_gateway(LATENCY) as (url, answered):
        build(folder, calls)
        started = time.perf_counter()
        command = replay_command(folder, url)
        done = subprocess.run(command, capture_output=True, check=True, cwd=folder, env={})
        whole = time.perf_counter() - started
    assert compared(done.stdout) == len(answered) == calls
    return answered[-1] - answered[0] + LATENCY, whole


def main():
    calls = SEED_CALLS
    sending, whole = map(median, zip(*(one_round(calls) for _ in range(ROUNDS)), strict=True))
    ideal = calls * LATENCY / CONCURRENCY
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{calls:,} calls at concurrency {CONCURRENCY}; the ideal is {calls / ideal:.0f} a second")
    print(f"first request to last answer: {calls / sending:.0f} a second, {ideal / sending:.1%} of the ideal")
    print(f"with start-up and the report: {calls / whole:.0f} a second, {ideal / whole:.1%} of the ideal")
    print(f"CPU: {1000 * (used.ru_utime + used.ru_stime) / calls / ROUNDS:.2f} ms a call")
    sys.exit(ideal / sending < TARGET)


if __name__ == "__main__":
    main()
