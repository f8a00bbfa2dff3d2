"""When the next request may go: the user's rate, and the pauses that an upstream asks for."""

import asyncio
import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_LONGEST_BACKOFF = 60.0


class Pace:
    """For one upstream. A pause holds every request to it, since they share its limit."""

    def __init__(self, rpm: float | None) -> None:
        self._gap = 60 / rpm if rpm else 0.0
        self._next = 0.0
        self._queue = asyncio.Lock()

    async def turn(self) -> None:
        async with self._queue:
            while (wait := self._next - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._next = time.monotonic() + self._gap
            # Lets the last request reach the wire before the next is built. Otherwise those that came back
            # together leave together, and each waits for the CPU time of all the others, in every round.
            await asyncio.sleep(0)

    def pause(self, seconds: float) -> None:
        self._next = max(self._next, time.monotonic() + seconds)


def backoff(attempt: int, first_seconds: float) -> float:
    return min(first_seconds * 2.0**attempt, _LONGEST_BACKOFF) * random.uniform(0.75, 1)


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """The seconds that a response asks us to wait."""
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * scale):
                return max(seconds, 0)
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - now, 0)
    return None
