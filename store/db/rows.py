"""How a call is laid out in store.call_rows and store.pieces, in both directions."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import astuple

from tapeduck.store.records import Call
from tapeduck.wire.frame import Frame, join, split
from tapeduck.wire.headers import Headers
from tapeduck.wire.message import ToolCall
from tapeduck.wire.stored import StoredMessage

_FIELDS = Call.__struct_fields__
CALL_FIELDS = _FIELDS[: _FIELDS.index("messages")]
"""The columns of the `calls` view."""

SKELETON_COLUMNS = (
    *CALL_FIELDS,
    *(
        "message_ids",
        "tools_id",
        "reply_hashes",
        "reply_item_ids",
        "tool_calls",
        "other_text",
        "reply_passages",
        "key_tag",
    ),
)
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
PIECE_COLUMNS = ("id", *StoredMessage.__struct_fields__)

_PIECE_LISTS = ("tool_call_ids", "also_answers", "passages")
"""NULL where empty, which is quicker to write."""
_NOTES = CALL_FIELDS.index("notes")
_encode = msgspec.json.Encoder().encode
_read_headers = msgspec.json.Decoder(Headers).decode


def call_row(call: Call, message_ids: list[int], tools_id: int | None) -> tuple[Any, ...]:
    frame = call.request and split(call.request, call.messages, call.tools)
    fields = astuple(call)
    return (
        *fields[:_NOTES],
        call.notes or None,
        *fields[_NOTES + 1 : len(CALL_FIELDS)],
        message_ids,
        tools_id,
        call.reply_hashes,
        call.reply_item_ids,
        [astuple(made) for made in call.tool_calls],
        call.other_text,
        call.reply_passages or None,
        call.key_tag,
        frame,
        frame.separator if isinstance(frame, Frame) else None,
        call.response,
        _encode(call.request_headers),
        _encode(call.response_headers),
        call.chunk_sizes,
        call.chunk_ms,
    )


def piece_columns(first_id: int, messages: Sequence[StoredMessage]) -> dict[str, Sequence[Any]]:
    """A column at a time, since one call may bring hundreds."""
    columns: dict[str, Sequence[Any]] = {"id": range(first_id, first_id + len(messages))}
    columns |= {name: list(map(attrgetter(name), messages)) for name in PIECE_COLUMNS[1:]}
    columns["text"] = [None if message.plain else message.text for message in messages]
    return columns | {name: [items or None for items in columns[name]] for name in _PIECE_LISTS}


def read_piece(row: Sequence[Any]) -> StoredMessage:
    values = dict(zip(PIECE_COLUMNS[1:], row[1:], strict=True))
    values["raw"] = None if values["raw"] is None else values["raw"].encode()
    for name in _PIECE_LISTS:
        values[name] = tuple(values[name] or ())
    return StoredMessage(**values)


def read_tool_calls(column: Sequence[dict[str, Any]]) -> tuple[ToolCall, ...]:
    return tuple([ToolCall(**made | {"kind": made["kind"] or "function"}) for made in column])


def read_call(row: Sequence[Any], pieces: Mapping[int, StoredMessage]) -> Call:
    """From a row of CALL_COLUMNS, or of SKELETON_COLUMNS for a call without bodies and headers."""
    values = dict(zip(CALL_COLUMNS, row, strict=False))
    messages = tuple([pieces[piece_id] for piece_id in values.pop("message_ids")])
    tools = pieces.get(values.pop("tools_id"))
    for name in ("notes", "reply_hashes", "reply_item_ids", "reply_passages"):
        values[name] = tuple(values[name] or ())
    values["tool_calls"] = read_tool_calls(values["tool_calls"])
    if "frame" in values:
        frame, separator = values.pop("frame"), values.pop("separator")
        values["request"] = frame if separator is None else join(frame, separator.encode(), messages, tools)
        for name in ("request_headers", "response_headers"):
            values[name] = _read_headers(values[name])
        for name in ("chunk_sizes", "chunk_ms"):
            values[name] = tuple(values[name])
    return Call(messages=messages, tools=tools, **values)
