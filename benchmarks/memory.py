"""Memory as calls add up, and under a cap while huge bodies pass: python -m benchmarks.memory"""

import asyncio
import resource
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from benchmarks.rig import processes, texts
from benchmarks.rig.load import send
from benchmarks.rig.processes import Server

CALLS, RATE = 20_000, 1000
HUGE_MEGABYTES, HEADROOM_MEGABYTES = 2048, 64


def row(name: str, megabytes: list[float]) -> None:
    print(f"| {name} | {megabytes[0]:.0f} MB | {megabytes[1]:.0f} MB |", flush=True)


def as_calls_add_up() -> None:
    with processes.gateway() as gateway, processes.tapeduck(gateway) as proxy:
        proxy.settle()
        row("Idle", proxy.megabytes())
        for rounds in range(1, 11):
            tally = send(proxy.port, texts.small, CALLS, 32, rate=RATE)
            proxy.settle()
            proxy.check_archived(tally.call_ids)
            if rounds in (1, 10):
                row(f"Peak by {rounds * CALLS:,} calls", proxy.megabytes("VmHWM"))


async def with_huge_bodies() -> None:
    async def megabytes() -> AsyncIterator[bytes]:
        for _ in range(HUGE_MEGABYTES):
            yield bytes(1 << 20)

    async def swallow_and_answer(request: web.BaseRequest) -> web.Response:
        assert sum([len(chunk) async for chunk in request.content.iter_any()]) == HUGE_MEGABYTES << 20
        return web.Response(body=megabytes())

    runner = web.ServerRunner(web.Server(swallow_and_answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with processes.tapeduck(Server(None, runner.addresses[0][1])) as proxy:
        proxy.settle()  # or the archiver would start under the cap, and inherit it
        cap = int(proxy.megabytes("VmData")[0] + HEADROOM_MEGABYTES) << 20
        resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (cap, cap))
        async with aiohttp.request("POST", f"{proxy.url}/files", data=megabytes()) as reply:
            await asyncio.sleep(3)  # a slow client
            assert sum([len(chunk) async for chunk in reply.content.iter_any()]) == HUGE_MEGABYTES << 20
        proxy.settle()
        assert proxy.archive.query("SELECT outcome, cut FROM calls").rows == [("ok", True)]
        row(
            f"Peak with 2 GB up and down, the proxy capped at {HEADROOM_MEGABYTES} MB more",
            proxy.megabytes("VmHWM"),
        )
    await runner.cleanup()


def main() -> None:
    print("| Memory | Proxy | Archiver |\n|---|---|---|")
    asyncio.run(with_huge_bodies())
    as_calls_add_up()


if __name__ == "__main__":
    main()
