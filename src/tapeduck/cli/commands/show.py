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
@click.option("--full", is_flag=True, help="Print a conversation's messages whole.")
@site_options
def command(site: Site, wanted: str, request: bool, response: bool, full: bool) -> None:
    """Show a call or a conversation.

    A call comes with all that made its input, and its token budget. A conversation is a tree with
    each message once. ID may be shortened to a unique ending.
    """
    from tapeduck.cli.views.call import print_call
    from tapeduck.cli.views.tree import print_tree
    from tapeduck.diagnose.explain.budget import window_of
    from tapeduck.diagnose.explain.loading import load_findings, load_tree

    if request and response:
        raise UsageError("Give --request or --response, not both.")
    archive = site.open()
    if request or response:
        call = archive.call(wanted)
        _write_body(call, call.request if request else call.response)
        return
    conversation = archive.find_id("conversation", wanted)
    if conversation != wanted and (call_id := archive.find_id("call", wanted)):
        call = archive.call(call_id)
        print_call(call, window_of(call, archive.pricing.window), load_findings(archive, "call_id", call_id))
    elif conversation:
        print_tree(load_tree(archive, conversation), full=full)
    else:
        raise UsageError(
            f"No call or conversation has an id that ends with {wanted!r}. `tapeduck calls` lists them."
        )


def _write_body(call: "Call", body: bytes | None) -> None:
    from tapeduck.cli.output import note
    from tapeduck.terminal import printable

    if body is None:
        raise TapeduckError(f"Call {call.call_id} has no bodies: it is kept in the metadata tier.")
    if call.redacted or call.cut:
        note(f"Warning: this call is {'redacted' if call.redacted else 'cut'}, so its bodies are not exact.")
    if sys.stdout.isatty():
        print(printable(body.decode(errors="backslashreplace").replace("\r\n", "\n")))
    else:
        sys.stdout.buffer.write(body)
