"""Faults in whose history was loaded, and when: races, stale reads, another user, a damaged state."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.findings import Severity
from tapeduck.wire.jsontext import canonical

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_NULL = "null"
_STATE_DEPTH = 3
_STATE_KEYS = 200
_KEY_CHARS = 80
_FROZEN_TURNS = 2
_RACE_CAUSE = "Likely cause: two tabs or workers each read the history, and the last to write it won."


def lost_update(context: Context) -> Iterator[Fault]:
    lost = context.overwritten
    has_ended = lost is not None and lost.ended <= context.prompt.started
    if lost and has_ended and not any(key in context.prompt.keys for form in lost.replies for key in form):
        detail = f"The history lacks a turn that ran at the same time as its neighbour. {_RACE_CAUSE}"
        yield Fault("lost_update", "error", detail, lost, lost.call_id[-12:])
    elif context.rival:
        detail = "Another turn of the conversation ran at the same time, so neither saw the other."
        yield Fault("lost_update", "info", detail, context.rival, context.rival.call_id[-12:])


def stale_history(context: Context) -> Iterator[Fault]:
    prompt, latest, siblings = context.prompt, context.latest, context.link.siblings
    if not (latest or siblings) or context.rival or any(node.sent == prompt.keys for node in siblings):
        return
    cause = "Likely cause: a cache or a read replica that is behind."
    if (
        latest
        and latest.revision is not None
        and (now := prompt.revision) is not None
        and now < latest.revision
    ):
        detail = f"The history's revision went back from {latest.revision:.15g} to {now:.15g}. {cause}"
        yield Fault("stale_history", "error", detail, latest, latest.call_id[-12:])
    elif context.link.parent and not prompt.window.branching:
        for node in siblings:
            is_resent = node.sent[-1:] == prompt.keys[-1:]
            if node.is_ok and context.link.is_same_agent(node, context.setup) and not is_resent:
                detail = f"The history lacks the finished turn {node.turn}, and branching is false. {cause}"
                yield Fault("stale_history", "error", detail, node, node.call_id[-12:])
                return
    elif context.link.parent and prompt.is_chained and _questions_passed_over(context) >= _FROZEN_TURNS:
        detail = (
            "This is at least the third question on the same previous response, so the model sees none "
            "of the turns since. Likely cause: previous_response_id is stored once, and never updated."
        )
        yield Fault("stale_history", "error", detail, siblings[0])
    elif context.link.parent and _questions_passed_over(context) == _FROZEN_TURNS:
        detail = (
            "This is the third question on the same history, which has stopped growing. Either the user "
            "edits one message again and again, or new turns are not stored, or a LIMIT keeps the oldest."
        )
        yield Fault("stale_history", "info", detail, siblings[0])


def _questions_passed_over(context: Context) -> int:
    link = context.link
    asked = {
        node.sent[-1:] for node in link.siblings if node.is_ok and link.is_same_agent(node, context.setup)
    }
    return 0 if context.prompt.keys[-1:] in asked else len(asked)


def user_changed(context: Context) -> Iterator[Fault]:
    before, user = context.link.parent or context.link.forgotten, context.prompt.call.user_id
    if before and user and before.branch.user and before.branch.user != user:
        detail = (
            "The turns before this one belong to another user. "
            "Likely cause: a conversation is loaded without checking its owner, or its id is not unique."
        )
        yield Fault("user_changed", "error", detail, before)


def state_changed(context: Context) -> Iterator[Fault]:
    parent, state = context.link.parent, context.state
    if parent is None or state is None or state == parent.branch.state:
        return
    gone: list[str] = []
    for name, old in parent.branch.state.items():
        new = state.get(name)
        if new == old or any(name.startswith(f"{outer}.") for outer in gone):
            continue
        gone.append(name)
        old_type = old.partition(":")[0]
        # Inner keys are often data, such as the items of a cart.
        severity: Severity = "info" if "." in name and new is None else "warning"
        if any(key == name or key.startswith(f"{name}.") for key in context.settings.immutable_state):
            severity = "error" if _has_fixed(parent.branch.state, name) else severity
        if new is None:
            what = "is gone. Likely cause: the state was replaced instead of merged"
        elif _NULL not in (old, new) and new.partition(":")[0] != old_type:
            what = (
                f"changed from {old_type} to {new.partition(':')[0]}. Likely cause: "
                "how it is stored and read back"
            )
        elif severity == "error":
            what = (
                "changed, though the config calls it immutable. Likely cause: "
                "another session's state was loaded"
            )
        else:
            continue
        yield Fault("state_changed", severity, f"The state key {name} {what}.", subject=name)


def state_shape(state: Mapping[str, Any], immutable: Sequence[str], prefix: str = "") -> dict[str, str]:
    """The type of each key by its dotted name, with a hash of the value where that must not change."""
    shape: dict[str, str] = {}
    for key, value in list(state.items())[:_STATE_KEYS]:
        name = prefix + key[:_KEY_CHARS]
        shape[name] = _TYPES.get(type(value), _NULL)
        if name in immutable and value is not None:
            shape[name] += ":" + blake2b(canonical(value), digest_size=6).hexdigest()
        is_wanted = name.count(".") + 1 < _STATE_DEPTH and len(shape) < _STATE_KEYS
        if isinstance(value, dict) and (is_wanted or any(key.startswith(f"{name}.") for key in immutable)):
            shape |= state_shape(value, immutable, f"{name}.")
    return shape


def _has_fixed(shape: Mapping[str, str], name: str) -> bool:
    return any(":" in kind for key, kind in shape.items() if key == name or key.startswith(f"{name}."))
