"""Folding the events of a Messages stream into the object that a plain call returns."""

from collections import defaultdict

from tapeduck.wire.jsontext import Json, NotJSON, as_count, as_object, as_objects, loads, omit, present
from tapeduck.wire.protocol import StreamFolder

_FRAGMENTS = ("text", "thinking", "partial_json")


class AnthropicFolder(StreamFolder):
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._fragments: defaultdict[tuple[int, str], list[str]] = defaultdict(list)

    def add(self, event: Json) -> bool:
        index, delta = as_count(event.get("index")) or 0, as_object(event.get("delta"))
        match event.get("type"):
            case "content_block_delta":
                return self._add_delta(index, delta)
            case "content_block_start":
                self._blocks[index] = block = dict(as_object(event.get("content_block")))
                return "input" in block or bool(block.get("text"))
            case "message_start":
                self._message = dict(as_object(event.get("message")))
                self._blocks = dict(enumerate(as_objects(self._message.get("content"))))
            case "message_delta":
                usage = as_object(self._message.get("usage")) | present(as_object(event.get("usage")))
                self._message |= present(omit(event, "type", "delta")) | delta | {"usage": usage}
                self.finished = bool(self._message.get("stop_reason"))
            case "message_stop":
                self.finished = self.closed = True
        return False

    def result(self) -> Json:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, name), fragments in self._fragments.items():
            block, text = blocks[index], "".join(fragments)
            if name != "partial_json":
                block[name] = f"{block.get(name) or ''}{text}"
            elif text.strip():
                block["input"] = _tool_input(text)
        content = [block for _, block in sorted(blocks.items())]
        return self._message | {"content": content} if self._message or content else {}

    def _add_delta(self, index: int, delta: Json) -> bool:
        block = self._blocks.setdefault(index, {"type": str(delta.get("type")).removesuffix("_delta")})
        has_token = False
        for name, value in present(omit(delta, "type", "estimated_tokens")).items():
            if name in _FRAGMENTS and isinstance(value, str):
                self._fragments[index, name].append(value)
                has_token |= bool(value)
            elif name == "citation":
                block["citations"] = [*as_objects(block.get("citations")), value]
            else:
                block[name] = value
        return has_token


def _tool_input(text: str) -> object:
    """That of a stream which broke off stays the text that had come."""
    try:
        return loads(text)
    except NotJSON:
        return text
