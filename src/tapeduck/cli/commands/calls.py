from dataclasses import replace
from typing import TYPE_CHECKING

import click

from tapeduck.cli.options import Site, format_option, selection_options, site_options
from tapeduck.store.errors import Inconclusive

if TYPE_CHECKING:
    from tapeduck.store.archive import Archive
    from tapeduck.store.selection import Selection

_LISTED = 25
_LEAD_IN = 12


@click.command("calls")
@click.argument("text", required=False)
@selection_options
@format_option("table", "json", "jsonl", "csv")
@site_options
def command(site: Site, selection: "Selection", text: str | None, form: str) -> None:
    """List calls, or search them for TEXT.

    TEXT is looked for, in any case, in messages, replies, reasoning, refusals, tool calls, their
    output and errors. It may also be a call's id, a response id or a request id.

    The table shows the latest 25 unless --limit says otherwise; the other formats give every
    column of every call.
    """
    from tapeduck.cli.output import note, write_rows

    archive = site.open()
    selection = archive.resolve(replace(selection, text=text))
    total = archive.count(selection)
    if form != "table":
        sql, values = selection.query("*")
        with archive.stream(f"FROM ({sql}) ORDER BY started_at, call_id", values) as (columns, types, rows):
            write_rows(form, columns, types, rows)
    elif total:
        _print_table(archive, replace(selection, limit=selection.limit or _LISTED))
        if selection.limit is None and total > _LISTED:
            note(f"The latest {_LISTED} of {total:,} calls. --limit shows more.")
    if not total:
        raise Inconclusive("No call matches.")


def _print_table(archive: "Archive", selection: "Selection") -> None:
    from rich.text import Text

    from tapeduck.cli.output import console, table
    from tapeduck.matches import answer_of, around, find_match
    from tapeduck.store.ids import short_id
    from tapeduck.terminal import excerpt, printable

    out = console()
    calls = list(archive.calls(selection, bodies=False))
    matches = [find_match(call, selection.text) if selection.text else None for call in calls]
    rows, last = [], "found in" if any(matches) else "reply"
    for call, match in zip(calls, matches, strict=True):
        found = match and f"{match.place}: {around(match.text, selection.text, out.width, _LEAD_IN)}"
        rows.append(
            {
                "call": short_id(call.call_id),
                "started": f"{call.started_at.astimezone():%m-%d %H:%M:%S}",
                "conversation": printable(short_id(call.conversation_id or ""), one_line=True),
                "model": excerpt(call.model or ("?" if call.protocol.can_replay else call.path), 24),
                "outcome": call.outcome,
                "tokens": ""
                if call.input_tokens is None
                else f"{call.input_tokens}+{call.output_tokens or 0}",
                "ms": "" if call.duration_ms is None else f"{call.duration_ms:.0f}",
                last: found or answer_of(call),
            }
        )
    names = [name for name in rows[0] if out.width >= 120 or name not in ("tokens", "ms")]
    used = sum(max(len(name), *(len(row[name]) for row in rows)) + 2 for name in names[:-1])
    made = table(*names, right=("tokens", "ms"))
    for row in rows:
        row[last] = excerpt(row[last], max(12, out.width - used - 1))
        made.add_row(*(Text(row[name]) for name in names), style=None if row["outcome"] == "ok" else "red")
    out.print(made)
