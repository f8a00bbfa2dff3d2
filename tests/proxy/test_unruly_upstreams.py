"""Upstreams that break HTTP's rules, written straight to the socket."""

import asyncio
import socket
import struct
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest

from tapeduck.proxy.addresses import url_of


def reply(body, status=b"200 OK"):
    return b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


@pytest.fixture
async def before(proxy):
    """Starts a proxy before an upstream that awaits `answer(head, reader, writer)` for each request."""
    async with AsyncExitStack() as stack:

        async def start(answer, **settings):
            async def serve(reader, writer):
                stack.callback(writer.transport.abort)
                with suppress(EOFError, ConnectionError, asyncio.CancelledError):
                    while True:
                        await answer(await reader.readuntil(b"\r\n\r\n"), reader, writer)

            server = await asyncio.start_server(serve, "127.0.0.1", 0)
            stack.callback(server.close)
            return (await proxy(f"{url_of(server.sockets[0])}/v1", **settings)).url + "/v1"

        yield start


@pytest.mark.parametrize("first", [reply(b"ann"), reply(b""), b"HTTP/1.1 204 No Content\r\n\r\n"])
@pytest.mark.parametrize(
    "surplus", [reply(b"surplus"), reply(b"", b"408 Request Timeout"), b"HTTP/1.1 200 O"]
)
async def test_bytes_on_an_idle_connection_answer_no_call(before, client, first, surplus):
    is_idle, hung_up = asyncio.Event(), asyncio.Event()

    async def answer(head, reader, writer):
        name = head.split()[1].removeprefix(b"/v1/")
        writer.write(first if name == b"ann" else reply(name))
        if name == b"ann":
            await is_idle.wait()
            writer.write(surplus)
            await reader.read()
            hung_up.set()

    url = await before(answer)
    await (await client.get(f"{url}/ann")).read()
    is_idle.set()
    await asyncio.wait_for(hung_up.wait(), 3)  # sooner than the pool would drop it
    assert [await (await client.get(f"{url}/{name}")).text() for name in ("bob", "cy")] == ["bob", "cy"]


def reset(writer):
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()


@pytest.mark.parametrize(
    ("start", "breach", "cause"),
    [
        (b"Connection: close\r\n\r\nhalf", reset, "connection reset"),
        (
            b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
            lambda writer: writer.write(b"HTTP/1.1 500 Oops\r\n\r\n"),
            "not valid HTTP",
        ),
    ],
)
async def test_a_body_that_breaks_is_neither_ended_nor_waited_for(
    before, client, recorded, start, breach, cause
):
    has_half = asyncio.Event()

    async def answer(head, reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n" + start)
        await has_half.wait()
        breach(writer)

    response = await client.get(f"{await before(answer)}/file")
    assert await response.content.readexactly(4) == b"half"
    has_half.set()
    with pytest.raises(aiohttp.ClientPayloadError):
        await asyncio.wait_for(response.read(), 30)
    (call,) = await recorded()
    assert (call.outcome, call.response, cause in call.error) == ("truncated", b"half", True)


@pytest.mark.parametrize(
    ("said", "size"), [(b"HTTP/1.1 103 Early Hints\r\n\r\n", 2), (b"", 20_000_000)], ids=["hints", "unread"]
)
async def test_an_upstream_that_stalls_before_its_answer_times_out(before, client, said, size):
    async def answer(head, reader, writer):
        writer.write(said)
        await asyncio.Event().wait()

    async def body():
        yield bytes(size)

    url = await before(answer, idle_seconds=0.2, max_capture_size=1000)
    sending = client.post(f"{url}/files", data=body(), headers={"Content-Length": str(size)})
    assert (await asyncio.wait_for(sending, 30)).status == 504


async def test_a_slow_client_is_not_taken_for_a_silent_upstream(before, client):
    async def answer(head, reader, writer):
        await reader.readuntil(b"0\r\n\r\n")
        writer.write(reply(b"ok"))

    async def body():
        yield b"start"
        await asyncio.sleep(1.5)
        yield b"end"

    assert (await client.post(f"{await before(answer, idle_seconds=1)}/files", data=body())).status == 200


async def test_an_empty_chunked_body_is_sent_with_a_length(before):
    async def answer(head, reader, writer):
        writer.write(reply(b"", b"200 OK" if b"Content-Length: 0" in head else b"411 Length Required"))

    port = int((await before(answer)).removesuffix("/v1").rpartition(":")[2])
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /v1/cancel HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n")
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()
