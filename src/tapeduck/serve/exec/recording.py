"""Recording one program, with a tag that all its calls share."""

import asyncio
import secrets
import socket
import string
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tapeduck.app import git_commit
from tapeduck.config import Config
from tapeduck.proxy.routing import Router
from tapeduck.serve.children import Child
from tapeduck.serve.exec.environment import Routes
from tapeduck.serve.exec.hosting import run_against
from tapeduck.serve.exec.program import Exit, Program
from tapeduck.serve.parent import prepare_archive
from tapeduck.serve.worker import check_git_dir, router_for, running_worker
from tapeduck.store.folder import Folder
from tapeduck.store.privacy.salt import configured_salt
from tapeduck.wire.headers import Headers
from tapeduck.wire.jsontext import to_column
from tapeduck.wire.metadata import EXEC_TAGS

TAG = "exec"
_ARCHIVER_DELAY_SECONDS = 5.0
"""A program that ends sooner is archived at its end, which saves starting a process."""
_DRAIN_SECONDS = 1.0
"""The program is gone, so a call in flight has only its record to finish."""


def new_tag() -> str:
    """Only letters, which no redaction rule takes for a phone or card number."""
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(10))


def tag_headers(tags: dict[str, str]) -> Headers:
    return ((EXEC_TAGS, to_column(tags)),)


def for_one_program(config: Config) -> Config:
    """On loopback, silent, and with the working directory's commit unless the config has a version."""
    proxy = config.proxy.model_copy(
        update={"host": "127.0.0.1", "log": "off", "drain_seconds": _DRAIN_SECONDS}
    )
    app = config.app
    if app.code_version is None and app.git_dir is None:
        app = app.model_copy(update={"code_version": git_commit()})
    return config.model_copy(update={"proxy": proxy, "app": app})


def prepare(config: Config) -> Router:
    """Finds every mistake in the set-up before the program starts, and opens the archive to calls."""
    router = router_for(config)
    configured_salt(config.privacy)
    if config.network.ca_file:
        config.network.tls_context()
    check_git_dir(config)
    prepare_archive(Folder.at(config.archive), config)
    return router


def record(routes: Routes, program: Program, tag: str) -> Exit:
    router = prepare(routes.config)
    router.labels = tag_headers({TAG: tag})

    @asynccontextmanager
    async def proxy(listener: socket.socket) -> AsyncIterator[None]:
        async with archiving(routes.config), running_worker(routes.config, listener, router):
            yield

    return run_against(proxy, program, routes)


@asynccontextmanager
async def archiving(config: Config) -> AsyncIterator[None]:
    """A long-lived program's calls reach the archive as it goes, as under `serve`."""
    started: list[Child] = []
    timer = asyncio.get_running_loop().call_later(
        _ARCHIVER_DELAY_SECONDS,
        lambda: started.append(Child("archiver", "tapeduck.serve.exec.archiving", config)),
    )
    try:
        yield
    finally:
        timer.cancel()
        for archiver in started:
            await archiver.stop()
