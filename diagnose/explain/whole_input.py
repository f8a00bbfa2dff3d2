"""All that a model was given in a call, with what the provider held for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tapeduck.diagnose.explain.blocks import message_text
from tapeduck.diagnose.explain.loading import load_tree
from tapeduck.diagnose.explain.tree import Tree, build_tree
from tapeduck.diagnose.link.prompt import read_prompt
from tapeduck.store.archive import Archive
from tapeduck.store.records import Call
from tapeduck.wire.stored import restore


@dataclass(frozen=True)
class InputMessage:
    hash: str
    role: str
    text: str | None
    """None where it was not kept."""


@dataclass(frozen=True)
class ModelInput:
    messages: Sequence[InputMessage]
    continues: str | None
    """The provider's id for a history that comes before these messages, and is not at hand."""


def own_input(call: Call) -> ModelInput:
    """Only what the request itself holds."""
    messages = [InputMessage(m.hash, m.role, message_text(restore(call.protocol, m))) for m in call.messages]
    return ModelInput(messages, _held_as(call))


def load_inputs(archive: Archive, first: Call, second: Call) -> tuple[ModelInput, ModelInput]:
    """A conversation is read only if one of the requests leans on what the provider has stored."""
    if not any(_held_as(call) or read_prompt(call).has_references for call in (first, second)):
        return own_input(first), own_input(second)
    names = filter(None, {first.conversation_id, second.conversation_id})
    trees: dict[str | None, Tree] = {name: load_tree(archive, name) for name in names}
    return _whole(first, trees.get(first.conversation_id)), _whole(second, trees.get(second.conversation_id))


def _whole(call: Call, tree: Tree | None) -> ModelInput:
    if tree is None or (index := tree.index_of(call.call_id)) is None:
        tree, index = build_tree([call]), 0
    lines = [tree.lines[number] for number in tree.turns[index].sent]
    held = [_held_as(tree.turns[at].call) for at in tree.path(index)]
    return ModelInput([InputMessage(m.hash, m.role, m.text) for m in lines], held[0] if all(held) else None)


def _held_as(call: Call) -> str | None:
    return call.previous_response_id or read_prompt(call).options.conversation
