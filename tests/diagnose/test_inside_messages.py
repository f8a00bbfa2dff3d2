"""Histories in templates, side calls, leaks inside a message, amnesia, and faults of tools and prompts."""

import json
from pathlib import Path

import pytest

from benchmarks import framework_accuracy
from tapeduck.diagnose.link.node import Quotable
from tapeduck.diagnose.offline import check_calls
from tapeduck.store.decoder import Decoder
from tapeduck.store.upkeep.forget import Subject, plan
from tapeduck.wire.passages import passages_of
from tests.support import corpus, traffic
from tests.support.traffic import assistant, chat, record, system, user

SHOP = system("You are the help desk of a bicycle shop. Answer briefly.")
TURNS = [
    (f"Do you stock the {part} for a touring bike?", f"Yes, we keep the {part} on shelf {n} of the workshop.")
    for n, part in enumerate(
        ["rear rack", "dynamo lamp", "leather saddle", "mudguard set", "brass bell", "chain"]
    )
]
ADDRESS = "Please deliver it to 14 Weaver Street in Stroud."


def found(exchanges, *severities):
    findings = check_calls(map(Decoder().decode, exchanges))
    return [
        (one.kind, one.severity) for one in findings if one.severity in (severities or ("error", "warning"))
    ]


def listed(turns):
    return [message for asked, said in turns for message in (user(asked), assistant(said))]


def flat(keep, **fields):
    """`keep` gives the turns that the request of a turn quotes."""
    calls = []
    for at, (asked, said) in enumerate(TURNS):
        lines = "".join(f"Kunde: {q}\nBot: {a}\n" for q, a in keep(TURNS[:at]))
        calls.append(
            chat([user(f"Antworte als Bot eines Ladens.\n{lines}Kunde: {asked}\nBot:")], said, **fields)
        )
    return calls


def conversation(keep=lambda turns: turns, **fields):
    return [chat([SHOP, *listed(keep(TURNS[:at])), user(q)], a, **fields) for at, (q, a) in enumerate(TURNS)]


