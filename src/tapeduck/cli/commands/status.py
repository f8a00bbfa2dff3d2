from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from tapeduck.cli.options import Site, format_option, site_options
from tapeduck.terminal import count_of, size_of

if TYPE_CHECKING:
    from tapeduck.store.upkeep.status import Status


@click.command("status")
@format_option("text", "json")
@site_options
def command(site: Site, form: str) -> None:
    """Show the archive's size, and how recording is doing.

    Exits 1 while recording or archiving is failing.
    """
    import msgspec

    from tapeduck.cli.output import console, facts
    from tapeduck.store.upkeep.status import read_status
    from tapeduck.wire.jsontext import as_json

    status = read_status(site.open())
    if form == "json":
        click.echo(as_json(msgspec.to_builtins(status, enc_hook=str), indent=2))
    else:
        console().print(facts(_lines(status)))
    if status.is_failing:
        raise click.exceptions.Exit(1)


def _lines(status: "Status") -> Iterator[tuple[str, str | None]]:
    from tapeduck.store.upkeep.sizing import ENOUGH_CALLS

    yield "archive", f"{status.archive} (format {status.format})"
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in status.outcomes.items())
    yield "calls", f"{status.calls:,}" + (f" ({outcomes})" if outcomes else "")
    if status.first_call_at and status.last_call_at:
        first, last = status.first_call_at.astimezone(), status.last_call_at.astimezone()
        yield "period", f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M}"
    if count := status.calls_without_usage:
        yield "no usage", f"{count_of(count, 'call')}; a chat stream needs stream_options.include_usage"
    if count := status.calls_without_price:
        yield "no price", f"{count_of(count, 'call')}; give the prices under [models] for later ones"
    yield "on disk", ", ".join(f"{part} {size_of(size)}" for part, size in status.bytes.items() if size)
    if not status.writers:
        yield "recording", "no"
    for writer in status.writers:
        state = f"FAILING: {writer.failure}" if writer.failure else f"{writer.in_flight} in flight"
        yield "recording", f"{writer.role} (PID {writer.pid}), {state}"
    if status.archiver_pid is not None:
        lag = "starting" if status.lag_seconds is None else f"{status.lag_seconds:.1f} s behind"
        state = f"FAILING: {status.archiver_error}" if status.archiver_error else lag
        yield "archiver", f"PID {status.archiver_pid}, {state}"
    if status.holder:
        yield "held by", f"{status.holder}; {count_of(status.tail_files, 'tail file')} waiting"
    uncounted = ", and an unknown number more" if status.uncounted_losses else ""
    yield "lost", count_of(status.lost_calls, "call") + uncounted
    for cause in status.losses:
        yield "", cause
    for tier in status.tiers:
        measured = (
            f"{size_of(tier.bytes_per_call)} a call, {size_of(tier.monthly_bytes)} a month at this rate"
        )
        rough = ", too few to be exact" if tier.sampled_calls < ENOUGH_CALLS else ""
        yield f"{tier.tier} tier", f"{measured} (from {count_of(tier.sampled_calls, 'call')}{rough})"
