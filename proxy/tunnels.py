"""The forward proxy that a program's HTTPS_PROXY names, which is how tapeduck sees where else it connects.

Each connection is spliced, byte for byte, to a far end. For most that is the host which it asked for,
through the proxy that the program had before, if any. A connection to a model host is one of:

    opened      there is an authority, so the far end is tapeduck's own server, answering as that host
    refused     it cannot be opened, and nothing may go live
    unrecorded  it cannot be opened, and goes to the host like any other
"""

import asyncio
import base64
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from yarl import URL

from tapeduck.proxy.errors import ProxyError, cause
from tapeduck.proxy.hosts import ModelHosts
from tapeduck.proxy.routing import proxy_for

if TYPE_CHECKING:  # `exec` starts its program before aiohttp is loaded
    from aiohttp import web

    from tapeduck.proxy.authority import Authority
    from tapeduck.proxy.server import Handler

Fate = Literal["refused", "unrecorded", "distrusted", "other"]
"""`distrusted`: it was to be opened, but the handshake failed. `other`: the host is no model's."""
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_UNANSWERED = "SPLICE"
"""A CONNECT that wants no answer, from the hook for Node, which must start TLS at once."""
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_READ_BYTES = 64 << 10


class _FirstRequest(NamedTuple):
    """The first request on a connection: a CONNECT, or a plain request with a whole URL."""

    method: str
    url: URL
    version: str
    headers: list[str]

    @classmethod
    def read(cls, head: bytes) -> "_FirstRequest":
        """Raises ValueError."""
        line, *headers = head.decode("latin-1").rstrip("\r\n").split("\r\n")
        method, target, version = line.split(" ")
        url = URL(f"https://{target}" if method in ("CONNECT", _UNANSWERED) else target, encoded=True)
        if not (url.raw_host and url.port):
            raise ValueError("it names no host")
        return cls(method, url, version, headers)

    @property
    def is_tunnel(self) -> bool:
        return self.method in ("CONNECT", _UNANSWERED)

    @property
    def address(self) -> tuple[str, int]:
        return self.url.raw_host or "", self.url.port or 0

    def passed_on(self, target: str, *added: str) -> bytes:
        """The connection ends with this request, since the next one might be for another host."""
        is_upgrade = any(line.lower().startswith("upgrade:") for line in self.headers)
        kept = [line for line in self.headers if not line.lower().startswith(("proxy-", "connection:"))]
        ending = "Connection: upgrade" if is_upgrade else "Connection: close"
        return _head(f"{self.method} {target} {self.version}", *kept, ending, *added)


