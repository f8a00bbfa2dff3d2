"""What a check is given, and what it gives back."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from tapeduck.diagnose.findings import Severity
from tapeduck.diagnose.link.align import Alignment
from tapeduck.diagnose.link.forks import Fork
from tapeduck.diagnose.link.leaks import LeakedWords
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.node import Key, Node
from tapeduck.diagnose.link.prompt import Prompt
from tapeduck.diagnose.link.transition import Transition
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.pricing import Pricing
from tapeduck.terminal import count_of
from tapeduck.wire.meaning import REPLY, RESULT, SYSTEM, TOOL_CALL, USER

REFUSED = (400, 422)
"""The statuses with which a provider turns down what a request holds."""

_VOICES = {SYSTEM: "system", USER: "user", REPLY: "assistant", TOOL_CALL: "tool call", RESULT: "tool result"}
_NAMED_VOICES = 4


class Context(Struct, frozen=True, kw_only=True, gc=False):
    """One request, and all that is known around it."""

    prompt: Prompt
    link: Link
    parent: Node | None
    change: Alignment
    transition: Transition
    fork: Fork
    questions: int
    leak: LeakedWords | None
    state: dict[str, str]
    """The shape of the latest state snapshot."""
    settings: CheckSettings
    pricing: Pricing
    overwritten: Node | None
    """A turn that ran at the same time as the parent, or as a turn before it that it outlasted."""
    is_chore: bool
    is_routine: bool
    """Whether the question reads like a side call's. Looked up only where that could matter."""

    def at(self, index: int) -> str:
        return f"at position {self.prompt.position(index)}"


class Fault(Struct, frozen=True, gc=False):
    kind: str
    severity: Severity
    what: str
    cause: str = ""
    related: Node | None = None
    """The parent, unless given."""
    subject: str = ""
    """A branch reports each subject once."""
    is_symptom: bool = False
    """Whether any other damage to the history would explain it."""

    @property
    def detail(self) -> str:
        return f"{self.what} Likely cause: {self.cause}." if self.cause else self.what

    def excused(self, reason: str) -> "Fault":
        return replace(self, severity="info", what=f"{self.detail} {reason}", cause="")


def voice_of(key: Key) -> str:
    return _VOICES.get(key.voice, "unknown role")


def describe(keys: Iterable[Key]) -> str:
    """Such as `2 messages (user, assistant)`."""
    voices = list(map(voice_of, keys))
    more = ", …" if len(voices) > _NAMED_VOICES else ""
    return f"{count_of(len(voices), 'message')} ({', '.join(voices[:_NAMED_VOICES])}{more})"
