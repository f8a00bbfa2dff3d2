"""Faults inside a system prompt: a template that was not filled in, and copies that pile up."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.checks.tools import UNSERIALISED
from tapeduck.diagnose.findings import Severity
from tapeduck.diagnose.link.node import key_of, telling

_EXAMPLE = re.compile(r"```.*?```|`[^`\n]*`|(?<![^\s`])[^\s`]*?/\{\S*", re.DOTALL)
"""Code and paths, where a placeholder is shown on purpose."""
_NAME = r"[A-Za-z_][\w.]{1,40}"
_SURE = re.compile(rf"\{{\{{ ?{_NAME} ?\}}\}}|\$\{{{_NAME}\}}|%\({_NAME}\)s|: undefined\b")
_LIKELY = re.compile(rf"(?<![\w\\{{\"'])\{{{_NAME}\}}")
_AS_A_FORM = re.compile(r"format|template|placeholder|replace|such as|e\.g\.|example|like", re.IGNORECASE)
_PILED = 3


def template_unfilled(context: Context) -> Iterator[Fault]:
    parent, call = context.parent, context.prompt.call
    if parent and parent.setup.system == context.prompt.setup.system:
        return
    for message in context.prompt.system_messages:
        if message.text and (found := _placeholder(message.text)):
            at, (is_shown, offset) = call.messages.index(message), found
            what = f"The system prompt at position {at} holds a placeholder or an object's name"
            cause = "the template was not filled in, or a variable is missing"
            fault = Fault("template_unfilled", "warning", f"{what}, at character {offset:,}.", cause)
            yield fault.excused("But it may show the model a form.") if is_shown else fault


@lru_cache(maxsize=64)
def _placeholder(text: str) -> tuple[bool, int] | None:
    """Whether the words before the surest one speak of a form, and where it stands."""
    if not ("{" in text or "%(" in text or "undefined" in text or "object" in text):
        return None
    prose = _EXAMPLE.sub(lambda example: " " * len(example[0]), text)
    starts = [found.start() for form in (_SURE, UNSERIALISED, _LIKELY) for found in form.finditer(prose)]
    return min(((bool(_AS_A_FORM.search(prose, max(0, at - 200), at)), at) for at in starts), default=None)


def prompt_copies(context: Context) -> int:
    parent, prompt = context.parent, context.prompt
    if parent and parent.setup.system == prompt.setup.system:
        return parent.prompt_copies
    return max((_most_copies(m.fingerprints) for m in prompt.system_messages), default=0)


@lru_cache(maxsize=64)
def _most_copies(passages: tuple[int, ...]) -> int:
    """Only where copies make up much of the prompt: retrieved documents may share a line."""
    counts = Counter(telling(passages))
    most = max(counts.values(), default=0)
    is_much = 3 * (counts.total() - len(counts)) >= counts.total()
    return most if is_much or most < _PILED or len(counts) < 12 else 0


def prompt_piles_up(context: Context) -> Iterator[Fault]:
    parent, prompt = context.parent, context.prompt
    if parent is None or prompt.pasted or parent.setup.system == prompt.setup.system:
        return
    sizes = (*parent.prompt_sizes[-2:], prompt.setup.system_chars)
    has_grown = len(sizes) == _PILED and sizes[0] < sizes[1] < sizes[2]
    if has_grown and (copies := prompt_copies(context)) > parent.prompt_copies >= _PILED - 1:
        what = f"The system prompt holds the same text {copies} times, and more on each turn."
        cause = "something is appended to the stored prompt, not to a copy of it"
        yield Fault("message_duplicated", "error", what, cause, subject="piling")


def system_prompt_duplicated(context: Context) -> Iterator[Fault]:
    """An app may repeat its prompt once as a reminder. One more copy on each turn is a bug."""
    system, parent = context.prompt.setup.system, context.parent
    if len(system) == len(set(system)):
        return
    [(key, count)] = Counter(system).most_common(1)
    is_doubled = system[0] == system[1] == key_of(context.prompt.call.messages[1].hash)
    is_piling = count > 2 and (parent is None or count > parent.setup.system.count(key) or key == system[0])
    what = f"{'The system prompt' if key == system[0] else 'A system message'} is sent {count} times."
    cause = "it is stored, and also added on each turn"
    severity: Severity = "error" if is_piling or is_doubled else "info"
    yield Fault("message_duplicated", severity, what, cause, subject="system")
