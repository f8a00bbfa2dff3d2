"""A gateway that costs next to nothing, so that the relay in front of it is what gets measured.

Each chunk of a stream carries the moment at which it was sent. A second argument names a file of replies
to give, one a line.
"""

import asyncio
import re
import sys
import time
from pathlib import Path

import uvloop

from benchmarks.rig.texts import reply_text

_HEADER = re.compile(rb"(?i)\r\n(content-length|x-reply|x-chunks|x-gap-ms): *(\d+)")
_START = b'{"id":"chatcmpl-%d","created":1772366400,"model":"gpt-4o-2024-08-06",'
_USAGE = b'"usage":{"prompt_tokens":%d,"completion_tokens":75,"total_tokens":%d}}'
_HEAD = b"HTTP/1.1 200 OK\r\nServer: bench\r\nX-Request-Id: req_%d\r\nContent-Type: %s\r\n%s\r\n\r\n"
_MESSAGE = b'"type":"message","role":"assistant","content":[{"type":"%s","text":"%s"}]'
_REPLIES = Path(sys.argv[2]).read_bytes().splitlines() if sys.argv[2:] else []


def _reply(path: bytes, number: int, tokens: int) -> bytes:
    text, usage = reply_text(number).encode(), b'"usage":{"input_tokens":%d,"output_tokens":75}}' % tokens
    if path.endswith(b"/messages"):
        return _START % number + _MESSAGE % (b"text", text) + b',"stop_reason":"end_turn",' + usage
    if path.endswith(b"/responses"):
        item = b'{"id":"msg_%d",%s}' % (number, _MESSAGE % (b"output_text", text))
        return _START % number + b'"object":"response","status":"completed","output":[%s],' % item + usage
    message = b'"message":{"role":"assistant","content":"%s"}' % text
    choices = b'"object":"chat.completion","choices":[{"index":0,%s,"finish_reason":"stop"}],' % message
    return _START % number + choices + _USAGE % (tokens, tokens + 75)


class Gateway(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._buffer = transport, bytearray()
        self._streaming: asyncio.Task[None] | None = None

    def connection_lost(self, error: Exception | None) -> None:
        if self._streaming:
            self._streaming.cancel()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if (end := self._buffer.find(b"\r\n\r\n")) < 0:
            return
        fields = {name.lower(): int(value) for name, value in _HEADER.findall(bytes(self._buffer[:end]))}
        size = fields.get(b"content-length", 0)
        if len(self._buffer) < end + 4 + size:
            return
        path = bytes(self._buffer[: self._buffer.find(b" HTTP")])
        self._buffer.clear()
        number = fields.get(b"x-reply", 0)
        if chunks := fields.get(b"x-chunks"):
            usage = _USAGE % (size // 4, size // 4 + 75)
            self._streaming = asyncio.create_task(
                self._stream(number, chunks, fields[b"x-gap-ms"] / 1000, usage)
            )
            return
        body = _REPLIES[number] if _REPLIES else _reply(path, number, size // 4)
        self._transport.write(_HEAD % (number, b"application/json", b"Content-Length: %d" % len(body)) + body)

    async def _stream(self, number: int, chunks: int, gap: float, usage: bytes) -> None:
        start = _START % number + b'"object":"chat.completion.chunk","choices":[{"index":0,'
        self._transport.write(_HEAD % (number, b"text/event-stream", b"Transfer-Encoding: chunked"))
        for _ in range(chunks):
            await asyncio.sleep(gap)
            self._event(start + b'"delta":{"content":"@%d "},"finish_reason":null}]}' % time.monotonic_ns())
        self._event(start + b'"delta":{},"finish_reason":"stop"}],' + usage)
        self._event(b"[DONE]")
        self._transport.write(b"0\r\n\r\n")

    def _event(self, data: bytes) -> None:
        self._transport.write(b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data))


async def main() -> None:
    reply_text(0)
    server = await asyncio.get_running_loop().create_server(
        Gateway, "127.0.0.1", int(sys.argv[1]), backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
