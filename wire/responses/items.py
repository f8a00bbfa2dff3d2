"""Reading the items of a Responses `input` or `output`.

There are some forty types, and new ones every few months. So they are read by their shape: a type that
ends in `_call` is a tool use, one that ends in `_output` is a result, and any other is opaque.
"""

from tapeduck.wire import openai_forms
from tapeduck.wire.jsontext import Json, as_json_text, as_text, omit, present, to_column
from tapeduck.wire.meaning import REFERENCE
from tapeduck.wire.message import (
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Reference,
    Text,
    ToolKind,
    ToolResult,
    ToolUse,
)

_OWN_CALLS = ("function_call", "custom_tool_call")
_OTHER_CALLS = ("mcp_approval_request", "program")
_OUTPUTS = ("output", "outputs", "result", "results", "error")
_BOOKKEEPING = (
    *(
        "type",
        "id",
        "call_id",
        "status",
        "caller",
        "created_by",
        "execution",
        "async",
        "name",
        "server_label",
    ),
    *("container_id", "approval_request_id", "fingerprint"),
)


def read_item(item: Json, role: str | None = None) -> Message:
    """`role` is for a message that names none."""
    kind = as_text(item.get("type")) or (
        REFERENCE if item.get("id") and len(present(item)) == 1 else "message"
    )
    if kind == "message":
        return openai_forms.read_message({"role": role} | item if role and "role" not in item else item)
    is_result = kind.endswith(("_output", "_response"))
    role = as_text(item.get("role")) or ("tool" if is_result else "assistant")
    parts = _result(item) if is_result else _parts(kind, item)
    return Message(role, tuple(parts), item, kind, as_text(item.get("id")))


def _parts(kind: str, item: Json) -> list[Part]:
    if kind in _OWN_CALLS:
        return [
            openai_forms.read_tool_use(item.get("call_id"), item, item, is_custom=kind != "function_call")
        ]
    if kind.endswith("_call") or kind in _OTHER_CALLS:
        return _provider_call(kind, item)
    if kind == "reasoning":
        return [Reasoning(openai_forms.text_of(item.get("summary") or item.get("content")), item)]
    if kind == REFERENCE:
        return [Reference(as_text(item.get("id")), item)]
    return [*openai_forms.read_content(item.get("content", item.get("output"))), Opaque(item)]


def _result(item: Json) -> list[Part]:
    content = openai_forms.read_content(item.get("content", item.get("output")))
    return [ToolResult(as_text(item.get("call_id")), tuple(content or [Opaque(item)]), item)]


def _provider_call(kind: str, item: Json) -> list[Part]:
    """Its input is every field that is neither output nor bookkeeping, so a new field is never missed."""
    inputs, outputs = (
        present(omit(item, *_BOOKKEEPING, *_OUTPUTS)),
        {k: item[k] for k in _OUTPUTS if item.get(k)},
    )
    if isinstance(action := inputs.get("action"), dict) and "sources" in action:
        inputs["action"], outputs["sources"] = omit(action, "sources"), action["sources"]
    who: ToolKind = "builtin" if "call_id" in item and item.get("execution") != "server" else "hosted"
    use = ToolUse(
        as_text(item.get("call_id") or item.get("id")),
        as_text(item.get("name")) or kind.removesuffix("_call"),
        as_json_text(inputs["arguments"] if inputs.keys() == {"arguments"} else inputs),
        item,
        who,
        as_text(item.get("server_label")),
    )
    if not outputs:
        return [use]
    return [use, ToolResult(use.id, (_output(kind, outputs),), is_error="error" in outputs, is_hosted=True)]


def _output(kind: str, outputs: Json) -> Part:
    if kind == "image_generation_call" and (picture := as_text(outputs.get("result"))):
        return Media("image", data=picture)
    first, *others = outputs.values()
    return Text(to_column(outputs) if others else as_json_text(first) or "")
