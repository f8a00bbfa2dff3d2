import gzip
import http.client
import json
import time

import openai
import pytest

from tapeduck.testing import Playback
from tapeduck.wire.decoding import read_reply
from tests.playback.support import ask, calls, post, said, sdk, streamed
from tests.support import corpus, traffic


def as_exchange(row):
    media = (("Content-Type", row["content_type"]),)
    bodies = row["request"].encode(), row["response"].encode()
    return traffic.exchange(*bodies, path="/v1" + row["path"], status=row["status"], response_headers=media)


def test_every_real_exchange_plays_back_exactly_from_an_exported_fixture(
    archive, run, start, provider_exchanges
):
    traffic.record(archive, map(as_exchange, provider_exchanges))
    run("export", "--to", "all.jsonl")
    server = start("playback", "all.jsonl")
    for row in provider_exchanges:
        status, headers, body = post(server, row["request"].encode(), "/v1" + row["path"])
        assert (status, headers["Content-Type"], body) == (
            row["status"],
            row["content_type"],
            row["response"].encode(),
        )
    assert server.stop() == 0
    assert "Calls answered: 547. Recordings not used: 0." in server.log


def test_every_turn_of_the_real_conversations_plays_back(agent_conversations):
    with Playback(corpus.FOLDER / "conversations.jsonl.gz") as server:
        for conversation in agent_conversations:
            for messages, reply in corpus.turns(conversation):
                assert json.loads(post(server, {"messages": messages})[2])["choices"][0]["message"] == reply
        assert (len(server.recordings), server.unused) == (1381, [])


def test_every_real_reply_says_the_same_in_the_other_form(provider_exchanges):
    def facts(reply):
        return (
            reply.text,
            reply.tool_calls,
            reply.finish_reason,
            reply.usage.input_tokens,
            reply.usage.output_tokens,
        )

    rows = [row for row in provider_exchanges if row["status"] == 200 and row["path"] != "/embeddings"]
    with Playback(calls(*map(as_exchange, rows))) as server:
        for row, call in zip(rows, server.recordings, strict=True):
            request = json.loads(row["request"])
            request |= {"stream": not request.get("stream"), "stream_options": {"include_usage": True}}
            reply = read_reply(call.protocol, post(server, request, call.path)[2])
            assert reply.streamed == request["stream"]
            assert facts(reply) == facts(read_reply(call.protocol, call.response)), row["group"]


def test_the_sdk_can_stream_every_real_plain_reply_of_openai(provider_exchanges):
    rows = [
        row
        for row in provider_exchanges
        if (row["provider"], row["status"]) == ("openai", 200) and "json" in row["content_type"]
    ]
    played = [call for call in calls(*map(as_exchange, rows)) if call.endpoint in ("chat", "responses")]
    assert len(played) > 30
    with Playback() as server, sdk(server) as client:
        for call in played:
            server.script(call)
            if call.endpoint == "chat":
                with client.chat.completions.stream(model="m", messages=[]) as stream:
                    text = stream.get_final_completion().choices[0].message.content
            else:
                with client.responses.stream(model="m", input="Hi") as stream:
                    text = "".join(
                        event.delta for event in stream if event.type == "response.output_text.delta"
                    )
            assert (text or None) == call.reply_text


def test_identical_requests_get_their_recordings_in_order_and_then_a_miss_that_is_not_retried():
    with Playback(calls(said("Hi", "One"), said("Hi", "Two"))) as server, sdk(server) as client:
        assert [ask(client, "Hi"), ask(client, "Hi", stream=True)] == ["One", "Two"]
        with pytest.raises(openai.UnprocessableEntityError, match="already used") as used:
            ask(client, "Hi")
        with pytest.raises(openai.UnprocessableEntityError, match="never recorded") as new:
            ask(client, "Ho")
        assert (used.value.code, new.value.code, len(server.calls)) == ("already_used", "never_recorded", 4)
        server.misses.clear()


def test_reuse_starts_on_the_recordings_again():
    with Playback(calls(said("Hi", "One"), said("Hi", "Two")), reuse=True) as server, sdk(server) as client:
        assert [ask(client, "Hi") for _ in range(3)] == ["One", "Two", "One"]


def test_a_recorded_error_and_its_retry_play_as_they_happened():
    request = {"model": "gpt-4o", "messages": [traffic.user("Hi")]}
    wait = (("retry-after-ms", "1"), ("X-Bad", "a\r\nX-Injected: 1"))
    limited = traffic.exchange(
        request, {"error": {"message": "Slow down"}}, status=429, response_headers=wait
    )
    with Playback(calls(limited, said("Hi"))) as server, sdk(server) as client:
        assert ask(client, "Hi") == "Hello."
        assert [(call.status, call.retry_count) for call in server.calls] == [(429, 0), (200, 1)]


