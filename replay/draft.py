"""A request on its way to being sent again. Each step towards the wire makes one draft from another."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tapeduck.store.records import Endpoint
from tapeduck.wire.jsontext import dumps

Item = dict[str, Any]
"""A chat message, or an item of a Responses `input`."""

BYTES_PER_TOKEN = 4
LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_ITEMS_FIELD = {"chat": "messages", "responses": "input"}


class Skip(Exception):
    """Says why a call cannot be replayed, in words that many calls can share."""


@dataclass(frozen=True)
class Draft:
    endpoint: Endpoint
    body: dict[str, Any]
    """Shared between drafts, so never changed in place."""
    adjustments: tuple[str, ...] = ()

    @cached_property
    def encoded(self) -> bytes:
        return dumps(self.body)

    @property
    def has_items(self) -> bool:
        return self.endpoint in _ITEMS_FIELD

    @property
    def items(self) -> list[Item]:
        return as_items(self.body.get(_ITEMS_FIELD[self.endpoint])) if self.has_items else []

    def with_items(self, items: list[Item]) -> "Draft":
        return self if items == self.items else self.with_fields(**{_ITEMS_FIELD[self.endpoint]: items})

    def with_fields(self, /, **fields: Any) -> "Draft":
        if all(name in self.body and self.body[name] is value for name, value in fields.items()):
            return self
        return Draft(self.endpoint, self.body | fields, self.adjustments)

    def without(self, *names: str) -> "Draft":
        if self.body.keys().isdisjoint(names):
            return self
        return replace(self, body={name: value for name, value in self.body.items() if name not in names})

    def noting(self, *adjustments: str) -> "Draft":
        return replace(self, adjustments=tuple(dict.fromkeys((*self.adjustments, *adjustments))))

    def adjusted(self, changed: "Draft", adjustment: str) -> "Draft":
        """`changed` with the adjustment noted, or this very draft if nothing did change."""
        is_same = changed.endpoint == self.endpoint and changed.body == self.body
        return self if is_same else changed.noting(adjustment)


def as_items(value: Any) -> list[Item]:
    """Bare text is one message from the user."""
    listed = value if isinstance(value, list) else [] if value is None else [value]
    return [item if isinstance(item, dict) else {"role": "user", "content": item} for item in listed]


def is_instruction(item: Item) -> bool:
    return item.get("role") in ("system", "developer")


def split_instructions(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """The leading system messages, and the rest."""
    count = next((index for index, item in enumerate(items) if not is_instruction(item)), len(items))
    return items[:count], items[count:]


def omit(item: Item, *names: str) -> Item:
    return {name: value for name, value in item.items() if name not in names}
