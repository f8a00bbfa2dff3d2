"""Real provider traffic, through a real proxy process and back out of plain DuckDB."""

import json
import random
from collections import defaultdict

import aiohttp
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
                text += "".join(part["text"] for part in item["content"])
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
    tokens = (
        usage.get("prompt_tokens", usage.get("input_tokens")),
        usage.get("completion_tokens", usage.get("output_tokens")),
    )
    return text or None, calls, tokens


async def test_every_exchange_passes_unchanged_comes_back_exact_and_decodes(
    provider_exchanges, gateway, start
):
    rng = random.Random(7)

    async def answer(request, seen):
        row = provider_exchanges[int(seen.header("x-row"))]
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
        for number, row in enumerate(provider_exchanges):
            body = row["request"].encode()
            data = upload(body) if number % 2 else body
            async with client.post(
                proxy.base_url + row["path"], data=data, headers={"X-Row": str(number)}
            ) as reply:
                assert (reply.status, await reply.read()) == (row["status"], row["response"].encode())
                assert (gateway.seen[-1].path, gateway.seen[-1].body) == ("/v1" + row["path"], body)
                sent[reply.headers["X-Tapeduck-Call-Id"]] = row
    assert proxy.stop() == 0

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
