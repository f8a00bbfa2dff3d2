"""A message in any protocol: a role and typed parts.

Each keeps the JSON that it was read from in `raw`, which is empty in one that was built by hand. What no
reader knows becomes `Opaque`, so that it is still shown, searched and compared.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from typing import Any, Literal

from msgspec import Struct

from tapeduck.wire.jsontext import Json, to_column

Speaker = Literal["system", "user", "assistant", "tool", "unknown"]
ToolKind = Literal["function", "custom", "builtin", "hosted"]
"""The app defines and runs a `function` (JSON input) or a `custom` tool (text input). It also runs a
`builtin` one, such as a shell, which the provider defines. The provider runs a `hosted` one."""

COMPACTION = "compaction"
"""The type of the item or block in which a provider sums up all that came before it."""

_SPEAKERS: dict[str, Speaker] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_THINKING = re.compile(r"\s*<think>.*?(?:</think>|\Z)", re.DOTALL)


class Text(Struct, frozen=True, gc=False):
    text: str
    raw: Json = {}
    is_refusal: bool = False
    is_resent: bool = True
    """False for what apps do not send back with the message, such as the transcript of its audio."""


class Reasoning(Struct, frozen=True, gc=False):
    text: str | None
    """None where the provider gives it only encrypted."""
    raw: Json = {}


class Media(Struct, frozen=True, gc=False):
    """An attachment. It has one of `data`, `url` and `file_id`."""

    kind: Literal["image", "audio", "file"]
    raw: Json = {}
    media_type: str | None = None
    data: str | None = None
    """In base64."""
    url: str | None = None
    file_id: str | None = None
    name: str | None = None
    detail: str | None = None

    @property
    def size(self) -> int | None:
        return None if self.data is None else len(self.data.rstrip("=")) * 3 // 4


class Opaque(Struct, frozen=True, gc=False):
    """A part or item of a type that no reader knows."""

    raw: Json

    @property
    def kind(self) -> str:
        """A part with no type may have one key, which says what it is."""
        return str(self.raw.get("type") or (next(iter(self.raw)) if len(self.raw) == 1 else "unknown"))


class Reference(Struct, frozen=True, gc=False):
    """Stands for an item of an earlier reply, which the provider has stored."""

    id: str | None
    raw: Json = {}


class ToolUse(Struct, frozen=True, gc=False):
    id: str | None
    name: str | None
    arguments: str | None
    """As the model wrote them, which need not be valid JSON."""
    raw: Json = {}
    kind: ToolKind = "function"
    namespace: str | None = None


class ToolResult(Struct, frozen=True, gc=False):
    id: str | None
    """Of the tool use that it answers."""
    parts: tuple["Part", ...]
    raw: Json = {}
    is_error: bool = False
    is_hosted: bool = False


Part = Text | Reasoning | Media | Opaque | Reference | ToolUse | ToolResult


class ToolCall(Struct, frozen=True, gc=False):
    """A tool use in a reply, as the archive keeps it."""

    id: str | None
    name: str | None
    arguments: str | None
    kind: ToolKind = "function"
    namespace: str | None = None
    output: str | None = None
    """What the tool gave, if the reply holds that too."""

    @property
    def is_own(self) -> bool:
        """Whether the app defines the tool."""
        return self.kind in ("function", "custom")

    @property
    def full_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name or "?"


class Message(Struct, frozen=True, gc=False):
    role: str
    """As sent, but Gemini's `model` is `assistant`. An item without one gets `assistant` or `tool`."""
    parts: tuple[Part, ...]
    raw: Json = {}
    kind: str = "message"
    """The type of an item that is no plain message, such as `function_call` or `reasoning`."""
    id: str | None = None
    phase: str | None = None
    """`commentary` or `final_answer`, where the model says which."""
    joiner: str = "\n"
    """What stands between its texts."""

    @classmethod
    def of(cls, role: str, text: str) -> "Message":
        return cls(role, (Text(text),))

    @property
    def speaker(self) -> Speaker:
        """One protocol sends tool results in a role of their own, and another in the user's."""
        return "tool" if self.results else _SPEAKERS.get(self.role, "unknown")

    @property
    def results(self) -> list[ToolResult]:
        """Of the tools that the app ran."""
        return [part for part in self.parts if type(part) is ToolResult and not part.is_hosted]

    @property
    def own_tool_uses(self) -> list[ToolUse]:
        """Of the tools that the app defines."""
        return [p for p in self.parts if type(p) is ToolUse and p.kind in ("function", "custom")]

    @property
    def content(self) -> list[Part]:
        """Its parts, with the parts of each of `results` in that result's place."""
        flat: list[Part] = []
        for part in self.parts:
            flat += part.parts if type(part) is ToolResult and not part.is_hosted else (part,)
        return flat

    @property
    def readable_parts(self) -> list[Part]:
        """Its parts, with each run of texts as one."""
        parts: list[Part] = []
        for part in self.parts:
            last = parts[-1] if parts else None
            if type(part) is Text and type(last) is Text and part.is_refusal == last.is_refusal:
                parts[-1] = Text(last.text + self.joiner + part.text, is_refusal=part.is_refusal)
            else:
                parts.append(part)
        return parts

    @property
    def text(self) -> str | None:
        texts = [part.text for part in self.content if type(part) is Text and part.is_resent]
        return self.joiner.join(texts) if texts else None

    @property
    def only_text(self) -> str | None:
        """Its text, if it is a plain message with that one part."""
        part = self.parts[0] if len(self.parts) == 1 and self.kind == "message" else None
        return part.text if type(part) is Text and part.is_resent else None

    @property
    def attachments(self) -> list[Media | Opaque]:
        return [p for p in self.content if isinstance(p, Media | Opaque) and p.raw is not self.raw]

    @property
    def is_compaction(self) -> bool:
        return any(type(part) is Opaque and part.kind == COMPACTION for part in self.parts)

    def edited(self, edit: Callable[[Part], Json | None]) -> Json | None:
        """Its JSON, with that of each part replaced by what `edit` gives. None removes the part."""
        new = {id(part.raw): edit(part) for part in self.parts if part.raw}
        edited: Json | None = _replaced(self.raw, new)
        return edited


