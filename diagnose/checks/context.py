"""What a check is given, and what it gives back."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from tapeduck.diagnose.findings import Severity, counted
from tapeduck.diagnose.link.holders import Seepage
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.node import Node, Setup
from tapeduck.diagnose.link.origins import Origin
from tapeduck.diagnose.link.prompt import VOICE_NAMES, Prompt
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.pricing import Pricing
from tapeduck.wire.passages import Passages

_NAMED_VOICES = 4


class Context(Struct, frozen=True, kw_only=True, gc=False):
    """One request, and all that is known around it."""

    prompt: Prompt
    link: Link
    setup: Setup
    question: Passages
    """Those of the new user message, less the history that it quotes."""
    is_aside: bool
    """Whether it is a side call that nothing can continue, so that its history is no part of the branch."""
    is_side: bool
    """Whether it is that, or quotes the turn that it serves, or belongs to a sub-agent."""
    seepage: Seepage | None
    origins: Mapping[int, Origin]
    state: dict[str, str] | None
    """The shape of the state snapshot, if one was sent."""
    window: int | None
    """The model's, in tokens."""
    settings: CheckSettings
    pricing: Pricing
    rival: Node | None
    """A sibling that ran at the same time."""
    overwritten: Node | None
    """A turn that ran at the same time as the parent, or as a turn before it that it outlasted."""
    latest: Node | None
    """The conversation's last turn before this one started. Looked up only for a named or revised one."""
    side_calls: Sequence[Node]
    """Looked up only where the history has shrunk."""
    is_routine: bool
    """Whether the question reads like a side call's. Looked up only where that could matter."""


class Fault(Struct, frozen=True, gc=False):
    kind: str
    severity: Severity
    detail: str
    related: Node | None = None
    """The parent, unless given."""
    subject: str = ""
    """A branch reports each subject once."""
    is_symptom: bool = False
    """Whether any other damage to the history would explain it."""


def describe(keys: Iterable[str]) -> str:
    """Such as `2 messages (user, assistant)`."""
    voices = [VOICE_NAMES[key[0]] for key in keys]
    more = ", …" if len(voices) > _NAMED_VOICES else ""
    return f"{counted(len(voices), 'message')} ({', '.join(voices[:_NAMED_VOICES])}{more})"
