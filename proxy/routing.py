"""Where a request goes, whether it may, and how much of it is recorded."""

import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from multidict import CIMultiDictProxy
from yarl import URL

from tapeduck.network import Upstream
from tapeduck.proxy.errors import ProxyError
from tapeduck.proxy.settings import ProxySettings
from tapeduck.store.errors import UsageError
from tapeduck.store.settings import read_secret
from tapeduck.wire.endpoints import route
from tapeduck.wire.headers import Headers
from tapeduck.wire.metadata import Tier
from tapeduck.wire.protocol import WireProtocol
from tapeduck.wire.registry import KEY_HEADERS, UNDECODED, maker_at, recognise

_TOKEN_HEADERS = ("X-Tapeduck-Token", *KEY_HEADERS)
_SCHEME = re.compile(r"^(?:bearer|token|basic) +", re.IGNORECASE)
_CLIMB = re.compile(r"(?:^|[/\\])\.\.(?:$|[/\\;])")


@dataclass(frozen=True)
class Destination:
    url: str
    encoded: str
    """`url` as it goes on the wire."""
    key: str | None = field(repr=False)
    """The key that the proxy holds for it."""
    key_header: str | None

    def protocol_for(self, method: str, path: str) -> WireProtocol:
        """At a maker's bare host, a call that no protocol knows follows that maker's rules."""
        protocol = recognise(method, path)
        return (protocol is UNDECODED and maker_at(self.url.removeprefix("https://"))) or protocol

    def credential(self, method: str, path: str) -> tuple[str, str]:
        """The header that carries the key on such a call."""
        return self.protocol_for(method, path).credential(self.key or "", self.key_header)


@dataclass(frozen=True)
class InnerProxy:
    """An upstream that is a tapeduck proxy too. It needs the app's own headers as much as this one does."""

    headers: Headers = ()
    """For the requests that lack them."""
    records_for_us: bool = False
    """It writes to the same archive, so a second record would be a copy."""


class Router:
    labels: Headers = ()
    """Headers that are recorded with each request, and not sent."""
    inner_proxies: dict[str, InnerProxy] | None = None
    """By URL. Only `exec` has them, since it steps between a program and whatever that called before."""
    proxies: Mapping[str, str] = {}
    """Those through which the program of an `exec` reached its upstreams, so that we do too."""

    def __init__(self, settings: ProxySettings, default: str | None, named: Mapping[str, Upstream]) -> None:
        if default is None and not named:
            raise UsageError("Name the gateway to forward to, as in --upstream https://api.openai.com/v1")
        self._settings = settings
        self._targets: dict[str | None, Destination] = {
            name: _target(upstream) for name, upstream in named.items()
        }
        if default is not None:
            self._targets[None] = _target(Upstream(url=default))
        self._token = settings.token_env and read_secret(
            settings.token_env, "the token that clients must send"
        )
        self._allowed_hosts = {
            _host_of(name if "//" in name else f"//{name}") for name in settings.allowed_hosts
        }
        self._holds_keys = any(target.key for target in self._targets.values())
        if self._holds_keys and not self._token and not is_loopback(settings.host):
            raise UsageError(
                f"This proxy holds a key, so whoever reaches {settings.host} could spend it. "
                "Set token_env under [proxy], or listen on 127.0.0.1."
            )

    @property
    def targets(self) -> list[Destination]:
        return list(self._targets.values())

    def admit(self, headers: CIMultiDictProxy[str]) -> str | None:
        """Raises ProxyError unless the client may call. Returns the header that held its token."""
        if self._holds_keys and is_loopback(self._settings.host):
            # A web page can make a browser call loopback, directly or by rebinding its own name.
            for name, prefix in (("Host", "//"), ("Origin", "")):
                if name in headers and not self._is_ours(prefix + headers[name]):
                    message = f"this proxy holds a key, and refuses a foreign {name}; see allowed_hosts"
                    raise ProxyError(403, "foreign_origin", message)
        if not self._token:
            return None
        for name in _TOKEN_HEADERS:
            offered = _SCHEME.sub("", headers.get(name, ""))
            if hmac.compare_digest(offered.encode(errors="replace"), self._token.encode()):
                return name
        raise ProxyError(
            401, "invalid_token", "send this proxy's token as the API key, or in X-Tapeduck-Token"
        )

    def resolve(self, path: str, origin: str | None = None) -> tuple[Destination, str]:
        """The upstream for a raw path, and the path to add to its URL."""
        name, rest = route(path)
        if origin is not None:  # it goes just where it was going, with the program's own key
            base = origin + path.removesuffix(rest)
            return Destination(base, base, None, None), rest
        if (target := self._targets.get(name)) is None:
            known = ", ".join(f"/u/{known}/v1" for known in self._targets if known) or "none"
            missing = "no default upstream" if name is None else f"no upstream named {name!r}"
            raise ProxyError(404, "unknown_upstream", f"there is {missing} (named upstreams: {known})")
        if not path.startswith("/") or (
            ("." in rest or "%" in rest) and _CLIMB.search(unquote(unquote(rest)))
        ):
            raise ProxyError(400, "invalid_path", "the path leads out of the upstream's base path")
        base_url, rest = target.protocol_for("POST", path).locate(target.encoded, path)
        return target if base_url == target.encoded else replace(target, encoded=base_url), rest

    def tier(self, path: str) -> Tier:
        """The first pattern that matches decides. Like upstreams, it takes other spellings of a path."""
        for pattern, tier in self._settings.record_routes.items():
            if fnmatchcase(path, pattern) or fnmatchcase(unquote(path).rstrip("/"), pattern):
                return tier
        return self._settings.record

    def _is_ours(self, url: str) -> bool:
        host = _host_of(url)
        return host is not None and (is_loopback(host) or host in self._allowed_hosts)


def _host_of(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def proxy_for(url: str, proxies: Mapping[str, str]) -> str | None:
    """The HTTP proxy that leads to a URL, of those that `urllib.request.getproxies` found."""
    parts = urlsplit(url)
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy.lower().startswith("socks") or is_loopback(parts.hostname or ""):
        return None
    if proxy_bypass_environment(parts.netloc, proxies):
        return None
    return proxy if "//" in proxy else f"http://{proxy}"


def _target(upstream: Upstream) -> Destination:
    return Destination(upstream.url, str(URL(upstream.url)).rstrip("/"), upstream.key(), upstream.key_header)
