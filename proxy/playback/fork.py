"""A fork: the recordings before a point are played, and from there the calls go to a real upstream.

A request that strays before that point is a miss. Sending it on would spend money on another fork than
the one that was asked for.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from aiohttp import web
from msgspec.structs import replace

from tapeduck.proxy.playback import answers
from tapeduck.proxy.playback.answers import PlayedResponse, Scripted
from tapeduck.proxy.playback.live import RECORD_HEADER
from tapeduck.proxy.playback.player import Listener, Player, ended
from tapeduck.proxy.playback.recordings import Recording, Recordings
from tapeduck.store.records import Call, Exchange

Origin = Literal["played", "edited", "live"]
"""Where a call's answer came from."""


@dataclass(frozen=True)
class ForkPoint:
    number: int
    """Of the first recording that is not played."""
    reply: Scripted | None = None
    """Stands in for that recording's reply."""
    edit: Callable[[Call], bytes | None] = lambda sent: None
    """The body to send in place of a live call's own, if that is to change."""


class ForkingPlayer(Player):
    """Its `live` must be set. `keep` gets every call but the misses, before the app has the answer."""

    def __init__(
        self,
        recordings: Recordings,
        listener: Listener,
        point: ForkPoint,
        keep: Callable[[Exchange, Origin], None],
    ) -> None:
        super().__init__(recordings, listener)
        self._point, self._keep_call, self._reply = point, keep, point.reply
        self._before = [one for one in recordings.playable if one.number < point.number]
        self._has_forked = False
        self._in_flight: set[asyncio.Task[Exchange]] = set()

    async def abandon_live_calls(self) -> None:
        """Once the program has ended. They may be billed, so each is kept as `cancelled`."""
        for task in self._in_flight:
            task.cancel()
        while self._in_flight:
            await asyncio.sleep(0)

    async def _choose(
        self, request: web.BaseRequest, body: bytes, arrival: Exchange, sent: Call
    ) -> tuple[PlayedResponse, str, int | None]:
        recording = self.recordings.find(sent)
        if not self._is_past_the_point(recording):
            if recording is None:
                return self._refuse(sent), "a miss", None
            recording.uses += 1
            answer = answers.recorded(recording.call, sent)
            self._keep_call(ended(arrival, answer, 0), "played")
            return answer, str(recording), recording.number
        self._has_forked = True
        if recording is not None:
            recording.uses += 1
        is_the_point = recording is None or recording.number == self._point.number
        if self._reply is not None and is_the_point and sent.protocol.is_conversation:
            answer, self._reply = answers.scripted(self._reply, sent, self._point.number), None
            self._keep_call(ended(arrival, answer, 0), "edited")
            return answer, "the edited reply", None
        return await self._go_live(request, body, arrival, sent), "the upstream", None

    def _is_past_the_point(self, recording: Recording | None) -> bool:
        """Parallel calls may come in another order than they were recorded, so a match decides first."""
        if recording is not None:
            return recording.number >= self._point.number
        return self._has_forked or all(one.uses for one in self._before)

    async def _go_live(
        self, request: web.BaseRequest, body: bytes, arrival: Exchange, sent: Call
    ) -> PlayedResponse:
        assert self.live is not None
        edited = self._point.edit(sent)
        task = asyncio.create_task(self.live.exchange(request, edited or body, is_edited=edited is not None))
        self._in_flight.add(task)
        try:
            exchange = await task
        except asyncio.CancelledError:
            left = "the program ended before the response came"
            self._keep_call(replace(arrival, ending="client_left", error=left), "live")
            raise
        finally:
            self._in_flight.discard(task)
        # The call keeps the id that the app is told, and the tier that it asked for, which `live` drops.
        asked = tuple(pair for pair in arrival.request_headers if pair[0].lower() == RECORD_HEADER.lower())
        exchange = replace(
            exchange, call_id=arrival.call_id, request_headers=exchange.request_headers + asked
        )
        self._keep_call(exchange, "live")
        return answers.recorded(self._decoder.decode(exchange), sent)
