"""Replay's peak memory, report included, on 10,000 calls and on 100,000. Exits 1 if it grows by half.

python -m benchmarks.replay_memory
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile

from benchmarks.rig.archives import build
from benchmarks.rig.replaying import compared, replay_command, slow_gateway

MOST_GROWTH = 1.5
_BYTES_A_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_megabytes(calls):
    with tempfile.TemporaryDirectory() as folder, slow_gateway(0) as (url, answered):
        # In another process, because a child's peak starts from the size of its parent.
        filler = multiprocessing.get_context("spawn").Process(target=build, args=(folder, calls))
        filler.start()
        filler.join()
        command = replay_command(folder, url)
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=folder, env={}
        ) as replay:
            report = replay.stdout.read()
            _, _, used = os.wait4(replay.pid, 0)
    assert compared(report) == len(answered) == calls
    megabytes = used.ru_maxrss * _BYTES_A_UNIT / 2**20
    print(
        f"{calls:>9,} calls: {megabytes:.0f} MB at the peak, {used.ru_utime + used.ru_stime:.0f} s of CPU",
        flush=True,
    )
    return megabytes


def main():
    small, large = peak_megabytes(10_000), peak_megabytes(100_000)
    print(f"Ten times the calls took {large / small:.2f} times the memory.")
    sys.exit(large / small > MOST_GROWTH)


if __name__ == "__main__":
    main()
