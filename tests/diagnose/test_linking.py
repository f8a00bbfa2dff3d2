"""Calls become trees, with ids and without."""

from hypothesis import given
from hypothesis import strategies as st

from tapeduck.diagnose.link.align import shared_blocks
from tests.diagnose.chats import PROMPT, last
from tests.diagnose.scripts import as_parts
from tests.support.traffic import assistant, system, user

HI = [PROMPT, user("hi")]
GREETED = [*HI, assistant("Hello!")]


def homes(chats):
    """For each call, the number of the first call in its conversation."""
    ids = [call.conversation_id for call in chats.linked()]
    return [ids.index(one) for one in ids]


def test_turns_count_up_and_say_whether_the_id_was_inferred(chats, meta):
    chats.talk("Ann", 3, meta=meta)
    assert [(call.turn, call.inferred) for call in chats.linked()] == [(n, not meta) for n in (1, 2, 3)]
    assert chats.parents() == [None, 0, 1]


def test_many_who_open_alike_are_kept_apart(chats):
    for _ in range(40):
        chats.send(HI, "Hello!")
    for number in range(40):
        chats.send([*GREETED, user(f"Where is order {number}?")], f"In depot {number}.")
    assert sorted(chats.parents()[40:]) == list(range(40))
    assert chats.found() == []


def test_a_continuation_stays_with_its_user(chats):
    for name in ("ann", "bob"):
        chats.send(HI, "Hello!", meta={"user": name})
    chats.send([*GREETED, user("Help")], "Yes?", meta={"user": "ann"})
    assert chats.parents() == [None, None, 0]


def test_a_retried_opening_is_the_same_turn(chats):
    chats.send(HI, "", status=500)
    chats.send(HI, "Hello!")
    chats.send(HI, "Hello!")
    assert homes(chats) == [0, 0, 2]
    assert [call.turn for call in chats.linked()] == [1, 1, 1]


def test_the_sdk_may_retry_an_opening_that_was_answered(chats):
    chats.send(HI, "Hello!")
    chats.send(HI, "Hello again!", request_headers=(("x-stainless-retry-count", "1"),))
    assert homes(chats) == [0, 0]


def test_edits_and_regenerations_are_branches(chats, meta):
    history = chats.talk("Ann", 12, meta=meta)
    chats.send(history[:-1], "Another answer", meta=meta)
    chats.send([*history[:3], user("A better second question")], "A better answer", meta=meta)
    assert chats.parents()[12:] == [10, 0]
    assert chats.found() == []


def test_a_bot_that_always_says_the_same_is_followed(chats, meta):
    history = [PROMPT]
    for _ in range(20):
        chats.send([*history, user("go on")], "OK", meta=meta)
        history += [user("go on"), assistant("OK")]
    chats.send([*history[:7], user("stop")], "OK", meta=meta)
    assert chats.parents() == [None, *range(19), 2]
    assert chats.found() == []


def test_a_reply_is_known_however_it_is_written_back(chats):
    call = assistant("Let me look.", ("call_1", "find", {"order": 7, "full": True}))
    result = {"role": "tool", "tool_call_id": "call_1", "content": "shipped"}
    forms = [
        [as_parts(call)],
        [call | {"content": None}],
        [assistant("Let me look."), call | {"content": ""}],
    ]
    for number, form in enumerate(forms):
        asked = [PROMPT, user(f"Where is my order, number {number}?")]
        chats.send(asked, call)
        chats.send([*asked, *form, result], "It has shipped.")
    assert chats.parents() == [None, 0, None, 2, None, 4]
    assert chats.found() == []


def test_a_window_and_a_clock_do_not_break_the_thread(chats, meta):
    def build(history):
        return [system(f"It is 12:{len(history):02}. Help."), *history[1:][-3:]]

    chats.talk("Ann", 8, build=build, meta=meta | {"window": {"strategy": "sliding", "max_messages": 3}})
    assert chats.parents() == [None, *range(7)]
    assert chats.found() == []


def test_a_summary_that_replaces_everything_is_followed(chats, meta):
    history = chats.talk("Ann", 3, meta=meta)
    summary = "Ann asked three questions about an order, and each of them was answered."
    chats.send([*history, user("Summarise.")], summary, meta=meta | {"purpose": "summary"})
    chats.talk("Ann again", 2, history=[PROMPT, system(f"So far: {summary}")], meta=meta)
    assert chats.parents() == [None, 0, 1, 2, 2, 4]
    assert [call.turn for call in chats.linked()] == [1, 2, 3, None, 4, 5]
    assert chats.found() == []


def test_named_conversations_never_merge(chats):
    history = chats.talk("Ann", 2, meta={"conversation": "a"})
    chats.talk("Ann", 1, history=history, build=last(99), meta={"conversation": "b"})
    assert homes(chats) == [0, 0, 2]


def test_responses_follow_the_previous_response(chats):
    chats.respond(1, "hi")
    chats.respond(2, "hi")
    chats.respond(3, "more", previous_response_id="resp_1")
    chats.respond(4, "more", previous_response_id="resp_3")
    chats.respond(5, "other", previous_response_id="resp_3")
    chats.respond(6, "more", previous_response_id="resp_unrecorded")
    assert chats.parents() == [None, None, 0, 2, 2, None]
    assert chats.found() == []


def test_responses_follow_a_conversation_that_the_provider_holds(chats):
    for number in range(3):
        chats.respond(number, "yes", conversation="conv_1")
    assert chats.parents() == [None, 0, 1]
    assert chats.found() == []


def test_replies_may_come_back_as_references(chats):
    items = []
    for number in range(3):
        items.append(user(f"Question {number}, about an order"))
        chats.respond(number, list(items))
        items.append({"type": "item_reference", "id": f"msg_{number}"})
    assert chats.parents() == [None, 0, 1]
    assert chats.found() == []


@given(st.lists(st.sampled_from("abcd"), max_size=12), st.lists(st.sampled_from("abcd"), max_size=12))
def test_shared_blocks_are_equal_and_in_order(old, new):
    old_end = new_end = 0
    for a, b, size in shared_blocks(old, new):
        assert (a >= old_end, b >= new_end, len(old[a : a + size])) == (True, True, size)
        assert old[a : a + size] == new[b : b + size]
        old_end, new_end = a + size, b + size
    assert bool(old_end) == bool(set(old) & set(new))
