"""A call as plain fields, which a fixture line and a Parquet row both hold.

The format only ever gains fields; any other change takes a new `VERSION`, and the old ones still open.
What follows from the bodies is worked out again on reading, so a fixture may be edited.
"""

import base64
import math
import re
from datetime import UTC
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tapeduck.store.decoder import Decoder
from tapeduck.store.errors import BadRecord
from tapeduck.store.privacy.tiers import metadata_only
from tapeduck.store.records import Call
from tapeduck.wire.jsontext import NotJSON, as_count, loads, to_column
from tapeduck.wire.registry import BY_NAME
from tapeduck.wire.stored import StoredMessage

MARK = "tapeduck"
"""The field that holds the version, and tells our own records from a log's."""
VERSION = 2

JSON_FIELDS = ("params", "window_config", "assembly", "state", "tags")
FROM_BODIES = (
    "reply_text",
    "reasoning_text",
    "refusal",
    "params",
    "message_count",
    "request_sha256",
    "response_sha256",
    "request_bytes",
    "response_bytes",
    "messages",
    "tools",
    "reply_hashes",
    "reply_item_ids",
    "tool_calls",
    "other_text",
    "reply_passages",
)
_MESSAGE_FACTS = (
    "role",
    "kind",
    "hash",
    "chars",
    "media",
    "tool_call_ids",
    "answers",
    "also_answers",
    "passages",
)


class UnknownRecord(BadRecord):
    """It has the shape of no format that we read."""


def to_fields(call: Call) -> dict[str, Any]:
    return {
        MARK: VERSION,
        **asdict(call),
        "started_at": call.started_at.astimezone(UTC),
        "messages": [_message_fields(message) for message in call.messages],
        "tools": call.tools and _message_fields(call.tools),
        "tool_calls": [asdict(made) for made in call.tool_calls],
    }


def from_fields(fields: dict[str, Any], decoder: Decoder, *, may_be_edited: bool = True) -> Call:
    """Checks all that the archive relies on, since a row that it cannot take would hold up the others."""
    version = _version(fields[MARK])
    given = {name: value for name, value in fields.items() if value is not None}
    sent, received = _body(given.pop("request", None)), _body(given.pop("response", None))
    if sent is not None and received is not None:
        call = _convert({name: value for name, value in given.items() if name not in FROM_BODIES})
        if not may_be_edited:
            _check_hashes(replace(call, request=sent, response=received), given)
        if len(call.chunk_sizes) != len(call.chunk_ms) or sum(call.chunk_sizes) != len(received):
            call = replace(call, chunk_sizes=(), chunk_ms=())  # the stream was edited
        if version < VERSION:
            from tapeduck.store.ingest.migration import upgraded  # it loads the database

            return upgraded(replace(call, request=sent, response=received), decoder)
        return decoder.without_credentials(decoder.with_bodies(call, sent, received))
    if given.get("tier") != "metadata":
        raise BadRecord(f"it has no {'request' if sent is None else 'response'}")
    return decoder.without_credentials(metadata_only(_convert(given)))


def _check_hashes(call: Call, given: dict[str, Any]) -> None:
    """Hashing a damaged body anew would make it pass for sound."""
    hashes = {name: given.get(name) for name in ("request_sha256", "response_sha256")}
    for side in replace(call, **hashes).altered_bodies():
        raise BadRecord(f"its {side} does not match its hash; if you edited it, set {side}_sha256 to NULL")


def _message_fields(message: StoredMessage) -> dict[str, Any]:
    facts = {name: getattr(message, name) for name in _MESSAGE_FACTS}
    return facts | {"digest": message.digest, "content": message.text}


def _version(version: Any) -> int:
    number = str(version).removesuffix(".0")  # some tools write every number as a float, or as text
    if not re.fullmatch(r"[1-9][0-9]{0,8}", number):
        raise BadRecord(f"its format, {version!r:.40}, is not a version number")
    if int(number) > VERSION:
        raise BadRecord(f"it has format {version}, and this tapeduck reads up to {VERSION}; upgrade tapeduck")
    return int(number)


def _body(value: Any) -> bytes | None:
    try:
        match value:
            case None | bytes():
                return value
            case str():
                return value.encode()
            case {"base64": str(text)}:
                return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise BadRecord(f"a body cannot be read ({error})") from None
    raise BadRecord('a body must be a string, or {"base64": "..."}')


def _convert(given: dict[str, Any]) -> Call:
    try:
        given |= {name: _json_column(name, given[name]) for name in JSON_FIELDS if name in given}
        call = msgspec.convert(given, Call, strict=False)
        msgspec.msgpack.encode(call)
    except UnicodeEncodeError:
        raise BadRecord("a field holds half of a surrogate pair") from None
    except (msgspec.ValidationError, NotJSON, TypeError, OverflowError) as error:
        raise BadRecord(f"a field is wrong: {str(error).replace('$.', '')}") from None
    _check_values(call)
    return call


def _json_column(name: str, text: str) -> str:
    """An object, or the text that a malformed header was kept as."""
    value = loads(text)
    if not isinstance(value, dict if name in ("params", "tags") else dict | str):
        raise BadRecord(f"{name} is not a JSON object")
    return to_column(value)


def _check_values(call: Call) -> None:
    if call.started_at.tzinfo is None or not 1970 <= call.started_at.year < 9000:
        raise BadRecord(f"started_at, {call.started_at}, needs an offset such as Z, and a year from 1970")
    if not call.call_id.strip() or call.tier == "off":
        raise BadRecord("its call_id is empty, or its tier is off")
    if call.endpoint not in BY_NAME:
        raise BadRecord(f"its endpoint, {call.endpoint!r:.40}, is none of {', '.join(sorted(BY_NAME))}")
    pieces = [*call.messages, *filter(None, [call.tools])]
    numbers = [
        *((name, value) for name, value in asdict(call).items() if type(value) in (int, float)),
        ("chunk_sizes or chunk_ms", min(call.chunk_sizes + call.chunk_ms, default=0)),
        ("chunk_sizes or chunk_ms", max(call.chunk_sizes + call.chunk_ms, default=0)),
        *(("a message's size", size) for piece in pieces for size in (piece.chars, piece.media)),
    ]
    for name, value in numbers:
        if not math.isfinite(value) or (isinstance(value, int) and as_count(value) is None):
            raise BadRecord(f"{name}, {value}, is out of range")
