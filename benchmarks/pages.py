"""Whether the web page stays quick on an archive of 1M calls: python -m benchmarks.pages [CALLS]

The same pages are loaded in turn from a small archive and a large one, each with a 500-turn conversation.
"""

import http.client
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

from benchmarks.rig import archives, processes
from benchmarks.rig.texts import text
from tapeduck.store.records import Exchange
from tests.support import traffic

ROUNDS, TURNS, FACT = 5, 500, "ZX-4471"
PAGES = {
    "Overview": ("/", "Findings by kind"),
    "Calls": ("/calls", "Older"),
    "Calls of one user": ("/calls?user=user-7", "chat-"),
    "Conversations": ("/conversations", "Older"),
    "Text search": (f"/conversations?q={FACT}", f"<mark>{FACT}"),
    "A call of 1,000 messages": ("/calls/{last}", "1,000 messages"),
    "A conversation of 10 turns": ("/conversation?id=chat-7", "Turn 10"),
    "A conversation of 500 turns": ("/conversation?id=long", "Turn 500"),
    "The same, following a fact": (f"/conversation?id=long&fact={FACT}", "Still present"),
}
"""The address of each, and something that it must show."""


def long_conversation() -> Iterator[Exchange]:
    """Every turn sends the whole history."""
    history, start = [traffic.system(text(0, 900))], datetime.now(UTC) - timedelta(days=1, hours=1)
    for turn in range(TURNS):
        history.append(traffic.user(text(50_000 + turn, 120) + f" My order is {FACT}." * (turn == 3)))
        reply = traffic.assistant(text(60_000 + turn, 250))
        yield traffic.chat(history, reply, at=start + timedelta(seconds=turn), meta={"conversation": "long"})
        history.append(reply)


def fill(folder: Path, calls: int) -> str:
    """Returns the id of the long conversation's last call."""
    return str(traffic.record(archives.build(folder, calls), long_conversation())[-1])


def page_server(folder: Path) -> AbstractContextManager[processes.Server]:
    port = processes.free_port()
    flags = ["--port", port, "--archive", folder, "--config", os.devnull]
    return processes.running([sys.executable, "-m", "tapeduck", "ui", *flags], port)


def load(server: processes.Server, address: str, expected: str) -> tuple[float, float, int]:
    """Milliseconds on the clock and of the server's CPU, and the size."""
    began, used = time.perf_counter(), sum(server.cpu_seconds())
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("GET", address)
        response = connection.getresponse()
        page = response.read()
    assert response.status == 200, (address, response.status)
    assert expected.encode() in page, (address, expected)
    return 1000 * (time.perf_counter() - began), 1000 * (sum(server.cpu_seconds()) - used), len(page)


def compare(folders: list[Path], last_calls: list[str]) -> None:
    print("| Page | Small | Large | Ratio | CPU, large | Size |\n|---|--:|--:|--:|--:|--:|")
    with page_server(folders[0]) as small, page_server(folders[1]) as large:
        for name, (address, expected) in PAGES.items():
            sides = list(zip((small, large), last_calls, strict=True))
            rounds = [
                [load(server, address.format(last=last), expected) for server, last in sides]
                for _ in range(ROUNDS + 1)
            ][1:]
            (base, _, _), (ours, cpu, size) = (
                map(median, zip(*side, strict=True)) for side in zip(*rounds, strict=True)
            )
            ratio = median(second[0] / first[0] for first, second in rounds)
            cells = [f"{base:,.0f} ms", f"{ours:,.0f} ms", f"{ratio:.1f}×", f"{cpu:,.0f} ms"]
            print(f"| {name} | {' | '.join(cells)} | {size / 1000:,.0f} KB |", flush=True)
        print(f"\nThe large archive's server peaked at {large.megabytes('VmHWM')[0]:,.0f} MB.")


def main() -> None:
    sizes = archives.SEED_CALLS, int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    print(f"Small is {sizes[0]:,} calls, and large {sizes[1]:,}. Medians of {ROUNDS} loads.\n")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, "small"), Path(scratch, "large")]
        compare(folders, [fill(folder, calls) for folder, calls in zip(folders, sizes, strict=True)])


if __name__ == "__main__":
    main()
