"""Ordinary mishaps: a bad call, a moved or half-copied folder, a failing disk, a notebook, a clock."""

import asyncio
import errno
import json
import pkgutil
import subprocess
import sys
import time

import duckdb
import httpx2
import pytest

import tapeduck
from tapeduck.proxy.recorder import Recorder
from tapeduck.store.archive import Archive
from tapeduck.store.db import schema
from tapeduck.store.errors import TapeduckError
from tapeduck.store.ids import new_id
from tapeduck.store.ingest import coordination
from tapeduck.store.journal.writer import Journal
from tests.store.test_journal import begin, write_calls
from tests.support import traffic
from tests.support.traffic import chat, record, user


def lost(archive):
    return [count for (count,) in archive.query("SELECT lost_calls FROM losses ORDER BY noticed_at").rows]


def in_batches(archive, *sizes):
    """No two of them share a message."""
    with coordination.take_over(archive.folder, archive.settings, None) as archiver:
        for size in sizes:
            write_calls(archive.folder, size, about=new_id()).close()
            archiver.seal_all()
    return archive.folder.tail_files()


def health(proxy):
    return httpx2.get(f"{proxy.url}/_tapeduck/health").json()


def ask(proxy, text="Hi", headers=None, **fields):
    body = {"model": "m", "messages": [user(text)], **fields}
    reply = httpx2.post(f"{proxy.url}/v1/chat/completions", json=body, headers=headers)
    assert reply.status_code == 200
    return reply.headers["X-Tapeduck-Call-Id"]


def test_a_parameter_at_the_limit_of_nesting_holds_up_nothing(archive, gateway, start, run):
    proxy = start("serve", "--upstream", gateway.url)
    for depth in (198, 199, 200, 201):
        for tier in ("metadata", "full"):
            ask(proxy, headers={"X-Tapeduck-Record": tier}, deep=json.loads("[" * depth + "]" * depth))
    assert proxy.stop() == 0
    assert run("sql", "SELECT count(*) FROM calls", "--format", "csv").stdout.split()[-1] == "8"
    run("status")


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ("journal.assembly.OpenCall.finish", 4),
        ("decoder.Decoder.decode", 5),
        ("privacy.redactor.Redactor.redact", 5),
        ("decoder.Decoder.framed", 5),
        ("ingest.archiver.counted_once", 5),
        ("privacy.policy.metadata_only", 5),
        ("db.tail.call_row", 4),
    ],
)
def test_a_fault_in_any_step_costs_at_most_its_own_call(archive, monkeypatch, step, kept):
    recorder = write_calls(archive.folder, 2)
    bad = begin(recorder, "poison")
    bad.end("complete")
    write_calls(archive.folder, 2, recorder).close()
    original = pkgutil.resolve_name(f"tapeduck.store.{step}")

    def failing(*arguments, **keywords):
        if bad.call_id in repr(arguments):
            raise RuntimeError("injected")
        return original(*arguments, **keywords)

    monkeypatch.setattr(f"tapeduck.store.{step}", failing)
    monkeypatch.setattr("tapeduck.store.privacy.policy.PrivacyPolicy._is_sampled", lambda *_: False)
    archive.catch_up()

    assert archive.query("SELECT count(*) FROM calls").rows == [(kept,)]
    assert sum(lost(archive)) == 5 - kept


def test_a_call_that_the_tables_refuse_is_set_aside_alone(archive, monkeypatch):
    in_batches(archive, 3, 9, 2)
    [(bad,)] = archive.query("SELECT call_id FROM calls ORDER BY started_at LIMIT 1 OFFSET 7").rows
    script = schema.script
    refusal = f"SELECT error('injected') FROM moving WHERE call_id = '{bad}';"
    monkeypatch.setattr(schema, "script", lambda name: refusal * (name == "move.sql") + script(name))
    archive.catch_up()
    assert archive.query("SELECT count(*), count(*) FILTER (call_id = ?) FROM calls", [bad]).rows == [(13, 0)]
    assert (lost(archive), archive.folder.tail_files(), len(list(archive.folder.damaged.iterdir()))) == (
        [1],
        [],
        1,
    )


