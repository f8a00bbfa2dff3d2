"""What a reader must know before trusting a report's figures."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tapeduck.replay.diff.rules import RULES_VERSION
from tapeduck.replay.report.model import ModelReport
from tapeduck.replay.report.wording import changes_under_test
from tapeduck.replay.run.run_log import Run
from tapeduck.replay.sending.quirks import NOT_AT_TEMPERATURE
from tapeduck.store.ids import short_id


class Doubts(NamedTuple):
    redacted: int
    elsewhere: int
    other_model: tuple[str, str] | None
    reused: int
    calls_left: int


def notes(run: Run, models: dict[str, ModelReport], paired: bool, doubts: Doubts) -> Iterator[str]:
    redacted, elsewhere, other_model, reused, calls_left = doubts
    if run.state != "done":
        state = "is still at work" if run.state == "running" else "did not finish"
        resume = f" `replay --resume {short_id(run.run_id)}` continues it." * (run.state != "running")
        yield f"The run {state}, so these results are partial.{resume}"
    if run.is_open:
        yield (
            "A run that follows traffic gets its interval and gate only at an end that --limit or --until "
            "fixed in advance. Stopping at a lucky moment would mislead."
        )
    if calls_left < run.selected_calls:
        erased = f"{run.selected_calls - calls_left:,} of the run's {run.selected_calls:,} calls"
        yield f"{erased} have since been erased, and the figures leave them out."
    if run.options.rules_version != RULES_VERSION:
        yield "The run began under an earlier version's rules, by which a detail also counts as changed."
    if not (paired or run.options.models or any(changes_under_test(run.options))):
        yield "Each call went unchanged to its recorded model, so this rate is the noise."
    elif not paired:
        yield "The noise is unmeasured: a model also disagrees with itself. --control measures how often."
    elif run.options.control_run:
        yield f"The control's replies are those of run {short_id(run.options.control_run)}."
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
        yield f"Ratings are model-labelled, by {run.options.judge}, in both orders."
    if run.options.meaning:
        yield f"Prose was also read by {run.options.meaning}. Its reasons are marked model-labelled."
    yield from _control_notes(models)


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
            "Under so much noise a worse candidate may not show. Say where the answer stands with --answer, "
            "leave out what varies with --ignore, or use --grade with --gate-on worse."
        )
