"""Folding the events of a Responses stream into the object that a plain call returns."""

from typing import Any

from tapeduck.wire.jsontext import as_count, as_object, as_objects, as_text

FINAL_EVENTS = frozenset({"response.completed", "response.incomplete", "response.failed"})

_DELTA_ITEMS = {
    "response.output_text.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.custom_tool_call_input.delta": "custom_tool_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
}


class ResponsesStream:
    def __init__(self) -> None:
        self.finished = False
        self._response: dict[str, Any] = {}
        self._done: list[dict[str, Any]] = []
        self._open: dict[int, tuple[dict[str, Any], list[str]]] = {}

    def add(self, event: dict[str, Any]) -> bool:
        """Returns whether the event held a token."""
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
        elif kind == "error" or event.get("error"):
            self._response["error"] = event.get("error") or event
        else:
            self._response |= {k: v for k, v in as_object(event.get("response")).items() if v is not None}
        self.finished |= kind in FINAL_EVENTS
        return False

    def result(self) -> dict[str, Any]:
        output = as_objects(self._response.get("output")) if self.finished else []
        partial = [_partial(item, "".join(deltas)) for item, deltas in self._open.values()]
        return {**self._response, "output": output or self._done + partial}


def _partial(item: dict[str, Any], text: str) -> dict[str, Any]:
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