def _replaced(value: Any, new: dict[int, Json | None]) -> Any:
    value = new.get(id(value), value)
    if isinstance(value, list):
        return [_replaced(item, new) for item in value if new.get(id(item), True) is not None]
    return {name: _replaced(item, new) for name, item in value.items()} if isinstance(value, dict) else value


def every_part(parts: Iterable[Part]) -> Iterator[Part]:
    """The parts, and those inside each tool result."""
    for part in parts:
        yield part
        if isinstance(part, ToolResult):
            yield from every_part(part.parts)


def as_plain_text(part: Part) -> str:
    """The part for a reader or a search. An attachment is told from another by the hash of its bytes."""
    match part:
        case Text() | Reasoning():
            return part.text or ""
        case ToolUse():
            return f"{part.namespace + '.' if part.namespace else ''}{part.name}({part.arguments or ''})"
        case ToolResult():
            return "\n".join(map(as_plain_text, part.parts))
        case Media(data=str(data)):
            digest = blake2b(data.encode(errors="replace"), digest_size=4).hexdigest()
            facts = [part.media_type or part.kind, part.name, f"{part.size:,} bytes", digest]
            return f"[{', '.join(filter(None, facts))}]"
        case Media():
            return f"[{', '.join(filter(None, [part.kind, part.name, part.url or part.file_id]))}]"
        case Reference():
            return f"[the stored item {part.id}]"
    return to_column(part.raw)


def strip_thinking(text: str) -> str:
    """The text without a leading `<think>` block."""
    return text[thinking.end() :] if (thinking := _THINKING.match(text)) else text