@dataclass
class Tunnels:
    listener: socket.socket
    own: tuple[str, int]
    """The address of tapeduck's own server, which is no model host even if loopback is."""
    hosts: ModelHosts
    proxies: Mapping[str, str]
    """Those that the program had before, as `urllib.request.getproxies` gives them."""
    authority: "Authority | None" = None
    may_go_live: Callable[[], bool] = lambda: True
    seen: list[tuple[Fate, str]] = field(default_factory=list)
    """What became of connections that were not opened, once for each host."""

    def hosts_that_were(self, fate: Fate) -> list[str]:
        return [host for became, host in self.seen if became == fate]

    @asynccontextmanager
    async def serving(self, handle: "Handler", *, cancel: bool = True) -> AsyncIterator[None]:
        """`handle` answers the requests of opened connections."""
        from tapeduck.proxy.headers import MAX_HEADER_SIZE

        tasks: set[asyncio.Task[None]] = set()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(self._serve((reader, writer), handle, cancel))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

        server = await asyncio.start_server(accept, sock=self.listener, limit=MAX_HEADER_SIZE)
        try:
            yield
        finally:
            server.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, client: Streams, handle: "Handler", cancel: bool) -> None:
        reader, writer = client
        try:
            asked = _FirstRequest.read(await reader.readuntil(b"\r\n\r\n"))
            is_model = asked.address != self.own and self.hosts.includes(*asked.address)
            if is_model and self.authority is not None:
                await self._open(client, asked, self.authority, handle, cancel)
            elif is_model and not self.may_go_live():
                self._note("refused", asked)
                raise ProxyError(403, "not_live", f"playback lets no call through to {asked.url.raw_host}")
            else:
                if asked.address != self.own:
                    self._note("unrecorded" if is_model else "other", asked)
                await _splice(client, await self._reach(asked), asked)
        except ProxyError as error:
            length = f"Content-Length: {len(error.body)}"
            writer.write(_head(f"HTTP/1.1 {error.status} {error.code}", length, "Connection: close"))
            writer.write(error.body)
        except (ValueError, OSError, EOFError, asyncio.LimitOverrunError):
            pass  # it left, or was no client of a proxy
        finally:
            writer.close()

    async def _open(
        self, client: Streams, asked: _FirstRequest, authority: "Authority", handle: "Handler", cancel: bool
    ) -> None:
        from tapeduck.proxy.headers import ORIGIN
        from tapeduck.proxy.server import http_server

        async def handle_as_host(request: "web.BaseRequest") -> "web.StreamResponse":
            request[ORIGIN] = str(URL(str(asked.url.origin())))  # parsed again, to drop a default port
            return await handle(request)

        server = http_server(handle_as_host, cancel=cancel)
        tls = authority.context_for(asked.address[0]) if asked.is_tunnel else None
        near, far = socket.socketpair()
        inner = await asyncio.open_connection(sock=near)
        if not asked.is_tunnel:
            inner[1].write(asked.passed_on(asked.url.raw_path_qs))
        splicing = asyncio.create_task(_splice(client, inner, asked))
        try:
            try:
                await asyncio.get_running_loop().connect_accepted_socket(server, far, ssl=tls)
            except OSError:
                self._note("distrusted", asked)
            await splicing
        finally:
            splicing.cancel()
            await server.shutdown(0.05)

    async def _reach(self, asked: _FirstRequest) -> Streams:
        try:
            if proxy := proxy_for(str(asked.url), self.proxies):
                return await _through(proxy, asked)
            is_secure = asked.url.scheme == "https" and not asked.is_tunnel  # axios asks for that
            far = await asyncio.open_connection(*asked.address, ssl=is_secure or None)
        except ValueError:
            raise ProxyError(
                502, "unreachable", "the host, or the program's own proxy, is malformed"
            ) from None
        except (OSError, EOFError) as error:
            raise ProxyError(
                502, "unreachable", f"no answer from {asked.address[0]}: {cause(error)}"
            ) from None
        if not asked.is_tunnel:
            far[1].write(asked.passed_on(asked.url.raw_path_qs))
        return far

    def _note(self, fate: Fate, asked: _FirstRequest) -> None:
        entry = fate, asked.url.host_port_subcomponent or ""
        if entry not in self.seen:
            self.seen.append(entry)


async def _through(proxy: str, asked: _FirstRequest) -> Streams:
    parts, login = urlsplit(proxy), []
    if parts.username:
        secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        login = [f"Proxy-Authorization: Basic {base64.b64encode(secret).decode()}"]
    tls = ssl.create_default_context() if parts.scheme == "https" else None
    reader, writer = await asyncio.open_connection(parts.hostname, URL(proxy).port, ssl=tls)
    if not asked.is_tunnel:
        writer.write(asked.passed_on(str(asked.url), *login))
        return reader, writer
    target = f"{asked.url.host_subcomponent}:{asked.url.port}"
    writer.write(_head(f"CONNECT {target} HTTP/1.1", f"Host: {target}", *login))
    status = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")[2][:3].decode("latin-1")
    if not status.startswith("2"):
        writer.close()
        raise ProxyError(502, "unreachable", f"the program's own proxy answered {status} for {target}")
    return reader, writer


async def _splice(client: Streams, far: Streams, asked: _FirstRequest) -> None:
    """Until the far end has finished. The client may finish sending long before."""
    if asked.method == "CONNECT":
        client[1].write(_ESTABLISHED)
    sending = asyncio.create_task(_copy(client[0], far[1]))
    try:
        await _copy(far[0], client[1])
    finally:
        sending.cancel()
        far[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_READ_BYTES):
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()
            return
    writer.close()


def _head(*lines: str) -> bytes:
    return "\r\n".join([*lines, "", ""]).encode("latin-1")
