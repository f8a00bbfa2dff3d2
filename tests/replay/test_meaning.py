import sys

import pytest

from tapeduck.replay.diff.meaning import MeaningReader, Reading
from tapeduck.replay.diff.verdict import compare
from tapeduck.replay.entailment import load_entailment
from tapeduck.replay.settings import ReplaySettings
from tests.replay.scripts import answering, counts, questions
from tests.replay.test_diff import called, said
from tests.replay.test_verdicts import compared
from tests.support import traffic


def reconsidered(comparison, entailment):
    return MeaningReader(entailment).reconsider([comparison], strict=False)[0]


def always(chance):
    return lambda claims: [Reading(chance, 1 - chance)] * len(claims)


@pytest.mark.parametrize(
    "comparison",
    [
        compared("It costs $5.", "It costs $6."),
        compared("It is due on May 3.", "It is due on May 4."),
        compared("Your code is ZF4Y1.", "Your code is on its way."),
        compared('{"a": "big"}', '{"a": "large"}'),
        compare(called(("f", {"a": 1})), called(("f", {"a": 2}))),
        compare(said("Well.", finish_reason="stop"), said("Well then.", finish_reason="length")),
    ],
)
def test_the_model_never_overrules_a_call_or_a_value(comparison):
    assert reconsidered(comparison, always(1.0)).verdict == "changed"


def test_the_model_may_clear_or_fault_prose_and_says_that_it_did():
    cleared = reconsidered(compared("It is in the United States.", "It is in the USA."), always(1.0))
    faulted = reconsidered(
        compared("The study was done on humans.", "The study was done on mice."), always(0.0)
    )
    assert (cleared.verdict, faulted.verdict) == ("reworded", "changed")
    assert "model-labelled" in cleared.reasons[0]
    assert "model-labelled" in faulted.reasons[0]


def test_replies_that_each_add_something_agree_unless_the_rules_objected():
    unsure = lambda claims: [Reading(0.03, 0.01)] * len(claims)  # noqa: E731
    fuller = compared(
        "It was sung by Jewel Akens, and sold well.", "It was sung by Jewel Akens on the radio."
    )
    other = compared("It was filmed in Kentucky.", "It was filmed in Los Angeles.")
    assert [reconsidered(one, unsure).verdict for one in (fuller, other)] == ["reworded", "changed"]


def test_the_end_of_a_long_reply_is_read_too():
    start, seen = "".join(f"The {word} part of the plan is as it was agreed. " * 9 for word in "abcdef"), []

    def entailment(claims):
        seen.extend(claims)
        agreed = [("mice" in premise) == ("mice" in hypothesis) for premise, hypothesis in claims]
        return [Reading(one, not one) for one in agreed]

    found = reconsidered(compared(start + "We test it on humans.", start + "We test it on mice."), entailment)
    assert (found.verdict, len(seen)) == ("changed", 2)
    assert max(len(text) for claim in seen for text in claim) <= 801


def test_a_run_hands_the_model_batches(archive, gateway, replay, monkeypatch):
    traffic.record(archive, questions(gateway, 30, "The study was done on humans."))
    answering(gateway, lambda body: "The study was done on mice.")
    sizes = []
    entailment = lambda claims: sizes.append(len(claims)) or always(0.0)(claims)  # noqa: E731
    monkeypatch.setattr("tapeduck.replay.run.readers.load_entailment", lambda name, say: entailment)
    assert counts(replay("--meaning"), "gpt-4o") == {"changed": 30}
    assert (sum(sizes), max(sizes) > 2) == (60, True)


def test_without_the_extra_the_flag_says_how_to_get_it(archive, gateway, command, monkeypatch):
    traffic.record(archive, questions(gateway, 1))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'tapeduck[meaning]'" in command("replay", "--meaning", status=2).stderr
    assert not gateway.seen


@pytest.mark.meaning
@pytest.mark.timeout(1200)
def test_the_real_model():
    entailment = load_entailment(ReplaySettings().meaning_model, print)
    cases = {
        ("", "The new policy will help small firms.", "The new policy will hurt small firms."): "changed",
        ("Wie ist die Lage?", "Der Laden ist heute geöffnet.", "Der Laden ist heute geschlossen."): "changed",
        ("Where is Ohio?", "Ohio is in the United States.", "Ohio is in the USA."): "reworded",
        ("Who treats teeth?", "A dentist.", "That is the job of a dental doctor."): "reworded",
    }
    assert {case: reconsidered(compared(*case[1:], case[0]), entailment).verdict for case in cases} == cases
