"""Replay must not append to a live conversation, store a response, or set off a hosted tool."""

import pytest

from tapeduck.replay.draft import Skip
from tapeduck.wire.registry import named
from tests.replay.scripts import answering, counts, output_message, response, responses_call
from tests.support import traffic
from tests.support.traffic import user


@pytest.fixture(autouse=True)
def polite_model(gateway):
    answering(gateway, lambda body: "Fine.")


def texts(seen):
    return [named("responses").read_message(item).text for item in seen.json["input"]]


def turn(gateway, number, **request):
    answer = response(f"resp_{number}", output_message(f"a{number}", f"msg_{number}"))
    return responses_call(gateway, {"input": f"q{number}", **request}, answer)


async def test_previous_responses_are_rebuilt_without_their_instructions(archive, gateway, send):
    last = turn(gateway, 3, previous_response_id="resp_2", background=True, store=True)
    earlier = [turn(gateway, 1, instructions="Be brief."), turn(gateway, 2, previous_response_id="resp_1")]
    traffic.record(archive, earlier)

    await send(last)

    [seen] = gateway.seen
    assert texts(seen) == ["q1", "a1", "q2", "a2", "q3"]
    assert seen.json.keys() == {"model", "input", "store"}
    assert seen.json["store"] is False
    assert b"msg_1" not in seen.body
    with pytest.raises(Skip, match="not in the archive"):
        await send(turn(gateway, 4, previous_response_id="resp_unknown"))


async def test_a_conversation_is_rebuilt_as_it_stood(archive, gateway, send):
    calls = [
        traffic.exchange({"items": [user("seed")]}, {"id": "conv_1"}, path="/v1/conversations"),
        turn(gateway, 1, conversation="conv_1"),
        traffic.exchange({"items": [user("added")]}, {}, path="/v1/conversations/conv_1/items"),
        turn(gateway, 2, conversation={"id": "conv_1"}),
        traffic.exchange(b"", {}, method="DELETE", path="/v1/conversations/conv_1/items/msg_1"),
        turn(gateway, 3, conversation="conv_1"),
        responses_call(gateway, {"input": "q", "conversation": "old"}, response("r", input_tokens=9000)),
    ]
    traffic.record(archive, calls)

    await send(calls[3])

    assert texts(gateway.seen[0]) == ["seed", "q1", "a1", "added", "q2"]
    assert "conversation" not in gateway.seen[0].json
    for call, reason in ((calls[5], "deleted"), (calls[6], "began before the recording")):
        with pytest.raises(Skip, match=reason):
            await send(call)


async def test_an_item_reference_is_filled_in_from_the_archive(archive, gateway, send):
    meta = {"conversation": "c"}
    traffic.record(
        archive, [responses_call(gateway, {"input": "q"}, response("r", output_message("a")), meta=meta)]
    )
    items = [{"type": "item_reference", "id": "msg_1"}, user("more")]
    await send(responses_call(gateway, {"input": items}, {}, meta=meta))
    assert texts(gateway.seen[0]) == ["a", "more"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "mcp", "server_label": "x"}]},
        {"tools": [{"type": "shell"}]},
        {"tools": [{"type": "function", "name": "f"}, {"type": "tool_of_next_year"}]},
        {"tools": [{"type": "namespace", "tools": [{"type": "web_search"}]}]},
        {"tools": [{"googleSearch": {}}]},
        {"web_search_options": {}},
        {"prompt": {"id": "pmpt_1"}},
    ],
)
async def test_hosted_tools_run_only_if_the_user_opts_in(gateway, send, fields):
    with pytest.raises(Skip, match="hosted tools"):
        await send(turn(gateway, 1, **fields))
    assert not gateway.seen
    await send(turn(gateway, 1, **fields), allow_hosted_tools=True)
    assert fields.items() <= gateway.seen[0].json.items()


async def test_only_the_recorded_model_gets_its_encrypted_reasoning_back(gateway, send):
    made = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}
    items = [user("q"), {"type": "reasoning", "id": "rs_1", "encrypted_content": "xx"}, made | {"id": "fc_1"}]
    for model in ("other", None):
        await send(turn(gateway, 1, input=items), model=model)
    assert [seen.json["input"] for seen in gateway.seen] == [[user("q"), made], items]


async def test_a_websocket_exchange_goes_over_http(gateway, send):
    event = {"type": "response.create", "model": "m", "input": "hi"}
    await send(traffic.exchange(event, {}, method="WS", path="/v1/responses", upstream=gateway.url))
    [seen] = gateway.seen
    assert (seen.method, seen.json) == ("POST", {"model": "new", "input": "hi", "store": False})


async def test_a_chat_completion_is_not_stored_again(gateway, send):
    await send(traffic.chat([user("hi")], params={"store": True}, upstream=gateway.url))
    assert gateway.seen[0].json["store"] is False


def test_a_background_call_is_compared_with_the_answer_that_was_fetched_later(archive, gateway, replay):
    started = [
        responses_call(gateway, {"input": n, "background": True}, response(n, status="queued")) for n in "ab"
    ]
    fetched = traffic.exchange(
        b"", response("a", output_message("Fine.")), method="GET", path="/v1/responses/a"
    )
    traffic.record(archive, [*started, fetched])
    assert counts(replay("--where", "method = 'POST'"), "gpt-4o") == {"same": 1, "skipped": 1}


def test_real_traffic_replays_without_touching_live_state(archive, gateway, replay, provider_exchanges):
    recorded = [
        traffic.exchange(
            one["request"].encode(),
            one["response"].encode(),
            path=one["path"].partition("?")[0],
            status=one["status"],
            response_headers=(("Content-Type", one["content_type"]),),
        )
        for one in provider_exchanges
    ]
    traffic.record(archive, recorded)
    answering(gateway, lambda body: "Something else.")

    replay("--model", "new", "--upstream", gateway.url)

    verdicts = dict(archive.query("SELECT verdict, count(*) FROM replay_results GROUP BY ALL").rows)
    assert sum(verdicts.values()) == len(recorded)
    assert verdicts["changed"] > 400
    for seen in gateway.seen:
        body = seen.json
        assert not body.keys() & {"previous_response_id", "conversation", "background", "stream"}
        assert body.get("store") is False or not seen.path.endswith("/responses")
        assert {tool["type"] for tool in body.get("tools") or []} <= {"function"}