def test_a_folder_that_is_renamed_under_a_proxy_loses_no_call(archive, gateway, start):
    proxy = start("serve", "--upstream", gateway.url)
    answered = [ask(proxy, str(n)) for n in range(20)]
    old = archive.folder.root.rename(archive.folder.root.with_name("old"))
    archive.folder.create()
    deadline = time.monotonic() + 60
    while not list(archive.folder.tail.glob("*.parquet")) and not archive.folder.database.exists():
        answered.append(ask(proxy))
        assert time.monotonic() < deadline
    answered += [ask(proxy, str(n)) for n in range(50)]
    assert proxy.stop() == 0

    found, counted = [], 0
    for one in (Archive(old), archive):
        one.catch_up()
        found += [call_id for (call_id,) in one.query("SELECT call_id FROM calls").rows]
        counted += sum(lost(one))
    assert sorted(found) == sorted(answered)
    assert counted <= 1  # the call in flight, whose end is in the other folder
    assert archive.folder.settings.exists()


def test_a_failed_sync_is_a_loss_and_fails_the_job(archive, monkeypatch):
    def failing(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    record(archive, [chat([user("Hi")])])
    with monkeypatch.context() as patched:
        patched.setattr("tapeduck.store.journal.writer.flush", failing)
        with pytest.raises(TapeduckError, match="may not be on the disk: Input/output"):
            record(archive, [chat([user("Ho")])])
    archive.catch_up()
    assert "could not be synced" in archive.query("SELECT cause FROM losses").rows[0][0]


def test_a_gap_in_the_batches_is_a_loss_that_fails_verify(archive, run):
    in_batches(archive, 2, 3, 4)[1].unlink()
    assert "tail file 2 is missing" in run("verify", status=1).stderr
    assert lost(archive) == [3]


def test_verify_answers_in_json_with_the_same_exit_status(archive, run):
    def verified(*flags, status=0):
        return json.loads(run("verify", "--format", "json", *flags, status=status).stdout)

    record(archive, [chat([user("Hello from Lisbon")])])
    assert verified() == {"ok": True, "calls": 1, "without_bodies": 0, "faults": [], "losses": []}
    assert verified("--absent", "Porto") == {"ok": True, "found_in": [], "not_searched": []}
    assert verified("--absent", "Lisbon", status=1)["found_in"]
    in_batches(archive, 2, 3, 4)[1].unlink()
    found = verified(status=1)
    assert (found["ok"], found["losses"][0]["acknowledged_at"]) == (False, None)
    assert verified("--acknowledge")["losses"][0]["acknowledged_at"]


def test_a_missing_journal_file_is_a_loss(archive):
    write_calls(archive.folder, 2).close()
    (segment,) = archive.folder.journal.glob("*.log")
    segment.rename(segment.with_name(segment.name.replace("01.log", "03.log")))
    archive.catch_up()
    assert (lost(archive), archive.query("SELECT count(*) FROM calls").rows) == ([None], [(2,)])


def test_an_acknowledged_loss_stays_on_record_and_only_a_new_one_fails_verify(archive, run):
    in_batches(archive, 2, 3, 4)[1].unlink()
    assert "--acknowledge" in run("verify", status=1).stderr
    assert "Losses acknowledged: 1." in run("verify", "--acknowledge").stdout
    assert ("(acknowledged on" in run("verify").stderr, lost(archive)) == (True, [3])
    in_batches(archive, 1, 1)[0].unlink()
    assert "Found 1 fault" in run("verify", status=1).stderr


@pytest.mark.parametrize(("which", "counted"), [(1, 3), (2, 0)])
@pytest.mark.parametrize("how", ["cut", "garbled"])
def test_a_damaged_tail_file_is_set_aside(archive, which, counted, how):
    file = in_batches(archive, 2, 3, 4)[which]
    data = file.read_bytes()
    file.write_bytes(data[:-99] if how == "cut" else bytes(len(data) // 2) + data[len(data) // 2 :])
    archive.catch_up()
    assert archive.query("SELECT count(*) FROM calls").rows == [(6 if which == 1 else 5,)]
    assert (None in lost(archive), sum(filter(None, lost(archive)))) == (True, counted)
    assert (archive.folder.damaged / file.name).exists()


@pytest.mark.parametrize("victim", ["tail", "tables"])
def test_whatever_is_damaged_the_proxy_relays(archive, gateway, start, run, victim):
    file = {"tail": in_batches(archive, 2)[0], "tables": archive.folder.database}[victim]
    file.write_bytes(file.read_bytes()[:5000])
    proxy = start("serve", "--upstream", gateway.url)
    ask(proxy)
    assert health(proxy)["recording"]
    assert proxy.stop() == 0
    if victim == "tables":
        assert "Put a backup in its place" in run("sql", "FROM calls", status=1).stderr
    else:
        assert archive.query("SELECT count(*) FROM calls").rows == [(1,)]


def test_a_notebook_keeps_its_lock_and_sees_new_calls(archive):
    record(archive, [chat([user("Hi")])])
    with coordination.take_over(archive.folder, archive.settings, None) as archiver:
        archiver.move(1, keep_tail=True)
    writer = [sys.executable, "-c", f"import duckdb; duckdb.connect({str(archive.folder.database)!r})"]
    with duckdb.connect(archive.folder.database, read_only=True) as notebook:
        write_calls(archive.folder, 2).close()
        assert tapeduck.open_archive(archive.folder.root).query("SELECT count(*) FROM calls").rows == [(3,)]
        assert b"Could not set lock" in subprocess.run(writer, capture_output=True).stderr
        assert notebook.sql("SELECT count(*) FROM calls").fetchall() == [(3,)]


async def test_a_step_of_the_clock_alters_no_stream(archive, monkeypatch):
    archive.folder.create()
    recorder, now = Recorder(Journal(archive.folder, "proxy")), time.time
    tape = begin(recorder, "Hi")
    tape.response(200, (("Content-Type", "text/event-stream"),))
    monkeypatch.setattr(time, "time", lambda: now() + 40 * 86400)
    for event in traffic.stream("Hel", "lo."):
        tape.chunk(event)
    tape.end("complete")
    recorder.close()
    await asyncio.to_thread(archive.catch_up)
    [call] = archive.calls()
    assert (call.reply_text, call.duration_ms < 86_400_000, lost(archive)) == ("Hello.", True, [])


def test_small_moves_share_a_row_group_and_large_ones_do_not(archive):
    def row_groups():
        sql = "SELECT count(DISTINCT row_group_id) FROM pragma_storage_info('archive.store.pieces')"
        return archive.query(sql).rows[0][0]

    for n in range(3):
        record(archive, [chat([user(f"small {n}")])])
    assert row_groups() == 1
    for text in ("x" * (7 << 20), "after", "and after"):
        record(archive, [chat([user(text)])])
    assert (row_groups(), len(list(archive.calls()))) == (2, 6)


def test_a_command_says_what_it_waits_for(archive, monkeypatch, caplog):
    write_calls(archive.folder, 5).close()
    monkeypatch.setattr(coordination, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("tapeduck.store.ingest.archiver._BATCH_ENTRIES", 2)
    archive.catch_up()
    assert "Waiting for the latest calls" in caplog.text


def test_one_altered_byte_in_a_tail_file_never_reaches_the_tables(archive):
    """Every later call that sent the same message would be stored as sending the altered one."""
    with coordination.take_over(archive.folder, archive.settings, None) as archiver:
        write_calls(archive.folder, 1, about="Be brief").close()
        archiver.seal_all()
        [file] = archive.folder.tail_files()
        file.write_bytes(file.read_bytes().replace(b"Be brief", b"Be grief"))
        archiver.move(1, keep_tail=False)
    write_calls(archive.folder, 1, about="Be brief").close()
    archive.catch_up()
    assert [b"Be brief" in call.request for call in archive.calls()] == [True]
    assert (None in lost(archive), (archive.folder.damaged / file.name).exists()) == (True, True)


@pytest.mark.parametrize("sizes", [(2,), (2, 3)])
def test_the_newest_tail_file_is_missed_too(archive, run, sizes):
    in_batches(archive, *sizes)[-1].unlink()
    assert f"tail file {len(sizes)} is missing" in run("verify", status=1).stderr
    archive.catch_up()
    assert lost(archive) == [None]


def test_an_archiver_stops_referring_to_a_tail_file_as_soon_as_it_is_gone(archive):
    with coordination.take_over(archive.folder, archive.settings, None) as archiver:
        write_calls(archive.folder, 1, about="resent").close()
        archiver.seal_all()
        archive.folder.tail_files()[0].unlink()
        write_calls(archive.folder, 1, about="resent").close()
        with pytest.raises(TapeduckError, match="tail file is missing"):
            archiver.seal_all()
    archive.catch_up()
    assert [(call.cut, b"resent" in call.request) for call in archive.calls()] == [(False, True)]
