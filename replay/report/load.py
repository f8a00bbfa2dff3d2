"""Reading a run's results from the archive into a `Report`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import msgspec

from tapeduck.replay.decide.evidence import Conversation, Evidence, Outcome, TalliedReply
from tapeduck.replay.decide.gate import Decision, case_by_case, gate
from tapeduck.replay.decide.shifts import COST, LATENCY, Sums, shifts
from tapeduck.replay.decide.statistics import Interval
from tapeduck.replay.diff.changes import Change, describe, pattern
from tapeduck.replay.diff.verdict import VERDICTS
from tapeduck.replay.options import GateOn, display_name
from tapeduck.replay.report import queries
from tapeduck.replay.report.differences import load_differences
from tapeduck.replay.report.model import (
    Divergence,
    Gate,
    ModelReport,
    Pattern,
    Quality,
    ReaderScore,
    Report,
    Totals,
    overall,
)
from tapeduck.replay.report.notes import Caveats, notes
from tapeduck.replay.report.wording import advised, is_anything_tested
from tapeduck.replay.run.run_log import Run, ancestry
from tapeduck.replay.run.trial import NOT_REACHED
from tapeduck.store.archive import Archive
from tapeduck.store.errors import UsageError
from tapeduck.store.pricing import Pricing

Rows = list[tuple[Any, ...]]

_DIFFERING = ("reworded", "changed", "error")
_FEWEST_LISTED = 10
_SMALL_RUN_CALLS = 1000
"""So few results are gathered once: to plan their query for each figure takes longer than to run it."""


def load_report(
    archive: Archive,
    run: Run,
    *,
    shown: int = 10,
    most_patterns: int | None = None,
    margin: float | None = None,
    gate_on: GateOn | None = None,
) -> Report:
    """With the `shown` worst differences. `margin` and `gate_on` gate the run anew."""
    options = run.options
    gating = {"gate": options.gate if margin is None else margin, "gate_on": gate_on or options.gate_on}
    run = replace(run, options=msgspec.structs.replace(options, **gating))
    margin, gate_on = run.options.gate, run.options.gate_on
    if gate_on != "changed" and not (options.grade or options.judge):
        raise UsageError(
            f"--gate-on {gate_on} needs a run with --grade or --judge. `replay --from-run` adds one."
        )
    with archive.kept_open():
        found = _read_figures(archive, run, max(shown, _FEWEST_LISTED))
        listed = most_patterns or max(shown, _FEWEST_LISTED)
        reports = [_model(found, run, listed, *row) for row in found.totals]
        models = {display_name(one.model, one.is_control): one for one in reports}
        examples = [one.example_call_id + model.model for model in reports for one in model.patterns]
        worst = archive.query(queries.WORST, {"run": run.run_id, "shown": shown, "examples": examples}).rows
        differences = load_differences(archive, run, worst)
    differing = sum(m.counts[verdict] for m in reports if not m.is_control for verdict in _DIFFERING)
    return Report(
        run_id=run.run_id,
        started_at=run.started_at,
        seconds=((run.updated_at or run.started_at) - run.started_at).total_seconds(),
        state=run.state,
        error=run.error,
        options=options,
        selected_calls=run.selected_calls,
        has_control=options.control,
        spent_usd=found.spent[0],
        unpriced_requests=found.spent[1],
        gate=None if margin is None else Gate(margin, overall(_decisions(models, run)), gate_on),
        gate_on=gate_on,
        readers=found.readers,
        models=models,
        notes=list(notes(run, models, Caveats(*found.caveats))),
        differences=differences,
        more_differences=differing - len(differences),
    )


@dataclass(frozen=True)
class _Figures:
    totals: Rows
    remarks: dict[tuple[str, bool, str], dict[str, int]]
    conversations: dict[str, Counter[Conversation]]
    readers: list[ReaderScore]
    trait_sums: Rows
    patterns: Rows
    summaries: dict[str, Totals]
    estimates: dict[str, Totals | None]
    divergences: Rows
    caveats: tuple[Any, ...]
    spent: tuple[Any, ...]

    @classmethod
    def read(cls, rows: Callable[[str], Rows], run: Run, pricing: Pricing) -> "_Figures":
        remarks: defaultdict[tuple[str, bool, str], dict[str, int]] = defaultdict(dict)
        for model, is_control, kind, remark, calls in rows(queries.REMARKS):
            remarks[model, is_control, kind][remark] = calls
        conversations: defaultdict[str, Counter[Conversation]] = defaultdict(Counter)
        for model, outcomes, count in rows(queries.OUTCOMES):
            conversations[model][tuple((_outcome(*outcome), calls) for outcome, calls in outcomes)] += count
        summaries = rows(queries.SUMMARIES) if run.options.window else []
        unwindowed = rows(queries.UNWINDOWED) if run.options.window else []
        return cls(
            totals=rows(queries.TOTALS),
            remarks=remarks,
            conversations=conversations,
            readers=[ReaderScore(*row) for row in rows(queries.READERS)],
            trait_sums=rows(queries.TRAIT_SUMS),
            patterns=rows(queries.PATTERNS),
            summaries={model: Totals(*usage) for model, usage in summaries},
            estimates={model: _estimate(pricing, *means) for model, *means in unwindowed},
            divergences=rows(queries.DIVERGENCES) if run.options.chain else [],
            caveats=rows(queries.CAVEATS)[0],
            spent=rows(queries.SPENT)[0],
        )

    def evidence(self, run: Run, model: str) -> Evidence:
        # With one imagined miss, since a few pairs cannot show that a reader never misses.
        found_shares = {one.basis: one.found / (one.planted + 1) for one in self.readers}
        options = run.options
        # If every unsure reply is bad, a candidate that passes is then still within twice the margin.
        most_unsure = options.gate or 0.0
        return Evidence(self.conversations[model], options.control, found_shares, options.seed, most_unsure)


def _outcome(candidate: tuple[Any, ...], control: tuple[Any, ...] | None, *rest: Any) -> Outcome:
    return Outcome(TalliedReply.of(*candidate), TalliedReply.of(*control) if control else None, *rest)


def _estimate(
    pricing: Pricing, model: str, upstream: str, sent: float | None, made: float | None, calls: int
) -> Totals | None:
    """The mean call is priced, since some prices rise with the length of one request."""
    if sent is None or made is None:
        return None
    cost = pricing.estimate(model, round(sent), round(made), upstream=upstream)
    return Totals(calls, round(sent * calls), round(made * calls), cost and cost * calls, None, None)


def _read_figures(archive: Archive, run: Run, shown: int) -> _Figures:
    values = {
        "run": run.run_id,
        "sending_run": ancestry(archive, run)[-1],
        "strict": run.options.strict,
        "shown": shown,
    }
    with archive.connect() as connection:

        def rows(sql: str) -> Rows:
            used = {name: values[name] for name in re.findall(r"\$(\w+)", sql)}
            return connection.execute(sql, used).fetchall()

        results = queries.RESULTS
        if run.selected_calls <= _SMALL_RUN_CALLS and not run.options.window:  # which needs the requests
            without_bodies = f"SELECT * EXCLUDE (request, response) FROM ({results})"
            rows(f"CREATE OR REPLACE TEMP TABLE gathered AS {without_bodies}")
            results = "FROM gathered"
        opening = f"WITH results AS NOT MATERIALIZED ({results})"
        return _Figures.read(lambda query: rows(opening + query), run, archive.pricing)


def _model(found: _Figures, run: Run, listed: int, model: str, is_control: bool, *totals: Any) -> ModelReport:
    *histograms, conversations, changed_rate, replayed, recorded = totals
    verdicts, ratings, grades, bases, standings, agreement = (histogram or {} for histogram in histograms)
    options, evidence = run.options, found.evidence(run, model)

    @cache  # the gated rate is often one of the others
    def rate(on: GateOn | None) -> Interval | None:
        measure = evidence.gated(on) if on else evidence.better
        return None if is_control or run.is_open or options.suite else evidence.rate(measure)

    quality = (
        Quality(
            **{name: grades.get(name, 0) for name in ("better", "worse", "equal", "unsure")},
            failed=grades.get("failed", 0) + grades.get("unrated", 0),
            errors=found.remarks[model, is_control, "grade"] | found.remarks[model, is_control, "unrated"],
            worse_rate=rate("worse"),
            better_rate=rate(None),
        )
        if options.grade or options.judge
        else None
    )
    patterns = [_pattern(*row[1:]) for row in found.patterns if row[0] == model and not is_control]
    beyond_noise = [one for one in patterns if not one.is_noise]
    diverged = [row[2:] for row in found.divergences if row[:2] == (model, is_control)]
    as_recorded = Totals(*recorded)
    is_known = is_control or not (as_recorded.input_tokens is None or as_recorded.unpriced_calls)
    report = ModelReport(
        model=model,
        is_control=is_control,
        counts={verdict: verdicts.get(verdict, 0) for verdict in VERDICTS},
        changed_rate=changed_rate,
        excess=rate("changed"),
        rate=rate(options.gate_on),
        decision=None,
        unread=standings.get("unread", 0),
        bases=bases,
        standings=standings,
        agreement=agreement,
        shifts=[] if is_control else shifts(_trait_sums(found, run, model)),
        patterns=beyond_noise[:listed],
        more_patterns=len(beyond_noise[listed:]),
        noise_patterns=[one for one in patterns if one.is_noise],
        quality=quality,
        replayed=Totals(*replayed),
        recorded=as_recorded,
        recorded_estimate=None if is_known else found.estimates.get(model),
        summaries=None if is_control else found.summaries.get(model),
        skipped=found.remarks[model, is_control, "skipped"],
        errors=found.remarks[model, is_control, "error"],
        adjustments=found.remarks[model, is_control, "adjustment"],
        ratings=ratings,
        conversations=conversations,
        diverged=(diverged[0][0] if diverged else 0) if options.chain else None,
        divergences=[Divergence(*row[1:]) for row in diverged],
    )
    if options.gate is None or is_control:
        return report
    decision = _decision(run, evidence, options.gate, report, ungraded=grades.get("failed", 0))
    return replace(report, decision=advised(decision, run, found.readers))


def _trait_sums(found: _Figures, run: Run, model: str) -> list[Sums]:
    """With nothing under test, cost and latency differ only by the hour and the state of the cache."""
    is_tested = is_anything_tested(run.options)
    sums = (Sums(*row[1:]) for row in found.trait_sums if row[0] == model)
    return [one for one in sums if is_tested or one.trait not in (COST, LATENCY)]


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


def _decision(run: Run, evidence: Evidence, margin: float, model: ModelReport, ungraded: int) -> Decision:
    if run.is_open:
        return Decision("undecided", "the run has not reached a size that was fixed in advance")
    selected = run.selected_calls if run.options.models else sum(model.counts.values())
    if run.options.suite:
        decision = case_by_case(evidence, margin, selected)
    else:
        decision = gate(evidence, margin, run.options.gate_on)
    if decision.outcome == "fail":
        return decision
    if run.state != "done":
        return Decision("undecided", "the run did not finish")
    if NOT_REACHED in model.skipped:
        return Decision("undecided", "the run that these replies are from did not finish")
    if ungraded and run.options.gate_on != "changed":
        sent = sum(model.counts.values()) - model.counts["skipped"]
        return Decision("undecided", f"{ungraded:,} of {sent:,} calls could not be graded")
    if 2 * (compared := evidence.calls()) <= selected:
        return Decision("undecided", f"only {compared:,} of {selected:,} calls could be compared")
    return decision


def _decisions(models: dict[str, ModelReport], run: Run) -> list[Decision]:
    """Without `--model` there is a row for each recorded model. One that was wholly skipped is left out."""
    is_named = run.options.models or run.options.suite
    heard = [m for m in models.values() if m.decision and (is_named or m.changed_rate is not None)]
    decisions = [model.decision for model in heard if model.decision]
    tried = sum(sum(model.counts.values()) - model.counts["skipped"] for model in heard)
    return (
        decisions if 2 * tried > run.selected_calls else [*decisions, Decision("undecided", "mostly skipped")]
    )
