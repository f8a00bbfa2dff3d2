"""Holding answers back and releasing them in a chosen order, so that a race runs one way every time."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from tapeduck.proxy.errors import ProxyError
from tapeduck.store.records import Call

PATIENCE_SECONDS = 30.0
_GAP_SECONDS = 0.1


class AnswerGate(Protocol):
    def turn(self, sent: Call, number: int | None) -> AbstractAsyncContextManager[None]:
        """The answer is written inside this block. `number` is that of the call's recording."""


class Held:
    """A call that waits at a barrier."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.released: Future[None] = Future()
        self._answered = threading.Event()

    def release(self) -> None:
        """Returns once the answer has been sent. Wait for the app to act on it before the next release."""
        if not self.released.done():
            self.released.set_result(None)
        self._answered.wait(PATIENCE_SECONDS)


class Barrier:
    """Holds the next `count` calls. Its methods are for a test's own thread or event loop."""

    def __init__(self, count: int) -> None:
        if count < 1:
            raise ValueError("a barrier holds at least one call")
        self._count = count
        self._held: list[Held] = []
        self._full = threading.Event()

    def wait(self, timeout: float = 10.0) -> list[Held]:
        """The calls, in the order of their arrival, once all are here."""
        if not self._full.wait(timeout):
            self._count, count = 0, self._count
            for held in self._held:
                held.release()  # or the app's threads would keep the failed test from ending
            raise TimeoutError(
                f"only {len(self._held)} of {count} calls reached the barrier in {timeout:g} s"
            )
        return list(self._held)

    async def wait_async(self, timeout: float = 10.0) -> list[Held]:
        return await asyncio.to_thread(self.wait, timeout)

    def release(self, *texts: str) -> None:
        """Once all calls are here, releases for each text the one whose last message holds it."""
        for text in texts:
            found = [held for held in self.wait() if text in _last_words(held.call)]
            if len(found) != 1:
                raise LookupError(f"{len(found)} of the held calls end with a message that holds {text!r}")
            found[0].release()

    @asynccontextmanager
    async def turn(self, sent: Call, number: int | None) -> AsyncIterator[None]:
        held = Held(sent)
        try:
            if len(self._held) < self._count:
                self._held.append(held)
                if len(self._held) == self._count:
                    self._full.set()
                await _released(held)
            yield
        finally:
            held._answered.set()


class Order:
    """Holds the calls of these recordings until all are here, then answers them in this order."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers = list(numbers)
        self._here: set[int] = set()
        self._full = asyncio.Event()
        self._done = {number: asyncio.Event() for number in numbers}

    @asynccontextmanager
    async def turn(self, sent: Call, number: int | None) -> AsyncIterator[None]:
        if number is None or number not in self._done or number in self._here:
            yield
            return
        self._here.add(number)
        if len(self._here) == len(self._numbers):
            self._full.set()
        try:
            await self._wait(self._numbers[: self._numbers.index(number)])
            yield
        finally:
            self._done[number].set()

    async def _wait(self, before: list[int]) -> None:
        try:
            await asyncio.wait_for(self._full.wait(), PATIENCE_SECONDS)
        except TimeoutError:
            absent = ", ".join(str(number) for number in self._numbers if number not in self._here)
            message = f"this call was held for --order, but no call for recording {absent} came"
            raise ProxyError(422, "barrier_timeout", message) from None
        for number in before:
            await self._done[number].wait()
        if before:
            await asyncio.sleep(_GAP_SECONDS)  # for the app to act on the answer before


async def _released(held: Held) -> None:
    """A test that failed before its release must not hang on its app's threads."""
    try:
        await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(held.released)), PATIENCE_SECONDS)
    except TimeoutError:
        raise ProxyError(422, "barrier_timeout", "this call was held, and never released") from None


def _last_words(call: Call) -> str:
    return (call.messages[-1].text or "") if call.messages else ""
