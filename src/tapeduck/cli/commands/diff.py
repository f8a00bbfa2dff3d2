import click
from msgspec import to_builtins

from tapeduck.cli.options import Site, format_option, site_options


@click.command("diff")
@click.argument("first", metavar="CALL")
@click.argument("second", metavar="CALL")
@click.option("--full", is_flag=True, help="Print every message whole.")
@format_option("table", "json")
@site_options
def command(site: Site, first: str, second: str, full: bool, form: str) -> None:
    """Compare the inputs of two calls.

    Messages are aligned by what they mean, with those that the provider held. Parameters, tools,
    code version, window config, assembly and state are listed where they differ.
    """
    from tapeduck.cli.views.diff import print_diff
    from tapeduck.diagnose.explain.inputs import diff_inputs
    from tapeduck.diagnose.explain.loading import load_inputs
    from tapeduck.wire.jsontext import as_json

    archive = site.open()
    calls = archive.call(first), archive.call(second)
    diff = diff_inputs(*calls, load_inputs(archive, *calls))
    if form == "json":
        print(as_json(to_builtins(diff), indent=2))
    else:
        print_diff(calls, diff, full=full)
