"""The recording of one call. Each method journals before the proxy passes the same bytes on.

The one exception: under load, events from the middle of a stream wait a moment, to share an append.
No client takes a stream for complete at those.
"""

import time

from msgspec.msgpack import Encoder

from tapeduck.proxy.recorder import Recorder
from tapeduck.store.ids import new_id
from tapeduck.store.journal.format import End, Kind, RequestHead, ResponseHead, pack
from tapeduck.store.records import Ending
from tapeduck.wire.compression import Undecodable, decompress, is_encoded
from tapeduck.wire.headers import Headers, header
from tapeduck.wire.masking import BODY_KEY_LENGTH, ERROR_KEY_LENGTH, Masker
from tapeduck.wire.registry import recognise

_ERROR_BODY_BYTES = 1 << 20
_HELD_CHUNK_BYTES = 4096
_encode = Encoder().encode


class Tape:
    """Does nothing once it has ended or lost a record, or if the tier is `off`."""

    def __init__(self, recorder: Recorder, head: RequestHead, secrets: list[bytes], limit: int) -> None:
        self._started = time.time()
        self._epoch = self._started - time.monotonic()  # so that a step of the clock alters no duration
        self.call_id = new_id(self._started)
        self.lost = self.written = False
        self.is_off = self._ended = head.tier == "off"
        self._recorder, self._head, self._secrets = recorder, head, secrets
        self._key = self.call_id.encode()
        self._request_room = self._response_room = limit
        self._request_masker = self._response_masker = Masker(secrets, BODY_KEY_LENGTH)
        self._encoded_error: tuple[str, bytearray] | None = None
        self._size = 0
        self._may_hold = False
        self._final_marks: tuple[bytes, ...] = ()
        self._held: list[bytes] = []
        self._arrivals: list[tuple[int, float]] = []
        self._begun = self._request_is_whole = self._cut = False

    def request(self, chunk: bytes, *, last: bool) -> None:
        """The request arrives, with all or the next part of its body."""
        if self._ended:
            return
        body = self._capped(self._request_masker.feed(chunk, last=last), self._request_room)
        self._request_room -= len(body)
        self._request_is_whole = last
        if not self._begun:
            self._begun = True
            head, masker = self._head, self._request_masker
            head.headers, head.path = masker.headers(head.headers), masker.text(head.path)
            head.query = head.query and masker.text(head.query)
            self._head.redacted |= self._request_masker.masked
            self._append(self._pack(Kind.REQUEST, _encode(self._head), body, self._started))
        elif body:
            self._append(self._pack(Kind.REQUEST_BODY, body=body))

    def response(self, status: int, headers: Headers, whole: bytes | None = None) -> None:
        """The response begins. If it is `whole` already, one append records and ends it."""
        if not self._begun:
            self.request(b"", last=False)
        if self._ended:
            return
        masker = self._response_masker = Masker(
            self._secrets, BODY_KEY_LENGTH if status < 300 else ERROR_KEY_LENGTH
        )
        headers = masker.headers(headers)
        if status >= 300:
            encoding = header(headers, "content-encoding")
            if encoding and is_encoded(encoding) and self._secrets:
                self._encoded_error = encoding, bytearray()
                headers = tuple(pair for pair in headers if pair[0].lower() != "content-encoding")
        head = self._pack(Kind.RESPONSE, _encode(ResponseHead(status, headers)))
        if whole is None:
            protocol = recognise(self._head.method, self._head.path)
            self._may_hold, self._final_marks = status == 200 and protocol.is_decoded, protocol.final_marks
            self._append(head)
        else:
            self.end("complete", last=whole, before=head)

    def chunk(self, chunk: bytes) -> None:
        if self._ended:
            return
        # Once a chunk ends inside an event, a final one could slip by in halves.
        if self._may_hold and (
            not chunk.endswith(b"\n\n") or any(map(chunk.__contains__, self._final_marks))
        ):
            self._may_hold = False
        if self._may_hold and len(chunk) < _HELD_CHUNK_BYTES and self._recorder.hold(self):
            self._held.append(chunk)
            self._arrivals.append((len(chunk), self._epoch + time.monotonic()))
            return
        if records := self._release() + self._response_body(chunk, last=False):
            self._append(records)

    def flush(self) -> None:
        """Journals the chunks that were held."""
        if record := self._release():
            self._append(record)

    def end(
        self, ending: Ending, error: str | None = None, *, last: bytes = b"", before: bytes = b""
    ) -> None:
        """Only the first ending counts. `last` is the final part of the response."""
        if not self._begun:
            self.request(b"", last=False)
        if self._ended:
            return
        self._ended = True
        self._cut |= not self._request_is_whole
        if ending == "client_left" and self._recorder.is_stopping:
            ending = "interrupted"  # it was we who hung up
        body = self._release() + self._response_body(last, last=True)
        masked = self._request_masker.masked or self._response_masker.masked
        self._append(
            before + body + self._pack(Kind.END, _encode(End(ending, self._size, error, masked, self._cut)))
        )

    def last_words(self) -> bytes:
        end = End("interrupted", self._size, "the rest of the call could not be recorded", cut=True)
        return self._pack(Kind.END, _encode(end))

    def _release(self) -> bytes:
        if not self._held:
            return b""
        record = self._response_body(b"".join(self._held), last=False, arrivals=self._arrivals)
        self._held, self._arrivals = [], []
        return record

    def _response_body(
        self, chunk: bytes, *, last: bool, arrivals: list[tuple[int, float]] | None = None
    ) -> bytes:
        if self._encoded_error is not None:
            # A key cannot be found in compressed bytes, so an error is held and recorded plain.
            encoding, held = self._encoded_error
            held += self._capped(chunk, _ERROR_BODY_BYTES - len(held))
            if not last:
                return b""
            try:
                chunk = decompress([bytes(held)], encoding, 8 * _ERROR_BODY_BYTES, whole=False)[0]
            except Undecodable:
                chunk = bytes(held)
        body = self._capped(self._response_masker.feed(chunk, last=last), self._response_room)
        self._response_room -= len(body)
        meta = _encode(arrivals) if arrivals and len(body) == len(chunk) else b""
        return body and self._pack(Kind.RESPONSE_BODY, meta, body)

    def _capped(self, body: bytes, room: int) -> bytes:
        if len(body) <= room:
            return body
        self._cut = True
        return body[:room]

    def _pack(self, kind: Kind, meta: bytes = b"", body: bytes = b"", at: float = 0.0) -> bytes:
        self._size += len(body)
        return pack(
            self._recorder.journal.marker, kind, self._key, at or self._epoch + time.monotonic(), meta, body
        )

    def _append(self, records: bytes) -> None:
        if not self.lost:
            self._recorder.append(self, records)
