"""Forwarding one call.

The bytes are the same in both directions, and each is journalled before it is passed on. Nothing is
parsed, added or retried, and a response that breaks off is broken off for the client too.
"""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import aiohttp
from aiohttp import hdrs, web

from tapeduck.proxy import errors, websocket
from tapeduck.proxy.client import Answer, Client
from tapeduck.proxy.errors import ProxyError
from tapeduck.proxy.headers import CALL_ID, RelayedResponse, SortedHeaders
from tapeduck.proxy.outbound import Outbound, Rewrite, address
from tapeduck.proxy.recorder import Recorder
from tapeduck.proxy.routing import InnerProxy, Router
from tapeduck.proxy.settings import ProxySettings
from tapeduck.proxy.tape import Tape
from tapeduck.proxy.upload import Upload
from tapeduck.store.journal.format import RequestHead

_RESET = struct.pack("ii", 1, 0)
_SMALL_WRITE_BYTES = 16 << 10
_UPSTREAM_ERRORS = (aiohttp.ClientError, OSError, aiohttp.http.HttpProcessingError)


class Withheld(web.Response):
    """An upstream's response, recorded and not yet sent: see `Rewrite.withholds`."""


class Relay:
    def __init__(
        self,
        settings: ProxySettings,
        router: Router,
        client: Client,
        recorder: Recorder,
        code_version: Callable[[], str | None] = lambda: None,
        window_config: str | None = None,
        tag_key: Callable[[str], str] = lambda key: "",
    ) -> None:
        self._settings, self._router, self._client, self._recorder = settings, router, client, recorder
        self._code_version, self._window_config, self._tag_key = code_version, window_config, tag_key

    async def handle(self, request: web.BaseRequest, rewrite: Rewrite | None = None) -> web.StreamResponse:
        try:
            outbound = self.address(request, rewrite)
        except ProxyError as error:
            return error.response()  # unrecorded, or anyone who reaches the port could fill the disk
        return await self.send(request, outbound)

    def address(self, request: web.BaseRequest, rewrite: Rewrite | None) -> Outbound:
        return address(
            request, self._router, self._code_version(), self._window_config, self._tag_key, rewrite
        )

    async def send(self, request: web.BaseRequest, outbound: Outbound) -> web.StreamResponse:
        tape = Tape(self._recorder, outbound.head, outbound.secrets, self._settings.max_capture_size)
        notice = self._recorder.journal.notice
        notice.in_flight += 1
        try:
            forward = self._forward_socket if websocket.is_handshake(request) else self._forward
            return await forward(request, outbound, tape)
        except ProxyError as error:
            tape.response(error.status, (("Content-Type", "application/json"),))
            tape.end(error.ending, str(error), last=error.body)
            return error.response(None if tape.is_off else {CALL_ID: tape.call_id})
        finally:
            notice.in_flight -= 1
            tape.end("client_left")

    async def _forward(self, request: web.BaseRequest, outbound: Outbound, tape: Tape) -> web.StreamResponse:
        upload, rewrite = Upload(request, tape, self._settings), outbound.rewrite
        body = await upload.begin() if rewrite is None else upload.whole(rewrite.body)
        self._require_record(tape)
        with ExitStack() as held:
            try:
                trip = await self._client.connect(outbound)
                held.callback(trip.close)
                answer = await trip.ask(outbound, body)
            except _UPSTREAM_ERRORS as error:
                raise errors.unreachable(outbound.upstream, error) from None
            if self._router.inner_proxies is not None and CALL_ID in answer.headers:
                self._router.inner_proxies.setdefault(outbound.upstream, InnerProxy())
            if rewrite is not None and rewrite.withholds(answer.status):
                return await self._withhold(answer, tape)
            return await self._answer(request, answer, tape)

    async def _forward_socket(
        self, request: web.BaseRequest, outbound: Outbound, tape: Tape
    ) -> web.StreamResponse:
        def new_tape(head: RequestHead) -> Tape:
            return Tape(self._recorder, head, outbound.secrets, self._settings.max_capture_size)

        tape.request(b"", last=True)
        self._require_record(tape)
        try:
            upstream = await websocket.connect(self._client.sockets, outbound, self._settings)
        except websocket.NotUpgraded as refusal:
            async with refusal.answer as plain:
                answer = Answer(plain.status, plain.reason, plain.headers, plain.raw_headers, plain.content)
                return await self._answer(request, answer, tape)
        except _UPSTREAM_ERRORS as error:
            raise errors.unreachable(outbound.upstream, error) from None
        async with upstream:
            return await websocket.SocketRelay(upstream, tape, outbound.head, new_tape, self._settings).run(
                request
            )

    async def _answer(self, request: web.BaseRequest, answer: Answer, tape: Tape) -> web.StreamResponse:
        headers = SortedHeaders(answer.raw_headers, answer.headers.get(hdrs.CONNECTION))
        if not tape.is_off:
            headers.forward[CALL_ID] = tape.call_id
        response = RelayedResponse(status=answer.status, reason=answer.reason, headers=headers.forward)
        content = answer.content
        whole = content.read_nowait() if content.is_eof() and content.exception() is None else None
        tape.response(answer.status, headers.record, whole)
        self._require_record(tape)
        try:
            if whole is not None:
                response.hold_headers()
            await response.prepare(request)
            if whole is not None:
                await self._write(request, response, whole, last=True)
            elif not await self._stream(request, content, response, tape):
                _break_off(request)
        except (ConnectionError, TimeoutError):
            tape.end("client_left")
            if request.transport:
                request.transport.abort()
        return response

    async def _withhold(self, answer: Answer, tape: Tape) -> "Withheld":
        headers = SortedHeaders(answer.raw_headers, answer.headers.get(hdrs.CONNECTION))
        tape.response(answer.status, headers.record)
        body = bytearray()
        try:
            async for chunk in answer.content.iter_any():
                tape.chunk(chunk)
                body += chunk
        except _UPSTREAM_ERRORS as error:
            message = f"the upstream broke off its response: {errors.cause(error)}"
            tape.end("upstream_broke", message)
            raise ProxyError(502, "upstream_broke", message) from None
        tape.end("complete")
        self._require_record(tape)
        headers.forward[CALL_ID] = tape.call_id
        return Withheld(status=answer.status, headers=headers.forward, body=bytes(body))

    async def _stream(
        self,
        request: web.BaseRequest,
        content: aiohttp.StreamReader,
        response: web.StreamResponse,
        tape: Tape,
    ) -> bool:
        """Relays chunks as they arrive. Returns whether the response came to its proper end."""
        remaining = response.content_length
        while True:
            try:
                chunk = await content.readany()
            except _UPSTREAM_ERRORS as error:
                chunk = content._read_nowait(-1)  # aiohttp raises before it hands over what had arrived
                if not chunk:
                    tape.end("upstream_broke", f"the upstream broke off its response: {errors.cause(error)}")
                    return False
            if remaining is not None:
                remaining -= len(chunk)
            is_last = not chunk or remaining == 0
            if is_last:
                tape.end("complete", last=chunk)
            else:
                tape.chunk(chunk)
            if self._must_refuse(tape):
                return False
            await self._write(request, response, chunk, last=is_last)
            if is_last:
                return True

    def _write(
        self, request: web.BaseRequest, response: web.StreamResponse, chunk: bytes, *, last: bool
    ) -> Awaitable[None]:
        """Times out if the client stops reading."""
        write = response.write_eof(chunk) if last else response.write(chunk)
        transport = request.transport
        if transport is None or (len(chunk) <= _SMALL_WRITE_BYTES and not transport.get_write_buffer_size()):
            return write  # it cannot block, and a timer for each chunk is dear
        return asyncio.wait_for(write, self._settings.client_idle_seconds)

    def _must_refuse(self, tape: Tape) -> bool:
        return tape.lost and self._settings.on_record_failure == "refuse"

    def _require_record(self, tape: Tape) -> None:
        if self._must_refuse(tape):
            message = "the call cannot be recorded, and on_record_failure is 'refuse'"
            raise ProxyError(503, "not_recorded", message)


def _break_off(request: web.BaseRequest) -> None:
    """Sends what was written, but not the end of the body: SDKs take a clean end for success."""
    if request.transport is None:
        return
    if request.version < aiohttp.HttpVersion11:
        # HTTP/1.0 ends a body by closing, so only a reset tells it apart.
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
    request.transport.close()
