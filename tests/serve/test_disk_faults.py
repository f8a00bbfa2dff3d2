import errno
import os
import shutil
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import httpx2
import openai
import pytest

from tapeduck.proxy import recorder as recording
from tapeduck.store.ingest import coordination
from tapeduck.store.journal.writer import Journal
from tests.serve.test_recording import ask, health, rows
from tests.store.test_journal import begin, summary, write_calls
from tests.support.processes import wait_for


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "archive"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("a small disk is a tmpfs, which only root can mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


def test_a_full_disk_fails_no_call_and_recording_resumes(small_disk, gateway, start, run, archive):
    proxy = start("serve", "--upstream", gateway.url)
    wait_for(lambda: coordination.read_report(archive.folder).moved_at)
    before = ask(proxy)
    wait_for(archive.folder.tail_files)
    fill(small_disk)

    for _ in range(3):
        ask(proxy, "x" * 100_000)

    assert health(proxy)["lost_records"] == 3
    assert "tapeduck_lost_records_total 3.0" in httpx2.get(proxy.url + "/_tapeduck/metrics").text
    wait_for(lambda: "No space left" in proxy.log)
    wait_for(lambda: "3 calls" in run("status", status=None).stdout)
    (small_disk / "filler").unlink()
    after = ask(proxy)
    wait_for(lambda: health(proxy)["status"] == "ok")
    assert proxy.stop() == 0
    assert rows(run, "SELECT call_id FROM calls ORDER BY 1") == [(before,), (after,)]
    assert rows(run, "SELECT sum(lost_calls) FROM losses") == [(3,)]
    run("verify")


@pytest.mark.parametrize("policy", ["relay", "refuse"])
def test_a_folder_that_cannot_be_written(gateway, start, run, policy):
    proxy = start("serve", "--upstream", gateway.url, env={"TAPEDUCK_PROXY_ON_RECORD_FAILURE": policy})

    def put_a_file_in_its_place():
        shutil.rmtree("archive/journal", ignore_errors=True)
        Path("archive/journal").touch()
        return Path("archive/journal").is_file()

    wait_for(put_a_file_in_its_place)
    wait_for(lambda: not health(proxy)["recording"])
    if policy == "relay":
        ask(proxy)
    else:
        with pytest.raises(openai.InternalServerError, match="cannot be recorded"):
            ask(proxy)
    assert len(gateway.seen) == (policy == "relay")
    assert (health(proxy)["status"], health(proxy)["lost_records"]) == ("degraded", 1)

    Path("archive/journal").unlink()
    wait_for(lambda: health(proxy)["recording"])
    after = ask(proxy)
    assert rows(run, "SELECT call_id FROM calls") == [(after,)]


def test_a_call_whose_end_could_not_be_written_is_closed_later(archive, monkeypatch):
    def full(self, records):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recorder = write_calls(archive.folder, 0)
    tape = begin(recorder, "half")
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", full)
        tape.response(200, (), b"{}")
    write_calls(archive.folder, 1, recorder)

    assert summary(archive) == [("half", "interrupted"), ("0", "ok")]
    assert (archive.call(tape.call_id).cut, recorder.journal.notice.lost) == (True, 1)
    recorder.close()


def test_a_slow_disk_gets_a_bounded_queue_and_holds_up_nobody(archive, monkeypatch):
    monkeypatch.setattr(recording, "QUEUE_BYTES", 3000)
    recorder, disk_is_back, append = write_calls(archive.folder, 0), threading.Event(), Journal.append
    monkeypatch.setattr(recording, "SLOW_APPEND_SECONDS", -1)
    write_calls(archive.folder, 1, recorder)
    wait_for(lambda: summary(archive))
    monkeypatch.setattr(Journal, "append", lambda self, data: disk_is_back.wait(60) and append(self, data))

    write_calls(archive.folder, 20, recorder)

    assert len(summary(archive)) == 1
    disk_is_back.set()
    recorder.close()
    whole = sum(outcome == "ok" for _, outcome in summary(archive))
    assert 1 < whole < 21
    assert archive.query("SELECT sum(lost_calls) FROM losses").rows == [(21 - whole,)]
