"""Made-up traffic in Anthropic's Messages protocol."""

import json

from tests.support import traffic

MODEL = "claude-haiku-4-5"
USAGE = {"input_tokens": 12, "output_tokens": 5}
TOOLS = [{"name": "find", "input_schema": {"type": "object", "properties": {"order": {"type": "string"}}}}]


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def tool_use(call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": "find", "input": arguments}


def tool_result(call_id, content):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def message(*blocks, usage=USAGE, model=MODEL):
    blocks = [text(block) if isinstance(block, str) else block for block in blocks]
    reason = "tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn"
    head = {"id": "msg_1", "type": "message", "model": model, "stop_reason": reason, "stop_sequence": None}
    return head | assistant(*blocks) | {"usage": usage}


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def stream(start, kind, field, *fragments):
    """One block that begins as `start`, and grows by these fragments."""
    deltas = [event("content_block_delta", index=0, delta={"type": kind, field: one}) for one in fragments]
    return [
        event("message_start", message=message() | {"stop_reason": None}),
        event("content_block_start", index=0, content_block=start),
        *deltas,
        event("content_block_stop", index=0),
        event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 9}),
        event("message_stop"),
    ]


def call(history, reply, *, params=None, **fields):
    """`reply` is text, a whole response, or a stream."""
    request = {"model": MODEL, "max_tokens": 100, "messages": history, **(params or {})}
    response = message(reply) if isinstance(reply, str) else reply
    return traffic.exchange(request, response, path="/v1/messages", **fields)


def tool_loop(user, **fields):
    """Three calls: two parallel tool calls, their results in one message, and a further question."""
    params = {"system": [text("Be brief.")], "tools": TOOLS, "metadata": {"user_id": user}}
    uses = [tool_use(f"{user}1", order="A-1"), tool_use(f"{user}2", order="B-2")]
    asked = [traffic.user(f"Where are the two orders of {user}?")]
    results = [tool_result(f"{user}2", f"B-2 of {user} is lost"), tool_result(f"{user}1", [text("A-1 left")])]
    thinking = {"type": "thinking", "thinking": "Two look-ups.", "signature": "c2ln"}
    answered = [*asked, assistant(thinking, text("Looking."), *uses), traffic.user(results)]
    thanked = [*answered, traffic.assistant(f"One of {user}'s is lost."), traffic.user("Thanks.")]
    return [
        call(asked, message(thinking, "Looking.", *uses), params=params, **fields),
        call(answered, message("One of ", f"{user}'s is lost."), params=params, **fields),
        call(thanked, "Welcome.", params=params, **fields),
    ]
