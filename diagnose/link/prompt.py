"""A call as linking and checks see it: hashes, sizes and what the app declared."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from tapeduck.diagnose.link.node import ASSISTANT, KEY_LENGTH, Keys, Node, Setup, key_of
from tapeduck.store.records import Call
from tapeduck.wire.jsontext import as_count, as_object, as_text, loads
from tapeduck.wire.meaning import REFERENCE, SYSTEM, USER
from tapeduck.wire.message import COMPACTION
from tapeduck.wire.passages import Passages
from tapeduck.wire.protocol import WireProtocol
from tapeduck.wire.request import Request
from tapeduck.wire.stored import StoredMessage

CHARS_PER_TOKEN = 4
AWAY_MS = 60 * 60 * 1000
"""After so long a pause, a user may well have begun another conversation."""
_TELLING_CHARS = 20
"""People type shorter messages than this by chance."""

_WIDE = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]")
_SUMMARY_HEADING = re.compile(
    r"summary|so far|(earlier|previous) conversation|r[eé]sum[eéo]|zusammenfassung|摘要|总结|要約|요약", re.I
)
_MADE_UP_THREAD = re.compile(r"t-[0-9a-f]{12}")


class Window(Struct, frozen=True, gc=False):
    """What `window_config` declares."""

    strategy: str | None = None
    max_messages: int | None = None
    max_turns: int | None = None
    max_tokens: int | None = None
    reserve_tokens: int | None = None
    branching: bool = True

    def __str__(self) -> str:
        declared = {name: value for name, value in asdict(self).items() if type(value) in (str, int)}
        return ", ".join(f"{name} = {value}" for name, value in declared.items())

    @property
    def has_size(self) -> bool:
        return self.strategy != "full" and bool(self.max_messages or self.max_turns or self.max_tokens)

    @property
    def limits(self) -> bool:
        """Whether the app says that it leaves old messages out."""
        return self.has_size or self.strategy not in (None, "", "full")

    @property
    def summarises(self) -> bool:
        return self.strategy in ("summary", "hybrid")


class Prompt(Struct, frozen=True, kw_only=True, gc=False):
    call: Call
    messages: list[StoredMessage]
    """The history: all but the system messages and the silent ones."""
    keys: Keys
    closed: int
    """How many messages are past turns. The rest are the question or the tool results to be answered."""
    system_messages: list[StoredMessage]
    setup: Setup
    estimate: int
    """Of the input tokens, from the length of the text."""
    started: int
    ended: int
    """Epoch milliseconds."""
    window: Window
    options: Request
    """The request's parameters, without its messages and tools."""
    assembly: dict[str, Any]
    named: str | None
    """The conversation that the call itself names."""
    client_thread: str | None
    """The thread that it names."""
    hashing: str
    """Empty for plain hashes with passages. Erased text has no passages, and another host its own key."""
    last_voice: str | None
    is_question: bool
    is_alone: bool = False
    """Whether no other job has made a call of late, which spares looking for one."""
    held_as: str | None
    """The provider's id for a history that it holds, so that the request has only what is new."""

    # What `quotes.py` reads in its text
    passages: Passages = ()
    """Of the whole request, if no reply is a message of its own."""
    quotes: Sequence[Node] = ()
    """The turns among them of one conversation that may be its own, in the order of the text."""
    quoted: Node | None = None
    """The latest of those."""
    stranger: Node | None = None
    """A turn among them of another user's."""
    pasted: int = 0
    """How many of the messages stand in for the quoted turns."""
    question: Passages = ()
    """Of the new user message, less the history that it quotes."""
    words: bytes = b""
    """A byte for each of the question's last words. Empty if its text was not kept."""

    @property
    def is_chained(self) -> bool:
        return bool(self.held_as)

    @property
    def answered(self) -> int:
        """How many messages come up to the last assistant message, even if nothing follows it."""
        return len(self.keys) if self.last_voice in ASSISTANT else self.closed

    @property
    def compaction(self) -> StoredMessage | None:
        """The provider's own summary of the history before it."""
        found = [message for message in self.call.messages if message.kind == COMPACTION]
        return found[-1] if found else None

    @property
    def lead(self) -> int:
        """The first passage of the request, which tells one template from another."""
        return next((one for message in self.call.messages[:2] for one in message.fingerprints), 0)

    @property
    def revision(self) -> float | None:
        value = self.assembly.get("revision")
        if isinstance(value, str) and value.isdecimal() and len(value) < 19:
            value = int(value)
        return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None

    def position(self, index: int) -> int:
        """Where a message of the history stands in the request, as the `messages` view counts."""
        spoken = [at for at, message in enumerate(self.call.messages) if message.voice > SYSTEM]
        index = max(0, index - self.pasted)
        return spoken[index] if index < len(spoken) else len(self.call.messages)

    def heft(self, index: int) -> int:
        """The length to judge a short message by. A Chinese, Japanese or Korean sign is worth 2.5 letters."""
        message = self.messages[index]
        return message.chars + len(_WIDE.findall(message.text or "", 0, 2 * _TELLING_CHARS)) * 3 // 2

    def is_telling(self, index: int) -> bool:
        return self.heft(index) >= _TELLING_CHARS

    def since(self, node: Node) -> int:
        """Milliseconds from its end to this call's start."""
        return self.started - node.ended

    def asks_as(self, node: Node) -> bool:
        """Whether the two requests end with the same message."""
        return node.sent[-1:] == self.keys[-1:]

    def may_be_user_of(self, node: Node) -> bool:
        return None in (node.user, self.call.user_id) or node.user == self.call.user_id

    def may_join(self, node: Node) -> bool:
        return self.named in (None, node.conversation) and self.may_be_user_of(node)


