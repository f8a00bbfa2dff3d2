"""Reading a run's results from the archive into a `Report`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tapeduck.replay.diff.verdict import VERDICTS
from tapeduck.replay.draft import Skip
from tapeduck.replay.history import History
from tapeduck.replay.report import queries
from tapeduck.replay.report.model import (
    Difference,
    Divergence,
    Gate,
    ModelReport,
    Report,
    Side,
    Totals,
    overall,
)
from tapeduck.replay.run.run_log import Run, read_run
from tapeduck.replay.sending.quirks import NOT_AT_TEMPERATURE
from tapeduck.replay.statistics import Cluster, ClusterCounts, Decision, decide, interval
from tapeduck.store.archive import Archive
from tapeduck.store.ids import short_id
from tapeduck.store.pricing import Pricing
from tapeduck.store.records import Call
from tapeduck.wire.decoding import read_reply
from tapeduck.wire.meaning import USER
from tapeduck.wire.registry import named

Rows = list[tuple[Any, ...]]

_DIFFERING = ("reworded", "changed", "error")
_FEWEST_DIVERGENCES = 10


def load_report(archive: Archive, run: Run, *, shown: int = 10, margin: float | None = None) -> Report:
    """With the `shown` worst differences. `margin` gates the run anew."""
    options = run.options
    margin = options.gate if margin is None else margin
    paired = options.control or options.control_run is not None
    found = _read_figures(archive, run, paired, shown)
    models = dict(_models(found, run, paired, margin))
    differences = load_differences(archive, run.run_id, shown)
    differing = sum(m.counts[verdict] for m in models.values() if not m.is_control for verdict in _DIFFERING)
    return Report(
        run_id=run.run_id,
        started_at=run.started_at,
        state=run.state,
        error=run.error,
        options=options,
        selected_calls=run.selected_calls,
        has_control=paired,
        spent_usd=found.spent[0],
        unpriced_requests=found.spent[1],
        gate=None if margin is None else Gate(margin, overall(_decisions(models, run))),
        models=models,
        notes=[*_notes(run, models, paired, *found.doubts), *_control_notes(models)],
        differences=differences,
        more_differences=differing - len(differences),
    )


def load_differences(archive: Archive, run_id: str, shown: int, skipped: int = 0) -> list[Difference]:
    """A page of the candidates' results that are not `same`, the worst first."""
    worst = archive.query(queries.WORST, {"run": run_id, "shown": shown, "skipped": skipped}).rows
    calls = {call.call_id: call for call in archive.load(list({call_id for call_id, _ in worst}))}
    if not calls:
        return []
    rows = archive.query(queries.REPLIES, {"run": run_id, "calls": list(calls)}).rows
    replies = {row[:2]: row[1:] for row in rows}
    history = History(archive)
    return [_difference(history, calls[key[0]], replies[key]) for key in worst if key in replies]


