"""`match="turn"`, `user_messages` and `assert_remembers`, on an agent that speaks each protocol."""

import json
from contextlib import contextmanager

import pytest

from tapeduck.config import Config
from tapeduck.store.errors import UsageError
from tapeduck.testing import Playback
from tapeduck.wire.registry import CHAT, CONVERSATIONAL, named
from tapeduck.wire.translation import translate
from tests.playback.support import calls, post
from tests.support import traffic
from tests.support.traffic import assistant, system, user

PROMPT = system("You help the customers of a shop.")
SAID = ["My order is J-1234.", "yes", "Look it up.", "yes", "Which order did I mean?"]
LOOK_UP = {"tool_calls": [{"name": "look_up", "arguments": {}}]}
REPLIES = ["Shall I go on?", "Good.", LOOK_UP, LOOK_UP, "Sent. Cancel it?", "Cancelled.", "I do not know."]
NAMED = {"X-Tapeduck-Conversation": "c1"}


def send(playback, messages, protocol=CHAT, headers=None):
    body = {"model": "m", "max_tokens": 50, "messages": messages}
    body = body if protocol is CHAT else translate(body, CHAT, protocol)[0]
    path = protocol.write_path(body, "/v1" + protocol.path)
    sent = {name: value for name, value in body.items() if name not in protocol.path_fields}
    status, _, answer = post(playback, sent, path, headers)
    if status != 200:
        return None
    said = protocol.read_reply(json.loads(answer)).choices[0]
    uses = [(use.id or "call", use.name, {}) for message in said for use in message.own_tool_uses]
    return assistant(said[0].text, *uses)


def talk(playback, messages, protocol=CHAT, *, turns_kept=99, headers=None, before_turn=lambda turns: None):
    """Returns the reply to each message."""
    turns = []
    for text in messages:
        turns.append([user(text)])
        before_turn(turns)
        while True:
            history = [message for turn in turns[-turns_kept:] for message in turn]
            reply = send(playback, [PROMPT, *history], protocol, headers)
            turns[-1].append(reply)
            if "tool_calls" not in reply:
                break
            turns[-1] += [
                {"role": "tool", "tool_call_id": made["id"], "content": "sent"}
                for made in reply["tool_calls"]
            ]
    return [turn[-1]["content"] for turn in turns]


@contextmanager
def answering(*replies):
    with Playback() as playback:
        playback.script(*replies)
        playback.answer_with(lambda request: "Noted.")
        yield playback


def failure(playback, text="J-1234"):
    with pytest.raises(AssertionError) as raised:
        playback.assert_remembers(text)
    return str(raised.value)


@pytest.mark.parametrize("headers", [None, NAMED], ids=["no ids", "ids"])
@pytest.mark.parametrize("protocol", CONVERSATIONAL, ids=lambda protocol: protocol.name)
def test_one_recording_fails_the_forgetful_app_and_passes_the_mended_one(protocol, headers):
    with answering(*REPLIES) as live:
        replies = talk(live, SAID, protocol, turns_kept=3, headers=headers)

    with Playback(live.calls, match="turn") as playback:
        assert playback.user_messages == SAID
        assert talk(playback, SAID, protocol, turns_kept=3, headers=headers) == replies
        assert failure(playback).splitlines() == [
            "The app forgot 'J-1234':",
            "  calls[5], for 'yes', lacks it",
            "  calls[6], for 'Which order did I mean?', lacks it",
        ]
    with Playback(live.calls, match="turn") as playback:
        assert talk(playback, SAID, protocol, headers=headers) == replies
        playback.assert_all_turns_played()
        playback.assert_remembers("j-1234")


@pytest.mark.parametrize(
    ("said", "turns_kept", "expected"),
    [
        ([], 9, "the app made no call"),
        (["Hello", "My order is J-12345."], 9, "no call holds it"),
        (["Hello", "My order is J-1234."], 9, "no later turn"),
        (["My order is J-1234."] * 2, 1, "no later turn"),
        (["My order is J-1234.", "I said J-1234!"], 1, "calls[1], for 'I said J-1234!', has it only from"),
        (["Hi", "It is J-1234.", "What?"], 1, "calls[2], for 'What?', lacks it"),
    ],
)
def test_it_never_passes_without_evidence(said, turns_kept, expected):
    with answering() as playback:
        talk(playback, said, turns_kept=turns_kept)
        assert expected in failure(playback)