def result(text, call_id="t"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def call(**arguments):
    return assistant(None, ("t", "find", arguments))


@pytest.mark.parametrize(
    ("name", "tier"), [("frameworks", "full"), ("frameworks", "metadata"), ("agents", "full")]
)
def test_the_figures_on_real_frameworks_hold(name, tier):
    passed, _ = framework_accuracy.score(corpus.read(f"{name}.jsonl.gz"), tier, print)
    targets = framework_accuracy.TARGETS[name]
    assert {measure: min(passed[measure], target) for measure, target in targets.items()} == targets


@pytest.mark.parametrize(
    "wrap", [json.dumps, lambda text: f"<m>{text}</m>", lambda text: f"- User: {text}", repr]
)
def test_a_text_keeps_its_passages_however_it_is_wrapped(wrap):
    text = "Zoë's order is late.\nIt's due on 3 May, isn't it?"
    assert Quotable.of(passages_of(text)).places_in(passages_of(wrap(text)))


@pytest.mark.parametrize(
    ("keep", "kinds"),
    [
        (lambda turns: turns, []),
        (lambda turns: turns[-2:], ["history_clipped"]),
        (lambda turns: turns[:1] + turns[2:] if len(turns) > 3 else turns, ["message_dropped"]),
        (lambda turns: turns + turns[-1:] if len(turns) > 2 else turns, ["message_duplicated"]),
        (lambda turns: [turns[1], turns[0], *turns[2:]] if len(turns) > 3 else turns, ["history_reordered"]),
    ],
)
def test_a_flattened_history_gets_the_checks_of_a_list(keep, kinds):
    assert [kind for kind, _ in found(flat(keep))] == kinds


@pytest.mark.parametrize("tier", ["full", "metadata"])
def test_side_calls_join_their_conversation_and_stay_there(archive, run, tier):
    title = [system("Name this chat."), user(" / ".join(f'"{text}"' for turn in TURNS[:2] for text in turn))]
    asked = [SHOP, *listed(TURNS[:2]), user(TURNS[2][0])]
    task = "Look up the stock of leather saddles"
    expert = [system("You are the stock clerk."), user(task)]
    calls = [
        *conversation(tier=tier)[:2],
        chat(title, "Touring parts", tier=tier),
        chat(asked, call(task=task), tier=tier),
        chat(expert, call(shelf=2), tier=tier),
        chat([*expert, call(shelf=2), result("3 left")], "There are three left.", tier=tier),
        chat([*asked, call(task=task), result("There are three left.")], TURNS[2][1], tier=tier),
    ]
    ids = record(archive, calls)
    for flags in ([], ["--relink"]):
        assert "No findings in 7 calls" in run("check", *flags).stdout
        rows = archive.query("SELECT turn, caller_call_id FROM calls ORDER BY started_at").rows
        assert rows == [
            (1, None),
            (2, None),
            (None, ids[1]),
            (3, None),
            (None, ids[3]),
            (None, None),
            (4, None),
        ]
        assert archive.query("SELECT calls, turns, branches FROM conversations").rows == [(7, 4, 1)]


def remembering(name, memory):
    prompt = system(f"{SHOP['content']}\nWhat you know:\n- {memory}")
    return chat([prompt, user(f"Hello, I am {name}.")], f"Hello {name}.", meta={"user": name})


def test_a_leak_into_a_prompt_names_its_source_and_everyone_who_was_sent_it(archive, run):
    said = chat([SHOP, user(f"My bell broke. {ADDRESS}")], "Will do.", meta={"user": "ann"})
    ids = record(archive, [said, *(remembering(name, ADDRESS) for name in ("ann", "bob", "cy"))])
    assert f"in call {ids[0][-12:]} was sent to bob, cy." in run("check", status=1).stdout
    assert sorted(leak.user_id for leak in plan(archive, Subject(user="ann")).leaks) == ["bob", "cy"]


def test_a_document_that_a_reply_quotes_is_no_leak():
    rule = "Bicycles can be returned within 30 days of delivery."
    first = chat([system(f"Rules:\n{rule}"), user("Can I return it?")], f"Yes. {rule}", meta={"user": "ann"})
    assert found([first, remembering("bob", rule)]) == []


@pytest.mark.parametrize(
    "keep",
    [
        lambda turns: [],
        lambda turns: turns[len(turns) % 2 :: 2],
        lambda turns: turns[3:] if len(turns) >= 3 else turns,
    ],
    ids=["never loaded", "two pods", "restart"],
)
def test_amnesia_is_an_error(keep):
    kinds = found(conversation(keep, meta={"conversation": "c"}))
    assert kinds[0] in [("history_clipped", "error"), ("stale_history", "error")]


def test_an_edit_of_the_first_message_is_no_amnesia():
    named = {"meta": {"conversation": "c"}}
    edited = chat([SHOP, user(TURNS[0][0].replace("rear", "front"))], "We do.", **named)
    assert found([*conversation(**named), edited]) == []


def tool_turns(*results):
    history, calls = [SHOP, user("Where is my order?")], []
    for text in results:
        calls.append(chat(history, call(order=7)))
        history = [*history, call(order=7), result(text)]
    return [*calls, chat(history, "It is on its way.")]


@pytest.mark.parametrize(
    ("results", "kinds"),
    [
        (["[object Object]"], ["tool_result_broken"]),
        (["<Order object at 0x7f3a2c>"], ["tool_result_broken"]),
        (["[]"] * 8, ["tool_loop"]),
        ([f"{done}% done" for done in range(0, 80, 10)], []),
    ],
)
def test_faults_of_a_tool_loop(results, kinds):
    assert [kind for kind, _ in found(tool_turns(*results))] == kinds


@pytest.mark.parametrize(
    ("stored", "kinds"), [(json.dumps('{"a": 1}'), ["tool_result_broken"]), ("[cleared]", [])]
)
def test_an_old_result_may_be_cleared_but_not_mangled(stored, kinds):
    later = [SHOP, user("Where is my order?"), call(order=7), result(stored), assistant("It is on its way.")]
    assert [kind for kind, _ in found([*tool_turns('{"a": 1}'), chat([*later, user("Thank you.")])])] == kinds


def test_a_stripped_tool_call_is_no_race():
    remark = "I will look that up."
    made = assistant(remark, ("t", "find", {"order": 7}))
    calls = [chat([SHOP, user("Where is my order?"), *[assistant(remark)] * n], made) for n in range(4)]
    assert found(calls) == [("tool_pairing", "error")]


def test_reasoning_that_the_provider_needs_back():
    asked = [SHOP, user("Where is my order?")]
    refusal = {"error": {"message": "reasoning_content must be passed back"}}
    second = {"model": "gpt-4o", "messages": [*asked, call(order=7), result("shipped")]}
    calls = [
        chat(asked, call(order=7) | {"reasoning_content": "Look it up."}),
        traffic.exchange(second, refusal, status=400),
    ]
    assert found(calls) == [("reasoning_dropped", "error")]


@pytest.mark.parametrize(
    ("prompt", "is_unfilled"),
    [
        ("You help {customer_name} with orders.", True),
        ("Today is {{ date }}.", True),
        ("The plan is: undefined", True),
        ('Reply as {"answer": 1}, and call GET /orders/{id} or `f({x})`.', False),
        ("Use the format Dear {name}.", False),
    ],
)
def test_an_unfilled_template(prompt, is_unfilled):
    assert found([chat([system(prompt), user("Hi")])]) == [("template_unfilled", "warning")] * is_unfilled


def test_a_prompt_that_repeats_more_of_itself_and_a_reply_in_two_forms():
    extra = "\nAlways offer the customer a service plan."
    piling = [
        chat([system(SHOP["content"] + extra * (at + 1)), *listed(TURNS[:at]), user(q)], a)
        for at, (q, a) in enumerate(TURNS)
    ]
    twice = [SHOP, *listed(TURNS[:1]), assistant(json.dumps({"text": TURNS[0][1]})), user(TURNS[1][0])]
    assert found(piling) == found([*conversation()[:1], chat(twice)]) == [("message_duplicated", "error")]


def test_turns_that_no_summary_call_was_sent():
    def after(summarised):
        summary = "The customer is fitting out a touring bike with several parts."
        text = "\n".join(f"{q}\n{a}" for q, a in summarised)
        history = [SHOP, user(f"So far: {summary}"), *listed(TURNS[5:]), user("And a pump?")]
        return found([*conversation(), chat([system("Sum up."), user(text)], summary), chat(history)])

    assert (after(TURNS[:5]), after(TURNS[:3])) == ([], [("message_dropped", "error")])


def test_a_lost_cache_says_whose_doing_it_was_and_what_it_cost():
    def details(*cached, efforts=("low",) * 3):
        calls = []
        for at, tokens in enumerate(cached):
            usage = {
                "prompt_tokens": 4000 + at,
                "completion_tokens": 5,
                "prompt_tokens_details": {"cached_tokens": tokens},
            }
            request = {
                "model": "gpt-5",
                "reasoning_effort": efforts[at],
                "messages": [SHOP, *listed(TURNS[:at]), user(TURNS[at][0])],
            }
            calls.append(
                Decoder().decode(traffic.exchange(request, traffic.completion(TURNS[at][1], "gpt-5", usage)))
            )
        return " ".join(one.detail for one in check_calls(calls))

    assert details(0, 3968, 3968) == ""
    assert "cost $0.0045 more. That is the provider's miss" in details(0, 3968, 0)
    assert "reasoning effort" in details(0, 3968, 0, efforts=("low", "low", "high"))


def test_the_line_that_check_prints_declares_the_window(archive, run):
    record(archive, conversation(lambda turns: turns[-2:], upstream="http://a.example/v1"))
    line = next(line for line in run("check", status=1).stdout.splitlines() if line.startswith("windows = "))
    assert "max_turns = 3" in line
    Path("config.toml").write_text(f"[check]\n{line}")
    assert "No user id in 6 calls" in run("check").stdout
    Path("config.toml").write_text(f"[check]\n{line.replace('a.example', 'b.example')}")
    run("check", status=1)


def test_with_nothing_to_check_the_result_is_no_pass(archive, run):
    record(archive, [traffic.exchange(b"{broken", b"{}")])
    assert "1 call that could not be decoded" in run("check", status=3).stdout


def test_why_names_a_loss_that_the_user_made_good(archive, run):
    turns = [("My order is J-1234.", "Noted."), *TURNS[:3], ("Again: it is J-1234.", "Found it.")]
    calls = [
        chat([SHOP, *listed(turns[:at][-2:]), user(q)], a, meta={"conversation": "c1"})
        for at, (q, a) in enumerate(turns)
    ]
    record(archive, calls)
    assert "Dropped at turn 4" in run("why", "c1", "J-1234").stdout
    assert "Never sent" in run("why", "c1", "J-123").stdout


def retrieving(keep, reply=None):
    """The system prompt has a head, and then retrieved text of a very different length on each turn."""
    calls, head = [], "Answer from the notes below. If they do not tell, say:\nI do not know.\nNotes:\n"
    for at, (asked, said) in enumerate(TURNS):
        notes = " ".join(f"Note {at}{n} is about the workshop." for n in range(1 + 5 * (at % 3)))
        messages = [system(head + notes), *listed(keep(TURNS[:at])), user(asked)]
        calls.append(chat(messages, reply or said, meta={"conversation": "c"}))
    return calls


@pytest.mark.parametrize(
    "reply", [None, "I do not know."], ids=["own replies", "a reply that the prompt dictates"]
)
def test_amnesia_is_an_error_under_a_prompt_that_varies(reply):
    assert found(retrieving(lambda turns: [], reply)) == [("history_clipped", "error")]


def test_a_prompt_that_varies_is_shown_as_replaced_and_not_as_lost(archive, run):
    record(archive, retrieving(lambda turns: turns))
    shown = run("show", "c").stdout
    assert shown.count("- replaced 1 message") == len(TURNS) - 1
    assert "lost" not in shown
    run("check", status=0)


def test_what_two_users_type_before_the_apps_reminder_is_no_leak():
    typed, reminder = user(f"My bell broke. {ADDRESS}"), user("Remember to be brief.")
    opening = [SHOP, user("Hello.")]
    calls = [
        chat([SHOP, typed], "Will do.", meta={"user": "ann"}),
        chat([*opening, reminder], "Hello, Bob.", meta={"user": "bob"}),
        chat([*opening, assistant("Hello, Bob."), typed, reminder], "Noted.", meta={"user": "bob"}),
        chat([SHOP, typed, reminder], "On its way.", meta={"user": "cy"}),
        chat([SHOP, user(f"A pedal has come off. {ADDRESS}"), reminder], "Sorry.", meta={"user": "di"}),
    ]
    assert found(calls) == []


def test_a_second_request_with_no_question_is_not_taken_for_a_flattened_history():
    (asked, said), meta = TURNS[0], {"conversation": "c"}
    calls = [chat([SHOP, user(asked)], said, meta=meta), chat([SHOP, *listed(TURNS[:1])], "Eh?", meta=meta)]
    assert found(calls) == [("role_sequence", "warning")]
