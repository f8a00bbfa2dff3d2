import asyncio
import gzip
import json
import socket
import threading
import zlib

import aiohttp
import brotli
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from tapeduck.wire.compression import zstd
from tests.support import traffic
from tests.support.gateway import send_chunks

HELLO = {"model": "gpt-4o", "messages": [traffic.user("Hi")]}
STREAMED = {**HELLO, "stream": True}


async def send_raw(port, request):
    """The bytes that come back until the proxy closes."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    try:
        return await reader.read()
    finally:
        writer.close()


def answer_raw(reply):
    async def answer(request, seen):
        request.transport.write(reply)
        request.transport.close()
        return web.Response()

    return answer


def hang(arrived, left):
    async def answer(request, seen):
        arrived.set()
        try:
            await asyncio.Event().wait()
        finally:
            left.set()

    return answer


async def test_headers_and_url_pass_byte_for_byte_and_nothing_is_added(proxy, gateway, recorded):
    theirs = b"Set-Cookie: a=1\r\nX-Twice: 1\r\nSet-Cookie: b=2\r\nX-Name: Zo\xeb\r\nContent-Length: 2\r\n"
    gateway.answer = answer_raw(b"HTTP/1.1 299 Fine\r\nKeep-Alive: timeout=5\r\n" + theirs + b"\r\nok")
    started = await proxy()
    ours = [(b"X-Twice", b"1"), (b"x-twice", b"2"), (b"X-Latin", b"Caf\xe9"), (b"X-Utf8", "né".encode())]
    lines = b"".join(name + b": " + value + b"\r\n" for name, value in ours)
    hop = b"Host: x\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\nX-Tapeduck-User: u\r\n"

    reply = await send_raw(
        started.port, b"GET /v1/a%2Fb/%7e?q=%41+b&q=%zz HTTP/1.1\r\n" + hop + lines + b"\r\n"
    )

    (seen,), (call,) = gateway.seen, await recorded()
    assert seen.path == "/v1/a%2Fb/%7e?q=%41+b&q=%zz"
    assert [(name.lower(), value) for name, value in seen.headers] == [
        (b"host", f"127.0.0.1:{gateway.port}".encode()),
        *((name.lower(), value) for name, value in ours),
    ]
    added = f"X-Tapeduck-Call-Id: {call.call_id}\r\nConnection: close\r\n".encode()
    assert reply == b"HTTP/1.1 299 Fine\r\n" + theirs + added + b"\r\nok"
    assert (call.user_id, call.endpoint, call.outcome) == ("u", "other", "ok")


@pytest.mark.parametrize(
    ("method", "path", "upstream_path"),
    [
        ("GET", "/v1/models", "/v1/models"),
        ("HEAD", "/v1/models", "/v1/models"),
        ("DELETE", "/files/f-1", "/v1/files/f-1"),
        ("PATCH", "/v1beta/x", "/v1/v1beta/x"),
        ("OPTIONS", "/v1", "/v1"),
    ],
)
async def test_any_method_and_path_is_relayed(proxy, gateway, recorded, method, path, upstream_path):
    request = f"{method} {path} HTTP/1.0\r\n\r\n".encode()
    head, _, body = (await send_raw((await proxy()).port, request)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.0 200")
    assert [name for name, _ in gateway.seen[0].headers] == [b"Host"]
    assert [(seen.method, seen.path) for seen in gateway.seen] == [(method, upstream_path)]
    assert (await recorded())[0].response == body


async def test_large_bodies_and_headers_and_many_calls_pass(proxy, gateway, client, recorded):
    all_here = asyncio.Barrier(150)

    async def answer(request, seen):
        await all_here.wait()
        return web.Response(body=seen.body)

    gateway.answer = answer
    started = await proxy()
    bodies = [bytes(range(256)) * 20_000, *(b"%d" % n for n in range(149))]
    state = json.dumps({"cart": "x" * 65_000})

    async def upload(body):
        headers = {"X-Tapeduck-State": state, "Content-Type": "multipart/form-data; boundary=b"}
        async with client.post(f"{started.url}/v1/files", data=_once(body), headers=headers) as reply:
            return await reply.read()

    assert await asyncio.gather(*map(upload, bodies)) == bodies
    calls = await recorded(150)
    assert {(call.request, call.response) for call in calls} == {(body, body) for body in bodies}
    assert json.loads(calls[0].state) == json.loads(state)


async def _once(body):
    yield body


@pytest.mark.parametrize(
    ("name", "pack"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("br", brotli.compress), ("zstd", zstd.compress)],
)
async def test_compressed_bodies_pass_as_they_are_and_are_stored_plain(
    proxy, gateway, client, recorded, name, pack
):
    asked, answered = traffic.as_bytes(HELLO), traffic.as_bytes(traffic.completion("Hello."))
    sent, returned = pack(asked), pack(answered)

    async def answer(request, seen):
        return web.Response(body=returned, headers={"Content-Encoding": name})

    gateway.answer = answer
    reply = await client.post((await proxy()).chat, data=sent, headers={"Content-Encoding": name})

    assert (gateway.seen[0].body, await reply.read(), reply.headers["Content-Encoding"]) == (
        sent,
        returned,
        name,
    )
    (call,) = await recorded()
    assert (call.request, call.response, call.reply_text) == (asked, answered, "Hello.")


async def test_redirects_and_cookies_are_relayed_not_acted_on(proxy, gateway, client):
    async def answer(request, seen):
        return web.Response(status=307, headers={"Location": "/v1/elsewhere", "Set-Cookie": "who=first"})

    gateway.answer = answer
    started = await proxy(f"http://localhost:{gateway.port}/v1")
    for _ in range(2):
        reply = await client.post(started.chat, json=HELLO, allow_redirects=False)
        assert (reply.status, reply.headers["Location"]) == (307, "/v1/elsewhere")
    assert [seen.header("cookie") for seen in gateway.seen] == [None, None]


@pytest.mark.parametrize("method", ["POST", "DELETE"])
async def test_a_request_is_never_sent_twice(proxy, gateway, client, recorded, method):
    started = await proxy()
    await client.post(started.chat, json=HELLO)  # leaves a connection in the pool
    gateway.answer = answer_raw(b"")

    reply = await client.request(method, started.chat, json=HELLO)

    assert (reply.status, len(gateway.seen)) == (502, 2)
    assert "closed the connection" in (await reply.json())["error"]["message"]
    assert (await recorded(2))[1].outcome == "unreachable"


async def test_chunks_go_out_as_they_arrive_even_a_huge_line(proxy, gateway, client, recorded):
    read = threading.Event()
    first, *rest = traffic.stream("x" * 600_000)[1:]
    gateway.answer = lambda request, seen: send_chunks(request, [b": wait\n\n", first, read, *rest])

    reply = await client.post((await proxy()).chat, json=STREAMED)
    assert await reply.content.readexactly(8 + len(first)) == b": wait\n\n" + first
    read.set()
    assert await reply.content.read() == b"".join(rest)

    (call,) = await recorded()
    assert (call.outcome, len(call.reply_text), call.stream) == ("ok", 600_000, True)
    assert 0 < call.first_token_ms <= call.duration_ms


async def test_a_stream_that_breaks_is_broken_for_the_client_too(proxy, gateway, recorded):
    gateway.answer = lambda request, seen: send_chunks(request, traffic.stream("Hel", "lo")[:2], end=False)
    sdk = openai.AsyncOpenAI(base_url=(await proxy()).url + "/v1", api_key="unused", max_retries=0)

    words = []
    with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):  # noqa: PT012
        async for chunk in await sdk.chat.completions.create(**STREAMED):
            words.append(chunk.choices[0].delta.content)

    (call,) = await recorded()
    assert (words[-1], call.reply_text, call.outcome) == ("Hel", "Hel", "truncated")


async def test_an_http_1_0_client_gets_a_reset_when_the_stream_breaks(proxy, gateway):
    gateway.answer = lambda request, seen: send_chunks(request, traffic.stream("Hel")[:2], end=False)
    with pytest.raises(ConnectionResetError):
        await send_raw((await proxy()).port, b"GET /v1/stream HTTP/1.0\r\n\r\n")


async def test_a_client_that_leaves_before_the_first_byte_cancels_the_upstream(
    proxy, gateway, client, recorded
):
    arrived, left = threading.Event(), threading.Event()
    gateway.answer = hang(arrived, left)
    waiting = asyncio.ensure_future(client.post((await proxy()).chat, json=HELLO))
    await asyncio.to_thread(arrived.wait)

    waiting.cancel()

    assert await asyncio.to_thread(left.wait, 30)
    (call,) = await recorded()
    assert (call.outcome, call.status, call.message_count) == ("cancelled", None, 1)


async def test_hanging_up_at_the_final_event_is_ok_but_not_before(proxy, gateway, client, recorded):
    started = await proxy()
    for events in (traffic.stream("Hello."), traffic.stream("Hello.")[:2]):
        gateway.answer = lambda request, seen, events=events: send_chunks(
            request, [*events, threading.Event()]
        )
        reply = await client.post(started.chat, json=STREAMED)
        await reply.content.readuntil(events[-1])
        reply.close()
    assert [(call.outcome, call.reply_text) for call in await recorded(2)] == [
        ("ok", "Hello."),
        ("cancelled", "Hello."),
    ]


async def test_the_sdk_retries_and_the_proxy_only_records_that(proxy, gateway, recorded):
    async def answer(request, seen):
        if len(gateway.seen) > 1:
            return web.json_response(traffic.completion("Hello."), headers={"x-request-id": "req_7"})
        return web.json_response(
            {"error": {"message": "Slow down"}}, status=429, headers={"retry-after-ms": "1"}
        )

    gateway.answer = answer
    sdk = openai.AsyncOpenAI(base_url=(await proxy()).url + "/v1", api_key="unused")

    assert (await sdk.chat.completions.create(**HELLO))._request_id == "req_7"
    calls = await recorded(2)
    assert [(c.status, c.retry_count, c.error) for c in calls] == [(429, 0, "Slow down"), (200, 1, None)]


async def test_azure_calls_are_told_by_their_ending(proxy, gateway, client, recorded):
    started = await proxy(f"http://127.0.0.1:{gateway.port}")
    path = "/openai/deployments/prod-4o/chat/completions"
    await client.post(URL(f"{started.url}{path}?api-version=1"), json={"messages": HELLO["messages"]})
    await client.post(f"{started.url}{path}/chatcmpl-1", json={"metadata": {}})

    assert gateway.seen[0].path == f"{path}?api-version=1"
    first, second = await recorded(2)
    assert (first.endpoint, first.model, first.query, second.endpoint) == (
        "chat",
        "prod-4o",
        "api-version=1",
        "other",
    )


async def test_expect_continue_is_answered(proxy, gateway, client):
    reply = await client.post((await proxy()).chat, json=HELLO, expect100=True)
    assert (reply.status, gateway.seen[0].json) == (200, HELLO)


async def own_error(reply, recorded):
    error = (await reply.json())["error"]
    (call,) = await recorded()
    assert error.keys() == {"message", "type", "param", "code"}
    assert (call.call_id, call.status) == (reply.headers["X-Tapeduck-Call-Id"], reply.status)
    assert (call.error, call.response) == (error["message"], await reply.read())
    return reply.status, call.outcome, error["message"]


async def test_an_unreachable_upstream_is_a_502(proxy, client, recorded):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        reply = await client.post((await proxy(url)).chat, json=HELLO)
    assert await own_error(reply, recorded) == (
        502,
        "unreachable",
        f"tapeduck: no answer from {url}: connection refused",
    )


async def test_a_silent_upstream_is_a_504(proxy, gateway, client, recorded):
    gateway.answer = hang(threading.Event(), threading.Event())
    reply = await client.post((await proxy(idle_seconds=0.1)).chat, json=HELLO)
    assert (await own_error(reply, recorded))[:2] == (504, "unreachable")


async def test_only_silence_times_a_stream_out(proxy, gateway, client, recorded):
    async def answer(request, seen):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in traffic.stream(*"x" * 30)[:31]:
            await response.write(event)
            await asyncio.sleep(0.05)
        await asyncio.Event().wait()

    gateway.answer = answer
    reply = await client.post((await proxy(idle_seconds=1)).chat, json=STREAMED)
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.read()

    (call,) = await recorded()
    assert (call.reply_text, call.outcome) == ("x" * 30, "truncated")
    assert "idle_seconds" in call.error


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_request_over_the_limit_is_a_413(proxy, gateway, client, recorded, chunked):
    body = b"x" * 900_000
    reply = await client.post(
        (await proxy(max_request_size="400KB")).chat, data=_once(body) if chunked else body
    )
    status, outcome, message = await own_error(reply, recorded)
    assert (status, outcome, gateway.seen) == (413, "error", [])
    assert "409,600 bytes" in message


async def test_a_stalled_upload_is_a_408(proxy, client, recorded):
    started = await proxy(client_idle_seconds=0.1)
    reader, writer = await asyncio.open_connection("127.0.0.1", started.port)
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    assert await reader.readline() == b"HTTP/1.1 408 Request Timeout\r\n"
    writer.close()
    assert (await recorded())[0].cut


async def test_past_the_capture_limit_a_call_is_relayed_whole_and_recorded_as_cut(
    proxy, gateway, client, recorded
):
    gateway.answer = lambda request, seen: send_chunks(
        request, [seen.body], headers={"Content-Type": "audio/wav"}
    )
    started = await proxy(max_request_size=1000, max_capture_size=5000)
    body = bytes(range(256)) * 4000

    reply = await client.post(f"{started.url}/v1/audio/translations", data=body)

    assert await reply.read() == body
    (call,) = await recorded()
    assert (call.request, call.response, call.cut, call.outcome) == (body[:5000], body[:5000], True, "ok")


async def test_a_client_that_stops_reading_is_dropped(proxy, gateway, client, recorded):
    gateway.answer = lambda request, seen: send_chunks(request, (b"x" * 65536 for _ in range(10_000)))
    reply = await client.get(
        (await proxy(client_idle_seconds=0.2, max_capture_size=1000)).url + "/v1/endless"
    )

    assert (await recorded())[0].outcome == "cancelled"
    with pytest.raises(aiohttp.ClientError):
        await reply.read()


async def test_calls_share_a_connection_unless_a_body_was_left_unsent(proxy, client):
    """The rest of that body would be taken for the start of the next request."""
    ports = []

    async def refuse_unread(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        return web.Response(status=413)

    async def unfinished():
        yield b"the start"
        await asyncio.Event().wait()

    async with RawTestServer(refuse_unread) as upstream:
        started = await proxy(str(upstream.make_url("/v1")))
        for body in (b"whole", unfinished(), b"whole"):
            async with client.post(started.chat, data=body) as reply:
                assert reply.status == 413
    assert ports[0] == ports[1] != ports[2]


async def test_an_interim_response_is_passed_over(proxy, gateway, client):
    hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    gateway.answer = answer_raw(hints + b"HTTP/1.1 200 OK\r\n\r\nuntil it closes")
    reply = await client.post((await proxy()).chat, json=HELLO)
    assert (reply.status, await reply.read()) == (200, b"until it closes")


async def test_an_answer_that_is_not_http_is_a_502(proxy, gateway, client):
    gateway.answer = answer_raw(b"220 mail.example ready\r\n\r\n")
    reply = await client.post((await proxy()).chat, json=HELLO)
    assert reply.status == 502
    assert "not valid HTTP" in (await reply.json())["error"]["message"]
