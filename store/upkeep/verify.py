"""Checking that the archive holds what it says: every reference, and every body against its hash."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from tapeduck.store.archive import Archive
from tapeduck.store.db import schema
from tapeduck.store.records import Call
from tapeduck.store.selection import Selection

_MISSING_PIECE = """
    SELECT DISTINCT call_id
    FROM (SELECT call_id, unnest(list_append(message_ids, tools_id)) AS id FROM store.all_call_rows)
    WHERE id IS NOT NULL AND id NOT IN (SELECT id FROM store.all_pieces)"""

_LOSSES = """
    SELECT noticed_at, cause, coalesce(is_damage, false), min(acknowledged_at)
    FROM store.all_losses LEFT JOIN store.all_acknowledged_losses USING (noticed_at)
    GROUP BY ALL ORDER BY noticed_at"""

_REFERENCES = {
    "refers to a message that is missing": _MISSING_PIECE,
    "is stored more than once": "SELECT call_id FROM calls GROUP BY ALL HAVING count(*) > 1",
    "has another number of messages than it should": """
        SELECT call_id FROM store.all_call_rows WHERE len(message_ids) != coalesce(message_count, 0)""",
    "refers to a message whose id is not unique": """
        SELECT DISTINCT call_id FROM (SELECT call_id, unnest(message_ids) AS id FROM store.all_call_rows)
        WHERE id IN (SELECT id FROM store.all_pieces GROUP BY id HAVING count(*) > 1)""",
    "has a finding whose related call is missing": """
        SELECT DISTINCT call_id FROM findings WHERE related_call_id NOT IN (SELECT call_id FROM calls)""",
    # An import may hold just a part of a conversation.
    "continues a call that is missing": """
        SELECT call_id FROM calls
        WHERE source = 'proxy' AND parent_call_id NOT IN (SELECT call_id FROM calls)""",
}


@dataclass(frozen=True)
class Defect:
    call_id: str
    problem: str


@dataclass(frozen=True)
class Loss:
    noticed_at: datetime
    cause: str
    is_damage: bool
    acknowledged_at: datetime | None


def known_losses(archive: Archive) -> list[Loss]:
    return [Loss(*row) for row in archive.query(_LOSSES).rows]


def acknowledge_losses(archive: Archive) -> int:
    """Those noticed so far. They stay on record. Returns how many were new."""
    new = [loss for loss in known_losses(archive) if not loss.acknowledged_at]
    with archive.journal("verify") as journal:
        for loss in new:
            journal.add_row(
                "acknowledged_losses", {"noticed_at": loss.noticed_at, "acknowledged_at": datetime.now(UTC)}
            )
    archive.catch_up()
    return len(new)


def verify(archive: Archive, on_call: Callable[[], None] = lambda: None) -> Iterator[Defect]:
    references = _REFERENCES | {
        f"is missing, but store.{table} refers to it": f"""
            SELECT call_id FROM store.all_{table} WHERE call_id IS NOT NULL
            EXCEPT SELECT call_id FROM calls"""
        for table, columns in schema.tables().items()
        if "call_id" in columns and table not in ("call_rows", "links")
    }
    privacy = archive.settings.privacy
    drops_calls = privacy.sample_rate < 1 and privacy.unsampled == "off"
    for problem, query in references.items():
        if drops_calls and "finding" in problem:
            continue  # a finding may rest on a call that sampling left out
        yield from (Defect(call_id, problem) for (call_id,) in archive.query(query).rows)
    for call in archive.calls(Selection(where=f"call_id NOT IN ({_MISSING_PIECE})")):
        yield from (Defect(call.call_id, problem) for problem in _body_faults(call))
        on_call()


def _body_faults(call: Call) -> Iterator[str]:
    for part in ("request", "response", "request_sha256", "response_sha256"):
        if call.tier == "full" and getattr(call, part) is None:
            yield f"has lost its {part}"
    for side in call.altered_bodies():
        yield f"has a {side} that does not match its hash"
