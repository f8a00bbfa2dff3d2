"""The servers for the life of one program. They run in a thread, since signals need the main one."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import getproxies

from tapeduck.exec.program import Exit, Program
from tapeduck.exec.watching import can_watch, proxy_variables, trust_variables
from tapeduck.proxy.addresses import listen, url_of
from tapeduck.proxy.hosts import ModelHosts
from tapeduck.proxy.tunnels import Tunnels
from tapeduck.store.errors import UsageError

_TURNS_TO_ACCEPT = 20
"""Of the event loop, for a call that was sent by a program that ended before the server was up."""


@dataclass(frozen=True)
class Stage:
    """A program, and the two ports that it is led to."""

    program: Program
    listener: socket.socket
    tunnels: Tunnels
    variables: dict[str, str]
    """Those that lead to the tunnels."""

    @property
    def url(self) -> str:
        return url_of(self.listener)

    def run(
        self, server: Callable[[], AbstractAsyncContextManager[object]], variables: dict[str, str]
    ) -> Exit:
        """`variables` lead to the server. It starts just after the program, whose calls wait for it."""
        stop: Future[None] = Future()
        started: list[Future[None]] = []

        async def serve() -> None:
            with self.listener, self.tunnels.listener:  # if it fails, calls must be refused and not wait
                async with server():
                    for _ in range(_TURNS_TO_ACCEPT):
                        await asyncio.sleep(0)
                    await asyncio.wrap_future(stop)

        with ThreadPoolExecutor(1, "server") as thread:
            try:
                ended = self.program.run(
                    os.environ | self.variables | variables,
                    on_start=lambda: started.append(thread.submit(asyncio.run, serve())),
                )
            finally:
                stop.set_result(None)
        started[0].result()
        return ended


@contextmanager
def staged(program: Program, hosts: ModelHosts, *, intercept: bool) -> Iterator[Stage]:
    with ExitStack() as held:
        listener, forward = (held.enter_context(listen("127.0.0.1", 0)) for _ in range(2))
        tunnels = Tunnels(forward, listener.getsockname(), hosts, getproxies())
        variables = proxy_variables(os.environ, tunnels)
        if intercept:
            from tapeduck.proxy.authority import Authority

            if not can_watch(tunnels.proxies):
                raise UsageError("--intercept cannot go through a SOCKS proxy. Name an HTTP proxy, or none.")
            tunnels.authority = Authority()
            folder = Path(held.enter_context(TemporaryDirectory(prefix="tapeduck-")))
            variables |= trust_variables(os.environ, tunnels.authority.certificate, folder)
        yield Stage(program, listener, tunnels, variables)
