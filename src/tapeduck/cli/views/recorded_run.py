"""The few lines with which `exec` ends. Its second process makes them, so nothing here loads the proxy."""

import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tapeduck.cli.options import Site
from tapeduck.config import Config
from tapeduck.store.errors import TapeduckError
from tapeduck.store.records import PLAYED
from tapeduck.store.selection import Selection
from tapeduck.terminal import count_of, dollars

if TYPE_CHECKING:
    from tapeduck.store.archive import Archive

_TOTALS = """
    SELECT count(*), count(*) FILTER (source = $played), count(*) FILTER (outcome != 'ok'),
        sum(cost_usd) FILTER (source != $played), count(*) FILTER (cost_usd IS NULL AND outcome = 'ok')
    FROM ({calls})"""
_FINDINGS = """
    SELECT kind, severity, count(*) FROM findings SEMI JOIN ({calls}) USING (call_id)
    GROUP BY kind, severity ORDER BY list_position(['error', 'warning'], severity) NULLS LAST, kind"""


def recorded_lines(site: Site, config: Config, tag: tuple[str, str]) -> list[str]:
    """Calls, cost, findings, and the command that shows them. Nothing if there was no call."""
    places = (("--archive", site.archive), ("--config", site.config_file))
    site_flags = [word for pair in places if pair[1] for word in map(str, pair)]
    try:
        archive = site.open(config)
        with archive.kept_open():
            return list(_lines(archive, tag, site_flags))
    except archive_faults() as error:
        return [f"the calls tagged {'='.join(tag)} cannot be read just now: {error}"]


def archive_faults() -> tuple[type[Exception], ...]:
    """None of these may hide the program's own exit status."""
    import duckdb

    return TapeduckError, OSError, duckdb.Error


def _lines(archive: "Archive", tag: tuple[str, str], site_flags: Sequence[str]) -> Iterator[str]:
    calls, values = Selection(tags=[tag]).query("call_id, source, outcome, cost_usd")
    totals = archive.query(_TOTALS.format(calls=calls), values | {"played": PLAYED})
    [(count, played, failed, cost, unpriced)] = totals.rows
    if not count:
        return
    remarks = [f"{number:,} {what}" for number, what in ((played, "not live"), (failed, "failed")) if number]
    remark = f" ({', '.join(remarks)})" if remarks else ""
    price = "cost unknown" if cost is None and unpriced else f"cost {dollars(cost or 0.0, unpriced)}"
    findings = archive.query(_FINDINGS.format(calls=calls), values).rows
    found = ", ".join(f"{number:,} {kind} ({severity})" for kind, severity, number in findings)
    verdict = f"findings: {found}" if found else "no findings"
    yield f"recorded {count_of(count, 'call')}{remark}, {price}, {verdict}."
    selected = shlex.join(["--tag", "=".join(tag), *site_flags])
    yield f"to look: tapeduck calls {selected}"
    if findings:
        yield f"for the findings: tapeduck check {selected}"
