"""Reading a request body, without parsing again the messages that a conversation has sent before."""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from tapeduck.store.records import Endpoint, Message
from tapeduck.store.wire.jsontext import NotJSON, TooDeep, as_text, loads
from tapeduck.store.wire.messages import TOOLS_ROLE, read_message, read_tools

_HISTORY_FIELD = {"chat": "messages", "responses": "input"}
_PROMPT_FIELD = {"completions": "prompt", "embeddings": "input"}

_object_slices = Decoder(dict[str, Raw]).decode
_array_slices = Decoder(list[Raw]).decode
_PUNCTUATION = re.compile(r"[\s,:]*")


class Request(Struct, frozen=True, kw_only=True):
    model: str | None = None
    params: dict[str, Any] | None = None
    """Every field but the model, the tools and the prompt or messages."""
    messages: tuple[Message, ...] = ()
    tools: Message | None = None


class MessageCache:
    """Messages by their bytes. Two generations bound its size at no cost to a hit."""

    def __init__(self, capacity: int = 16 << 20) -> None:
        self._capacity = capacity
        self._size = 0
        self._young: dict[bytes, Message] = {}
        self._old: dict[bytes, Message] = {}

    def read_all(self, slices: list[bytes]) -> list[Message]:
        known = self._young.get
        return [known(raw) or self.read(raw) for raw in slices]

    def read(self, raw: bytes, role: str | None = None) -> Message:
        key = raw if role is None else role.encode() + raw
        if message := self._young.get(key):
            return message
        message = self._old.get(key)
        if message is None:
            message = read_tools(raw) if role == TOOLS_ROLE else read_message(raw, role or "user")
        self._size += 2 * len(raw) + 400
        if self._size > self._capacity:
            self._old, self._young, self._size = self._young, {}, 0
        self._young[key] = message
        return message


def read_request(endpoint: Endpoint, body: bytes, cache: MessageCache) -> Request:
    """Raises NotJSON, with the reason, if the body is not a JSON object in UTF-8."""
    fields = _fields(body)
    messages: list[Message] = []
    tools = None
    if endpoint == "responses" and _starts(fields.get("instructions"), b'"'):
        messages.append(cache.read(bytes(fields.pop("instructions")), "system"))
    if history := _HISTORY_FIELD.get(endpoint):
        if _starts(fields.get(history), b"["):
            messages += cache.read_all(_elements(fields.pop(history)))
        elif _starts(fields.get(history), b'"'):
            messages.append(cache.read(bytes(fields.pop(history))))
        if _starts(fields.get("tools"), b"["):
            tools = cache.read(bytes(fields.pop("tools")), TOOLS_ROLE)
    elif endpoint in _PROMPT_FIELD:
        prompt = fields.pop(_PROMPT_FIELD[endpoint], None)
        if endpoint == "completions" and prompt is not None and _starts(prompt, b'"'):
            messages.append(cache.read(bytes(prompt)))
    params = {name: loads(bytes(raw)) for name, raw in fields.items()}
    model = as_text(params.pop("model", None))
    return Request(model=model, params=params, messages=tuple(messages), tools=tools)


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
