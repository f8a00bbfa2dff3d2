"""Erasing, which is copying all the rest into a new file: DELETE and VACUUM leave the old bytes in place.

The write lock is held through the final rename, or a reader could go on with the old file. Killed at
any point, a rewrite leaves the old archive or the new one, whole.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from duckdb import DuckDBPyConnection

from tapeduck.store.db import database, schema
from tapeduck.store.db.tables import move_tail
from tapeduck.store.folder import Folder
from tapeduck.store.ingest.archiver import Archiver
from tapeduck.store.privacy.tiers import ASSEMBLY_IDS, WORD_PARAMS

_KEPT_CALLS = """
    SELECT * REPLACE (
        CASE WHEN parent_call_id NOT IN (FROM dropped) THEN parent_call_id END AS parent_call_id
    )
    FROM archive.store.call_rows WHERE call_id NOT IN (FROM dropped)"""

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


@contextmanager
def settled(archiver: Archiver, timeout: float) -> Iterator[DuckDBPyConnection]:
    """The file, open for writing, with all that was journalled in its tables and nowhere else."""
    archiver.seal_all()
    with database.writing(archiver.folder, timeout) as connection:
        move_tail(connection, archiver.folder)
        connection.execute("CHECKPOINT archive")  # a log left behind would be replayed onto the new file
        yield connection


def rewrite(connection: DuckDBPyConnection, archiver: Archiver) -> None:
    """Erases the calls in the temporary table `dropped`, and the text of those in `stripped`."""
    folder = archiver.folder
    archiver.blank_journals()
    archiver.close()
    shutil.rmtree(folder.cache, ignore_errors=True)
    connection.execute(_ERASED_PROOFS)
    with database.new_file(connection, folder.database):
        copy_calls(connection, _KEPT_CALLS, "archive.store.pieces")
        for table, columns in schema.tables().items():
            if table not in ("call_rows", "pieces"):
                values = _FINDINGS_WITHOUT_PROOF if "findings" in columns else "*"
                rows = f"SELECT {values} FROM archive.store.{table} WHERE {_spared(columns)}"
                connection.execute(f"INSERT INTO fresh.store.{table} BY NAME {rows}")
        schema.install_views(connection, _live_tail(connection, folder))


def copy_calls(connection: DuckDBPyConnection, calls: str, pieces: str) -> None:
    """Fills the database `fresh` from these queries, stripping the calls in the table `stripped`."""
    connection.execute(f"CREATE OR REPLACE TEMP VIEW source_calls AS {calls}")
    connection.execute(f"CREATE OR REPLACE TEMP VIEW source_pieces AS FROM {pieces}")
    names = {"word_params": sorted(WORD_PARAMS), "assembly_ids": sorted(ASSEMBLY_IDS)}
    connection.execute(schema.script("strip.sql"), names)
    connection.execute(schema.script("copy.sql"))


def _spared(columns: schema.Columns) -> str:
    """A row goes with its call. If it holds bodies, it goes with its call's text."""
    if "call_id" not in columns:
        return "true"
    gone = "FROM dropped UNION FROM stripped" if "BLOB" in columns.values() else "FROM dropped"
    return f"call_id IS NULL OR call_id NOT IN ({gone})"


def _live_tail(connection: DuckDBPyConnection, folder: Folder) -> Path | None:
    had_tail = connection.execute("FROM archive.store.installed_views WHERE tail IS NOT NULL").fetchone()
    return folder.tail if had_tail else None
