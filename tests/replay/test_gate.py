import json

import pytest

from benchmarks import gate_safety
from tapeduck.replay.gate import Outcome, gate
from tapeduck.replay.statistics import Cluster, decide, interval
from tests.replay.scripts import answering, counts, last_text, questions, refusal
from tests.support import traffic
from tests.support.traffic import user


def test_no_change_seen_is_not_no_change_possible():
    found = interval({Cluster(1, 0): 30}, paired=False)
    assert (found.low, found.estimate) == (0, 0)
    assert 0.08 < found.high < 0.12


def test_calls_of_one_conversation_count_for_less_than_separate_ones():
    apart = interval({Cluster(1, 1): 100, Cluster(1, 0): 300}, paired=True)
    together = interval({Cluster(10, 10): 10, Cluster(10, 0): 30}, paired=True)
    assert apart.estimate == together.estimate == 0.25
    assert together.high - together.low > 3 * (apart.high - apart.low)


def test_the_interval_depends_on_the_seed_alone():
    clusters = {Cluster(3, 1): 9, Cluster(2, 0): 40}
    first = interval(clusters, paired=True, seed=1)
    assert (
        first
        == interval(dict(reversed(clusters.items())), paired=True, seed=1)
        != interval(clusters, paired=True)
    )


@pytest.mark.parametrize(
    ("clusters", "margin", "outcome"),
    [
        ({}, 0.05, "undecided"),
        ({Cluster(1, 0): 100}, 0.05, "pass"),
        ({Cluster(1, 0): 40}, 0.05, "undecided"),
        ({Cluster(500, 0): 20}, 0.5, "undecided"),
        ({Cluster(1, 1): 8}, 0.05, "fail"),
        ({Cluster(1, 1): 1}, 0.05, "undecided"),
    ],
)
def test_decisions(clusters, margin, outcome):
    assert decide(clusters, margin, paired=True).outcome == outcome


def test_the_calls_said_to_be_missing_would_decide():
    more = decide({Cluster(1, 0): 40}, 0.05, paired=True).more_calls
    assert decide({Cluster(1, 0): 40 + more}, 0.05, paired=True).outcome == "pass"
    assert decide({Cluster(1, 0): 40 + more // 2}, 0.05, paired=True).outcome == "undecided"


def number(body):
    return int(last_text(body).split()[-1])


def test_noise_that_the_control_shares_does_not_fail_a_candidate(archive, gateway, replay, command):
    traffic.record(archive, questions(gateway, 80))
    answering(gateway, lambda body: "It is 5." if number(body) % 4 == 0 else "Hello.")

    report = replay("--model", "new", "--gate", 0.05)

    assert counts(report, "new") == counts(report, "gpt-4o (control)") == {"same": 60, "changed": 20}
    assert report["models"]["new"]["excess"]["estimate"] == 0
    command("report", "--gate", 0.01, status=3)

    gateway.seen.clear()
    lent = replay("--model", "new", "--gate", 0.05, "--control-run", report["run_id"][-8:])
    assert lent["models"]["new"]["excess"] == report["models"]["new"]["excess"]
    assert {seen.json["model"] for seen in gateway.seen} == {"new"}

    plain = replay("--model", "new", "--gate", 0.05, "--no-control", status=1)
    assert plain["models"]["new"]["excess"]["estimate"] == 0.25
    assert "cannot be the control" in command("replay", "--control-run", plain["run_id"], status=2).stderr


def test_a_plain_run_of_the_recorded_model_can_be_the_control_later(archive, gateway, replay, command):
    traffic.record(archive, questions(gateway, 2))
    answering(gateway, lambda body: "It is 5.")
    earlier = replay("--conversation", "c0")["run_id"]

    report = replay("--model", "new", "--control-run", earlier)

    assert counts(report, "gpt-4o (control)") == {"changed": 1}
    assert report["models"]["new"]["excess"]["calls"] == 1
    assert (
        "none of these"
        in command("replay", "--conversation", "c1", "--control-run", earlier, status=2).stderr
    )


def test_errors_count_against_a_candidate_and_never_for_it(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 40))
    answering(gateway, lambda body: refusal("no") if number(body) % 2 else "Hello.")
    assert replay("--model", "new", "--gate", 0.05, status=1)["models"]["new"]["excess"]["estimate"] == 0.5


@pytest.mark.parametrize("failing", [80, 16])
def test_a_noisy_control_excuses_no_errors(archive, gateway, replay, failing):
    traffic.record(archive, questions(gateway, 80))

    def reply(body):
        if body["model"] != "new":
            return "It is 5."
        return refusal("no") if number(body) < failing else "Hello."

    answering(gateway, reply)
    report = replay("--model", "new", "--gate", 0.05, status=1)

    assert report["models"]["new"]["excess"]["estimate"] == (failing - (80 - failing)) / 80
    assert "The control itself changed 100%" in json.dumps(report["notes"])


def test_a_control_that_fails_is_said_to_measure_nothing(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 3))
    answering(gateway, lambda body: "Hello." if body["model"] == "new" else refusal("no"))
    assert "The control failed on 3 of 3 calls" in json.dumps(replay("--model", "new", "--control")["notes"])


