"""A message's parts as blocks to be read, so that the page, `show` and `diff` say the same. Pure.

What a block is stands in its `kind`, apart from its text. So no recorded text can pass for a tool call.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tapeduck.wire.jsontext import NotJSON, as_text, loads
from tapeduck.wire.message import (
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolUse,
    as_plain_text,
    strip_thinking,
)

BlockKind = Literal["text", "refusal", "reasoning", "call", "result", "media", "other"]
ToolUses = Mapping[str | None, ToolUse | ToolCall]
"""By their ids."""

_ESCAPE = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}|\\.", re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    kind: BlockKind
    label: str
    text: str
    tool: str | None = None
    """The name of the tool that it calls, or whose result it is."""
    tool_call_id: str | None = None
    arguments: str | None = None
    """For a result, those of the call that it answers."""
    is_error: bool = False
    media: Media | None = None


def blocks_of(message: Message, uses: ToolUses) -> list[Block]:
    """`uses` are the earlier tool calls that its results may answer."""
    known = {**uses, **tool_uses([message])}
    blocks = [block for part in message.readable_parts for block in _blocks(part, known)]
    # The old `function` role has no ids: the result itself names its tool.
    name = as_text(message.raw.get("name"))
    return [replace(b, tool=name) if b.kind == "result" and not b.tool else b for b in blocks]


def tool_uses(messages: Iterable[Message]) -> dict[str | None, ToolUse | ToolCall]:
    """Some models use an id again, and then the latest call is meant."""
    return {p.id: p for message in messages for p in message.parts if isinstance(p, ToolUse) and p.id}


def spelled_out(text: str) -> str:
    """JSON with its letters spelled out, and all else as it was written. Other text is left alone."""
    if "\\u" not in text:
        return text
    try:
        loads(text)
    except NotJSON:
        return text
    return _ESCAPE.sub(_letter, text)


def message_text(*messages: Message | None) -> str | None:
    """What messages say, with their tool calls written out. Reasoning is left out: no later turn reads it."""
    lines = (_said(block, message) for message in filter(None, messages) for block in blocks_of(message, {}))
    return "\n".join(filter(None, lines)) if any(messages) else None


def _said(block: Block, message: Message) -> str:
    match block.kind:
        case "reasoning":
            return ""
        case "call":
            return f"→ {block.tool}({block.text})"
        case "text" if message.speaker == "assistant":
            return strip_thinking(block.text)
    return block.text


def _letter(escape: re.Match[str]) -> str:
    letter: str = json.loads(f'"{escape[0]}"') if escape[0][1] == "u" else ""
    return letter if letter and letter.isprintable() and letter not in '"\\' else escape[0]


def _blocks(part: Part, uses: ToolUses) -> Iterator[Block]:
    match part:
        case Text() if part.text:
            kind: BlockKind = "refusal" if part.is_refusal else "text"
            yield Block(kind, kind, spelled_out(part.text))
        case Text():
            pass
        case Reasoning():
            yield Block("reasoning", "reasoning", part.text or "")
        case ToolUse():
            label = "hosted tool call" if part.kind == "hosted" else "tool call"
            yield Block("call", label, spelled_out(part.arguments or ""), _name(part), part.id)
        case ToolResult():
            yield _result(part, uses.get(part.id))
            yield from (_attachment(inner) for inner in part.parts if isinstance(inner, Media))
        case Media():
            yield _attachment(part)
        case Opaque():
            yield Block("other", part.kind, as_plain_text(part))
        case _:
            yield Block("other", "reference", as_plain_text(part))


def _result(result: ToolResult, use: ToolUse | ToolCall | None) -> Block:
    texts = [spelled_out(as_plain_text(part)) for part in result.parts if not isinstance(part, Media)]
    return Block(
        kind="result",
        label="tool error" if result.is_error else "tool result",
        text="\n".join(texts),
        tool=_name(use) if use else as_text(result.raw.get("name")),
        tool_call_id=result.id,
        arguments=spelled_out(use.arguments or "") if use else None,
        is_error=result.is_error,
    )


def _attachment(media: Media) -> Block:
    return Block("media", media.kind, as_plain_text(media), media=media)


def _name(use: ToolUse | ToolCall) -> str:
    return ".".join(filter(None, [use.namespace, use.name])) or "?"
