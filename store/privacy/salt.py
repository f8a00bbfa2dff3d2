"""The secret that keeps a placeholder from giving away the value that it stands for."""

from tapeduck.store.settings import Privacy, read_secret


def check_salt(settings: Privacy) -> None:
    if settings.salt_env:
        read_secret(settings.salt_env, "the salt for placeholders")
