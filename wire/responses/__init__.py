"""OpenAI's Responses, and the calls around it that are billed or hold an answer."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tapeduck.wire import openai_forms
from tapeduck.wire.credentials import ITEMS, Places, settings_beside
from tapeduck.wire.endpoints import WEBSOCKET
from tapeduck.wire.jsontext import Json, as_count, as_flag, as_object, as_objects, as_text, leftovers, omit
from tapeduck.wire.message import COMPACTION
from tapeduck.wire.protocol import NeedsLiveState, StreamFolder, WireProtocol
from tapeduck.wire.reply import Reply
from tapeduck.wire.request import Request, Tool
from tapeduck.wire.responses import writing
from tapeduck.wire.responses.folding import FINAL_EVENTS, ResponsesFolder
from tapeduck.wire.responses.items import read_item

_BILLED_APART = ("image_generation_call", "code_interpreter_call", "file_search_call")
_STORED = re.compile(r"/responses/[^/]+(/cancel)?$")


class Responses(WireProtocol):
    name = "responses"
    title = "Responses"
    path = "/responses"
    is_decoded = can_replay = is_conversation = has_itemised_replies = True
    history_field: str | None = "input"
    system_field: str | None = "instructions"
    reply_field = "output"
    limit_fields = ("max_output_tokens",)
    result_id_field = use_id_field = "call_id"
    # Responses stores by default, so `store: false` is what keeps replay off live state.
    essential_fields = frozenset({"input", "instructions", "prompt", "text", "store"})
    option_fields = frozenset(
        {"text", "reasoning", "parallel_tool_calls", "user", "previous_response_id", "conversation"}
    )
    own_fields = frozenset(
        {"include", "truncation", "max_tool_calls", "context_management", "metadata", "top_logprobs"}
        | {"store", "background", "background_options", "stream_options", "storage_routing", "image"}
    )
    shared_fields = openai_forms.SHARED_FIELDS
    modelled_keys = frozenset(
        {
            "role",
            "content",
            "type",
            "id",
            "status",
            "text",
            "refusal",
            "call_id",
            "name",
            "arguments",
            "output",
        }
        | {"image_url", "detail", "file_id", "file_data", "file_url", "filename", "input_audio"}
        | {"description", "parameters", "strict"}
    )
    id_fields = openai_forms.ID_FIELDS | frozenset(
        {"call_id", "item_id", "previous_response_id", "created_at", "completed_at", "encrypted_content"}
    )
    final_marks = (b"[DONE]", *map(str.encode, FINAL_EVENTS))
    credential_places = settings_beside("instructions", "prompt", "text", "output_text") | {
        "input": ITEMS,
        "output": ITEMS,
    }
    home_host = "api.openai.com"

    read_message = staticmethod(read_item)
    write_request = staticmethod(writing.write_request)
    write_messages = staticmethod(writing.write_messages)
    write_reply = staticmethod(writing.write_reply)

    def recognises(self, method: str, path: str) -> bool:
        return method in ("POST", WEBSOCKET) and path.endswith(self.path)

    def reply_credential_places(self, is_stream: bool) -> Places:
        """A response repeats the settings of its request."""
        return {"response": self.credential_places, "item": ITEMS} if is_stream else self.credential_places

    def can_continue(self, request: Request) -> bool:
        return True

    def previous_id(self, body: Json) -> str | None:
        return as_text(body.get("previous_response_id"))

    def read_options(self, body: Json) -> Request:
        text, reasoning = as_object(body.get("text")), as_object(body.get("reasoning"))
        conversation = body.get("conversation")
        return Request(
            model=as_text(body.get("model")),
            tools=self.read_tools(body.get("tools")),
            tool_choice=openai_forms.read_tool_choice(body.get("tool_choice")),
            parallel_tool_calls=as_flag(body.get("parallel_tool_calls")),
            output_format=openai_forms.read_output_format(as_object(text.get("format"))),
            max_tokens=as_count(body.get("max_output_tokens", body.get("max_tokens"))),
            temperature=body.get("temperature"),
            top_p=body.get("top_p"),
            effort=as_text(reasoning.get("effort")),
            verbosity=as_text(text.get("verbosity")),
            user=as_text(body.get("user")),
            previous_id=self.previous_id(body),
            conversation=as_text(conversation) or as_text(as_object(conversation).get("id")),
            extras=self.extras(body)
            | leftovers("text", text, "format", "verbosity")
            | leftovers("reasoning", reasoning, "effort"),
        )

    def read_tool(self, tool: Json) -> Tool:
        is_function = tool.get("type") == "function"
        return openai_forms.read_function(tool, tool) if is_function else super().read_tool(tool)

    def read_reply(self, response: Json) -> Reply:
        output = as_objects(response.get("output"))
        messages = tuple(read_item(item, role="assistant") for item in output)
        searches = sum(
            item.get("type") == "web_search_call"
            and as_object(item.get("action")).get("type") in ("search", None)
            for item in output
        )
        usage = openai_forms.read_usage(response, web_searches=searches or None)
        if any(item.get("type") in _BILLED_APART for item in output):
            usage = replace(usage, has_other_charges=True)
        reply = Reply(
            choices=(messages,) if messages else (),
            usage=usage,
            is_pending=response.get("status") in ("queued", "in_progress"),
        )
        if response.get("status") == "completed":
            awaits_the_app = any(call.kind != "hosted" and call.output is None for call in reply.tool_calls)
            reply.finish_reason = "tool_calls" if awaits_the_app else "stop"
        elif response.get("status") == "incomplete":
            reason = as_text(as_object(response.get("incomplete_details")).get("reason"))
            reply.finish_reason = "length" if reason == "max_output_tokens" else reason or "incomplete"
        return reply

    def stream_folder(self) -> StreamFolder:
        return ResponsesFolder()

    def write_tools(self, tools: Sequence[Tool]) -> list[Json]:
        return list(map(writing.write_tool, tools))

    def write_stream(self, response: Json, request: Json) -> list[bytes]:
        return writing.write_stream(response)

    def hosted_tools(self, body: Json) -> Iterator[str]:
        """An item can bring tools too: as a list, or as an update that adds or replaces some."""
        yield from openai_forms.hosted_in(body)
        if body.get("prompt"):
            yield "any that its stored prompt has"
        for item in self.items(body):
            for tools in (item.get("tools"), *omit(as_object(item.get("tools")), "remove").values()):
                yield from openai_forms.hosted_among(tools)

    def detached(self, body: Json, changes: list[str], *, is_origin: bool) -> Json:
        if body.get("conversation") or body.get("previous_response_id"):
            raise NeedsLiveState("it names a conversation or response that is stored at the provider")
        if body.get("background"):
            changes.append("background dropped")
        if body.get("store") is not False:
            changes.append("store turned off")
        body = omit(body, "background", "background_options") | {"store": False}
        # Only the model that encrypted its reasoning can read it, and an id names something stored.
        items = self.items(body)
        thoughts = [item for item in items if item.get("type") == "reasoning"]
        if is_origin and thoughts and all(item.get("encrypted_content") for item in thoughts):
            return body
        if not is_origin and any(item.get("type") == COMPACTION for item in items):
            raise NeedsLiveState(
                "its history was compacted into a form that only the recorded model can read"
            )
        # An approval has no `call_id`: its answer names it by its id.
        approvals = [item["approval_request_id"] for item in items if item.get("approval_request_id")]
        kept = [
            item if item.get("id") in approvals else omit(item, "id")
            for item in items
            if item.get("type") != "reasoning"
        ]
        if kept == items:
            return body
        changes.append("stored item ids and reasoning dropped")
        return body | {"input": kept}


class Compaction(Responses):
    """A history is sent to be shortened. That is billed, but is no turn."""

    name = "other"
    path = "/responses/compact"
    purpose = COMPACTION
    can_replay = is_conversation = False


class StoredResponse(Responses):
    """A response is fetched or cancelled by its id. That is how a background response's answer comes."""

    name = "other"
    can_replay = is_conversation = False
    repeats_a_reply = True
    history_field = system_field = None

    def recognises(self, method: str, path: str) -> bool:
        found = _STORED.search(path)
        return found is not None and method == ("POST" if found[1] else "GET")
