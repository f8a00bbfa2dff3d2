"""The changes under test that need no model: system prompt, tools, fields and temperature."""

from typing import Any

from tapeduck.replay.draft import Draft, split_instructions
from tapeduck.replay.options import Options
from tapeduck.wire.jsontext import as_object, omit
from tapeduck.wire.message import Message
from tapeduck.wire.registry import PROTOCOLS
from tapeduck.wire.translation import tool_in

_LIMIT_FIELDS = {name for protocol in PROTOCOLS for name in protocol.limit_fields}


def edit(draft: Draft, options: Options, *, is_control: bool) -> Draft:
    """A control is the recorded request at temperature 0, so that it shows noise alone."""
    if not draft.protocol.generates:
        return draft
    if options.temperature != "recorded":
        draft = draft.with_fields(temperature=0 if is_control else options.temperature or 0)
    if is_control:
        return draft
    if draft.has_items and options.system_prompt is not None:
        draft = _with_system_prompt(draft, options.system_prompt)
    if draft.has_items and options.tools is not None:
        draft = _with_tools(draft, options.tools)
    for path, value in options.fields:
        if path in _LIMIT_FIELDS:  # one token limit, under a name that this call's protocol knows
            known = draft.protocol.limit_fields
            draft, path = draft.without(*_LIMIT_FIELDS), path if path in known else known[0]
        draft = Draft(draft.endpoint, _with_value(draft.body, path.split("."), value), draft.adjustments)
    return draft


def _with_system_prompt(draft: Draft, text: str) -> Draft:
    """Later system messages stay: they tend to hold a summary or retrieved text."""
    instructions, turns = split_instructions(draft.messages)
    field = draft.protocol.system_field
    if field and (draft.body.get(field) or not instructions):
        return draft.with_fields(**{field: text})
    role = instructions[0].role if instructions else "system"
    return draft.with_messages([Message.of(role, text), *instructions[1:], *turns])


def _with_tools(draft: Draft, tools: list[Any]) -> Draft:
    if not tools:
        return draft.without("tools", "tool_choice", "parallel_tool_calls")
    return draft.with_fields(tools=[tool_in(draft.protocol, tool) for tool in tools])


def _with_value(fields: dict[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    name, *rest = path
    if value is None and (not rest or name not in fields):
        return omit(fields, name)
    return fields | {name: _with_value(as_object(fields.get(name)), rest, value) if rest else value}
