"""A client's request as it will go to the upstream, and as it will be recorded."""

from dataclasses import dataclass

from aiohttp import hdrs, web
from multidict import CIMultiDict
from yarl import URL

from tapeduck.proxy.headers import Sorted
from tapeduck.proxy.routing import Router
from tapeduck.store.journal.format import RequestHead
from tapeduck.wire.credentials import split_query
from tapeduck.wire.jsontext import clean
from tapeduck.wire.metadata import lower_tier

_KEY_HEADERS = (hdrs.AUTHORIZATION, "api-key", "x-api-key")


@dataclass(slots=True)
class Outbound:
    upstream: str
    url: URL
    headers: CIMultiDict[str]
    head: RequestHead
    secrets: list[bytes]
    """Every credential that the request carries, so that an echo of one can be masked."""


def address(
    request: web.BaseRequest, router: Router, code_version: str | None, window_config: str | None
) -> Outbound:
    """Raises ProxyError if the client may not call, or the path leads nowhere."""
    token_header = router.admit(request.headers)
    path, mark, query = request.raw_path.partition("?")
    target, rest = router.resolve(path)
    headers = Sorted(request.raw_headers, request.headers.get(hdrs.CONNECTION))
    if token_header is not None:
        headers.forward.popall(token_header, None)
    if target.key is not None:
        for name in _KEY_HEADERS:
            headers.forward.popall(name, None)
        name, value = target.credential(request.method, path)
        headers.forward[name] = value
        headers.secrets.append(value.rpartition(" ")[2].encode())
    kept_query = None
    if query:
        kept_query, query_secrets = split_query(clean(query))
        headers.secrets += [secret.encode() for secret in query_secrets]
    tier = lower_tier(router.tier(path), request.headers.get("X-Tapeduck-Record"))
    head = RequestHead(
        request.method,
        clean(path),
        kept_query or None,
        target.url,
        headers.record + router.labels,
        code_version,
        window_config,
        tier,
    )
    url = URL(target.encoded + rest + mark + query, encoded=True)
    return Outbound(target.url, url, headers.forward, head, headers.secrets)
