import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tapeduck.cli.options import Site, selection_options, site_options
from tapeduck.store.errors import Inconclusive, UsageError

if TYPE_CHECKING:
    from tapeduck.store.archive import Archive
    from tapeduck.store.records import Call
    from tapeduck.store.selection import Selection
    from tapeduck.store.transfer.exporter import Format


@click.command("export")
@click.option("--to", "target", metavar="PATH", required=True, help="The file to write, or - for stdout.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "parquet", "duckdb"]),
    help="The kind of file.  [default: by the name's ending, else jsonl]",
)
@click.option("--redact", is_flag=True, help="Apply the config's redaction rules, or else the built-in ones.")
@selection_options
@site_options
def command(site: Site, selection: "Selection", target: str, form: "Format | None", redact: bool) -> None:
    """Write calls to a fixture, a Parquet file or a DuckDB file.

    A jsonl fixture holds one call a line, with exact bodies and no credentials. `tapeduck playback`
    serves it, and `tapeduck import` reads all three kinds.
    """
    from tapeduck.cli.output import note, progress_bar
    from tapeduck.store.transfer.exporter import export_calls, format_of
    from tapeduck.store.transfer.fixture import write_fixture
    from tapeduck.store.transfer.places import is_url
    from tapeduck.store.transfer.snapshot import side_rows

    path = Path(target).expanduser()
    form = form or format_of(path)
    if target == "-" and form != "jsonl":
        raise UsageError(f"Only jsonl can go to stdout. Name a file for {form}.")
    if is_url(target):
        raise UsageError("--to names a file on this machine. `tapeduck ship` writes to a bucket.")
    archive = site.open()
    if not (total := archive.count(selection)):
        raise Inconclusive("No call matches, so nothing was written.")
    counts = {"all": 0, "redacted": 0, "metadata": 0}

    def counted(calls: Iterable["Call"]) -> Iterable["Call"]:
        for call in calls:
            counts["all"] += 1
            counts["redacted"] += call.redacted
            counts["metadata"] += call.request is None
            yield call

    calls = counted(_redacted(archive, archive.calls(selection)) if redact else archive.calls(selection))
    if target == "-":
        write_fixture(sys.stdout.buffer, calls)
        sys.stdout.flush()
    else:
        with progress_bar() as bar:
            # Replay results quote the calls, and the rules do not reach them.
            rows = () if redact else side_rows(archive, selection)
            export_calls(path, form, bar.track(calls, total, description="Exporting"), rows)
    place = "stdout" if target == "-" else path
    note(f"Exported {counts['all']:,} call{'s' * (counts['all'] != 1)} to {place}.")
    if counts["redacted"] or redact:
        note(f"Redacted, so not exact: {counts['redacted']:,}.")
    if counts["metadata"]:
        note(f"In the metadata tier, so with no bodies to play back: {counts['metadata']:,}.")


def _redacted(archive: "Archive", calls: Iterable["Call"]) -> Iterable["Call"]:
    from tapeduck.store.ingest.decoder import Decoder
    from tapeduck.store.privacy.redactor import Redactor
    from tapeduck.store.privacy.rules import BUILT_IN

    privacy = archive.settings.privacy
    if not (privacy.redact or privacy.patterns):
        privacy = privacy.model_copy(update={"redact": tuple(BUILT_IN)})
    return map(Redactor(privacy, Decoder(), archive.folder).redact, calls)
