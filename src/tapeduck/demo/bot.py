"""A small support bot on the real SDK, and four releases of it that each have one real bug."""

import json
import sqlite3
from typing import Any

from openai import AsyncOpenAI

import tapeduck

Message = dict[str, Any]

SYSTEM = {"role": "system", "content": "You are the support assistant of a bicycle shop. Answer briefly."}
APOLOGY = {"role": "assistant", "content": "Sorry, I could not look that up."}
ORDERS = {
    "A-1234": {"item": "helmet", "price": 120, "arrives": "March 3"},
    "B-2210": {"item": "saddle", "price": 45, "arrives": "March 9"},
    "C-7781": {"item": "lamp", "price": 30, "arrives": "March 5"},
}
_ORDER = {"order": {"type": "string"}}
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": does,
            "parameters": {"type": "object", "properties": fields},
        },
    }
    for name, does, fields in [
        ("find_order", "Look up an order", _ORDER),
        ("refund", "Refund an order", _ORDER | {"amount": {"type": "number"}}),
    ]
]
_TOOL_ROUNDS = 3


class Bot:
    """It keeps each conversation in SQLite, and sends all of it on every turn."""

    version = "1.0"

    def __init__(self, sdk: AsyncOpenAI, model: str, db: sqlite3.Connection) -> None:
        self.sdk, self.model, self.db = sdk, model, db
        db.execute("CREATE TABLE IF NOT EXISTS history (id INTEGER PRIMARY KEY, user, conversation, message)")

    async def reply(self, user: str, conversation: str, text: str) -> None:
        self.save(user, conversation, {"role": "user", "content": text})
        await self.answer(user, conversation)

    async def answer(self, user: str, conversation: str) -> None:
        for _ in range(_TOOL_ROUNDS):
            said = await self.ask_model(user, conversation, self.load(user, conversation))
            self.save(user, conversation, said, *map(run_tool, said.get("tool_calls", [])))
            if "tool_calls" not in said:
                return

    async def ask_model(self, user: str, conversation: str, history: list[Message]) -> Message:
        messages: list[Any] = [SYSTEM, *history]
        completion = await self.sdk.chat.completions.create(
            model=self.model,
            messages=messages,
            tools=TOOLS,
            max_completion_tokens=120,
            extra_headers=tapeduck.headers(
                conversation=conversation,
                user=user,
                code_version=self.version,
                window={"strategy": "full", "branching": False},
                tags={"app": "tapeduck-demo"},
            ),
        )
        said = completion.choices[0].message.model_dump(
            include={"role", "content", "tool_calls"}, exclude_none=True
        )
        # A small model may break off inside a tool call, and servers refuse a history that holds one.
        return said if all(map(is_whole, said.get("tool_calls", []))) else APOLOGY

    def load(self, user: str, conversation: str) -> list[Message]:
        return self.select("WHERE conversation = ? ORDER BY id", conversation)

    def save(self, user: str, conversation: str, *messages: Message) -> None:
        rows = [(user, conversation, json.dumps(message)) for message in messages]
        self.db.executemany("INSERT INTO history (user, conversation, message) VALUES (?, ?, ?)", rows)

    def select(self, clauses: str, key: str) -> list[Message]:
        return [
            json.loads(row[0]) for row in self.db.execute(f"SELECT message FROM history {clauses}", [key])
        ]


class LimitedBot(Bot):
    """Someone made the query cheaper."""

    version = "1.1"

    def load(self, user: str, conversation: str) -> list[Message]:
        return self.select("WHERE conversation = ? ORDER BY id DESC LIMIT 5", conversation)[::-1]


class WrongKeyBot(Bot):
    """The query lost its conversation."""

    version = "1.2"

    def load(self, user: str, conversation: str) -> list[Message]:
        return self.select("WHERE user = ? ORDER BY id", user)


class RetryingBot(Bot):
    """A turn that fails is run again from the top, which saves the question again."""

    version = "1.3"
    next_read_fails = False

    async def reply(self, user: str, conversation: str, text: str) -> None:
        try:
            await super().reply(user, conversation, text)
        except sqlite3.OperationalError:
            await super().reply(user, conversation, text)

    def load(self, user: str, conversation: str) -> list[Message]:
        if self.next_read_fails:
            self.next_read_fails = False
            raise sqlite3.OperationalError("database is locked")
        return super().load(user, conversation)


class OverwritingBot(Bot):
    """It reads the history, waits for the model, and writes the whole history back."""

    version = "1.4"

    async def reply(self, user: str, conversation: str, text: str) -> None:
        history = [*self.load(user, conversation), {"role": "user", "content": text}]
        said = await self.ask_model(user, conversation, history)
        self.db.execute("DELETE FROM history WHERE conversation = ?", [conversation])
        self.save(user, conversation, *history, said, *map(run_tool, said.get("tool_calls", [])))
        if "tool_calls" in said:
            await self.answer(user, conversation)


def is_whole(call: dict[str, Any]) -> bool:
    try:
        json.loads(call["function"]["arguments"])
    except ValueError:
        return False
    return True


def run_tool(call: dict[str, Any]) -> Message:
    try:
        arguments = json.loads(call["function"]["arguments"])
        result = {"order": arguments["order"], **ORDERS[arguments["order"]]}
        if call["function"]["name"] == "refund":
            result["refunded"] = arguments.get("amount")
    except (ValueError, LookupError, TypeError):
        result = {"error": "no such order"}
    return {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}
