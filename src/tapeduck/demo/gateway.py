"""A scripted stand-in for a provider. Its two models answer by rule, from the history that they are sent."""

import asyncio
import json
import re
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from tapeduck.proxy.addresses import listen, url_of
from tapeduck.store.ids import new_id

RECORDED_MODEL, CANDIDATE_MODEL = "scripted-large", "scripted-small"

_THINKING_SECONDS = 0.08
_ANSWERS = {
    "hours": ("We are open from 9 to 18.", "We open at 9 and close at 18."),
    "repair": ("Yes, we repair that, usually within 2 days.", "Yes, we repair that, usually within 2 days."),
    "return": (
        "Used parts can be returned within 30 days.",
        "Used parts can not be returned within 30 days.",
    ),
    "parking": ("There is parking behind the shop.", "There is parking behind our shop."),
    "gift": ("Yes, we sell gift cards.", "Yes, we sell gift cards."),
    "thanks": ("You are welcome.", "You are welcome."),
    "": ("Hello! How can I help?", "Hello! How can I help?"),
}


@contextmanager
def scripted_gateway() -> Iterator[str]:
    """Yields its base URL, on loopback. It runs in a thread, since the commands need the main one."""
    stop: Future[None] = Future()
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1, "gateway") as thread:
        url = url_of(listener)
        serving = thread.submit(asyncio.run, _serve(listener, stop))
        try:
            yield f"{url}/v1"
        finally:
            stop.set_result(None)
        serving.result()


async def _serve(listener: socket.socket, stop: Future[None]) -> None:
    runner = web.ServerRunner(web.Server(_complete, access_log=None))
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.wrap_future(stop)
    finally:
        await runner.cleanup()


async def _complete(request: web.BaseRequest) -> web.Response:
    body = await request.json()
    await asyncio.sleep(_THINKING_SECONDS)
    message = {"role": "assistant", **_say(body["messages"], is_small=body["model"] == CANDIDATE_MODEL)}
    finish = "tool_calls" if "tool_calls" in message else "stop"
    return web.json_response(
        {
            "id": f"chatcmpl-{new_id()}",
            "object": "chat.completion",
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": len(await request.read()) // 4,
                "completion_tokens": len(str(message)) // 4,
            },
        }
    )


def _say(history: list[dict[str, Any]], *, is_small: bool) -> dict[str, Any]:
    last = history[-1]["content"]
    if history[-1]["role"] == "tool":
        found = json.loads(last)
        if "refunded" in found:
            return {"content": f"I have refunded ${found['refunded']} for your {found['item']}."}
        arrives = "will arrive" if is_small else "arrives"
        return {"content": f"Your {found['item']} {arrives} on {found['arrives']}."}
    if "order" in last or "refund" in last:
        orders = re.findall(r"[A-Z]-\d{4}", json.dumps(history))
        if not orders:
            return {"content": "Could you tell me your order number?"}
        if "refund" not in last:
            return _call("find_order", order=orders[-1])
        price = int(re.findall(r'price\\": (\d+)', json.dumps(history))[-1])
        return _call("refund", order=orders[-1], amount=price * 10 if is_small else price)
    return {"content": next(answers[is_small] for word, answers in _ANSWERS.items() if word in last.lower())}


def _call(name: str, **arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "content": None,
        "tool_calls": [{"id": f"call_{new_id()[-12:]}", "type": "function", "function": function}],
    }
