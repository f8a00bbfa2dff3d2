"""Erasing, which is copying all the rest into a new file: DELETE and VACUUM leave the old bytes in place.

The write lock is held through the final rename, or a reader could go on with the old file. Killed at
any point, a rewrite leaves the old archive or the new one, whole.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from duckdb import DuckDBPyConnection

from tapeduck.store.db import database, schema
from tapeduck.store.db.row_groups import copy_in_parts
from tapeduck.store.folder import Folder
from tapeduck.store.ingest.archiver import Archiver
from tapeduck.store.ingest.erased import announce_erasure
from tapeduck.store.privacy.keys import HashKey
from tapeduck.store.privacy.tiers import ASSEMBLY_IDS, WORD_PARAMS
from tapeduck.store.records import TEXT_ERASED
from tapeduck.store.upkeep.stripping import add_passages, key_drafts, key_stripped

_KEPT_CALLS = """
    SELECT * REPLACE (
        CASE WHEN parent_call_id NOT IN (FROM dropped) THEN parent_call_id END AS parent_call_id,
        CASE WHEN caller_call_id NOT IN (FROM dropped) THEN caller_call_id END AS caller_call_id
    )
    FROM archive.store.call_rows WHERE call_id NOT IN (FROM dropped)"""

_SPARED = "call_id IS NULL OR call_id IN (SELECT call_id FROM fresh.store.call_rows)"

# Verdicts, scores and costs are metadata, and outlive the text.
_KEPT_RESULTS = f"""
    FROM archive.store.result_rows WHERE ({_SPARED}) AND call_id NOT IN (FROM stripped)
    UNION ALL
    SELECT * EXCLUDE (keyed) REPLACE (
        keyed AS draft_sha256,
        CASE WHEN verdict IN ('changed', 'reworded', 'error') THEN ['its text was erased'] ELSE reasons END
            AS reasons,
        CASE WHEN error IS NOT NULL THEN concat('HTTP ', status) END AS error,
        CASE WHEN grade_error IS NOT NULL THEN 'its text was erased' END AS grade_error,
        json_transform(changes, '[{{"kind": "VARCHAR", "impact": "VARCHAR", "tool": "VARCHAR"}}]')
            ::JSON::VARCHAR AS changes,
        NULL AS reply_text, NULL AS made_calls, NULL AS judge_reason, NULL AS request, NULL AS response
    )
    FROM archive.store.result_rows LEFT JOIN keyed_drafts USING (draft_sha256)
    WHERE call_id IN (FROM stripped)"""
_KEPT_REVIEWS = "* REPLACE (CASE WHEN call_id NOT IN (FROM stripped) THEN review_note END AS review_note)"

# A finding in another call may name the erased one, and its conversation.
_ERASED_PROOFS = """
    SET VARIABLE erased_proofs = (
        SELECT coalesce(list(call_id), []) FROM dropped WHERE call_id IN (
            SELECT found.related_call_id FROM (
                SELECT unnest(findings) AS found
                FROM archive.store.finding_rows ANTI JOIN dropped USING (call_id)
            )
        )
    )"""
_FINDINGS_WITHOUT_PROOF = """* REPLACE ([
    CASE WHEN list_contains(getvariable('erased_proofs'), found.related_call_id)
        THEN struct_update(found, related_call_id := NULL::VARCHAR, detail := 'Its proof was erased.')
        ELSE found END
    FOR found IN findings
] AS findings)"""
_KEPT_COLUMNS = {"finding_rows": _FINDINGS_WITHOUT_PROOF, "review_rows": _KEPT_REVIEWS}


@contextmanager
def settled(archiver: Archiver, timeout: float) -> Iterator[DuckDBPyConnection]:
    """The file, open for writing, with all that was journalled in its tables and nowhere else."""
    archiver.seal_all()
    with database.writing(archiver.folder, timeout, threads=2) as connection:
        archiver.move_into(connection)
        connection.execute("CHECKPOINT archive")  # a log left behind would be replayed onto the new file
        yield connection


def rewrite(connection: DuckDBPyConnection, archiver: Archiver, also: Iterable[Path] = ()) -> None:
    """Erases the calls in the table `dropped`, the text of those in `stripped`, and these files."""
    folder = archiver.folder
    folder.require_room(folder.database.stat().st_size, "the copy by which calls are erased")
    erased = connection.execute("FROM dropped UNION FROM stripped")
    announce_erasure(folder, [call_id for (call_id,) in erased.fetchall()])
    for file in also:
        file.unlink()
    archiver.blank_journals()
    archiver.piece_ids.clear()
    archiver.close()
    shutil.rmtree(folder.cache, ignore_errors=True)
    connection.execute(_ERASED_PROOFS)
    database.frugally(connection, lambda: _copy_the_rest(connection, folder, archiver.keys.all[0]))


def _copy_the_rest(connection: DuckDBPyConnection, folder: Folder, key: HashKey) -> None:
    with database.new_file(connection, folder.database):
        copy_calls(connection, _KEPT_CALLS, "archive.store.pieces", key)
        key_drafts(connection, key)
        copy_in_parts(connection, "result_rows", _KEPT_RESULTS, "finished_at")
        for table, columns in schema.tables().items():
            if table not in ("call_rows", "pieces", "result_rows"):
                values = _KEPT_COLUMNS.get(table, "*")
                spared = _SPARED if "call_id" in columns else "true"
                rows = f"SELECT {values} FROM archive.store.{table} WHERE {spared}"
                connection.execute(f"INSERT INTO fresh.store.{table} BY NAME {rows}")
        schema.install_views(connection, _live_tail(connection, folder))


def copy_calls(
    connection: DuckDBPyConnection, calls: str, pieces: str, key: HashKey, *, with_passages: bool = False
) -> None:
    """Fills the database `fresh` from these queries, stripping the calls in the table `stripped`."""
    connection.execute(f"CREATE OR REPLACE TEMP VIEW source_calls AS {calls}")
    connection.execute(f"CREATE OR REPLACE TEMP VIEW source_pieces AS FROM {pieces}")
    names = {
        "word_params": sorted(WORD_PARAMS),
        "assembly_ids": sorted(ASSEMBLY_IDS),
        "text_erased": TEXT_ERASED,
    }
    for name, value in names.items():
        connection.execute(f"SET VARIABLE {name} = ?", [value])
    connection.execute(schema.script("strip.sql"))
    key_stripped(connection, key)
    if with_passages:
        add_passages(connection)
    copy_in_parts(connection, "call_rows", "FROM copied_calls", "started_at")
    copy_in_parts(connection, "pieces", "FROM whole_pieces", "id")
    copy_in_parts(connection, "pieces", "FROM stripped_pieces", "id")


def _live_tail(connection: DuckDBPyConnection, folder: Folder) -> Path | None:
    had_tail = connection.execute("FROM archive.store.installed_views WHERE tail IS NOT NULL").fetchone()
    return folder.tail if had_tail else None
