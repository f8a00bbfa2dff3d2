"""Erasing a user or a conversation from every file of the archive."""

from dataclasses import dataclass
from typing import Any

from duckdb import DuckDBPyConnection

from tapeduck.store.archive import Archive
from tapeduck.store.db import database, schema
from tapeduck.store.ingest import coordination
from tapeduck.store.upkeep.quotations import find_quotations
from tapeduck.store.upkeep.rewrite import rewrite, settled

WAIT_SECONDS = 15.0


@dataclass(frozen=True)
class Subject:
    """Whom or what to forget."""

    user: str | None = None
    conversation: str | None = None


@dataclass(frozen=True)
class Leak:
    """Someone else's conversation that holds the subject's words."""

    conversation_id: str
    user_id: str | None
    calls: int
    """From the first call that holds them."""


@dataclass(frozen=True)
class Erasure:
    calls: int
    conversations: int
    leaks: list[Leak]
    damaged_files: int
    """Set-aside journal bytes. Whose they are cannot be told, so they all go."""


def plan(archive: Archive, subject: Subject) -> Erasure:
    """What `forget` would erase now."""
    with archive.connect() as connection:
        database.spill_into(connection, archive.folder)
        return database.frugally(connection, lambda: _find(connection, archive, subject))


def forget(archive: Archive, subject: Subject, *, scrub_leaks: bool, wait: float = WAIT_SECONDS) -> Erasure:
    """Raises Busy if a reader holds the file for longer than `wait`. Then nothing is erased."""
    with (
        coordination.take_over(archive.folder, archive.settings, archive.linking) as archiver,
        settled(archiver, wait) as connection,
    ):
        found = database.frugally(connection, lambda: _find(connection, archive, subject))
        connection.execute("CREATE TEMP TABLE stripped AS SELECT call_id FROM tainted WHERE ?", [scrub_leaks])
        rewrite(connection, archiver, also=archive.folder.damaged.glob("*"))
    return found


def _find(connection: DuckDBPyConnection, archive: Archive, subject: Subject) -> Erasure:
    users = [] if subject.user is None else archive.spellings(subject.user)
    conversations = [] if subject.conversation is None else archive.spellings(subject.conversation)
    connection.execute(
        """CREATE OR REPLACE TEMP TABLE named AS
        SELECT call_id FROM calls WHERE user_id IN ?::VARCHAR[] OR conversation_id IN ?::VARCHAR[]""",
        [users, conversations],
    )
    connection.execute(schema.script("forget.sql"))
    find_quotations(connection)
    connection.execute(schema.script("leaks.sql"))
    counts: Any = connection.execute(
        "SELECT count(*), count(DISTINCT conversation_id) FROM calls SEMI JOIN dropped USING (call_id)"
    ).fetchone()
    leaks = connection.execute("SELECT thread, max(user_id), count(*) FROM tainted GROUP BY ALL ORDER BY ALL")
    damaged = len(list(archive.folder.damaged.glob("*")))
    return Erasure(counts[0], counts[1], [Leak(*row) for row in leaks.fetchall()], damaged)
