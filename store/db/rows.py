"""How a call is laid out in store.call_rows and store.pieces, in both directions."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple

from tapeduck.store.records import Call, Headers, Message, ToolCall
from tapeduck.wire.frame import Frame, join, split

_FIELDS = Call.__struct_fields__
CALL_FIELDS = _FIELDS[: _FIELDS.index("messages")]
"""The columns of the `calls` view."""

SKELETON_COLUMNS = (*CALL_FIELDS, "message_ids", "tools_id", "reply_hashes", "tool_calls")
BODY_COLUMNS = (
    "frame",
    "separator",
    "response",
    "request_headers",
    "response_headers",
    "chunk_sizes",
    "chunk_ms",
)
CALL_COLUMNS = (*SKELETON_COLUMNS, *BODY_COLUMNS)
PIECE_COLUMNS = ("id", *Message.__struct_fields__)

_NOTES = len(CALL_FIELDS) - 1
_encode = msgspec.json.Encoder().encode
_read_headers = msgspec.json.Decoder(Headers).decode


def call_row(call: Call, message_ids: list[int], tools_id: int | None) -> tuple[Any, ...]:
    frame = call.request and split(call.request, call.messages, call.tools)
    return (
        *astuple(call)[:_NOTES],
        call.notes or None,
        message_ids,
        tools_id,
        call.reply_hashes,
        [astuple(made) for made in call.tool_calls],
        frame,
        frame.separator if isinstance(frame, Frame) else None,
        call.response,
        _encode(call.request_headers),
        _encode(call.response_headers),
        call.chunk_sizes,
        call.chunk_ms,
    )


def piece_row(piece_id: int, message: Message) -> tuple[Any, ...]:
    *facts, text, plain, repaired = astuple(message)
    return (piece_id, *facts, None if plain else text, plain, repaired)


def read_piece(row: Sequence[Any]) -> Message:
    values = dict(zip(PIECE_COLUMNS[1:], row[1:], strict=True))
    values["raw"] = None if values["raw"] is None else values["raw"].encode()
    values["tool_call_ids"] = tuple(values["tool_call_ids"])
    return Message(**values)


def read_call(row: Sequence[Any], pieces: Mapping[int, Message]) -> Call:
    """From a row of CALL_COLUMNS, or of SKELETON_COLUMNS for a call without bodies and headers."""
    values = dict(zip(CALL_COLUMNS, row, strict=False))
    messages = tuple([pieces[piece_id] for piece_id in values.pop("message_ids")])
    tools = pieces.get(values.pop("tools_id"))
    values["notes"] = tuple(values["notes"] or ())
    values["reply_hashes"] = tuple(values["reply_hashes"])
    values["tool_calls"] = tuple(ToolCall(**made) for made in values["tool_calls"])
    if "frame" in values:
        frame, separator = values.pop("frame"), values.pop("separator")
        values["request"] = frame if separator is None else join(frame, separator.encode(), messages, tools)
        for name in ("request_headers", "response_headers"):
            values[name] = _read_headers(values[name])
        for name in ("chunk_sizes", "chunk_ms"):
            values[name] = tuple(values[name])
    return Call(messages=messages, tools=tools, **values)
