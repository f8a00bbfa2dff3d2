"""Remembering how requests began, so that a conversation's history is parsed and hashed only once.

A known prefix is a request up to its last message. The next turn, a retry or an edit begins with the same
bytes, and only what follows them needs reading.
"""

from hashlib import sha256
from typing import Any, NamedTuple

from tapeduck.wire.frame import HistorySpan
from tapeduck.wire.stored import StoredMessage

_Key = tuple[str, int, bytes]

SHORTEST = 8 << 10
_STEP, _SAMPLE, _PROBES = 1024, 64, 64


class KnownPrefix(NamedTuple):
    body: bytes
    data: memoryview
    span: HistorySpan
    """Of all the messages in that body, its last one too."""
    messages: list[StoredMessage]
    digest: Any
    """SHA-256, having read `data`."""


NO_PREFIX = KnownPrefix(b"", memoryview(b""), HistorySpan(0, 0, b""), [], sha256())


class PrefixCache:
    """Each is filed under a sample of its bytes, taken at the last round offset inside it."""

    def __init__(self, capacity: int = 24 << 20) -> None:
        self._room = capacity
        self._prefixes: dict[_Key, KnownPrefix] = {}

    def take(self, protocol: str, body: bytes) -> KnownPrefix:
        """Removes and returns a prefix that `body` starts with, or NO_PREFIX."""
        for end in range(len(body) - len(body) % _STEP, SHORTEST - 1, -_STEP)[:_PROBES]:
            key = protocol, end, body[end - _SAMPLE : end]
            if (prefix := self._prefixes.get(key)) and body.startswith(prefix.data):
                self._remove(key)
                return prefix
        return NO_PREFIX

    def put(self, protocol: str, prefix: KnownPrefix) -> None:
        end = len(prefix.data) - len(prefix.data) % _STEP
        key = protocol, end, prefix.body[end - _SAMPLE : end]
        if key in self._prefixes:
            self._remove(key)
        self._prefixes[key] = prefix
        self._room -= len(prefix.body)
        while self._room < 0:
            self._remove(next(iter(self._prefixes)))

    def span_in(self, body: bytes) -> HistorySpan | None:
        """Where the history stands in this very body, if it was the last to leave a prefix."""
        last = next(reversed(self._prefixes.values()), NO_PREFIX)
        return last.span if last.body is body else None

    def _remove(self, key: _Key) -> None:
        self._room += len(self._prefixes.pop(key).body)
