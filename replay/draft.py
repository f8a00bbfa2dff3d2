"""A request on its way to being sent again. Each step towards the wire makes one draft from another.

A draft stays in its protocol's own JSON, so that all which no step touches is sent as it was recorded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tapeduck.wire.jsontext import Json, dumps
from tapeduck.wire.message import Message
from tapeduck.wire.protocol import Endpoint, Inexpressible, WireProtocol
from tapeduck.wire.registry import named
from tapeduck.wire.request import Request
from tapeduck.wire.translation import translate

Item = Json
"""The JSON of one message."""

BYTES_PER_TOKEN = 4


class Skip(Exception):
    """Says why a call cannot be replayed, in words that many calls can share."""


@dataclass(frozen=True)
class Draft:
    endpoint: Endpoint
    body: Json
    """Shared between drafts, so never changed in place."""
    adjustments: tuple[str, ...] = ()

    @property
    def protocol(self) -> WireProtocol:
        return named(self.endpoint)

    @cached_property
    def encoded(self) -> bytes:
        return dumps(self.body)

    @cached_property
    def options(self) -> Request:
        """All but the messages."""
        return self.protocol.read_options(self.body)

    @property
    def has_items(self) -> bool:
        return self.protocol.is_conversation

    @property
    def items(self) -> list[Item]:
        return self.protocol.items(self.body)

    @cached_property
    def messages(self) -> list[Message]:
        """`items`, read. A system prompt that stands apart is not among them."""
        return list(map(self.protocol.read_message, self.items))

    def with_items(self, items: list[Item]) -> "Draft":
        return self if items == self.items else replace(self, body=self.protocol.with_items(self.body, items))

    def with_messages(self, messages: Sequence[Message]) -> "Draft":
        """Each is one of this protocol's own, or else was built by hand."""
        write = self.protocol.write_messages
        return self.with_items([item for m in messages for item in ([m.raw] if m.raw else write([m], []))])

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

    def translated(self, protocol: WireProtocol) -> "Draft":
        """Raises Skip if the protocol has no words for something that the model would need."""
        if protocol is self.protocol or not self.has_items:
            return self
        try:
            body, losses = translate(self.body, self.protocol, protocol)
        except Inexpressible as what:
            raise Skip(f"the target speaks {protocol.title}, which cannot express {what}") from None
        said = f"translated from {self.protocol.title} to {protocol.title}"
        return Draft(protocol.name, body, self.adjustments).noting(*losses, said)


def split_instructions(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The leading system messages, and the rest."""
    count = next((at for at, message in enumerate(messages) if message.speaker != "system"), len(messages))
    return messages[:count], messages[count:]
