import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tapeduck.proxy.playback import gates
from tapeduck.testing import Playback
from tests.playback.support import ask, calls, said, sdk

RECORDINGS = calls(said("A", "a"), said("B", "b"), said("C", "c"))


@pytest.mark.parametrize("order", ["AB", "BA"])
def test_held_calls_are_answered_only_when_released(order):
    with Playback(RECORDINGS) as server, sdk(server) as client, ThreadPoolExecutor() as pool:
        barrier = server.hold(2)
        tabs = {text: pool.submit(ask, client, text) for text in "AB"}
        assert {held.call.messages[-1].text for held in barrier.wait()} == {"A", "B"}
        assert ask(client, "C") == "c"
        with pytest.raises(LookupError, match="0 of the held calls"):
            barrier.release("C")
        barrier.release(order[0])
        assert tabs[order[0]].result() == order[0].lower()
        assert not tabs[order[1]].done()
        barrier.release(order[1])
        assert tabs[order[1]].result() == order[1].lower()


async def test_a_barrier_serves_an_async_test():
    with Playback(RECORDINGS) as server:
        async with openai.AsyncOpenAI(base_url=server.base_url, api_key="test") as client:
            barrier = server.hold(1)
            request = client.chat.completions.create(
                model="gpt-4o", messages=[{"role": "user", "content": "A"}]
            )
            task = asyncio.create_task(request)
            [held] = await barrier.wait_async()
            assert not task.done()
            held.release()
            assert (await task).choices[0].message.content == "a"


def test_a_call_that_is_never_released_fails_the_test_and_does_not_hang_it(monkeypatch):
    monkeypatch.setattr(gates, "PATIENCE_SECONDS", 0.05)
    with Playback(RECORDINGS) as server, sdk(server) as client:
        server.hold(1)
        with pytest.raises(openai.UnprocessableEntityError):
            ask(client, "A")
        with pytest.raises(AssertionError, match="never released"):
            server.assert_no_misses()


def test_a_barrier_that_does_not_fill_says_so_and_lets_its_calls_go():
    with Playback(RECORDINGS) as server, sdk(server) as client, ThreadPoolExecutor() as pool:
        barrier = server.hold(2)
        tab = pool.submit(ask, client, "A")
        with pytest.raises(TimeoutError, match="of 2 calls reached the barrier"):
            barrier.wait(0.2)
        assert tab.result() == "a"
