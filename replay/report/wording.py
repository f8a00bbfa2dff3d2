"""A report's figures in words, so that every form says the same. Nothing here is escaped."""

from collections.abc import Iterator

from tapeduck.replay.diff.verdict import VERDICTS
from tapeduck.replay.options import Options
from tapeduck.replay.report.model import Difference, ModelReport, Pattern, Quality, Report, Totals
from tapeduck.replay.statistics import Interval
from tapeduck.store.ids import short_id
from tapeduck.wire.jsontext import as_json

UNKNOWN = "?"
Table = tuple[list[str], list[list[str]]]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dollars(amount: float | None, unpriced: int = 0) -> str:
    """`unpriced` is the number of calls that the amount leaves out."""
    if amount is None:
        return UNKNOWN
    written = f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"
    return f"{written} + {unpriced:,} with no price" if unpriced else written


def headline(report: Report) -> str:
    spent = "" if report.spent_usd is None else f", {dollars(report.spent_usd)} spent"
    if spent and report.unpriced_requests:
        spent += f" (without {count(report.unpriced_requests, 'request')} with no price)"
    changes = ", ".join(changes_under_test(report.options))
    calls = count(report.selected_calls, "call")
    return f"Run {short_id(report.run_id)}: {calls}{spent}{changes and ', with ' + changes}"


def changes_under_test(options: Options) -> Iterator[str]:
    if options.system_prompt is not None:
        yield "a new system prompt"
    if options.tools is not None:
        yield "new tools"
    if options.temperature:
        yield f"temperature {options.temperature}"
    yield from (f"{name}={as_json(value)}" for name, value in options.fields)
    if options.window:
        yield f"window {options.window}"
    if options.chain:
        yield "chained replies"


def summary_table(report: Report) -> Table:
    rows = [
        [name, *(f"{model.counts[verdict]:,}" for verdict in VERDICTS), _percent(model.changed_rate)]
        + [model.decision.outcome if model.decision else ""] * bool(report.gate)
        for name, model in report.models.items()
    ]
    return ["model", *VERDICTS, "rate", *["gate"] * bool(report.gate)], rows


def usage_table(report: Report) -> Table:
    """The recording is shown once for each set of calls that some model answered."""
    rows, shown = [], None
    for name, model in report.models.items():
        if model.replayed.calls:
            if (recorded := _usage_row("as recorded", model.recorded)) != shown:
                rows.append(shown := recorded)
            rows.append(_usage_row(name, model.replayed))
        if model.summaries:
            rows.append(_usage_row(f"{name} (summaries)", model.summaries))
    return ["usage", "calls", "tokens in", "tokens out", "cost", "median ms", "p95 ms"], rows


def findings(report: Report, model: ModelReport) -> Iterator[str]:
    """What there is to say of one model, the most important first."""
    if model.decision:
        yield gate_finding(model)
    if model.excess:
        yield _rate("changed", model.excess, report)
    if quality := model.quality:
        yield from _quality(quality, report)
    if report.options.window and not model.is_control and model.replayed.calls:
        yield _savings(model, is_other_model=bool(report.options.models))
    if model.diverged is not None:
        yield f"{model.diverged:,} of {count(model.conversations, 'conversation')} diverged"
    if model.diverged and not model.is_control:
        for one in model.divergences:
            yield f"{short_id(one.conversation_id)} diverged at turn {one.turn}: {one.reasons[0]}"
        if model.diverged > len(model.divergences):
            yield f"{model.diverged - len(model.divergences):,} more diverged no earlier; --show lists them"
    for verb, remarks in (
        ("failed", model.errors),
        ("skipped", model.skipped),
        ("adjusted", model.adjustments),
    ):
        yield from (f"{calls:,} {verb}: {remark}" for remark, calls in remarks.items())


def pattern_line(pattern: Pattern, model: ModelReport) -> str:
    control = f" (the control: {pattern.control_calls:,})" if pattern.control_calls else ""
    return f"{pattern.text}, in {pattern.calls:,} of {count(model.replayed.calls, 'call')}{control}"


