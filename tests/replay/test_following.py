import json
import urllib.request
from datetime import UTC, datetime, timedelta

import pytest

from tapeduck.replay.options import Following, Options
from tapeduck.replay.run.plan import plan_arrivals
from tapeduck.store.selection import Selection
from tests.playback.support import post
from tests.replay.scripts import counts, last_text, questions
from tests.support import traffic
from tests.support.processes import running, wait_for
from tests.support.traffic import record, user

PAST = ("--since", "2026-01-01")


def test_it_follows_live_traffic_through_restarts_and_gates_only_at_its_size(
    archive, gateway, other_gateway, start, command, replay
):
    def ask(server, text):
        assert post(server, {"model": "gpt-4o", "messages": [user(text)]})[0] == 200

    def results():
        archive.catch_up()
        return archive.query("SELECT count(*) FROM replay_results").rows[0][0]

    server = start("serve", "--upstream", gateway.url)
    ask(server, "before")
    flags = ["--model", "new", "--upstream", other_gateway.url, "--limit", "30"]
    flags += ["--gate", "0.5", "--no-control"]
    with running("replay", "--follow", *flags) as follower:
        follower.said(r"\A.*for 30 calls")
        ask(server, "one")
        wait_for(lambda: other_gateway.seen)
        server.kill()
        server = start("serve", "--upstream", gateway.url)
        ask(server, "two")
        wait_for(lambda: len(other_gateway.seen) == 2 and results() == 2)
        so_far = json.loads(command("report", "--gate", 0.01, "--format", "json", status=3).stdout)
        assert (so_far["state"], so_far["selected_calls"]) == ("running", 2)
        assert (counts(so_far, "new"), so_far["models"]["new"]["excess"]) == ({"same": 2}, None)
        with urllib.request.urlopen(f"{start('ui').url}/runs/{so_far['run_id']}") as page:
            assert "running" in page.read().decode()
    meanwhile = [f"question {n}" for n in range(29)]
    for text in meanwhile:
        ask(server, text)
    report = replay("--resume", so_far["run_id"])
    assert (report["state"], report["gate"]["outcome"]) == ("done", "pass")
    assert report["models"]["new"]["excess"]["calls"] == 30
    assert sorted(last_text(seen.json) for seen in other_gateway.seen) == sorted(
        ["one", "two", *meanwhile[:-1]]
    )
    assert [seen.json["model"] for seen in gateway.seen] == ["gpt-4o"] * 32


def test_a_share_takes_whole_conversations(archive):
    record(
        archive,
        [
            traffic.chat([user(f"{n} {turn}")], meta={"conversation": f"c{n}"})
            for turn in "ab"
            for n in range(100)
        ],
    )

    def taken(seed, but=()):
        options = Options(seed=seed, follow=Following(since=traffic.EPOCH, share=0.3))
        return list(plan_arrivals(archive, Selection(), options, "run", but, 1000))

    chosen = taken(0)
    assert len(chosen) == 2 * len({entry.cluster for entry in chosen})
    assert 30 <= len(chosen) <= 90
    assert taken(0, [chosen[0].call_id]) == chosen[1:]
    assert taken(1) != chosen


def test_the_budget_stops_it_and_a_users_id_is_asked_for_again(archive, gateway, command, replay):
    mine = [traffic.chat([user(f"mine {n}")], upstream=gateway.url, meta={"user": "u-42"}) for n in range(3)]
    record(archive, [*questions(gateway, 2), *mine])
    flags = ("--follow", *PAST, "--user", "u-42", "--limit", 3, "--set", "max_tokens=5", "--rpm", 6000)
    stopped = replay(*flags, "--max-cost", 0.00025, status=3)
    assert (stopped["state"], 0 < len(gateway.seen) < 3) == ("stopped", True)
    assert "u-42" not in str(archive.query("FROM replay_runs").rows)
    resume = ("--resume", stopped["run_id"], "--max-cost", 1)
    assert "Give the ones that this run began with" in command("replay", *resume, status=2).stderr
    assert replay(*resume, "--user", "u-42")["state"] == "done"
    assert sorted(last_text(seen.json) for seen in gateway.seen) == ["mine 0", "mine 1", "mine 2"]


def test_it_ends_at_a_time_that_was_fixed(archive, gateway, command, replay):
    record(archive, questions(gateway, 2))
    until = (datetime.now(UTC) - timedelta(seconds=1)).isoformat()
    assert counts(replay("--follow", *PAST, "--until", until), "gpt-4o") == {"same": 2}
    assert "No call came" in command("replay", "--follow", "--until", until, status=3).stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--follow", "--gate", 0.05], "a size that is fixed in advance"),
        (["--follow", "--sample", 5], "--share samples"),
        (["--follow", "--chain"], "each conversation whole"),
        (["--follow", "--dry-run"], "no calls to estimate"),
        (["--follow", "--where", "no_such_column"], "no_such_column"),
        (["--follow", "--model", "own", "--max-cost", 1], "needs the price of own"),
        (["--share", 0.5], "--share needs --follow"),
    ],
)
def test_a_mistake_is_explained_before_any_call_comes(archive, gateway, command, arguments, reason):
    record(archive, [])
    assert reason in command("replay", "--upstream", gateway.url, *arguments, status=2).stderr
