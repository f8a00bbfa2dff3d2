"""Anthropic's Messages."""

from collections.abc import Iterator, Sequence

from tapeduck.wire.anthropic import reading, remedies, writing
from tapeduck.wire.anthropic.folding import AnthropicFolder
from tapeduck.wire.credentials import TOOLS, settings_beside
from tapeduck.wire.fragments import Fragment
from tapeduck.wire.jsontext import Json, as_count, as_flag, as_object, as_objects, as_text, leftovers, omit
from tapeduck.wire.message import Message, Reasoning, ToolUse
from tapeduck.wire.protocol import NeedsLiveState, StreamFolder, WireProtocol
from tapeduck.wire.refusals import Refusal, Remedy
from tapeduck.wire.request import OutputFormat, Request, Tool, ToolChoice

# An allow-list, less the date that ends each type: a new hosted tool must not run by default.
_RUN_BY_THE_APP = (
    "function",
    "bash",
    "text_editor",
    "computer",
    "computer_toolset",
    "browser_toolset",
    "memory",
    "wait",
    "tool_reference",
)
_LIVE_FIELDS = ("container", "thread", "fallback_credit_token")


class Anthropic(WireProtocol):
    name = "messages"
    title = "Anthropic Messages"
    path = "/messages"
    is_decoded = can_replay = is_conversation = True
    history_field = "messages"
    system_field = "system"
    reply_field = "stop_reason"
    limit_fields = ("max_tokens",)
    cache_mark = "cache_control"
    result_id_field = "tool_use_id"
    essential_fields = frozenset({"messages", "system", "output_config", "output_format"})
    diverting_fields = WireProtocol.diverting_fields | {"billing_policy"}
    option_fields = frozenset({"output_config", "output_format", "stop_sequences", "metadata"})
    own_fields = frozenset(
        {
            "thinking",
            "service_tier",
            "speed",
            "cache_control",
            "context_management",
            "compaction",
            "fallbacks",
        }
        | {
            "inference_geo",
            "resumption",
            "diagnostics",
            "billing_policy",
            "server_timeout_minutes",
            *_LIVE_FIELDS,
        }
    )
    modelled_keys = frozenset(
        {"role", "content", "type", "text", "source", "id", "name", "input", "tool_use_id", "is_error"}
        | {"description", "input_schema", "strict"}
    )
    id_fields = frozenset(
        {"id", "model", "role", "type", "usage", "tool_use_id", "signature", "encrypted_index"}
    )
    final_marks = (b"[DONE]", b"message_stop")
    credential_places = settings_beside(
        "messages",
        "system",
        "stop_sequences",
        "output_config",
        "output_format",
        "context_management",
        "compaction",
    ) | {"mcp_servers": TOOLS}
    key_header = "x-api-key"
    key_variable = "ANTHROPIC_API_KEY"
    url_variable = "ANTHROPIC_BASE_URL"
    home_host = "api.anthropic.com"
    required_headers = (("anthropic-version", "2023-06-01"),)

    read_message = staticmethod(reading.read_message)
    read_reply = staticmethod(reading.read_reply)
    write_request = staticmethod(writing.write_request)
    write_messages = staticmethod(writing.write_messages)
    write_reply = staticmethod(writing.write_reply)

    def recognises(self, method: str, path: str) -> bool:
        return super().recognises(method, path) and "/threads/" not in path  # OpenAI's Assistants

    def can_continue(self, request: Request) -> bool:
        return bool(request.extras.get("thread"))

    def with_items(self, body: Json, items: list[Json]) -> Json:
        """No message may open the history in the system's role, so such messages join the system prompt."""
        count = next((at for at, item in enumerate(items) if item.get("role") != "system"), len(items))
        if count:
            prompts = [body.get("system"), *(item.get("content") for item in items[:count])]
            body = body | {"system": [block for prompt in prompts for block in reading.blocks_of(prompt)]}
        return body | {"messages": items[count:]}

    def previous_id(self, body: Json) -> str | None:
        return as_text(as_object(body.get("thread")).get("previous_message_id"))

    def read_options(self, body: Json) -> Request:
        config, metadata = as_object(body.get("output_config")), as_object(body.get("metadata"))
        choice, stop = as_object(body.get("tool_choice")), body.get("stop_sequences")
        mode = {"any": "required", "tool": "function"}.get(str(choice.get("type")), str(choice.get("type")))
        is_serial = as_flag(choice.get("disable_parallel_tool_use"))
        form = as_object(config.get("format") or body.get("output_format"))
        return Request(
            model=as_text(body.get("model")),
            tools=self.read_tools(body.get("tools")),
            tool_choice=ToolChoice(mode, as_text(choice.get("name"))) if choice else None,
            parallel_tool_calls=None if is_serial is None else not is_serial,
            output_format=OutputFormat(as_object(form.get("schema"))) if form else None,
            max_tokens=as_count(body.get("max_tokens")),
            temperature=body.get("temperature"),
            top_p=body.get("top_p"),
            stop=tuple(filter(None, map(as_text, stop))) if isinstance(stop, list) else (),
            effort=as_text(config.get("effort")),
            user=as_text(metadata.get("user_id")),
            previous_id=self.previous_id(body),
            extras=self.extras(body)
            | leftovers("output_config", config, "format", "effort")
            | leftovers("metadata", metadata, "user_id"),
        )

    def read_tool(self, tool: Json) -> Tool:
        if tool.get("type") not in (None, "custom") or "input_schema" not in tool:
            return super().read_tool(tool)
        name, description = as_text(tool.get("name")), as_text(tool.get("description"))
        return Tool("function", name, tool, description, tool["input_schema"], as_flag(tool.get("strict")))

    def fragments(self, events: Sequence[Json]) -> Iterator[Fragment]:
        """A block of text may hold its first piece as it starts."""

        def as_delta(event: Json) -> Json:
            block = as_object(event.get("content_block"))
            return event | {"delta": block} if block.get("type") in ("text", "thinking") else event

        return super().fragments(list(map(as_delta, events)))

    def holds_bytes(self, part: Json) -> bool:
        return part.get("type") in ("base64", "redacted_thinking")

    def stream_folder(self) -> StreamFolder:
        return AnthropicFolder()

    def write_tools(self, tools: Sequence[Tool]) -> list[Json]:
        return list(map(writing.write_tool, tools))

    def write_stream(self, response: Json, request: Json) -> list[bytes]:
        return writing.write_stream(response)

    def with_text(self, message: Message, text: str) -> Json | None:
        uses = [part.raw for part in message.parts if isinstance(part, ToolUse) and part.kind != "hosted"]
        content = [{"type": "text", "text": text}, *uses] if text else uses
        return message.raw | {"content": content} if content else None

    def hosted_tools(self, body: Json) -> Iterator[str]:
        """A message can add tools too, and a compaction block repeats the additions that it replaced."""
        if body.get("mcp_servers"):
            yield "mcp_servers"
        blocks = [block for item in self.items(body) for block in as_objects(item.get("content"))]
        blocks += [change for block in blocks for change in as_objects(block.get("tool_changes"))]
        additions = [as_object(block.get("tool")) for block in blocks if block.get("type") == "tool_addition"]
        added = [as_object(tool.get("definition")) or tool for tool in additions]
        for tool in self.read_tools([*as_objects(body.get("tools")), *added]):
            if tool.raw.get("type") and tool.kind.rstrip("_0123456789") not in _RUN_BY_THE_APP:
                yield tool.kind

    def detached(self, body: Json, changes: list[str], *, is_origin: bool) -> Json:
        if self.previous_id(body):
            raise NeedsLiveState("it continues a thread that is stored at the provider")
        changes += [f"{name} dropped" for name in _LIVE_FIELDS if body.get(name)]
        body, items = omit(body, *_LIVE_FIELDS), self.items(body)
        messages = [] if is_origin else list(map(self.read_message, items))
        if not any(isinstance(part, Reasoning) for message in messages for part in message.parts):
            return body
        changes.append("signed reasoning dropped from earlier replies")
        kept = [m.edited(lambda part: None if isinstance(part, Reasoning) else part.raw) for m in messages]
        return body | {"messages": [item for item in kept if item and item.get("content")]}

    def remedies(self, refusal: Refusal, body: Json) -> Iterator[Remedy]:
        return remedies.remedies(refusal)
