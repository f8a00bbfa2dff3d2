"""Keeping a request's own key out of the journal, wherever a body repeats it."""

from collections.abc import Iterable

from tapeduck.wire.credentials import MASK

ERROR_KEY_LENGTH = 6
BODY_KEY_LENGTH = 20
"""Local servers take any word for a key, such as `ollama`. Only in an error is so short a one masked."""

_MASK = MASK.encode()


class Masker:
    """Masks a body that arrives in chunks, holding back an ending that may be the start of a key."""

    __slots__ = ("_held", "_keys", "masked")

    def __init__(self, secrets: Iterable[bytes], shortest: int) -> None:
        self._keys = [secret for secret in secrets if len(secret) >= shortest]
        self._held = b""
        self.masked = False

    def feed(self, chunk: bytes, *, last: bool = False) -> bytes:
        if self._held:
            chunk, self._held = self._held + chunk, b""
        for key in self._keys:
            if key in chunk:
                chunk, self.masked = chunk.replace(key, _MASK), True
        if last or not self._keys or chunk.endswith(b"\n"):
            return chunk
        start = min(_possible_start(chunk, key) for key in self._keys)
        self._held = chunk[start:]
        return chunk[:start]

    def text(self, value: str) -> str:
        """Masks a whole value, such as a header's."""
        return self.feed(value.encode(), last=True).decode(errors="replace")


def _possible_start(chunk: bytes, key: bytes) -> int:
    start = chunk.find(key[0], max(0, len(chunk) - len(key) + 1))
    while start >= 0 and not key.startswith(chunk[start:]):
        start = chunk.find(key[0], start + 1)
    return len(chunk) if start < 0 else start
