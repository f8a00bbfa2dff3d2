"""Where the layers meet: the store gets the work of the layers above it, set up from the config."""

from tapeduck.config import Config
from tapeduck.store.analyst import Analyst, AnalystFactory
from tapeduck.store.archive import Archive
from tapeduck.store.folder import Folder


def analyst_for(config: Config) -> AnalystFactory:
    """Links and checks calls as they are archived. Its code is loaded only once there are some."""

    def new_analyst(folder: Folder, batch: int) -> Analyst:
        from tapeduck.replay.diagnose.live import LiveAnalyst

        return LiveAnalyst(Archive(folder.root, config), config.check, batch)

    return new_analyst


def archive_for(config: Config) -> Archive:
    """The configured archive, which need not exist yet."""
    return Archive(config.archive, config, analyst_for(config))


def open_archive(config: Config) -> Archive:
    """The configured archive, with every call that has finished so far."""
    archive = archive_for(config)
    archive.catch_up()
    return archive
