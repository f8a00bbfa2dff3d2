"""What the replay benchmarks share: an archive of made-up calls, and a gateway that takes its time."""

import asyncio
import json
import time
from contextlib import contextmanager

from aiohttp import web

from tapeduck.store.archive import Archive
from tests.support import traffic
from tests.support.gateway import Gateway

SYSTEM = traffic.system("You are the support agent of a shop. Be brief, exact and kind. " * 16)
TURNS = 5


def fill(folder, calls):
    """Conversations of five turns and about 1.5 KB a request, no two of them alike."""

    def exchanges():
        for number in range(calls):
            order, turn = divmod(number, TURNS)
            if turn == 0:
                messages = [SYSTEM]
            messages = [*messages, traffic.user(f"Question {turn}: where is order {order}?")]
            reply = (
                f"Order {order} left our warehouse on May 20, and should reach you within {turn + 2} days."
            )
            yield traffic.chat(messages, reply, meta={"conversation": f"order-{order}"})
            messages.append(traffic.assistant(reply))

    traffic.record(Archive(folder), exchanges())


@contextmanager
def slow_gateway(seconds):
    """Yields its URL, and when each answer left. Every answer differs, so that each is diffed in full."""
    gateway, answered = Gateway(), []
    reply = "Order 7 left our warehouse on May 21, and it should not take more than 4 days to reach you."
    body = json.dumps(traffic.completion(reply)).encode()

    async def answer(request, seen):
        gateway.seen.clear()
        await asyncio.sleep(seconds)
        answered.append(time.perf_counter())
        return web.Response(body=body, content_type="application/json")

    gateway.answer = answer
    try:
        yield gateway.url, answered
    finally:
        gateway.close()


def replay_arguments(folder, url, concurrency):
    return [
        "replay",
        f"--archive={folder}",
        f"--upstream={url}",
        "--model=new",
        f"--concurrency={concurrency}",
        "--format=json",
    ]
