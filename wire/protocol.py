"""What a protocol must be able to do. The defaults are those of a call that is kept only as bytes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tapeduck.wire import sse
from tapeduck.wire.credentials import Place, Places
from tapeduck.wire.endpoints import route
from tapeduck.wire.fragments import DELTAS, Fragment, FragmentLayout
from tapeduck.wire.jsontext import Json, NotJSON, as_objects, as_text, loads, omit, with_value
from tapeduck.wire.message import Message, Opaque, ToolUse
from tapeduck.wire.refusals import Refusal, Remedy
from tapeduck.wire.reply import Reply
from tapeduck.wire.request import Edit, Request, Tool

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Inexpressible(Exception):
    """Names something that a request needs, and that a protocol has no way to say."""


class NeedsLiveState(Exception):
    """Says why a request cannot do without what the provider has stored."""


def arguments_object(use: ToolUse) -> Json:
    """For a protocol that takes a tool's arguments parsed. Raises Inexpressible."""
    with suppress(NotJSON):
        if isinstance(value := loads((use.arguments or "").strip() or "{}"), dict):
            return value
    raise Inexpressible("tool arguments that are no JSON object")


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
    name = "other"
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
    purpose: str | None = None
    """What all its calls are for, if they are side calls of a conversation."""
    repeats_a_reply = False
    """Whether it only fetches the reply to an earlier call, which must not be counted twice."""
    has_itemised_replies = False
    """Whether a reply's text and each of its tool calls are separate messages."""
    resends_replies_in_pieces = False
    """Whether apps send a streamed reply back as one message for each event. `whole_reply` joins those."""
    takes_unknown_fields = True
    """Whether a field that no protocol defines is worth sending, since a gateway may know it."""

    history_field: str | None = None
    system_field: str | None = None
    system_places: tuple[tuple[str, ...], ...] = ()
    """Where that field is an object: each of its names, with the keys that lead in to its content."""
    prompt_field: str | None = None
    """A field that holds the input in another form than messages."""
    reply_field: str | None = None
    """A field that a whole response has, and a lone message lacks."""
    limit_fields: tuple[str, ...] = ()
    """The names of the token limit, the one to write first."""
    field_paths: Mapping[str, str] = {}
    """By chat's name for a setting, its dotted path in this protocol, where that differs."""
    path_fields: tuple[str, ...] = ()
    """Which of `model` and `stream` are sent in the path. A draft keeps them in its body until then."""
    cache_mark: str | None = None
    """A field of parts and tools that says where to cache. It changes no meaning."""
    result_id_field = "tool_call_id"
    use_id_field = "id"
    essential_fields: frozenset[str] = frozenset()
    """Replay never drops these to get past a refusal."""
    diverting_fields = frozenset(
        {"models", "route"}  # OpenRouter's
        | {"providerOptions.gateway.models", "providerOptions.gateway.byok"}  # Vercel's
        # The rest are LiteLLM's.
        | {"fallbacks", "context_window_fallbacks", "content_policy_fallbacks", "fallback_models"}
        | {"model_list", "user_config", "router_settings_override", "api_base", "base_url", "api_key"}
    )
    """The paths of those that bill someone else, or let another model answer. Replay always drops them."""
    option_fields: frozenset[str] = frozenset()
    """The fields that `read_options` reads, besides those that every protocol has."""
    own_fields: frozenset[str] = frozenset()
    """Those of `Request.extras` that mean nothing, or something else, in another protocol."""
    shared_fields: frozenset[str] = frozenset()
    """Those that mean the same in each protocol that lists them."""
    modelled_keys: frozenset[str] = frozenset()
    """The keys of messages, parts and tools that the model holds. Translating reports any other as lost."""

    fragment_layout: FragmentLayout = DELTAS
    """Where a stream sends text in pieces. Redaction joins them."""
    id_fields: frozenset[str] = frozenset()
    """The fields that hold no user's words. A call would stop making sense if redaction hit them."""
    app_objects = frozenset({"input", "output"})
    """An object in such a field is the app's own, so `id_fields` mean nothing inside it."""
    token_fields = frozenset({"logprobs"})
    """The fields that spell a reply out again, token by token. Redaction empties them."""
    final_marks: tuple[bytes, ...] = (b"[DONE]",)
    """A chunk that holds none of these does not end the stream."""

    credential_places: Places = Place.UNKNOWN
    """Where in a request credentials may stand. Masking touches nothing else."""
    key_header = "Authorization"
    key_variable = "OPENAI_API_KEY"
    preferred_key_variables: tuple[str, ...] = ()
    """Those that its SDK reads before `key_variable`."""
    url_variable = "OPENAI_BASE_URL"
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

    def tier_of(self, body: Json) -> str | None:
        """The service tier that a request asks for."""
        return as_text(body.get(self.field_paths.get("service_tier", "service_tier")))

    def previous_id(self, body: Json) -> str | None:
        """Of the stored response that a request continues."""
        return None

    def with_path_fields(self, path: str, body: Json) -> Json:
        """The body with all that its path says, which is the form that is edited and translated."""
        said = {"model": self.model_of(path, body), "stream": self.wants_stream(path, body)}
        return body | {name: said[name] for name in self.path_fields if said[name]}

    def prefix_of(self, path: str) -> str:
        """What a call in another protocol would keep of this path, such as an Azure deployment."""
        return path.rstrip("/").removesuffix(self.path)

    def write_path(self, body: Json, like: str) -> str:
        """The path of a request. `like` is that of another to the same upstream, and ends in `path`."""
        return like

    def write_query(self, body: Json, query: str) -> str:
        """`query` holds the parameters that the caller wants sent."""
        return query

    def locate(self, base_url: str, path: str) -> tuple[str, str]:
        """Where a client's path leads at an upstream: the base URL to use, and what to add to it."""
        return base_url, route(path)[1]

    def credential(self, key: str, header: str | None = None) -> tuple[str, str]:
        """The header that carries a key. `header` is the name that the user chose for it."""
        name = header or self.key_header
        return name, f"Bearer {key}" if name.lower() == "authorization" else key

    def reply_credential_places(self, is_stream: bool) -> Places:
        """Where a reply repeats the credentials of its request, or gives new ones."""
        return Place.CONTENT if self.is_decoded else Place.UNKNOWN

    def can_continue(self, request: Request) -> bool:
        """Whether a later request may name the response to this one, in place of sending the history."""
        return False

    def items(self, body: Json) -> list[Json]:
        """The JSON of each message in the history field. Bare text is one message from the user."""
        value = body.get(self.history_field or "")
        listed = value if isinstance(value, list) else [] if value is None else [value]
        return [item if isinstance(item, dict) else {"role": "user", "content": item} for item in listed]

    def whole_reply(self, pieces: list[Json]) -> Json:
        raise Inexpressible("a reply in pieces")

    def with_items(self, body: Json, items: list[Json]) -> Json:
        return body | {self.history_field or "": items}

    def edited(self, body: Json, edit: Edit) -> Json:
        """All that the edit does not name stays as it is. Its tools must be in this protocol's form."""
        fields: list[tuple[str, Any]] = []
        if edit.model:
            fields.append(("model", edit.model))
        if edit.stream is not None:
            body = omit(body, "stream", "stream_options") | (self.stream_fields if edit.stream else {})
        if self.is_conversation and edit.system_prompt is not None:
            body = self.with_system_prompt(body, edit.system_prompt)
        if self.is_conversation and edit.tools:
            fields.append(("tools", edit.tools))
        elif self.is_conversation and edit.tools is not None:
            fields += [("tools", None), ("tool_choice", None), ("parallel_tool_calls", None)]
        if self.generates and edit.temperature is not None:
            fields.append(("temperature", edit.temperature))
        if self.generates:
            fields += edit.fields
        for name, value in fields:
            if name in _LIMIT_FIELDS:  # one token limit, under a name that this protocol knows
                body = omit(body, *_LIMIT_FIELDS)
                name = name if name in self.limit_fields else self.limit_fields[0]
            body = with_value(body, self.field_paths.get(name, name), value)
        return body

    def with_system_prompt(self, body: Json, text: str) -> Json:
        items = self.items(body)
        opening = [message for message in map(self.read_message, items[:1]) if message.speaker == "system"]
        if self.system_field and (body.get(self.system_field) or not opening):
            return body | {self.system_field: text}
        prompt = Message.of(opening[0].role if opening else "system", text)
        return self.with_items(body, self.write_messages([prompt], []) + items[len(opening) :])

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

    def stream_events(self, body: bytes, media: str | None) -> Iterator[sse.Event] | None:
        """None if the response is no stream. `media` is its Content-Type."""
        return sse.events(body) if sse.is_stream(body, media) else None

    def with_events(self, body: bytes, events: Sequence[sse.Event]) -> bytes:
        """A stream framed like `body`, with these events in place of its own."""
        return b"".join(sse.frame(event.data, event.name) for event in events)

    def fragments(self, events: Sequence[Json]) -> Iterator[Fragment]:
        return self.fragment_layout.find(events)

    def holds_bytes(self, part: Json) -> bool:
        """Whether the `data` of this object is an attachment or is encrypted, and so is not redacted."""
        return False

    def stream_folder(self) -> StreamFolder:
        return StreamFolder()

    def write_request(self, request: Request, losses: list[str]) -> Json:
        """Adds to `losses` what it had to leave out or change. Raises Inexpressible."""
        raise Inexpressible("messages")

    def write_messages(self, messages: Sequence[Message], losses: list[str]) -> list[Json]:
        raise Inexpressible("messages")

    def write_tools(self, tools: Sequence[Tool]) -> list[Json]:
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

    def remedies(self, refusal: Refusal, body: Json) -> Iterator[Remedy]:
        """What the refusal asks for by this protocol's own rules. They are tried before the general ones."""
        return iter(())

    def extras(self, body: Json) -> Json:
        """What `Request.extras` holds of a body."""
        known = (self.history_field, self.system_field, *self.limit_fields, *self.option_fields)
        return omit(body, "model", "tools", "tool_choice", "temperature", "top_p", *filter(None, known))
