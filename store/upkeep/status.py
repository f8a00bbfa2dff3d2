"""How an archive and its recording are doing."""

import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from tapeduck.store.archive import Archive
from tapeduck.store.db import database
from tapeduck.store.ingest import coordination
from tapeduck.store.journal.writer import Notice, live_writers, notices
from tapeduck.store.locks import file_holder
from tapeduck.store.upkeep.sizing import TierSize, measure_tiers
from tapeduck.wire.registry import sql_names

_UNCOSTED = f"""
    SELECT count(*) - count(input_tokens), count(input_tokens) FROM calls
    WHERE cost_usd IS NULL AND outcome = 'ok' AND endpoint IN {sql_names("can_replay")}"""


@dataclass(frozen=True)
class Status:
    archive: Path
    format: int
    calls: int
    first_call_at: datetime | None
    last_call_at: datetime | None
    outcomes: dict[str, int]
    calls_without_usage: int
    calls_without_price: int
    """Answered model calls that a sum of `cost_usd` leaves out, by the reason."""
    bytes: dict[str, int]
    """On disk, by part of the folder."""
    tail_files: int
    writers: list[Notice]
    archiver_pid: int | None
    lag_seconds: float | None
    archiver_error: str | None
    holder: str | None
    """Who else has the file open, and so keeps the tail from moving into the tables."""
    lost_calls: int
    uncounted_losses: int
    """How often something was lost without it being known how many calls it held."""
    losses: list[str]
    """The latest causes."""
    tiers: list[TierSize]

    @property
    def is_failing(self) -> bool:
        is_stuck = (self.lag_seconds or 0) > coordination.MAX_HEALTHY_LAG_SECONDS
        return bool(
            is_stuck
            or self.archiver_error
            or any(writer.failure or writer.sync_failure for writer in self.writers)
        )


def read_status(archive: Archive) -> Status:
    folder = archive.folder
    report = coordination.read_report(folder) if coordination.is_served(folder) else None
    holder = file_holder(folder.database, ignore=report.pid if report else None)
    with archive.connect() as connection:
        span: Any = connection.execute(
            "SELECT count(*), min(started_at), max(started_at) FROM calls"
        ).fetchone()
        outcomes = connection.execute(
            "SELECT outcome, count(*) FROM calls GROUP BY ALL ORDER BY 2 DESC"
        ).fetchall()
        uncosted: Any = connection.execute(_UNCOSTED).fetchone()
        losses = connection.execute("SELECT lost_calls, cause FROM losses ORDER BY noticed_at").fetchall()
    parts = {"tail": folder.tail, "journal": folder.journal, "cache": folder.cache, "damaged": folder.damaged}
    return Status(
        archive=folder.root,
        format=database.stored_version(folder),
        calls=span[0],
        first_call_at=span[1],
        last_call_at=span[2],
        outcomes=dict(outcomes),
        calls_without_usage=uncosted[0],
        calls_without_price=uncosted[1],
        bytes={"tables": _size(folder.database)}
        | {name: sum(map(_size, p.glob("*"))) for name, p in parts.items()},
        tail_files=len(folder.tail_files()),
        writers=live_writers(folder),
        archiver_pid=report.pid if report else None,
        lag_seconds=round(max(0.0, time.time() - report.caught_up_at), 1)
        if report and report.caught_up_at
        else None,
        archiver_error=report.error if report else None,
        holder=holder,
        lost_calls=sum(count or 0 for count, _ in losses)
        + sum(notice.lost for notice in notices(folder).values()),
        uncounted_losses=sum(count is None for count, _ in losses),
        losses=[cause for _, cause in losses[-5:]],
        tiers=measure_tiers(archive),
    )


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # the archiver has just deleted it
        return 0
