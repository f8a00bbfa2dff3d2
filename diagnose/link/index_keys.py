"""The marks under which the index files a call, and by which a later request looks for it."""

from collections.abc import Iterator

from tapeduck.diagnose.link.index import index_key
from tapeduck.diagnose.link.prompt import Keys, Prompt
from tapeduck.wire.jsontext import as_text

TIP_LENGTH = 4
_SUMMARY_LENGTH = 40
_SUMMARY_MESSAGES = 4


def scope_of(named: str | None, user: str | None) -> str:
    """Keeps the many conversations that open alike from crowding one mark."""
    return f"c{named}" if named else f"u{user or ''}"


def tip_index_key(scope: str, keys: Keys) -> int:
    """Of a call that has no child yet, by how its request and reply end."""
    return index_key(scope, *keys[-TIP_LENGTH:])


def failure_index_key(scope: str, keys: Keys) -> int:
    """Of a failed call that has not been tried again, by its history up to the first open message."""
    return index_key("failed", scope, *keys[-TIP_LENGTH:])


def message_index_key(key: str) -> int:
    """Of the call that first sent a question, or gave a reply."""
    return int(key[:12], 16)


def tool_call_index_key(key: str, call_id: str) -> int:
    """Of the call whose reply ended with this tool call. Its id tells it from a stranger's equal one."""
    return index_key("tool", key, call_id)


def example_index_key(key: str) -> int:
    """Of a call that opened with this reply from another conversation."""
    return index_key("example", key)


def summary_index_key(text: str) -> int:
    """Of a side call, by the end of its reply: apps put their own words before a summary."""
    return index_key("summary", text.rstrip()[-_SUMMARY_LENGTH:])


def summary_index_keys(prompt: Prompt) -> Iterator[int]:
    """Those of the side calls whose reply an opening request may hold."""
    if call_id := as_text(prompt.assembly.get("summary_call_id")):
        yield index_key(call_id)
    for message in prompt.call.messages[:-1][:_SUMMARY_MESSAGES]:
        if message.text:
            yield summary_index_key(message.text)


def asked_index_key(passage: int) -> int:
    """Of a call whose question held this passage."""
    return passage << 2


def replied_index_key(passage: int) -> int:
    return passage << 2 | 1


def held_index_key(passage: int) -> int:
    """Of the first call that the app gave this passage: in a prompt, a document or a tool's result."""
    return passage << 2 | 2
