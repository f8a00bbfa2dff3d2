"""The records that every layer shares. All are immutable, and None always means unknown."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

Endpoint = Literal["chat", "responses", "completions", "embeddings", "other"]
Outcome = Literal["ok", "error", "truncated", "cancelled", "unreachable", "interrupted"]
Tier = Literal["full", "metadata", "off"]
Headers = tuple[tuple[str, str], ...]

Ending = Literal[
    "complete",  # the whole HTTP response was relayed
    "client_left",
    "upstream_broke",  # after its headers
    "unreachable",  # the upstream never answered
    "refused",  # the proxy answered with an error of its own
    "interrupted",  # the proxy died, stopped, or could not record the rest
]


class Exchange(Struct, frozen=True, kw_only=True):
    """One request and its response as they crossed the wire, less credentials. Nothing is decoded yet."""

    call_id: str
    started_at: datetime
    method: str = "POST"
    path: str
    query: str | None = None
    upstream: str | None = None
    request_headers: Headers = ()
    request: bytes = b""
    status: int | None = None
    response_headers: Headers = ()
    chunks: tuple[bytes, ...] = ()
    """The response body, in the pieces in which it arrived."""
    chunk_ms: tuple[float, ...] = ()
    """When each piece arrived, from the start of the call. Empty if unknown."""
    duration_ms: float | None = None
    ending: Ending = "complete"
    error: str | None = None
    code_version: str | None = None
    """The config's value, which the request's own header overrides. Likewise `window_config`."""
    window_config: str | None = None
    tier: Tier = "full"
    redacted: bool = False
    cut: bool = False
    source: str = "proxy"
    notes: tuple[str, ...] = ()


class Message(Struct, frozen=True, kw_only=True, gc=False):
    """One chat message, or one item of a Responses `input`."""

    role: str
    """As sent. Responses items without one get `assistant` or `tool`, by who produced them."""
    kind: str = "message"
    """The Responses item type, such as `function_call` or `reasoning`."""
    hash: str
    """Of its meaning: equal across key order, null fields, content as parts, and tool-call ids."""
    digest: bytes
    """Of its bytes: the key under which it is stored once."""
    chars: int = 0
    """The length of its text and tool-call arguments."""
    media: int = 0
    """How many images, audio clips and files it holds."""
    tool_call_ids: tuple[str, ...] = ()
    """One for each tool call that it makes; empty text where a call has no id."""
    answers: str | None = None
    """The id of the tool call whose result it is."""
    raw: bytes | None = None
    """Its exact slice of the request. None in the `metadata` tier, like the fields below."""
    text: str | None = None
    plain: bool = False
    """Whether `text` is just the string in `raw`, so that it need not be stored as well."""
    repaired: str | None = None
    """Valid JSON for it, where `raw` holds something that DuckDB refuses."""


class ToolCall(Struct, frozen=True, gc=False):
    """A tool call in a reply."""

    id: str | None
    name: str | None
    arguments: str | None
    """As the model wrote them, which need not be valid JSON."""


class Call(Struct, frozen=True, kw_only=True):
    """A decoded call: recorded, imported or read back from the archive.

    Up to `notes`, the fields are the columns of the `calls` view, whose comments describe them.
    JSON columns are held as text.
    """

    call_id: str
    started_at: datetime
    endpoint: Endpoint
    method: str
    path: str
    query: str | None = None
    upstream: str | None = None
    model: str | None = None
    response_model: str | None = None
    stream: bool | None = None
    status: int | None = None
    outcome: Outcome
    error: str | None = None
    duration_ms: float | None = None
    first_token_ms: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    finish_reason: str | None = None
    reply_text: str | None = None
    reasoning_text: str | None = None
    refusal: str | None = None
    params: str | None = None
    message_count: int | None = None
    request_sha256: str | None = None
    response_sha256: str | None = None
    request_bytes: int | None = None
    response_bytes: int | None = None
    retry_count: int | None = None
    response_id: str | None = None
    previous_response_id: str | None = None
    conversation_id: str | None = None
    inferred: bool | None = None
    parent_call_id: str | None = None
    turn: int | None = None
    user_id: str | None = None
    code_version: str | None = None
    window_config: str | None = None
    assembly: str | None = None
    state: str | None = None
    tags: str | None = None
    purpose: str | None = None
    traceparent: str | None = None
    tier: Tier = "full"
    redacted: bool = False
    cut: bool = False
    source: str = "proxy"
    notes: tuple[str, ...] = ()

    messages: tuple[Message, ...] = ()
    """The request's messages. Responses `instructions` come first, as a system message."""
    tools: Message | None = None
    """The request's tool list, held like a message so that it too is stored once."""
    reply_hashes: tuple[str, ...] = ()
    """The `hash` that each part of the reply has when an app sends it back: chat choices, Responses items."""
    tool_calls: tuple[ToolCall, ...] = ()
    request: bytes | None = None
    """Exact, once any content encoding is undone. None in the `metadata` tier, like `response`."""
    response: bytes | None = None
    request_headers: Headers = ()
    response_headers: Headers = ()
    chunk_sizes: tuple[int, ...] = ()
    """For a stream, the size of each piece of `response` as it arrived, and in `chunk_ms` when."""
    chunk_ms: tuple[int, ...] = ()


class Row(Struct, frozen=True):
    """A row for one of the archive's side tables: runs, results, checks, links, losses."""

    table: str
    values: dict[str, Any]


def header(headers: Headers, name: str) -> str | None:
    """The first value of the header with this lower-case name."""
    for key, value in headers:
        if len(key) == len(name) and key.lower() == name:
            return value
    return None
