"""The archiver's process."""

import gc
import os

from tapeduck.serve.children import be_child
from tapeduck.serve.logs import Log


def main() -> None:
    config, stop = be_child()
    os.umask(0o077)
    os.nice(5)  # live calls come first
    log = Log(config.proxy.log)

    from tapeduck.store.folder import Folder
    from tapeduck.store.service import ArchiverService
    from tapeduck.wiring import analyst_for

    gc.freeze()
    gc.set_threshold(50_000)  # a batch is many objects and no cycles
    ArchiverService(Folder.at(config.archive), config, analyst_for(config), log.calls).run(stop)


if __name__ == "__main__":
    main()
