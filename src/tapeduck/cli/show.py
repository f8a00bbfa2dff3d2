import sys
from typing import TYPE_CHECKING

import click

from tapeduck.cli.options import Site, site_options
from tapeduck.store.errors import TapeduckError, UsageError

if TYPE_CHECKING:
    from tapeduck.store.records import Call


@click.command("show")
@click.argument("wanted", metavar="ID")
@click.option("--request", is_flag=True, help="Print the exact request body, and nothing else.")
@click.option("--response", is_flag=True, help="Print the exact response body, and nothing else.")
@site_options
def command(site: Site, wanted: str, request: bool, response: bool) -> None:
    """Show a call or a conversation.

    ID may be shortened to a unique ending.
    """
    from tapeduck.cli.call_view import print_call

    if request and response:
        raise UsageError("Give --request or --response, not both.")
    archive = site.open()
    call = archive.call(wanted)
    if request or response:
        _write_body(call, call.request if request else call.response)
    else:
        print_call(call)


def _write_body(call: "Call", body: bytes | None) -> None:
    from tapeduck.cli.output import note
    from tapeduck.store.terminal import printable

    if body is None:
        raise TapeduckError(f"Call {call.call_id} has no bodies: it is kept in the metadata tier.")
    if call.redacted or call.cut:
        note(f"Warning: this call is {'redacted' if call.redacted else 'cut'}, so its bodies are not exact.")
    if sys.stdout.isatty():
        print(printable(body.decode(errors="backslashreplace").replace("\r\n", "\n")))
    else:
        sys.stdout.buffer.write(body)
