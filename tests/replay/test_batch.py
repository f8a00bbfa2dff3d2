"""A run that is left alone: its budget, its pace, and stopping and resuming it."""

import asyncio
import json
import signal
import sys
import time
from pathlib import Path

import pytest
from aiohttp import web

from tests.replay.scripts import answering, counts, last_text, questions, refusal
from tests.support import traffic
from tests.support.forked import spawn
from tests.support.processes import wait_for
from tests.support.traffic import user


@pytest.fixture
def priced(gateway):
    """A reply of the scripted model costs $5."""
    Path("config.toml").write_text("[models.dear]\ninput = 0\noutput = 1_000_000\n")
    answering(gateway, lambda body: "Hello.")


def test_a_dry_run_counts_and_neither_sends_nor_writes(archive, gateway, replay, command, priced):
    traffic.record(archive, questions(gateway, 4) + questions(gateway, 1) + questions(gateway, 1, cut=True))

    models = replay("--model", "dear", "--model", "unpriced", "--dry-run")["models"]

    skipped = {"only part of it was recorded": 1}
    expected = {"calls": 6, "requests": 4, "input_tokens": 48, "output_tokens": 20, "skipped": skipped}
    assert models == {
        "dear": expected | {"cost_usd": 20, "unpriced_requests": 0},
        "unpriced": expected | {"cost_usd": None, "unpriced_requests": 4},
    }
    assert "$20.00" in command("replay", "--model", "dear", "--dry-run").stdout
    assert not gateway.seen
    command("runs", status=3)


def test_a_run_stops_within_its_budget_and_resumes_with_a_higher_one(
    archive, gateway, replay, command, priced
):
    traffic.record(archive, questions(gateway, 10, params={"max_tokens": 6}))
    assert "price of unpriced" in command("replay", "--model", "unpriced", "--max-cost", 9, status=2).stderr

    report = replay("--model", "dear", "--max-cost", 22, status=3)
    assert (report["state"], report["spent_usd"], len(gateway.seen)) == ("stopped", 20, 4)

    assert replay("--resume", report["run_id"], "--max-cost", 32, status=3)["spent_usd"] == 30
    assert replay("--resume", report["run_id"], "--max-cost", 99)["spent_usd"] == 50
    assert len(gateway.seen) == 10


def test_replies_that_suddenly_grow_overshoot_a_budget_only_once(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 20))

    def reply(body):
        usage = {"prompt_tokens": 10, "completion_tokens": 5 if len(gateway.seen) == 1 else 4000}
        return web.json_response(traffic.completion("Hello.", usage=usage))

    answering(gateway, reply)
    assert replay("--max-cost", 0.05, status=3)["spent_usd"] <= 0.05


def test_a_sample_takes_whole_conversations_by_its_seed(archive, gateway, replay):
    calls = [
        traffic.chat([user(f"{name} {turn}")], upstream=gateway.url, meta={"conversation": f"c{name}"})
        for turn in range(3)
        for name in range(20)
    ]
    traffic.record(archive, calls)

    def sampled(seed):
        gateway.seen.clear()
        replay("--sample", 4, "--seed", seed)
        assert len(gateway.seen) == 12
        return {last_text(seen.json).split()[0] for seen in gateway.seen}

    first = sampled(1)
    assert len(first) == 4
    assert first == sampled(1) != sampled(2)


def test_concurrency_and_rate_are_held(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 10))
    arrivals, in_flight = [], []

    async def answer(request, seen):
        in_flight.append(seen)
        arrivals.append((time.monotonic(), len(in_flight)))
        await asyncio.sleep(0.05)
        in_flight.pop()
        return web.json_response(traffic.completion("Hello."))

    gateway.answer = answer
    replay("--concurrency", 3)
    assert 1 < max(count for _, count in arrivals) <= 3
    started = time.monotonic()
    replay("--rpm", 600)
    assert arrivals[-1][0] - started >= 0.9


def test_a_wrong_key_stops_the_run_after_one_request(archive, gateway, command):
    traffic.record(archive, questions(gateway, 30))
    answering(gateway, lambda body: refusal("Incorrect API key", 401))
    assert "--resume" in command("replay", "--gate", 0.05, "--no-control", status=1).stderr
    assert len(gateway.seen) == 1
    assert archive.query("SELECT state FROM replay_runs").rows == [("failed",)]


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_resuming_repeats_no_finished_call(archive, gateway, replay, command, how, status):
    traffic.record(archive, questions(gateway, 12) + questions(gateway, 1))

    async def answer_five(request, seen):
        if len(gateway.seen) > 5:
            await asyncio.Event().wait()
        return web.json_response(traffic.completion("Hello."))

    gateway.answer = answer_five
    as_a_job = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.SIG_IGN); runpy.run_module('tapeduck')"
    )
    process = spawn([sys.executable, "-P", "-c", as_a_job, "replay", "--concurrency", "2"], stderr="log")
    try:
        wait_for(lambda: len(gateway.seen) == 7)
        [listed] = json.loads(command("runs", "--format", "json").stdout)
        assert "still at work" in command("replay", "--resume", listed["run_id"], status=1).stderr
    finally:
        process.send_signal(how)
    assert (process.wait(60), listed["state"]) == (status, "running")
    assert "Traceback" not in Path("log").read_text()
    assert json.loads(command("runs", "--format", "json").stdout)[0]["state"] == "interrupted"
    command("report", "--gate", 0.9, status=3)
    answered = [seen.body for seen in gateway.seen[:5]]
    gateway.seen.clear()
    answering(gateway, lambda body: "Hello.")
    traffic.record(archive, [traffic.chat([user("recorded later")], upstream=gateway.url)])

    report = replay("--resume", listed["run_id"])

    assert (report["state"], counts(report, "gpt-4o")) == ("done", {"same": 13})
    assert len(gateway.seen) == 7
    assert not {seen.body for seen in gateway.seen} & set(answered)
