"""A Responses request in the words of Chat Completions, for gateways that have nothing else."""

from typing import Any

from tapeduck.replay.draft import Draft, Item, Skip, omit
from tapeduck.wire.jsontext import as_object, as_objects
from tapeduck.wire.messages import TEXT_PARTS, content_of

_TRANSLATED = ("input", "instructions", "max_output_tokens", "text", "reasoning", "tools", "tool_choice")
_WITHOUT_EQUAL = ("include", "truncation", "max_tool_calls", "context_management", "metadata", "top_logprobs")


def to_chat(draft: Draft) -> Draft:
    """Raises Skip if chat has no words for something that the model would need."""
    if draft.endpoint != "responses":
        return draft
    old = draft.body
    if old.get("prompt"):
        raise Skip("the target has only Chat Completions, which has no stored prompts")
    messages: list[Item] = (
        [{"role": "system", "content": old["instructions"]}] if old.get("instructions") else []
    )
    for item in draft.items:
        _append(messages, item)
    text, choice = as_object(old.get("text")), old.get("tool_choice")
    new = {
        "messages": messages,
        "max_tokens": old.get("max_output_tokens"),
        "tools": [chat_tool(_function(tool)) for tool in as_objects(old.get("tools"))] or None,
        "tool_choice": chat_tool(_function(choice)) if isinstance(choice, dict) else choice,
        "response_format": _response_format(as_object(text.get("format"))),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": as_object(old.get("reasoning")).get("effort"),
    }
    body = omit(old, "store", *_TRANSLATED, *_WITHOUT_EQUAL)
    body |= {name: value for name, value in new.items() if value is not None}
    lost = [f"{name} dropped: Chat Completions has none" for name in _WITHOUT_EQUAL if old.get(name)]
    return Draft("chat", body, draft.adjustments).noting(*lost)


def chat_tool(tool: Item) -> Item:
    """A function tool in either API's form, in chat's."""
    if tool.get("type") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": omit(tool, "type")}


def responses_tool(tool: Item) -> Item:
    # Responses takes a function for strict unless told otherwise, and chat does not.
    return (
        {"type": "function", "strict": False, **as_object(tool["function"])} if "function" in tool else tool
    )


def _function(tool: Item) -> Item:
    if tool.get("type") != "function":
        raise _no_words_for(f"{tool.get('type')} tools")
    return tool


def _append(messages: list[Item], item: Item) -> None:
    match item.get("type") or "message":
        case "message":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
        case "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            made = {"id": item.get("call_id"), "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(made)
        case "function_call_output":
            content = _content(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        case "reasoning":
            pass
        case kind:
            raise _no_words_for(f"{kind} items")


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    text, attachments = content_of({"content": content})
    return [_part(part) for part in as_objects(content)] if attachments else text or ""


def _part(part: Item) -> Item:
    kind = str(part.get("type"))
    if kind in TEXT_PARTS:
        return {"type": "text", "text": part.get("text")}
    if kind == "input_image" and part.get("image_url"):
        detail = {"detail": part["detail"]} if part.get("detail") else {}
        return {"type": "image_url", "image_url": {"url": part["image_url"], **detail}}
    if kind == "input_file" and not part.get("file_url"):
        return {"type": "file", "file": omit(part, "type")}
    if kind == "input_audio":
        return part
    raise _no_words_for(f"this kind of {kind}")


def _response_format(form: Item) -> Item | None:
    if form.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": omit(form, "type")}
    return form if form.get("type") == "json_object" else None


def _no_words_for(what: str) -> Skip:
    return Skip(f"the target has only Chat Completions, which cannot express {what}")
