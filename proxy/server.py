"""One proxy worker: an aiohttp server on a socket that it may share with others."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import lru_cache
from typing import Any

from aiohttp import web

from tapeduck.network import Network
from tapeduck.proxy.addresses import BACKLOG, leads_to
from tapeduck.proxy.client import READ_BUFFER_BYTES, open_client
from tapeduck.proxy.errors import ProxyError
from tapeduck.proxy.headers import MAX_HEADER_SIZE, MAX_HEADERS, keep_header_bytes
from tapeduck.proxy.monitoring import Monitor
from tapeduck.proxy.recorder import Recorder
from tapeduck.proxy.relay import Relay
from tapeduck.proxy.routing import Router
from tapeduck.proxy.settings import ProxySettings
from tapeduck.store.errors import UsageError
from tapeduck.store.folder import Folder
from tapeduck.store.journal.writer import Journal
from tapeduck.store.privacy.keys import HashKey
from tapeduck.store.privacy.salt import own_salt

OWN_PREFIX = "/_tapeduck/"

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Entrance = Callable[[Handler], AbstractAsyncContextManager[None]]
"""Another way than its listener by which requests reach a server."""


class _NoRequestBytes(logging.Filter):
    """aiohttp quotes a malformed request in its log, and with it the key."""

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and type(error).__module__ == "aiohttp.http_exceptions":
            record.msg, record.args = "Refused a malformed request (%s).", (type(error).__name__,)
            record.exc_info = None
        return True


_server_log = logging.getLogger(__name__)
_server_log.addFilter(_NoRequestBytes())


def http_server(handle: Handler, *, cancel: bool) -> web.Server:
    """It takes large headers, and leaves bodies as they came. `cancel` ends a handler with its client."""
    return web.Server(
        handle,
        handler_cancellation=cancel,
        auto_decompress=False,
        access_log=None,
        logger=_server_log,
        read_bufsize=READ_BUFFER_BYTES,
        max_line_size=MAX_HEADER_SIZE,
        max_field_size=MAX_HEADER_SIZE,
        max_headers=MAX_HEADERS,
    )


def refuse_loop(listener: socket.socket, router: Router) -> None:
    """A call sent to ourselves would go round for ever, and the proxy may add no header to notice it."""
    host, port = listener.getsockname()[:2]
    for target in router.targets:
        if leads_to(target.url, host, port):
            raise UsageError(
                f"The upstream {target.url} is this proxy itself, so calls would loop. "
                "Give --upstream the gateway's URL, and point the app at the proxy."
            )


@asynccontextmanager
async def running_proxy(
    listener: socket.socket,
    folder: Folder,
    settings: ProxySettings,
    router: Router,
    *,
    network: Network | None = None,
    code_version: Callable[[], str | None] = lambda: None,
    window_config: str | None = None,
    entrance: Entrance | None = None,
    step: Callable[[Relay], Handler] | None = None,
) -> AsyncIterator[Recorder]:
    """Serves until the block ends. Calls in flight then get `drain_seconds` to finish.

    A `step` makes the handler that sees each call first, and may hand it on to the relay.
    """
    keep_header_bytes()
    async with open_client(settings, network or Network()) as client:
        recorder = Recorder(Journal(folder, "proxy", listener.getsockname()[:2]))
        tag_key = lru_cache(maxsize=256)(HashKey(own_salt(folder)).tag_api_key)
        relay = Relay(settings, router, client, recorder, code_version, window_config, tag_key)
        answer = relay.handle if step is None else step(relay)
        monitor = Monitor(folder, recorder)
        handlers: set[asyncio.Task[Any]] = set()

        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            if request.raw_path.startswith(OWN_PREFIX):
                return await _own_route(request, monitor, router)
            task = asyncio.current_task()
            assert task is not None
            handlers.add(task)
            try:
                return await answer(request)
            finally:
                handlers.discard(task)

        runner = web.ServerRunner(http_server(handle, cancel=True), shutdown_timeout=0.5)
        await runner.setup()
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        entrances = AsyncExitStack()
        try:
            await site.start()
            if entrance is not None:
                await entrances.enter_async_context(entrance(handle))
            yield recorder
            await site.stop()
            await _drain(handlers, settings.drain_seconds)
        finally:
            recorder.is_stopping = True
            await entrances.aclose()
            await runner.cleanup()
            await asyncio.to_thread(recorder.close)


async def _drain(handlers: set[asyncio.Task[Any]], seconds: float) -> None:
    """Waits for the calls in flight now. Open connections are still served, for refusing would fail calls."""
    waiting = set(handlers)
    deadline = asyncio.get_running_loop().time() + seconds
    while waiting and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.02)
        waiting &= handlers


async def _own_route(request: web.BaseRequest, monitor: Monitor, router: Router) -> web.StreamResponse:
    try:
        match request.path.removeprefix(OWN_PREFIX):
            case "health":
                return web.json_response(await asyncio.to_thread(monitor.health))
            case "metrics":
                router.admit(request.headers)
                body = await asyncio.to_thread(monitor.metrics)
                return web.Response(
                    body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
                )
        raise ProxyError(
            404, "unknown_route", f"the proxy's own routes are {OWN_PREFIX}health and {OWN_PREFIX}metrics"
        )
    except ProxyError as error:
        return error.response()