def test_a_mostly_skipped_run_never_passes(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 40) + questions(gateway, 41, tier="metadata"))
    assert "only 40 of 81" in replay("--gate", 0.5, status=3)["models"]["gpt-4o"]["decision"]["reason"]


def test_one_request_repeated_is_one_observation(archive, gateway, replay):
    calls = [
        traffic.chat([user("hi")], upstream=gateway.url, meta={"conversation": f"c{n}"}) for n in range(80)
    ]
    traffic.record(archive, calls)

    report = replay("--gate", 0.05, status=3)

    assert len(gateway.seen) == 2
    assert counts(report, "gpt-4o") == {"same": 80}
    assert report["models"]["gpt-4o"]["excess"]["calls"] == 1


def test_a_judge_is_asked_in_both_orders(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 5, "So-so."))

    def reply(body):
        if body["model"] != "judge":
            return ["So-so.", "Great.", "Awful.", "Biased.", "Baffling."][number(body)]
        first, second = last_text(body).split("<reply B>")
        if "Great" in second or "Awful" in first:
            return "**B**"
        return "A hard one to call." if "Baffling" in first + second else "A"

    answering(gateway, reply)
    report = replay("--judge", "judge")

    ratings = {one["replayed"]["text"]: one["rating"] for one in report["differences"]}
    assert ratings == {"Great.": "better", "Awful.": "worse", "Biased.": "equal", "Baffling.": "unrated"}
    assert "model-labelled" in json.dumps(report["notes"])
    assert archive.query("SELECT count(*) FROM replay_side_calls WHERE purpose = 'judge'").rows == [(8,)]


def test_an_answer_is_kept_when_its_judge_halts_the_run(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 2))
    answering(gateway, lambda body: refusal("bad key", 401) if body["model"] == "judge" else "It is 5.")
    halted = replay("--judge", "judge", "--concurrency", 1, status=1)

    answering(gateway, lambda body: "A" if body["model"] == "judge" else "It is 5.")
    report = replay("--resume", halted["run_id"])

    assert report["models"]["gpt-4o"]["ratings"] == {"unrated": 1, "equal": 1}
    assert [seen.json["model"] for seen in gateway.seen].count("gpt-4o") == 2


@pytest.mark.parametrize(
    ("reply", "status", "reason"),
    [
        ("I'm sorry, but I can't help with that.", 1, "for refusals, the interval is above"),
        ("It is 7.", 3, "leaves no room to see a change"),
    ],
)
def test_a_control_that_always_changes_lets_nothing_pass(archive, gateway, replay, reply, status, reason):
    traffic.record(archive, questions(gateway, 80, "It is 5."))
    answering(gateway, lambda body: reply if body["model"] == "new" else "It is 6.")
    report = replay("--model", "new", "--gate", 0.05, status=status)
    assert reason in report["models"]["new"]["decision"]["reason"]
    assert "--answer" in json.dumps(report["notes"])


def test_small_rises_of_several_sorts_add_up_whatever_fell():
    def calls(kinds, noise):
        return (Outcome.of(kinds, noise),)

    run = {
        calls(["refusal"], []): 400,
        calls(["tool"], []): 400,
        calls([], ["number"]): 800,
        calls([], []): 8400,
    }
    assert gate(run, 0.05, paired=True).outcome == "undecided"


@pytest.mark.parametrize("noise", [0, 0.5, 0.95])
def test_a_candidate_at_the_margin_rarely_passes(noise):
    assert gate_safety.pass_rate(60, 400, 0.1, noise, 0.1, "number", "1 call") <= 0.05


def test_a_lent_control_is_compared_by_the_rules_of_the_new_run(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 2, "Sung by Jewel Akens."))
    answering(gateway, lambda body: "Sung by Jewel Akens in 1965.")
    strict = replay("--strict")
    assert counts(strict, "gpt-4o") == {"changed": 2}
    assert counts(replay("--model", "new", "--control-run", strict["run_id"]), "gpt-4o (control)") == {
        "reworded": 2
    }


def test_a_control_alone_sends_each_call_once(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 3))
    assert "this rate is the noise" in json.dumps(replay("--control")["notes"])
    assert len(gateway.seen) == 3
