"""Reading a run's results from the archive into a `Report`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tapeduck.replay.diff.changes import Change, describe, pattern
from tapeduck.replay.diff.verdict import VERDICTS
from tapeduck.replay.gate import ANSWERS, Outcome, excess, gate
from tapeduck.replay.options import GateOn
from tapeduck.replay.report import queries
from tapeduck.replay.report.differences import load_differences
from tapeduck.replay.report.model import (
    Divergence,
    Gate,
    ModelReport,
    Pattern,
    Quality,
    Report,
    Totals,
    overall,
)
from tapeduck.replay.report.notes import Doubts, notes
from tapeduck.replay.run.run_log import Run, read_run
from tapeduck.replay.statistics import Decision, Interval, interval
from tapeduck.store.archive import Archive
from tapeduck.store.errors import UsageError
from tapeduck.store.pricing import Pricing

Rows = list[tuple[Any, ...]]

_DIFFERING = ("reworded", "changed", "error")
_FEWEST_LISTED = 10


def load_report(
    archive: Archive, run: Run, *, shown: int = 10, margin: float | None = None, gate_on: GateOn | None = None
) -> Report:
    """With the `shown` worst differences. `margin` and `gate_on` gate the run anew."""
    options = run.options
    gating = {"gate": options.gate if margin is None else margin, "gate_on": gate_on or options.gate_on}
    run = replace(run, options=msgspec.structs.replace(options, **gating))
    margin, paired = run.options.gate, options.control or options.control_run is not None
    if run.options.gate_on == "worse" and not (options.grade or options.judge):
        raise UsageError("--gate-on worse needs a run with --grade or --judge.")
    found = _read_figures(archive, run, paired, shown)
    models = dict(_models(found, run, paired))
    examples = [one.example_call_id + model.model for model in models.values() for one in model.patterns]
    worst = archive.query(queries.WORST, {"run": run.run_id, "shown": shown, "examples": examples}).rows
    differences = load_differences(archive, run.run_id, worst)
    differing = sum(m.counts[verdict] for m in models.values() if not m.is_control for verdict in _DIFFERING)
    return Report(
        run_id=run.run_id,
        started_at=run.started_at,
        seconds=((run.updated_at or run.started_at) - run.started_at).total_seconds(),
        state=run.state,
        error=run.error,
        options=options,
        selected_calls=run.selected_calls,
        has_control=paired,
        spent_usd=found.spent[0],
        unpriced_requests=found.spent[1],
        gate=None if margin is None else Gate(margin, overall(_decisions(models, run)), run.options.gate_on),
        models=models,
        notes=list(notes(run, models, paired, Doubts(*found.doubts))),
        differences=differences,
        more_differences=differing - len(differences),
    )


@dataclass(frozen=True)
class _Figures:
    totals: Rows
    remarks: dict[tuple[str, bool, str], dict[str, int]]
    outcomes: dict[str, dict[str, Counter[tuple[Outcome, ...]]]]
    """By what is counted, and by model."""
    patterns: Rows
    covered: dict[str, int]
    summaries: dict[str, Totals]
    estimates: dict[str, Totals | None]
    divergences: Rows
    doubts: tuple[Any, ...]
    spent: tuple[Any, ...]

    @classmethod
    def read(cls, rows: Callable[[str], Rows], run: Run, pricing: Pricing) -> "_Figures":
        remarks: defaultdict[tuple[str, bool, str], dict[str, int]] = defaultdict(dict)
        for model, is_control, kind, remark, calls in rows(queries.REMARKS):
            remarks[model, is_control, kind][remark] = calls
        outcomes: dict[str, dict[str, Counter[tuple[Outcome, ...]]]] = {}
        covered: Counter[str] = Counter()
        for counted in (
            ("changed", "worse", "better") if run.options.grade or run.options.judge else ("changed",)
        ):
            outcomes[counted] = defaultdict(Counter)
            for model, calls, conversations, recorded_calls in rows(queries.outcomes(counted)):
                outcomes[counted][model][tuple(Outcome.of(*call) for call in calls)] += conversations
                covered[model] += recorded_calls * (counted == run.options.gate_on)
        summaries = rows(queries.SUMMARIES) if run.options.window else []
        unwindowed = rows(queries.UNWINDOWED) if run.options.window else []
        return cls(
            totals=rows(queries.TOTALS),
            remarks=remarks,
            outcomes=outcomes,
            patterns=rows(queries.PATTERNS),
            covered=covered,
            summaries={model: Totals(*usage) for model, usage in summaries},
            estimates={model: _estimate(pricing, *means) for model, *means in unwindowed},
            divergences=rows(queries.DIVERGENCES) if run.options.chain else [],
            doubts=rows(queries.DOUBTS)[0],
            spent=rows(queries.SPENT)[0],
        )


def _estimate(
    pricing: Pricing, model: str, upstream: str, sent: float | None, made: float | None, calls: int
) -> Totals | None:
    """The mean call is priced, since some prices rise with the length of one request."""
    if sent is None or made is None:
        return None
    cost = pricing.estimate(model, round(sent), round(made), upstream=upstream)
    return Totals(calls, round(sent * calls), round(made * calls), cost and cost * calls, None, None)


def _read_figures(archive: Archive, run: Run, paired: bool, shown: int) -> _Figures:
    lender = None if run.options.control else run.options.control_run
    values = {
        "run": run.run_id,
        "control_run": lender,
        "its_control": lender is not None and read_run(archive, lender).options.control,
        "paired": paired,
        "strict": run.options.strict,
        "by_grade": run.options.grade is not None,
        "shown": max(shown, _FEWEST_LISTED),
    }
    with archive.connect() as connection:

        def rows(query: str) -> Rows:
            sql = queries.RESULTS + query
            used = {name: values[name] for name in re.findall(r"\$(\w+)", sql)}
            return connection.execute(sql, used).fetchall()

        return _Figures.read(rows, run, archive.pricing)


def _models(found: _Figures, run: Run, paired: bool) -> Iterator[tuple[str, ModelReport]]:
    for (
        model,
        is_control,
        verdicts,
        ratings,
        qualities,
        conversations,
        rate,
        replayed,
        recorded,
    ) in found.totals:
        clusters = {} if is_control else excess(found.outcomes["changed"][model])
        diverged = [row[2:] for row in found.divergences if row[:2] == (model, is_control)]
        as_recorded = Totals(*recorded)
        is_known = is_control or not (as_recorded.input_tokens is None or as_recorded.unpriced_calls)
        report = ModelReport(
            model=model,
            is_control=is_control,
            counts={verdict: verdicts.get(verdict, 0) for verdict in VERDICTS},
            changed_rate=rate,
            excess=None if run.is_open else interval(clusters, paired=paired, seed=run.options.seed),
            decision=None,
            patterns=[] if is_control else [_pattern(*row[1:]) for row in found.patterns if row[0] == model],
            quality=_quality(found, run, paired, model, is_control, qualities or {})
            if "worse" in found.outcomes
            else None,
            replayed=Totals(*replayed),
            recorded=as_recorded,
            recorded_estimate=None if is_known else found.estimates.get(model),
            summaries=None if is_control else found.summaries.get(model),
            skipped=found.remarks[model, is_control, "skipped"],
            errors=found.remarks[model, is_control, "error"],
            adjustments=found.remarks[model, is_control, "adjustment"],
            ratings=ratings or {},
            conversations=conversations,
            diverged=(diverged[0][0] if diverged else 0) if run.options.chain else None,
            divergences=[Divergence(*row[1:]) for row in diverged],
        )
        yield (
            model + " (control)" * is_control,
            replace(report, decision=_decision(found, run, paired, report)),
        )


def _pattern(key: str, calls: int, control_calls: int, call_id: str, *fields: Any) -> Pattern:
    change = Change(*fields)
    general = msgspec.structs.replace(change, path=re.sub(r"\[\d+\]", "[*]", change.path or "") or None)
    return Pattern(
        key=key,
        text=pattern(general),
        kind=change.kind,
        impact=change.impact,
        calls=calls,
        control_calls=control_calls,
        example=describe(change),
        example_call_id=call_id,
    )


def _quality(
    found: _Figures, run: Run, paired: bool, model: str, is_control: bool, counts: dict[str, int]
) -> Quality:
    def rate(counted: str) -> Interval | None:
        conversations = {} if is_control or run.is_open else found.outcomes[counted][model]
        return interval(
            excess(conversations, None if counted == "worse" else [ANSWERS]),
            paired=paired,
            seed=run.options.seed,
        )

    return Quality(
        **{name: counts.get(name, 0) for name in ("better", "worse", "equal", "failed")},
        errors=found.remarks[model, is_control, "grade"],
        worse_rate=rate("worse"),
        better_rate=rate("better"),
    )


def _decision(found: _Figures, run: Run, paired: bool, model: ModelReport) -> Decision | None:
    options, errors = run.options, model.counts["error"]
    if options.gate is None or model.is_control:
        return None
    if run.is_open:
        return Decision("undecided", "the run has not reached a size that was fixed in advance")
    decision = gate(
        found.outcomes[options.gate_on][model.model], options.gate, paired=paired, seed=options.seed
    )
    selected = run.selected_calls if options.models else sum(model.counts.values())
    covered, sent = found.covered[model.model], sum(model.counts.values()) - model.counts["skipped"]
    if decision.outcome == "fail":
        return decision
    if errors > options.gate * sent and decision.outcome == "pass":
        return Decision("fail", f"{errors:,} of {sent:,} calls failed, which alone is above the margin")
    if run.state != "done":
        return Decision("undecided", "the run did not finish")
    if options.gate_on == "worse" and model.quality and (failed := model.quality.failed):
        return Decision("undecided", f"{failed:,} of {sent:,} calls could not be graded")
    if 2 * covered <= selected:
        return Decision("undecided", f"only {covered:,} of {selected:,} calls could be compared")
    return decision


def _decisions(models: dict[str, ModelReport], run: Run) -> list[Decision]:
    """Without `--model` there is a row for each recorded model. One that was wholly skipped has no say."""
    heard = [m for m in models.values() if m.decision and (run.options.models or m.changed_rate is not None)]
    decisions = [model.decision for model in heard if model.decision]
    tried = sum(sum(model.counts.values()) - model.counts["skipped"] for model in heard)
    return (
        decisions if 2 * tried > run.selected_calls else [*decisions, Decision("undecided", "mostly skipped")]
    )
