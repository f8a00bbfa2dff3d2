"""Two calls' inputs side by side: their messages aligned, and each setting that differs. Pure."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal

from msgspec import Struct

from tapeduck.diagnose.explain.tree import Line
from tapeduck.diagnose.link.align import shared_blocks
from tapeduck.diagnose.link.node import Key, key_of
from tapeduck.diagnose.link.prompt import read_prompt
from tapeduck.store.records import Call
from tapeduck.wire.blocks import message_text
from tapeduck.wire.differences import ABSENT, json_differences
from tapeduck.wire.jsontext import as_object, canonical, loads
from tapeduck.wire.meaning import SYSTEM
from tapeduck.wire.paths import write_path
from tapeduck.wire.stored import restore

_PLAIN_FIELDS = ("endpoint", "upstream", "model", "code_version", "conversation_id", "user_id", "purpose")
_JSON_FIELDS = ("params", "window_config", "assembly", "state", "tags")


class ModelInput(Struct, frozen=True):
    """All that a model was given in a call, with what the provider held for it."""

    messages: Sequence[Line]
    continues: str | None
    """The provider's id for a history that comes before these messages, and is not at hand."""


class Setting(Struct, frozen=True):
    """A value that differs. None stands for absent."""

    name: str
    first: Any
    second: Any


class Pair(Struct, frozen=True):
    """A message in one request or both, with its position and text in each.

    For a chained request, a position also counts the messages that the provider held.
    """

    change: Literal["same", "removed", "added", "changed", "moved"]
    role: str
    first: int | None
    second: int | None
    first_text: str | None
    second_text: str | None
    is_reply: bool = False
    """Whether the second request has here what the first call answered."""


class InputDiff(Struct, frozen=True):
    is_identical: bool
    """Byte for byte."""
    settings: Sequence[Setting]
    messages: Sequence[Pair]
    is_partial: bool = False
    """Whether the provider held a history that is not at hand, so that the histories were not compared."""


def diff_inputs(first: Call, second: Call, inputs: tuple[ModelInput, ModelInput] | None = None) -> InputDiff:
    """`inputs` are from `load_inputs`. Without them, only what the requests themselves hold is known."""
    old, new = _settings(first), _settings(second)
    settings = [found for name in old | new for found in _differing(name, old.get(name), new.get(name))]
    is_identical = first.request_sha256 is not None and first.request_sha256 == second.request_sha256
    before, after = inputs or (own_input(first), own_input(second))
    compared = before.messages
    if is_partial := before.continues != after.continues:
        compared = list(takewhile(lambda message: message.key.voice == SYSTEM, compared))
    pairs = list(_pairs(compared, after.messages, set(map(key_of, first.reply_hashes))))
    return InputDiff(is_identical, settings, pairs, is_partial)


def own_input(call: Call) -> ModelInput:
    """Only what the request itself holds."""
    texts = ((m, message_text(restore(call.protocol, m))) for m in call.messages)
    lines = [Line(key_of(m.hash), m.role, text, m.chars, 0) for m, text in texts]
    return ModelInput(lines, read_prompt(call).held_as)


def tools_by_name(call: Call) -> dict[str, Any]:
    """Empty where the text was not kept. A hosted tool goes by its type."""
    tools = call.protocol.read_tools(loads(call.tools.raw)) if call.tools and call.tools.raw else ()
    return {tool.name or tool.kind: as_object(tool.raw.get("function")) or tool.raw for tool in tools}


def _differing(name: str, first: Any, second: Any) -> Iterator[Setting]:
    """As JSON, where 1 is not true. In a tool's definition, each place that differs is named."""
    if isinstance(first, dict) and isinstance(second, dict):
        for path, *values in json_differences(first, second):
            place = f"{name}.{write_path(path)}".replace(".[", "[")
            yield Setting(place, *(None if value is ABSENT else value for value in values))
    elif canonical(first) != canonical(second):
        yield Setting(name, first, second)


def _settings(call: Call) -> dict[str, Any]:
    values = {name: getattr(call, name) for name in _PLAIN_FIELDS}
    for name in _JSON_FIELDS:
        values |= _flat(name, loads(getattr(call, name) or "{}"))
    if call.tools and call.tools.raw is None:
        values["tools"] = f"not kept, with the hash {call.tools.hash[:12]}"
    elif tools := tools_by_name(call):
        values |= {"tools": list(tools)} | {f"tools.{name}": tool for name, tool in tools.items()}
    return values


def _flat(name: str, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        return [(name, value)]
    return [pair for part, inner in value.items() for pair in _flat(f"{name}.{part}", inner)]


def _pairs(first: Sequence[Line], second: Sequence[Line], replied: set[Key]) -> Iterator[Pair]:
    old, new = [m.key for m in first], [m.key for m in second]

    def pair(change: Any, a: int | None, b: int | None) -> Pair:
        left, right = (None if at is None else side[at] for side, at in ((first, a), (second, b)))
        either = right or left
        assert either
        texts = [message.text if message else None for message in (left, right)]
        return Pair(change, either.role, a, b, texts[0], texts[1], a is None and either.key in replied)

    blocks = [*shared_blocks(old, new), (len(old), len(new), 0)]
    ends = [(0, 0), *((a + size, b + size) for a, b, size in blocks)]
    gaps = [(range(start[0], a), range(start[1], b)) for start, (a, b, _) in zip(ends, blocks, strict=False)]
    left_over = [a for removed, _ in gaps for a in removed]
    moves: dict[int, int] = {}
    for b in (b for _, added in gaps for b in added):
        if (a := next((a for a in left_over if old[a] == new[b]), None)) is not None:
            left_over.remove(a)
            moves[b] = a
    for (removed, added), (a, b, size) in zip(gaps, blocks, strict=True):
        gone = [at for at in removed if at not in moves.values()]
        for at in added:
            is_new = at not in moves and new[at] not in replied
            was = next((g for g in gone if is_new and old[g].voice == new[at].voice), None)
            while was is not None and (earlier := gone.pop(0)) != was:
                yield pair("removed", earlier, None)
            change = "moved" if at in moves else "added" if was is None else "changed"
            yield pair(change, moves.get(at, was), at)
        yield from (pair("removed", at, None) for at in gone)
        yield from (pair("same", a + step, b + step) for step in range(size))