@dataclass(frozen=True)
class _Figures:
    totals: Rows
    remarks: dict[tuple[str, bool, str], dict[str, int]]
    cluster_counts: dict[str, dict[Cluster, int]]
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
        cluster_counts: defaultdict[str, dict[Cluster, int]] = defaultdict(dict)
        for model, calls, excess, conversations in rows(queries.CLUSTER_COUNTS):
            cluster_counts[model][Cluster(calls, excess)] = conversations
        summaries = rows(queries.SUMMARIES) if run.options.window else []
        unwindowed = rows(queries.UNWINDOWED) if run.options.window else []
        return cls(
            totals=rows(queries.TOTALS),
            remarks=remarks,
            cluster_counts=cluster_counts,
            covered=dict(rows(queries.COVERED)),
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
    lender = run.options.control_run
    values = {
        "run": run.run_id,
        "control_run": lender,
        "its_control": lender is not None and read_run(archive, lender).options.control,
        "paired": paired,
        "shown": max(shown, _FEWEST_DIVERGENCES),
    }
    with archive.connect() as connection:

        def rows(query: str) -> Rows:
            sql = queries.RESULTS + query
            used = {name: values[name] for name in re.findall(r"\$(\w+)", sql)}
            return connection.execute(sql, used).fetchall()

        return _Figures.read(rows, run, archive.pricing)


def _models(
    found: _Figures, run: Run, paired: bool, margin: float | None
) -> Iterator[tuple[str, ModelReport]]:
    for model, is_control, verdicts, ratings, conversations, rate, replayed, recorded in found.totals:
        clusters: ClusterCounts = {} if is_control else found.cluster_counts[model]
        diverged = [row[2:] for row in found.divergences if row[:2] == (model, is_control)]
        decision = None
        if margin is not None and not is_control:
            selected = run.selected_calls if run.options.models else sum(verdicts.values())
            decision = _decision(run, clusters, margin, paired, found.covered.get(model, 0), selected)
            decision = _unless_failing(decision, verdicts, margin)
        as_recorded = Totals(*recorded)
        is_known = is_control or not (as_recorded.input_tokens is None or as_recorded.unpriced_calls)
        report = ModelReport(
            model=model,
            is_control=is_control,
            counts={verdict: verdicts.get(verdict, 0) for verdict in VERDICTS},
            changed_rate=rate,
            excess=interval(clusters, paired=paired, seed=run.options.seed),
            decision=decision,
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
        yield model + " (control)" * is_control, report


def _decision(
    run: Run, clusters: ClusterCounts, margin: float, paired: bool, covered: int, selected: int
) -> Decision:
    decision = decide(clusters, margin, paired=paired, seed=run.options.seed)
    if decision.outcome != "fail" and run.state != "done":
        return Decision("undecided", "the run did not finish")
    if decision.outcome != "fail" and 2 * covered <= selected:
        return Decision("undecided", f"only {covered:,} of {selected:,} calls could be compared")
    return decision


def _unless_failing(decision: Decision, verdicts: dict[str, int], margin: float) -> Decision:
    """Being steadier than the control on some calls does not make up for not answering others."""
    errors, sent = verdicts.get("error", 0), sum(verdicts.values()) - verdicts.get("skipped", 0)
    if decision.outcome == "pass" and errors > margin * sent:
        return Decision("fail", f"{errors:,} of {sent:,} calls failed, which alone is above the margin")
    return decision


def _decisions(models: dict[str, ModelReport], run: Run) -> list[Decision]:
    """Without `--model` there is a row for each recorded model. One that was wholly skipped has no say."""
    heard = [m for m in models.values() if m.decision and (run.options.models or m.changed_rate is not None)]
    decisions = [model.decision for model in heard if model.decision]
    tried = sum(sum(model.counts.values()) - model.counts["skipped"] for model in heard)
    return (
        decisions if 2 * tried > run.selected_calls else [*decisions, Decision("undecided", "mostly skipped")]
    )


def _notes(
    run: Run,
    models: dict[str, ModelReport],
    paired: bool,
    redacted: int,
    elsewhere: int,
    other_model: tuple[str, str] | None,
    reused: int,
) -> Iterator[str]:
    if run.state != "done":
        state = "is still at work" if run.state == "running" else "did not finish"
        resume = f" `replay --resume {short_id(run.run_id)}` continues it." * (run.state != "running")
        yield f"The run {state}, so these results are partial.{resume}"
    if not paired:
        yield "The noise is unmeasured: a model also disagrees with itself. --control measures how often."
    elif run.options.control_run:
        yield f"The control's results are those of run {short_id(run.options.control_run)}."
    for name, model in models.items():
        for adjustment in model.adjustments:
            if adjustment.startswith(NOT_AT_TEMPERATURE):
                yield f"{name} did not run at temperature {adjustment.split()[-1]}: it refuses that."
    if other_model:
        recorded, control = other_model
        yield f"{control} answered the control, but {recorded} the recording, so the noise may be overstated."
    elif elsewhere:
        yield "The control ran on another upstream than the recording. --control-upstream chooses where."
    if redacted:
        yield f"Redacted calls: {redacted:,}. The model saw placeholders, which may itself change an answer."
    if reused:
        yield f"Repeated requests: {reused:,}. Each was sent once, and counts once in the interval."
    if run.options.judge:
        yield f"Ratings are model-labelled, by {run.options.judge}, in both orders. The gate ignores them."


def _control_notes(models: dict[str, ModelReport]) -> Iterator[str]:
    counts = sum((Counter(model.counts) for model in models.values() if model.is_control), Counter[str]())
    sent = counts.total() - counts["skipped"]
    if counts["error"]:
        yield (
            f"The control failed on {counts['error']:,} of {sent:,} calls. Their noise is unmeasured, "
            "so a change there counts wholly against the candidate."
        )
    if 2 * counts["changed"] > sent:
        yield (
            f"The control itself changed {counts['changed'] / sent:.0%} of its answers. "
            "Under so much noise a worse candidate may not show: read the differences."
        )


def _difference(history: History, call: Call, row: tuple[Any, ...]) -> Difference:
    model, verdict, reasons, similarity, rating, endpoint, status, response = row
    recorded = Side("", ())
    with suppress(Skip):  # its text may have been pruned since
        recorded = Side.of(history.reply(call))
    return Difference(
        call_id=call.call_id,
        conversation_id=call.conversation_id,
        turn=call.turn,
        model=model,
        verdict=verdict,
        reasons=reasons,
        similarity=similarity,
        rating=rating,
        question=next((message.text for message in reversed(call.messages) if message.hash[0] == USER), None),
        recorded=recorded,
        replayed=Side.of(read_reply(named(endpoint or call.endpoint), response or b"", status)),
    )
