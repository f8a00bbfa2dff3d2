import os
import signal
import sys
from pathlib import Path

import pytest

from tapeduck.store.ingest import coordination
from tests.support.processes import is_alive, wait_for


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can kill a child with its parent")
def test_a_stuck_child_does_not_outlive_its_parent(start, gateway, archive):
    server = start("serve", "--upstream", gateway.url)
    archiver = wait_for(lambda: coordination.read_report(archive.folder).pid)
    os.kill(archiver, signal.SIGSTOP)
    server.kill()
    try:
        wait_for(lambda: not is_alive(archiver), timeout=10)
    finally:
        if is_alive(archiver):
            os.kill(archiver, signal.SIGKILL)


@pytest.mark.parametrize("setting", ['[network]\nca_file = "missing.pem"', '[app]\ngit_dir = "missing"'])
def test_a_bad_set_up_is_refused_before_anything_is_written(run, gateway, setting):
    Path("config.toml").write_text(setting)
    assert "missing" in run("serve", "--upstream", gateway.url, "--port", 0, status=2, timeout=30).stderr
    assert not Path("archive").exists()


def test_an_archive_does_not_start_among_files_that_pruning_would_delete(run, gateway):
    Path("cache").mkdir()
    Path("cache/mine.txt").touch()
    refused = run("serve", "--upstream", gateway.url, "--port", 0, "--archive", ".", status=2, timeout=30)
    assert "cache/" in refused.stderr
    Path("log.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}], "response": "Hello."}')
    assert "cache/" in run("import", "log.jsonl", "--archive", ".", status=2).stderr
    assert not Path("journal").exists()
