"""The secret that keeps a placeholder from giving away the value that it stands for."""

import os
from contextlib import suppress

from tapeduck.store.folder import Folder, replacing
from tapeduck.store.settings import Privacy, read_secret


def configured_salt(settings: Privacy) -> bytes | None:
    if settings.salt_env is None:
        return None
    return read_secret(settings.salt_env, "the salt for placeholders").encode()


def salt_for(settings: Privacy, folder: Folder | None) -> bytes:
    """The config's, which hosts can share; else the archive's own, made on first use; else a new one."""
    if configured := configured_salt(settings):
        return configured
    if folder is None or not (folder.salt.exists() or folder.writable):
        return os.urandom(32)
    if not folder.salt.exists():
        mine = folder.salt.with_name(f"salt.{os.getpid()}")
        with replacing(mine) as draft:
            draft.write_bytes(os.urandom(32))
        with suppress(FileExistsError):
            folder.salt.hardlink_to(mine)  # unlike a rename, this lets the first of two racers win
        mine.unlink()
    return folder.salt.read_bytes()
