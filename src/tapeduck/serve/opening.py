"""What `serve` and `exec` settle before the first call. It needs no aiohttp, and a new archive no DuckDB."""

import logging
from contextlib import suppress

from tapeduck.app import git_commit
from tapeduck.config import Config
from tapeduck.proxy.routing import Router
from tapeduck.store.errors import UsageError
from tapeduck.store.folder import Folder
from tapeduck.store.journal.writer import live_writers
from tapeduck.store.recorded_settings import changes_privacy, record_settings

log = logging.getLogger(__name__)

CANNOT_WRITE = "Calls will be relayed, but the archive cannot be written just now: %s"


def router_for(config: Config) -> Router:
    return Router(config.proxy, config.upstream, config.upstreams)


def check_git_dir(config: Config) -> None:
    """Only at the start: a worker that is restarted during a deploy must still come up."""
    git_dir = config.app.git_dir
    if config.app.code_version is None and git_dir is not None and git_commit(git_dir) is None:
        raise UsageError(f"git finds no commit in {git_dir}, which git_dir under [app] names.")


def refuse_newer_archive(folder: Folder) -> None:
    if folder.database.exists():
        from tapeduck.store.db import database

        with suppress(database.Busy, database.Unreadable):
            database.stored_version(folder, timeout=2.0)


def open_to_calls(folder: Folder, config: Config) -> None:
    """Saves the rules by which any command must seal the calls. Call `refuse_newer_archive` first."""
    folder.create()
    if changes_privacy(folder, config.privacy):
        _finish_under_old_rules(folder, config)
    try:
        record_settings(folder, config)
    except OSError as error:
        log.error(CANNOT_WRITE, error)


def _finish_under_old_rules(folder: Folder, config: Config) -> None:
    """One archiver seals every journal by its own rules, so new ones must not meet another proxy's calls."""
    from tapeduck.wiring import open_archive

    for writer in live_writers(folder):
        if writer.role == "proxy":
            raise UsageError(
                f"A proxy (PID {writer.pid}) records to {folder.root} with other [privacy] settings, and "
                "only one set can apply. Stop it first, or use its config, or another --archive."
            )
    if any(folder.journal.glob("*.log")):
        log.info("The [privacy] settings changed. Archiving the calls that were taken under the old ones.")
        open_archive(config)
