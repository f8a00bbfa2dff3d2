"""What a Responses request would touch at the provider, and how it is kept from that."""

from collections.abc import Iterator

from tapeduck.wire import openai_forms
from tapeduck.wire.jsontext import Json, as_object, omit
from tapeduck.wire.protocol import NeedsLiveState


def hosted_tools(body: Json, items: list[Json]) -> Iterator[str]:
    """An item can bring tools too: as a list, or as an update that adds or replaces some."""
    yield from openai_forms.hosted_in(body)
    if body.get("prompt"):
        yield "any that its stored prompt has"
    for item in items:
        for tools in (item.get("tools"), *omit(as_object(item.get("tools")), "remove").values()):
            yield from openai_forms.hosted_among(tools)


def detached(body: Json, items: list[Json], changes: list[str], *, is_origin: bool) -> Json:
    if body.get("conversation") or body.get("previous_response_id"):
        raise NeedsLiveState("it names a conversation or response that is stored at the provider")
    if body.get("background"):
        changes.append("background dropped")
    if body.get("store") is not False:
        changes.append("store turned off")
    body = omit(body, "background", "background_options") | {"store": False}
    # Only the model that encrypted its reasoning can read it, and an id names something stored.
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    if is_origin and thoughts and all(item.get("encrypted_content") for item in thoughts):
        return body
    if not is_origin and any(item.get("type") == "compaction" for item in items):
        raise NeedsLiveState("its history was compacted into a form that only the recorded model can read")
    # An approval has no `call_id`: its answer names it by its id.
    approvals = [item["approval_request_id"] for item in items if item.get("approval_request_id")]
    kept = [
        item if item.get("id") in approvals else omit(item, "id")
        for item in items
        if item.get("type") != "reasoning"
    ]
    if kept == items:
        return body
    changes.append("stored item ids and reasoning dropped")
    return body | {"input": kept}
