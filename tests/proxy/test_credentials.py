import gzip
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tapeduck.proxy.masking import Masker
from tapeduck.wire.credentials import is_credential
from tests.support import traffic
from tests.support.files import traces
from tests.support.gateway import send_chunks

KEY = "sk-test-0123456789abcdefghij"
HELLO = {"model": "gpt-4o", "messages": [traffic.user("Hi")]}


@pytest.mark.parametrize(
    "name",
    [
        *("Authorization", "api-key", "X-Api-Key", "x-goog-api-key", "Cookie", "Set-Cookie", "Helicone-Auth"),
        *(
            "x-bf-vk",
            "X-Amz-Security-Token",
            "apikey",
            "access_token",
            "cf-aig-authorization",
            "X-Client-Secret",
        ),
        *("Ocp-Apim-Subscription-Key", "X-Tapeduck-Token", "key", "X-Api-Keys"),
    ],
)
def test_names_of_credentials(name):
    assert is_credential(name)


@pytest.mark.parametrize(
    "name",
    ["x-ratelimit-remaining-tokens", "Idempotency-Key", "api-version", "X-Author", "traceparent", "keyword"],
)
def test_names_of_other_things(name):
    assert not is_credential(name)


async def test_keys_pass_through_and_never_reach_the_disk(proxy, gateway, client, archive, recorded):
    headers = {
        "Authorization": f"Bearer {KEY}",
        "Cookie": f"s={KEY}",
        "X-Vendor-Token": KEY,
        "X-Plain": "kept",
    }
    await client.post((await proxy()).chat + f"?key={KEY}&api-version=2", json=HELLO, headers=headers)

    assert gateway.seen[0].header("authorization") == f"Bearer {KEY}"
    assert gateway.seen[0].path.endswith(f"?key={KEY}&api-version=2")
    assert traces(archive.folder.root, "kept")
    assert traces(archive.folder.root, KEY) == []
    (call,) = await recorded()
    assert (call.query, call.redacted) == ("api-version=2", False)


@pytest.mark.parametrize("how", ["whole", "split", "gzip", "in a 200 stream"])
async def test_a_key_that_an_error_echoes_is_masked_in_the_record_alone(
    proxy, gateway, client, archive, recorded, how
):
    body = json.dumps({"error": {"message": f"Incorrect API key: {KEY}."}}).encode()
    body = {"gzip": gzip.compress(body), "in a 200 stream": traffic.event(body)}.get(how, body)

    async def answer(request, seen):
        if how == "whole":
            return web.Response(status=401, body=body, headers={"X-Detail": f"bad {KEY}"})
        headers = {"Content-Encoding": "gzip"} if how == "gzip" else None
        status = 200 if "200" in how else 401
        return await send_chunks(request, [bytes([byte]) for byte in body], status=status, headers=headers)

    gateway.answer = answer
    reply = await client.post((await proxy()).chat, json=HELLO, headers={"api-key": KEY})

    assert await reply.read() == body
    assert traces(archive.folder.root, KEY) == []
    (call,) = await recorded()
    assert (call.error, call.redacted) == ("Incorrect API key: [credential].", True)


async def test_a_word_used_as_a_key_is_left_alone_in_replies(proxy, gateway, client, recorded):
    await client.post((await proxy()).chat, json=HELLO, headers={"Authorization": "Bearer Hello."})
    (call,) = await recorded()
    assert (call.reply_text, call.redacted) == ("Hello.", False)


@given(st.lists(st.sampled_from([b"sk-", b"sk-ab", b"c", b"s", b"\n", b"sk-abc"])).map(b"".join), st.data())
def test_masking_does_not_depend_on_where_chunks_end(body, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)))))
    masker = Masker([b"sk-abc"], 6)
    chunks = [masker.feed(body[a:b]) for a, b in zip([0, *cuts], [*cuts, len(body)], strict=True)]
    assert b"".join(chunks) + masker.feed(b"", last=True) == body.replace(b"sk-abc", b"[credential]")
