"""Apps that retrieve context, pin an opening, apologise for errors, or speak Chinese."""

from itertools import count

import pytest

from tests.diagnose.chats import PROMPT, last
from tests.diagnose.test_tracing import META, opened, why
from tests.support.traffic import assistant, completion, exchange, system, user

LENGTHS = (40, 70, 50, 60, 65, 45, 68, 55, 62, 48)
HOUR = 3600


def retrieving(build=list):
    """Puts other passages into the system prompt of each request."""
    numbers = count()

    def request(history):
        number = next(numbers)
        passages = f" Passage {number}." + " text" * LENGTHS[number % len(LENGTHS)]
        return [system(PROMPT["content"] + passages), *build(history)[1:]]

    return request


def loud(chats):
    return [(at, kind) for at, kind, severity in chats.found() if severity != "info"]


def test_retrieved_context_is_not_taken_for_a_summary(chats):
    chats.talk("Ann", 8, build=retrieving(last(7)), meta=META)
    assert loud(chats) == [(4, "history_clipped")]
    assert (why(chats, "Question 1").verdict, why(chats, "Question 1").cause) == ("dropped", "bug")


def test_a_summary_is_seen_beside_retrieved_context(chats):
    build = retrieving()
    history = chats.talk("Ann", 4, build=build, meta=META)
    request = build([PROMPT, *history[-2:], user("And then?")])
    request[0] = system(request[0]["content"] + " Summary: an order.")
    chats.send(request, "Then it ships.", meta=META)
    assert loud(chats) == []
    assert why(chats, "Question 1").verdict == "lost_in_summary"


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda history: history[:3] + history[5:], "message_dropped"),
        (lambda history: history + history[-2:], "message_duplicated"),
        (lambda history: [*history[:-1], assistant("You get a full refund.")], "history_rewritten"),
    ],
)
def test_a_varying_prompt_does_not_make_a_turn_a_side_call(chats, meta, spoil, kind):
    build = retrieving()
    history = chats.talk("Ann", 5, build=build, meta=meta)
    chats.send(build([*spoil(history), user("Is that all there is to it?")]), "That is all.", meta=meta)
    assert loud(chats) == [(5, kind)]


def test_a_race_is_seen_under_a_varying_prompt(chats, meta):
    build = retrieving()
    history = chats.talk("Ann", 4, build=build, meta=meta)
    chats.send(build([*history, user("From the other tab")]), "Noted.", duration_ms=15_000.0, meta=meta)
    chats.talk("Ann", 3, build=build, history=history, meta=meta)
    assert [kind for _, kind in loud(chats)] == ["lost_update"]


def test_a_job_with_a_short_prompt_is_a_side_call_under_a_varying_prompt(chats, meta):
    history = chats.talk("Ann", 4, build=retrieving(), meta=meta)
    chats.send([system("Make it a search query."), *history[-4:], user("And then?")], "order", meta=meta)
    assert loud(chats) == []


def test_context_that_sometimes_stands_before_the_prompt_is_no_lost_prompt(chats, meta):
    def build(history):
        return [system(f"Passage {len(history)}." + " text" * 20), *history] if len(history) % 4 else history

    chats.talk("Ann", 7, build=build, meta=meta)
    assert loud(chats) == []


@pytest.mark.parametrize(
    ("pinned", "window", "expected"),
    [
        (1, {"strategy": "sliding"}, []),
        (4, {"strategy": "truncate", "max_messages": 10}, []),
        (4, {"strategy": "truncate", "max_messages": 30}, [(5, "message_dropped")]),
        (4, {"strategy": "full"}, [(5, "message_dropped")]),
    ],
)
def test_a_declared_window_may_keep_the_opening(chats, pinned, window, expected):
    def build(history):
        return history[: 1 + pinned] + history[1 + pinned :][-5:]

    chats.talk("Ann", 8, build=build, meta=META | {"window": window})
    assert loud(chats) == expected


def test_the_same_apology_for_two_failures_is_no_copy(chats, meta):
    history = chats.talk("Ann", 2, meta=meta)
    for question in ("Can you look it up?", "Can you send it again?"):
        history += [user(question)]
        chats.send(history, "", status=500, meta=meta)
        history = chats.talk("Ann", 2, history=[*history, assistant("Sorry, that went wrong.")], meta=meta)
    assert loud(chats) == []


def test_a_greeting_that_comes_with_a_leak_is_no_copy(chats):
    ann, bob = ({"conversation": name, "user": name} for name in ("Ann", "Bob"))
    greeted = [PROMPT, user("hi"), assistant("Hello!")]
    for meta in (ann, bob):
        chats.send(greeted[:2], "Hello!", meta=meta)
    other = chats.talk("Bob", 2, history=greeted, meta=bob)
    own = chats.talk("Ann", 2, history=greeted, meta=ann)
    chats.talk("Ann", 2, history=other + own[1:], meta=ann)
    assert loud(chats) == [(6, "cross_conversation_leak")]


