"""Applying a text rule to a whole body: inside JSON, inside JSON held in a string, and across stream events.

A body in which nothing matches is returned as it came.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tapeduck.store.wire import sse
from tapeduck.store.wire.jsontext import NotJSON, dumps, loads

TextRule = Callable[[str], str]
_Slot = tuple[dict[str, Any], str]

_PROTOCOL_FIELDS = frozenset(
    {
        *("id", "call_id", "tool_call_id", "item_id", "previous_response_id", "system_fingerprint"),
        *("model", "role", "type", "object", "seed", "created", "created_at", "completed_at"),
        *("encrypted_content", "embedding", "b64_json", "usage"),
    }
)
"""They hold no user's words, and a call would stop making sense if a pattern hit them."""
_USER_OBJECTS = frozenset({"arguments", "metadata", "variables"})
_STREAMED_FIELDS = frozenset(
    {"delta", "content", "text", "refusal", "reasoning", "reasoning_content", "thinking", "summary"}
    | {"arguments", "input", "partial_json", "transcript"}
)
_LONG_NUMBER = 10**9


def redact_string(text: str, rule: TextRule) -> str:
    """Text that is JSON, such as a tool call's arguments, stays valid JSON."""
    if text.lstrip()[:1] in ("{", "["):
        try:
            value = loads(text)
        except NotJSON:
            return rule(text)
        changed = _walk(value, rule, protocol=False)
        return text if changed is value else dumps(changed).decode()
    return text if text.startswith("data:") and ";base64," in text[:100] else rule(text)


def redact_body(body: bytes, rule: TextRule) -> bytes:
    if sse.is_stream(body, None):
        return _redact_stream(body, rule)
    try:
        value = loads(body)
    except NotJSON:
        return _redact_bytes(body, rule)
    changed = _walk(value, rule, protocol=True)
    return body if changed is value else dumps(_without_logprobs(changed))


def _redact_bytes(data: bytes, rule: TextRule) -> bytes:
    return rule(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _walk(value: Any, rule: TextRule, *, protocol: bool) -> Any:
    """Returns `value` itself if nothing in it matched."""
    if isinstance(value, _Done):
        return value
    if isinstance(value, str):
        changed = redact_string(value, rule)
        return value if changed == value else changed
    if isinstance(value, list):
        items = [_walk(item, rule, protocol=protocol) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, dict):
        fields, is_same = {}, True
        for name, old in value.items():
            if protocol and name in _PROTOCOL_FIELDS:
                fields[name] = old
                continue
            key = name if protocol else rule(name)
            fields[key] = new = _walk(old, rule, protocol=protocol and name not in _USER_OBJECTS)
            is_same &= new is old and key == name
        return value if is_same else fields
    if type(value) is int and (value >= _LONG_NUMBER or not protocol) and rule(str(value)) != str(value):
        return rule(str(value))
    return value


def _without_logprobs(value: Any) -> Any:
    """They spell out the reply once more, token by token."""
    if isinstance(value, dict):
        return {
            name: None if name == "logprobs" and isinstance(item, dict | list) else _without_logprobs(item)
            for name, item in value.items()
        }
    return [_without_logprobs(item) for item in value] if isinstance(value, list) else value


def _redact_stream(body: bytes, rule: TextRule) -> bytes:
    """The fragments of each text are joined, redacted, and dealt out again over the same events."""
    events = list(sse.events(body))
    originals = [_event_value(event.data) for event in events]
    channels: dict[Hashable, list[_Slot]] = defaultdict(list)
    call_ids: dict[Hashable, str] = {}
    for value in originals:
        for channel, slot in _fragments(value, (), call_ids, in_delta=False):
            channels[channel].append(slot)

    is_changed = False
    for slots in channels.values():
        fragments = [holder[name] for holder, name in slots]
        whole = "".join(fragments)
        redacted = redact_string(whole, rule)
        is_changed |= redacted != whole
        start = 0
        for index, ((holder, name), fragment) in enumerate(zip(slots, fragments, strict=True)):
            end = None if index == len(slots) - 1 else start + len(fragment)
            holder[name] = _Done(redacted[start:end])
            start += len(fragment)

    values = [
        _redact_bytes(value, rule) if isinstance(value, bytes) else _walk(value, rule, protocol=True)
        for value in originals
    ]
    other_lines = b"\n".join(line for line in body.splitlines() if not line.startswith(b"data:"))
    if not is_changed and values == originals and _redact_bytes(other_lines, rule) == other_lines:
        return body
    return b"".join(
        sse.frame(value if isinstance(value, bytes) else dumps(_without_logprobs(value)), event.name)
        for event, value in zip(events, values, strict=True)
    )


class _Done(str):
    """A fragment that was redacted as part of its whole."""


def _event_value(data: bytes) -> Any:
    try:
        return loads(data)
    except NotJSON:
        return data


def _fragments(
    value: Any, channel: tuple[Hashable, ...], call_ids: dict[Hashable, str], *, in_delta: bool
) -> Iterator[tuple[Hashable, _Slot]]:
    """Each fragment of streamed text in an event, with a name for the text that it belongs to."""
    if isinstance(value, list):
        for item in value:
            yield from _fragments(item, channel, call_ids, in_delta=in_delta)
    if not isinstance(value, dict):
        return
    places = ("index", "item_id", "output_index", "content_index", "summary_index")
    channel += tuple(str(value[name]) for name in places if value.get(name))
    if "function" in value or "custom" in value:
        # Some gateways give every tool call the same index, so the latest id tells them apart.
        call_ids[channel] = str(value.get("id") or call_ids.get(channel))
        channel += (call_ids[channel],)
    for name, item in value.items():
        is_delta = in_delta or name == "delta" or (name == "text" and "choices" in channel)
        inner = channel if name in ("content", "text") else (*channel, name)
        if not isinstance(item, str):
            yield from _fragments(item, inner, call_ids, in_delta=is_delta)
        elif is_delta and name in _STREAMED_FIELDS:
            yield (*inner, str(value.get("type")) if name == "delta" else ""), (value, name)
