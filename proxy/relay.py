"""Forwarding one call.

The bytes are the same in both directions, and each is journalled before it is passed on. Nothing is
parsed, added or retried, and a response that breaks off is broken off for the client too.
"""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict
from yarl import URL

from tapeduck.proxy import errors
from tapeduck.proxy.errors import ProxyError
from tapeduck.proxy.headers import CALL_ID, RelayedResponse, Sorted
from tapeduck.proxy.recorder import Recorder
from tapeduck.proxy.routing import Router
from tapeduck.proxy.settings import ProxySettings
from tapeduck.proxy.tape import Tape
from tapeduck.store.journal.format import RequestHead
from tapeduck.store.wire.credentials import split_query
from tapeduck.store.wire.endpoints import classify
from tapeduck.store.wire.jsontext import clean
from tapeduck.store.wire.metadata import lower_tier

_HELD_REQUEST_BYTES = 256 << 10
"""A request up to this size is read whole and journalled in one append. A larger one streams through."""
_RESET = struct.pack("ii", 1, 0)
_KEY_HEADERS = (hdrs.AUTHORIZATION, "api-key", "x-api-key")
_UPSTREAM_ERRORS = (aiohttp.ClientError, OSError, aiohttp.http.HttpProcessingError)


class Relay:
    def __init__(
        self,
        settings: ProxySettings,
        router: Router,
        session: aiohttp.ClientSession,
        recorder: Recorder,
        code_version: Callable[[], str | None],
        window_config: str | None,
    ) -> None:
        self.is_stopping = False
        self._settings, self._router, self._session, self._recorder = settings, router, session, recorder
        self._code_version, self._window_config = code_version, window_config

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            url, headers, head, secrets = self._address(request)
        except ProxyError as error:
            return error.response()  # unrecorded, or anyone who reaches the port could fill the disk
        tape = Tape(self._recorder, head, secrets, self._settings.max_capture_size)
        notice = self._recorder.journal.notice
        notice.in_flight += 1
        try:
            body = await self._receive(request, tape)
            async with await self._send(request, url, headers, body, head.upstream or "") as answer:
                return await self._answer(request, answer, tape)
        except ProxyError as error:
            tape.request(b"", last=True)
            tape.response(error.status, (("Content-Type", "application/json"),))
            tape.end(error.ending, str(error), last=error.body)
            return error.response(None if tape.is_off else {CALL_ID: tape.call_id})
        finally:
            notice.in_flight -= 1
            tape.end("interrupted" if self.is_stopping else "client_left")

    def _address(self, request: web.BaseRequest) -> tuple[URL, CIMultiDict[str], RequestHead, list[bytes]]:
        """Where the request goes and with which headers, what to record of that, and its keys."""
        token_header = self._router.admit(request.headers)
        path, mark, query = request.raw_path.partition("?")
        target, rest = self._router.resolve(path)
        headers = Sorted(request.raw_headers, request.headers.get(hdrs.CONNECTION))
        if token_header is not None:
            headers.forward.popall(token_header, None)
        if target.credential is not None:
            for name in _KEY_HEADERS:
                headers.forward.popall(name, None)
            name, value = target.credential
            headers.forward[name] = value
            headers.secrets.append(value.rpartition(" ")[2].encode())
        kept_query = None
        if query:
            kept_query, query_secrets = split_query(clean(query))
            headers.secrets += [secret.encode() for secret in query_secrets]
        head = RequestHead(
            request.method,
            clean(path),
            kept_query or None,
            target.url,
            headers.record,
            self._code_version(),
            self._window_config,
            lower_tier(self._router.tier(path), request.headers.get("X-Tapeduck-Record")),
        )
        return URL(target.encoded + rest + mark + query, encoded=True), headers.forward, head, headers.secrets

    async def _receive(self, request: web.BaseRequest, tape: Tape) -> "bytes | _Upload":
        size = request.content_length
        is_model_call = classify(request.method, request.path) != "other"
        upload = _Upload(request, tape, self._settings, limited=is_model_call)
        if size is not None:
            upload.check_size(size)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body: bytes | _Upload = upload
        if request.content.is_eof() or (size is not None and size <= _HELD_REQUEST_BYTES):
            body = await upload.read_whole()
        tape.request(body if isinstance(body, bytes) else b"", last=body is not upload)
        if self._must_refuse(tape):
            raise _unrecorded()
        return body

    async def _send(
        self,
        request: web.BaseRequest,
        url: URL,
        headers: CIMultiDict[str],
        body: "bytes | _Upload",
        upstream: str,
    ) -> aiohttp.ClientResponse:
        data = body.chunks() if isinstance(body, _Upload) else body or None
        try:
            return await self._session.request(
                request.method, url, headers=headers, data=data, allow_redirects=False
            )
        except _UPSTREAM_ERRORS as error:
            if isinstance(body, _Upload) and body.failure:
                raise body.failure from None
            raise errors.unreachable(upstream, error) from None

    async def _answer(
        self, request: web.BaseRequest, answer: aiohttp.ClientResponse, tape: Tape
    ) -> web.StreamResponse:
        headers = Sorted(answer.raw_headers, answer.headers.get(hdrs.CONNECTION))
        if not tape.is_off:
            headers.forward[CALL_ID] = tape.call_id
        response = RelayedResponse(status=answer.status, reason=answer.reason, headers=headers.forward)
        content = answer.content
        if not request.content.is_eof():
            tape.note_cut()  # the upstream answered without waiting for the whole upload
        whole = content.read_nowait() if content.is_eof() and content.exception() is None else None
        tape.response(answer.status, headers.record, whole)
        if self._must_refuse(tape):
            raise _unrecorded()
        try:
            if whole is not None:
                response.hold_headers()
            await response.prepare(request)
            if whole is not None:
                await response.write_eof(whole)
            elif not await self._stream(request, content, response, tape, answer.content_length):
                _break_off(request)
        except (ConnectionError, TimeoutError):
            tape.end("client_left")
            if request.transport:
                request.transport.abort()
        return response

    async def _stream(
        self,
        request: web.BaseRequest,
        content: aiohttp.StreamReader,
        response: web.StreamResponse,
        tape: Tape,
        remaining: int | None,
    ) -> bool:
        """Relays chunks as they arrive. Returns whether the response came to its proper end."""
        transport = request.transport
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
            write = response.write_eof(chunk) if is_last else response.write(chunk)
            if transport is not None and (transport.get_write_buffer_size() or len(chunk) > 16384):
                await asyncio.wait_for(write, self._settings.client_idle_seconds)
            else:
                await write  # it cannot block, and a timer for each chunk is dear
            if is_last:
                return True

    def _must_refuse(self, tape: Tape) -> bool:
        return tape.lost and self._settings.on_record_failure == "refuse"


