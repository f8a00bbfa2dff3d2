"""What is remembered of a call, so that later ones can be linked to it and checked against it."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal
from zlib import crc32

from msgspec import Struct

from tapeduck.diagnose.findings import Finding
from tapeduck.wire.meaning import REPLY, TOOL_CALL
from tapeduck.wire.passages import TELLING, Passages

Role = Literal["main", "side job", "sub-agent"]

ASSISTANT = (REPLY, TOOL_CALL)
KEY_LENGTH = 16
UNSAID = -1
"""The place of a message that was sent but not said on its branch: a copy, a leak, a summary, a rewrite."""
SUMMARY_CHARS = 20
"""A clock or a name changes a prompt's length by less."""

_PROMPT_DRIFT = 0.05
_VARYING_PROMPTS, _VARYING_REACH = 3, 2


class Key(str):
    """The start of a message's hash. It is a string, so that whole histories compare quickly."""

    __slots__ = ()

    @property
    def voice(self) -> str:
        return self[0]

    @property
    def words(self) -> str:
        """What the message says, whoever says it."""
        return self[1:]


Keys = tuple[Key, ...]


@lru_cache(maxsize=1 << 15)
def key_of(digest: str) -> Key:
    """Cached, so that a resent history is the same objects, which compare at once."""
    return Key(digest[:KEY_LENGTH])


def voice_at(keys: Keys, at: int) -> str | None:
    return keys[at].voice if 0 <= at < len(keys) else None


class Setup(Struct, frozen=True, array_like=True, gc=False):
    """What tells one job from another."""

    model: str | None
    tools: str | None
    system: Keys
    system_chars: int
    reply_limit: int | None
    has_format: bool

    def has_prompt_of(self, other: "Setup") -> bool:
        """A prompt that holds the time or a name changes its hash, but hardly its length."""
        if self.system[:1] == other.system[:1]:
            return True
        drift = abs(self.system_chars - other.system_chars)
        return bool(self.system and other.system) and drift <= _PROMPT_DRIFT * other.system_chars

    def has_options_of(self, other: "Setup") -> bool:
        mine = (self.model, self.tools, self.reply_limit, self.has_format)
        return mine == (other.model, other.tools, other.reply_limit, other.has_format)

    def is_like(self, other: "Setup") -> bool:
        return self.has_prompt_of(other) and self.has_options_of(other)


class Quotable(Struct, frozen=True, array_like=True, gc=False):
    """What it takes to find a reply among the passages of a later text."""

    start: int = 0
    length: int = 0
    digest: int = 0
    """Its first passage, how many it has, and a hash of them all."""

    @classmethod
    def of(cls, passages: Passages) -> "Quotable":
        return cls(passages[0], len(passages), crc32(array("q", passages))) if passages else cls()

    def places_in(self, text: Passages) -> list[int]:
        """Where the whole reply stands."""
        starts = [at for at, one in enumerate(text) if one == self.start] if self.start in text else []
        return [at for at in starts if self.of(text[at : at + self.length]) == self]


class ReplyItem(Struct, frozen=True, array_like=True, gc=False):
    """A part of a reply that a later request may name by its id."""

    reference: Key
    hash: Key
    chars: int
    tool_call_ids: tuple[str, ...]


