import json
import re
import shutil
from pathlib import Path

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapeduck.replay.suite.files import Case, SavedReply, Suite
from tests.replay.scripts import (
    answering,
    last_text,
    output_message,
    questions,
    ranking,
    response,
    responses_call,
)
from tests.replay.test_gate import number
from tests.support import messages, traffic
from tests.support.files import traces
from tests.support.traffic import assistant, system, user

OLD, FINE, BAD = "It will be refunded soon.", "It will be refunded shortly.", "It will be charged soon."


def files(folder="checks"):
    return {str(path): path.read_text() for path in sorted(Path(folder).rglob("*.yaml"))}


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


@pytest.fixture
def suite(archive, gateway, command):
    """Of three cases. Its archive is gone."""
    traffic.record(archive, questions(gateway, 3, OLD))
    command("suite", "add", "checks")
    shutil.rmtree("archive")
    answering(gateway, lambda body: OLD)


def test_from_recording_to_a_check_that_passes_and_then_catches_a_regression(
    gateway, start, run, monkeypatch
):

    def reply(body):
        if "cancel" in last_text(body):
            return assistant(None, ("1", "cancel", {"order": 7 if body["model"] != "broken" else 8}))
        return OLD if body["model"] == "old" else FINE

    answering(gateway, reply)
    proxy = start("serve", "--upstream", gateway.url)
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="sk-recorded") as client:
        for question in ("I sent it back. Write to ann@example.com.", "Please cancel order 7."):
            client.chat.completions.create(model="old", messages=[user(question)])
    assert "holds your users' words" in run("suite", "add", "checks").stdout
    assert proxy.stop() == 0
    assert "ann@example.com" not in str(files())

    def in_an_empty_folder(name):
        shutil.copytree("checks", f"{name}/checks")
        monkeypatch.chdir(name)

    def replay(model, status):
        return json.loads(
            run("replay", "--suite", "checks", "--model", model, "--format", "json", status=status).stdout
        )

    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-ci")
    in_an_empty_folder("laptop")
    first, before = replay("new", 3), files()
    assert gateway.seen[-1].header("authorization") == "Bearer sk-of-ci"
    run("review", first["run_id"], "--accept", first["differences"][0]["call_id"], "--note", "Same thing")
    run("suite", "approve", "checks", first["run_id"])
    [written] = [text for name, text in files().items() if before.get(name) != text]
    assert re.fullmatch(
        f"- review: accepted\n  note: Same thing\n  request: .+\n  reply:\n    text: {FINE}\n", written
    )

    in_an_empty_folder("ci")
    passed = replay("new", 0)
    assert passed["models"]["new"]["bases"] == {"approved": 1, "exact": 1}
    assert replay("broken", 1)["models"]["broken"]["decision"]["reason"] == "1 of 2 cases fail"
    comment = run("report", "--against", passed["run_id"], "--format", "markdown").stdout
    assert "1 newly broken, 0 still broken, 0 fixed" in comment
    assert "cancel: order 7 → 8" in comment.partition("**Newly broken (1)**")[2].partition("|")[0]


def test_an_approved_reply_needs_no_judge_and_a_rejected_one_fails_whatever_it_says(
    suite, gateway, replay, command
):
    judge = ranking((OLD, FINE, BAD, "Soon."))
    said = [FINE, BAD, OLD]
    answering(gateway, lambda body: judge(body) if body["model"] == "judge" else said[number(body)])
    first = replay("--suite", "checks", status=3)
    calls = {one["replayed"]["text"]: one["call_id"] for one in first["differences"]}
    command("review", first["run_id"], "--accept", calls[FINE], "--reject", calls[BAD])
    assert "Wrote 1 accepted and 1 rejected" in command("suite", "approve", "checks", first["run_id"]).stdout
    assert "2 marks there already" in command("suite", "approve", "checks", first["run_id"]).stdout

    again = replay("--suite", "checks", "--judge", "judge", status=1)
    assert again["differences"][0]["reasons"] == ["this reply was rejected before"]
    assert "judge" not in {seen.json["model"] for seen in gateway.seen}

    said[1] = "Soon."
    assert replay("--suite", "checks", "--judge", "judge")["models"]["gpt-4o"]["bases"] == {
        "approved": 1,
        "exact": 1,
        "judge": 1,
    }


