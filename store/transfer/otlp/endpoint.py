"""An OTLP/HTTP endpoint. It is set up by the variables that OpenTelemetry's SDKs read."""

import http.client
import os
import re
import ssl
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from tapeduck.store.errors import TapeduckError, UsageError
from tapeduck.store.transfer.loose import Fields
from tapeduck.store.transfer.otlp import protobuf
from tapeduck.wire.jsontext import Json, dumps

_TIMEOUT_SECONDS = 30
_ANSWER_BYTES = 64 << 10
_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_HEADER = re.compile(r"[\w.-]+=[ -~]*", re.ASCII)


class TooLarge(TapeduckError):
    """The endpoint would take less."""


def is_endpoint(where: str) -> bool:
    return where.lower().startswith(("http://", "https://"))


class Endpoint:
    def __init__(self, url: str, tls: ssl.SSLContext | None = None, http_proxy: str | None = None) -> None:
        self.url = _traces_url(url)
        self._headers = _headers()
        self._media = _PROTOBUF if _setting("PROTOCOL") == "http/protobuf" else _JSON
        proxies = dict.fromkeys(("http", "https"), http_proxy) if http_proxy else {}
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=tls), _NoRedirects
        )

    def send(self, request: Json) -> tuple[int, str | None]:
        """Returns how many spans the endpoint took and then rejected, and why. Raises TapeduckError."""
        body = dumps(request) if self._media == _JSON else protobuf.encode(request)
        post = urllib.request.Request(self.url, body, self._headers | {"Content-Type": self._media})
        try:
            with self._opener.open(post, timeout=_TIMEOUT_SECONDS) as response:
                return self._rejected(response.headers.get_content_type(), response.read(_ANSWER_BYTES))
        except HTTPError as error:
            with error:
                if error.code == http.HTTPStatus.UNSUPPORTED_MEDIA_TYPE and self._media == _JSON:
                    self._media = _PROTOBUF
                    return self.send(request)
                raise self._refusal(error) from None
        except (OSError, http.client.HTTPException) as error:
            raise TapeduckError(f"Cannot reach {self.url}: {getattr(error, 'reason', error)}.") from None

    def _rejected(self, media: str, answer: bytes) -> tuple[int, str | None]:
        if media == "text/html":
            raise TapeduckError(f"{self.url} answered with a web page, so it is no OTLP/HTTP endpoint.")
        if media == _PROTOBUF and answer:
            return protobuf.rejected(answer)
        partial = Fields(answer.decode(errors="replace")).inner("partialSuccess")
        return partial.count("rejectedSpans") or 0, partial.text("errorMessage")

    def _refusal(self, error: HTTPError) -> TapeduckError:
        said = ""
        with suppress(OSError, http.client.HTTPException):
            said = " ".join(error.read(_ANSWER_BYTES).decode(errors="replace").split())
        for value in filter(None, self._headers.values()):
            said = said.replace(value.split()[-1], "[credential]")
        text = f"{self.url} answered {error.code}" + (f" {said[:200]!a}." if said else ".")
        if error.code in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
            text += " Its key goes in OTEL_EXPORTER_OTLP_HEADERS, as NAME=VALUE."
        return (
            TooLarge(text) if error.code == http.HTTPStatus.REQUEST_ENTITY_TOO_LARGE else TapeduckError(text)
        )


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The spans and the key go to the named address alone."""

    def redirect_request(self, *arguments: Any, **named: Any) -> None:
        return None


def _traces_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if (
            parts.hostname
            and parts.port != 0
            and re.fullmatch(r"[!-~]+", url)
            and not {"@", "?", "#"} & set(url)
        ):
            base = url.rstrip("/")
            return base if base.endswith("/traces") else f"{base}/v1/traces"
    raise UsageError(
        "Write an endpoint as http://HOST:4318, with no query. A key goes in OTEL_EXPORTER_OTLP_HEADERS."
    )


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}", ""
    )


def _headers() -> dict[str, str]:
    pairs = [
        re.sub(r"\s*=\s*", "=", unquote(pair).strip(), count=1) for pair in _setting("HEADERS").split(",")
    ]
    if not all(_HEADER.fullmatch(pair) for pair in pairs if pair):
        raise UsageError("Write OTEL_EXPORTER_OTLP_HEADERS as NAME=VALUE, with commas between headers.")
    return dict(pair.split("=", 1) for pair in pairs if pair)
