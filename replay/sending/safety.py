"""The last step before the wire. Whatever was edited, a replayed request touches no live state."""

from collections.abc import Iterator
from typing import Any

from tapeduck.replay.draft import Draft, Skip, omit
from tapeduck.replay.sending.targets import Target
from tapeduck.wire.jsontext import as_object, as_objects

# An allow-list: providers add hosted tools faster than anyone could list them.
_RUN_BY_THE_APP = ("function", "custom", "local_shell", "apply_patch", "computer", "computer_use_preview")
_HOSTED_FIELDS = ("web_search_options", "search_parameters", "mcp_servers", "data_sources", "plugins")
_NEEDING_NO_ID = (
    None,
    "message",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)


def make_safe(draft: Draft, target: Target, *, allow_hosted_tools: bool) -> Draft:
    """The draft as it may be sent to this target. Raises Skip."""
    if not allow_hosted_tools and (hosted := sorted(set(_hosted_tools(draft)))):
        raise Skip(f"hosted tools would really run ({', '.join(hosted)}); --allow-hosted-tools lets them")
    if target.model and not target.is_origin:
        draft = draft.with_fields(model=target.model)
    if draft.endpoint != "responses":
        if draft.body.get("store"):
            return draft.with_fields(store=False).without("metadata").noting("store turned off")
        return draft
    if draft.body.get("conversation") or draft.body.get("previous_response_id"):
        raise Skip("it names a conversation or response that is stored at the provider")
    draft = draft.noting("background dropped") if draft.body.get("background") else draft
    draft = draft.noting("store turned off") if draft.body.get("store") is not False else draft
    return _without_stored_items(draft.without("background").with_fields(store=False), target)


def _hosted_tools(draft: Draft) -> Iterator[str]:
    yield from (name for name in _HOSTED_FIELDS if draft.body.get(name) not in (None, []))
    if draft.endpoint == "responses":
        if draft.body.get("prompt"):
            yield "any that its stored prompt has"
        for item in draft.items:
            yield from _hosted_among(item.get("tools"))
    yield from _hosted_among(draft.body.get("tools"))


def _hosted_among(tools: Any) -> Iterator[str]:
    for tool in as_objects(tools):
        kind = tool.get("type") or ("function" if "function" in tool else next(iter(tool), "function"))
        if kind == "namespace":
            yield from _hosted_among(tool.get("tools"))
        elif kind not in _RUN_BY_THE_APP and as_object(tool.get("environment")).get("type") != "local":
            yield str(kind)


def _without_stored_items(draft: Draft, target: Target) -> Draft:
    """Only the model that encrypted its reasoning can read it, and an id names something stored."""
    items = draft.items
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    if target.is_origin and thoughts and all(item.get("encrypted_content") for item in thoughts):
        return draft
    if not target.is_origin and any(item.get("type") == "compaction" for item in items):
        raise Skip("its history was compacted into a form that only the recorded model can read")
    kept = [
        omit(item, "id") if item.get("type") in _NEEDING_NO_ID else item
        for item in items
        if item.get("type") != "reasoning"
    ]
    return draft.adjusted(draft.with_items(kept), "stored item ids and reasoning dropped")
