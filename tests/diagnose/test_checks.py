"""Each fault is named once, at its start, and as gravely as the traffic allows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tapeduck.config import load_config
from tapeduck.diagnose.offline import check_calls, review_calls
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.errors import UsageError
from tapeduck.store.pricing import Pricing
from tapeduck.store.privacy.tiers import metadata_only
from tapeduck.store.settings import ModelFacts
from tests.diagnose.chats import PROMPT, Chats, last
from tests.support.traffic import assistant, system, user


def test_a_limit_is_reported_once_with_the_version_that_brought_it(chats, meta):
    chats.talk("Ann", 8, build=last(6), meta=lambda n: meta | {"code_version": "v1" if n < 4 else "v2"})
    (finding,) = check_calls(chats.calls())
    assert (finding.kind, finding.severity, finding.code_version) == ("history_clipped", "error", "v2")
    assert (finding.call_id, finding.related_call_id) == (chats.ids[3], chats.ids[2])
    assert "from v1" in finding.detail


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({"strategy": "sliding", "max_messages": 5}, []),
        ({"strategy": "sliding", "max_messages": 6}, []),
        ({"strategy": "sliding", "max_messages": 20}, [(3, "history_clipped", "error")]),
        ({"strategy": "truncate", "max_tokens": 80}, []),
        ({"strategy": "truncate", "max_tokens": 8000}, [(3, "history_clipped", "error")]),
        ({"strategy": "summary"}, [(3, "history_clipped", "warning")]),
        ({"strategy": "full"}, [(3, "history_clipped", "error")]),
        ({"max_messages": "five", "strategy": 7}, [(3, "history_clipped", "error")]),
    ],
)
def test_a_clip_is_judged_by_the_declared_window(chats, window, expected):
    chats.talk("Ann", 6, build=last(5), meta={"window": window})
    assert chats.found() == expected


def test_a_history_that_is_never_loaded_is_an_edit_only_at_first(chats):
    chats.talk("Ann", 4, build=last(1), meta={"conversation": "a"})
    chats.talk("Bob", 4, build=last(1), meta={"conversation": "b", "window": {"branching": False}})
    assert chats.found() == [
        (1, "history_clipped", "info"),
        (3, "history_clipped", "error"),
        (5, "history_clipped", "error"),
    ]


def test_a_retry_that_appends_again_points_to_the_failed_try(chats, meta):
    history = [*chats.talk("Ann", 2, meta=meta), user("yes")]
    failed = chats.send(history, "", status=503, meta=meta)
    chats.send([*history, user("yes")], "Done, as you asked.", meta=meta)
    chats.talk("Ann", 2, history=[*history, user("yes"), assistant("Done, as you asked.")], meta=meta)
    (finding,) = check_calls(chats.calls())
    assert (finding.kind, finding.severity, finding.related_call_id) == (
        "message_duplicated",
        "error",
        failed,
    )


def test_a_user_may_say_yes_twice(chats, meta):
    history = chats.talk("Ann", 1, meta=meta)
    chats.send([*history, user("yes")], "Are you sure?", meta=meta)
    chats.send([*history, user("yes"), assistant("Are you sure?"), user("yes")], "Done.", meta=meta)
    assert chats.found() == []


def test_a_bug_that_strikes_on_every_turn_is_one_finding(chats, meta):
    chats.talk("Ann", 6, build=lambda history: [*history, history[-1]], meta=meta)
    assert chats.found() == [(0, "message_duplicated", "error")]


def test_the_same_kind_is_reported_again_for_another_message_later(chats, meta):
    history = chats.talk("Ann", 3, meta=meta)
    history = chats.talk("Ann", 3, history=history[:2] + history[3:], meta=meta)
    chats.talk("Ann", 1, history=history[:5] + history[6:], meta=meta)
    assert chats.found() == [(3, "message_dropped", "error"), (6, "message_dropped", "error")]


def test_retries_of_a_faulty_request_add_nothing(chats, meta):
    history = chats.talk("Ann", 3, meta=meta)
    for status in (500, 500, 200):
        chats.send([*history[1:], user("And now?")], "Fine.", status=status, meta=meta)
    assert chats.found() == [(3, "system_prompt_dropped", "error")]


def test_a_history_loaded_by_user_is_a_leak(chats):
    first, second = ({"conversation": name, "user": "ann"} for name in "ab")
    history = chats.talk("Ann at work", 2, meta=first)
    history = chats.talk("Ann at home", 1, history=history, meta=second)
    chats.talk("Ann at work", 1, history=history, meta=first)
    # The first could be memory. The second was said while the conversation was going on.
    assert chats.found() == [
        (2, "cross_conversation_leak", "info"),
        (3, "cross_conversation_leak", "warning"),
    ]


def test_a_history_that_users_share_is_an_error_that_quotes_nothing(chats):
    history = chats.talk("Ann", 1, meta={"conversation": "a", "user": "ann"})
    chats.talk("Bob", 3, history=history, meta={"conversation": "b", "user": "bob"})
    (finding,) = check_calls(chats.calls())
    assert (finding.kind, finding.severity) == ("cross_conversation_leak", "error")
    assert (finding.call_id, finding.related_call_id) == (chats.ids[1], chats.ids[0])
    assert "ann" not in finding.detail.lower()


def race(chats, meta):
    history = chats.talk("Ann", 2, meta=meta)
    tabs = [[user(f"A question in tab {name}"), assistant(f"An answer in tab {name}")] for name in "AB"]
    for number, (question, answer) in enumerate(tabs):
        chats.send([*history, question], answer, at=15 + number / 10, duration_ms=1000.0, meta=meta)
    return history, *tabs


@pytest.mark.parametrize("winner", [0, 1])
def test_two_tabs_lose_an_update_whichever_wins(chats, meta, winner):
    history, *tabs = race(chats, meta)
    chats.talk("Ann", 2, history=history + tabs[winner], meta=meta)
    assert chats.found() == [(3, "lost_update", "info"), (4, "lost_update", "error")]
    assert check_calls(chats.calls())[1].related_call_id == chats.ids[3 - winner]


def test_two_tabs_that_are_both_kept_lose_nothing(chats, meta):
    history, a, b = race(chats, meta)
    chats.talk("Ann", 2, history=history + a + b, meta=meta)
    assert chats.found() == [(3, "lost_update", "info")]


def test_two_tabs_may_put_a_reply_under_the_wrong_question(chats, meta):
    history, a, b = race(chats, meta)
    chats.talk("Ann", 2, history=[*history, a[0], b[0], a[1], b[1]], meta=meta)
    assert chats.found()[1:] == [(4, "history_reordered", "warning")]


def test_a_slow_tab_is_missed_by_turns_that_overtake_it(chats, meta):
    history = chats.talk("Ann", 1, meta=meta)
    slow = chats.send([*history, user("A slow question")], "A slow answer", duration_ms=25_000.0, meta=meta)
    chats.talk("Ann", 4, history=history, meta=meta)
    errors = [finding for finding in check_calls(chats.calls()) if finding.severity == "error"]
    assert [(f.kind, slow in (f.call_id, f.related_call_id)) for f in errors] == [("lost_update", True)]


def test_instructions_are_not_inherited_but_a_system_message_is(chats):
    chats.respond(1, "hi", instructions="Be brief.")
    chats.respond(2, "more", previous_response_id="resp_1")
    chats.respond(3, [system("Be brief."), user("hi")])
    chats.respond(4, "more", previous_response_id="resp_3")
    assert chats.found() == [(1, "system_prompt_dropped", "error")]


def test_a_chained_request_must_answer_its_calls_and_not_repeat_the_history(chats):
    call = {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"}
    chats.respond(1, "hi", output=[call])
    chats.respond(
        2, [{"type": "function_call_output", "call_id": "c", "output": "7"}], previous_response_id="resp_1"
    )
    chats.respond(3, "never mind", previous_response_id="resp_1")
    chats.respond(4, [user("hi"), assistant("Answer 2"), user("more")], previous_response_id="resp_2")
    assert chats.found() == [(2, "tool_pairing", "error"), (3, "message_duplicated", "error")]


def test_a_title_call_is_cleared_once_the_conversation_passes_it_by(chats, meta):
    history = chats.talk("Ann", 2, meta=meta)
    chats.send([*history[1:], user("Give this a title.")], "An order", meta=meta)
    assert chats.found() == [(2, "system_prompt_dropped", "error")]
    chats.talk("Ann", 1, history=history, meta=meta)
    assert chats.found() == []


@pytest.mark.parametrize(
    ("after", "severity", "key"),
    [
        ({"customer": {"id": 1}, "cart": {"a": 1}}, "warning", "step"),
        ({"customer": {"id": 1}, "cart": {"a": 1}, "step": "2"}, "warning", "step"),
        ({"customer": {"id": 99887}, "cart": {"a": 1}, "step": 2}, "error", "customer.id"),
        ({"customer": None, "cart": {"a": 1}, "step": 2}, "error", "customer"),
        ({"customer": {"id": 1}, "cart": {}, "step": 2}, "info", "cart.a"),
        ({"customer": {"id": 1}, "cart": {"a": 2}, "step": 2.5, "new": 1}, None, None),
        ({"customer": {"id": 1}, "cart": None, "step": None}, None, None),
    ],
)
def test_state_keys_are_watched(chats, after, severity, key):
    before = {"customer": {"id": 1}, "cart": {"a": 1}, "step": 2}
    chats.talk("Ann", 4, meta=lambda n: {"state": before if n < 3 else after})
    findings = check_calls(chats.calls(), CheckSettings(immutable_state=("customer.id",)))
    assert [(f.severity, f.detail.split()[3]) for f in findings] == ([(severity, key)] if key else [])
    assert "99887" not in str(findings)


def test_window_pressure_counts_the_reserve(chats):
    pricing = Pricing({"small": ModelFacts(window=1000)})
    chats.send([user("One")], "Fine.", model="small", params={"max_tokens": 500})
    chats.send([user("Two")], "Fine.", model="small", params={"max_tokens": 900})
    chats.send([user("Three")], "Fine.", model="small", meta={"window": {"reserve_tokens": 900}})
    chats.send([user("word " * 2000)], "", model="small", status=400)
    chats.exchanges[-1] = replace(chats.exchanges[-1], chunks=(b'{"error":"no"}',))
    assert [(n, severity) for n, _, severity in chats.found(pricing=pricing)] == [
        (1, "warning"),
        (2, "warning"),
        (3, "error"),
    ]


def test_a_cache_break_says_what_it_cost(chats):
    chats.talk("Ann", 4, build=lambda history: [system(f"{len(history)} " + "rule " * 1600), *history[1:]])
    (finding,) = check_calls(chats.calls())
    assert (finding.kind, finding.severity, finding.call_id) == ("cache_break", "info", chats.ids[1])
    assert "about 2,009 tokens" in finding.detail


def test_the_config_can_mute_a_kind_or_change_its_severity(chats):
    chats.talk("Ann", 4, build=last(3))
    assert chats.found(CheckSettings(mute=("history_clipped",))) == []
    assert chats.found(CheckSettings(severity={"history_clipped": "info"})) == [
        (2, "history_clipped", "info")
    ]


def test_a_misspelt_kind_is_refused(tmp_path):
    (tmp_path / "config.toml").write_text('[check]\nmute = ["history_cliped"]\n')
    with pytest.raises(UsageError, match="did you mean history_clipped"):
        load_config()


def test_hashes_are_enough(chats, meta):
    history = chats.talk("Ann", 3, meta=meta)
    history[4] = assistant("I promise a refund.")
    chats.talk("Ann", 3, history=history, build=last(9), meta=meta)
    findings = check_calls(map(metadata_only, chats.calls()))
    assert [finding.kind for finding in findings] == ["history_rewritten", "history_clipped"]
    assert findings == check_calls(chats.calls())


MESSAGES = st.sampled_from(
    [
        PROMPT,
        system("Another prompt"),
        user("yes"),
        user("A question of some length, to be telling"),
        assistant("OK"),
        assistant("An answer of some length, to be telling"),
        assistant(""),
        assistant("So", ("c1", "find", {})),
        {"role": "tool", "tool_call_id": "c1", "content": "7"},
        {"role": "bot", "content": "yes"},
        {},
    ]
)
META = st.fixed_dictionaries(
    {},
    optional={
        "conversation": st.sampled_from("ab"),
        "user": st.sampled_from("uv"),
        "purpose": st.just("summary"),
        "window": st.sampled_from([{"max_messages": 2}, {"branching": False}, {"strategy": "summary"}]),
        "assembly": st.fixed_dictionaries({"revision": st.one_of(st.integers(), st.text(max_size=2))}),
    },
)


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.lists(MESSAGES, max_size=4), MESSAGES, META, st.booleans()),
        max_size=12,
    )
)
def test_any_traffic_gives_a_sound_tree(steps):
    chats, history = Chats(), []
    for cut, more, reply, meta, fails in steps:
        history = history[:cut] + more if fails else history[cut // 4 :] + more
        chats.send(history, reply | {"role": "assistant"}, meta=meta, status=500 if fails else 200)
        history = [*history, reply | {"role": "assistant"}]
    seen = {}
    for call in chats.linked():
        if parent := seen.get(call.parent_call_id):
            assert call.conversation_id == parent.conversation_id
            is_side = call.purpose or call.caller_call_id
            assert call.turn == (None if is_side or parent.turn is None else parent.turn + 1)
        seen[call.call_id] = call
    assert [review.call for review in review_calls(seen.values())] == list(seen.values())


def test_a_chain_into_another_users_conversation_is_a_leak(chats):
    chats.respond(1, "hi", meta={"conversation": "a", "user": "ann"})
    chats.respond(2, "hi", previous_response_id="resp_1", meta={"conversation": "b", "user": "bob"})
    assert chats.found() == [(1, "cross_conversation_leak", "error")]


def test_a_call_that_cannot_be_checked_spares_the_others(chats, caplog):
    chats.talk("Ann", 1)
    chats.talk("Bob", 2)
    calls = chats.calls()
    calls[0] = replace(calls[0], reply_hashes=("not a hash",))
    assert [review.call.turn for review in review_calls(calls)] == [1, 1, 2]
    assert calls[0].call_id in caplog.text
    caplog.clear()


def test_a_last_call_that_asks_for_a_title_is_only_noted(chats, meta):
    history = chats.talk("Ann", 3, meta=meta)
    chats.send([*history[-4:], user("Write a title for this conversation.")], "An order", meta=meta)
    assert {severity for _, _, severity in chats.found()} == {"info"}


def test_a_short_answer_is_no_copy_when_its_context_is_taken_out(chats, meta):
    history = chats.talk("Ann", 1, meta=meta)
    for number in range(3):
        chats.send(
            [*history, user(f"Handbook page {number}. The user says: yes")], f"Step {number}", meta=meta
        )
        history += [user("yes"), assistant(f"Step {number}")]
    assert chats.found() == []


def test_a_window_that_slides_from_one_yes_to_the_next_lost_its_front(chats, meta):
    history = [PROMPT]
    for number in range(5):
        history.append(user("yes"))
        chats.send(last(5)(history), f"This is step {number} of the form.", meta=meta)
        history.append(assistant(f"This is step {number} of the form."))
    assert chats.found() == [(3, "history_clipped", "error")]
