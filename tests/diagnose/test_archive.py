"""Links and findings in a real archive: across restarts, lost indexes, late imports and new settings."""

import json
import re
import shutil
import signal
import sqlite3
import stat
import urllib.request
from contextlib import closing
from os import kill
from pathlib import Path

import openai
import pytest
from msgspec.structs import replace

from tapeduck.config import load_config
from tapeduck.diagnose.audit import check_archive, relink
from tapeduck.diagnose.link import index, postings
from tapeduck.diagnose.link.regrouping import Move
from tapeduck.diagnose.live import LiveLinking
from tapeduck.diagnose.offline import findings_by_call, linked_calls, review_calls
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.archive import Archive
from tapeduck.store.selection import Selection
from tests.diagnose.chats import PROMPT, last
from tests.diagnose.faults import FAULTS
from tests.diagnose.habits import HABITS
from tests.diagnose.scoring import planted_calls
from tests.support.processes import wait_for
from tests.support.traffic import assistant, record, user

SETTINGS = CheckSettings()


def turns(archive):
    return [turn for (turn,) in archive.query("SELECT turn FROM calls ORDER BY started_at").rows]


def kinds(archive):
    return [kind for (kind,) in archive.query("SELECT kind FROM findings ORDER BY call_id").rows]


def test_the_conversations_view_counts_branches_but_not_retries_or_side_calls(archive, chats):
    meta = {"conversation": "c1", "user": "ann"}
    history = chats.talk("Ann", 3, meta=meta)
    chats.send(history[:-1], "", status=500, meta=meta)
    chats.send(history[:-1], "Regenerated", meta=meta)
    chats.send([*history, user("Title?")], "A title", meta=meta | {"purpose": "title"})
    chats.talk("Bob", 1)
    record(archive, chats.exchanges)
    named, inferred = archive.query("FROM conversations ORDER BY started_at").dicts()
    wanted = (
        "conversation_id",
        "user_id",
        "inferred",
        "calls",
        "turns",
        "branches",
        "input_tokens",
        "cached_tokens",
    )
    assert [named[name] for name in wanted] == ["c1", "ann", False, 6, 3, 2, 72, None]
    assert (named["ended_at"] - named["started_at"]).total_seconds() == 50.1
    assert [inferred[name] for name in wanted[1:6]] == [None, True, 1, 1, 1]


def keep(cache, spare):
    pass


def lose(cache, spare):
    shutil.rmtree(cache)


def damage(cache, spare):
    (cache / "conversations.sqlite").write_bytes(b"not a database" * 100)


def fall_behind(cache, spare):
    shutil.rmtree(cache)
    shutil.copytree(spare, cache)


@pytest.mark.parametrize("mishap", [keep, lose, damage, fall_behind])
def test_links_and_reported_faults_survive(archive, chats, tmp_path, mishap):
    chats.talk("Ann", 7, build=last(5))
    record(archive, chats.exchanges[:2])
    shutil.copytree(archive.folder.cache, tmp_path / "spare")
    record(archive, chats.exchanges[2:5])
    mishap(archive.folder.cache, tmp_path / "spare")
    record(archive, chats.exchanges[5:])
    assert turns(archive) == list(range(1, 8))
    assert kinds(archive) == ["history_clipped"]


def test_a_batch_that_was_not_sealed_gets_the_same_links_again(archive, chats):
    chats.talk("Ann", 3)
    archive.folder.create()
    results = []
    for _ in range(2):
        with closing(LiveLinking(archive, SETTINGS, 0)) as linking:
            results.append(linking.review(chats.calls()))
    assert results[0] == results[1]
    assert [call.turn for call in results[1][0]] == [1, 2, 3]


