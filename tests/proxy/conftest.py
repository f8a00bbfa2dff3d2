import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest

from tapeduck.proxy.addresses import listen, url_of
from tapeduck.proxy.headers import CLIENT_DEFAULTS
from tapeduck.proxy.routing import Router
from tapeduck.proxy.server import running_proxy
from tapeduck.proxy.settings import ProxySettings


@pytest.fixture
async def proxy(archive, gateway):
    """Starts a proxy in this process. Keywords are its settings."""
    async with AsyncExitStack() as stack:

        async def start(upstream=gateway.url, named=None, network=None, **settings):
            settings = ProxySettings(drain_seconds=0, **settings)
            listener = listen("127.0.0.1", 0)
            url, port = url_of(listener), listener.getsockname()[1]
            router = Router(settings, upstream, named or {})
            recorder = await stack.enter_async_context(
                running_proxy(listener, archive.folder, settings, router, network=network)
            )
            return SimpleNamespace(url=url, port=port, chat=f"{url}/v1/chat/completions", recorder=recorder)

        yield start


@pytest.fixture
async def client():
    """A client that adds and changes nothing."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        skip_auto_headers=CLIENT_DEFAULTS,
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield session


@pytest.fixture
def recorded(archive):
    """Waits until the archive has this many calls, and returns them."""

    def read():
        archive.catch_up()
        return list(archive.calls())

    async def recorded(count=1):
        async with asyncio.timeout(60):
            while len(calls := await asyncio.to_thread(read)) < count:
                await asyncio.sleep(0.02)
        assert len(calls) == count
        return calls

    return recorded
