"""Splitting a request so that each message is stored once, and joining it again exactly.

A frame is the body with a control character in place of each stored part. JSON cannot hold these
characters unescaped, and a body that does is kept whole. store/db/sql/views/calls.sql joins the same way.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tapeduck.wire.stored import StoredMessage

HISTORY, TOOLS, INSTRUCTIONS = b"\x01", b"\x02", b"\x03"

_SEPARATOR = re.compile(rb"\s*,\s*")


class Frame(bytes):
    separator: bytes
    """What stands between two messages."""


class HistorySpan(NamedTuple):
    """Where messages stand in a row, and the one separator between them."""

    start: int
    end: int
    separator: bytes


def split(
    body: bytes,
    messages: Sequence[StoredMessage],
    tools: StoredMessage | None,
    span: HistorySpan | None = None,
) -> bytes:
    """The frame, or else the body whole. `span` is that of the history, if it has been located already.

    Each part is replaced only where its exact bytes stand, so joining cannot go wrong.
    """
    if isinstance(body, Frame) or not (messages or tools):
        return body
    instructions, history = _parts(messages[:1] if span else messages)
    span = span or (locate(body, history) if history else None)
    start, end, separator = span or (0, 0, b",")
    rest = body[:start] + body[end:]  # the history goes back in last, so it may hold anything
    if HISTORY in rest or TOOLS in rest or INSTRUCTIONS in rest:
        return body
    if span:
        body = rest[:start] + HISTORY + rest[start:]
    if tools and tools.raw:
        body = body.replace(tools.raw, TOOLS, 1)
    if instructions:
        body = body.replace(instructions, INSTRUCTIONS, 1)
    frame = Frame(body)
    frame.separator = separator
    return frame


def locate(body: bytes, slices: Sequence[bytes], after: int = 0) -> HistorySpan | None:
    start = body.find(slices[0], after)
    if start < 0:
        return None
    gap = _SEPARATOR.match(body, start + len(slices[0]))
    separator = gap[0] if gap else b","
    joined = separator.join(slices)
    return HistorySpan(start, start + len(joined), separator) if body.startswith(joined, start) else None


def join(
    frame: bytes, separator: bytes, messages: Sequence[StoredMessage], tools: StoredMessage | None
) -> bytes:
    instructions, history = _parts(messages)
    body = frame.replace(INSTRUCTIONS, instructions).replace(TOOLS, (tools and tools.raw) or b"")
    return body.replace(HISTORY, separator.join(history))


def _parts(messages: Sequence[StoredMessage]) -> tuple[bytes, list[bytes]]:
    slices = [message.raw or b"" for message in messages]
    if slices and messages[0].stands_apart:
        return slices[0], slices[1:]
    return b"", slices
