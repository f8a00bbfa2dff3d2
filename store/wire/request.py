"""Reading a request body, without parsing again the messages that a conversation has sent before."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from tapeduck.store.records import Endpoint, Message
from tapeduck.store.wire.frame import Span, locate
from tapeduck.store.wire.jsontext import NotJSON, TooDeep, as_text, loads
from tapeduck.store.wire.messages import TOOLS_ROLE, read_message, read_tools
from tapeduck.store.wire.stems import NO_STEM, SHORTEST, Stem, Stems

_HISTORY_FIELD = {"chat": "messages", "responses": "input"}
_PROMPT_FIELD = {"completions": "prompt", "embeddings": "input"}

_object_slices = Decoder(dict[str, Raw]).decode
_array_slices = Decoder(list[Raw]).decode
_STEM_MARKER = b'"%s"' % os.urandom(16).hex().encode()
_PUNCTUATION = re.compile(r"[\s,:]*")


class Request(Struct, frozen=True, kw_only=True):
    model: str | None = None
    params: dict[str, Any] | None = None
    """Every field but the model, the tools and the prompt or messages."""
    messages: tuple[Message, ...] = ()
    tools: Message | None = None
    sha256: str | None = None
    """Of the whole body."""


class MessageCache:
    """Messages by their bytes. Two generations bound its size at no cost to a hit."""

    def __init__(self, capacity: int = 16 << 20) -> None:
        self.stems = Stems()
        self._capacity = capacity
        self._size = self.parsed_bytes = 0
        self._young: dict[bytes, Message] = {}
        self._old: dict[bytes, Message] = {}

    def read_all(self, slices: list[bytes]) -> list[Message]:
        known = self._young.get
        return [known(raw) or self.read(raw) for raw in slices]

    def read(self, raw: bytes, role: str | None = None) -> Message:
        key = raw if role is None else role.encode() + raw
        if message := self._young.get(key):
            return message
        message, size = self._old.get(key), 2 * len(raw) + 400
        if message is None:
            message = read_tools(raw) if role == TOOLS_ROLE else read_message(raw, role or "user")
            self.parsed_bytes += size
        self._size += size
        if self._size > self._capacity:
            self._old, self._young, self._size = self._young, {}, 0
        self._young[key] = message
        return message


def read_request(endpoint: Endpoint, body: bytes, cache: MessageCache) -> Request:
    """Raises NotJSON, with the reason, if the body is not a JSON object in UTF-8."""
    name = _HISTORY_FIELD.get(endpoint)
    stem = cache.stems.take(body) if name and len(body) > SHORTEST else NO_STEM
    fields, slices, stem = _slices(body, name, stem)
    history = stem.messages + cache.read_all(slices)
    stem = _grown(stem, body, slices, history)
    if len(stem.prefix) >= SHORTEST:
        cache.stems.put(stem)
    digest = stem.digest.copy()
    digest.update(memoryview(body)[len(stem.prefix) :])

    # A bare string is a message too: Responses `instructions` and `input`, and a legacy `prompt`.
    if endpoint == "responses" and _starts(fields.get("instructions"), b'"'):
        history.insert(0, cache.read(bytes(fields.pop("instructions")), "system"))
    prompt = name or _PROMPT_FIELD.get(endpoint, "")
    if endpoint != "embeddings" and _starts(fields.get(prompt), b'"'):
        history.append(cache.read(bytes(fields[prompt])))
    fields.pop(prompt, None)
    tools = cache.read(bytes(fields.pop("tools")), TOOLS_ROLE) if _starts(fields.get("tools"), b"[") else None
    params = {key: loads(bytes(raw)) for key, raw in fields.items()}
    model = as_text(params.pop("model", None))
    return Request(
        model=model, params=params, messages=tuple(history), tools=tools, sha256=digest.hexdigest()
    )


def _slices(body: bytes, name: str | None, stem: Stem) -> tuple[dict[str, Raw], list[bytes], Stem]:
    """The body's fields, the messages in the field `name` that follow the stem, and the stem if it fits."""
    if stem is NO_STEM:
        fields = _fields(body)
        return fields, _elements(fields[name]) if name and _starts(fields.get(name), b"[") else [], stem
    # A marker stands in for the stem's messages. That it comes out first proves that they do.
    shortened = b"".join([body[: stem.span.start], _STEM_MARKER, b",", body[len(stem.prefix) :]])
    with suppress(NotJSON):
        fields, slices, _ = _slices(shortened, name, NO_STEM)
        if slices[:1] == [_STEM_MARKER]:
            return fields, slices[1:], stem
    return _slices(body, name, NO_STEM)


def _grown(stem: Stem, body: bytes, slices: list[bytes], history: list[Message]) -> Stem:
    """The stem of this body."""
    known = len(stem.prefix)
    found = locate(body, slices, known) if len(slices) > 1 and len(body) > SHORTEST else None
    if found is None or (known and (found.start, found.separator) != (known, stem.span.separator)):
        return stem
    prefix = memoryview(body)[: found.end - len(slices[-1])]
    digest = stem.digest.copy()
    digest.update(prefix[known:])
    span = Span(stem.span.start or found.start, found.end, found.separator)
    return Stem(body, prefix, span, history[:-1], digest)


def _starts(raw: Raw | None, opener: bytes) -> bool:
    return raw is not None and memoryview(raw)[:1] == opener


def _fields(body: bytes) -> dict[str, Raw]:
    try:
        if not body.isascii():
            body.decode()
        return _object_slices(body)
    except UnicodeDecodeError:
        raise NotJSON("not UTF-8") from None
    except RecursionError:
        raise TooDeep from None
    except ValueError:
        if not isinstance(loads(body), dict):
            raise NotJSON("not a JSON object") from None
        if b"\0" in body:
            raise NotJSON("not UTF-8") from None
        slices = _lenient_slices(body)
        return {loads(key): Raw(value) for key, value in zip(slices, slices, strict=True)}


def _elements(array: Raw) -> list[bytes]:
    try:
        return list(map(bytes, _array_slices(array)))
    except ValueError:
        return list(_lenient_slices(bytes(array)))


def _lenient_slices(container: bytes) -> Iterator[bytes]:
    """The keys and values in an object or array that only the standard parser accepts."""
    text = container.decode("utf-8-sig").strip()
    scan = json.JSONDecoder().raw_decode
    end = 1
    while (gap := _PUNCTUATION.match(text, end)) and gap.end() < len(text) - 1:
        _, end = scan(text, gap.end())
        yield text[gap.end() : end].encode()
