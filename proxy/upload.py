"""A request body on its way through the proxy."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from tapeduck.proxy.errors import ProxyError, too_large
from tapeduck.proxy.settings import ProxySettings
from tapeduck.proxy.tape import Tape
from tapeduck.wire.registry import recognise

_HELD_BYTES = 256 << 10
"""A body up to this size is read whole and journalled in one append. A larger one streams through."""


class Upload:
    def __init__(self, request: web.BaseRequest, tape: Tape, settings: ProxySettings) -> None:
        self._request, self._content, self._tape, self._settings = request, request.content, tape, settings
        self._size = 0

    async def begin(self) -> bytes | AsyncIterator[bytes] | None:
        """Journals the request, and returns the body to send."""
        request, size = self._request, self._request.content_length
        self._check_size(size or 0)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not self._content.is_eof() and (size is None or size > _HELD_BYTES):
            self._tape.request(b"", last=False)
            return self._chunks()
        parts = []
        while not self._content.at_eof():
            parts.append(await self._read())
        return self.whole(b"".join(parts))

    def whole(self, body: bytes) -> bytes | None:
        """In place of `begin`, for a body that has been read."""
        self._tape.request(body, last=True)
        return body if body or self._request.body_exists else None

    async def _chunks(self) -> AsyncIterator[bytes]:
        is_last = False
        while not is_last:
            chunk = await self._read()
            is_last = self._content.at_eof()
            self._tape.request(chunk, last=is_last)
            if chunk:
                yield chunk

    async def _read(self) -> bytes:
        try:
            chunk = self._content.read_nowait()
            if not chunk:
                async with asyncio.timeout(self._settings.client_idle_seconds):
                    chunk = await self._content.readany()
        except TimeoutError:
            raise ProxyError(408, "request_timeout", "the request body stopped arriving") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise ProxyError(400, "invalid_body", "the request body broke off", "client_left") from None
        self._size += len(chunk)
        self._check_size(self._size)
        return chunk

    def _check_size(self, size: int) -> None:
        """Only the calls that tapeduck decodes have a limit. Files and audio of any size stream through."""
        limit = self._settings.max_request_size
        if size > limit and recognise(self._request.method, self._request.path).is_decoded:
            raise too_large(limit)
