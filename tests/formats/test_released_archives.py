"""Every archive format that was ever released opens whole."""

import json
import tarfile
from hashlib import sha256
from pathlib import Path

import duckdb
import pytest

from tapeduck.store.folder import FORMAT_VERSION
from tapeduck.wire.jsontext import as_json

HERE = Path(__file__).parent
VIEWS = ("calls", "messages", "tool_calls", "bodies", "findings", "replay_runs", "replay_results")
_LINKS = ("conversation_id", "inferred", "parent_call_id", "turn", "thread_id")
_KEYED = ("hash", "request_sha256", "response_sha256")
"""Where the text was not kept. The archive's key must give back what the release stored."""


def read_views(archive):
    """A fingerprint of each column, so that a later version may add columns but not change one."""
    found = {}
    for view in VIEWS:
        with archive.connect() as db:
            db.execute("SET TimeZone = 'UTC'")
            # The calls in the journal are linked by the version that opens it, perhaps better than now.
            for column in db.sql(f"FROM {view}").columns:
                linked = " WHERE code_version IS NOT NULL" if view == "calls" and column in _LINKS else ""
                values = db.sql(f'SELECT "{column}"::VARCHAR FROM {view}{linked} ORDER BY 1').fetchall()
                if column in _KEYED:
                    values = sorted((archive.keys.all[0].plain(digest),) for (digest,) in values)
                found[f"{view}.{column}"] = (
                    f"{len(values)} rows, {sha256(as_json(values).encode()).hexdigest()[:16]}"
                )
    return found


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_opens_whole(version, archive, run):
    with tarfile.open(HERE / f"archive-{version}.tar.xz") as packed:
        packed.extractall(filter="data")
    assert archive.folder.tail_files()
    assert list(archive.folder.journal.glob("*.log"))

    run("verify")

    expected, found = json.loads((HERE / f"archive-{version}.json").read_text()), read_views(archive)
    assert {name: found.get(name) for name in expected} == expected
    assert "amount 120 → 1200" in run("report").stdout
    assert archive.query("SELECT count(*) FROM calls WHERE outcome = 'interrupted'").rows == [(1,)]


def test_the_last_release_relinks_into_threads(archive, run):
    with tarfile.open(HERE / "archive-2.tar.xz") as packed:
        packed.extractall(filter="data")
    assert "history_clipped" in run("check", "--relink", status=1).stdout
    threads = "SELECT count(turn) > 20, count(turn) = count(thread_id) FILTER (turn IS NOT NULL) FROM calls"
    assert archive.query(threads).rows == [(True, True)]
    assert "Dropped at turn 5" in run("why", "forgot-my-order", "A-1234").stdout


@pytest.mark.parametrize("version", [1, 2])
def test_the_upgrade_does_not_hide_damage(version, archive, run):
    with tarfile.open(HERE / f"archive-{version}.tar.xz") as packed:
        packed.extractall(filter="data")
    with duckdb.connect(archive.folder.database) as db:
        first = "call_id = (SELECT min(call_id) FROM store.call_rows)"
        db.execute(f"UPDATE store.call_rows SET response = response || ' '::BLOB WHERE {first}")
        db.execute("UPDATE store.progress SET batch = batch - 1")

    done = run("verify", status=1)

    assert "has a response that does not match its hash" in done.stdout + done.stderr
    assert "a tail file was missing" in done.stderr
