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
_FREE_ON_FOLLOWING = {"follow", "user", "conversation", "tag", "where"}
"""A run that follows traffic needs these filters again, since it does not store them."""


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
@click.option(
    "--follow", is_flag=True, help="Keep replaying new calls as they are archived, up to --limit of them."
)
@click.option(
    "--share",
    metavar="FRACTION",
    type=Number(0, 1, min_open=True),
    help="With --follow, this share of whole conversations, such as 0.1.",
)
@report_options
@site_options
def command(
    site: Site,
    selection: "Selection",
    concurrency: int | None,
    rpm: float | None,
    dry_run: bool,
    resume: str | None,
    follow: bool,
    share: float | None,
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
      replay --model gpt-5-mini --follow --share 0.1 --max-cost 5
    """
    if resume:
        _refuse_other_flags(_FREE_ON_RESUME | _FREE_ON_FOLLOWING)
    if share is not None and not follow:
        raise UsageError("--share needs --follow. --sample N takes a number of past conversations.")
    if dry_run and follow:
        raise UsageError("--follow has no calls to estimate yet. Try --dry-run with --since 1d in its place.")
    if dry_run and form not in ("terminal", "json"):
        raise UsageError("--dry-run takes --format terminal or json.")
    from tapeduck.cli.commands import replay_follow, replay_job

    config = site.config({"replay.concurrency": concurrency, "replay.rpm": rpm})
    archive = site.open(config)
    if resume:
        run, plan = replay_job.resumed(archive, resume, flags["max_cost"])
        if run.options.follow is None:
            _refuse_other_flags(_FREE_ON_RESUME)
    else:
        flags["meaning"] = config.replay.meaning_model if flags["meaning"] else None
        if follow:
            replay_follow.check_flags(selection, flags)
            run, plan = replay_job.planned_to_follow(archive, selection, share, flags)
        else:
            run, plan = replay_job.planned(archive, selection, flags)
    replay_job.announce(archive, config, run, plan)
    if dry_run:
        replay_job.rehearse(archive, config, run, plan, form)
    else:
        follower = replay_follow.new_follower(archive, config, run, selection) if run.options.follow else None
        replay_job.perform(
            archive,
            config,
            run,
            plan,
            resuming=bool(resume),
            form=form,
            shown=shown_in(form, shown),
            follower=follower,
        )


def _refuse_other_flags(free: set[str]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name not in free and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise UsageError(
                f"A resumed run keeps its own calls and flags, so {option.opts[0]} cannot be given."
            )
