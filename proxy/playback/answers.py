"""What goes on the wire for a recording, a scripted reply or a fault."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from tapeduck.proxy.errors import ProxyError
from tapeduck.store.ingest.decoder import STILL_ENCODED, UNCLOSED
from tapeduck.store.records import Call
from tapeduck.wire import sse
from tapeduck.wire.decoding import read_reply
from tapeduck.wire.headers import Headers, header
from tapeduck.wire.jsontext import Json, NotJSON, as_json_text, as_object, as_objects, dumps, loads, omit
from tapeduck.wire.registry import CHAT
from tapeduck.wire.reply import Reply

Scripted = str | Mapping[str, Any] | Call
"""A reply's text, an assistant message, a whole response, or a recording."""

_FRAMING = ("content-length", "transfer-encoding", "connection", "content-encoding", "x-tapeduck-call-id")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_JSON, _EVENTS = "application/json", "text/event-stream"
_RESPONSE_FIELDS = frozenset({"choices", "output", "data", "stop_reason"})


@dataclass(frozen=True)
class PlayedResponse:
    status: int | None
    """None if the connection is to be dropped with no answer."""
    headers: Headers = ()
    chunks: tuple[bytes, ...] = ()
    chunk_ms: tuple[float, ...] = ()
    """When each chunk is due, if that is known."""
    streamed: bool = False
    broken: bool = False
    """The connection is dropped after the chunks."""


@dataclass(frozen=True)
class InjectedFault:
    """An HTTP error with this `status`, or else a response cut off after this many `events`, or half way."""

    status: int | None = None
    events: int | None = None
    retry_after: float = 0.001


def recorded(recording: Call, sent: Call) -> PlayedResponse:
    """The recorded bytes, unless one call asked for a stream and the other did not."""
    body = recording.response or b""
    is_encoded = any(
        note.endswith(STILL_ENCODED) and not note.startswith("the request") for note in recording.notes
    )
    kept = [
        (name, value)
        for name, value in recording.response_headers
        if (name.lower() not in _FRAMING or (is_encoded and name.lower() == "content-encoding"))
        and _is_sendable(name, value)
    ]
    cuts = [0, *accumulate(recording.chunk_sizes or [len(body)])]
    answer = PlayedResponse(
        recording.status,
        tuple(kept),
        tuple(body[start:end] for start, end in pairwise(cuts)),
        recording.chunk_ms or (recording.duration_ms or 0.0,),
        streamed=sse.is_stream(body, header(recording.response_headers, "content-type")),
        broken=_broke(recording),
    )
    return (
        answer if is_encoded or _wants_stream(recording) == _wants_stream(sent) else _reshaped(answer, sent)
    )


def scripted(reply: Scripted, sent: Call, number: int) -> PlayedResponse:
    """A message, or a recording of another protocol, is written in the protocol that the app called."""
    protocol = sent.protocol if sent.protocol.is_decoded and sent.protocol.generates else CHAT
    if isinstance(reply, Call):
        if reply.protocol is protocol or not (
            reply.protocol.is_conversation and sent.protocol.is_conversation
        ):
            return recorded(reply, sent)
        messages = reply.reply().messages
    else:
        value = {"content": reply} if isinstance(reply, str) else dict(reply)
        if not _RESPONSE_FIELDS.isdisjoint(value):
            return _plain(value, sent)
        reader = protocol if isinstance(value.get("content"), list) else CHAT
        messages = (reader.read_message(_completed(value, number)),)
    ending = "tool_calls" if any(message.own_tool_uses for message in messages) else "stop"
    made = Reply(choices=(messages,), finish_reason=ending, id=f"scripted-{number}", model=sent.model)
    return _plain(protocol.write_reply(made), sent)


def refusal(error: ProxyError, headers: Headers = (("x-should-retry", "false"),)) -> PlayedResponse:
    return PlayedResponse(error.status, (("Content-Type", _JSON), *headers), (error.body,))


def injected(status: int, retry_after: float) -> PlayedResponse:
    code = "rate_limit_exceeded" if status == 429 else "injected_fault"
    wait = (("retry-after-ms", f"{retry_after * 1000:.0f}"), ("retry-after", f"{retry_after:.0f}"))
    return refusal(ProxyError(status, code, f"playback was asked to answer this call with {status}"), wait)


def cut_short(answer: PlayedResponse, events: int | None) -> PlayedResponse:
    """Never holds the event that ends the stream."""
    body = b"".join(answer.chunks)
    keep = len(body) // 2
    if answer.streamed:
        ends = [0, *(event.end for event in sse.events(body))][:-1] or [0]
        keep = ends[min(len(ends) // 2 if events is None else events, len(ends) - 1)]
    kept = body[:keep] + (b"\n\n" if answer.streamed and keep else b"")
    return replace(answer, chunks=(kept,), chunk_ms=(), broken=True)


def _is_sendable(name: str, value: str) -> bool:
    return bool(_HEADER_NAME.fullmatch(name)) and value.replace("\t", "").isprintable()


def _broke(call: Call) -> bool:
    """A stream that merely lacked its final event was closed properly, and is played so."""
    ended_early = call.outcome in ("truncated", "cancelled", "interrupted")
    return ended_early and call.error != UNCLOSED


def _wants_stream(call: Call) -> bool:
    return call.protocol.wants_stream(call.path, _params(call))


def _params(call: Call) -> dict[str, Any]:
    return as_object(loads(call.params)) if call.params else {}


def _reshaped(answer: PlayedResponse, sent: Call) -> PlayedResponse:
    if (
        not (sent.protocol.is_decoded and sent.protocol.generates)
        or answer.status != 200
        or answer.streamed == _wants_stream(sent)
    ):
        return answer
    body = b"".join(answer.chunks)
    if answer.streamed:
        chunks = [dumps(read_reply(sent.protocol, body, 200, _EVENTS).value)]
    else:
        try:
            value = as_object(loads(body))
        except NotJSON:
            return answer
        chunks = sent.protocol.write_stream(value, _params(sent))
    others = [pair for pair in answer.headers if pair[0].lower() != "content-type"]
    last = max(answer.chunk_ms, default=0.0)
    return replace(
        answer,
        headers=(("Content-Type", _JSON if answer.streamed else _EVENTS), *others),
        chunks=tuple(chunks),
        chunk_ms=tuple(last * (index + 1) / len(chunks) for index in range(len(chunks))),
        streamed=not answer.streamed,
    )


def _plain(response: Json, sent: Call) -> PlayedResponse:
    return _reshaped(PlayedResponse(200, (("Content-Type", _JSON),), (dumps(response),)), sent)


def _completed(message: Json, number: int) -> Json:
    """An assistant message whose tool calls may be written as just a name and arguments."""
    calls = [
        {"id": f"call_{number}_{at}", "type": "custom" if "custom" in call else "function"}
        | (call if "custom" in call else _function_call(call))
        for at, call in enumerate(as_objects(message.get("tool_calls")))
    ]
    return {"role": "assistant"} | message | ({"tool_calls": calls} if calls else {})


def _function_call(call: Json) -> Json:
    function = call.get("function", call)
    made = {"name": function.get("name"), "arguments": as_json_text(function.get("arguments", {}))}
    return omit(call, "name", "arguments") | {"function": made}
