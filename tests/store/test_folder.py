"""An archive keeps out of its user's repository, and out of other people's folders."""

import subprocess
from pathlib import Path

import pytest

from tapeduck.store.archive import Archive
from tests.support.traffic import chat, record, user


def untracked():
    subprocess.run(["git", "init", "-q"], check=True)
    return subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], text=True).split()


def test_git_sees_nothing_of_an_archive(run, gateway):
    run("exec", "--upstream", gateway.url, "--", "true", timeout=60)
    assert (Path("archive/archive.duckdb").exists(), untracked()) == (True, [])


def test_in_a_shared_folder_it_hides_only_its_own_files():
    Path("data").mkdir()
    Path("data/notes.txt").write_text("mine")
    record(Archive("data"), [chat([user("Hi")], tier="metadata")])
    assert untracked() == ["data/notes.txt"]


@pytest.mark.parametrize("theirs", [b"*.pyc\n", b"*.pyc", b"# caf\xe9\r\n*.pyc\r\n"])
def test_a_projects_own_gitignore_is_added_to_once(theirs):
    Path(".gitignore").write_bytes(theirs)
    Path("app.py").touch()
    Path("app.pyc").touch()
    archive = Archive(".")
    record(archive, [chat([user("Hi")])])
    written = Path(".gitignore").read_bytes()
    archive.folder.hide_from_git()
    assert untracked() == [".gitignore", "app.py"]
    assert written.startswith(theirs)
    assert Path(".gitignore").read_bytes() == written


@pytest.mark.parametrize("name", ["2019/report.pdf", "settings.json", "journal/monday.md"])
def test_it_does_not_move_in_with_other_files(run, gateway, name):
    Path("archive", name).parent.mkdir(parents=True)
    Path("archive", name).write_text("{}")
    before = sorted(Path("archive").rglob("*"))
    refused = run("exec", "--upstream", gateway.url, "--", "true", timeout=60, status=2)
    assert "--archive" in refused.stderr
    assert sorted(Path("archive").rglob("*")) == before


def test_a_fresh_volume_counts_as_empty(archive):
    Path("archive/lost+found/1").mkdir(parents=True)
    Path("archive/.gitkeep").touch()
    assert len(record(archive, [chat([user("Hi")])])) == len(list(archive.calls())) == 1
