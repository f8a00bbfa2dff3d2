"""Large archives, made quickly: 10,000 calls go through the archiver, and SQL repeats them day by day."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from benchmarks.rig.texts import text
from tapeduck.config import load_config
from tapeduck.store.archive import Archive
from tapeduck.store.db import database
from tapeduck.wiring import archive_for
from tests.support import traffic

SEED_CALLS, TURNS = 10_000, 10

# Each copy gets its own day, ids, text and hashes. The system prompt stays shared, as it would.
_COPY = """
SET VARIABLE stride = (SELECT next_piece_id FROM seed_progress);
SET VARIABLE prompt = (SELECT id FROM seed_pieces WHERE role = 'system');
CREATE OR REPLACE TEMP MACRO moved(id) AS
    CASE WHEN id = getvariable('prompt') THEN id ELSE id + {copy} * getvariable('stride') END;
CREATE OR REPLACE TEMP MACRO later(id) AS
    printf('%08x', ('0x' || id[:8])::BIGINT + {copy} * 1318) || id[9:30] || md5(id || {copy})[:6];
INSERT INTO store.pieces
SELECT * REPLACE (
    moved(id) AS id, md5(hash || {copy}) AS hash, unhex(md5(hash || {copy})) AS digest,
    replace(raw, '"content": "', '"content": "{copy} ') AS raw
) FROM seed_pieces WHERE role != 'system';
INSERT INTO store.call_rows
SELECT * REPLACE (
    later(call_id) AS call_id, later(parent_call_id) AS parent_call_id,
    started_at + INTERVAL {copy} DAY AS started_at, conversation_id || '-{copy}' AS conversation_id,
    'v' || {copy} // 10 AS code_version, [moved(id) FOR id IN message_ids] AS message_ids,
    [md5(hash || {copy}) FOR hash IN reply_hashes] AS reply_hashes, '{copy} ' || reply_text AS reply_text
) FROM seed_calls;
UPDATE store.progress SET next_piece_id = ({copy} + 1) * getvariable('stride');
"""


def build(folder: Path, calls: int) -> Archive:
    """`calls` is a multiple of 10,000. The copies' body hashes are stale, so it is not for `verify`."""
    archive = archive_for(load_config("/dev/null", {"archive": folder}))
    copies = calls // SEED_CALLS
    traffic.record(archive, _seed(datetime.now(UTC) - timedelta(days=copies)))
    with database.writing(archive.folder, 30) as connection:
        for copy, table in (("calls", "call_rows"), ("pieces", "pieces"), ("progress", "progress")):
            connection.execute(f"CREATE TEMP TABLE seed_{copy} AS FROM store.{table}")
        for number in range(1, copies):
            connection.execute(_COPY.format(copy=number))
    return archive


def _seed(start: datetime) -> Any:
    for number in range(SEED_CALLS // TURNS):
        history = [traffic.system(text(0, 900))]
        for turn in range(TURNS):
            index = number * TURNS + turn
            history.append(traffic.user(text(2 * index + 1, 120)))
            reply = traffic.assistant(text(2 * index + 2, 250))
            yield traffic.chat(
                history,
                reply,
                model=("gpt-4o", "gpt-4o-mini")[number % 2],
                at=start + timedelta(seconds=8 * index),
                duration_ms=300.0 + index * 37 % 900,
                meta={"conversation": f"chat-{number}", "user": f"user-{number % 200}", "code_version": "v0"},
            )
            history.append(reply)