@pytest.mark.parametrize(
    ("expect", "holds", "breaks"),
    [
        ("contains: [refunded, WILL  be]", OLD, BAD),
        ("does_not_contain: charged", OLD, BAD),
        ("matches: 'refund\\w+ soon'", OLD, FINE),
        ("calls: refund", assistant(OLD, ("1", "refund", {})), OLD),
        ("schema: {required: [a]}", '{"a": 1}', "{}"),
        ("schema: {required: [a]}", assistant(None, ("1", "f", {"a": 1})), OLD),
    ],
)
@pytest.mark.parametrize("place", ["suite.yaml", "cases/*"])
def test_what_must_hold_outranks_a_grade_and_a_margin(suite, gateway, replay, expect, holds, breaks, place):
    Path("grade.py").write_text("def fine(call, reply): return 1")
    append(min(Path("checks").glob(place)), f"expect:\n  {expect}\n")
    for reply, status in ((holds, 0), (breaks, 1)):
        answering(gateway, lambda body, reply=reply: reply)
        report = replay("--suite", "checks", "--grade", "grade.py:fine", "--gate", 0.9, status=status)
    assert report["models"]["gpt-4o"]["bases"]["expectation"] == (3 if place == "suite.yaml" else 1)
    assert report["differences"][0]["reasons"][0].startswith("it must ")


def test_settings_are_flags_and_a_flag_overrides_them(suite, gateway, replay):
    Path("prompt.txt").write_text("Be kind.")
    append(
        "checks/suite.yaml",
        "model: [one, two]\nsystem-prompt: ../prompt.txt\nset: seed=1\nstrict: yes\nmeaning: no\n",
    )
    assert list(replay("--suite", "checks")["models"]) == ["one", "two"]
    assert (gateway.seen[-1].json["messages"][0], gateway.seen[-1].json["seed"]) == (system("Be kind."), 1)
    assert list(replay("--suite", "checks", "--model", "three")["models"]) == ["three"]


@pytest.mark.parametrize(
    ("place", "text", "message"),
    [
        ("suite.yaml", "modle: x", "modle is not one of"),
        ("suite.yaml", "judge: [a, b]", "takes one value"),
        ("suite.yaml", "gate: 5", "--gate"),
        ("suite.yaml", "expect: {contain: x}", "unknown field `contain`"),
        ("suite.yaml", "expect:\n  contains: a\n  contains: b", "contains is given twice"),
        ("suite.yaml", "expect: {contains: no}", "Put text in quotes"),
        ("suite.yaml", "expect: {matches: '('}", "no regular expression"),
        ("suite.yaml", "expect: {schema: {type: thing}}", "no JSON schema"),
        ("suite.yaml", "expect: {schema: {items: {$ref: other.json}}}", "which it does not hold"),
        ("suite.yaml", "expect: {contains: [&a x, *a]}", "alias"),
        ("cases/*", "expected: {}", "unknown field `expected`"),
        ("cases/*", "<<<<<<< HEAD\nexpect: {}\n", "line"),
    ],
)
def test_a_slip_in_a_file_is_refused_before_anything_is_sent(suite, gateway, command, place, text, message):
    append(min(Path("checks").glob(place)), text)
    assert message in command("replay", "--suite", "checks", status=2).stderr
    assert gateway.seen == []


