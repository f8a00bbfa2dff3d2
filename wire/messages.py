"""What a message says and means, in chat and Responses alike.

Two messages mean the same if their role, text, attachments and tool calls do. Key order, null
fields, surrounding white space, content as parts, reasoning and tool-call ids make no difference:
apps change all of these when they send a reply back.

The first digit of a message's hash is its voice, and the rest is what it says. So a history can be
checked from its hashes alone.
"""

import re
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from tapeduck.store.records import Message, ToolCall
from tapeduck.wire.jsontext import (
    NotJSON,
    as_object,
    as_objects,
    as_text,
    canonical,
    clean,
    loads,
    parse,
    to_column,
)

TOOLS_ROLE = "tools"
TEXT_PARTS = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text"})
REASONING_PARTS = frozenset({"thinking", "reasoning", "redacted_thinking"})
TOOL_CALL_ITEMS = frozenset({"function_call", "custom_tool_call"})

SILENT, SYSTEM, USER, REPLY, TOOL_CALL, RESULT, UNKNOWN = "0123456"
"""The voices. Reasoning, hosted-tool items and empty replies are silent: apps may leave them out."""

_VOICES = {"system": SYSTEM, "developer": SYSTEM, "user": USER, "tool": RESULT, "function": RESULT}
_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)


def read_message(raw: bytes, role: str = "user") -> Message:
    """The message in a slice of a request. `role` is for a bare string, such as Responses `instructions`."""
    value, strict = parse(raw)
    bare = not isinstance(value, dict)
    item = {"role": role, "content": value} if bare else value
    text, attachments = content_of(item)
    calls = tool_calls_of(item)
    is_result = role_of(item) == "tool"
    return Message(
        role=role_of(item),
        kind=as_text(item.get("type")) or "message",
        hash=_meaning(item, text, attachments, calls),
        digest=blake2b(raw, digest_size=16, person=role.encode() if bare else b"").digest(),
        chars=len(text or "") + sum(len(call.arguments or "") for call in calls),
        media=len(attachments),
        tool_call_ids=tuple(call.id or "" for call in calls),
        answers=as_text(item.get("tool_call_id") or item.get("call_id")) if is_result else None,
        raw=raw,
        text=text,
        plain=strict and isinstance(item.get("content"), str),
        repaired=None if strict else to_column(item),
    )


def read_tools(raw: bytes) -> Message:
    """A request's tool list, in the form in which it is stored."""
    return Message(
        role=TOOLS_ROLE,
        kind=TOOLS_ROLE,
        hash=blake2b(canonical(loads(raw)), digest_size=16).hexdigest(),
        digest=blake2b(raw, digest_size=16, person=TOOLS_ROLE.encode()).digest(),
        chars=len(raw),
        raw=raw,
    )


def message_value(message: Message) -> dict[str, Any] | None:
    """The message as a JSON object, or None if its text was not kept."""
    if message.raw is None:
        return None
    value = loads(message.raw)
    return value if isinstance(value, dict) else {"role": message.role, "content": value}


def without_text(message: Message) -> Message:
    """What the `metadata` tier keeps. The longer digest keeps it apart from the whole message."""
    if message.raw is None:
        return message
    return replace(message, digest=message.digest + b"\0", raw=None, text=None, plain=False, repaired=None)


def meaning_hash(item: dict[str, Any]) -> str:
    """The `hash` that this message or item has in a request."""
    return _meaning(item, *content_of(item), tool_calls_of(item))


def reply_hash(text: str | None, calls: Sequence[ToolCall] = ()) -> str:
    """The `hash` of an assistant message with this text and these tool calls."""
    return _meaning({"role": "assistant"}, text, [], calls)


def role_of(item: dict[str, Any]) -> str:
    if role := as_text(item.get("role")):
        return role
    kind = as_text(item.get("type"))
    if kind is None:
        return "unknown"
    return "tool" if kind.endswith(("_output", "_response")) else "assistant"


def content_of(item: dict[str, Any]) -> tuple[str | None, list[Any]]:
    """A message's text, and its other parts. Reasoning is in neither."""
    content = item.get("content", item.get("output"))
    if isinstance(content, str):
        return clean(content), []
    if content is None or item.get("type") == "reasoning":
        return as_text(item.get("refusal")), []
    texts, attachments = [], []
    for part in content if isinstance(content, list) else [content]:
        kind = as_text(as_object(part).get("type"))
        if isinstance(part, str):
            texts.append(part)
        elif kind in TEXT_PARTS or kind == "refusal":
            texts.append(as_text(part.get("text") or part.get("refusal")) or "")
        elif kind is None:
            texts.append(to_column(part))
        elif kind not in REASONING_PARTS:
            attachments.append({k: v for k, v in part.items() if v is not None and k != "cache_control"})
    return (clean("\n".join(texts)) if texts else None), attachments


def tool_calls_of(item: dict[str, Any]) -> list[ToolCall]:
    """The calls that a chat message or Responses item makes to the app's own tools."""
    if as_text(item.get("type")) in TOOL_CALL_ITEMS:
        return [_tool_call(item.get("call_id"), item)]
    if calls := item.get("tool_calls"):
        return [_tool_call(c.get("id"), c.get("function") or c.get("custom")) for c in as_objects(calls)]
    legacy = item.get("function_call")
    return [_tool_call(None, legacy)] if legacy else []


def strip_thinking(text: str) -> str:
    """The text without a leading `<think>` block."""
    return _THINKING.sub("", text) if "<think>" in text else text


def _tool_call(call_id: Any, function: Any) -> ToolCall:
    function = as_object(function)
    arguments = function.get("arguments", function.get("input"))
    if arguments is not None:
        arguments = clean(arguments) if isinstance(arguments, str) else to_column(arguments)
    return ToolCall(as_text(call_id), as_text(function.get("name")), arguments)


def _meaning(
    item: dict[str, Any], text: str | None, attachments: list[Any], calls: Sequence[ToolCall]
) -> str:
    role, kind = role_of(item), as_text(item.get("type")) or "message"
    text = strip_thinking(text or "") if role == "assistant" else text or ""
    facts: list[Any] = [text.strip(), attachments]
    facts += [[call.name, _arguments(call.arguments)] for call in calls]
    voice = _VOICES.get(role, UNKNOWN)
    if kind != "message" and role != "tool" and not calls:
        # Reasoning and hosted-tool items say nothing that we can read; their id tells them apart.
        facts += [kind, item.get("id") or item.get("encrypted_content")]
        voice = SILENT
    elif role == "assistant":
        voice = TOOL_CALL if calls else REPLY if any(facts) else SILENT
    return voice + blake2b(canonical(facts), digest_size=16).hexdigest()[1:]


def _arguments(text: str | None) -> Any:
    try:
        return loads(text or "{}")
    except NotJSON:
        return text
