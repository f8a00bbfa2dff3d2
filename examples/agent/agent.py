"""A small support agent with tools. It knows nothing of tapeduck.

python agent.py "The helmet of order A-1234 came broken."
"""

import json
import os
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any

import openai

MOST_STEPS = 8
ORDERS = {"A-1234": {"item": "helmet", "price": 120, "in_stock": True}}


def find_order(order: str) -> dict[str, Any]:
    """Look up an order's item, price and stock."""
    return ORDERS.get(order, {"error": "no such order"})


def refund(order: str) -> dict[str, Any]:
    """Pay the price of an order back."""
    return {"refunded": ORDERS[order]["price"]} if order in ORDERS else find_order(order)


def send_replacement(order: str) -> dict[str, Any]:
    """Send the item of an order again."""
    return {"sent": ORDERS[order]["item"]} if order in ORDERS else find_order(order)


TOOLS: dict[str, Callable[..., dict[str, Any]]] = {
    tool.__name__: tool for tool in (find_order, refund, send_replacement)
}
PARAMETERS = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
DECLARED: list[Any] = [
    {"type": "function", "function": {"name": name, "description": tool.__doc__, "parameters": PARAMETERS}}
    for name, tool in TOOLS.items()
]


def run_tool(name: str, arguments: str) -> str:
    try:
        result = TOOLS[name](**json.loads(arguments))
    except (KeyError, TypeError, ValueError) as error:
        result = {"error": repr(error)}
    print(f"[{name} {arguments}]")
    return json.dumps(result)


def answer(request: str) -> str:
    client = openai.OpenAI()
    now = datetime.now().astimezone().isoformat()
    messages: list[Any] = [
        {"role": "system", "content": f"You work for a bike shop. Look an order up first. It is {now}."},
        {"role": "user", "content": request},
    ]
    for _ in range(MOST_STEPS):
        response = client.chat.completions.create(
            model=os.environ.get("AGENT_MODEL", "gpt-5"), messages=messages, tools=DECLARED
        )
        reply = response.choices[0].message
        calls = [call for call in reply.tool_calls or [] if call.type == "function"]
        if not calls:
            return reply.content or ""
        messages.append(reply.model_dump(exclude_none=True))
        for call in calls:
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "I could not finish that."


if __name__ == "__main__":
    print(answer(" ".join(sys.argv[1:]) or "The helmet of order A-1234 came broken."))
