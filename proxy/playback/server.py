"""The playback server."""

import re
import socket
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, nullcontext

from aiohttp import web

from tapeduck.proxy.errors import ProxyError
from tapeduck.proxy.headers import ORIGIN
from tapeduck.proxy.playback.player import Player
from tapeduck.proxy.routing import is_loopback
from tapeduck.proxy.server import OWN_PREFIX, Handler, http_server
from tapeduck.proxy.tunnels import Tunnels

_PORT = re.compile(r":\d+$")


def playback_handler(listener: socket.socket, player: Player, allowed_hosts: Collection[str] = ()) -> Handler:
    is_private = is_loopback(listener.getsockname()[0])

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        # A miss quotes a recording, and a web page could read it by rebinding its name to loopback.
        host = _PORT.sub("", request.host)
        is_ours = is_loopback(host.strip("[]")) or host in allowed_hosts or ORIGIN in request
        if is_private and not is_ours:
            return ProxyError(
                403, "foreign_origin", "playback refuses a foreign Host; see allowed_hosts"
            ).response()
        if request.path == f"{OWN_PREFIX}health":
            playable = player.recordings.playable
            unused = [recording.number for recording in playable if not recording.uses]
            return web.json_response({"status": "ok", "recordings": len(playable), "unused": unused})
        return await player.handle(request)

    return handle


@asynccontextmanager
async def running_playback(
    listener: socket.socket,
    player: Player,
    allowed_hosts: Collection[str] = (),
    tunnels: Tunnels | None = None,
) -> AsyncIterator[None]:
    handle = playback_handler(listener, player, allowed_hosts)
    runner = web.ServerRunner(http_server(handle, cancel=False), shutdown_timeout=0.05)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        async with tunnels.serving(handle, cancel=False) if tunnels else nullcontext():
            yield
    finally:
        await runner.cleanup()
