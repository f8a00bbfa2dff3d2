"""`why` answers for every call of the main thread, and `check`, `show` and the page agree with it."""

import json
import random
from datetime import timedelta
from pathlib import Path

import pytest
from msgspec.structs import replace

from tapeduck.cli.views.tree import tree_document
from tapeduck.config import load_config
from tapeduck.diagnose.explain.asides import asides_of
from tapeduck.diagnose.explain.tree import build_tree
from tapeduck.diagnose.explain.why import fact_pattern, holds, trace_fact
from tapeduck.diagnose.offline import check_calls
from tapeduck.ui.chat import branch_through, turn_views
from tapeduck.wiring import archive_for
from tests.diagnose.chats import PROMPT, Chats
from tests.support.traffic import assistant, record, system, user

META = {"conversation": "c1"}
QUESTIONS = [
    "Good morning, is anyone there?",
    "How long do returns take?",
    "My parcel is number K-4410.",
    "The saddle arrived with a tear.",
    "Which parcel are we talking about?",
    "Never mind, I will phone instead.",
    "Do you sell inner tubes as well?",
    "Please close this ticket now.",
]


def exchange(number, asked=None):
    asked = asked or QUESTIONS[number]
    return [user(asked), assistant(f"Here is answer {number}, to a question that begins with {asked[:2]}.")]


def send(chats, histories, meta=META, **questions):
    """Each history lists the earlier turns that a request holds."""
    for number, history in enumerate(histories):
        turns = [message for at in [*history, number] for message in exchange(at, questions.get(f"q{at}"))]
        chats.send([PROMPT, *turns[:-1]], turns[-1], meta=meta)


def why(run, *arguments, status=0):
    return json.loads(run("why", *arguments, "--format", "json", status=status).stdout)


def test_two_workers_that_each_keep_the_history(archive, chats, run):
    send(chats, [[], [0], [0], [0, 2], [0, 1], [0, 2, 3]])
    record(archive, chats.exchanges)
    trace = why(run, "c1", "K-4410")
    assert (trace["verdict"], trace["cause"], trace["call_id"]) == ("dropped", "bug", chats.ids[4])
    assert [lack["call_id"] for lack in trace["lacking"]] == [chats.ids[4]]
    assert "stale_history" in run("check", status=1).stdout
    assert [why(run, chats.ids[at], "K-4410")["verdict"] for at in (1, 4, 5)] == [
        "never_sent",
        "dropped",
        "present",
    ]


@pytest.mark.parametrize(
    ("fourth", "relation", "found"),
    [
        ("My parcel is number K-4411.", "edit", []),
        (QUESTIONS[2], "regeneration", []),
        (QUESTIONS[3], "lost turn", [(3, "stale_history", "info")]),
    ],
)
def test_a_fork_is_a_regeneration_an_edit_or_a_lost_turn(chats, meta, fourth, relation, found):
    send(chats, [[], [0], [0, 1], [0, 1], [0, 1, 3]], meta, q3=fourth)
    assert build_tree(chats.linked()).turns[3].relation == relation
    assert chats.found() == found


def test_a_second_lost_turn_is_a_bug(chats, meta):
    send(chats, [[], [0], [0, 1], [0, 1], [0, 1, 3], [0, 1, 3]], meta)
    assert chats.found() == [(3, "stale_history", "info"), (5, "stale_history", "error")]


@pytest.mark.parametrize("repeated_at", [None, 4, 5])
def test_a_history_that_is_wiped_once(archive, chats, run, repeated_at):
    again = {f"q{repeated_at}": "As I told you, it is K-4410!"}
    send(chats, [[], [0], [0, 1], [0, 1, 2], [], [4], [4, 5]], **again)
    record(archive, chats.exchanges)
    trace = why(run, "c1", "K-4410")
    assert (trace["verdict"], trace["cause"], trace["call_id"]) == ("dropped", "bug", chats.ids[4])
    assert len(trace["lacking"]) == (1 if repeated_at else 3)
    assert ("It is back" in trace["conclusion"]) == bool(repeated_at)
    assert "goes on without turn 4" in run("show", "c1").stdout