class _Upload:
    """A request body on its way through. aiohttp hides what a body raises, so `failure` keeps it."""

    def __init__(
        self, request: web.BaseRequest, tape: Tape, settings: ProxySettings, *, limited: bool
    ) -> None:
        self.failure: ProxyError | None = None
        self._content, self._tape, self._settings, self._limited = request.content, tape, settings, limited
        self._size = 0

    def check_size(self, size: int) -> None:
        if self._limited and size > self._settings.max_request_size:
            raise self._fail(errors.too_large(self._settings.max_request_size))

    async def read_whole(self) -> bytes:
        parts = []
        while not self._content.at_eof():
            parts.append(await self._read())
        return b"".join(parts)

    async def chunks(self) -> AsyncIterator[bytes]:
        while not self._content.at_eof():
            chunk = await self._read()
            self._tape.request(chunk, last=self._content.at_eof())
            if chunk:
                yield chunk

    async def _read(self) -> bytes:
        try:
            chunk = self._content.read_nowait()
            if not chunk:
                chunk = await asyncio.wait_for(self._content.readany(), self._settings.client_idle_seconds)
        except TimeoutError:
            raise self._fail(
                ProxyError(408, "request_timeout", "the request body stopped arriving")
            ) from None
        except (web.RequestPayloadError, aiohttp.http.HttpProcessingError, ConnectionError):
            error = ProxyError(400, "invalid_body", "the request body broke off", "client_left")
            raise self._fail(error) from None
        self._size += len(chunk)
        self.check_size(self._size)
        return chunk

    def _fail(self, error: ProxyError) -> ProxyError:
        self._tape.note_cut()
        self.failure = error
        return error


def _unrecorded() -> ProxyError:
    return ProxyError(503, "not_recorded", "the call cannot be recorded, and on_record_failure is 'refuse'")


def _break_off(request: web.BaseRequest) -> None:
    """Sends what was written, but not the end of the body: SDKs take a clean end for success."""
    if request.transport is None:
        return
    if request.version < aiohttp.HttpVersion11:
        # HTTP/1.0 ends a body by closing, so only a reset tells it apart.
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
    request.transport.close()
