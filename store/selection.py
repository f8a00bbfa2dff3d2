"""Which calls a command works on: the filters that all commands share, and how times are written."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Any

from tapeduck.store.errors import UsageError
from tapeduck.store.settings import parse_duration

MIN_ENDING = 4
"""The shortest ending that may stand for an id."""

_TEXTS = ("text", "redacted_text")
_TEXT_SEARCH = """(
    contains(lower(reply_text), lower($text))
    OR contains(lower(concat_ws(chr(10), reasoning_text, refusal, error)), lower($text))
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

# A request's messages are stored with JSON's escapes spelled out, and a reply is not.
_ESCAPED_SEARCH = """call_id IN (
    SELECT call_id FROM calls WHERE regexp_matches(reply_text, $escaped)
    UNION ALL
    SELECT call_id FROM tool_calls WHERE regexp_matches(concat_ws(' ', arguments, output), $escaped)
)"""

PROVIDER_ID_CALLS = """
    SELECT call_id FROM store.all_call_rows WHERE response_id = $id AND NOT contains(path, $id)
    UNION
    SELECT call_id FROM store.all_call_rows
    WHERE regexp_matches(response_headers, $id_header) OR regexp_matches(request_headers, $id_header)"""
"""The calls with a response id or a request id. A later poll of a response is not the call that made it."""

_ID = re.compile(r"[\w.:=+/-]{1,200}", re.ASCII)
_CALL_ID_ENDING = re.compile(r"[0-9a-f-]{8,}")
"""A shorter one, such as 1234, is more likely meant as text."""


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
    """Found, in any case, in any part of a message or the reply, or in the error. Or an id of the call."""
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
            searches = [(_TEXT_SEARCH.replace("$text", "$" + name), {name: texts[name]}) for name in texts]
            searches += _other_searches(self.text or "")
            clauses.append(f"({' OR '.join(search for search, _ in searches)})")
            values |= {name: value for _, used in searches for name, value in used.items()}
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


def provider_id_values(text: str) -> dict[str, str] | None:
    """The parameters of PROVIDER_ID_CALLS, or None if the text is no id. Gateways name the header freely."""
    if not _ID.fullmatch(text):
        return None
    return {"id": text, "id_header": f'(?i:request[-_]?id)","{re.escape(text)}"'}


def _other_searches(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    if ids := provider_id_values(text):
        by_call = "suffix(call_id, $id)" if _CALL_ID_ENDING.fullmatch(text) else "call_id = $id"
        yield f"{by_call} OR call_id IN ({PROVIDER_ID_CALLS})", ids
    if not text.isascii():
        cases = (sorted({letter, letter.lower(), letter.upper()}) for letter in text)
        choices = ("|".join(re.escape(json.dumps(form)[1:-1]) for form in forms) for forms in cases)
        yield _ESCAPED_SEARCH, {"escaped": "(?i)" + "".join(f"(?:{choice})" for choice in choices)}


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
