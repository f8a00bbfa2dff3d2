"""From an exchange to a call. A body that cannot be decoded is kept whole, with a note that says why."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from tapeduck.store.pricing import Pricing
from tapeduck.store.records import Call, Ending, Endpoint, Exchange, Headers, Outcome, header
from tapeduck.wire.compression import Undecodable, decompress, is_encoded
from tapeduck.wire.credentials import mask_fields
from tapeduck.wire.endpoints import classify, deployment
from tapeduck.wire.frame import split
from tapeduck.wire.jsontext import NotJSON, as_text, to_column
from tapeduck.wire.messages import meaning_hash
from tapeduck.wire.metadata import read_metadata
from tapeduck.wire.prefix_cache import SHORTEST
from tapeduck.wire.reply import Reply, read_reply
from tapeduck.wire.request import MessageCache, Request, read_request

STILL_ENCODED = "kept in its content encoding"
"""Ends the note on a body that could not be decompressed."""

_BROKEN: dict[Ending, tuple[Outcome, str]] = {
    "client_left": ("cancelled", "the client left before the response was complete"),
    "upstream_broke": ("truncated", "the upstream broke off its response"),
    "interrupted": ("interrupted", "the proxy stopped before the call ended"),
}
UNCLOSED = "the stream ended before its final event"


class Decoder:
    """Its only state is caches, so the same exchange always gives the same call."""

    def __init__(self, pricing: Pricing | None = None, max_decoded_bytes: int = 256 << 20) -> None:
        self._pricing = pricing or Pricing()
        self._max_decoded_bytes = max_decoded_bytes
        self._messages = MessageCache()

    @property
    def parsed_bytes(self) -> int:
        """The memory taken so far by messages that were not in the cache."""
        return self._messages.parsed_bytes

    def decode(self, exchange: Exchange) -> Call:
        notes = list(exchange.notes)
        endpoint = classify(exchange.method, exchange.path)
        whole = exchange.ending == "complete" and not exchange.cut
        sent = b"".join(self._plain("request", [exchange.request], exchange.request_headers, whole, notes))
        chunks = self._plain("response", exchange.chunks, exchange.response_headers, whole, notes)
        received = b"".join(chunks)

        request = self._read_request(endpoint, sent, notes)
        params = None if request.params is None else to_column(request.params)
        masked = False
        if endpoint == "other" or _may_hold_credentials(request, params):
            bodies = mask_fields(sent), mask_fields(received)
            if masked := bodies != (sent, received):
                chunks = chunks if bodies[1] == received else []
                sent, received = bodies
                request = self._read_request(endpoint, sent, [])
                params = None if request.params is None else to_column(request.params)

        reply = read_reply(
            endpoint, received, exchange.status, header(exchange.response_headers, "content-type")
        )
        if reply.problem and whole:
            notes.append(f"the response is {reply.problem}")
        outcome, error = _outcome(exchange, endpoint, reply)
        fields = request.params or {}
        meta = read_metadata(exchange.request_headers, fields)
        model = request.model or deployment(f"{exchange.upstream or ''}{exchange.path}")
        paced = reply.streamed and len(chunks) == len(exchange.chunk_ms)
        sizes = tuple(map(len, chunks)) if paced else ()
        return Call(
            call_id=exchange.call_id,
            started_at=exchange.started_at,
            endpoint=endpoint,
            method=exchange.method,
            path=exchange.path,
            query=exchange.query,
            upstream=exchange.upstream,
            model=model,
            response_model=reply.model,
            stream=reply.streamed or fields.get("stream") is True,
            status=exchange.status,
            outcome=outcome,
            error=error,
            duration_ms=exchange.duration_ms,
            first_token_ms=_arrival(reply.first_token_at, sizes, exchange.chunk_ms),
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cached_tokens=reply.cached_tokens,
            reasoning_tokens=reply.reasoning_tokens,
            cost_usd=self._pricing.cost(
                reply.model or model,
                reply.input_tokens,
                0 if endpoint == "embeddings" else reply.output_tokens,
                reply.cached_tokens,
                at=exchange.started_at,
                upstream=exchange.upstream,
            ),
            finish_reason=reply.finish_reason,
            retry_count=meta.retry_count,
            response_id=reply.id,
            previous_response_id=as_text(fields.get("previous_response_id")),
            conversation_id=meta.conversation_id,
            inferred=False if meta.conversation_id else None,
            user_id=meta.user_id,
            code_version=meta.code_version or exchange.code_version,
            window_config=meta.window_config or exchange.window_config,
            assembly=meta.assembly,
            state=meta.state,
            tags=meta.tags,
            purpose=meta.purpose,
            traceparent=meta.traceparent,
            tier=exchange.tier,
            redacted=exchange.redacted or masked,
            cut=exchange.cut,
            source=exchange.source,
            notes=(*notes, *meta.notes),
            request_headers=exchange.request_headers,
            response_headers=exchange.response_headers,
            chunk_sizes=sizes,
            chunk_ms=tuple(map(round, exchange.chunk_ms)) if paced else (),
            **_content(sent, request, params, received, reply),
        )

    def framed(self, call: Call) -> Call:
        """The call with only the frame of a long request. Quickest for the call that was decoded last."""
        if call.request is None or len(call.request) < SHORTEST:
            return call
        span = self._messages.prefixes.span_in(call.request)
        return replace(call, request=split(call.request, call.messages, call.tools, span))

    def with_bodies(self, call: Call, sent: bytes, received: bytes) -> Call:
        """The call with these bodies, and with all its text, messages and hashes taken from them."""
        request = self._read_request(call.endpoint, sent, [])
        params = None if request.params is None else to_column(request.params)
        reply = read_reply(
            call.endpoint, received, call.status, header(call.response_headers, "content-type")
        )
        return replace(call, **_content(sent, request, params, received, reply))

    def _plain(
        self, side: str, chunks: Sequence[bytes], headers: Headers, whole: bool, notes: list[str]
    ) -> Sequence[bytes]:
        encoding = header(headers, "content-encoding")
        if encoding is None or not is_encoded(encoding):
            return chunks
        try:
            return decompress(chunks, encoding, self._max_decoded_bytes, whole=whole)
        except Undecodable as error:
            notes.append(f"the {side} is {error}; {STILL_ENCODED}")
            return chunks

    def _read_request(self, endpoint: Endpoint, body: bytes, notes: list[str]) -> Request:
        if endpoint == "other":
            return Request()
        try:
            return read_request(endpoint, body, self._messages)
        except NotJSON as error:
            notes.append(f"the request is {error}")
            return Request()


def undecoded(exchange: Exchange, reason: str) -> Call:
    """The last resort, should decoding itself fail: the bytes are kept, and the calls behind go on."""
    outcome, error = _outcome(exchange, "other", Reply())
    return Call(
        call_id=exchange.call_id,
        started_at=exchange.started_at,
        endpoint=classify(exchange.method, exchange.path),
        method=exchange.method,
        path=exchange.path,
        query=exchange.query,
        upstream=exchange.upstream,
        status=exchange.status,
        outcome=outcome,
        error=error,
        duration_ms=exchange.duration_ms,
        tier=exchange.tier,
        redacted=exchange.redacted,
        cut=exchange.cut,
        source=exchange.source,
        notes=(f"decoding failed ({reason}); each body is {STILL_ENCODED}",),
        request_headers=exchange.request_headers,
        response_headers=exchange.response_headers,
        **_content(mask_fields(exchange.request), Request(), None, b"".join(exchange.chunks), Reply()),
    )


def _content(
    sent: bytes, request: Request, params: str | None, received: bytes, reply: Reply
) -> dict[str, Any]:
    return {
        "request": sent,
        "request_sha256": request.sha256 or sha256(sent).hexdigest(),
        "request_bytes": len(sent),
        "params": params,
        "messages": request.messages,
        "message_count": len(request.messages) or None,
        "tools": request.tools,
        "response": received,
        "response_sha256": sha256(received).hexdigest(),
        "response_bytes": len(received),
        "reply_text": reply.text,
        "reasoning_text": reply.reasoning,
        "refusal": reply.refusal,
        "tool_calls": reply.tool_calls,
        "reply_hashes": tuple(map(meaning_hash, reply.items)),
    }


def _may_hold_credentials(request: Request, params: str | None) -> bool:
    """Credential fields stand outside the messages, so a long history need not be searched."""
    if params is None:
        return True
    return _holds_credentials(params.encode()) or bool(
        request.tools and _holds_credentials(request.tools.raw)
    )


@lru_cache(maxsize=32)
def _holds_credentials(text: bytes) -> bool:
    return mask_fields(text) != text


def _outcome(exchange: Exchange, endpoint: Endpoint, reply: Reply) -> tuple[Outcome, str | None]:
    if exchange.ending == "unreachable":
        return "unreachable", exchange.error
    if reply.error or (exchange.status or 0) >= 400:
        return "error", exchange.error or reply.error
    if reply.closed:
        # The SDK hangs up at the final event, so how the connection ended no longer matters.
        return "ok", None
    if exchange.ending in _BROKEN:
        outcome, cause = _BROKEN[exchange.ending]
        return outcome, exchange.error or cause
    if reply.streamed and endpoint != "other" and not (reply.finished or exchange.cut):
        return "truncated", UNCLOSED
    return "ok", None


def _arrival(offset: int | None, sizes: Sequence[int], times: Sequence[float]) -> float | None:
    if offset is None or not sizes:
        return None
    return max(0.0, round(times[bisect_left(list(accumulate(sizes)), offset)], 2))
