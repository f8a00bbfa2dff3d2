import itertools
import shutil
import stat
import sys
from datetime import timedelta
from pathlib import Path

import duckdb
import pyarrow.parquet
import pytest

from tapeduck.store.archive import Archive
from tapeduck.store.errors import TapeduckError
from tapeduck.store.selection import Selection
from tapeduck.store.upkeep import shipping_log
from tapeduck.transfer import shipping
from tapeduck.transfer.places import open_place
from tests.support.forked import run_python, spawn
from tests.support.processes import TAPEDUCK, wait_for
from tests.support.traffic import EPOCH, chat, record, user
from tests.transfer.samples import as_imported, imported, load, of_every_kind


def ship(archive, to="share", host="web-1"):
    return list(shipping.ship(archive, open_place(to), host))


def shipped(columns="call_id", where="share"):
    return sorted(duckdb.sql(f"SELECT {columns} FROM '{where}/*/*.parquet'").fetchall())


def on_day(day):
    return chat([user(f"Day {day}")], at=EPOCH + timedelta(days=day))


def test_only_new_calls_are_shipped_even_one_that_began_before_the_others(archive):
    ids = record(archive, [on_day(1), on_day(2), on_day(2)])
    assert [(file.path[:15], file.calls) for file in ship(archive)] == [
        ("date=2026-03-02", 1),
        ("date=2026-03-03", 2),
    ]
    assert ship(archive) == []
    ids += record(archive, [on_day(0)])
    assert [file.calls for file in ship(archive)] == [1]
    assert shipped("call_id, host") == [(call_id, "web-1") for call_id in sorted(ids)]
    assert sum(file.calls for file in ship(archive, "elsewhere")) == 4


def test_shipped_files_import_without_loss_and_imported_calls_are_not_shipped_on(archive, run):
    record(archive, of_every_kind())
    ship(archive)
    assert imported("share") == as_imported(map(archive.keys.keyed, archive.calls()))
    done = run("ship", "--archive", "other", "--to", "share")
    assert (done.stdout, "were imported" in done.stderr) == ("Nothing new to ship.\n", True)
    again, _ = load(Archive("other"), "share")
    assert (again.files, again.merged_before) == (0, 1)


def with_another_response(data):
    table = pyarrow.parquet.read_table(pyarrow.BufferReader(data))
    altered = pyarrow.array([body.replace(b"Hello", b"Jello") for body in table["response"].to_pylist()])
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table.drop_columns("response").append_column("response", altered), sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (lambda data: b"", "incomplete"),
        (lambda data: bytes(len(data)), "incomplete"),
        (lambda data: data.replace(b"ann-4711", b"ann-4712", 1), "checksum"),
        (with_another_response, "response does not match its hash"),
    ],
    ids=["empty", "zeros", "label", "body"],
)
def test_a_shipped_file_that_arrives_damaged_is_read_again_once_it_is_whole(archive, run, damaged, cause):
    record(archive, [chat([user("Hi")], "Hello.", meta={"user": "ann-4711"})])
    ship(archive)
    [file] = Path("share").glob("*/*.parquet")
    whole = file.read_bytes()
    file.write_bytes(damaged(whole))
    assert cause in run("import", "share", "--archive", "other", status=1).stderr
    file.write_bytes(whole)
    assert imported("share") == as_imported(archive.calls())


KILLED = """
import os, sys
from tapeduck.store.archive import Archive
from tapeduck.transfer.places import open_place
from tapeduck.transfer.shipping import ship

left, sync = int(sys.argv[1]), os.fsync

def fsync(descriptor):
    global left
    left -= 1
    if not left:
        os.kill(os.getpid(), 9)
    sync(descriptor)

os.fsync = fsync
list(ship(Archive("archive"), open_place("share")))
"""


def test_a_kill_at_any_step_neither_loses_nor_repeats_a_call(archive):
    ids = []
    for step in itertools.count(1):
        ids += record(archive, [on_day(0)])
        status = run_python([sys.executable, "-P", "-c", KILLED, step]).returncode
        ids += record(archive, [on_day(0)])
        ship(archive)
        assert shipped() == [(call_id,) for call_id in sorted(ids)]
        if status != -9:
            break
    assert (status, step > 5) == (0, True)
    assert not list(Path("share").rglob(".*"))


def test_the_ledger_stays_small_and_needs_no_cache(archive, monkeypatch):
    monkeypatch.setattr(shipping_log, "MOST_FILES", 2)
    monkeypatch.setattr(shipping, "FILE_CALLS", 2)
    record(archive, [on_day(0) for _ in range(7)])
    assert [file.calls for file in ship(archive)] == [2, 2, 2, 1]
    assert len(list(Path("archive/shipped").rglob("*.shipped"))) == 1
    shutil.rmtree("archive/cache", ignore_errors=True)
    Path("archive").rename("moved [1]")
    assert ship(Archive("moved [1]")) == []


def test_two_shippers_never_send_one_archive_to_one_place(archive):
    record(archive, [on_day(0), on_day(1)])
    first = shipping.ship(archive, open_place("share"))
    next(first)
    with pytest.raises(TapeduckError, match="Another"):
        ship(archive, "./share/")
    assert len(list(first)) == 1


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o755, 0o600), (0o2770, 0o640)])
def test_files_are_private_unless_the_folder_is_a_groups(archive, folder_mode, file_mode):
    record(archive, [on_day(0)])
    Path("share").mkdir()
    Path("share").chmod(folder_mode)
    [file] = ship(archive)
    assert stat.S_IMODE(Path("share", file.path).stat().st_mode) == file_mode


def test_ship_keeps_running_through_an_outage_and_ships_once_more_when_stopped(archive):
    record(archive, [on_day(0)])
    Path("log").touch()
    process = spawn([*TAPEDUCK, "ship", "--to", "mount/share", "--every", "0.2s"], stderr="log")
    try:
        wait_for(lambda: "Trying again" in Path("log").read_text())
        Path("mount").mkdir()
        wait_for(lambda: list(Path("mount").rglob("*.parquet")))
        record(archive, [on_day(1)])
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
    assert len(shipped(where="mount/share")) == archive.count(Selection()) == 2


def test_import_keeps_a_central_archive_current_past_an_outage_and_a_broken_file(archive, run):
    assert "cannot take -" in run("import", "-", "--every", "1s", status=2).stderr
    assert "with its unit" in run("import", "share", "--every", "5", status=2).stderr
    log = Path("log")
    log.touch()
    command = [*TAPEDUCK, "import", "share", "--archive", "central", "--every", "0.2s"]
    process = spawn(command, stdout=log, stderr=log)
    try:
        wait_for(lambda: "There is no file or folder share. Trying again" in log.read_text())
        Path("share").mkdir()
        Path("share/broken.jsonl").write_text("{")
        ids = record(archive, [on_day(0)])
        ship(archive)
        wait_for(lambda: "Imported 1 call" in log.read_text() and "could not be read" in log.read_text())
        Path("share/broken.jsonl").write_text("")
        ids += record(archive, [on_day(1)])
        ship(archive)
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
    assert [call.call_id for call in Archive("central").calls()] == ids


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--to", "gs://bucket"], "s3://BUCKET/PREFIX"),
        (["--to", "share", "--every", "60"], "with its unit"),
        (["--to", "archive/archive.duckdb"], "is a file"),
    ],
)
def test_a_wrong_flag_is_explained(archive, run, arguments, reason):
    record(archive, [on_day(0)])
    assert reason in run("ship", *arguments, status=2).stderr