def test_a_call_that_cannot_be_read_is_no_evidence_that_the_fact_was_there(archive, chats, run):
    send(chats, [[], [0], [0, 1], [0, 1, 2], [0, 1, 2, 3]])
    chats.exchanges[3] = replace(chats.exchanges[3], request=b"{broken")
    record(archive, chats.exchanges)
    trace = why(run, "c1", "K-4410", status=3)
    assert (trace["verdict"], trace["call_id"]) == ("unknown", chats.ids[3])


def test_a_redacted_value_is_found_by_its_original(chats, run):
    Path("tapeduck.toml").write_text('[privacy]\nredact = ["emails"]')
    send(chats, [[], [0], [0, 1], [2]], q1="Write to ann@example.com, please.")
    record(archive_for(load_config()), chats.exchanges)
    assert "ann@example.com" not in run("show", "c1").stdout
    assert why(run, "c1", "ann@example.com")["call_id"] == chats.ids[3]
    assert why(run, chats.ids[2], "ann@example.com")["verdict"] == "present"


def test_the_window_that_the_config_declares_is_the_cause(archive, chats, run):
    send(chats, [[], [0], [0, 1], [1, 2], [2, 3], [3, 4]])
    record(archive, chats.exchanges)
    Path("tapeduck.toml").write_text(
        '[check]\nwindows = [{ window = { strategy = "sliding", max_turns = 3 } }]'
    )
    run("check")
    assert why(run, "c1", "K-4410")["cause"] == "window"


@pytest.mark.parametrize("meta_of_writer", [None, META, {"conversation": "jobs"}])
def test_a_summary_that_is_unwrapped_from_json_is_traced_to_its_call(archive, chats, run, meta_of_writer):
    send(chats, [[], [0], [0, 1], [0, 1, 2]])
    summary = "The customer wants to send back a damaged saddle."
    transcript = "\n".join(message["content"] for at in range(3) for message in exchange(at))
    writer = chats.send(
        [system("Sum up."), user(transcript)], json.dumps({"summary": summary}), meta=meta_of_writer
    )
    chats.send(
        [system(f"{PROMPT['content']}\n{summary}"), *exchange(3), user(QUESTIONS[4])], "Eh?", meta=META
    )
    record(archive, chats.exchanges)
    trace = why(run, "c1", "K-4410")
    assert (trace["verdict"], trace["summary_call_id"]) == ("lost_in_summary", writer)


def test_show_gives_json(archive, chats, run):
    send(chats, [[], [0], [1]])
    record(archive, chats.exchanges)
    shown = json.loads(run("show", "c1", "--format", "json").stdout)
    assert [shown["messages"][n]["text"] for n in shown["calls"][2]["lost"]] == [
        m["content"] for m in exchange(0)
    ]
    call = json.loads(run("show", chats.ids[2], "--format", "json").stdout)
    assert (call["turn"], call["messages"][-1]["text"]) == (3, QUESTIONS[2])
    assert [finding["kind"] for finding in call["findings"]] == ["history_clipped"]


def faulty_histories(rng):
    """Each turn continues the one before, but for one or two that lose something."""
    histories = [[]]
    faulty = rng.sample(range(3, len(QUESTIONS)), rng.choice([0, 1, 1, 2]))
    for number in range(1, len(QUESTIONS)):
        whole = [*histories[-1], number - 1]
        losses = [whole[1:], whole[:-1], [], [*whole[:1], *whole[2:]]]
        histories.append(rng.choice(losses) if number in faulty and len(whole) > 2 else whole)
    return histories


