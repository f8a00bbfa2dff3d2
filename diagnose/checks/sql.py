"""The user's own checks: queries in the config, each row of which is a finding."""

from collections.abc import Iterator
from typing import Any

from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.archive import Archive
from tapeduck.store.errors import UsageError
from tapeduck.store.selection import Selection


def run_sql_checks(archive: Archive, settings: CheckSettings, selection: Selection) -> Iterator[Finding]:
    """At most one finding for each check and selected call."""
    for name, check in settings.sql.items():
        if name in settings.mute:
            continue
        try:
            rows = _run(archive, check.query, selection, f"The query of the check {name} returned this call.")
        except UsageError as error:
            raise UsageError(f"The check {name} in [check.sql] failed: {error}") from None
        severity = settings.severity.get(name, check.severity)
        yield from (Finding(kind=name, severity=severity, **row) for row in rows)


def _run(archive: Archive, query: str, selection: Selection, detail: str) -> list[dict[str, Any]]:
    given = {"check_query": query.strip().rstrip(";")}
    columns = archive.query("FROM query($check_query) LIMIT 0", given).columns
    if "call_id" not in columns:
        raise UsageError("its query must return a column named call_id.")
    own = {name: f"min(own.{name}::VARCHAR)" for name in ("related_call_id", "detail") if name in columns}
    selected, values = selection.query("call_id, conversation_id, code_version")
    sql = f"""
        SELECT chosen.*, {own.get("related_call_id", "NULL")} AS related_call_id,
            coalesce(nullif({own.get("detail", "NULL")}, ''), $check_detail) AS detail
        FROM ({selected}) AS chosen JOIN query($check_query) AS own ON own.call_id::VARCHAR = chosen.call_id
        GROUP BY 1, 2, 3"""
    return archive.query(sql, values | given | {"check_detail": detail}).dicts()
