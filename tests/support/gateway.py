"""An upstream on loopback, in its own thread, whose answers a test decides."""

import asyncio
import json
import threading
from dataclasses import dataclass

from aiohttp import web

from tests.support import traffic


@dataclass
class Seen:
    method: str
    path: str
    """Raw, with its query."""
    headers: list[tuple[bytes, bytes]]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    def header(self, name):
        return next((value.decode() for key, value in self.headers if key.lower() == name.encode()), None)


async def send_chunks(request, chunks, *, status=200, headers=None, end=True):
    """A chunked response. An event among the chunks is waited for; without `end`, the socket is closed."""
    response = web.StreamResponse(status=status, headers=headers or {"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for chunk in chunks:
        if isinstance(chunk, threading.Event):
            while not chunk.is_set():
                await asyncio.sleep(0.005)
        else:
            await response.write(chunk)
            await asyncio.sleep(0)
    if not end:
        request.transport.close()
    return response


async def say_hello(request, seen):
    if seen.body.startswith(b"{") and seen.json.get("stream"):
        return await send_chunks(request, traffic.stream("Hel", "lo."))
    return web.json_response(traffic.completion("Hello."))


class Gateway:
    """Set `answer` to an async function of (aiohttp request, Seen). `seen` lists the requests so far."""

    def __init__(self, tls=None):
        self.answer = say_hello
        self.seen = []
        self.read_bodies = True
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = asyncio.run_coroutine_threadsafe(self._start(tls), self._loop).result()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, tls):
        server = web.Server(
            self._handle, auto_decompress=False, handler_cancellation=True, max_field_size=1 << 20
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls, backlog=2048).start()
        return self._runner.addresses[0][1]

    async def _handle(self, request):
        body = await request.content.read() if self.read_bodies else b""
        seen = Seen(request.method, request.raw_path, list(request.raw_headers), body)
        self.seen.append(seen)
        return await self.answer(request, seen)
