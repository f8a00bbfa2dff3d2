"""Which headers pass through, which are recorded, and how aiohttp is kept from changing them."""

from collections.abc import Iterable
from functools import lru_cache

from aiohttp import hdrs, http_writer, web
from multidict import CIMultiDict

from tapeduck.wire.credentials import is_credential
from tapeduck.wire.headers import Headers
from tapeduck.wire.metadata import PREFIX

CALL_ID = "X-Tapeduck-Call-Id"
RECORD_HEADER = "X-Tapeduck-Record"
MAX_HEADER_SIZE = 96 << 10
MAX_HEADERS = 512
CLIENT_DEFAULTS = (hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.USER_AGENT, hdrs.CONTENT_TYPE)

ORIGIN = web.RequestKey("origin", str)
"""On an intercepted request: the scheme and host that the program meant it for."""

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_SERVER_DEFAULTS = (hdrs.CONTENT_TYPE, hdrs.DATE, hdrs.SERVER)
_serialize_utf8 = http_writer._serialize_headers


class SortedHeaders:
    """The headers of one message: those to send on, those to record, and the credentials among them."""

    __slots__ = ("forward", "record", "secrets")

    def __init__(self, raw: Iterable[tuple[bytes, bytes]], connection: str | None) -> None:
        forward, record = [], []
        spellings: dict[str, str] = {}
        self.secrets: list[bytes] = []
        for raw_name, raw_value in raw:
            name, lowered, forwarded, recorded, secret = _treatment(raw_name)
            try:
                sent = kept = raw_value.decode()
            except UnicodeDecodeError:
                sent, kept = raw_value.decode(errors="surrogateescape"), raw_value.decode("latin-1")
            if forwarded:
                # aiohttp drops a repeated header unless it is spelled as before.
                forward.append((spellings.setdefault(lowered, name), sent))
            if recorded:
                record.append((name, kept))
            elif secret:
                self.secrets.append(raw_value.rpartition(b" ")[2])
        self.forward = CIMultiDict(forward)
        self.record: Headers = tuple(record)
        if connection is not None and connection != "keep-alive":
            for name in connection.split(","):
                self.forward.popall(name.strip(), None)


@lru_cache(maxsize=1024)
def _treatment(raw_name: bytes) -> tuple[str, str, bool, bool, bool]:
    name = raw_name.decode("latin-1")
    lowered = name.lower()
    own_hop, secret = lowered in _HOP_BY_HOP, is_credential(lowered)
    return name, lowered, not (own_hop or lowered.startswith(PREFIX)), not (own_hop or secret), secret


class RelayedResponse(web.StreamResponse):
    """Adds no Date, Server or Content-Type that the upstream did not send."""

    def hold_headers(self) -> None:
        """Lets the headers share one packet with a body that is already here."""
        self._send_headers_immediately = False

    async def _prepare_headers(self) -> None:
        absent = [name for name in _SERVER_DEFAULTS if name not in self.headers]
        await super()._prepare_headers()
        for name in absent:
            self.headers.popall(name, None)


def keep_header_bytes() -> None:
    """aiohttp drops header bytes that are not UTF-8, such as the Latin-1 that Node and requests send."""
    http_writer._serialize_headers = _serialize


def _serialize(status_line: str, headers: CIMultiDict[str]) -> bytes:
    checked = _serialize_utf8(status_line, headers)
    if status_line.isascii() and "".join(headers.values()).isascii():
        return checked
    lines = [status_line, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode(errors="surrogateescape")
