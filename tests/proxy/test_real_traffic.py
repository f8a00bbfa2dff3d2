"""Real provider traffic, through a real proxy process and back out of plain DuckDB."""

import json
import random
from collections import defaultdict

import aiohttp
import anthropic
import duckdb

from tests.support.corpus import cut
from tests.support.gateway import send_chunks


def expected(row):
    """Text, tool calls and usage, worked out here in the plainest way, apart from the product's decoder."""
    text, calls, usage = "", [], None
    if "event-stream" in row["content_type"]:
        lines = [line[5:].strip() for line in row["response"].split("\n") if line.startswith("data:")]
        values = [json.loads(line) for line in lines if line != "[DONE]"]
    else:
        values = [json.loads(row["response"])]
    for value in values:
        usage = value.get("usage") or value.get("response", {}).get("usage") or usage
        done = [value["item"]] if value.get("type") == "response.output_item.done" else []
        for item in value.get("output", done):
            if item["type"] == "message":
                text += "\n\n" * bool(text) + "".join(part["text"] for part in item["content"])
            elif item["type"] == "web_search_call":
                action = {name: value for name, value in item["action"].items() if name != "sources"}
                calls.append(["web_search", json.dumps({"action": action}, separators=(",", ":"))])
            elif item["type"] == "function_call":
                calls.append([item["name"], item["arguments"]])
        for choice in value.get("choices", [])[:1]:
            said = choice.get("delta") if len(values) > 1 else choice["message"]
            content = (said or {}).get("content") or ""
            text += content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
            for part in (said or {}).get("tool_calls") or []:
                if part["function"].get("name"):
                    calls.append([part["function"]["name"], ""])
                calls[-1][1] += part["function"].get("arguments") or ""
    usage = usage or {}
    sent = usage.get("prompt_tokens", usage.get("input_tokens"))
    if usage.get("prompt_audio_seconds"):  # Mistral counts audio apart
        sent += usage["prompt_tokens_details"]["audio_tokens"]
    tokens = (
        sent,
        usage.get("completion_tokens", usage.get("output_tokens")),
    )
    return text or None, calls, tokens


async def relay_all(exchanges, gateway, start):
    """Sends each through a real proxy, cut at random places both ways. Returns them by call id."""
    rng = random.Random(7)

    async def answer(request, seen):
        row = exchanges[int(seen.header("x-row"))]
        chunks = cut(row["response"].encode(), rng)
        return await send_chunks(
            request, chunks, status=row["status"], headers={"Content-Type": row["content_type"]}
        )

    async def upload(body):
        for chunk in cut(body, rng):
            yield chunk

    gateway.answer = answer
    proxy = start("serve", "--upstream", gateway.url)
    sent = {}
    async with aiohttp.ClientSession() as client:
        for number, row in enumerate(exchanges):
            body = row["request"].encode()
            data = upload(body) if number % 2 else body
            async with client.post(
                proxy.base_url + row["path"], data=data, headers={"X-Row": str(number)}
            ) as reply:
                assert (reply.status, await reply.read()) == (row["status"], row["response"].encode())
                assert (gateway.seen[-1].path, gateway.seen[-1].body) == ("/v1" + row["path"], body)
                sent[reply.headers["X-Tapeduck-Call-Id"]] = row
    assert proxy.stop() == 0
    return sent


async def test_every_exchange_passes_unchanged_comes_back_exact_and_decodes(
    provider_exchanges, gateway, start
):
    sent = await relay_all(provider_exchanges, gateway, start)

    with duckdb.connect("archive/archive.duckdb", read_only=True) as db:
        tools = defaultdict(list)
        for call_id, *made in db.sql(
            "SELECT call_id, name, arguments FROM tool_calls ORDER BY position"
        ).fetchall():
            tools[call_id].append(made)
        stored = db.sql("""
            SELECT call_id, request, response, outcome, error, notes, reply_text, input_tokens, output_tokens
            FROM calls JOIN bodies USING (call_id)""").fetchall()
    assert len(stored) == len(sent) == 547
    for call_id, request, response, outcome, error, notes, text, *tokens in stored:
        row = sent[call_id]
        assert (request, response, notes) == (row["request"].encode(), row["response"].encode(), None)
        if row["status"] == 200:
            assert (outcome, text, tools[call_id], tuple(tokens)) == ("ok", *expected(row)), row["group"]
        else:
            assert outcome == "error"
            assert json.dumps(error)[1:-1] in json.dumps(json.loads(row["response"]))


async def as_the_sdk_reads_it(sdk, number, row):
    asked = {"model": "any", "max_tokens": 1, "messages": [], "extra_headers": {"X-Row": str(number)}}
    if "event-stream" not in row["content_type"]:
        return await sdk.messages.create(**asked)
    async with sdk.messages.stream(**asked) as stream:
        return await stream.get_final_message()


async def test_every_anthropic_exchange_is_exact_and_decodes_as_the_sdk_does(
    anthropic_exchanges, gateway, start, archive
):
    sent = await relay_all(anthropic_exchanges, gateway, start)
    calls = {call.call_id: call for call in archive.calls()}
    assert len(calls) == len(sent) == 86

    async with anthropic.AsyncAnthropic(
        base_url=gateway.url.removesuffix("/v1"), api_key="k", max_retries=0
    ) as sdk:
        for number, (call_id, row) in enumerate(sent.items()):
            call = calls[call_id]
            assert (call.request, call.response) == (row["request"].encode(), row["response"].encode())
            assert (call.endpoint, call.notes) == ("messages", ())
            if row["status"] != 200:
                assert (call.outcome, call.error) == (
                    "error",
                    json.loads(row["response"])["error"]["message"],
                )
                continue
            whole = await as_the_sdk_reads_it(sdk, number, row)
            blocks, usage = whole.content, whole.usage
            assert call.outcome == "ok"
            assert call.reply_text == ("".join(b.text for b in blocks if b.type == "text") or None)
            assert (call.reasoning_text or "") == "\n".join(
                b.thinking for b in blocks if b.type == "thinking"
            )
            assert [(made.id, made.name, json.loads(made.arguments)) for made in call.tool_calls] == [
                (b.id, b.name, b.input) for b in blocks if b.type.endswith("tool_use")
            ]
            cached = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
            assert (call.cached_tokens, call.cache_write_tokens) == cached
            assert (call.input_tokens, call.output_tokens) == (
                usage.input_tokens + sum(cached),
                usage.output_tokens,
            )
            assert (call.response_id, call.response_model, call.cost_source) == (
                whole.id,
                whole.model,
                "list",
            )
            assert anthropic.types.Message.construct(**call.reply().value).model_dump(
                exclude_none=True, warnings=False
            ) == whole.model_dump(exclude_none=True, warnings=False)
