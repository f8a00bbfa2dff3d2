"""Seeded traffic in which no two requests are alike."""

import itertools
import json
import random
from collections.abc import Iterator
from functools import cache

Request = tuple[bytes, int]
"""A body, and the number of the reply that the gateway should give to it."""

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
_SYSTEM_APART = {
    "responses": b'{"model":"gpt-4o","store":false,"instructions":%s,"input":[%s]}',
    "messages": b'{"model":"gpt-4o","max_tokens":1024,"system":%s,"messages":[%s]}',
}
_POOL_WORDS = 400_000
_numbers = itertools.count(1)


@cache
def _pool() -> str:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfwypvbgk", k=rng.randint(2, 9))) for _ in range(5000)]
    return " ".join(rng.choices(words, [1 / rank for rank in range(1, 5001)], k=_POOL_WORDS))


def text(number: int, size: int) -> str:
    start = number * 7919 % (len(_pool()) - size)
    return f"{number} {_pool()[start : start + size]}."


def reply_text(number: int) -> str:
    return text(number, 950 if number % 2 else 300)


def small() -> Iterator[Request]:
    """2 KB: a shared system prompt, and a question that is new."""
    prompt = _message("system", text(0, 900))
    while True:
        number = 2 * next(_numbers)
        yield _body([prompt, _message("user", text(number + 1, 1000))]), number


def conversations(first: int = 60, last: int = 140, protocol: str = "chat") -> Iterator[Request]:
    """100 KB and 100 messages on average: each conversation is met at 60 messages, and followed to 140."""
    while True:
        history = _new_history(first, protocol)
        while len(history) <= last:
            number = 2 * next(_numbers) + 1
            yield _body(history, protocol), number
            history.append(_message("assistant", reply_text(number), protocol))
            history.append(_message("user", text(number - 1, 950), protocol))


def strangers() -> Iterator[Request]:
    """100 KB, and all 100 messages are new each time: the worst case."""
    return conversations(100, 100)


def streamed() -> Iterator[Request]:
    return ((body[:-1] + b',"stream":true}', number) for body, number in small())


def _new_history(length: int, protocol: str) -> list[bytes]:
    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    return [_message(next(roles), text(2 * next(_numbers), 950), protocol) for _ in range(length)]


def _message(role: str, content: str, protocol: str = "chat") -> bytes:
    """As each protocol's SDK sends it back."""
    message: object = {"role": role, "content": content}
    if role == "system" and protocol != "chat":
        message = content
    elif role == "assistant" and protocol == "messages":
        message = {"role": role, "content": [{"type": "text", "text": content}]}
    elif role == "assistant" and protocol == "responses":
        message = {"type": "message", "role": role, "content": [{"type": "output_text", "text": content}]}
    return json.dumps(message, separators=(",", ":")).encode()


def _body(messages: list[bytes], protocol: str = "chat") -> bytes:
    if protocol == "chat":
        return b'{"model":"gpt-4o","messages":[' + b",".join(messages) + b"]}"
    return _SYSTEM_APART[protocol] % (messages[0], b",".join(messages[1:]))
