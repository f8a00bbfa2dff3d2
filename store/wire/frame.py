"""Splitting a request so that each message is stored once, and joining it again exactly.

A frame is the body with a control character in place of each stored part. JSON cannot hold these
characters unescaped, and a body that does is kept whole. sql/views/calls.sql joins the same way.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tapeduck.store.records import Message

HISTORY, TOOLS, INSTRUCTIONS = b"\x01", b"\x02", b"\x03"

_SEPARATOR = re.compile(rb"\s*,\s*")


class Frame(NamedTuple):
    body: bytes
    separator: bytes | None
    """What stands between two messages. None if `body` is the whole request."""


def split(body: bytes, messages: Sequence[Message], tools: Message | None) -> Frame:
    """Each part is replaced only where its exact bytes stand, so joining cannot go wrong."""
    if not (messages or tools) or HISTORY in body or TOOLS in body or INSTRUCTIONS in body:
        return Frame(body, None)
    instructions, history = _parts(messages)
    separator = b","
    if history and (found := locate(body, history)):
        start, end, separator = found
        body = body[:start] + HISTORY + body[end:]
    if tools and tools.raw:
        body = body.replace(tools.raw, TOOLS, 1)
    if instructions:
        body = body.replace(instructions, INSTRUCTIONS, 1)
    return Frame(body, separator)


def locate(body: bytes, slices: Sequence[bytes], after: int = 0) -> tuple[int, int, bytes] | None:
    """Where the slices stand in a row: the start, the end, and the one separator between them."""
    start = body.find(slices[0], after)
    if start < 0:
        return None
    gap = _SEPARATOR.match(body, start + len(slices[0]))
    separator = gap[0] if gap else b","
    joined = separator.join(slices)
    return (start, start + len(joined), separator) if body.startswith(joined, start) else None


def join(frame: Frame, messages: Sequence[Message], tools: Message | None) -> bytes:
    if frame.separator is None:
        return frame.body
    instructions, history = _parts(messages)
    body = frame.body.replace(INSTRUCTIONS, instructions).replace(TOOLS, (tools and tools.raw) or b"")
    return body.replace(HISTORY, frame.separator.join(history))


def _parts(messages: Sequence[Message]) -> tuple[bytes, list[bytes]]:
    slices = [message.raw or b"" for message in messages]
    if slices and messages[0].role == "system" and slices[0].startswith(b'"'):
        return slices[0], slices[1:]
    return b"", slices
