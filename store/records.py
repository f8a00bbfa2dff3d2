"""The records that every layer shares. All are immutable, and None always means unknown."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct

from tapeduck.wire.decoding import read_reply
from tapeduck.wire.headers import Headers, header
from tapeduck.wire.message import ToolCall
from tapeduck.wire.metadata import Tier
from tapeduck.wire.passages import Passages, reply_passages
from tapeduck.wire.protocol import WireProtocol
from tapeduck.wire.registry import protocol_of
from tapeduck.wire.reply import Reply
from tapeduck.wire.stored import StoredMessage

PLAYED = "playback"
"""The `source` of a fork's calls that no model answered. They are no baseline, so no run takes them."""
SUITE = "suite"
"""The `source` of a suite's cases. They are copies of calls, which only a run of that suite takes."""

BATCH_CALLS = 2000
BATCH_BYTES = 24 << 20

Outcome = Literal["ok", "error", "truncated", "cancelled", "unreachable", "interrupted"]
CostSource = Literal["gateway", "config", "list"]

NO_TIME = "the log gives no time, so started_at is that of the import"
TEXT_ERASED = "its text was erased"
"""The note on a call that was pruned or scrubbed."""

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
    key_tag: str | None = None


class Call(Struct, frozen=True, kw_only=True):
    """A decoded call: recorded, imported or read back from the archive.

    Up to `messages`, the fields are the columns of the `calls` view, whose comments describe them.
    JSON columns are held as text.
    """

    call_id: str
    started_at: datetime
    endpoint: str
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
    cache_write_tokens: int | None = None
    service_tier: str | None = None
    cost_source: CostSource | None = None
    caller_call_id: str | None = None
    thread_id: str | None = None

    messages: tuple[StoredMessage, ...] = ()
    """The request's messages. A system prompt that stands apart comes first."""
    tools: StoredMessage | None = None
    """The request's tool list, held like a message so that it too is stored once."""
    reply_hashes: tuple[str, ...] = ()
    """The `hash` that each part of the reply has when an app sends it back: chat choices, Responses items."""
    reply_item_ids: tuple[str, ...] = ()
    """For each of those, the id by which a later request may refer to it. Empty if none has one."""
    tool_calls: tuple[ToolCall, ...] = ()
    other_text: str | None = None
    """What else a search should find in the reply: opaque parts, and further choices."""
    reply_passages: Passages = ()
    """The fingerprints of the reply, where its text was not kept."""
    key_tag: str | None = None
    """Tells which API key the upstream was sent, to whoever has that key and the salt. Empty for no key."""
    request: bytes | None = None
    """Exact, once any content encoding is undone. None in the `metadata` tier, like `response`."""
    response: bytes | None = None
    request_headers: Headers = ()
    response_headers: Headers = ()
    chunk_sizes: tuple[int, ...] = ()
    """For a stream, the size of each piece of `response` as it arrived, and in `chunk_ms` when."""
    chunk_ms: tuple[int, ...] = ()

    @property
    def protocol(self) -> WireProtocol:
        return protocol_of(self.endpoint, self.method, self.path)

    @property
    def is_erased(self) -> bool:
        return TEXT_ERASED in self.notes

    @property
    def key_id(self) -> str:
        """Of the secret that its hashes are keyed by, or empty if they are plain: see privacy/keys.py."""
        return (self.request_sha256 or "").partition(":")[2]

    @property
    def own_tool_calls(self) -> list[ToolCall]:
        """The reply's calls to the tools that the app defines."""
        return [made for made in self.tool_calls if made.is_own]

    @property
    def reply_fingerprints(self) -> Passages:
        return self.reply_passages or reply_passages(self.reply_text, self.tool_calls)

    def altered_bodies(self) -> list[str]:
        """`request` and `response`, where that body does not match its hash."""
        sides = {
            "request": (self.request, self.request_sha256),
            "response": (self.response, self.response_sha256),
        }
        return [
            side
            for side, (body, digest) in sides.items()
            if body is not None and digest is not None and sha256(body).hexdigest() != digest
        ]

    def reply(self) -> Reply:
        """The response, read into the typed model. It is empty in the `metadata` tier."""
        media = header(self.response_headers, "content-type")
        return read_reply(self.protocol, self.response or b"", self.status, media)


class Row(Struct, frozen=True):
    """A row for one of the archive's side tables: runs, results, checks, links, losses."""

    table: str
    values: dict[str, Any]


def batches(calls: Iterable[Call]) -> Iterator[list[Call]]:
    """Groups that are large enough to be quick, and small enough to keep the memory flat."""
    batch: list[Call] = []
    size = 0
    for call in calls:
        batch.append(call)
        size += (call.request_bytes or 0) + (call.response_bytes or 0)
        if len(batch) >= BATCH_CALLS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