def results(chats, own):
    """What every command says of the calls `own`, by their numbers."""
    calls = [call for call in chats.linked() if call.conversation_id == "c1"]
    findings = check_calls(chats.calls())
    tree = build_tree(calls, findings)
    number = {call_id: at for at, call_id in enumerate(own)}
    traces = [trace_fact(tree, [question]) for question in QUESTIONS]
    return tree, {
        "links": [(call.turn, number.get(call.parent_call_id)) for call in calls if call.call_id in own],
        "findings": [(number[f.call_id], f.kind, f.severity) for f in findings if f.call_id in own],
        "why": [
            (trace.verdict, trace.cause, [number[lack.call_id] for lack in trace.lacking]) for trace in traces
        ],
    }


@pytest.mark.parametrize("seed", range(40))
def test_check_why_show_and_the_page_agree_on_what_each_call_lost(chats, seed):
    histories = faulty_histories(random.Random(seed))
    send(chats, histories)
    tree, said = results(chats, chats.ids)
    document = tree_document(tree)
    for fact, (verdict, _, lacking) in enumerate(said["why"]):
        assert lacking == [at for at in range(fact + 1, len(histories)) if fact not in histories[at]]
        assert verdict == ("dropped" if lacking else "present")
    lossy = []
    for at, (shown, history) in enumerate(zip(document["calls"], histories, strict=True)):
        lost = {*histories[at - 1], at - 1} - {*history} if at else set()
        lossy += [at] if lost else []
        [view] = [
            v
            for v in turn_views(tree, {}, branch_through(tree, at, asides_of(tree)))
            if v.turn is tree.turns[at]
        ]
        if shown["skipped_call_id"]:
            assert shown["skipped_call_id"] == view.skipped.call_id == chats.ids[max(lost)]
        else:
            texts = [document["messages"][n]["text"] for n in shown["lost"]]
            assert texts == [message["content"] for turn in sorted(lost) for message in exchange(turn)]
            assert (len(view.turn.dropped), view.skipped) == (len(texts), None)
    reported = sorted({at for at, *_ in said["findings"]})
    # A bug that strikes on the very next turn again is reported once.
    assert set(reported) <= set(lossy)
    assert all(at in reported or at - 1 in reported for at in lossy)


@pytest.mark.parametrize("seed", range(40))
def test_other_conversations_and_side_jobs_in_between_change_no_result(seed):
    rng = random.Random(seed)
    alone, busy = Chats(), Chats()
    send(alone, faulty_histories(rng))
    send(busy, faulty_histories(rng), {"conversation": "c2"})
    send(
        busy, faulty_histories(rng), None, **{f"q{n}": f"{asked[::-1]}" for n, asked in enumerate(QUESTIONS)}
    )
    for number, call in enumerate(alone.exchanges):
        asked, at = QUESTIONS[number], 10 * number
        busy.send(
            [system("Is this safe to answer?"), user(asked)], "safe", at=at - 1, meta=META, model="small"
        )
        if rng.random() < 0.5:
            sent = json.loads(call.request)["messages"][1:]
            busy.send(
                [system("Name the topic."), *sent], f"Topic {number}", at=at + 2, meta=META, model="small"
            )
    # Those two conversations were sent one after the other, so they are spread over the same time.
    for at, call in enumerate(busy.exchanges[: 2 * len(QUESTIONS)]):
        start = alone.exchanges[at % len(QUESTIONS)].started_at
        busy.exchanges[at] = replace(call, started_at=start + timedelta(seconds=rng.uniform(-4, 4)))
    busy.exchanges = sorted([*busy.exchanges, *alone.exchanges], key=lambda call: call.started_at)
    assert results(busy, alone.ids)[1] == results(alone, alone.ids)[1]