def test_an_index_that_is_read_from_disk_agrees_with_one_in_memory(archive, agent_conversations, monkeypatch):
    calls = planted_calls(agent_conversations[:60], FAULTS + HABITS, 1)
    expected = list(review_calls(calls))
    monkeypatch.setattr(index, "_CACHED_BYTES", 0)
    monkeypatch.setattr(postings, "_MOST_RECENT", 700)
    archive.folder.create()
    ordered = [next(call for call in calls if call.call_id == review.call.call_id) for review in expected]
    linked, found = {}, {}
    for batch, at in enumerate(range(0, len(ordered), 50)):
        with closing(LiveLinking(archive, SETTINGS, batch)) as linking:
            some, rows = linking.review(ordered[at : at + 50])
            linking.sealed(batch + 1)
        linked |= {call.call_id: call for call in some}
        for values in (row.values for row in rows):
            if "findings" in values:
                found[values["call_id"]] = [finding["detail"] for finding in values["findings"]]
            else:
                move = Move(*(values[name] for name in Move._fields))
                linked[move.call_id] = move.applied(linked[move.call_id])
    assert list(linked.values()) == linked_calls(expected)
    standing = {call_id: [f.detail for f in own] for call_id, own in findings_by_call(expected).items()}
    assert found == standing
    assert len(found) > 20


def test_a_damaged_page_of_the_index_is_noticed(archive, chats, caplog):
    history = chats.talk("Ann", 3)
    record(archive, chats.exchanges)
    with closing(sqlite3.connect(archive.folder.cache / "conversations.sqlite")) as db, db:
        (page,) = db.execute("SELECT nodes FROM pages").fetchone()
        db.execute("UPDATE pages SET nodes = ?", [page[:-9] + bytes([page[-9] ^ 1]) + page[-8:]])
    chats.talk("Ann again", 1, history=history)
    record(archive, chats.exchanges[3:])
    assert "built again" in caplog.text
    assert archive.query("SELECT turn FROM calls ORDER BY started_at").rows == [(1,), (2,), (3,), (4,)]


def test_the_index_is_private_and_holds_no_text(archive, chats):
    chats.talk("Zanzibar", 3, meta={"state": {"city": "Timbuktu"}})
    record(archive, chats.exchanges)
    files = list(archive.folder.cache.iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (archive.folder.cache, *files)} == {0o700, 0o600}
    assert not any(word in file.read_bytes() for file in files for word in (b"Zanzibar", b"Timbuktu"))


def test_check_mends_calls_that_were_archived_without_links(archive, chats):
    chats.talk("Ann", 5, build=last(5))
    record(Archive("archive"), chats.exchanges[:4])
    assert turns(archive) == [None] * 4
    assert [finding.kind for finding in check_archive(archive, SETTINGS)] == ["history_clipped"]
    record(archive, chats.exchanges[4:])
    assert (turns(archive), kinds(archive)) == ([1, 2, 3, 4, 5], ["history_clipped"])


def test_relinking_joins_hosts_that_were_merged_late(archive, chats):
    chats.talk("Ann", 6)
    record(archive, chats.exchanges[::2])
    record(archive, chats.exchanges[1::2])
    assert turns(archive) != [1, 2, 3, 4, 5, 6]
    assert relink(archive, SETTINGS, chats.exchanges[1].started_at) > 0
    assert (turns(archive), kinds(archive)) == ([1, 2, 3, 4, 5, 6], [])
    assert relink(archive, SETTINGS, None) == 0


def test_a_new_check_withdraws_and_restores_findings(archive, chats):
    chats.talk("Ann", 4, build=last(3))
    record(archive, chats.exchanges)
    assert check_archive(archive, CheckSettings(mute=("history_clipped",))) == []
    assert kinds(archive) == []
    for _ in range(2):
        assert len(check_archive(archive, SETTINGS)) == 1
    assert kinds(archive) == ["history_clipped"]
    assert archive.query("SELECT count(*) FROM store.all_finding_rows").rows == [(3,)]


def test_a_selection_is_checked_with_what_came_before_and_beside_it(archive, chats):
    foreign = chats.talk("Ann", 3, meta={"conversation": "a", "user": "ann"})
    meta = {"conversation": "b", "user": "bob"}
    history = chats.talk("Bob", 2, meta=meta)
    chats.talk("Bob", 2, history=history + foreign[3:5], meta=meta)
    chats.talk("Cy", 3, build=last(3))
    record(archive, chats.exchanges)
    chosen = Selection(user="bob", since=chats.exchanges[5].started_at)
    (finding,) = check_archive(archive, SETTINGS, chosen)
    assert (finding.kind, finding.severity, finding.related_call_id) == (
        "cross_conversation_leak",
        "error",
        chats.ids[1],
    )
    assert kinds(archive) == ["cross_conversation_leak", "history_clipped"]


