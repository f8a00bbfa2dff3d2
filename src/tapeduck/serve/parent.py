"""The parent process: it checks the set-up, is the first worker, and starts and stops the others."""

import asyncio
import logging
import signal
import socket
from contextlib import suppress

import duckdb
import uvloop

from tapeduck.config import Config
from tapeduck.proxy.addresses import listen, url_of
from tapeduck.proxy.server import refuse_loop
from tapeduck.serve.children import Child
from tapeduck.serve.logs import Log
from tapeduck.serve.opening import (
    CANNOT_WRITE,
    check_git_dir,
    open_to_calls,
    refuse_newer_archive,
    router_for,
)
from tapeduck.serve.worker import running_worker
from tapeduck.store.db import database, schema
from tapeduck.store.folder import FORMAT_VERSION, Folder
from tapeduck.store.ingest import coordination
from tapeduck.store.privacy.salt import configured_salt
from tapeduck.store.recorded_settings import with_saved_rules

log = logging.getLogger(__name__)


def serve(config: Config) -> None:
    """Records until SIGINT or SIGTERM, and then settles the archive."""
    given, config = config.privacy, with_saved_rules(Folder.at(config.archive), config, only_adds=False)
    router = router_for(config)
    configured_salt(config.privacy)
    if config.network.ca_file:
        config.network.tls_context()
    check_git_dir(config)
    with listen(config.proxy.host, config.proxy.port) as listener:
        refuse_loop(listener, router)
        Log(config.proxy.log)
        if kept := [name for name, value in config.privacy if value != getattr(given, name)]:
            log.info("Keeping the archive's %s. To loosen that, set it under [privacy].", " and ".join(kept))
        refuse_newer_archive(Folder.at(config.archive))
        open_to_calls(Folder.at(config.archive), config)
        _show_tail(Folder.at(config.archive))
        uvloop.run(_run(config, listener))


def _show_tail(folder: Folder) -> None:
    """A plain DuckDB client sees live calls from the moment that the proxy answers."""
    try:
        with coordination.archiver_lock(folder).attempt() as mine, suppress(database.Busy):
            if mine and not folder.database.exists():
                database.create(folder.database, folder.tail)
            elif (
                mine
                and database.stored_version(folder, 0.5) == FORMAT_VERSION
                and not folder.cut_tail_files()
            ):
                with database.writing(folder, 0.5) as connection:
                    schema.install_views(connection, folder.tail)
    except (OSError, duckdb.Error, database.Unreadable) as error:
        log.error(CANNOT_WRITE, error)


async def _run(config: Config, listener: socket.socket) -> None:
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    archiver = Child("archiver", "tapeduck.serve.archiving", config)
    async with running_worker(config, listener):
        others = range(config.proxy.workers - 1)
        workers = [Child("worker", "tapeduck.serve.worker", config, [listener.fileno()]) for _ in others]
        _announce(config, url_of(listener))
        await stop.wait()
        log.info("Stopping: calls in flight get %g s to finish.", config.proxy.drain_seconds)
        loop.add_signal_handler(signal.SIGINT, _give_up)
        stopping = asyncio.gather(*(worker.stop() for worker in workers))
    await stopping
    await archiver.stop()


def _announce(config: Config, url: str) -> None:
    log.info("Recording to %s", Folder.at(config.archive).root)
    if config.upstream:
        log.info("Point base_url at %s/v1 to reach %s", url, config.upstream)
    for name, upstream in config.upstreams.items():
        log.info("Point base_url at %s/u/%s/v1 to reach %s", url, name, upstream.url)
    log.info("Anthropic's SDK takes the same base_url without its /v1.")


def _give_up() -> None:
    """A second Ctrl-C. The journal has everything, so dying at once is safe."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
