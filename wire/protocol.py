"""What a protocol must be able to do. The defaults are those of a call that is kept only as bytes."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from tapeduck.wire.jsontext import Json, as_objects, as_text, omit
from tapeduck.wire.message import Message, Opaque
from tapeduck.wire.reply import Reply
from tapeduck.wire.request import Request, Tool

Endpoint = Literal["chat", "responses", "messages", "completions", "embeddings", "other"]


class Inexpressible(Exception):
    """Names something that a request needs, and that a protocol has no way to say."""


class NeedsLiveState(Exception):
    """Says why a request cannot do without what the provider has stored."""


class StreamFolder:
    """Folds the events of a stream into the object that a plain call returns."""

    finished = False
    """The model has stopped by itself."""
    closed = False
    """The protocol's final event has come."""

    def add(self, event: Json) -> bool:
        """Returns whether the event held a token."""
        return False

    def add_text(self, data: bytes) -> bool:
        """A short cut for an event that only adds text. Returns False if it must go to `add`."""
        return False

    def result(self) -> Json:
        return {}


class WireProtocol:
    name: Endpoint = "other"
    """The value of `calls.endpoint`."""
    title = "an unknown API"
    path = ""
    """How the path ends. Azure and gateways put anything before it."""
    is_decoded = False
    can_replay = False
    generates = True
    """Whether a model writes the reply, so that it has a temperature and output tokens."""
    is_conversation = False
    """Whether a call is a turn: it is linked, checked, and can be written in another such protocol."""
    repeats_a_reply = False
    """Whether it only fetches the reply to an earlier call, which must not be counted twice."""
    has_itemised_replies = False
    """Whether a reply's text and each of its tool calls are separate messages."""

    history_field: str | None = None
    system_field: str | None = None
    prompt_field: str | None = None
    """A field that holds the input in another form than messages."""
    limit_fields: tuple[str, ...] = ()
    """The names of the token limit, the one to write first."""
    cache_mark: str | None = None
    """A field of parts and tools that says where to cache. It changes no meaning."""
    result_id_field = "tool_call_id"
    use_id_field = "id"
    essential_fields: frozenset[str] = frozenset()
    """Replay never drops these to get past a refusal."""
    option_fields: frozenset[str] = frozenset()
    """The fields that `read_options` reads, besides those that every protocol has."""
    own_fields: frozenset[str] = frozenset()
    """Those of `Request.extras` that mean nothing, or something else, in another protocol."""
    shared_fields: frozenset[str] = frozenset()
    """Those that mean the same in each protocol that lists them."""
    modelled_keys: frozenset[str] = frozenset()
    """The keys of messages, parts and tools that the model holds. Translating reports any other as lost."""

    text_slots: frozenset[str] = frozenset()
    """The fields in which a stream sends text in fragments. Redaction joins them."""
    id_fields: frozenset[str] = frozenset()
    """The fields that hold no user's words. A call would stop making sense if redaction hit them."""
    final_marks: tuple[bytes, ...] = (b"[DONE]",)
    """A chunk that holds none of these does not end the stream."""

    key_header = "Authorization"
    key_variable = "OPENAI_API_KEY"
    home_host: str | None = None
    """Its maker's host, which no other maker's key is sent to."""
    required_headers: tuple[tuple[str, str], ...] = ()
    stream_fields: Json = {"stream": True}
    """What a request needs for a stream that reports its usage."""

    def recognises(self, method: str, path: str) -> bool:
        return method == "POST" and path.endswith(self.path)

    def model_of(self, path: str, body: Json) -> str | None:
        return as_text(body.get("model"))

    def wants_stream(self, path: str, body: Json) -> bool:
        return body.get("stream") is True

    def can_continue(self, request: Request) -> bool:
        """Whether a later request may name the response to this one, in place of sending the history."""
        return False

    def items(self, body: Json) -> list[Json]:
        """The JSON of each message in the history field. Bare text is one message from the user."""
        value = body.get(self.history_field or "")
        listed = value if isinstance(value, list) else [] if value is None else [value]
        return [item if isinstance(item, dict) else {"role": "user", "content": item} for item in listed]

    def with_items(self, body: Json, items: list[Json]) -> Json:
        return body | {self.history_field or "": items}

    def read_request(self, body: Json) -> Request:
        system = body.get(self.system_field or "")
        items = [{"role": "system", "content": system}] if system else []
        messages = tuple(map(self.read_message, items + self.items(body)))
        return replace(self.read_options(body), messages=messages)

    def read_options(self, body: Json) -> Request:
        """The request without its messages."""
        return Request()

    def read_message(self, item: Json) -> Message:
        return Message("unknown", (Opaque(item),), item)

    def read_tool(self, tool: Json) -> Tool:
        return Tool(as_text(tool.get("type")) or "unknown", as_text(tool.get("name")), tool)

    def read_tools(self, tools: Any) -> tuple[Tool, ...]:
        return tuple(map(self.read_tool, as_objects(tools)))

    def read_reply(self, response: Json) -> Reply:
        """Its messages, usage and finish reason. Errors are read alike for every protocol."""
        return Reply()

    def stream_folder(self) -> StreamFolder:
        return StreamFolder()

    def write_request(self, request: Request, losses: list[str]) -> Json:
        """Adds to `losses` what it had to leave out or change. Raises Inexpressible."""
        raise Inexpressible("messages")

    def write_messages(self, messages: Sequence[Message], losses: list[str]) -> list[Json]:
        raise Inexpressible("messages")

    def write_tool(self, tool: Tool) -> Json:
        raise Inexpressible("tools")

    def write_reply(self, reply: Reply) -> Json:
        raise Inexpressible("replies")

    def write_stream(self, response: Json, request: Json) -> list[bytes]:
        """The events that a model would have sent for this plain response."""
        raise Inexpressible("streams")

    def with_text(self, message: Message, text: str) -> Json | None:
        """The JSON of an assistant message with other words and the same tool calls. None if it is empty."""
        return message.raw | {"content": text or None} if text or message.own_tool_uses else None

    def as_history(self, message: Message) -> Json:
        """The JSON in which an app sends a message of a reply back."""
        return message.raw

    def hosted_tools(self, body: Json) -> Iterator[str]:
        """Names all that the provider would really run. An unknown type of tool counts."""
        return iter(())

    def detached(self, body: Json, changes: list[str], *, is_origin: bool) -> Json:
        """The request as it may be sent again, reading and writing nothing that the provider stores.

        `is_origin` says whether it goes to the model that made the recording. Raises NeedsLiveState.
        """
        return body

    def extras(self, body: Json) -> Json:
        """What `Request.extras` holds of a body."""
        known = (self.history_field, self.system_field, *self.limit_fields, *self.option_fields)
        return omit(body, "model", "tools", "tool_choice", "temperature", "top_p", *filter(None, known))