def pattern_example(pattern: Pattern) -> str:
    return f"call {short_id(pattern.example_call_id)}" + f": {pattern.example}" * (
        pattern.example != pattern.text
    )


def nothing_to_show(report: Report) -> str:
    is_compared = any(model.replayed.calls for model in report.candidates.values())
    return "No reply differs." if is_compared else "No reply was compared."


def _rate(name: str, found: Interval, report: Report) -> str:
    sample = f"{count(found.calls, 'call')} in {count(found.conversations, 'conversation')}"
    if not report.has_control:
        return f"{name} {found.estimate:.1%} (95% interval {found.low:.1%} to {found.high:.1%}; {sample})"
    bounds = f"{100 * found.low:+.1f} to {100 * found.high:+.1f}"
    return f"{name} {100 * found.estimate:+.1f} points against the control (95% interval {bounds}; {sample})"


def _quality(quality: Quality, report: Report) -> Iterator[str]:
    source, failed = ("grades", "failed") if report.options.grade else ("model-labelled ratings", "unrated")
    counts = f"{quality.better:,} better, {quality.worse:,} worse, {quality.equal:,} equal"
    yield f"{source}: {counts}" + f", {quality.failed:,} {failed}" * bool(quality.failed)
    for name, rate in (("worse", quality.worse_rate), ("better", quality.better_rate)):
        if rate:
            yield _rate(name, rate, report)
    yield from (f"{calls:,} not graded: {error}" for error, calls in quality.errors.items())


def gate_finding(model: ModelReport) -> str:
    assert model.decision
    more = model.decision.more_calls
    return f"gate {model.decision.outcome}: {model.decision.reason}" + (
        f"; about {count(more, 'more call')} would decide" if more else ""
    )


def gate_line(report: Report) -> str | None:
    if report.gate is None:
        return None
    basis = "above the control" if report.has_control else "with no control"
    counted = " of worse replies" * (report.gate.on == "worse")
    return f"Gate: {report.gate.outcome} (margin {report.gate.margin:.1%}{counted} {basis})"


def place(difference: Difference) -> str:
    parts = [f"call {short_id(difference.call_id)}", difference.model]
    if difference.conversation_id:
        parts.append(f"conversation {short_id(difference.conversation_id)}")
    if difference.turn:
        parts.append(f"turn {difference.turn}")
    if difference.grade:
        parts.append(f"graded {difference.grade}")
    if difference.rating:
        parts.append(f"{difference.rating} (model-labelled)")
    return " · ".join(parts)


def _savings(model: ModelReport, *, is_other_model: bool) -> str:
    def against_recorded(name: str) -> str:
        before, after = _whole(model.recorded, name), _whole(model.replayed, name)
        if is_estimate := before is None and model.recorded_estimate is not None:
            before = getattr(model.recorded_estimate, name)
        extra = _whole(model.summaries, name) if model.summaries else 0
        if not before or after is None or extra is None:
            return "an unknown share"
        return "an estimated " * is_estimate + f"{1 - (after + extra) / before:.1%}".replace("-", "−")

    counted = ", summaries counted" if model.summaries else ""
    subject = "the window on this model" if is_other_model else "the window"
    return (
        f"{subject} saved {against_recorded('input_tokens')} of input tokens "
        f"and {against_recorded('cost_usd')} of cost{counted}; "
        f"{model.counts['changed']:,} of {count(model.replayed.calls, 'answer')} changed"
    )


def _whole(totals: Totals, name: str) -> float | None:
    """A share of a sum that leaves calls out would mislead."""
    total: float | None = getattr(totals, name)
    return None if name == "cost_usd" and totals.unpriced_calls else total


def _usage_row(name: str, usage: Totals) -> list[str]:
    sent, made, median, slow = (
        UNKNOWN if value is None else f"{value:,.0f}"
        for value in (usage.input_tokens, usage.output_tokens, usage.median_ms, usage.p95_ms)
    )
    return [name, f"{usage.calls:,}", sent, made, dollars(usage.cost_usd, usage.unpriced_calls), median, slow]


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"
