"""A client's request as it will go to the upstream, and as it will be recorded."""

from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import hdrs, web
from multidict import CIMultiDict
from yarl import URL

from tapeduck.proxy.headers import ORIGIN, RECORD_HEADER, SortedHeaders
from tapeduck.proxy.routing import InnerProxy, Router, proxy_for
from tapeduck.store.journal.format import RequestHead
from tapeduck.wire.credentials import split_query
from tapeduck.wire.headers import Headers
from tapeduck.wire.jsontext import clean
from tapeduck.wire.metadata import PREFIX, Tier, lower_tier
from tapeduck.wire.registry import KEY_HEADERS

_BODY_HEADERS = (b"content-length", b"content-encoding")


@dataclass(frozen=True)
class Rewrite:
    """What a step before the relay has made of a request. It has read the body."""

    raw_path: str
    body: bytes
    is_edited: bool = False
    """The body is another, and not compressed."""
    labels: Headers = ()
    """Headers that are recorded, and not sent."""
    own_headers: Headers | None = None
    """For another upstream than the client meant: sent in place of all its headers, and so of its key."""
    withholds: Callable[[int], bool] = lambda status: False
    """Whether a response with this status is recorded whole and handed back unsent."""


@dataclass(slots=True)
class Outbound:
    upstream: str
    url: URL
    headers: CIMultiDict[str]
    head: RequestHead
    secrets: list[bytes]
    """Every credential that the request carries, so that an echo of one can be masked."""
    proxy: str | None = None
    """The HTTP proxy to use, if the config names none."""
    rewrite: Rewrite | None = None


def address(
    request: web.BaseRequest,
    router: Router,
    code_version: str | None,
    window_config: str | None,
    tag_key: Callable[[str], str],
    rewrite: Rewrite | None = None,
) -> Outbound:
    """Raises ProxyError if the client may not call, or the path leads nowhere."""
    origin, raw_path, raw_headers, labels = (
        request.get(ORIGIN),
        request.raw_path,
        request.raw_headers,
        router.labels,
    )
    token_header = None if origin else router.admit(request.headers)
    if rewrite is not None:
        raw_path, labels = rewrite.raw_path, labels + rewrite.labels
        if rewrite.is_edited:
            raw_headers = tuple(pair for pair in raw_headers if pair[0].lower() not in _BODY_HEADERS)
    headers = SortedHeaders(raw_headers, request.headers.get(hdrs.CONNECTION))
    if rewrite is not None and rewrite.own_headers is not None:
        origin, headers.forward = None, CIMultiDict(rewrite.own_headers)
    path, mark, query = raw_path.partition("?")
    target, rest = router.resolve(path, origin)
    if token_header is not None:
        headers.forward.popall(token_header, None)
    if target.key is not None:
        for name in KEY_HEADERS:
            headers.forward.popall(name, None)
        name, value = target.credential(request.method, path)
        headers.forward[name] = value
        headers.secrets.append(value.rpartition(" ")[2].encode())
    kept_query = None
    if query:
        kept_query, query_secrets = split_query(clean(query))
        headers.secrets += [secret.encode() for secret in query_secrets]
    tier = lower_tier(router.tier(path), request.headers.get(RECORD_HEADER))
    if router.inner_proxies is not None:
        tier = _share_with(router.inner_proxies.get(target.url), request, labels, headers.forward, tier)
    keys = [headers.forward.get(name) for name in (*KEY_HEADERS, target.key_header) if name]
    head = RequestHead(
        request.method,
        clean(path),
        kept_query or None,
        target.url,
        headers.record + labels,
        code_version,
        window_config,
        tier,
        key_tag=" ".join([tag_key(key.rpartition(" ")[2]) for key in dict.fromkeys(keys) if key]),
    )
    url = URL(target.encoded + rest + mark + query, encoded=True)
    proxy = proxy_for(target.url, router.proxies) if router.proxies else None
    return Outbound(target.url, url, headers.forward, head, headers.secrets, proxy, rewrite)


def _share_with(
    inner: InnerProxy | None, request: web.BaseRequest, labels: Headers, forward: CIMultiDict[str], tier: Tier
) -> Tier:
    """Passes on our own headers, and returns what is left to record here.

    Any upstream may turn out to be a proxy, so each hears the program's wish not to be recorded.
    """
    if RECORD_HEADER in request.headers:
        forward[RECORD_HEADER] = request.headers[RECORD_HEADER]
    if inner is None:
        return tier
    for name, value in (*request.headers.items(), *inner.headers, *(labels if inner.records_for_us else ())):
        if name.lower().startswith(PREFIX):
            forward.setdefault(name, value)
    if not inner.records_for_us:
        return tier
    forward[RECORD_HEADER] = tier
    return "off"
