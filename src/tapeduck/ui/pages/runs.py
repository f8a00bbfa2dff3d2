"""Replay runs: the list, and one run's report with its differences."""

from dataclasses import dataclass

from tapeduck.replay.diff.verdict import VERDICTS
from tapeduck.replay.report.differences import load_differences
from tapeduck.replay.report.load import load_report
from tapeduck.replay.report.model import Report
from tapeduck.replay.report.wording import changes_under_test
from tapeduck.replay.run.run_log import Run, read_runs
from tapeduck.store.archive import Archive
from tapeduck.store.errors import UsageError
from tapeduck.ui.filters import choice
from tapeduck.ui.visit import View, Visit

PAGE_DIFFERENCES = 20
_PAGE_RUNS = 50

_COUNTS = """
    SELECT run_id, list(DISTINCT model ORDER BY model) AS models, histogram(verdict) AS counts
    FROM replay_results WHERE NOT is_control AND run_id IN (SELECT unnest(?)) GROUP BY run_id"""
_CHOSEN = """
    FROM replay_results
    WHERE run_id = $run AND NOT is_control AND verdict IN $verdicts
        AND model = coalesce($model, model) AND call_id = coalesce($call, call_id)"""
_WITH_REASON = (
    f"{_CHOSEN} AND contains(lower(coalesce(array_to_string(reasons, chr(10)), '')), lower($reason))"
)
_WORST = f"""
    SELECT call_id, model, count(*) OVER () AS total {_WITH_REASON}
    ORDER BY list_position($verdicts, verdict), rating IS DISTINCT FROM 'worse', similarity, call_id, model
    LIMIT {PAGE_DIFFERENCES} OFFSET $skipped"""
_REASONS = f"""
    SELECT reason, count(*) AS results FROM (SELECT unnest(list_distinct(reasons)) AS reason {_CHOSEN})
    GROUP BY reason ORDER BY results DESC, reason LIMIT 8"""


@dataclass(frozen=True)
class RunSummary:
    run: Run
    tested: str
    counts: dict[str, int]
    """The candidates' results, by verdict."""


def summaries(archive: Archive, most: int, skipped: int = 0) -> list[RunSummary]:
    listed = read_runs(archive, limit=skipped + most)[skipped:]
    rows = archive.query(_COUNTS, [[run.run_id for run in listed]]).rows if listed else []
    results = {run_id: (models, counts) for run_id, models, counts in rows}
    found = []
    for run in listed:
        models, counts = results.get(run.run_id, (run.options.models, {}))
        found.append(RunSummary(run, ", ".join([*models, *changes_under_test(run.options)]), counts))
    return found


def runs(visit: Visit) -> View:
    page = _page_number(visit)
    found = summaries(visit.archive, _PAGE_RUNS + 1, (page - 1) * _PAGE_RUNS)
    return View("runs", {"runs": found[:_PAGE_RUNS], "page": page, "has_more": len(found) > _PAGE_RUNS})


def run(visit: Visit) -> View:
    archive, page = visit.archive, _page_number(visit)
    run_id = visit.resolve("run", visit.parts["id"])
    verdict = choice(visit.query, "verdict", VERDICTS)
    verdicts = [verdict] if verdict else ["changed", "error", "reworded"]
    chosen = {"run": run_id, "verdicts": verdicts} | {
        name: visit.query.get(name) for name in ("model", "call")
    }
    narrowed = {"reason": visit.query.get("reason", ""), "skipped": (page - 1) * PAGE_DIFFERENCES}
    report = load_report(archive, read_runs(archive, run_id)[0], shown=0)
    worst, reasons = visit.rows(_WORST, chosen | narrowed), visit.rows(_REASONS, chosen)
    total = worst[0]["total"] if worst else 0
    values = {
        "report": report,
        "scale": _scale(report),
        "reasons": reasons,
        "differences": load_differences(archive, run_id, [(row["call_id"], row["model"]) for row in worst]),
        "total": total,
        "page": page,
        "has_more": total > page * PAGE_DIFFERENCES,
    }
    return View("run", values)


def _page_number(visit: Visit) -> int:
    text = visit.query.get("page", "1")
    if not (text.isdecimal() and len(text) < 9 and int(text) > 0):
        raise UsageError(f"The page {text!r} is not a number from 1 up.")
    return int(text)


def _scale(report: Report) -> tuple[float, float]:
    """The two ends of an axis with room for 0, the margin, and every interval."""
    points = [0.0, report.gate.margin if report.gate else 0.01]
    for model in report.models.values():
        points += [model.excess.low, model.excess.high] if model.excess else []
    room = (max(points) - min(points)) / 5
    return min(points) - room, max(points) + room
