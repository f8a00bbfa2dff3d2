"""Upgrading a folder left by the first release when killed, with calls in tables, tail and journal."""

import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest

from tapeduck import read_calls
from tapeduck.store.db import database
from tapeduck.store.folder import FORMAT_VERSION
from tapeduck.store.selection import Selection
from tests.store.test_crashes import die_in
from tests.support import messages, traffic
from tests.support.files import traces
from tests.support.processes import wait_for

HERE = Path(__file__).parent
SUMMARY = """
    SELECT user_id, count(*), max(turn), count(cost_usd) FROM calls WHERE endpoint = 'messages'
    GROUP BY ALL ORDER BY ALL"""
UPGRADED = [(name, 3, 3, 3) for name in ("imported", "journalled", "stored", "tailed")]


@pytest.fixture(autouse=True)
def old_folder(own_folder):
    with tarfile.open(HERE / "archive-1-killed.tar.xz") as packed:
        packed.extractall(filter="data")


def stored_files():
    return {
        path: path.read_bytes()
        for path in Path("archive").rglob("*")
        if path.is_file() and "run" not in path.parts
    }


def test_old_messages_calls_become_searchable_linked_and_erasable(archive, run):
    before = {call.call_id: (call.request, call.response, call.cost_usd) for call in archive.calls()}
    assert archive.query(SUMMARY).rows == []

    assert "is lost" in run("calls", "b-2 of stored").stdout

    assert (database.stored_version(archive.folder), archive.query(SUMMARY).rows) == (
        FORMAT_VERSION,
        UPGRADED,
    )
    for call in archive.load(list(before)):
        request, response, cost = before.pop(call.call_id)
        assert (call.request, call.response, call.cost_usd) == (request, response, cost or call.cost_usd)
    assert not before
    assert archive.query("SELECT sum(input_tokens) FROM calls WHERE response_id = 'resp_1'").rows == [(12,)]
    run("verify")
    run("forget", "--user", "tailed", "--yes")
    assert traces(archive.folder.root, "of tailed") == []


def test_a_new_call_continues_an_old_one_of_which_only_hashes_were_kept(archive):
    history = [traffic.user("Only hashes are kept."), traffic.assistant("Hello."), traffic.user("And now?")]
    [call_id] = traffic.record(archive, [traffic.chat(history)])
    assert archive.call(call_id).turn == 2


@pytest.mark.parametrize(
    ("module", "name", "when"),
    [
        pytest.param("tapeduck.store.db.snapshot", "write_batch", "after", id="while copying"),
        pytest.param("tapeduck.store.ingest.migration", "_replace", "before", id="before the rename"),
        pytest.param("tapeduck.store.ingest.migration", "_delete_tail", "before", id="after the rename"),
        pytest.param("tapeduck.diagnose.audit", "_write", "after", id="while linking"),
    ],
)
def test_a_kill_at_any_step_loses_and_repeats_nothing(archive, run, module, name, when):
    die_in(module, name, when, "status")
    assert "Verified 17 calls" in run("verify").stdout
    assert archive.query(SUMMARY).rows == UPGRADED
    assert not archive.folder.tail_files()
    assert not (archive.folder.cache / "migration").exists()


def test_without_room_it_says_so_changes_nothing_and_still_reads(archive, monkeypatch, caplog):
    before = stored_files()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    archive.catch_up()
    assert f"no room for upgrading the archive to format {FORMAT_VERSION}: that needs" in caplog.text
    assert (archive.count(Selection(text="only")), archive.count(Selection())) == (0, 10)
    assert stored_files() == before


def test_a_reader_only_delays_it(archive, run):
    with duckdb.connect("archive/archive.duckdb", read_only=True):
        assert "cannot be upgraded while" in run("calls").stderr
    run("calls")
    assert archive.query(SUMMARY).rows == UPGRADED


def test_serve_relays_while_its_archiver_upgrades(archive, gateway, start, run):
    proxy = start("serve", "--upstream", gateway.url)
    wait_for(lambda: database.stored_version(archive.folder) == FORMAT_VERSION)
    assert proxy.stop() == 0
    run("verify")
    assert archive.query(SUMMARY).rows == UPGRADED


def test_an_old_file_is_imported_without_being_changed():
    shutil.copy("archive/archive.duckdb", "export.duckdb")
    before = Path("export.duckdb").read_bytes()
    assert [call.model for call in read_calls("export.duckdb") if call.user_id == "stored"] == [
        messages.MODEL
    ] * 3
    assert Path("export.duckdb").read_bytes() == before


def test_a_control_that_was_only_named_becomes_the_runs_own(archive, run):
    [(call_id, model)] = archive.query("SELECT call_id, model FROM calls ORDER BY started_at LIMIT 1").rows
    runs = {"lender": ({}, model), "borrower": ({"models": ["new"], "control_run": "lender"}, "new")}
    with duckdb.connect("archive/archive.duckdb") as old:
        for run_id, (options, name) in runs.items():
            old.execute(
                """INSERT INTO store.run_rows (run_id, started_at, updated_at, options, state, selected_calls)
                VALUES (?, now(), now(), ?, 'done', 1)""",
                [run_id, json.dumps(options)],
            )
            old.execute(
                """INSERT INTO store.result_rows BY NAME SELECT ? AS run_id, ? AS call_id, ? AS model,
                false AS is_control, now() AS finished_at, 'changed' AS verdict, ['9 → 8'] AS reasons,
                [] AS adjustments, false AS reused, 200 AS status, 0.5 AS cost_usd""",
                [run_id, call_id, name],
            )

    report = json.loads(run("report", "borrower", "--format", "json").stdout)

    assert (report["has_control"], report["spent_usd"]) == (True, 0.5)
    assert report["models"][f"{model} (control)"]["counts"]["changed"] == 1
    assert report["models"]["new"]["excess"]["estimate"] == 0
