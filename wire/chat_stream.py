"""Folding the chunks of a chat or legacy completion into the object that a plain call returns."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from tapeduck.wire.jsontext import as_count, as_object, as_objects, as_text, to_column
from tapeduck.wire.messages import REASONING_PARTS, content_of

REASONING_FIELDS = ("reasoning_content", "reasoning")
_TEXT_FIELDS = ("content", "refusal", *REASONING_FIELDS)
_FIRST_WINS = ("id", "model", "created")


def split_parts(content: list[Any]) -> tuple[str, str]:
    """The reply and the reasoning in a `content` that is a list of parts."""
    thoughts = [
        content_of({"content": part.get("thinking") or part.get("text")})[0] or ""
        for part in as_objects(content)
        if as_text(part.get("type")) in REASONING_PARTS
    ]
    return content_of({"content": content})[0] or "", "".join(thoughts)


class _TextDelta(Struct, forbid_unknown_fields=True, gc=False):
    content: str


class _TextChoice(Struct, gc=False):
    delta: _TextDelta
    index: Literal[0] = 0
    finish_reason: None = None


class _TextChunk(Struct, gc=False):
    choices: tuple[_TextChoice]
    usage: None = None
    error: None = None


_read_text_chunk = Decoder(_TextChunk).decode


class ChatStream:
    def __init__(self) -> None:
        self._top: dict[str, Any] = {}
        self._choices: dict[int, _Choice] = {}
        self._reply: list[str] | None = None

    @property
    def finished(self) -> bool:
        return bool(self._choices) and all(choice.finish_reason for choice in self._choices.values())

    def add_text(self, data: bytes) -> bool:
        """A short cut for the chunks in mid-reply that only add text. Returns False for any other."""
        if self._reply is None:
            return False
        try:
            self._reply.append(_read_text_chunk(data).choices[0].delta.content)
        except (ValueError, RecursionError):
            return False
        return True

    def add(self, chunk: dict[str, Any]) -> bool:
        """Returns whether the chunk held a token."""
        has_token = False
        for name, value in chunk.items():
            if name == "choices":
                for choice in as_objects(value):
                    index = as_count(choice.get("index")) or 0
                    if index not in self._choices:
                        self._choices[index] = _Choice()
                    has_token |= self._choices[index].add(choice)
            elif value and not (name in _FIRST_WINS and name in self._top):
                self._top[name] = value
        if has_token and "id" in self._top and "model" in self._top and 0 in self._choices:
            self._reply = self._choices[0].texts.get("content")
        return has_token

    def result(self) -> dict[str, Any]:
        choices = [{"index": index, **choice.result()} for index, choice in sorted(self._choices.items())]
        legacy = any("text" in choice for choice in choices)
        return {**self._top, "object": "text_completion" if legacy else "chat.completion", "choices": choices}


class _Choice:
    def __init__(self) -> None:
        self.finish_reason: Any = None
        self.texts: dict[str, list[str]] = {}
        self._calls: list[_ToolCall] = []
        self._by_index: dict[int, _ToolCall] = {}
        self._legacy_call: _ToolCall | None = None

    def add(self, choice: dict[str, Any]) -> bool:
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = choice.get("delta")
        if not isinstance(delta, dict):
            return self._append("text", choice.get("text"))
        has_token = False
        for name, value in delta.items():
            if name == "content" and isinstance(value, list):
                text, thought = split_parts(value)
                has_token |= self._append(name, text) | self._append("reasoning_content", thought or None)
            elif name in _TEXT_FIELDS:
                has_token |= self._append(name, value)
            elif name == "tool_calls":
                for part in as_objects(value):
                    self._call_for(part).add(part)
                    has_token = True
            elif name == "function_call" and value:
                self._legacy_call = self._legacy_call or _ToolCall()
                self._legacy_call.add({"function": value})
                has_token = True
        return has_token

    def result(self) -> dict[str, Any]:
        texts = {name: "".join(parts) for name, parts in self.texts.items()}
        if "text" in texts:
            return {"text": texts["text"], "finish_reason": self.finish_reason}
        message: dict[str, Any] = {"role": "assistant", "content": None, **texts}
        if self._calls:
            message["tool_calls"] = [call.result() for call in self._calls]
        if self._legacy_call:
            message["function_call"] = self._legacy_call.result()["function"]
        return {"message": message, "finish_reason": self.finish_reason}

    def _append(self, name: str, text: Any) -> bool:
        if not isinstance(text, str):
            return False
        self.texts.setdefault(name, []).append(text)
        return bool(text)

    def _call_for(self, part: dict[str, Any]) -> "_ToolCall":
        """Gateways omit the index, or give every call the same one; a few reuse an id instead."""
        call_id, index = as_text(part.get("id")), as_count(part.get("index"))
        last = self._calls[-1] if self._calls else None
        call = last if index is None else self._by_index.get(index)
        if call and call_id and call.id not in (None, call_id):
            call = next((known for known in self._calls if known.id == call_id), None)
        if call is None and not (call_id or _function(part).get("name")):
            call = last
        if call is None:
            call = _ToolCall()
            self._calls.append(call)
        if index is not None:
            self._by_index[index] = call
        return call


class _ToolCall:
    def __init__(self) -> None:
        self.id: str | None = None
        self._name: str | None = None
        self._custom = False
        self._arguments: list[str] = []

    def add(self, part: dict[str, Any]) -> None:
        function = _function(part)
        self.id = self.id or as_text(part.get("id"))
        self._name = self._name or as_text(function.get("name"))
        self._custom |= bool(part.get("custom"))
        arguments = function.get("arguments", function.get("input"))
        if arguments is not None:
            self._arguments.append(arguments if isinstance(arguments, str) else to_column(arguments))

    def result(self) -> dict[str, Any]:
        kind, field = ("custom", "input") if self._custom else ("function", "arguments")
        return {"id": self.id, "type": kind, kind: {"name": self._name, field: "".join(self._arguments)}}


def _function(part: dict[str, Any]) -> dict[str, Any]:
    return as_object(part.get("function") or part.get("custom"))
