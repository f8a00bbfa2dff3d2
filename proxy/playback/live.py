"""Recording a miss. It goes through a real proxy, so it is forwarded and stripped of keys as any call is.

The answer is recorded whole and then played, so the app gets just what later runs will give it.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import hdrs, web
from yarl import URL

from tapeduck.proxy.client import open_sessions
from tapeduck.proxy.errors import ProxyError
from tapeduck.proxy.headers import CALL_ID
from tapeduck.proxy.network import Network
from tapeduck.proxy.routing import Router
from tapeduck.proxy.server import listen, running_proxy, url_of
from tapeduck.proxy.settings import ProxySettings
from tapeduck.store.folder import Folder
from tapeduck.store.ingest.decoder import Decoder
from tapeduck.store.journal.reader import Cursor, JournalReader
from tapeduck.store.records import Call, Exchange
from tapeduck.wire.jsontext import loads

RECORD_HEADER = "X-Tapeduck-Record"
_JOURNAL_SECONDS = 10.0


class Live:
    def __init__(self, url: str, session: aiohttp.ClientSession, journal: JournalReader) -> None:
        self._url, self._session, self._journal = url, session, journal
        self._decoder = Decoder()
        self._ended: dict[str, Exchange] = {}

    async def record(self, request: web.BaseRequest, body: bytes) -> Call:
        return self._decoder.decode(await self.exchange(request, body))

    async def exchange(self, request: web.BaseRequest, body: bytes, *, is_edited: bool = False) -> Exchange:
        """An edited body is plain, however the app encoded its own."""
        headers = request.headers.copy()
        if is_edited:
            headers.popall(hdrs.CONTENT_ENCODING, None)
        for name in (hdrs.TRANSFER_ENCODING, hdrs.CONTENT_LENGTH, hdrs.EXPECT, RECORD_HEADER):
            headers.popall(name, None)
        url = URL(self._url + request.raw_path, encoded=True)
        async with self._session.request(
            request.method, url, headers=headers, data=body or None, allow_redirects=False
        ) as answer:
            if CALL_ID not in answer.headers:
                refusal = loads(await answer.read())["error"]
                raise ProxyError(
                    answer.status, refusal["code"], refusal["message"].removeprefix("tapeduck: ")
                )
            with suppress(aiohttp.ClientPayloadError):
                await answer.read()
        return await self._journalled(answer.headers[CALL_ID])

    async def _journalled(self, call_id: str) -> Exchange:
        deadline = time.monotonic() + _JOURNAL_SECONDS
        while time.monotonic() < deadline:
            entries = (entry for _, entry in self._journal.read(time.time()))
            self._ended |= {entry.call_id: entry for entry in entries if isinstance(entry, Exchange)}
            self._journal.trim(self._journal.cursor)
            if call_id in self._ended:
                return self._ended.pop(call_id)
            await asyncio.sleep(0.01)
        raise ProxyError(422, "not_recorded", "the call was made, but the temporary folder could not take it")


def recording_all(settings: ProxySettings) -> ProxySettings:
    return settings.model_copy(update={"record": "full", "record_routes": {}})


@asynccontextmanager
async def going_live(
    settings: ProxySettings, router: Router, network: Network | None = None
) -> AsyncIterator[Live]:
    """The router's settings must record every call in full: see `recording_all`."""
    settings = settings.model_copy(update={"drain_seconds": 0})
    with TemporaryDirectory(prefix="tapeduck-") as scratch, listen("127.0.0.1", 0) as listener:
        folder = Folder(Path(scratch))
        folder.create()
        async with (
            running_proxy(listener, folder, settings, router, network=network) as recorder,
            open_sessions(settings, Network()) as sessions,
        ):
            journal = JournalReader(folder, recorder.journal.marker.hex(), Cursor())
            yield Live(url_of(listener), sessions.http, journal)
