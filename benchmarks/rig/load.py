"""A load generator on raw sockets, bounded in count and time. It sends the openai SDK's headers."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import uvloop

from benchmarks.rig.texts import PATHS, Request

_HEAD = (
    b"POST %s HTTP/1.1\r\nHost: 127.0.0.1:%d\r\nAccept-Encoding: gzip, deflate\r\n"
    b"Connection: keep-alive\r\nAccept: application/json\r\nContent-Type: application/json\r\n"
    b"User-Agent: OpenAI/Python 3.76.1\r\nX-Stainless-Lang: python\r\nX-Stainless-Package-Version: 3.76.1\r\n"
    b"X-Stainless-OS: Linux\r\nX-Stainless-Arch: x64\r\nX-Stainless-Runtime: CPython\r\n"
    b"X-Stainless-Runtime-Version: 3.11.7\r\n"
    b"Authorization: Bearer sk-bench-0123456789abcdefghijklmnopqrstuvwxyz\r\n"
    b"X-Stainless-Async: false\r\nx-stainless-retry-count: 0\r\nX-Reply: %d\r\n%sContent-Length: %d\r\n\r\n"
)
_LENGTH = re.compile(rb"(?i)content-length: *(\d+)")
_CALL_ID = re.compile(rb"X-Tapeduck-Call-Id: (\S+)")
_SENT_AT = re.compile(rb"@(\d+) ")


@dataclass
class Tally:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    chunk_delays: list[float] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)


class Connection:
    def __init__(self, port: int, protocol: str = "chat") -> None:
        self._port, self._path = port, PATHS[protocol].encode()

    async def __aenter__(self) -> "Connection":
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 20)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def begin(self, request: Request, chunks: int = 0, gap_ms: int = 5) -> bytes:
        """Sends the request, and returns the head of the response."""
        body, number = request
        streaming = b"X-Chunks: %d\r\nX-Gap-Ms: %d\r\n" % (chunks, gap_ms) if chunks else b""
        self._writer.write(_HEAD % (self._path, self._port, number, streaming, len(body)) + body)
        head = await self._reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(head + await self._reader.read(500))
        return head

    async def call(self, request: Request, tally: Tally, chunks: int = 0, gap_ms: int = 5) -> None:
        began = time.perf_counter()
        head = await self.begin(request, chunks, gap_ms)
        if length := _LENGTH.search(head):
            await self._reader.readexactly(int(length[1]))
        else:
            ending = b""
            while not ending.endswith(b"\r\n0\r\n\r\n"):
                if not (data := await self._reader.read(1 << 16)):
                    raise ConnectionResetError
                now, ending = time.monotonic_ns(), ending[-8:] + data
                tally.chunk_delays += [(now - int(sent)) / 1e9 for sent in _SENT_AT.findall(data)]
        tally.latencies.append(time.perf_counter() - began)
        tally.call_ids += [call_id.decode() for call_id in _CALL_ID.findall(head)]


def send(
    port: int,
    traffic: Callable[[], Iterator[Request]],
    calls: int,
    concurrency: int = 1,
    *,
    chunks: int = 0,
    rate: float | None = None,
    protocol: str = "chat",
) -> Tally:
    """Each connection follows its own conversations. `rate` limits the calls a second of all together."""
    tally = Tally()

    async def work(index: int) -> None:
        async with Connection(port, protocol) as connection:
            for number, request in zip(range(index, calls, concurrency), traffic(), strict=False):
                if rate and (wait := began + number / rate - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                await connection.call(request, tally, chunks)

    async def work_together() -> None:
        await asyncio.wait_for(asyncio.gather(*map(work, range(concurrency))), 900)

    next(traffic())
    began = time.perf_counter()
    uvloop.run(work_together())
    tally.seconds = time.perf_counter() - began
    return tally
