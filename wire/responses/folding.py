"""Folding the events of a Responses stream into the object that a plain call returns."""

from tapeduck.wire.jsontext import Json, as_count, as_object, as_objects, as_text, present
from tapeduck.wire.protocol import StreamFolder

FINAL_EVENTS = frozenset({"response.completed", "response.incomplete", "response.failed"})

_DELTA_ITEMS = {
    "response.output_text.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.custom_tool_call_input.delta": "custom_tool_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
}


class ResponsesFolder(StreamFolder):
    def __init__(self) -> None:
        self._response: Json = {}
        self._done: list[Json] = []
        self._open: dict[int, tuple[Json, list[str]]] = {}

    def add(self, event: Json) -> bool:
        kind = as_text(event.get("type")) or ""
        index = as_count(event.get("output_index")) or 0
        if kind.endswith(".delta"):
            delta = event.get("delta")
            if kind in _DELTA_ITEMS and isinstance(delta, str):
                self._open.setdefault(index, ({"type": _DELTA_ITEMS[kind]}, []))[1].append(delta)
            return bool(delta)
        if kind == "response.output_item.added":
            self._open[index] = (as_object(event.get("item")), [])
        elif kind == "response.output_item.done":
            self._open.pop(index, None)
            self._done.append(as_object(event.get("item")))
            return True
        else:
            self._response |= present(as_object(event.get("response")))
        self.finished = self.closed = self.finished or kind in FINAL_EVENTS
        return False

    def result(self) -> Json:
        output = as_objects(self._response.get("output")) if self.finished else []
        partial = [_partial(item, "".join(deltas)) for item, deltas in self._open.values()]
        return {**self._response, "output": output or self._done + partial}


def _partial(item: Json, text: str) -> Json:
    """An item that the stream began and never closed."""
    match item.get("type"):
        case "message":
            return {"role": "assistant", **item, "content": [{"type": "output_text", "text": text}]}
        case "function_call":
            return {**item, "arguments": text}
        case "custom_tool_call":
            return {**item, "input": text}
        case "reasoning":
            return {**item, "summary": [{"type": "summary_text", "text": text}]}
    return item