def read_prompt(call: Call, window: str | None = None) -> Prompt:
    """`window` is declared for a call that has none of its own."""
    messages = [message for message in call.messages if message.hash >= USER]
    keys = tuple(map(key_of, [message.hash for message in messages]))
    prompts = [message for message in call.messages if SYSTEM <= message.hash < USER and message.chars]
    system = tuple([key_of(message.hash) for message in prompts])
    system_chars = sum([message.chars for message in prompts])
    chars = sum([message.chars for message in messages])
    tools = call.tools.hash[:KEY_LENGTH] if call.tools else None
    options = _read_options(call.protocol, call.params)
    started = int(call.started_at.timestamp() * 1000)
    last_voice = keys[-1].voice if keys else None
    return Prompt(
        call=call,
        messages=messages,
        keys=keys,
        closed=_closed(keys),
        system_messages=prompts,
        setup=Setup(call.model, tools, system, system_chars, options.max_tokens, bool(options.output_format)),
        estimate=(chars + system_chars + (call.tools.chars if call.tools else 0)) // CHARS_PER_TOKEN,
        started=started,
        ended=started + int(call.duration_ms or 0),
        window=_read_window(call.window_config or window),
        options=options,
        assembly=json_object(call.assembly),
        named=None if call.inferred else call.conversation_id,
        client_thread=client_thread(call.thread_id),
        hashing="erased" if call.is_erased else call.key_id,
        last_voice=last_voice,
        is_question=last_voice == USER,
        held_as=call.previous_response_id or options.conversation,
    )


def has_references(call: Call) -> bool:
    """Whether it names replies by their ids."""
    return call.protocol.has_itemised_replies and any(m.kind == REFERENCE for m in call.messages)


def made_up_thread(call_id: str) -> str:
    """The id of the thread that a call opens. It is derived, so that linking again gives the same."""
    return f"t-{blake2b(call_id.encode(), digest_size=6).hexdigest()}"


def client_thread(thread_id: str | None) -> str | None:
    """The id, if it is the client's own."""
    return None if thread_id is None or _MADE_UP_THREAD.fullmatch(thread_id) else thread_id


def names_a_summary(messages: Iterable[StoredMessage]) -> bool:
    return any(_SUMMARY_HEADING.search(message.text or "") for message in messages)


def json_object(column: str | None) -> dict[str, Any]:
    return as_object(loads(column)) if column else {}


@lru_cache(maxsize=64)
def _read_window(column: str | None) -> Window:
    fields = json_object(column)
    return Window(
        strategy=as_text(fields.get("strategy")),
        max_messages=as_count(fields.get("max_messages")),
        max_turns=as_count(fields.get("max_turns")),
        max_tokens=as_count(fields.get("max_tokens")),
        reserve_tokens=as_count(fields.get("reserve_tokens")),
        branching=fields.get("branching") is not False,
    )


@lru_cache(maxsize=16)
def _read_options(protocol: WireProtocol, column: str | None) -> Request:
    return protocol.read_options(json_object(column))


def _closed(keys: Keys) -> int:
    end = len(keys)
    while end and keys[end - 1].voice in ASSISTANT:
        end -= 1
    while end and keys[end - 1].voice not in ASSISTANT:
        end -= 1
    return end
