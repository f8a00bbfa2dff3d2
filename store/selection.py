"""Which calls a command works on: the filters that all commands share, and how times are written."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Any

from tapeduck.store.errors import UsageError
from tapeduck.store.settings import parse_duration

MIN_ENDING = 4
"""The shortest ending that may stand for an id."""

_TEXTS = ("text", "redacted_text")
_TEXT_SEARCH = """(
    contains(lower(concat_ws(chr(10), reply_text, reasoning_text, refusal, error)), lower($text))
    OR call_id IN (
        SELECT call_id FROM tool_calls
        WHERE contains(lower(concat_ws(' ', name, arguments, output)), lower($text))
        UNION ALL
        SELECT call_id FROM store.all_call_rows WHERE contains(lower(other_text), lower($text))
    )
    OR call_id IN (
        SELECT call_id FROM (SELECT call_id, unnest(message_ids) AS id FROM store.all_call_rows)
        WHERE id IN (
            SELECT id FROM store.piece_texts
            WHERE contains(lower(text), lower($text)) OR contains(lower(other_text), lower($text))
        )
    )
)"""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """All given filters must hold."""

    since: datetime | None = None
    until: datetime | None = None
    conversation: str | None = None
    """An id, or a unique ending of one."""
    user: str | None = None
    code_version: str | None = None
    """A version, or the start of a commit hash."""
    model: str | None = None
    """The recorded model, as the request or the response names it."""
    tags: Sequence[tuple[str, str]] = ()
    text: str | None = None
    """Found, in any case, in any part of a message or the reply, or in the error."""
    redacted_text: str | None = None
    """What the redaction rules make of `text`. A call with either is found."""
    where: str | None = None
    """A SQL condition on the `calls` view. It is run as written, so it must come from the operator."""
    limit: int | None = None
    """Keeps the latest calls."""

    def condition(self) -> tuple[str, dict[str, Any]]:
        """A condition on the `calls` view, and its named parameters. `conversation` must be a whole id."""
        simple = {
            "since": "started_at >= $since",
            "until": "started_at < $until",
            "conversation": "conversation_id = $conversation",
            "user": "user_id = $user",
            "code_version": """(code_version = $code_version OR (code_version ^@ $code_version
                AND regexp_full_match($code_version, '[0-9a-f]{7,}')))""",
            "model": "$model IN (model, response_model)",
        }
        values = {name: value for name in simple if (value := getattr(self, name)) is not None}
        clauses = [simple[name] for name in values]
        if texts := {name: text for name in _TEXTS if (text := getattr(self, name)) is not None}:
            clauses.append(f"({' OR '.join(_TEXT_SEARCH.replace('$text', '$' + name) for name in texts)})")
            values |= texts
        for index, (key, value) in enumerate(self.tags):
            clauses.append(f"(tags ->> $key{index}) = $tag{index}")
            values |= {f"key{index}": "/" + key.replace("~", "~0").replace("/", "~1"), f"tag{index}": value}
        if self.where:
            clauses.append(f"({self.where}\n)")
        return " AND ".join(clauses) or "true", values

    def query(self, columns: str = "call_id") -> tuple[str, dict[str, Any]]:
        """A query for these columns of the selected calls, in no particular order."""
        condition, values = self.condition()
        latest = "" if self.limit is None else f" ORDER BY started_at DESC, call_id DESC LIMIT {self.limit:d}"
        return f"SELECT {columns} FROM calls WHERE {condition}{latest}", values


def parse_when(text: str, now: datetime | None = None) -> datetime:
    """An ISO date or time (local unless it has an offset), `today`, `yesterday`, or an age such as `7d`."""
    now = now or datetime.now().astimezone()
    word = text.strip().lower()
    try:
        if word in ("today", "yesterday"):
            day = now.date() - timedelta(days=word == "yesterday")
            return datetime.combine(day, time()).astimezone()
        if (seconds := parse_duration(word)) is not None:
            return now - timedelta(seconds=seconds)
        return datetime.fromisoformat(word.upper()).astimezone()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{text!r} is not a time. "
            "Write 2026-03-01, 2026-03-01T14:30, today, yesterday, 30m, 12h, 7d or 2w."
        ) from None