class Node(Struct, frozen=True, kw_only=True, array_like=True, gc=False):
    # Its place
    id: int
    parent: int | None
    conversation: str | None
    inferred: bool
    thread: str
    role: Role
    is_aside: bool
    depth: int
    rival: int | None
    """A turn on another branch that ran at the same time, and that the next request should hold."""

    # The call
    call_id: str
    started: int
    ended: int
    user: str | None
    """The last one that was named."""
    code_version: str | None
    hashing: str
    """Calls that differ in this cannot be compared: see `Prompt.hashing`."""
    has_purpose: bool
    is_ok: bool
    input_tokens: int | None
    estimate: int
    tokens: int
    """The size of the request and its reply, at the higher of the provider's count and the estimate."""
    revision: float | None
    state: dict[str, str]
    own_findings: tuple[Finding, ...]
    """Those that stand whichever thread it turns out to be in."""

    # Its request
    setup: Setup
    lead: int
    starts_with_system: bool
    has_instructions: bool
    """Whether the system prompt was Responses `instructions`, which a chained request does not inherit."""
    prompt_copies: int
    """How often the most repeated passage stands in the system prompt."""
    cached_form: tuple[str, str]
    """Of the tools as they are written, and of the settings that a prompt cache depends on."""
    is_flat: bool
    """Whether its history is pasted into one message."""
    sent: Keys
    places: tuple[int, ...] | None
    """Where each key of `sent` stands in `said`. None if the two are the same."""
    given: Keys
    """For a side call, the messages of its conversation that it was sent."""
    asked: Passages
    """A few telling passages of the question."""
    asked_chars: int
    """The length of the last question."""
    words: bytes
    is_chore: bool

    # Its reply
    replies: tuple[Keys, ...]
    """The ways in which an app may send it back."""
    is_vague: bool
    """Whether the app may well hold another reply than the recorded one, as when a stream was stopped."""
    quotable: Quotable
    dictated: int
    """How often an opening's own prompt held the reply, as one that dictates a stock answer does."""
    told: Passages
    """Of a reply that may be a summary, a few telling passages."""
    items: tuple[ReplyItem, ...]
    argument_names: tuple[tuple[int, ...], ...]
    """Hashed, for each of its tool calls."""
    has_reasoning: bool
    """Whether one of those came with reasoning."""

    # Its branch, up to it
    said: Keys
    """All that was really said before this call's reply. It extends the parent's."""
    began: int
    opening_words: bytes
    preamble: int
    """How many messages came before the first recorded question: examples, a greeting, or older turns."""
    questions: int
    """How many calls answered the user, as opposed to a tool."""
    carries_history: bool
    """Whether a second question has been sent with the first one's reply."""
    compaction: Key
    """The key of the provider's latest summary."""
    has_cached: bool
    faults: dict[str, int]
    """What has been reported, and at which question it was last seen."""
    lapses: int
    is_summarised: bool = False
    counts_move: bool = False
    """Whether the provider's token counts have been seen to change."""
    prompt_sizes: tuple[int, ...] = ()
    """The lengths of the last few system prompts. Empty while there has been only one."""
    has_changed_lead: bool = False
    """Whether the first system message has ever changed."""

    @property
    def is_side(self) -> bool:
        return self.role != "main"

    @property
    def reply(self) -> Keys:
        return self.replies[0]

    @property
    def awaits_a_result(self) -> bool:
        return any(key.voice == TOOL_CALL for key in self.reply)

    @property
    def sent_places(self) -> Sequence[int]:
        return range(len(self.sent)) if self.places is None else self.places

    @property
    def has_varying_prompt(self) -> bool:
        """As where retrieved context goes into the system prompt. A clock hardly changes its length."""
        sizes = self.prompt_sizes
        return len(sizes) >= _VARYING_PROMPTS and max(sizes) - min(sizes) > SUMMARY_CHARS

    def is_usual(self, setup: Setup) -> bool:
        """Whether this may be the branch's own varying prompt, as opposed to another job's."""
        if not (self.has_varying_prompt and setup.system and setup.has_options_of(self.setup)):
            return False
        sizes = self.prompt_sizes
        return min(sizes) / _VARYING_REACH <= setup.system_chars <= max(sizes) * _VARYING_REACH


def telling(passages: Passages) -> list[int]:
    return [passage for passage in passages if passage & TELLING]


def telling_ends(passages: Passages) -> Passages:
    """The first telling one and the last two."""
    found = telling(passages)
    return (*found[:1], *found[1:][-2:])
