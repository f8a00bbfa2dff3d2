"""Where the layers meet: the store gets the work of the layers above it, set up from the config."""

from contextlib import suppress

from tapeduck.config import Config
from tapeduck.store import unlinked
from tapeduck.store.archive import Archive
from tapeduck.store.db.database import Busy
from tapeduck.store.folder import Folder
from tapeduck.store.ingest.linking import Linking, LinkingFactory


def linking_for(config: Config) -> LinkingFactory:
    """Links and checks calls as they are archived. Its code is loaded only once there are some."""

    def new_linking(folder: Folder, batch: int) -> Linking:
        from tapeduck.diagnose.live import LiveLinking

        return LiveLinking(Archive(folder.root, config), config.check, batch)

    return new_linking


def archive_for(config: Config) -> Archive:
    """The configured archive, which need not exist yet."""
    return Archive(config.archive, config, linking_for(config))


def open_archive(config: Config) -> Archive:
    """The configured archive, with every call that has finished so far."""
    archive = archive_for(config)
    archive.catch_up()
    if not archive.is_upgraded:
        return archive
    with suppress(Busy), unlinked.taken(archive.folder, "migration") as since:
        if since is not None:
            from tapeduck.diagnose.audit import relink

            relink(archive, config.check, since, only_unlinked=True)
    return archive
