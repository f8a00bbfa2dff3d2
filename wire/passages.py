"""Fingerprints of the passages in a text, by which it is known again inside any other.

A passage is a sentence, a line or a quoted string, so role labels, tags and JSON around a text do not
alter its passages. The `metadata` tier keeps the fingerprints, so this recipe must never change.
"""

import html
import re
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b

from tapeduck.wire.jsontext import clean
from tapeduck.wire.message import ToolCall, strip_thinking

Passages = tuple[int, ...]

TELLING = 1
"""The bit of a passage that strangers seldom share by chance."""
PARTICULAR = 2
"""The bit of one so long or exact that it is somebody's own."""

_BREAK = re.compile(r"[\n\"'`<>{}\[\]|*。！？：]+|\\+[nrt]?|[.!?:;]+(?![^\s\"'`<>{}\[\]|*\\])")  # noqa: RUF001
_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})")
_DIGIT = re.compile(r"\d")
_TELLING_BYTES, _EXACT_BYTES, _PARTICULAR_BYTES = 20, 24, 40
_HASHED_BYTES = 48
"""Only a passage's end counts, since apps put their own words in front."""
_LONGEST_TEXT = 64 << 10


def split_passages(text: str) -> list[str]:
    return [passage for piece in _BREAK.split(text) if len(passage := piece.strip(" \t\r,-#()")) > 1]


def rank(passage: str) -> int:
    """Its bits. An identifier or a path is no prose, and has none."""
    size = len(passage) if passage.isascii() else len(passage.encode(errors="replace"))
    if size < _TELLING_BYTES or (passage.count(" ") < 2 and passage.isascii()):
        return 0
    is_particular = size >= _PARTICULAR_BYTES or (size >= _EXACT_BYTES and _DIGIT.search(passage))
    return TELLING | PARTICULAR if is_particular else TELLING


@lru_cache(maxsize=128)
def passages_of(text: str) -> Passages:
    """Of a very long text, only the start and the end are read."""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 4]}\n{text[-3 * _LONGEST_TEXT // 4 :]}"
    return tuple(map(_fingerprint, split_passages(unescaped(text).casefold())))


def unescaped(text: str) -> str:
    """With the letters that JSON or HTML hid behind escapes."""
    if "\\" in text:
        text = clean(_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)).replace("\\/", "/")
    return html.unescape(text)


def reply_passages(text: str | None, calls: Sequence[ToolCall]) -> Passages:
    """Those of its first tool call's arguments, or else of its text."""
    return passages_of((calls[0].arguments if calls else strip_thinking(text or "")) or "")


@lru_cache(maxsize=4096)
def _fingerprint(passage: str) -> int:
    ending = passage.encode(errors="replace")[-_HASHED_BYTES:]
    return int.from_bytes(blake2b(ending, digest_size=6).digest()) >> 3 << 2 | rank(passage)
