"""The last step before the wire. Whatever was edited, a replayed request touches no live state."""

from tapeduck.replay.draft import Draft, Skip
from tapeduck.replay.sending.targets import Target
from tapeduck.wire.protocol import NeedsLiveState


def make_safe(draft: Draft, target: Target, *, allow_hosted_tools: bool) -> Draft:
    """The draft as it may be sent to this target. Raises Skip."""
    if not allow_hosted_tools and (hosted := sorted(set(draft.protocol.hosted_tools(draft.body)))):
        raise Skip(f"hosted tools would really run ({', '.join(hosted)}); --allow-hosted-tools lets them")
    if target.model and not target.is_origin:
        draft = draft.with_fields(model=target.model)
    changes: list[str] = []
    try:
        body = draft.protocol.detached(draft.body, changes, is_origin=target.is_origin)
    except NeedsLiveState as reason:
        raise Skip(str(reason)) from None
    safe = draft if body == draft.body else Draft(draft.endpoint, body, draft.adjustments).noting(*changes)
    return safe.translated(target.gateway.protocol) if target.gateway.protocol else safe
