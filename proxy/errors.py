"""Errors that the proxy answers with itself, in OpenAI's shape so that SDKs show the message."""

import errno
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tapeduck.store.records import Ending
from tapeduck.wire.jsontext import dumps

if TYPE_CHECKING:  # `exec` starts its program before aiohttp is loaded
    from aiohttp import web


class ProxyError(Exception):
    def __init__(self, status: int, code: str, message: str, ending: Ending = "refused") -> None:
        super().__init__(f"tapeduck: {message}")
        self.status, self.code, self.ending = status, code, ending

    @property
    def body(self) -> bytes:
        return dumps(
            {"error": {"message": str(self), "type": "tapeduck_error", "param": None, "code": self.code}}
        )

    def response(self, headers: Mapping[str, str] | None = None) -> "web.Response":
        from aiohttp import web

        return web.Response(
            status=self.status, body=self.body, content_type="application/json", headers=headers
        )


def too_large(limit: int) -> ProxyError:
    message = f"the request body is over the limit of {limit:,} bytes (max_request_size under [proxy])"
    return ProxyError(413, "request_too_large", message)


def unreachable(upstream: str, error: BaseException) -> ProxyError:
    import aiohttp

    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return ProxyError(504, "upstream_timeout", f"connecting to {upstream} timed out", "unreachable")
    if isinstance(error, TimeoutError):
        return ProxyError(504, "upstream_timeout", f"{upstream} sent no answer in time", "unreachable")
    return ProxyError(
        502, "upstream_unreachable", f"no answer from {upstream}: {cause(error)}", "unreachable"
    )


def cause(error: BaseException) -> str:
    """In our own words, for aiohttp's may quote a URL with a key in it."""
    import aiohttp

    match error:
        case TimeoutError():
            return "it went silent for longer than idle_seconds"
        case aiohttp.ClientConnectorCertificateError():
            return f"its certificate is not trusted ({error.certificate_error}); see ca_file under [network]"
        case aiohttp.ClientSSLError():
            return f"TLS failed ({error.os_error})"
        case aiohttp.ClientConnectorDNSError():
            return "its host name is not known"
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return "the outbound HTTP proxy refused the connection"
        case OSError() if error.errno and error.errno in errno.errorcode:
            return os.strerror(error.errno).lower()
        case aiohttp.ServerDisconnectedError() | aiohttp.ClientPayloadError() | ConnectionError():
            return "it closed the connection"
        case aiohttp.ClientResponseError() | aiohttp.http.HttpProcessingError():
            return "its answer is not valid HTTP"
    return type(error).__name__
