"""The changes under test that need no model: system prompt, tools, fields and temperature."""

from typing import Any

from tapeduck.replay.draft import LIMIT_FIELDS, Draft, omit, split_instructions
from tapeduck.replay.options import Options
from tapeduck.replay.sending.translate import chat_tool, responses_tool
from tapeduck.wire.jsontext import as_object


def edit(draft: Draft, options: Options, *, is_control: bool) -> Draft:
    """A control is the recorded request at temperature 0, so that it shows noise alone."""
    if draft.endpoint == "embeddings":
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
        if path in LIMIT_FIELDS:
            draft, path = draft.without(*LIMIT_FIELDS), _limit_field(draft, path)
        draft = Draft(draft.endpoint, _with_value(draft.body, path.split("."), value), draft.adjustments)
    return draft


def _with_system_prompt(draft: Draft, text: str) -> Draft:
    """Later system messages stay: they tend to hold a summary or retrieved text."""
    instructions, turns = split_instructions(draft.items)
    if draft.endpoint == "responses" and (draft.body.get("instructions") or not instructions):
        return draft.with_fields(instructions=text)
    role = instructions[0]["role"] if instructions else "system"
    return draft.with_items([{"role": role, "content": text}, *instructions[1:], *turns])


def _with_tools(draft: Draft, tools: list[Any]) -> Draft:
    if not tools:
        return draft.without("tools", "tool_choice", "parallel_tool_calls")
    return draft.with_fields(
        tools=list(map(chat_tool if draft.endpoint == "chat" else responses_tool, tools))
    )


def _limit_field(draft: Draft, asked: str) -> str:
    """One token limit, under the name that this call's API knows."""
    if draft.endpoint == "responses":
        return "max_output_tokens"
    return "max_tokens" if asked == "max_output_tokens" else asked


def _with_value(fields: dict[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    name, *rest = path
    if value is None and (not rest or name not in fields):
        return omit(fields, name)
    return fields | {name: _with_value(as_object(fields.get(name)), rest, value) if rest else value}
