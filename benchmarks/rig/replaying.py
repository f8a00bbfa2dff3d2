"""What the replay benchmarks share: a gateway that takes its time, and the command under test."""

import asyncio
import json
import time
from contextlib import closing, contextmanager

from aiohttp import web

from benchmarks.rig.texts import text
from tests.support import traffic
from tests.support.gateway import Gateway
from tests.support.processes import TAPEDUCK

CONCURRENCY = 64


@contextmanager
def slow_gateway(seconds, reply_to=None):
    """Yields its URL, and when each answer left. By default none is as recorded."""
    answered = []
    bodies = [json.dumps(traffic.completion(text(number, 250))).encode() for number in range(0, 200_000, 997)]

    async def answer(request, seen):
        gateway.seen.clear()
        await asyncio.sleep(seconds)
        answered.append(time.perf_counter())
        body = reply_to(seen) if reply_to else bodies[len(answered) % len(bodies)]
        return web.Response(body=body, content_type="application/json")

    with closing(Gateway()) as gateway:
        gateway.answer = answer
        yield gateway.url, answered


def replay_command(folder, url):
    flags = {"archive": folder, "upstream": url, "model": "new", "concurrency": CONCURRENCY, "format": "json"}
    return [*TAPEDUCK, "replay", *(f"--{name}={value}" for name, value in flags.items())]


def compared(report):
    return json.loads(report)["models"]["new"]["replayed"]["calls"]
