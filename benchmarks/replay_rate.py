"""Replay's rate against a gateway that takes 200 ms, as a share of the ideal. Exits 1 under 90%.

python -m benchmarks.replay_rate [--calls 9600]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time

from benchmarks.replay_load import fill, replay_arguments, slow_gateway
from tests.support.processes import TAPEDUCK

LATENCY, CONCURRENCY, TARGET = 0.2, 64, 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=9600)
    calls = parser.parse_args().calls
    with tempfile.TemporaryDirectory() as folder, slow_gateway(LATENCY) as (url, answered):
        fill(folder, calls)
        started = time.perf_counter()
        command = [*TAPEDUCK, *replay_arguments(folder, url, CONCURRENCY)]
        done = subprocess.run(command, capture_output=True, check=True, cwd=folder, env={})
        whole = time.perf_counter() - started
    assert json.loads(done.stdout)["models"]["new"]["counts"]["changed"] == len(answered) == calls
    ideal, sending = calls * LATENCY / CONCURRENCY, answered[-1] - answered[0] + LATENCY
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{calls:,} calls at concurrency {CONCURRENCY}; the ideal is {calls / ideal:.0f} a second")
    print(f"first request to last answer: {calls / sending:.0f} a second, {ideal / sending:.1%} of the ideal")
    print(f"with start-up and the report: {calls / whole:.0f} a second, {ideal / whole:.1%} of the ideal")
    print(f"CPU: {1000 * (used.ru_utime + used.ru_stime) / calls:.2f} ms a call")
    sys.exit(ideal / sending < TARGET)


if __name__ == "__main__":
    main()