@pytest.mark.parametrize(
    ("prompt", "after", "verdict", "severities"),
    [
        ([], "nothing", "unknown", []),
        ([], "the whole history", "dropped", ["error"]),
        ([], "only that turn", "dropped", ["error"]),
        ([system("You handle refunds.")], "nothing", "unknown", []),
        ([system("You handle refunds.")], "the whole history", "dropped", ["info"]),
        ([system("You handle refunds.")], "only that turn", "dropped", ["info"]),
    ],
)
def test_a_turn_that_loses_the_system_prompt_too_is_no_side_call(
    archive, chats, run, prompt, after, verdict, severities
):
    send(chats, [[], [0], [0, 1], [0, 1, 2]])
    bare = chats.send([*prompt, user(QUESTIONS[4])], exchange(4)[1], meta=META)
    older = [PROMPT, *(message for at in range(4) for message in exchange(at))]
    if after != "nothing":
        start = older if after == "the whole history" else prompt
        chats.send([*start, *exchange(4), user(QUESTIONS[5])], "As you wish.", meta=META)
    record(archive, chats.exchanges)
    found = json.loads(run("check", "--format", "json", status=int("error" in severities)).stdout)
    assert [(one["kind"], one["severity"]) for one in found] == [
        ("history_clipped", one) for one in severities
    ]
    trace = why(run, "c1", "K-4410", status=3 if verdict == "unknown" else 0)
    assert (trace["verdict"], trace["call_id"]) == (verdict, bare)


@pytest.mark.parametrize(("other", "found"), [("ann", "history_clipped"), ("bob", "cross_conversation_leak")])
def test_a_users_own_turn_whose_history_was_not_loaded_is_no_leak(chats, other, found):
    meta = {"user": "ann"}
    send(chats, [[], [0], [0, 1], [0, 1, 2]], meta)
    chats.send([PROMPT, user(QUESTIONS[4])], exchange(4)[1], meta={"user": other})
    history = [message for at in range(5) for message in exchange(at)]
    chats.send([PROMPT, *history, user(QUESTIONS[5])], "As you wish.", meta=meta)
    assert chats.found() == [(5, found, "error")]


@pytest.mark.parametrize("form", [None, system, user, assistant])
def test_a_summary_may_replace_every_turn(chats, meta, form):
    send(chats, [[], [0], [0, 1], [0, 1, 2]], meta)
    summary = "The customer wants to send back a damaged saddle."
    transcript = "\n".join(message["content"] for at in range(4) for message in exchange(at))
    writer = chats.send(
        [system("Sum up."), user(transcript)], summary if form else json.dumps({"text": summary}), meta=meta
    )
    start = [PROMPT, form(summary)] if form else [system(f"{PROMPT['content']}\n{summary}")]
    chats.send([*start, user(QUESTIONS[4])], "Eh?", meta=meta)
    trace = trace_fact(build_tree(chats.linked()), ["K-4410"])
    assert (chats.found(), trace.verdict, trace.summary_call_id) == ([], "lost_in_summary", writer)


def test_a_summary_that_is_written_again_may_lose_the_fact_with_no_turn_lost(chats):
    send(chats, [[], [0], [0, 1], [0, 1, 2]])
    transcript = "\n".join(message["content"] for at in range(3) for message in exchange(at))
    history = exchange(3)
    for number, subject in ((4, "the parcel K-4410"), (5, "a parcel of theirs")):
        summary = f"The customer has been asking us about {subject}."
        writer = chats.send([system("Sum up."), user(transcript)], summary, meta=META)
        asked, answer = exchange(number)
        chats.send([system(f"{PROMPT['content']}\n{summary}"), *history, asked], answer, meta=META)
        history += [asked, answer]
    trace = trace_fact(build_tree(chats.linked()), ["K-4410"])
    assert (trace.verdict, trace.summary_call_id) == ("lost_in_summary", writer)


def test_a_title_call_of_an_app_with_no_system_prompt_is_no_restart(chats):
    history = []
    for number in range(4):
        chats.send([*history, user(QUESTIONS[number])], exchange(number)[1], meta=META)
        history += exchange(number)
    chats.send([user(f"Überschrift für: {QUESTIONS[0]}")], "Gruß", meta=META)
    assert (chats.found(), trace_fact(build_tree(chats.linked()), ["K-4410"]).verdict) == ([], "present")


def test_the_model_is_not_blamed_where_only_a_router_has_the_history(chats):
    history = []
    for number in range(6):
        chats.send([system("Pick a department."), *history, user(QUESTIONS[number])], "returns", meta=META)
        chats.send([PROMPT, user(QUESTIONS[number])], exchange(number)[1], meta=META)
        history += exchange(number)
    trace = trace_fact(build_tree(chats.linked()), ["K-4410"])
    assert (trace.verdict, trace.call_id) == ("dropped", chats.ids[7])


