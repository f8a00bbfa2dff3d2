"""A connection to an upstream: aiohttp's, but strict about where a response ends."""

import time
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage


class UpstreamConnection(ResponseHandler):
    _is_answered = False
    _heard_at = 0.0

    def set_response_params(self, **params: Any) -> None:
        self._is_answered = False
        super().set_response_params(**params)

    def feed_data(self, data: tuple[RawResponseMessage, aiohttp.StreamReader], size: int = 0) -> None:
        head, body = data
        if head.code >= 200:
            body.on_eof(self._note_answered)
        super().feed_data(data, size)

    def data_received(self, data: bytes) -> None:
        if data and self._is_answered:
            self.close()  # or the next call would take these bytes for its answer
        else:
            super().data_received(data)

    def set_exception(self, exc: BaseException, *cause: BaseException) -> None:
        if isinstance(exc, HttpProcessingError):
            self._break_body(exc)  # aiohttp would leave its reader waiting
        super().set_exception(exc, *cause)

    def connection_lost(self, exc: BaseException | None) -> None:
        if exc is not None:
            self._break_body(exc)  # aiohttp would take a reset for the end of a body that has no length
        super().connection_lost(exc)

    def stop_timeout(self) -> None:
        self._drop_timeout()

    def _note_answered(self) -> None:
        self._is_answered = True

    def _break_body(self, error: BaseException) -> None:
        if not self.upgraded and self._payload is not None and not self._payload.is_eof():
            self._payload.set_exception(error)

    def _reschedule_timeout(self) -> None:
        """aiohttp sets a new idle timer for each chunk. This keeps one, and extends it when it runs out."""
        self._heard_at = time.monotonic()
        if self._read_timeout_handle is None:
            super()._reschedule_timeout()

    def _on_read_timeout(self) -> None:
        left = self._heard_at + (self.read_timeout or 0) - time.monotonic()
        if left > 0:
            self._read_timeout_handle = self._loop.call_later(left, self._on_read_timeout)
        else:
            super()._on_read_timeout()
