"""Remembering how requests began, so that a conversation's history is parsed and hashed only once.

A stem is a request up to its last message. The next turn, a retry or an edit begins with the same
bytes, and only what follows them needs reading.
"""

from hashlib import sha256
from typing import Any, NamedTuple

from tapeduck.store.records import Message
from tapeduck.store.wire.frame import Span

SHORTEST = 8 << 10
_STEP, _SAMPLE, _PROBES = 1024, 64, 64


class Stem(NamedTuple):
    body: bytes
    prefix: memoryview
    span: Span
    """Of all the messages in that body, its last one too."""
    messages: list[Message]
    digest: Any
    """SHA-256, having read `prefix`."""


NO_STEM = Stem(b"", memoryview(b""), Span(0, 0, b""), [], sha256())


class Stems:
    """Each is filed under a sample of its bytes, taken at the last round offset inside it."""

    def __init__(self, capacity: int = 24 << 20) -> None:
        self._room = capacity
        self._stems: dict[tuple[int, bytes], Stem] = {}

    def take(self, body: bytes) -> Stem:
        """Removes and returns a stem that `body` starts with, or NO_STEM."""
        for end in range(len(body) - len(body) % _STEP, SHORTEST - 1, -_STEP)[:_PROBES]:
            key = end, body[end - _SAMPLE : end]
            if (stem := self._stems.get(key)) and body.startswith(stem.prefix):
                self._remove(key)
                return stem
        return NO_STEM

    def put(self, stem: Stem) -> None:
        end = len(stem.prefix) - len(stem.prefix) % _STEP
        key = end, stem.body[end - _SAMPLE : end]
        if key in self._stems:
            self._remove(key)
        self._stems[key] = stem
        self._room -= len(stem.body)
        while self._room < 0:
            self._remove(next(iter(self._stems)))

    def span_in(self, body: bytes) -> Span | None:
        """Where the history stands in this very body, if it was the last to leave a stem."""
        last = next(reversed(self._stems.values()), NO_STEM)
        return last.span if last.body is body else None

    def _remove(self, key: tuple[int, bytes]) -> None:
        self._room += len(self._stems.pop(key).body)
