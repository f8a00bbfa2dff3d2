"""The few lines with which `exec` ends."""

import shlex
from collections.abc import Iterator, Sequence

from tapeduck.replay.report.wording import dollars
from tapeduck.replay.run.plan import PLAYED
from tapeduck.store.archive import Archive
from tapeduck.store.selection import Selection
from tapeduck.terminal import count_of

_TOTALS = """
    SELECT count(*), count(*) FILTER (source = $played), count(*) FILTER (outcome != 'ok'),
        sum(cost_usd) FILTER (source != $played), count(*) FILTER (cost_usd IS NULL AND outcome = 'ok')
    FROM ({calls})"""
_FINDINGS = """
    SELECT kind, severity, count(*) FROM findings SEMI JOIN ({calls}) USING (call_id)
    GROUP BY kind, severity ORDER BY list_position(['error', 'warning'], severity) NULLS LAST, kind"""


def recorded_lines(archive: Archive, tag: tuple[str, str], site_flags: Sequence[str]) -> Iterator[str]:
    """Calls, cost, findings, and the command that shows them. Nothing if there was no call."""
    calls, values = Selection(tags=[tag]).query("call_id, source, outcome, cost_usd")
    totals = archive.query(_TOTALS.format(calls=calls), values | {"played": PLAYED})
    [(count, played, failed, cost, unpriced)] = totals.rows
    if not count:
        return
    remarks = [f"{played:,} not live"] * bool(played) + [f"{failed:,} failed"] * bool(failed)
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
