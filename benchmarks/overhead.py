"""What recording adds to a call, against a bare relay in the same run: python -m benchmarks.overhead"""

import sys
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.rig import processes, texts
from benchmarks.rig.load import Tally, send
from benchmarks.rig.processes import Server

ROUNDS = 5
CPU_ROUNDS = 15  # on a shared host, one round's ratio is off by up to a quarter

Traffic = Callable[[], Iterator[texts.Request]]
Work = Callable[[Server], Tally]


def measured(server: Server, work: Work) -> tuple[Tally, float]:
    """Also returns the CPU seconds a call, of all its processes, until the calls are in the tables."""
    before = sum(server.cpu_seconds())
    tally = work(server)
    server.settle()
    spent = sum(server.cpu_seconds()) - before
    server.check_archived(tally.call_ids)
    return tally, spent / len(tally.latencies)


def report(name: str, rounds: list[tuple[float, float]]) -> None:
    floor, ours = (median(side) * 1000 for side in zip(*rounds, strict=True))
    ratios = [ours / floor for floor, ours in rounds]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {name} | {floor:.3f} ms | {ours:.3f} ms | {median(ratios):.2f}× | {spread} |", flush=True)


def latency(name: str, traffic: Traffic, calls: int, gateway: Server, relays: list[Server]) -> None:
    rounds = []
    for _ in range(ROUNDS):
        direct, floor, ours = (
            median(measured(server, lambda s: send(s.port, traffic, calls))[0].latencies)
            for server in (gateway, *relays)
        )
        rounds.append((floor - direct, ours - direct))
    report(f"Added median latency, {name}", rounds)


def cpu(name: str, traffic: Traffic, calls: int, relays: list[Server]) -> None:
    rounds = [
        [measured(server, lambda s: send(s.port, traffic, calls, 32))[1] for server in relays]
        for _ in range(CPU_ROUNDS)
    ]
    report(f"CPU a call at 32 concurrent, {name}", [(floor, ours) for floor, ours in rounds])


def streams(relays: list[Server]) -> None:
    def work(server: Server) -> Tally:
        return send(server.port, texts.streamed, 400, 100, chunks=200)

    rounds = [[measured(server, work) for server in relays] for _ in range(ROUNDS)]
    delays = [(median(floor[0].chunk_delays), median(ours[0].chunk_delays)) for floor, ours in rounds]
    report("100 streams at once: median chunk delay", delays)
    report("100 streams at once: CPU a stream", [(floor[1], ours[1]) for floor, ours in rounds])


def main(only: list[str]) -> None:
    print("| Work | Floor | tapeduck | Ratio | Its range |\n|---|---|---|---|---|")
    with (
        processes.gateway() as gateway,
        processes.floor(gateway) as floor,
        processes.tapeduck(gateway) as ours,
    ):
        relays = [floor, ours]
        for server in relays:
            measured(server, lambda s: send(s.port, texts.small, 500, 8))
        if not only or "latency" in only:
            latency("2 KB", texts.small, 6000, gateway, relays)
            latency("100 KB", texts.conversations, 3000, gateway, relays)
        if not only or "cpu" in only:
            cpu("2 KB", texts.small, 16_000, relays)
            cpu("100 KB", texts.conversations, 32 * 41 * 3, relays)
            cpu("100 KB, every message new", texts.strangers, 640, relays)
        if not only or "streams" in only:
            streams(relays)


if __name__ == "__main__":
    main(sys.argv[1:])
