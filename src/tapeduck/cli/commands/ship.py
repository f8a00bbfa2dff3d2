import signal
import threading
from typing import TYPE_CHECKING

import click

from tapeduck.cli.options import Site, site_options
from tapeduck.store.errors import TapeduckError, UsageError

if TYPE_CHECKING:
    from tapeduck.store.archive import Archive
    from tapeduck.store.transfer.places import Place


@click.command("ship")
@click.option("--to", "target", metavar="PLACE", required=True, help="A folder, or s3://BUCKET/PREFIX.")
@click.option("--every", metavar="AGE", help="Keep running, and ship this often, such as 60s or 5m.")
@click.option("--host-name", metavar="NAME", help="What the files call this host.  [default: its own name]")
@site_options
def command(site: Site, target: str, every: str | None, host_name: str | None) -> None:
    """Send new calls to a shared folder or bucket, as Parquet.

    Each call that this archive recorded is sent exactly once, even if the command is killed.
    `tapeduck import PLACE` merges the files of all hosts, and Spark or DuckDB can read them as they are.
    """
    from tapeduck.cli.output import note
    from tapeduck.store.settings import parse_duration
    from tapeduck.store.transfer.places import open_place
    from tapeduck.wiring import archive_for

    seconds = None if every is None else parse_duration(every)
    if every is not None and not seconds:
        raise UsageError(f"--every takes a time with its unit, such as 60s or 5m, not {every!r}.")
    archive, place = archive_for(site.config()), open_place(target)
    if seconds is None:
        if not _ship_once(archive, place, host_name):
            click.echo("Nothing new to ship.")
            if archive.query("SELECT bool_and(source = 'import') FROM calls").rows[0][0]:
                note("All calls in this archive were imported, and only those that it recorded are shipped.")
        return
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    note(f"Shipping {archive.folder.root} to {place.url} every {every}.")
    while True:
        is_last = stop.is_set()  # one more round after the signal, for a host that is going away
        try:
            _ship_once(archive, place, host_name)
        except (TapeduckError, OSError) as error:
            if is_last:
                raise
            note(f"Warning: {str(error).rstrip('.')}. Trying again in {every}.")
        if is_last:
            return
        stop.wait(seconds)


def _ship_once(archive: "Archive", place: "Place", host: str | None) -> bool:
    from tapeduck.store.transfer.shipping import ship

    archive.catch_up()
    sent = False
    for file in ship(archive, place, host):
        click.echo(f"Shipped {file.calls:,} call{'s' * (file.calls != 1)}, {file.size:,} bytes: {file.path}")
        sent = True
    return sent
