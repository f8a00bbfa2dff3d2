"""What comes of sending a draft."""

from msgspec import Struct

from tapeduck.replay.draft import Draft
from tapeduck.replay.sending.targets import Target
from tapeduck.store.errors import TapeduckError
from tapeduck.store.pricing import Pricing
from tapeduck.store.records import Endpoint
from tapeduck.wire.reply import Reply, read_reply


class Halt(TapeduckError):
    """Further calls would fail too: a wrong key, an unknown model, no credit, no connection."""


class Answer(Struct, kw_only=True):
    upstream: str
    endpoint: Endpoint
    request: bytes
    adjustments: tuple[str, ...]
    status: int | None
    response: bytes
    reply: Reply
    error: str | None
    """None if the model answered."""
    cost_usd: float | None
    duration_ms: float | None = None
    reused: bool = False
    draft_sha256: str | None = None


def read_answer(
    draft: Draft, target: Target, request: bytes, status: int | None, response: bytes, pricing: Pricing
) -> Answer:
    reply = read_reply(draft.endpoint, response, status)
    output_tokens = 0 if draft.endpoint == "embeddings" else reply.output_tokens
    costs = (
        pricing.cost(model, reply.input_tokens, output_tokens, reply.cached_tokens, upstream=target.url)
        for model in (reply.model, target.model)
    )
    return Answer(
        upstream=target.url,
        endpoint=draft.endpoint,
        request=request,
        adjustments=draft.adjustments,
        status=status,
        response=response,
        reply=reply,
        error=reply.error or _fault(reply, status),
        cost_usd=next((cost for cost in costs if cost is not None), None),
    )


def _fault(reply: Reply, status: int | None) -> str | None:
    if status is not None and status >= 300:
        return "a redirect, which replay does not follow"
    if reply.streamed and not (reply.closed or reply.finished):
        return "the stream ended before its final event"
    if not (reply.items or reply.finish_reason or reply.value.get("data")):
        return f"the response is {reply.problem}" if reply.problem else "the response holds no answer"
    return None
