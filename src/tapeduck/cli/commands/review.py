from typing import TYPE_CHECKING

import click

from tapeduck.cli.options import Site, format_option, site_options
from tapeduck.store.errors import Inconclusive, UsageError
from tapeduck.store.ids import short_id
from tapeduck.terminal import count_of, printable

if TYPE_CHECKING:
    from tapeduck.replay.review import ResultKey, Review
    from tapeduck.replay.run.run_log import Run
    from tapeduck.store.archive import Archive

_SHOWN = 10
_LONGEST_SAMPLE = 1000
_MODELS = "SELECT DISTINCT model FROM replay_results WHERE run_id = ? AND NOT is_control ORDER BY model"


@click.command("review")
@click.argument("wanted", metavar="RUN")
@click.option("--accept", metavar="CALL", multiple=True, help="Its new reply is fine. Repeatable.")
@click.option("--reject", metavar="CALL", multiple=True, help="Its new reply is not. Repeatable.")
@click.option("--pattern", is_flag=True, help="Also mark all that wait with the same changes.")
@click.option("--model", metavar="M", help="The candidate, if the run has several.")
@click.option("--note", metavar="TEXT", help="Why.")
@click.option("--undo", is_flag=True, help="Take back the latest marks.")
@click.option("--sample", is_flag=True, help="List a random sample, from which the gate estimates the rest.")
@click.option(
    "--show", "shown", metavar="N", type=click.IntRange(min=1), help="How many to list.  [default: 10]"
)
@format_option("terminal", "json")
@site_options
def command(
    site: Site,
    wanted: str,
    accept: tuple[str, ...],
    reject: tuple[str, ...],
    pattern: bool,
    model: str | None,
    note: str | None,
    undo: bool,
    sample: bool,
    shown: int | None,
    form: str,
) -> None:
    """Accept or reject the replies of a run.

    With no mark, it lists what waits, the worst first. A mark counts in the gate at once, and also goes
    to results with the same reply to the same request.
    """
    from tapeduck.replay.run.run_log import read_run

    is_marking = bool(accept or reject)
    if (pattern or note) and not is_marking:
        raise UsageError("--pattern and --note go with --accept or --reject.")
    if undo and is_marking:
        raise UsageError("--undo takes back earlier marks, so it cannot be given with new ones.")
    archive = site.open()
    run = read_run(archive, wanted)
    if undo:
        _undo(archive, run)
    elif is_marking:
        _mark(archive, run, {"accepted": accept, "rejected": reject}, model, note, whole_pattern=pattern)
    else:
        _list(archive, run, model, shown, form, is_sample=sample)
        return
    archive.catch_up()
    _say_gate(archive, run)


def _mark(
    archive: "Archive",
    run: "Run",
    given: "dict[Review, tuple[str, ...]]",
    model: str | None,
    note: str | None,
    *,
    whole_pattern: bool,
) -> None:
    from tapeduck.replay.review import mark, marked_with

    marks: dict[ResultKey, Review] = {}
    with archive.kept_open():
        for review, calls in given.items():
            call_ids = [archive.resolve_id("call", call) for call in calls]
            for key in marked_with(archive, run.run_id, call_ids, model, whole_pattern=whole_pattern):
                if marks.setdefault(key, review) != review:
                    raise UsageError(f"Call {short_id(key.call_id)} would be both accepted and rejected.")
    mark(archive, run.run_id, marks.items(), note)
    for review in given:
        if count := list(marks.values()).count(review):
            click.echo(f"{review.capitalize()} {count_of(count, 'result')}.")


def _undo(archive: "Archive", run: "Run") -> None:
    from tapeduck.replay.review import latest_marks, take_back

    if (marks := latest_marks(archive, run.run_id)) is None:
        raise Inconclusive(f"Run {short_id(run.run_id)} has no mark to take back.")
    take_back(archive, run.run_id, marks.keys)
    click.echo(f"Took back {count_of(len(marks.keys), 'mark')}.")


def _list(
    archive: "Archive", run: "Run", model: str | None, shown: int | None, form: str, *, is_sample: bool
) -> None:
    import msgspec

    from tapeduck.cli.output import console
    from tapeduck.cli.views.report import print_difference
    from tapeduck.replay.report.differences import load_differences
    from tapeduck.replay.review import random_sample, worst_first
    from tapeduck.wire.jsontext import as_json

    if model and model not in (models := [row[0] for row in archive.query(_MODELS, [run.run_id]).rows]):
        raise UsageError(f"Run {short_id(run.run_id)} has no candidate {model}. It has {', '.join(models)}.")
    if is_sample:
        queue = random_sample(archive, run.run_id, model, shown or _LONGEST_SAMPLE)
        keys = queue.keys[: shown or queue.goal - queue.marked]
        closing = f"{queue.marked:,} of the sample are marked. It next counts at {queue.goal:,}."
    else:
        queue = worst_first(archive, run.run_id, model, shown or _SHOWN)
        keys = queue.keys
        closing = (
            f"That is {len(keys):,} of {queue.total:,} that wait. --sample lists a random sample instead."
        )
    differences = load_differences(archive, run, keys)
    if form == "json":
        print(as_json({"waiting": queue.total, "results": msgspec.to_builtins(differences)}, indent=2))
        return
    out = console()
    for difference in differences:
        print_difference(out, difference, whole=True)
    marking = f"`tapeduck review {short_id(run.run_id)} --accept CALL` or --reject marks one."
    click.echo(f"\n{closing}\n{marking}" if keys else "Nothing waits for review.")


def _say_gate(archive: "Archive", run: "Run") -> None:
    from tapeduck.replay.report.load import load_report
    from tapeduck.replay.report.wording import gate_finding

    for name, model in load_report(archive, run, shown=0).candidates.items():
        if model.decision:
            click.echo(printable(f"{name}: {gate_finding(model)}", one_line=True))