def test_a_check_keeps_what_only_the_archiver_could_see(archive, chats):
    chats.talk("Ann", 3, meta=lambda n: {"state": {"order": "A-1"} if n < 3 else {}})
    record(archive, [replace(exchange, tier="metadata") for exchange in chats.exchanges])
    assert [finding.kind for finding in check_archive(archive, SETTINGS)] == ["state_changed"]


def test_the_command_groups_findings_and_fails_on_an_error(archive, chats, run):
    chats.talk("Ann", 2, meta={"code_version": "good"})
    for name in ("Bob", "Cy"):
        chats.talk(name, 4, build=last(3), meta={"code_version": "bad\x1b[2J"})
    record(archive, chats.exchanges)
    shown = run("check", status=1).stdout
    assert ["error", "history_clipped", "bad\\x1b[2J", "2", "2"] in [
        line.split() for line in shown.splitlines()
    ]
    rows = json.loads(run("check", "--format", "json", status=1).stdout)
    assert rows == archive.query("FROM findings ORDER BY call_id").dicts()
    assert run("check", "--code-version", "good").stdout.splitlines()[:2] == [
        "No findings in 2 calls.",
        "No user id in 2 calls: a session that users share cannot be seen.",
    ]
    assert run("check", "--user", "nobody", "--format", "json", status=3).stdout == "[]\n"


def test_the_config_can_add_checks_in_sql(archive, chats, run, tmp_path):
    chats.talk("Ann", 3)
    record(archive, chats.exchanges)
    config = tmp_path / "config.toml"
    query = "SELECT call_id, 'turn ' || turn AS detail FROM calls WHERE turn > 2;"
    config.write_text(f'[check.sql.too_long]\nseverity = "error"\nquery = "{query}"\n')
    (row,) = json.loads(run("check", "--format", "json", status=1).stdout)
    assert (row["kind"], row["call_id"], row["detail"]) == ("too_long", chats.ids[2], "turn 3")
    assert kinds(archive) == ["too_long"]
    for query, complaint in (("SELECT 1 AS id", "named call_id"), ("SELECT nope FROM calls", "nope")):
        config.write_text(f'[check.sql.broken]\nquery = "{query}"\n')
        error = run("check", status=2).stderr
        assert "The check broken" in error
        assert complaint in error


def test_serve_checks_live_calls_across_workers_and_a_killed_archiver(archive, gateway, start):
    proxy = start("serve", "--upstream", gateway.url, "--workers", 2)
    history = [PROMPT]
    for number in range(6):
        history.append(user(f"Question {number}, about an order"))
        with openai.OpenAI(base_url=proxy.base_url, api_key="unused") as client:
            reply = client.chat.completions.create(model="gpt-4o", messages=last(7)(history))
        history.append(assistant(reply.choices[0].message.content))
        if number == 2:
            wait_for(archive.folder.database.exists)
            archive.catch_up()
            kill(wait_for(lambda: proxy.children("archiving"))[0], signal.SIGKILL)

    def metrics():
        with urllib.request.urlopen(f"{proxy.url}/_tapeduck/metrics") as response:
            return response.read().decode()

    wait_for(lambda: "history_clipped (error)" in proxy.log and 'kind="history_clipped"' in metrics())
    assert proxy.stop() == 0
    assert (turns(archive), kinds(archive)) == ([1, 2, 3, 4, 5, 6], ["history_clipped"])


def test_the_audit_queries_and_the_sample_config_in_the_docs_work(archive, chats, tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    history = chats.talk("Ann", 4, build=last(3), meta={"conversation": "a", "user": "ann"})
    chats.talk("Bob", 1, history=history, meta={"conversation": "b", "user": "bob"})
    record(archive, chats.exchanges)
    queries = re.findall(r"```sql\n(.*?)```", (docs / "debugging.md").read_text(), re.DOTALL)
    assert [len(archive.query(query).rows) for query in queries] == [1, 1, 2, 1, 2]
    (sample,) = re.findall(r"```toml\n(.*?)```", (docs / "history.md").read_text(), re.DOTALL)
    (tmp_path / "config.toml").write_text(sample)
    assert len(check_archive(archive, load_config().check)) == 2
