"""The marks under which the index files a call, and by which a later request looks for it."""

from functools import lru_cache
from hashlib import blake2b

from tapeduck.diagnose.link.node import Keys
from tapeduck.diagnose.link.prompt import Prompt

TIP_LENGTH = 4


def mark_of(*parts: str) -> int:
    """Six bytes. A collision only offers a candidate, which is then compared."""
    text = "\0".join(parts).encode(errors="surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=6).digest(), signed=True)


@lru_cache(maxsize=4096)
def home_mark(conversation: str | None) -> int:
    """Of every call in a conversation."""
    return mark_of("home", conversation or "")


def side_mark(conversation: str | None) -> int:
    """Of each call there with which a side job or a sub-agent begins a run."""
    return home_mark(conversation) ^ 1


def tip_mark(named: str | None, user: str | None, keys: Keys) -> int:
    """Of a call with no child yet, by how its request and reply end. Its owner keeps like openings apart."""
    return mark_of(f"c{named}" if named else f"u{user or ''}", *keys[-TIP_LENGTH:])


def failure_mark(prompt: Prompt) -> int:
    """Of a failed call that has not been tried again, by its history up to the first open message."""
    return ~tip_mark(prompt.named, prompt.call.user_id, prompt.keys[: prompt.closed + 1])


def message_mark(key: str) -> int:
    """Of the call that first sent a question, or gave a reply."""
    return int(key[:12], 16)


def tool_call_mark(key: str, call_id: str) -> int:
    """Of the call whose reply ended with this tool call. Its id tells it from a stranger's equal one."""
    return mark_of("tool", key, call_id)


def example_mark(key: str) -> int:
    """Of a call that opened with this reply from another conversation."""
    return mark_of("example", key)


def asked_mark(passage: int) -> int:
    """Of a call whose question held this passage."""
    return passage << 2


def replied_mark(passage: int) -> int:
    return passage << 2 | 1


def held_mark(passage: int) -> int:
    """Of the first call that the app gave this passage: in a prompt, a document or a tool's result."""
    return passage << 2 | 2


def shown_mark(passage: int) -> int:
    """Of a call that has no question of its own, and whose prompt held this passage."""
    return passage << 2 | 3
