from itertools import groupby
from typing import TYPE_CHECKING

import click
from msgspec import to_builtins

from tapeduck.cli.options import Site, format_option, site_options
from tapeduck.store.errors import Inconclusive

if TYPE_CHECKING:
    from tapeduck.diagnose.explain.why import Trace


@click.command("why")
@click.argument("conversation")
@click.argument("text")
@click.option("--test", metavar="FILE", help="Also write a pytest file that fails until the app keeps TEXT.")
@format_option("table", "json")
@site_options
def command(site: Site, conversation: str, text: str, test: str | None, form: str) -> None:
    """Say why the model did not use a fact.

    TEXT, such as an order number, is followed turn by turn, in any case. Give a call's id for
    CONVERSATION to get the answer for that call.
    """
    from tapeduck.cli.commands.why_writer import write_test
    from tapeduck.diagnose.explain.loading import explain, load_wanted
    from tapeduck.wire.jsontext import as_json

    archive = site.open()
    tree, end = load_wanted(archive, conversation)
    trace = explain(archive, tree, text, end)
    if form == "json":
        print(as_json(to_builtins(trace), indent=2))
    if trace.verdict == "unknown":
        raise Inconclusive(trace.conclusion)
    if form == "table":
        print_trace(trace)
    if test is not None:
        write_test(site, conversation, text, test)


def print_trace(trace: "Trace") -> None:
    """Turns that agree share a row."""
    from rich.text import Text

    from tapeduck.cli.output import console, table
    from tapeduck.store.ids import short_id
    from tapeduck.terminal import printable

    made = table("turn", "call", "in the request", "depth", "in the reply", right=("depth",))
    for (roles, in_reply, is_read), group in groupby(
        trace.steps, lambda step: (step.roles, step.in_reply, step.is_read)
    ):
        first, *rest = group
        ends = [first, *rest[-1:]]
        held = printable(", ".join(dict.fromkeys(roles)), one_line=True)
        made.add_row(
            "–".join(str(step.turn or "?") for step in ends),
            short_id(first.call_id),
            Text(f"yes ({held})", "green") if roles else Text("no", "red") if is_read else Text("not kept"),
            "–".join(f"{step.depth:.0%}" for step in ends) if roles else "",
            "yes" if in_reply else "",
        )
    console().print(made, Text(f"\n{printable(trace.conclusion)}", "bold"))
