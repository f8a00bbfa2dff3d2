"""Recording a miss. It goes through the relay, so it is forwarded and stripped of keys as any call is.

Its journal is in memory, since its only home is the fixture. The answer is recorded whole and then played,
so the app gets just what later runs will give it.
"""

import math
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from tapeduck.network import Network
from tapeduck.proxy.client import Client, open_client
from tapeduck.proxy.headers import keep_header_bytes
from tapeduck.proxy.outbound import Rewrite
from tapeduck.proxy.recorder import Recorder
from tapeduck.proxy.relay import Relay
from tapeduck.proxy.routing import Router
from tapeduck.proxy.settings import ProxySettings
from tapeduck.store.decoder import Decoder
from tapeduck.store.journal.assembly import OpenCall, read_end
from tapeduck.store.journal.format import Record, scan
from tapeduck.store.journal.writer import Notice
from tapeduck.store.records import Call, Exchange


class _OneCallJournal:
    def __init__(self) -> None:
        self.marker, self.notice = os.urandom(8), Notice()
        self.syncing_since: float | None = None
        self._records: list[Record] = []

    def append(self, records: bytes) -> None:
        self._records += [one for one in scan(records, self.marker, 0, final=True) if isinstance(one, Record)]

    def close(self) -> None:
        pass

    def exchange(self) -> Exchange:
        first, *rest, last = self._records
        no_file = Path()
        call = OpenCall(first, no_file)
        for record in rest:
            call.add(record, no_file, held_bytes=math.inf)
        return call.finish(first.call_id, read_end(last.meta), last.time)


class _EagerRecorder(Recorder):
    """Memory is never slow, so each chunk gets a record, and with it a time, of its own."""

    is_slow = False

    def hold(self, owner: object) -> bool:
        return False


class Live:
    def __init__(self, settings: ProxySettings, router: Router, client: Client) -> None:
        self._settings, self._router, self._client = settings, router, client
        self._decoder = Decoder()

    async def record(self, request: web.BaseRequest, body: bytes) -> Call:
        """Raises ProxyError if the app may not call, or the path leads nowhere."""
        journal = _OneCallJournal()
        relay = Relay(self._settings, self._router, self._client, _EagerRecorder(journal))
        outbound = relay.address(request, Rewrite(request.raw_path, body, withholds=lambda status: True))
        outbound.head.tier = "full"  # the answer is played from the record, whether or not that is kept
        await relay.send(request, outbound)
        return self._decoder.decode(journal.exchange())


@asynccontextmanager
async def going_live(
    settings: ProxySettings, router: Router, network: Network | None = None
) -> AsyncIterator[Live]:
    keep_header_bytes()
    async with open_client(settings, network or Network()) as client:
        yield Live(settings, router, client)
