"""Faults in whose session was loaded: another user's, or one with a damaged state."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.findings import Severity
from tapeduck.diagnose.link.node import Node
from tapeduck.store.records import Call
from tapeduck.wire.jsontext import canonical, loads

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_NULL = "null"
_STATE_DEPTH = 3
_STATE_KEYS = 200
_KEY_CHARS = 80


def user_changed(context: Context) -> Iterator[Fault]:
    before = context.parent or context.link.forgotten
    if before and not context.prompt.may_be_user_of(before):
        cause = "a conversation is loaded without checking its owner, or its id is not unique"
        what = "The turns before this one belong to another user."
        yield Fault("user_changed", "error", what, cause, before)


def state_changed(context: Context) -> Iterator[Fault]:
    before, immutable = context.parent.state if context.parent else {}, context.settings.immutable_state
    gone: list[str] = []
    for name, old in before.items():
        new = context.state.get(name)
        if new == old or any(name.startswith(f"{outer}.") for outer in gone):
            continue
        gone.append(name)
        types = old.partition(":")[0], (new or "").partition(":")[0]
        is_fixed = any(":" in before.get(key, "") for key in immutable if f"{key}.".startswith(f"{name}."))
        if new is None:
            what, cause = "is gone", "the state was replaced instead of merged"
        elif _NULL not in types and types[0] != types[1]:
            what, cause = f"changed from {types[0]} to {types[1]}", "how it is stored and read back"
        elif is_fixed:
            what = "changed, though the config calls it immutable"
            cause = "another session's state was loaded"
        else:
            continue
        # Inner keys are often data, such as the items of a cart.
        severity: Severity = "error" if is_fixed else "info" if "." in name and new is None else "warning"
        yield Fault("state_changed", severity, f"The state key {name} {what}.", cause, subject=name)


def state_of(call: Call, parent: Node | None, immutable: Sequence[str]) -> dict[str, str]:
    """A call without a snapshot leaves the state as it was."""
    if call.state and call.state[0] == "{":
        return _shape(loads(call.state), immutable)
    return parent.state if parent else {}


def _shape(state: Mapping[str, Any], immutable: Sequence[str], prefix: str = "") -> dict[str, str]:
    """The type of each key by its dotted name, with a hash of the value where that must not change."""
    shape: dict[str, str] = {}
    for key, value in list(state.items())[:_STATE_KEYS]:
        name = prefix + key[:_KEY_CHARS]
        shape[name] = _TYPES.get(type(value), _NULL)
        if name in immutable and value is not None:
            shape[name] += ":" + blake2b(canonical(value), digest_size=6).hexdigest()
        is_wanted = name.count(".") + 1 < _STATE_DEPTH and len(shape) < _STATE_KEYS
        if isinstance(value, dict) and (is_wanted or any(key.startswith(f"{name}.") for key in immutable)):
            shape |= _shape(value, immutable, f"{name}.")
    return shape
