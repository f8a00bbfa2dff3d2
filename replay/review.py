"""A person's marks on a run's results: what waits for one, making one, and taking it back.

Marks are rows in the journal like any other, so they can be made while `serve` records. The latest on a
result wins. Those that were made together share their time, by which they are also undone together.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from tapeduck.replay.report import queries
from tapeduck.store.archive import Archive
from tapeduck.store.errors import UsageError
from tapeduck.store.ids import short_id
from tapeduck.wire.jsontext import clean

Review = Literal["accepted", "rejected"]

LONGEST_NOTE = 2000

_OWN = "FROM store.results WHERE run_id = $run AND NOT is_control AND model = coalesce($model, model)"
_WAITS = "review IS NULL AND standing IN ('worse', 'changed', 'unread', 'unsure')"
_WAITS += " AND basis IS DISTINCT FROM 'expectation'"
# A result's pattern is all of its worst changes, so that accepting one kind accepts no other with it.
_PATTERNS = f"""
    SELECT call_id, model, list_sort(list(DISTINCT {queries.PATTERN})) AS patterns
    FROM replay_changes WHERE run_id = $run AND NOT is_control AND impact != 'wording'
        AND (impact != 'detail' OR (call_id, model) IN (SELECT (call_id, model) {_OWN} AND impact = 'detail'))
    GROUP BY call_id, model"""
_WAITING = f"""
    SELECT call_id, model, count(*) OVER () FROM own
    WHERE {_WAITS} AND ($pattern IS NULL OR list_contains(patterns, $pattern))
    ORDER BY {queries.WORST_FIRST} LIMIT $most OFFSET $skipped"""
_SAMPLE = f"""
    SELECT call_id, model, turn, count(*) OVER () FROM ({queries.SAMPLE})
    WHERE review IS NULL AND model = coalesce($model, model) ORDER BY model, turn LIMIT $most"""
_ALIKE = f""",
    results AS (FROM own WHERE answered),
    chosen AS (FROM results WHERE call_id IN $calls)
    SELECT call_id, model FROM results AS other WHERE call_id IN $calls OR ({_WAITS} AND EXISTS (
        FROM chosen WHERE chosen.model = other.model AND (
            (chosen.draft_sha256, chosen.response) = (other.draft_sha256, other.response)
            OR chosen.patterns = other.patterns
        )
    ))"""
_STANDING_MARKS = """
    SELECT * FROM store.all_review_rows WHERE run_id = $run
    QUALIFY row_number() OVER (PARTITION BY call_id, model ORDER BY reviewed_at DESC) = 1
        AND review IS NOT NULL"""
_LATEST_MARKS = f"""
    SELECT call_id, model, review, reviewed_at FROM ({_STANDING_MARKS})
    QUALIFY reviewed_at = coalesce($at::TIMESTAMPTZ, max(reviewed_at) OVER ())"""


class ResultKey(NamedTuple):
    call_id: str
    model: str


@dataclass(frozen=True)
class Queue:
    keys: list[ResultKey]
    total: int
    marked: int = 0
    """Of the first candidate's random sample, how many are marked."""

    @property
    def goal(self) -> int:
        """The next size at which that sample counts."""
        size = queries.FIRST_SAMPLE
        while size <= self.marked:
            size *= 2
        return min(size, self.marked + self.total)


@dataclass(frozen=True)
class Marks:
    """Those that were made together."""

    keys: list[ResultKey]
    review: Review
    at: datetime


def worst_first(
    archive: Archive,
    run_id: str,
    model: str | None,
    most: int,
    *,
    skipped: int = 0,
    pattern: str | None = None,
) -> Queue:
    values = {"run": run_id, "model": model, "pattern": pattern, "most": most, "skipped": skipped}
    rows = archive.query(_with_own(patterns=pattern is not None) + _WAITING, values).rows
    return Queue([ResultKey(*row[:2]) for row in rows], rows[0][2] if rows else 0)


def random_sample(archive: Archive, run_id: str, model: str | None, most: int) -> Queue:
    """What comes next in it. The order is fixed, so that nobody chooses what it holds."""
    rows = archive.query(_SAMPLE, {"run": run_id, "model": model, "most": most}).rows
    return Queue([ResultKey(*row[:2]) for row in rows], *((rows[0][3], rows[0][2] - 1) if rows else (0, 0)))


def marked_with(
    archive: Archive, run_id: str, call_ids: Sequence[str], model: str | None, *, whole_pattern: bool
) -> list[ResultKey]:
    """Their results, and those that wait with the same reply to the same request, or the same pattern."""
    if not call_ids:
        return []
    values = {"run": run_id, "calls": list(call_ids), "model": model}
    keys = [ResultKey(*row) for row in archive.query(_with_own(patterns=whole_pattern) + _ALIKE, values).rows]
    for call_id in call_ids:
        models = sorted({key.model for key in keys if key.call_id == call_id})
        if not models:
            whose = f" of {model}" if model else ""
            raise UsageError(f"Run {short_id(run_id)} has no reply{whose} to call {short_id(call_id)}.")
        if len(models) > 1:
            raise UsageError(
                f"Call {short_id(call_id)} has replies of {' and '.join(models)}. Name one with --model."
            )
    return keys


def _with_own(*, patterns: bool) -> str:
    """The candidates' results. Their patterns are NULL unless wanted, for those double a query's time."""
    if patterns:
        return f"WITH own AS (FROM ({_OWN}) LEFT JOIN ({_PATTERNS}) USING (call_id, model))"
    return f"WITH own AS (SELECT *, NULL::VARCHAR[] AS patterns {_OWN})"


def mark(
    archive: Archive, run_id: str, marks: Iterable[tuple[ResultKey, Review | None]], note: str | None = None
) -> None:
    if note and len(note) > LONGEST_NOTE:
        raise UsageError(f"A note holds at most {LONGEST_NOTE:,} characters, and this has {len(note):,}.")
    redacted = archive.spellings(clean(note))[-1] if note else None
    shared = {"run_id": run_id, "reviewed_at": datetime.now(UTC), "review_note": redacted}
    with archive.journal("review") as journal:
        for key, review in marks:
            journal.add_row("review_rows", shared | key._asdict() | {"review": review})


def latest_marks(archive: Archive, run_id: str, at: datetime | None = None) -> Marks | None:
    """Or those that were made `at` that time, as far as they still stand."""
    rows = archive.query(_LATEST_MARKS, {"run": run_id, "at": at}).rows
    return Marks([ResultKey(*row[:2]) for row in rows], *rows[0][2:]) if rows else None


def take_back(archive: Archive, run_id: str, keys: Sequence[ResultKey]) -> None:
    mark(archive, run_id, [(key, None) for key in keys])


def copy_marks(archive: Archive, source: str, run_id: str) -> None:
    """To a run that reads the same replies anew."""
    with archive.journal("review") as journal:
        for row in archive.query(_STANDING_MARKS, {"run": source}).dicts():
            journal.add_row("review_rows", row | {"run_id": run_id})
