from pathlib import Path

import pytest

from tests.replay.scripts import answering, questions
from tests.replay.test_gate import number
from tests.support import traffic

GRADER = """
def score(call, reply):
    print("noise on stdout")
    assert call.messages[-1].text.startswith("question")
    return {"Bad.": 0, "Fair.": 1, "Good.": 2, "Odd.": float("nan"), "Moot.": None}[reply.text]

def one_argument(reply): ...
"""


@pytest.fixture(autouse=True)
def grader():
    Path("grade.py").write_text(GRADER)


def graded(replay, *flags, status=0):
    report = replay("--model", "new", "--grade", "grade.py:score", *flags, status=status)
    return report["models"]["new"]


def test_changed_is_not_worse(archive, gateway, replay, command):
    traffic.record(archive, questions(gateway, 80, "Fair."))
    answering(gateway, lambda body: "Good." if body["model"] == "new" and number(body) % 2 else "Fair.")

    quality = graded(replay, "--gate", 0.05, "--gate-on", "worse")["quality"]

    assert (quality["better"], quality["worse"], quality["equal"]) == (40, 0, 40)
    assert quality["better_rate"]["low"] > 0.3 > 0.05 > quality["worse_rate"]["high"]
    assert "40 better, 0 worse, 40 equal" in command("report", "--gate-on", "changed", status=1).stdout
    sql = "SELECT DISTINCT recorded_score, score FROM replay_results WHERE grade = 'better'"
    assert archive.query(sql).rows == [(1, 2)]


def test_better_replies_do_not_pay_for_worse_ones(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 80, "Fair."))
    answering(
        gateway, lambda body: "Fair." if body["model"] != "new" else "Good." if number(body) % 4 else "Bad."
    )
    assert graded(replay, "--gate", 0.05, "--gate-on", "worse", status=1)["quality"]["worse"] == 20


@pytest.mark.parametrize(("reply", "error"), [("Else.", "KeyError: 'Else.'"), ("Odd.", "nan is no number")])
def test_a_fault_in_the_function_is_reported_and_is_no_pass(archive, gateway, replay, reply, error):
    traffic.record(archive, questions(gateway, 80, "Fair."))
    answering(gateway, lambda body: reply if body["model"] == "new" and number(body) == 3 else "Fair.")
    model = graded(replay, "--gate", 0.2, "--gate-on", "worse", status=3)
    assert model["decision"]["reason"] == "1 of 80 calls could not be graded"
    assert error in next(iter(model["quality"]["errors"]))


def test_a_function_that_scores_few_calls_gives_no_pass(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 80, "Fair."))
    answering(gateway, lambda body: "Moot." if number(body) % 2 else "Fair.")
    assert (
        "only 40 of 80" in graded(replay, "--gate", 0.5, "--gate-on", "worse", status=3)["decision"]["reason"]
    )


def test_the_judge_can_gate(archive, gateway, replay):
    traffic.record(archive, questions(gateway, 10, "Fair."))

    def reply(body):
        if body["model"] == "judge":
            return "A" if "<reply A>\nFair" in body["messages"][-1]["content"] else "B"
        return "Bad." if body["model"] == "new" else "Fair."

    answering(gateway, reply)
    report = replay("--model", "new", "--judge", "judge", "--gate", 0.05, "--gate-on", "worse", status=1)
    assert report["models"]["new"]["quality"]["worse"] == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grade", "grade.py"], "FILE.py:FUNCTION"),
        (["--grade", "gone.py:f"], "no file"),
        (["--grade", "grade.py:f"], "no function f"),
        (["--grade", "grade.py:one_argument"], "`call` and `reply`"),
        (["--gate", 0.1, "--gate-on", "worse"], "needs --grade or --judge"),
        (["--answer", "("], "no regular expression"),
    ],
)
def test_a_wrong_flag_is_refused_before_anything_is_sent(archive, gateway, command, flags, message):
    traffic.record(archive, questions(gateway, 1))
    assert message in command("replay", *flags, status=2).stderr
    assert not gateway.seen
