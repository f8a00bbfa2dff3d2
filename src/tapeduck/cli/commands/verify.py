import click

from tapeduck.cli.options import Site, site_options
from tapeduck.store.errors import TapeduckError, UsageError
from tapeduck.terminal import count_of, printable


@click.command("verify")
@site_options
def command(site: Site) -> None:
    """Check every body against its hash, and every reference."""
    from tapeduck.cli.output import note, progress_bar
    from tapeduck.store.selection import Selection
    from tapeduck.store.upkeep.verify import verify

    archive = site.open()
    faults = 0
    try:
        total = archive.count(Selection())
        with progress_bar() as bar:
            task = bar.add_task("Verifying", total=total)
            for fault in verify(archive, lambda: bar.advance(task)):
                faults += 1
                click.echo(printable(f"Call {fault.call_id} {fault.problem}."))
    except UsageError as error:  # here the SQL is ours, so the fault is the file's
        raise TapeduckError(f"The archive cannot be read: {error}") from None
    for (cause,) in archive.query("SELECT cause FROM losses ORDER BY noticed_at").rows:
        note(f"Warning: not everything was recorded: {cause}.")
    if faults:
        raise TapeduckError(f"Found {count_of(faults, 'fault')} in {count_of(total, 'call')}.")
    click.echo(f"Verified {count_of(total, 'call')}: every body matches its hash, and every reference holds.")
    if bare := archive.count(Selection(where="tier = 'metadata'")):
        click.echo(f"That includes {count_of(bare, 'call')} of the metadata tier, with no body to check.")