def test_headers_describe_the_body_as_it_is_played():
    plain = json.dumps(traffic.completion("Hi")).encode()
    packed = gzip.compress(plain)
    headers = (("Content-Encoding", "gzip"), ("Content-Length", str(len(packed))), ("X-Request-Id", "r1"))
    whole, torn = (
        traffic.exchange({"n": 1}, body, response_headers=headers) for body in (packed, packed[:-4])
    )
    with Playback(calls(whole, torn)) as server:
        _, got, body = post(server, {"n": 1})
        assert (got["Content-Encoding"], got["X-Request-Id"], body) == (None, "r1", plain)
        _, got, body = post(server, {"n": 1})
        assert (got["Content-Encoding"], body) == ("gzip", packed[:-4])


def test_a_call_that_broke_breaks_again_in_the_same_way():
    request, events = {"stream": True}, traffic.stream("Hel", "lo.")[:2]
    broke = traffic.exchange(request, events, ending="upstream_broke")
    ended_early = traffic.exchange(request, events)
    unanswered = traffic.exchange(request, b"", status=None, ending="interrupted")
    with Playback(calls(broke, ended_early, unanswered)) as server:
        with pytest.raises(http.client.IncompleteRead) as error:
            post(server, request)
        assert error.value.partial == post(server, request)[2] == b"".join(events)
        with pytest.raises(http.client.RemoteDisconnected):
            post(server, request)


def test_pace_holds_each_chunk_until_its_recorded_time():
    slow = calls(streamed("Hi", "Hel", "lo.", chunk_ms=(0, 100, 300, 300, 300, 300)))
    with Playback(slow, pace=True) as server, sdk(server) as client:
        began = time.monotonic()
        stream = client.chat.completions.create(model="gpt-4o", messages=[traffic.user("Hi")], stream=True)
        times = [time.monotonic() - began for _ in stream]
    assert times[1] >= 0.099
    assert times[2] >= 0.299
    with Playback(calls(said("Hi", duration_ms=3_600_000.0))) as server, sdk(server, timeout=30) as client:
        assert ask(client, "Hi") == "Hello."


def test_injected_faults_use_up_no_recording():
    with Playback(calls(streamed("Hi", "Hel", "lo."))) as server, sdk(server) as client:
        server.fail_next(429, times=3)
        with pytest.raises(openai.RateLimitError):
            ask(client, "Hi", stream=True)
        for after, events in [(2, 2), (99, 5), (0, 0)]:
            server.cut_next(after)
            with pytest.raises(http.client.IncompleteRead) as error:
                post(server, server.recordings[0].request)
            assert error.value.partial == b"".join(traffic.stream("Hel", "lo.")[:events])
        assert ask(client, "Hi", stream=True) == "Hello."
        assert [call.outcome for call in server.calls] == [*["error"] * 3, *["truncated"] * 3, "ok"]


def test_a_script_answers_any_request_in_either_api():
    refund = {"tool_calls": [{"name": "refund", "arguments": {"amount": 5}}]}
    with Playback(calls(said("Hi", "Recorded"))) as server, sdk(server) as client:
        server.script("One two", refund, "Three", refund, *server.recordings)
        assert ask(client, "A", stream=True) == "One two"
        [made] = client.chat.completions.create(model="m", messages=[]).choices[0].message.tool_calls
        assert (made.function.name, made.function.arguments) == ("refund", '{"amount":5}')
        assert client.responses.create(model="m", input="B").output_text == "Three"
        with client.responses.stream(model="m", input="C") as stream:
            assert stream.get_final_response().output[0].arguments == '{"amount":5}'
        assert ask(client, "Something else") == "Recorded"
        server.answer_with(lambda request: {"x": "X"}.get(request["messages"][-1]["content"]))
        assert [ask(client, "x"), ask(client, "Hi")] == ["X", "Recorded"]


def test_an_error_in_a_script_fails_the_test():
    with pytest.raises(AssertionError, match="KeyError"), Playback() as server:  # noqa: PT012
        server.answer_with(lambda request: request["nothing"])
        assert post(server, {})[0] == 422


def test_a_page_on_another_host_cannot_read_the_recordings():
    with Playback(calls(said("Private"))) as server:
        status, _, body = post(server, {}, headers={"Host": "rebound.example:80"})
    assert status == 403
    assert b"Private" not in body