def test_a_repeat_before_the_apps_own_reminder_is_no_memory():
    with answering() as playback:
        for text in ("My order is J-1234.", "I said J-1234!"):
            send(playback, [PROMPT, user(text), user("Remember to be brief.")])
        assert "has it only from that turn itself" in failure(playback)


def test_the_steps_of_the_turn_in_which_it_was_said_are_no_evidence():
    with answering(LOOK_UP, LOOK_UP) as playback:
        talk(playback, SAID[:1])
        assert len(playback.calls) == 3
        assert "no later turn" in failure(playback)


def test_a_loss_counts_though_the_user_then_says_it_again():
    def wipe(turns):
        if len(turns) == 3 and turns[-1][0]["content"] == "It is J-1234!":
            del turns[:-1]

    with answering() as playback:
        talk(playback, [*SAID[:2], "It is J-1234!", "Thanks"], before_turn=wipe)
        assert failure(playback).count("calls[") == 1


@pytest.mark.parametrize("headers", [None, NAMED], ids=["no ids", "ids"])
@pytest.mark.parametrize("broken", [2, 3])
@pytest.mark.parametrize("prompt", [[], [system("You settle bills.")]], ids=["no prompt", "its own prompt"])
def test_a_turn_that_lost_its_system_prompt_too_is_no_side_call(broken, prompt, headers):
    said = [SAID[0], "When will it come?", "Which order did I mean?", "Can I still cancel it?"]

    def run(playback):
        history = [PROMPT]
        for at, text in enumerate(said):
            reply = send(playback, [*(prompt if at == broken else history), user(text)], headers=headers)
            history += [user(text), reply]

    with answering(*(f"This is the answer number {n}." for n in range(4))) as live:
        run(live)
        assert f"calls[{broken}]" in failure(live)
    with Playback(live.calls, match="turn") as playback:
        assert playback.user_messages == said
        run(playback)
        assert f"calls[{broken}]" in failure(playback)


def test_a_fact_from_a_reply_is_followed_through_equal_questions():
    with answering("Your ticket is J-1234.") as playback:
        talk(playback, ["next", "next"])
        playback.assert_remembers("J-1234")
        with pytest.raises(UsageError, match="Give the text"):
            playback.assert_remembers(" ")


def test_side_calls_alone_are_no_evidence():
    with answering() as playback:
        talk(playback, ["Hello", "Bye"], headers=NAMED)
        for _ in range(2):
            send(playback, [user("Note J-1234 down.")], headers=NAMED | {"X-Tapeduck-Purpose": "notes"})
        assert "only side calls hold it" in failure(playback)


def test_side_jobs_need_not_hold_it_and_are_answered_though_the_fix_changes_their_question():
    def run(playback, turns_kept):
        heard = []

        def side_jobs(turns):
            aside = NAMED | {"X-Tapeduck-Purpose": "aside"}
            transcript = "\n".join(turn[0]["content"] for turn in turns[-turns_kept:][1:])
            heard.append(send(playback, [system("Is this message safe?"), turns[-1][0]], headers=aside))
            heard.append(send(playback, [user(f"Name the mood:\n{transcript}")], headers=aside))

        replies = talk(playback, SAID, turns_kept=turns_kept, headers=NAMED, before_turn=side_jobs)
        return replies, [reply["content"] for reply in heard]

    with answering(*(f"{job} {turn}" for turn in range(5) for job in ("safe", "calm", "reply"))) as live:
        recorded = run(live, 2)
    with Playback(live.calls, match="turn") as playback:
        assert playback.user_messages == SAID
        assert run(playback, 9) == recorded
        playback.assert_remembers("J-1234")


def test_a_sub_agent_is_no_user_and_need_not_hold_it():
    task = "Find out when the depot in Lisbon opens on public holidays."
    delegation = assistant(None, ("c1", "delegate", {"task": task}))
    history = [PROMPT, user(SAID[0]), assistant("Noted."), user("When can I fetch it?")]
    result = {"role": "tool", "tool_call_id": "c1", "content": "At nine."}
    with answering("Noted.", delegation, "At nine.") as playback:
        for messages in (history[:2], history, [system("You research."), user(task)]):
            send(playback, messages)
        send(playback, [*history, delegation, result])
        playback.assert_remembers("J-1234")
    assert Playback(playback.calls).user_messages == [SAID[0], "When can I fetch it?"]


