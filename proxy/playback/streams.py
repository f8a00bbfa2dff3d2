"""A plain response as the stream that a model would have sent for it."""

import re
from collections.abc import Iterator
from typing import Any

from tapeduck.store.records import Endpoint
from tapeduck.wire import sse
from tapeduck.wire.jsontext import as_object, as_objects, dumps

Event = dict[str, Any]

_WORD = re.compile(r"\s*\S+|\s+")
_ITEM_TEXT = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
_PART_TEXT = {"output_text": "text", "refusal": "refusal"}


def as_stream(endpoint: Endpoint, response: dict[str, Any], *, with_usage: bool) -> list[bytes]:
    """Text comes a word at a time, so that an app's handling of pieces is put to work."""
    if endpoint == "responses":
        events = enumerate(_response_events(response))
        return [
            sse.frame(dumps(event | {"sequence_number": n}), event["type"].encode()) for n, event in events
        ]
    kind = "chat.completion.chunk" if endpoint == "chat" else "text_completion"
    head = {name: value for name, value in response.items() if name != "usage"} | {"object": kind}
    chunks = [
        head | {"choices": [{"index": choice.get("index", index), "finish_reason": None} | piece]}
        for index, choice in enumerate(as_objects(response.get("choices")))
        for piece in _choice_pieces(choice)
    ]
    if with_usage and response.get("usage"):
        chunks.append(head | {"choices": [], "usage": response["usage"]})
    return [*(sse.frame(dumps(chunk)) for chunk in chunks), sse.frame(sse.DONE)]


def _choice_pieces(choice: dict[str, Any]) -> Iterator[Event]:
    ending = {name: value for name, value in choice.items() if name not in ("message", "text")}
    if "message" not in choice:
        yield from ({"text": word} for word in _WORD.findall(str(choice.get("text") or "")))
        yield ending | {"text": ""}
        return
    message = dict(as_object(choice["message"]))
    calls = as_objects(message.pop("tool_calls", None))
    text = message.get("content")
    words = _WORD.findall(text) if isinstance(text, str) else []
    yield {"delta": {"role": "assistant"} | message | ({"content": ""} if words else {})}
    yield from ({"delta": {"content": word}} for word in words)
    yield from ({"delta": {"tool_calls": [call | {"index": index}]}} for index, call in enumerate(calls))
    yield ending | {"delta": {}}


def _response_events(response: dict[str, Any]) -> Iterator[Event]:
    begun: Event = response | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(as_objects(response.get("output"))):
        yield from ({"output_index": index} | event for event in _item_events(item))
    status = response.get("status")
    ending = status if status in ("incomplete", "failed") else "completed"
    yield {"type": f"response.{ending}", "response": response}


def _item_events(item: dict[str, Any]) -> Iterator[Event]:
    added, own = {"type": "response.output_item.added"}, {"item_id": item.get("id")}
    if item.get("type") == "message":
        yield added | {"item": item | {"content": [], "status": "in_progress"}}
        for index, part in enumerate(as_objects(item.get("content"))):
            yield from (own | {"content_index": index} | event for event in _part_events(part))
    elif found := _ITEM_TEXT.get(str(item.get("type"))):
        field, name = found
        yield added | {"item": item | {field: "", "status": "in_progress"}}
        yield own | {"type": f"{name}.delta", "delta": item.get(field)}
        yield own | {"type": f"{name}.done", "name": item.get("name"), field: item.get(field)}
    else:
        yield added | {"item": item}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: dict[str, Any]) -> Iterator[Event]:
    field = _PART_TEXT.get(str(part.get("type")))
    yield {"type": "response.content_part.added", "part": part | ({field: ""} if field else {})}
    if field:
        name, text = f"response.{part['type']}", str(part.get(field) or "")
        yield from ({"type": f"{name}.delta", "delta": word, "logprobs": []} for word in _WORD.findall(text))
        yield {"type": f"{name}.done", field: text, "logprobs": []}
    yield {"type": "response.content_part.done", "part": part}
