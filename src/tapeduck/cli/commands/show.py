import sys
from typing import TYPE_CHECKING

import click

from tapeduck.cli.options import Site, format_option, site_options
from tapeduck.store.errors import TapeduckError, UsageError

if TYPE_CHECKING:
    from tapeduck.store.archive import Archive
    from tapeduck.store.records import Call


@click.command("show")
@click.argument("wanted", metavar="ID")
@click.option("--request", is_flag=True, help="Print the exact request body, and nothing else.")
@click.option("--response", is_flag=True, help="Print the exact response body, and nothing else.")
@click.option("--full", is_flag=True, help="Print a conversation's messages whole.")
@format_option("table", "json")
@site_options
def command(site: Site, wanted: str, request: bool, response: bool, full: bool, form: str) -> None:
    """Show a call or a conversation.

    A call comes with all that made its input, and its token budget. A conversation is a tree with
    each message once. ID may be shortened to a unique ending. A call also goes by its response id
    or request id. Any other text is searched for, and the call that first has it is shown.
    """
    from tapeduck.cli.views.call import call_document, print_call
    from tapeduck.cli.views.tree import print_tree, tree_document
    from tapeduck.diagnose.checks.tokens import window_of
    from tapeduck.diagnose.explain.loading import load_findings, load_tree
    from tapeduck.wire.jsontext import as_json

    if request and response:
        raise UsageError("Give --request or --response, not both.")
    archive = site.open()
    if request or response:
        call = archive.call(wanted)
        _write_body(call, call.request if request else call.response)
        return
    conversation = archive.find_id("conversation", wanted)
    call_id = None if conversation == wanted else archive.find_id("call", wanted)
    if conversation and not call_id:
        tree = load_tree(archive, conversation)
        if form == "json":
            print(as_json(tree_document(tree), indent=2))
        else:
            print_tree(tree, full=full)
        return
    call = archive.call(call_id or _first_with_text(archive, wanted))
    findings, window = (
        load_findings(archive, "call_id", call.call_id),
        window_of(call, archive.pricing),
    )
    if form == "json":
        print(as_json(call_document(call, window, findings), indent=2))
        return
    parents = archive.load([call.parent_call_id] if call.parent_call_id else [], bodies=False)
    print_call(call, window, findings, next(iter(parents), None))


def _first_with_text(archive: "Archive", text: str) -> str:
    """Later calls send the text again, so it need only be in one conversation."""
    from tapeduck.cli.output import note
    from tapeduck.store.selection import Selection

    sql, values = archive.resolve(Selection(text=text)).query("call_id, conversation_id, started_at")
    figures = "arg_min(call_id, started_at), count(DISTINCT coalesce(conversation_id, call_id))"
    [(first, homes)] = archive.query(f"SELECT {figures} FROM ({sql})", values).rows
    if homes != 1 or not text.strip():
        found = f"{homes:,} conversations hold" if homes else "no call holds"
        raise UsageError(
            f"No call or conversation has an id that ends with {text!r}, and {found} that text. "
            "`tapeduck calls` lists and searches them."
        )
    note(f"No id ends with {text!r}. This is the first call that holds that text.")
    return str(first)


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
