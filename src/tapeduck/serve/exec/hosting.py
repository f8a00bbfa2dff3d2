"""A server for the life of one program. It runs in a thread, since signals need the main one."""

import asyncio
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager

from tapeduck.proxy.server import listen, url_of
from tapeduck.serve.exec.environment import Routes, program_environment
from tapeduck.serve.exec.program import Exit, Program

Server = Callable[[socket.socket], AbstractAsyncContextManager[object]]


def run_against(server: Server, program: Program, routes: Routes | None = None) -> Exit:
    """`routes` says where calls go live, if any do."""
    ready: Future[None] = Future()
    stop: Future[None] = Future()

    async def serve(listener: socket.socket) -> None:
        async with server(listener):
            ready.set_result(None)
            await asyncio.wrap_future(stop)

    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1, "server") as thread:
        environment = program_environment(os.environ, url_of(listener), routes)
        serving = thread.submit(asyncio.run, serve(listener))
        try:
            wait([ready, serving], return_when="FIRST_COMPLETED")
            if not ready.done():
                serving.result()
            ended = program.run(environment)
        finally:
            stop.set_result(None)
        serving.result()
        return ended