def test_a_fix_may_put_the_fact_in_the_system_prompt_or_around_the_question():
    with answering("One.", "Two.") as live:
        talk(live, [SAID[0], "Which order?"], turns_kept=1)
    for mended in (
        [system("Known: J-1234"), user("Which order?")],
        [PROMPT, user("Known: J-1234\nQuestion: Which order?")],
    ):
        with Playback(live.calls, match="turn") as playback:
            talk(playback, SAID[:1])
            assert send(playback, mended)["content"] == "Two."
            playback.assert_remembers("J-1234")


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_a_history_that_the_provider_stores_is_followed(link):
    def run(playback, breaks_at):
        last = None
        for at, text in enumerate(SAID[:3]):
            stored = {"conversation": f"conv_{at >= breaks_at}"}
            if link == "previous_response_id":
                stored = {link: None if at == breaks_at else last}
            answer = post(playback, {"model": "m", "input": text} | stored, "/v1/responses")[2]
            last = json.loads(answer)["id"]

    with answering() as live:
        run(live, breaks_at=2)
        assert "calls[2], for 'Look it up.', lacks it" in failure(live)
    with Playback(live.calls, match="turn") as playback:
        run(playback, breaks_at=9)
        playback.assert_remembers("J-1234")


def test_a_tool_result_without_its_question_is_answered_in_order():
    result = {"type": "function_call_output", "call_id": "call_1_0", "output": "sent"}
    with answering(LOOK_UP, "Sent.") as live:
        post(live, {"model": "m", "input": "Look it up."}, "/v1/responses")
        post(live, {"model": "m", "input": [result], "previous_response_id": "scripted-1"}, "/v1/responses")
    with Playback(live.calls, match="turn") as playback:
        assert talk(playback, playback.user_messages, named("responses")) == ["Sent."]


def test_a_failed_attempt_is_no_message_and_is_not_played():
    asked = {"model": "m", "messages": [PROMPT, user("Hi")]}
    recorded = calls(traffic.exchange(asked, {"error": {}}, status=500), traffic.chat(asked["messages"]))
    with Playback(recorded, match="turn") as playback:
        assert talk(playback, playback.user_messages) == ["Hello."]
    assert Playback([recorded[0], *calls(traffic.exchange(asked, {}, status=500))]).user_messages == ["Hi"]


def test_another_question_or_one_too_many_is_a_miss_and_one_too_few_is_told():
    recorded = calls(traffic.chat([PROMPT, user("Hi at 9")]), traffic.chat([PROMPT, user("Bye")]))
    with Playback(recorded, match="turn", mask=r"\d+") as playback:
        replies = [send(playback, [PROMPT, user(text)]) for text in ("Hi at 10", "Hi at 11", "Bye now")]
        assert [reply is not None for reply in replies] == [True, False, False]
        assert [miss.kind for miss in playback.misses] == ["already_used", "never_recorded"]
        assert "No recording answers 'Bye now'." in str(playback.misses[1])
        playback.misses.clear()
        with pytest.raises(AssertionError, match="The app made no call for 'Bye'"):
            playback.assert_all_turns_played()
    with pytest.raises(UsageError, match="not 'turns'"):
        Playback(match="turns")


def test_a_window_declared_for_the_configured_upstream_excuses_a_clipped_history():
    url = "http://127.0.0.1:1/v1"
    declared = Config(upstream=url, check={"windows": [{"upstream": url, "window": {"max_messages": 3}}]})
    kinds = []
    for config in (Config(), declared):
        with Playback(config=config) as playback:
            playback.script(*(f"This is the answer number {n}." for n in range(4)))
            talk(playback, [f"This is the question number {n}." for n in range(4)], turns_kept=2)
            kinds.append([one.kind for one in playback.findings() if one.severity != "info"])
    assert kinds == [["history_clipped"], []]


@pytest.mark.parametrize(
    "reply",
    [
        assistant("Noted.") | {"reasoning_content": "The order is J-1234."},
        assistant("<think>The order is J-1234.</think>Noted."),
    ],
)
def test_an_earlier_turns_reasoning_is_no_memory(reply):
    with answering() as live:
        send(live, [PROMPT, user(SAID[0])], headers=NAMED)
        send(live, [PROMPT, reply, user(SAID[-1])], headers=NAMED)
        assert "The app forgot" in failure(live)