def test_a_short_message_does_not_split_a_run_of_copies(chats, meta):
    history = [PROMPT]
    for number, text in enumerate(["Where is my parcel now?", "ok", "And when will it come?"]):
        chats.send([*history, user(text), user(text)], f"Answer {number}, about the parcel", meta=meta)
        history += [user(text), assistant(f"Answer {number}, about the parcel")]
    assert loud(chats) == [(0, "message_duplicated")]


@pytest.mark.parametrize(("text", "severity"), [("好的", "info"), ("我的订单什么时候到", "error")])
def test_a_chinese_sentence_is_no_interjection(chats, meta, text, severity):
    chats.send([*chats.talk("Ann", 2, meta=meta), user(text), user(text)], "明天。", meta=meta)
    assert chats.found() == [(2, "message_duplicated", severity)]


def test_a_summary_from_an_unmarked_call_is_no_leak(chats):
    history = chats.talk("Ann", 3)
    note = "Ann asked three questions about an order."
    chats.send([system("Condense this."), user(str(history))], note)
    chats.talk("Ann again", 2, history=[PROMPT, assistant(note), *history[-2:]])
    assert loud(chats) == []


def test_a_bare_call_on_the_older_turns_has_not_lost_the_prompt(chats, meta):
    history = chats.talk("Ann", 5, meta=meta)
    chats.send([*history[1:7], user("Distill these messages.")], "An order.", meta=meta)
    assert loud(chats) == []


def test_a_chore_after_each_turn_is_known_by_its_repeats(chats):
    history = None
    for number in range(4):
        history = chats.talk("Ann", 1, history=history, meta=META)
        chats.send(
            [*history[1:][-4:], user("Suggest three things to ask next.")], f"Idea {number}", meta=META
        )
    assert loud(chats) == []


@pytest.mark.parametrize(("meta", "expected"), [({}, []), (META, [(3, "history_clipped")])])
def test_the_end_of_an_old_conversation_may_be_recalled_in_a_new_one(chats, meta, expected):
    history = chats.talk("Ann", 3, meta=meta)
    chats.send([PROMPT, *history[-4:], user("A new matter today.")], "Go on.", at=24 * HOUR, meta=meta)
    assert loud(chats) == expected


def test_a_history_that_stops_growing_is_noted_once(chats):
    chats.talk("Ann", 7, build=lambda history: history[:-1][:5] + history[-1:], meta=META)
    assert chats.found() == [(4, "stale_history", "info")]
    assert why(chats, "Question 3").finding.kind == "stale_history"


def test_why_names_a_history_that_is_never_loaded(chats):
    chats.talk("Ann", 4, history=opened(chats), build=last(1), meta=META)
    assert why(chats).finding.kind == "history_clipped"


def test_why_names_a_revision_that_went_back_several_turns(chats):
    def meta(number):
        return META | {"assembly": {"revision": number}}

    start = chats.talk("Ann", 2, meta=meta)
    chats.talk("Ann", 3, history=start, meta=meta)
    chats.talk("Ann again", 2, history=start, meta=meta)
    trace = why(chats, "Question 3 from Ann,")
    assert (trace.cause, trace.finding.kind) == ("bug", "stale_history")


@pytest.mark.parametrize("is_retrieved", [True, False])
def test_a_lost_prompt_is_seen_though_other_system_messages_stay(chats, meta, is_retrieved):
    def build(history):
        note = system(f"Context {len(history) * is_retrieved}, about the customer.")
        whole = [*history[:-1], note, history[-1]] if is_retrieved else [PROMPT, note, *history[1:]]
        return whole[len(history) > 6 :]

    chats.talk("Ann", 6, build=build, meta=meta)
    assert loud(chats) == [(3, "system_prompt_dropped")]


def test_a_draft_and_its_correction_may_be_left_out(chats, meta):
    history = [*chats.talk("Ann", 2, meta=meta), user("List my orders, please.")]
    chats.send(history, "A list that is not valid", meta=meta)
    again = [assistant("A list that is not valid"), user("That is not valid. Try again.")]
    chats.send(history + again, "A list that is valid", meta=meta)
    chats.talk("Ann again", 2, history=[*history, assistant("A list that is valid")], meta=meta)
    assert loud(chats) == []


def test_a_greeting_on_each_return_is_no_fault(chats, meta):
    history = chats.talk("Ann", 2, meta=meta)
    for _ in range(2):
        history = chats.talk("Ann", 2, history=[*history, assistant("Welcome back!")], meta=meta)
    assert loud(chats) == []


def test_one_wrong_text_in_place_of_every_reply_is_one_fault(chats, meta):
    history = chats.talk("Ann", 3, meta=meta)
    for _ in range(3):
        history = chats.talk("Ann", 1, history=[*history[:-1], assistant("[object Object]")], meta=meta)
    assert loud(chats) == [(3, "history_rewritten")]


def test_the_text_of_a_json_reply_may_stand_for_it(chats):
    history = [PROMPT]
    for number in range(3):
        history.append(user(f"Question {number}"))
        request = {"model": "gpt-4o", "messages": history, "response_format": {"type": "json_object"}}
        chats.exchanges.append(exchange(request, completion(f'{{"answer": "Answer {number}"}}'), meta=META))
        history.append(assistant(f"Answer {number}"))
    assert loud(chats) == []
