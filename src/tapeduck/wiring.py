"""Where the layers meet: the store gets the work of the layers above it, set up from the config."""

from tapeduck.config import Config
from tapeduck.store.analyst import AnalystFactory
from tapeduck.store.archive import Archive


def analyst_for(config: Config) -> AnalystFactory | None:
    return None


def archive_for(config: Config) -> Archive:
    """The configured archive, which need not exist yet."""
    return Archive(config.archive, config, analyst_for(config))


def open_archive(config: Config) -> Archive:
    """The configured archive, with every call that has finished so far."""
    archive = archive_for(config)
    archive.catch_up()
    return archive
