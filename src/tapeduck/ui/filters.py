"""From the parameters of an address to a `Selection`. No text of a visitor's is ever run as SQL."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from tapeduck.store.errors import UsageError
from tapeduck.store.records import Outcome
from tapeduck.store.selection import Selection, parse_when

OUTCOMES = {"failed": "outcome != 'ok'"} | {name: f"outcome = '{name}'" for name in get_args(Outcome)}


@dataclass(frozen=True)
class Paging:
    """Numbered pages. A number past the end gives the last page."""

    asked: int
    total: int
    size: int

    @classmethod
    def of(cls, query: Mapping[str, str], total: int, size: int) -> "Paging":
        text = query.get("page", "1")
        if not (text.isdecimal() and len(text) < 9 and int(text) > 0):
            raise UsageError(f"The page {text!r} is not a number from 1 up.")
        return cls(int(text), total, size)

    @property
    def last(self) -> int:
        return max(-(-self.total // self.size), 1)

    @property
    def page(self) -> int:
        return min(self.asked, self.last)

    @property
    def skipped(self) -> int:
        return (self.page - 1) * self.size


def selection_of(query: Mapping[str, str]) -> Selection:
    since, until = when(query, "since"), when(query, "until")
    if since and until and since >= until:
        raise UsageError("Since must be earlier than until.")
    outcome = choice(query, "outcome", OUTCOMES)
    return Selection(
        since=since,
        until=until,
        conversation=query.get("conversation"),
        user=query.get("user"),
        code_version=query.get("code_version"),
        model=query.get("model"),
        tags=[_tag(text) for text in query.get("tag", "").split(",") if text.strip()],
        text=query.get("q"),
        where=OUTCOMES[outcome] if outcome else None,
    )


def when(query: Mapping[str, str], name: str) -> datetime | None:
    return parse_when(query[name]) if name in query else None


def choice(query: Mapping[str, str], name: str, allowed: Collection[str]) -> str | None:
    if name in query and query[name] not in allowed:
        raise UsageError(f"The {name} {query[name]!r} is not one of {', '.join(allowed)}.")
    return query.get(name)


def _tag(text: str) -> tuple[str, str]:
    key, equals, value = text.strip().partition("=")
    if not (key and equals):
        raise UsageError(f"The tag {text.strip()!r} is not KEY=VALUE.")
    return key, value
