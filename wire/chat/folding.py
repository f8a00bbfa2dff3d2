"""Folding the chunks of a chat or legacy completion into the object that a plain call returns."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from tapeduck.wire.jsontext import Json, as_count, as_object, as_objects, as_text, omit, to_column
from tapeduck.wire.message import Reasoning, Text
from tapeduck.wire.openai_forms import REASONING_FIELDS, read_content
from tapeduck.wire.protocol import StreamFolder

_TEXT_FIELDS = ("content", "refusal", *REASONING_FIELDS)
_FRAGMENTS = ("transcript", "data", "text", "summary")
_FIRST_WINS = ("id", "model", "created")


class _TextDelta(Struct, forbid_unknown_fields=True, gc=False):
    content: str


class _TextChoice(Struct, gc=False):
    delta: _TextDelta
    index: Literal[0] = 0
    finish_reason: None = None
    logprobs: None = None
    usage: None = None


class _TextChunk(Struct, gc=False):
    choices: tuple[_TextChoice]
    usage: None = None
    error: None = None


_read_text_chunk = Decoder(_TextChunk).decode


class ChatFolder(StreamFolder):
    def __init__(self) -> None:
        self._top: Json = {}
        self._choices: dict[int, _Choice] = {}
        self._reply: list[str] | None = None

    def add_text(self, data: bytes) -> bool:
        if self._reply is None:
            return False
        try:
            self._reply.append(_read_text_chunk(data).choices[0].delta.content)
        except (ValueError, RecursionError):
            return False
        return True

    def add(self, event: Json) -> bool:
        has_token = False
        for name, value in event.items():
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
        self.finished = bool(self._choices) and all(choice.finish_reason for choice in self._choices.values())
        return has_token

    def result(self) -> Json:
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
        self._of_choice: Json = {}
        self._of_message: Json = {}
        """The fields that no line below reads, such as audio, citations and a provider's own."""

    def add(self, choice: Json) -> bool:
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        _merge(self._of_choice, omit(choice, "index", "delta", "text", "message", "finish_reason"))
        delta = choice.get("delta")
        if not isinstance(delta, dict):
            return self._append("text", choice.get("text"))
        has_token = False
        for name, value in delta.items():
            if name == "content" and isinstance(value, list):
                has_token |= self._add_parts(value)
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
            elif name != "role":
                _merge(self._of_message, {name: value})
                has_token |= name == "audio" and bool(value)
        return has_token

    def result(self) -> Json:
        texts = {name: "".join(parts) for name, parts in self.texts.items()}
        ending = {**self._of_choice, "finish_reason": self.finish_reason}
        if "text" in texts:
            return {"text": texts["text"], **ending}
        message: Json = {"role": "assistant", "content": None, **self._of_message, **texts}
        if others := self._of_message.get("content"):
            message["content"] = [{"type": "text", "text": texts.get("content", "")}, *others]
        if self._calls:
            message["tool_calls"] = [call.result() for call in self._calls]
        if self._legacy_call:
            message["function_call"] = self._legacy_call.result()["function"]
        return {"message": message, **ending}

    def _add_parts(self, content: list[Any]) -> bool:
        has_token = False
        for part in read_content(content):
            if isinstance(part, Text | Reasoning):
                has_token |= self._append(
                    "content" if isinstance(part, Text) else "reasoning_content", part.text
                )
            else:
                _merge(self._of_message, {"content": [part.raw]})
        return has_token

    def _append(self, name: str, text: Any) -> bool:
        if not isinstance(text, str):
            return False
        self.texts.setdefault(name, []).append(text)
        return bool(text)

    def _call_for(self, part: Json) -> "_ToolCall":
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
        self._others: Json = {}

    def add(self, part: Json) -> None:
        function = _function(part)
        self.id = self.id or as_text(part.get("id"))
        self._name = self._name or as_text(function.get("name"))
        _merge(self._others, omit(part, "index", "id", "type", "function", "custom"))
        self._custom |= bool(part.get("custom"))
        arguments = function.get("arguments", function.get("input"))
        if arguments is not None:
            self._arguments.append(arguments if isinstance(arguments, str) else to_column(arguments))

    def result(self) -> Json:
        kind, field = ("custom", "input") if self._custom else ("function", "arguments")
        made = {"name": self._name, field: "".join(self._arguments)}
        return {"id": self.id, "type": kind, kind: made, **self._others}


def _function(part: Json) -> Json:
    return as_object(part.get("function") or part.get("custom"))


def _merge(whole: Json, delta: Json) -> None:
    """Text fragments and lists grow, and any other value is replaced."""
    for name, new in delta.items():
        old = whole.get(name)
        if isinstance(old, dict) and isinstance(new, dict) and name != "usage":
            _merge(old, new)
        elif isinstance(old, list) and isinstance(new, list):
            for item in new:
                if old and _continues(old[-1], item):
                    _merge(old[-1], item)
                else:
                    old.append(item)
        elif isinstance(old, str) and isinstance(new, str) and name in _FRAGMENTS:
            whole[name] = old + new
        elif new is not None:
            whole[name] = new


def _continues(last: Any, item: Any) -> bool:
    old, new = as_object(last), as_object(item)
    return "index" in new and all(old.get(key) == new.get(key) for key in ("index", "type"))
