"""From an exchange to a call. A body that cannot be decoded is kept whole, with a note that says why."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from tapeduck.store.pricing import Pricing
from tapeduck.store.records import Call, Ending, Exchange, Outcome
from tapeduck.wire.billing import COST_HEADER, billed_usage
from tapeduck.wire.body_secrets import is_token_exchange, mask_bodies, mask_exchange_query
from tapeduck.wire.compression import Undecodable, decompress, is_encoded
from tapeduck.wire.credentials import ITEMS, is_credential, mask_fields, split_query
from tapeduck.wire.decoding import read_reply
from tapeduck.wire.endpoints import deployment
from tapeduck.wire.frame import split
from tapeduck.wire.headers import Headers, header
from tapeduck.wire.jsontext import Json, NotJSON, omit, to_column
from tapeduck.wire.masking import BODY_KEY_LENGTH, ERROR_KEY_LENGTH, Masker, without_credentials
from tapeduck.wire.meaning import meaning_hash
from tapeduck.wire.message import as_plain_text
from tapeduck.wire.metadata import Metadata, identifying_fields, read_metadata
from tapeduck.wire.prefix_cache import SHORTEST
from tapeduck.wire.protocol import WireProtocol
from tapeduck.wire.registry import UNDECODED, recognise
from tapeduck.wire.reply import Reply
from tapeduck.wire.splitting import MessageCache, SplitRequest, split_request
from tapeduck.wire.stored import StoredMessage

STILL_ENCODED = "kept in its content encoding"
"""Ends the note on a body that could not be decompressed."""

_BROKEN: dict[Ending, tuple[Outcome, str]] = {
    "client_left": ("cancelled", "the client left before the response was complete"),
    "upstream_broke": ("truncated", "the upstream broke off its response"),
    "interrupted": ("interrupted", "the proxy stopped before the call ended"),
}
UNCLOSED = "the stream ended before its final event"
_FAILED = "decoding failed"
_AS_RECORDED = (
    *("call_id", "started_at", "method", "path", "query", "upstream", "status", "duration_ms"),
    *("tier", "cut", "source", "request_headers", "response_headers", "key_tag"),
)
_APP_JSON = ("state", "assembly", "tags", "window_config")
_recorded = attrgetter(*_AS_RECORDED)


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
        protocol = recognise(exchange.method, exchange.path)
        whole = exchange.ending == "complete" and not exchange.cut
        sent = b"".join(self._plain("request", [exchange.request], exchange.request_headers, whole, notes))
        chunks = self._plain("response", exchange.chunks, exchange.response_headers, whole, notes)
        received = b"".join(chunks)

        request = self._split(protocol, sent, notes)
        params = _params(request)
        masked = False
        if _may_hold_credentials(protocol, params, request.tools, request.messages):
            query = _masked_query(exchange, protocol, sent, received)
            bodies = mask_bodies(protocol, exchange.path, exchange.status, sent, received)
            if masked := (query, *bodies) != (exchange.query, sent, received):
                exchange = replace(exchange, query=query)
                chunks = chunks if bodies[1] == received else []
                sent, received = bodies
                request = self._split(protocol, sent, [])
                params = _params(request)

        media = header(exchange.response_headers, "content-type")
        reply = read_reply(protocol, received, exchange.status, media)
        if reply.problem and whole:
            notes.append(f"the response is {reply.problem}")
        outcome, error = _outcome(exchange, protocol, reply)
        fields = _request_fields(request, sent, exchange.request_headers)
        meta = read_metadata(exchange.request_headers, fields)
        paced = reply.streamed and len(chunks) == len(exchange.chunk_ms)
        sizes = tuple(map(len, chunks)) if paced else ()
        return Call(
            **_wire_facts(exchange),
            **self._call_facts(exchange, protocol, fields, meta, reply),
            **_content(sent, request, params, received, reply),
            endpoint=protocol.name,
            stream=reply.streamed or protocol.wants_stream(exchange.path, fields),
            outcome=outcome,
            error=error,
            first_token_ms=_arrival(reply.first_token_at, sizes, exchange.chunk_ms),
            retry_count=meta.retry_count,
            code_version=meta.code_version or exchange.code_version,
            window_config=meta.window_config or exchange.window_config,
            assembly=meta.assembly,
            state=meta.state,
            tags=meta.tags,
            traceparent=meta.traceparent,
            redacted=exchange.redacted or masked,
            notes=(*notes, *meta.notes),
            chunk_sizes=sizes,
            chunk_ms=tuple(map(round, exchange.chunk_ms)) if paced else (),
        )

    def framed(self, call: Call) -> Call:
        """The call with only the frame of a long request. Quickest for the call that was decoded last."""
        if call.request is None or len(call.request) < SHORTEST:
            return call
        return replace(call, request=self.frame_of(call))

    def frame_of(self, call: Call) -> bytes:
        body = call.request or b""
        return split(body, call.messages, call.tools, self._messages.prefixes.span_in(body))

    def with_bodies(self, call: Call, sent: bytes, received: bytes) -> Call:
        """The call with these bodies, and with all its text, messages and hashes taken from them."""
        return self._reread(replace(call, request=sent, response=received))[0]

    def with_history(self, call: Call) -> Call:
        """Undoes `without_long_history`."""
        if call.messages or not (call.message_count and call.request):
            return call
        return replace(call, messages=self._split(call.protocol, call.request, []).messages)

    def without_credentials(self, call: Call) -> Call:
        """For a call that was recorded under an earlier rule. It is the call itself if it holds none."""
        query, secrets = split_query(call.query or "")
        secrets += [value.rpartition(" ")[2] for name, value in call.request_headers if is_credential(name)]
        keys = [secret.encode(errors="replace") for secret in secrets]
        in_request = Masker(keys, BODY_KEY_LENGTH)
        in_response = Masker(keys, ERROR_KEY_LENGTH) if (call.status or 0) >= 300 else in_request
        fields: dict[str, Any] = {
            "request_headers": _without_secrets(call.request_headers, in_request),
            "response_headers": _without_secrets(call.response_headers, in_response),
            "query": call.query and (query or None),
            "error": call.error and in_response.text(call.error),
            **{name: (value := getattr(call, name)) and without_credentials(value) for name in _APP_JSON},
        }
        masked = replace(call, **fields)
        if call.request is not None and call.response is not None:
            sent, received = (
                in_request.feed(call.request, last=True),
                in_response.feed(call.response, last=True),
            )
            if _may_hold_credentials(call.protocol, call.params, call.tools, call.messages):
                masked = replace(masked, query=_masked_query(masked, call.protocol, sent, received))
                sent, received = mask_bodies(call.protocol, call.path, call.status, sent, received)
            if received != call.response:
                masked = replace(masked, chunk_sizes=(), chunk_ms=())
            if (sent, received) != (call.request, call.response):
                masked = self.with_bodies(masked, sent, received)
        return call if masked == call else replace(masked, redacted=True)

    def read_again(self, call: Call) -> tuple[Call, Reply, dict[str, Any]]:
        """The call with the content of its bodies, its reply, and the values they give its other fields."""
        call, request, reply = self._reread(call)
        fields = _request_fields(request, call.request or b"", call.request_headers)
        meta = read_metadata(call.request_headers, fields)
        first_token_ms = _arrival(reply.first_token_at, call.chunk_sizes, call.chunk_ms)
        facts = self._call_facts(call, call.protocol, fields, meta, reply)
        return call, reply, facts | {"first_token_ms": first_token_ms}

    def _reread(self, call: Call) -> tuple[Call, SplitRequest, Reply]:
        sent, received = call.request or b"", call.response or b""
        is_decodable = not any(note.startswith(_FAILED) for note in call.notes)
        request = self._split(call.protocol if is_decodable else UNDECODED, sent, [])
        reply = call.reply() if is_decodable else Reply()
        return replace(call, **_content(sent, request, _params(request), received, reply)), request, reply

    def _call_facts(
        self, call: Call | Exchange, protocol: WireProtocol, fields: Json, meta: Metadata, reply: Reply
    ) -> dict[str, Any]:
        """What is read from the bodies, and kept in every tier."""
        model = protocol.model_of(call.path, fields) or deployment(f"{call.upstream or ''}{call.path}")
        usage = billed_usage(protocol, fields, reply, header(call.response_headers, COST_HEADER))
        cost = self._pricing.cost(usage, reply.model, model, at=call.started_at, upstream=call.upstream)
        return {
            "model": model,
            "response_model": reply.model,
            "input_tokens": usage.input_tokens,
            "output_tokens": reply.usage.output_tokens,
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "reasoning_tokens": usage.reasoning_tokens,
            "service_tier": usage.service_tier,
            "cost_usd": cost.usd,
            "cost_source": cost.source,
            "finish_reason": reply.finish_reason,
            "response_id": reply.id,
            "previous_response_id": protocol.previous_id(fields),
            "conversation_id": meta.conversation_id,
            "inferred": False if meta.conversation_id else None,
            "thread_id": meta.thread_id,
            "purpose": meta.purpose or protocol.purpose,
            "user_id": meta.user_id,
        }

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

    def _split(self, protocol: WireProtocol, body: bytes, notes: list[str]) -> SplitRequest:
        if not protocol.is_decoded or protocol.repeats_a_reply:
            return SplitRequest()
        try:
            return split_request(protocol, body, self._messages)
        except NotJSON as error:
            notes.append(f"the request is {error}")
            return SplitRequest()


def without_long_history(call: Call) -> Call:
    """For the journal. The archiver finds a resent history in its cache, far quicker than reading it."""
    return replace(call, messages=()) if len(call.request or b"") > SHORTEST else call


def undecoded(exchange: Exchange, reason: str) -> Call:
    """The last resort, should decoding itself fail: the bytes are kept, and the calls behind go on."""
    outcome, error = _outcome(exchange, UNDECODED, Reply())
    protocol, bodies = (
        recognise(exchange.method, exchange.path),
        (exchange.request, b"".join(exchange.chunks)),
    )
    sent, received = mask_bodies(protocol, exchange.path, exchange.status, *bodies)
    return Call(
        **_wire_facts(exchange),
        **_content(sent, SplitRequest(), None, received, Reply()),
        endpoint=protocol.name,
        outcome=outcome,
        error=error,
        redacted=exchange.redacted or (sent, received) != bodies,
        notes=(f"{_FAILED} ({reason}); each body is {STILL_ENCODED}",),
    )


def _wire_facts(exchange: Exchange) -> dict[str, Any]:
    return dict(zip(_AS_RECORDED, _recorded(exchange), strict=True))


def _params(request: SplitRequest) -> str | None:
    return None if request.fields is None else to_column(omit(request.fields, "model"))


def _request_fields(request: SplitRequest, body: bytes, headers: Headers) -> Json:
    return (
        identifying_fields(body, header(headers, "content-type"))
        if request.fields is None
        else request.fields
    )


def _content(
    sent: bytes, request: SplitRequest, params: str | None, received: bytes, reply: Reply
) -> dict[str, Any]:
    messages = [message for choice in reply.choices for message in choice]
    item_ids = tuple([message.id or "" for message in messages])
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
        "other_text": _other_text(reply),
        "reply_hashes": tuple(map(meaning_hash, messages)),
        "reply_item_ids": item_ids if any(item_ids) else (),
    }


def _other_text(reply: Reply) -> str | None:
    further = [part for choice in reply.choices[1:] for message in choice for part in message.parts]
    return "\n".join(map(as_plain_text, reply.other_parts + further)) or None


def _may_hold_credentials(
    protocol: WireProtocol, params: str | None, tools: StoredMessage | None, messages: Sequence[StoredMessage]
) -> bool:
    """Credentials stand outside the messages, or in an item's tools. So a history need not be searched."""
    if params is None or _holds_credentials(protocol, params.encode()):
        return True
    if tools and tools.raw and _holds_credentials(protocol, b'{"tools":%s}' % tools.raw):
        return True
    items = [item.raw for item in messages if item.kind != "message" and b'"tools"' in (item.raw or b"")]
    return any(mask_fields(raw, ITEMS) != raw for raw in items if raw)


@lru_cache(maxsize=32)
def _holds_credentials(protocol: WireProtocol, fields: bytes) -> bool:
    return mask_fields(fields, protocol.credential_places) != fields


def _masked_query(call: Call | Exchange, protocol: WireProtocol, sent: bytes, received: bytes) -> str | None:
    if call.query and is_token_exchange(protocol, call.path, sent, received):
        return mask_exchange_query(call.query)
    return call.query


def _without_secrets(headers: Headers, masker: Masker) -> Headers:
    return masker.headers(tuple(pair for pair in headers if not is_credential(pair[0])))


def _outcome(exchange: Exchange, protocol: WireProtocol, reply: Reply) -> tuple[Outcome, str | None]:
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
    if reply.streamed and protocol.is_decoded and not (reply.finished or exchange.cut):
        return "truncated", UNCLOSED
    return "ok", None


def _arrival(offset: int | None, sizes: Sequence[int], times: Sequence[float]) -> float | None:
    if offset is None or not sizes:
        return None
    return max(0.0, round(times[min(bisect_left(list(accumulate(sizes)), offset), len(times) - 1)], 2))
