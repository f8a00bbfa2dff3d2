"""Reading a response body. A stream is first folded into a plain response, so both are read one way."""

import re
from typing import Any

from msgspec import Struct

from tapeduck.store.records import Endpoint, ToolCall
from tapeduck.wire import sse
from tapeduck.wire.chat_stream import REASONING_FIELDS, ChatStream, split_parts
from tapeduck.wire.jsontext import NotJSON, as_count, as_object, as_objects, as_text, loads, to_column
from tapeduck.wire.messages import content_of, tool_calls_of
from tapeduck.wire.responses_stream import ResponsesStream

_MAX_ERROR_LENGTH = 2000
_MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^>]*>", re.DOTALL | re.IGNORECASE)
_OTHER_FINAL_EVENT = re.compile(rb'(?:\[DONE\]|"message_stop"\s*\})\s*\Z')


class Reply(Struct, kw_only=True):
    """What a response says. Text fields describe the first choice."""

    value: dict[str, Any] = {}
    """The response as one JSON object, also when it was streamed."""
    items: list[dict[str, Any]] = []
    """What an app may send back: the message of each chat choice, or the Responses output items."""
    id: str | None = None
    model: str | None = None
    text: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    error: str | None = None
    streamed: bool = False
    closed: bool = False
    """The stream's final event arrived, so a client takes it for complete."""
    finished: bool = False
    """The model stopped by itself. Some gateways then end the stream with no final event."""
    first_token_at: int | None = None
    """The offset in the stream at which the first token was complete."""
    problem: str | None = None
    """Why some or all of the body could not be read."""


def read_reply(endpoint: Endpoint, body: bytes, status: int | None = 200, media: str | None = None) -> Reply:
    """Never raises: what cannot be read is named in `problem`. `media` is the Content-Type."""
    failed = status is not None and status >= 400
    reply = Reply(streamed=sse.is_stream(body, media))
    if endpoint == "other" and not failed:
        reply.closed = reply.streamed and bool(_OTHER_FINAL_EVENT.search(body[-64:]))
        return reply
    if reply.streamed:
        _fold(reply, ResponsesStream() if endpoint == "responses" else ChatStream(), body)
    elif body:
        try:
            value = loads(body)
        except NotJSON as error:
            reply.problem = None if failed else str(error)
        else:
            # Gemini's gateway wraps its errors in an array.
            reply.value = as_object(value[0] if failed and isinstance(value, list) and value else value)
            reply.problem = None if failed or isinstance(value, dict) else "not a JSON object"
    reply.id, reply.model = as_text(reply.value.get("id")), as_text(reply.value.get("model"))
    _read_usage(reply, as_object(reply.value.get("usage")))
    if endpoint == "responses":
        _read_output(reply)
    else:
        _read_choices(reply)
    reply.error = _error(reply.value, failed) or (_page_text(body) or f"HTTP {status}" if failed else None)
    return reply


def _fold(reply: Reply, stream: ChatStream | ResponsesStream, body: bytes) -> None:
    for event in sse.events(body):
        if isinstance(stream, ChatStream) and stream.add_text(event.data):
            continue
        if event.data.strip() == sse.DONE:
            reply.closed = True
            continue
        try:
            value = as_object(loads(event.data))
        except NotJSON as error:
            reply.problem = reply.problem or f"a stream with an event that is {error}"
            value = {}
        if event.name == b"error" and not value.get("error"):
            value = {"error": value or event.data.decode(errors="replace")}
        if stream.add(value) and reply.first_token_at is None:
            reply.first_token_at = event.end
    reply.value, reply.finished = stream.result(), stream.finished
    reply.closed |= stream.finished and isinstance(stream, ResponsesStream)


def _read_choices(reply: Reply) -> None:
    choices = as_objects(reply.value.get("choices"))
    if not choices:
        return
    reply.items = [
        {**as_object(choice.get("message") or {"content": choice.get("text")}), "role": "assistant"}
        for choice in choices
    ]
    message = reply.items[0]
    content, thought = message.get("content"), None
    if isinstance(content, list):
        content, thought = split_parts(content)
    reply.text = as_text(content)
    reply.reasoning = as_text(next(filter(None, map(message.get, REASONING_FIELDS)), thought))
    reply.refusal = as_text(message.get("refusal"))
    reply.tool_calls = tuple(tool_calls_of(message))
    reply.finish_reason = as_text(choices[0].get("finish_reason"))


def _read_output(reply: Reply) -> None:
    reply.items = as_objects(reply.value.get("output"))
    said: list[dict[str, Any]] = []
    thoughts: list[dict[str, Any]] = []
    for item in reply.items:
        if item.get("type") == "reasoning":
            thoughts += as_objects(item.get("summary")) or as_objects(item.get("content"))
        elif item.get("type") == "message":
            content = item.get("content")
            said += [{"text": content}] if isinstance(content, str) else as_objects(content)
    reply.text = "".join(as_text(part.get("text")) or "" for part in said) or None
    reply.refusal = "".join(as_text(part.get("refusal")) or "" for part in said) or None
    reply.reasoning = content_of({"content": thoughts})[0] or None
    reply.tool_calls = tuple(call for item in reply.items for call in tool_calls_of(item))
    # In chat's words, so that one query or diff serves both APIs.
    if reply.value.get("status") == "completed":
        reply.finish_reason = "tool_calls" if reply.tool_calls else "stop"
    elif reply.value.get("status") == "incomplete":
        reason = as_text(as_object(reply.value.get("incomplete_details")).get("reason"))
        reply.finish_reason = "length" if reason == "max_output_tokens" else reason or "incomplete"


def _read_usage(reply: Reply, usage: dict[str, Any]) -> None:
    sent = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    made = as_object(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    reply.input_tokens = as_count(usage.get("prompt_tokens", usage.get("input_tokens")))
    reply.output_tokens = as_count(usage.get("completion_tokens", usage.get("output_tokens")))
    reply.cached_tokens = as_count(sent.get("cached_tokens", usage.get("prompt_cache_hit_tokens")))
    reply.reasoning_tokens = as_count(made.get("reasoning_tokens"))


def _error(value: dict[str, Any], failed: bool) -> str | None:
    error = value.get("error")
    if not error and (failed or value.get("object") == "error"):
        error = value.get("detail") or value.get("message")
    if not error:
        error = next(filter(None, (choice.get("error") for choice in as_objects(value.get("choices")))), None)
    if not error:
        return "the response has status 'failed'" if value.get("status") == "failed" else None
    return (as_text(error) or as_text(as_object(error).get("message")) or to_column(error))[
        :_MAX_ERROR_LENGTH
    ]


def _page_text(body: bytes) -> str:
    """The words of an HTML or plain-text error page."""
    page = body[: 8 * _MAX_ERROR_LENGTH].decode(errors="replace")
    return " ".join(_MARKUP.sub(" ", page).split())[:_MAX_ERROR_LENGTH]