def test_a_case_that_would_not_be_run_never_passes(suite, command):
    case = min(Path("checks/cases").iterdir())
    case.write_text(case.read_text().replace("request:\n", "request:\n  web_search_options: {}\n"))
    assert "1 of 3 cases were not run" in command("replay", "--suite", "checks", status=3).stdout
    case.write_text("")
    assert "is empty" in command("replay", "--suite", "checks", status=2).stderr
    case.rename(case.with_suffix(".yml"))
    assert "would not be run" in command("replay", "--suite", "checks", status=2).stderr


def test_a_dry_run_leaves_nothing_and_cases_are_no_traffic(suite, archive, gateway, command, replay):
    assert replay("--suite", "checks", "--dry-run")["selected_calls"] == 3
    assert (gateway.seen, Path("archive").exists()) == ([], False)
    replay("--suite", "checks")
    replay("--suite", "checks")
    assert archive.query("SELECT source, count(*), sum(cost_usd) FROM calls GROUP BY 1").rows == [
        ("suite", 3, None)
    ]
    assert "No call matches" in command("replay", status=3).stderr


def test_a_sample_covers_each_prompt_tool_and_kind_of_turn_and_what_failed(archive, gateway, command, replay):
    def call(*history, reply="Hello.", prompt="Shop"):
        return traffic.chat([system(prompt), *history], reply, upstream=gateway.url)

    lookup = assistant(None, ("1", "find", {}))
    rare = [
        call(user("rare prompt"), prompt="Billing"),
        call(user("rare find"), reply=lookup),
        call(user("rare refund"), reply=assistant(None, ("1", "refund", {}))),
        call(user("rare result"), lookup, {"role": "tool", "tool_call_id": "1", "content": "Found."}),
        call(user("rare failure"), reply="{}"),
    ]
    ids = traffic.record(archive, [*(call(user(f"hi {n}")) for n in range(100)), *rare])
    replay("--where", f"call_id = '{ids[-1]}'")

    command("suite", "add", "checks", "--sample", 6)

    assert sum("rare" in name for name in files()) == 5
    command("suite", "add", "checks", "--sample", 6)
    assert len(files()) == 1 + 12


def test_each_protocol_makes_a_case_that_is_the_same_as_its_recording(archive, gateway, command):
    first = responses_call(gateway, {"input": "One"}, response("resp_1", output_message("Hello.")))
    second = responses_call(
        gateway,
        {"input": "Two", "previous_response_id": "resp_1"},
        response("resp_2", output_message("Hello.")),
    )
    traffic.record(archive, [first, second, *messages.tool_loop("ann")])
    command("suite", "add", "checks")
    cases = list(Suite.at("checks").cases.values())
    assert sorted(case.protocol for case in cases) == ["messages"] * 3 + ["responses"] * 2
    assert (
        sorted(
            len(case.request["input"])
            for case in cases
            if case.protocol == "responses" and isinstance(case.request["input"], list)
        )[-1]
        == 3
    )


def test_what_is_sensitive_is_masked_everywhere_unless_asked(archive, gateway, command):
    secrets = ["ann@example.com", "4111111111111111", "sk-abcdefghijklmnopqrstuvwx"]
    reply = assistant(" ".join(secrets), ("1", "mail", {"id": secrets[0], "card": int(secrets[1])}))
    meta = {"user": secrets[0], "conversation": secrets[0]}
    traffic.record(
        archive, [traffic.chat([user(" ".join(secrets))], reply, meta=meta, params={"user": secrets[0]})]
    )
    command("suite", "add", "checks")
    command("suite", "add", "plain", "--no-mask")
    assert [secret in str(files()) for secret in secrets] == [False] * 3
    assert [secret in str(files("plain")) for secret in secrets] == [True] * 3


def test_against_calls_nothing_fixed_that_is_only_unread(suite, gateway, replay, command):
    answering(gateway, lambda body: "{}")
    earlier = replay("--suite", "checks", status=1)["run_id"]
    answering(gateway, lambda body: ["{}", OLD, FINE][number(body)])
    replay("--suite", "checks", status=1)
    against = json.loads(command("report", "--against", earlier, "--format", "json").stdout)["against"]
    assert against["counts"] == {"newly broken": 0, "still broken": 1, "fixed": 1, "no longer checked": 1}
    for form in ("terminal", "junit", "html"):
        assert "No longer checked (1)" in command("report", "--against", earlier, "--format", form).stdout


