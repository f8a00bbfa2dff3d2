"""The hash of what a message means, in any protocol.

Two messages mean the same if their speaker, text, attachments and tool calls do. Key order, null
fields, surrounding white space, content as parts, cache marks, reasoning and tool-call ids make no
difference: apps change all of these when they send a reply back.

The first digit of a hash is the message's voice, and the rest is what it says. So a history can be
checked from its hashes alone. The `metadata` tier keeps nothing else, so this recipe must never change.
"""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from tapeduck.wire.jsontext import NotJSON, canonical, loads, omit, present
from tapeduck.wire.message import Message, Speaker, Text, ToolCall, ToolUse, as_plain_text, strip_thinking

SILENT, SYSTEM, USER, REPLY, TOOL_CALL, RESULT, UNKNOWN = "0123456"
"""The voices. Reasoning, the provider's own tool items and empty replies are silent: apps may omit them."""
REFERENCE = "item_reference"
"""The `kind` of a message that only names an item of an earlier reply."""

_VOICES = {"system": SYSTEM, "user": USER, "tool": RESULT, "unknown": UNKNOWN}


def meaning_hash(message: Message) -> str:
    if (text := message.only_text) is not None:
        return text_hash(message.speaker, text)
    speaker, calls, text = message.speaker, message.own_tool_uses, message.text or ""
    facts: list[Any] = [
        _words(speaker, text),
        [present(omit(part.raw, "cache_control")) for part in message.attachments],
        *([call.name, _arguments(call.arguments)] for call in calls),
    ]
    if message.kind != "message" and speaker != "tool" and not calls:
        identity = message.id or message.raw.get("encrypted_content")
        facts += [message.kind, identity or [*map(as_plain_text, _tool_uses(message))] or None]
        voice = SILENT
    else:
        voice = _VOICES.get(speaker) or (TOOL_CALL if calls else REPLY if any(facts) else SILENT)
    return _hash(voice, facts)


def text_hash(speaker: Speaker, text: str) -> str:
    """Of a message that holds nothing but this text, as most do."""
    words = _words(speaker, text)
    return _hash(_VOICES.get(speaker) or (REPLY if words else SILENT), [words, []])


def reply_hash(text: str | None, calls: Sequence[ToolCall] = ()) -> str:
    """Of an assistant message with this text and these tool calls."""
    uses = [ToolUse(call.id, call.name, call.arguments, kind=call.kind) for call in calls]
    return meaning_hash(Message("assistant", (Text(text or ""), *uses)))


def reference_hash(item_id: str) -> str:
    """Of a reference to this item. So a reference can be resolved where only hashes were kept."""
    return meaning_hash(Message("assistant", (), kind=REFERENCE, id=item_id))


def _words(speaker: Speaker, text: str) -> str:
    return (strip_thinking(text) if speaker == "assistant" else text).strip()


def _hash(voice: str, facts: list[Any]) -> str:
    return voice + blake2b(canonical(facts), digest_size=16).hexdigest()[1:]


def _tool_uses(message: Message) -> list[ToolUse]:
    return [part for part in message.parts if isinstance(part, ToolUse)]


def _arguments(text: str | None) -> Any:
    try:
        return loads(text or "{}")
    except NotJSON:
        return text
