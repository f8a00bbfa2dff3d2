"""Stepping through the results of a run that wait for a person. It is the only page that writes."""

from collections.abc import Mapping
from datetime import datetime

from tapeduck.replay import review as marking
from tapeduck.replay.report.differences import load_differences
from tapeduck.replay.report.load import load_report
from tapeduck.replay.run.run_log import read_runs
from tapeduck.store.errors import UsageError
from tapeduck.ui.filters import Paging, choice
from tapeduck.ui.visit import Redirect, View, Visit

_ACTIONS: dict[str, tuple[marking.Review, bool]] = {
    "accept": ("accepted", False),
    "reject": ("rejected", False),
    "accept-pattern": ("accepted", True),
    "reject-pattern": ("rejected", True),
}


def review(visit: Visit) -> View:
    archive, query = visit.archive, visit.query
    [run] = read_runs(archive, visit.resolve("run", visit.parts["id"]))
    model, pattern = query.get("model"), query.get("pattern")
    worst = marking.worst_first(archive, run.run_id, model, 1, pattern=pattern)
    sample = marking.random_sample(archive, run.run_id, model, 1)
    paging, is_sample = Paging.of(query, worst.total, 1), choice(query, "queue", ["sample"]) is not None
    if "call" in query:
        keys = marking.marked_with(
            archive, run.run_id, [visit.resolve("call", query["call"])], model, whole_pattern=False
        )
        keys = [key for key in keys if key.call_id.endswith(query["call"])]
    elif is_sample:
        keys = sample.keys
    else:
        keys = marking.worst_first(
            archive, run.run_id, model, 1, skipped=paging.skipped, pattern=pattern
        ).keys
    alike = [
        len(marking.marked_with(archive, run.run_id, [key.call_id], key.model, whole_pattern=whole))
        for key in keys
        for whole in ((False,) if is_sample else (False, True))  # a sample is marked one by one
    ]
    values = {
        "report": load_report(archive, run, shown=0),
        "difference": next(iter(load_differences(archive, run, keys)), None),
        "alike": alike,
        "is_sample": is_sample,
        "sample": sample,
        "paging": paging,
        "latest": marking.latest_marks(archive, run.run_id),
        "longest_note": marking.LONGEST_NOTE,
    }
    return View("review", values)


def mark(visit: Visit, form: Mapping[str, str]) -> Redirect:
    archive, run_id = visit.archive, visit.resolve("run", visit.parts["id"])
    action = choice(form, "action", [*_ACTIONS, "undo"])
    if action == "undo":
        if marks := marking.latest_marks(archive, run_id, _time(form.get("at", ""))):
            marking.take_back(archive, run_id, marks.keys)
    elif action and "call" in form:
        review, whole_pattern = _ACTIONS[action]
        call_id = visit.resolve("call", form["call"])
        keys = marking.marked_with(archive, run_id, [call_id], form.get("model"), whole_pattern=whole_pattern)
        marking.mark(archive, run_id, [(key, review) for key in keys], form.get("note"))
    else:
        raise UsageError("A mark needs an action and a call.")
    return Redirect(visit.link(call=None, page=visit.query.get("page")))


def _time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise UsageError("To undo marks, give the time at which they were made.") from None