def test_a_mark_counts_only_for_the_case_as_it_was_and_never_against_an_expectation(
    suite, gateway, replay, command
):
    answering(gateway, lambda body: FINE)
    first = replay("--suite", "checks", status=3)
    command(
        "review",
        first["run_id"],
        *(word for one in first["differences"] for word in ("--accept", one["call_id"])),
    )
    edited, expecting, _ = sorted(Path("checks/cases").iterdir())
    edited.write_text(edited.read_text().replace("content: question", "content: another question"))
    command("suite", "approve", "checks", first["run_id"])
    assert replay("--suite", "checks", status=3)["models"]["gpt-4o"]["unread"] == 1

    append(expecting, "expect: {contains: soon}")
    broken = replay("--from-run", first["run_id"], status=1)["run_id"]
    assert "Nothing waits" in command("review", broken).stdout
    expecting.rename(expecting.with_stem("renamed"))
    replay("--from-run", broken, status=3)
    expecting.with_stem("renamed").unlink()
    replay("--suite", "checks", status=3)
    assert "0 fixed, 1 no longer checked" in command("report", "--against", broken).stdout


def test_a_cases_name_is_pruned_with_its_text(archive, gateway, command, replay):
    traffic.record(archive, [traffic.chat([user("Zebras graze")], upstream=gateway.url)])
    command("suite", "add", "checks")
    replay("--suite", "checks")
    command("prune", "--content", "0.001s")
    assert traces(archive.folder.root, "zebras") == []
    assert replay("--suite", "checks")["models"]["gpt-4o"]["bases"] == {"exact": 1}


def test_forget_reaches_the_suites_that_it_knows_and_those_that_are_named(archive, gateway, command, replay):
    words = {"ann@example.com": "Zebras graze", "bob": "Rockets launch"}
    calls = [
        traffic.chat([user(text)], upstream=gateway.url, meta={"user": name}) for name, text in words.items()
    ]
    traffic.record(archive, calls)
    for folder in ("checks", "moving"):
        command("suite", "add", folder)
    Path("moving").rename("moved")
    replay("--suite", "checks")

    done = command("forget", "--user", "ann@example.com", "--yes")

    assert "1 case of the suite" in done.stdout
    assert re.search("Not reached: the suite .*moving", done.stderr)
    assert (traces(archive.folder.root, "Zebras"), "Zebras" in str(files())) == ([], False)
    command("forget", "--user", "ann@example.com", "--suite", "moved", "--yes")
    assert [text in str(files("moved")) for text in words.values()] == [False, True]


def test_a_folder_named_suites_can_stand_beside_the_archives_files(archive, gateway, command):
    traffic.record(archive, questions(gateway, 1))
    command("suite", "add", "archive/suites/smoke")
    assert len(Suite(Path("archive/suites/smoke")).cases) == 1


def test_a_case_is_no_turn_of_the_conversation_that_it_came_from(archive, gateway, command):
    traffic.record(archive, questions(gateway, 1))
    before = command("show", "c0").stdout
    command("suite", "add", "checks")
    command("replay", "--suite", "checks")
    assert command("show", "c0").stdout == before
    assert archive.query("SELECT calls FROM conversations").rows == [(1,)]


texts = st.text(st.characters(codec="utf-8")) | st.sampled_from(
    ["no", "1e3", "010", "2026-01-01", "a \n b\n\n", "=", "<<"]
)
values = st.recursive(
    texts | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(texts, values, max_size=3), texts)
def test_a_case_is_read_as_it_was_written(body, text):
    case, suite = Case(request=body, reply=SavedReply(text=text)), Suite(Path("checks"))
    suite.add_case("one", case)
    assert suite.cases == {"one": case}
