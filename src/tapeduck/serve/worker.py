"""A proxy worker, set up from the config. The first runs in the parent, and each other in a child."""

import asyncio
import gc
import resource
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvloop

from tapeduck.app import git_commit
from tapeduck.config import Config
from tapeduck.proxy.relay import Relay
from tapeduck.proxy.routing import Router
from tapeduck.proxy.server import Entrance, Handler, running_proxy
from tapeduck.serve.children import be_child
from tapeduck.serve.logs import Log
from tapeduck.serve.opening import router_for
from tapeduck.store.folder import Folder
from tapeduck.wire.jsontext import to_column

_GIT_SECONDS = 2.0


@asynccontextmanager
async def running_worker(
    config: Config,
    listener: socket.socket,
    router: Router | None = None,
    entrance: Entrance | None = None,
    step: Callable[[Relay], Handler] | None = None,
) -> AsyncIterator[None]:
    _allow_many_sockets()
    gc.freeze()  # else each full collection walks every module, while all calls wait
    gc.set_threshold(10_000)
    git_dir = config.app.git_dir if config.app.code_version is None else None
    version = git_commit(git_dir) if git_dir else config.app.code_version

    async def follow_git(path: Path) -> None:
        nonlocal version
        while True:
            await asyncio.sleep(_GIT_SECONDS)
            version = await asyncio.to_thread(git_commit, path)

    follower = git_dir and asyncio.create_task(follow_git(git_dir))
    try:
        async with running_proxy(
            listener,
            Folder.at(config.archive),
            config.proxy,
            router or router_for(config),
            network=config.network,
            code_version=lambda: version,
            window_config=None if config.app.window is None else to_column(config.app.window),
            entrance=entrance,
            step=step,
        ):
            yield
    finally:
        if follower:
            follower.cancel()


def _allow_many_sockets() -> None:
    """Each call takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else hard
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _serve_as_child() -> None:
    config, stop = be_child()
    Log(config.proxy.log)
    async with running_worker(config, socket.socket(fileno=int(sys.argv[1]))):
        await asyncio.to_thread(stop.wait)


if __name__ == "__main__":
    uvloop.run(_serve_as_child())
