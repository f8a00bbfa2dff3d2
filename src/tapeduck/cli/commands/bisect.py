import re
from typing import TYPE_CHECKING

import click
from msgspec import to_builtins

from tapeduck.cli.options import Site, format_option, site_options
from tapeduck.store.errors import Inconclusive, UsageError

if TYPE_CHECKING:
    from tapeduck.diagnose.explain.bisect import Bisection, Probe

_DOUBTS = {
    "still_right": "The answer is right at the last turn, so there is nothing to find.",
    "never_right": "The answer is already wrong at the first turn tried, so no later turn spoiled it. "
    "`tapeduck why` shows whether the fact reached this branch at all.",
    "unstable": "The boundary did not hold when it was repeated: the model's answers vary too much.",
}


@click.command("bisect")
@click.argument("conversation")
@click.option("--expect", metavar="REGEX", required=True, help="What a right answer holds.")
@click.option("--ask", metavar="TEXT", help="The question.  [default: the user's last message]")
@click.option("--model", metavar="MODEL", help="The model to ask.  [default: the recorded one]")
@click.option("--upstream", metavar="URL", help="Where to send the requests, as for replay.")
@click.option(
    "--repeat",
    metavar="N",
    type=click.IntRange(min=0),
    default=2,
    show_default=True,
    help="How often to confirm each side of the boundary.",
)
@format_option("table", "json")
@site_options
def command(
    site: Site,
    conversation: str,
    expect: str,
    ask: str | None,
    model: str | None,
    upstream: str | None,
    repeat: int,
    form: str,
) -> None:
    """Find the first turn at which an answer goes wrong.

    The question is put to the model after prefixes of the conversation, each as the app sent it,
    in a binary search. These are real calls, at temperature 0.
    """
    import asyncio

    from tapeduck.cli.commands.bisect_probe import prober
    from tapeduck.cli.output import note
    from tapeduck.diagnose.explain.bisect import plan, search
    from tapeduck.diagnose.explain.loading import load_wanted
    from tapeduck.replay.options import Options
    from tapeduck.replay.sending.sender import Sender
    from tapeduck.wire.jsontext import as_json

    try:
        pattern = re.compile(expect)
    except re.error as error:
        raise UsageError(f"--expect {expect!r} is not a regular expression: {error}.") from None
    config = site.config()
    archive = site.open(config)
    question, points = plan(*load_wanted(archive, conversation), pattern, ask)

    async def run() -> "Bisection":
        async with Sender(archive, config, Options(upstream=upstream)) as sender:
            target = sender.destinations.target(archive.call(points[-1].call_id), model)
            most = 2 + (len(points) - 2).bit_length() + 2 * repeat
            note(
                f"Searching {len(points):,} turns with at most {most} calls to {target.model} at "
                f"{target.url}."
            )
            return await search(points, prober(archive, sender, model, question, pattern), repeat)

    result = asyncio.run(run())
    if form == "json":
        print(as_json({"question": question, **to_builtins(result)}, indent=2))
    else:
        _print(result, repeat)
    if result.verdict != "found":
        raise Inconclusive(_DOUBTS[result.verdict])


def _print(result: "Bisection", repeat: int) -> None:
    from rich.text import Text

    from tapeduck.cli.output import console, table
    from tapeduck.store.ids import short_id
    from tapeduck.terminal import excerpt

    def row(probe: "Probe") -> tuple[str, str, Text, Text]:
        mark = Text("right", "green") if probe.is_right else Text("wrong", "red")
        return (
            str(probe.turn),
            short_id(probe.call_id),
            mark,
            Text(excerpt(probe.answer, max(out.width - 32, 20))),
        )

    out, made = console(), table("turn", "call", "", "answer", right=("turn",))
    for probe in result.probes:
        made.add_row(*row(probe))
    out.print(made)
    if result.verdict == "found" and result.last_right and result.first_wrong:
        right, wrong = result.last_right, result.first_wrong
        held = f", in {repeat + 1} tries of each" if repeat else ""
        out.print(
            Text(
                f"\nThe answer is right at turn {right.turn} and wrong from turn {wrong.turn}{held}.", "bold"
            )
        )
        out.print(f"See what changed: tapeduck diff {short_id(right.call_id)} {short_id(wrong.call_id)}")
