"""Recording one program, with a tag that all its calls share."""

import asyncio
import os
import secrets
import string
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING
from urllib.request import getproxies

from tapeduck.app import git_commit, headers
from tapeduck.config import Config
from tapeduck.exec.environment import Routes, live_variables
from tapeduck.exec.hosting import Stage
from tapeduck.exec.program import Exit
from tapeduck.exec.second_process import SecondProcess
from tapeduck.proxy.addresses import leads_to
from tapeduck.proxy.routing import InnerProxy, Router
from tapeduck.serve.children import Child
from tapeduck.serve.opening import check_git_dir, router_for
from tapeduck.store.folder import Folder
from tapeduck.store.journal.writer import Journal, live_writers
from tapeduck.store.privacy.salt import configured_salt
from tapeduck.store.recorded_settings import with_saved_rules
from tapeduck.wire.headers import Headers
from tapeduck.wire.jsontext import to_column
from tapeduck.wire.metadata import EXEC_TAGS

if TYPE_CHECKING:
    from tapeduck.proxy.relay import Relay
    from tapeduck.proxy.server import Handler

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
    config = with_saved_rules(Folder.at(config.archive), config, only_adds=True)
    proxy = config.proxy.model_copy(
        update={"host": "127.0.0.1", "log": "off", "drain_seconds": _DRAIN_SECONDS}
    )
    app = config.app
    if app.code_version is None and app.git_dir is None:
        app = app.model_copy(update={"code_version": git_commit()})
    return config.model_copy(update={"proxy": proxy, "app": app})


def prepare(config: Config, tags: dict[str, str], second: SecondProcess) -> Router:
    """Finds every mistake in the set-up before the program starts, and opens the archive to calls."""
    router = router_for(config)
    configured_salt(config.privacy)
    config.network.tls_context()
    check_git_dir(config)
    second.open_to_calls(config)
    router.labels = tag_headers(tags)
    if config.network.http_proxy is None:
        router.proxies = getproxies()
    app = headers(code_version=code_version(config), window=config.app.window)
    inner = InnerProxy(tuple(app.items()), records_for_us=True)
    router.inner_proxies = dict.fromkeys(_proxies_on_archive(config, router), inner)
    return router


def code_version(config: Config) -> str | None:
    return config.app.code_version or (git_commit(config.app.git_dir) if config.app.git_dir else None)


def record(
    stage: Stage, routes: Routes, router: Router, step: "Callable[[Relay], Handler] | None" = None
) -> Exit:
    """`router` is from `prepare`. A `step` sees each call before the relay does."""

    @asynccontextmanager
    async def proxy() -> AsyncIterator[None]:
        from tapeduck.serve.worker import running_worker  # the program has started, and need not wait

        async with (
            _archiving(routes.config),
            running_worker(routes.config, stage.listener, router, stage.tunnels.serving, step),
        ):
            yield

    # Other commands know a proxy by its journal, and the program may run one before the proxy has its own.
    with closing(Journal(Folder.at(routes.config.archive), "proxy", stage.listener.getsockname())):
        return stage.run(proxy, live_variables(os.environ, stage.url, routes))


def _proxies_on_archive(config: Config, router: Router) -> list[str]:
    """Those of the upstreams that are a `serve` on the same archive."""
    addresses = [writer.address for writer in live_writers(Folder.at(config.archive)) if writer.address]
    return [target.url for target in router.targets if any(leads_to(target.url, *at) for at in addresses)]


@asynccontextmanager
async def _archiving(config: Config) -> AsyncIterator[None]:
    """A long-lived program's calls reach the archive as it goes, as under `serve`."""
    started: list[Child] = []
    timer = asyncio.get_running_loop().call_later(
        _ARCHIVER_DELAY_SECONDS,
        lambda: started.append(Child("archiver", "tapeduck.exec.archiving", config)),
    )
    try:
        yield
    finally:
        timer.cancel()
        for archiver in started:
            await archiver.stop()