def verdict(chats):
    return trace_fact(build_tree(chats.linked()), ["K-4410"]).verdict


@pytest.mark.parametrize(("kept", "expected"), [(2, "dropped"), (99, "present")])
def test_a_bot_that_answers_in_json_is_the_main_thread_and_not_its_router(chats, meta, kept, expected):
    history = []
    for number in range(6):
        asked, answer = exchange(number)
        chats.send([system("Pick a department."), *history, asked], "returns", meta=meta)
        wrapped = json.dumps({"mood": "calm", "answer": answer["content"]})
        chats.send([PROMPT, *history[-kept:], asked], wrapped, meta=meta)
        history += [asked, answer]
    assert [call.turn for call in chats.linked()][1::2] == [1, 2, 3, 4, 5, 6]
    assert (verdict(chats), bool(chats.found())) == (expected, expected == "dropped")


@pytest.mark.parametrize(
    "bare",
    [
        [user(QUESTIONS[6])],
        [user("Thanks. Which parcel was it again?")],
        [system("You handle refunds."), user(QUESTIONS[6])],
        [PROMPT, user("Can you summarize our conversation so far?")],
    ],
)
def test_a_later_good_turn_does_not_clear_one_that_had_no_history(chats, bare):
    thanks = {"q3": "Thanks. The saddle arrived with a tear."}
    send(chats, [[], [0], [0, 1], [0, 1, 2]], **thanks)
    chats.send(bare, "I cannot tell.", meta=META)
    history = [message for at in range(4) for message in exchange(at, thanks.get(f"q{at}"))]
    chats.send([PROMPT, *history, user(QUESTIONS[5])], "As you wish.", meta=META)
    assert verdict(chats) == "unknown"


def test_a_turn_that_failed_does_not_vouch_for_its_fallback(chats):
    send(chats, [[], [0], [0, 1], [0, 1, 2]])
    chats.exchanges[-1] = replace(chats.exchanges[-1], status=500, chunks=(b"{}",))
    chats.send([system("Be brief."), user(QUESTIONS[3])], "Which saddle?", meta=META)
    assert verdict(chats) == "unknown"


@pytest.mark.parametrize(("second", "expected"), [("conv_a", "present"), ("conv_b", "unknown")])
def test_a_providers_conversation_holds_only_its_own_history(chats, second, expected):
    chats.respond(0, QUESTIONS[2], meta=META, conversation="conv_a")
    chats.respond(1, QUESTIONS[3], meta=META, conversation=second)
    assert verdict(chats) == expected


def test_what_the_model_only_thought_was_not_sent(chats):
    asked, answer = exchange(0)
    chats.send([PROMPT, asked], f"<think>It must be K-4410.</think>{answer['content']}", meta=META)
    chats.send([PROMPT, asked, answer, user(QUESTIONS[1])], "A week.", meta=META)
    assert verdict(chats) == "never_sent"


@pytest.mark.parametrize(
    ("fact", "text", "is_held"),
    [
        ("Иван", "Я из Иваново", False),
        ("Иван", "Я ИВАН.", True),
        ("Ana", "Anaïs", False),
        ("東京", "明日は東京へ行く", True),
        ("K-4410", "番号はK-4410です", True),
        ("120", "120,000 or 3.120 or 120.5", False),
        ("120", "$120.00", True),
        ("4410", "[17,4410,4411]", True),
        ("K-4410", json.dumps("Parcels:\nK-4410"), True),
        ("Baker Street", json.dumps("Baker\nStreet"), True),
        ("nancy", r"C:\Users\nancy", True),
        ("Müller", "Mu\u0308ller", True),
    ],
)
def test_a_fact_is_found_only_whole_however_it_is_spelled(fact, text, is_held):
    assert holds(text, fact_pattern([fact])) == is_held
