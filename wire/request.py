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
from tapeduck.wire.frame import HistorySpan, locate
from tapeduck.wire.jsontext import NotJSON, TooDeep, as_text, loads
from tapeduck.wire.messages import TOOLS_ROLE, read_message, read_tools
from tapeduck.wire.prefix_cache import NO_PREFIX, SHORTEST, KnownPrefix, PrefixCache

_HISTORY_FIELD = {"chat": "messages", "responses": "input"}
_PROMPT_FIELD = {"completions": "prompt", "embeddings": "input"}

_object_slices = Decoder(dict[str, Raw]).decode
_array_slices = Decoder(list[Raw]).decode
_PREFIX_MARKER = b'"%s"' % os.urandom(16).hex().encode()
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
        self.prefixes = PrefixCache()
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
    prefix = cache.prefixes.take(body) if name and len(body) > SHORTEST else NO_PREFIX
    fields, slices, prefix = _slices(body, name, prefix)
    history = prefix.messages + cache.read_all(slices)
    prefix = _grown(prefix, body, slices, history)
    if len(prefix.data) >= SHORTEST:
        cache.prefixes.put(prefix)
    digest = prefix.digest.copy()
    digest.update(memoryview(body)[len(prefix.data) :])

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


def _slices(
    body: bytes, name: str | None, prefix: KnownPrefix
) -> tuple[dict[str, Raw], list[bytes], KnownPrefix]:
    """The body's fields, the messages of `name` that follow the prefix, and the prefix if it fits."""
    if prefix is NO_PREFIX:
        fields = _fields(body)
        return fields, _elements(fields[name]) if name and _starts(fields.get(name), b"[") else [], prefix
    # Parse with a marker in place of the known messages. If the marker is then the first item of the
    # history, those bytes really were the start of the history, and not of some other field.
    shortened = b"".join([body[: prefix.span.start], _PREFIX_MARKER, b",", body[len(prefix.data) :]])
    with suppress(NotJSON):
        fields, slices, _ = _slices(shortened, name, NO_PREFIX)
        if slices[:1] == [_PREFIX_MARKER]:
            return fields, slices[1:], prefix
    return _slices(body, name, NO_PREFIX)


def _grown(prefix: KnownPrefix, body: bytes, slices: list[bytes], history: list[Message]) -> KnownPrefix:
    """The prefix of this body."""
    known = len(prefix.data)
    found = locate(body, slices, known) if len(slices) > 1 and len(body) > SHORTEST else None
    if found is None or (known and (found.start, found.separator) != (known, prefix.span.separator)):
        return prefix
    data = memoryview(body)[: found.end - len(slices[-1])]
    digest = prefix.digest.copy()
    digest.update(data[known:])
    span = HistorySpan(prefix.span.start or found.start, found.end, found.separator)
    return KnownPrefix(body, data, span, history[:-1], digest)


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
