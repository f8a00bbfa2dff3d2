from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tapeduck.cli.commands.replay_flags import run_options
from tapeduck.cli.commands.report import Number, report_options, shown_in
from tapeduck.cli.options import Site, selection_options, site_options
from tapeduck.store.errors import UsageError

if TYPE_CHECKING:
    from tapeduck.store.selection import Selection

_FREE_ON_RESUME = {
    "resume",
    "max_cost",
    "concurrency",
    "rpm",
    "dry_run",
    "form",
    "shown",
    "archive",
    "config",
}


@click.command("replay")
@run_options
@selection_options
@click.option("--concurrency", metavar="N", type=int, help="Requests in flight.  [default: 8]")
@click.option(
    "--rpm",
    metavar="N",
    type=Number(min=0, min_open=True),
    help="At most N requests a minute to each upstream.",
)
@click.option("--dry-run", is_flag=True, help="Show calls, tokens and estimated cost, and send nothing.")
@click.option("--resume", metavar="RUN", help="Continue a run, repeating no finished call.")
@report_options
@site_options
def command(
    site: Site,
    selection: "Selection",
    concurrency: int | None,
    rpm: float | None,
    dry_run: bool,
    resume: str | None,
    form: str,
    shown: int | None,
    **flags: Any,
) -> None:
    """Send recorded calls to a model again, and diff the answers.

    Each request goes at temperature 0, not streamed, and touches no live state. The key comes from
    OPENAI_API_KEY, or from the variable that the config names.

    \b
      replay --model gpt-5-mini --since 7d --dry-run
      replay --model gpt-5-mini --since 7d --sample 100 --gate 0.05
      replay --window sliding:8 --control
    """
    if resume:
        _refuse_other_flags()
    if dry_run and form not in ("terminal", "json"):
        raise UsageError("--dry-run takes --format terminal or json.")
    from tapeduck.cli.commands import replay_job

    config = site.config({"replay.concurrency": concurrency, "replay.rpm": rpm})
    archive = site.open(config)
    if resume:
        run, plan = replay_job.resumed(archive, resume, flags["max_cost"])
    else:
        run, plan = replay_job.planned(
            archive, selection, flags | {"meaning": config.replay.meaning_model if flags["meaning"] else None}
        )
    replay_job.announce(archive, config, run, plan)
    if dry_run:
        replay_job.rehearse(archive, config, run, plan, form)
    else:
        replay_job.perform(
            archive, config, run, plan, resuming=bool(resume), form=form, shown=shown_in(form, shown)
        )


def _refuse_other_flags() -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name not in _FREE_ON_RESUME and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise UsageError(
                f"A resumed run keeps its own calls and flags, so {option.opts[0]} cannot be given."
            )
