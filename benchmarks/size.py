"""The archive's size on real conversations, against a plain JSONL log: python -m benchmarks.size"""

import json
import tempfile
from itertools import islice

from benchmarks.rig.real_traffic import calls
from tapeduck.config import load_config
from tapeduck.wiring import archive_for
from tests.support import traffic

CALLS, CALLS_A_MOVE = 10_000, 1000


def main():
    log_bytes, traffic_left = 0, islice(calls(), CALLS)
    with tempfile.TemporaryDirectory() as folder:
        archive = archive_for(load_config("/dev/null", {"archive": folder}))
        while batch := list(islice(traffic_left, CALLS_A_MOVE)):
            log_bytes += sum(len(json.dumps({"request": q, "response": a})) + 1 for q, a, _ in batch)
            traffic.record(
                archive, (traffic.exchange(q, a, meta={"conversation": name}) for q, a, name in batch)
            )
        assert archive.query("SELECT count(*) FROM calls").rows == [(CALLS,)]
        sizes = {"archive.duckdb": archive.folder.database.stat().st_size}
        sizes["the whole folder"] = sum(
            file.stat().st_size for file in archive.folder.root.rglob("*") if file.is_file()
        )
    print("| Work | JSONL log | Archive | Ratio |\n|---|---|---|---|")
    for name, size in sizes.items():
        figures = f"{log_bytes / 1e6:.1f} MB | {size / 1e6:.1f} MB | 1/{log_bytes / size:.1f}"
        print(f"| Size of {CALLS:,} calls: {name} | {figures} |")


if __name__ == "__main__":
    main()
