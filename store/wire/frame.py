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
    if history and (start := body.find(history[0])) >= 0:
        if gap := _SEPARATOR.match(body, start + len(history[0])):
            separator = gap[0]
        joined = separator.join(history)
        if body.startswith(joined, start):
            body = body[:start] + HISTORY + body[start + len(joined) :]
    if tools and tools.raw:
        body = body.replace(tools.raw, TOOLS, 1)
    if instructions:
        body = body.replace(instructions, INSTRUCTIONS, 1)
    return Frame(body, separator)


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
