"""The HTTP client that talks to upstreams. It adds nothing to a call but `Host` and the body's framing.

aiohttp's connector makes and pools the connections, and its parser reads the responses. Its session is
left out, but for WebSockets: cookies, redirects, retries and default headers would all have to be turned
off, and passing through them takes a third of a relayed call's time.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import aiohttp
from aiohttp import hdrs
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from aiohttp.typedefs import RawHeaders
from multidict import CIMultiDictProxy
from yarl import URL

from tapeduck.network import Network
from tapeduck.proxy.connection import UpstreamConnection
from tapeduck.proxy.headers import CLIENT_DEFAULTS, MAX_HEADER_SIZE, MAX_HEADERS
from tapeduck.proxy.outbound import Outbound
from tapeduck.proxy.settings import ProxySettings
from tapeduck.proxy.websocket import stop_unless_upgraded

_POOL_SECONDS = 4.0  # many servers drop an idle connection after 5
READ_BUFFER_BYTES = 64 << 10
_READING: dict[str, Any] = {
    "auto_decompress": False,
    "read_bufsize": READ_BUFFER_BYTES,
    "max_line_size": MAX_HEADER_SIZE,
    "max_field_size": MAX_HEADER_SIZE,
    "max_headers": MAX_HEADERS,
}

Body = bytes | AsyncIterator[bytes] | None


class Answer(NamedTuple):
    """An upstream's response, whose body may still be arriving."""

    status: int
    reason: str | None
    headers: CIMultiDictProxy[str]
    raw_headers: RawHeaders
    content: aiohttp.StreamReader


class Trip:
    """One request and its response, on one connection. Close it when done."""

    def __init__(self, connection: Connection, way: aiohttp.ClientRequest, idle_seconds: float) -> None:
        assert isinstance(connection.protocol, UpstreamConnection)
        self._connection, self._protocol = connection, connection.protocol
        self._way, self._idle_seconds = way, idle_seconds
        self._sending: asyncio.Task[None] | None = None
        self._is_sent = False

    async def ask(self, outbound: Outbound, body: Body) -> Answer:
        """Returns with the response's head, which may come before all of the body has been sent."""
        way, protocol, method = self._way, self._protocol, outbound.head.method
        writer, headers = StreamWriter(protocol, way.loop), way.headers.copy()
        headers.extend(outbound.headers)
        if body is not None and hdrs.CONTENT_LENGTH not in headers:
            if isinstance(body, bytes):
                headers[hdrs.CONTENT_LENGTH] = str(len(body))
            else:
                headers[hdrs.TRANSFER_ENCODING] = "chunked"
                writer.enable_chunking()
        target = way.url if way.proxy and not way.is_ssl() else way.url.raw_path_qs
        await writer.write_headers(f"{method} {target} HTTP/1.1", headers)
        protocol.read_timeout = self._idle_seconds
        if body is None or isinstance(body, bytes):
            await writer.write(body or b"", drain=False)
            self._end_request(writer)
        else:
            self._sending = asyncio.create_task(self._stream(writer, body))
        # Nothing above waits, so the parser can be made now, while the upstream is at work.
        protocol.set_response_params(
            skip_payload=method == hdrs.METH_HEAD,
            read_until_eof=True,
            read_timeout=self._idle_seconds,
            **_READING,
        )
        while True:
            head, content = await protocol.read()
            if head.code // 100 != 1 or head.code == 101:
                break
            protocol.start_timeout()
        content.on_eof(self._release)
        return Answer(head.code, head.reason, head.headers, head.raw_headers, content)

    def close(self) -> None:
        """Hangs up, unless the connection has gone back to the pool."""
        if self._sending is not None:
            self._sending.cancel()
        if (transport := self._connection.transport) and transport.get_write_buffer_size():
            transport.abort()  # closing would wait for an upstream that does not read
        self._connection.close()

    async def _stream(self, writer: StreamWriter, body: AsyncIterator[bytes]) -> None:
        try:
            async for chunk in body:
                self._protocol.start_timeout()
                await writer.write(chunk)
                self._protocol.stop_timeout()  # the next wait is for the client
            self._end_request(writer)
        except Exception as error:
            self._protocol.set_exception(error)

    def _end_request(self, writer: StreamWriter) -> None:
        writer.set_eof()
        self._is_sent = True
        self._protocol.start_timeout()

    def _release(self) -> None:
        transport = self._connection.transport
        if self._is_sent and transport is not None and not transport.get_write_buffer_size():
            self._connection.release()
        self.close()


class Client:
    def __init__(self, settings: ProxySettings, network: Network) -> None:
        self._idle_seconds, self._http_proxy = settings.idle_seconds, network.http_proxy
        self._timeout = aiohttp.ClientTimeout(
            connect=settings.connect_seconds, sock_read=settings.idle_seconds
        )
        self._connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_POOL_SECONDS, ssl=network.tls_context()
        )
        self._connector._factory = cast(Any, partial(UpstreamConnection, loop=asyncio.get_running_loop()))
        self._way_to = lru_cache(maxsize=64)(_way_to)
        self.sockets = aiohttp.ClientSession(
            connector=self._connector,
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=CLIENT_DEFAULTS,
            proxy=network.http_proxy,
            middlewares=[stop_unless_upgraded],
            **_READING,
        )
        self.sockets._retry_connection = False  # aiohttp would send a handshake a second time

    async def connect(self, outbound: Outbound) -> Trip:
        way = self._way_to(outbound.url, outbound.proxy or self._http_proxy)
        try:
            connection = await self._connector.connect(way, [], self._timeout)
        except TimeoutError:
            raise aiohttp.ConnectionTimeoutError from None
        return Trip(connection, way, self._idle_seconds)


def _way_to(url: URL, proxy: str | None) -> aiohttp.ClientRequest:
    """Never sent. It tells the connector where to go, and gets `Host` and an HTTP proxy's password."""
    return aiohttp.ClientRequest(
        hdrs.METH_GET, url, skip_auto_headers=CLIENT_DEFAULTS, proxy=URL(proxy) if proxy else None
    )


@asynccontextmanager
async def open_client(settings: ProxySettings, network: Network) -> AsyncIterator[Client]:
    client = Client(settings, network)
    async with client.sockets:  # it closes the connector too
        yield client
