from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from app import APOLOGY, Chat


@pytest.fixture
def client(playback):
    with openai.OpenAI(base_url=playback.base_url, api_key=playback.api_key) as client:
        yield client


@pytest.fixture
def chat(client, tmp_path):
    return Chat(client, tmp_path / "chats.db")


@pytest.mark.tapeduck("fixtures/lisbon.jsonl")
def test_a_question_sent_again_after_an_error_is_in_the_history_once(chat, playback):
    chat.send("trip", "What is the capital of Portugal?")
    playback.fail_next(429, times=3)  # the SDK tries three times
    assert chat.send("trip", "What should I see there?") == APOLOGY

    # The app swallows errors, but a request that differs from the recording still fails the test.
    chat.send("trip", "What should I see there?")
    playback.assert_no_findings()


def test_two_tabs_keep_each_others_turns(chat, playback):
    playback.answer_with(lambda request: "Noted: " + request["messages"][-1]["content"])
    barrier = playback.hold(2)
    with ThreadPoolExecutor() as pool:
        tabs = {text: pool.submit(chat.send, "trip", text) for text in ("I am vegan", "I use a wheelchair")}
        for text, tab in tabs.items():
            barrier.release(text)  # both tabs have read the history by now
            tab.result()

    chat.send("trip", "Find me a restaurant")
    said = [message["content"] for message in playback.requests[-1]["messages"] if message["role"] == "user"]
    assert said == ["I am vegan", "I use a wheelchair", "Find me a restaurant"]


def test_a_restart_does_not_change_the_next_request(chat, client, playback, tmp_path):
    playback.script("Lisbon.", "The castle.", "Lisbon.", "The castle.")
    chat.send("steady", "What is the capital of Portugal?")
    chat.send("steady", "What should I see there?")

    chat.send("restarted", "What is the capital of Portugal?")
    Chat(client, tmp_path / "chats.db").send("restarted", "What should I see there?")
    playback.assert_identical(1, 3)
