"""Where a replayed call goes, with which key, and which of its headers go along.

A key goes only where its owner meant it: that of a named upstream to its URL alone, and the default
key to one place. What an imported call says of its own upstream, path and headers is never trusted.
"""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote_plus, urlsplit

from tapeduck.replay.options import Options
from tapeduck.replay.settings import ReplayConfig, UpstreamSettings
from tapeduck.store.errors import UsageError
from tapeduck.store.records import Call
from tapeduck.wire import registry
from tapeduck.wire.credentials import is_credential
from tapeduck.wire.endpoints import check_url, deployment, route
from tapeduck.wire.headers import Headers
from tapeduck.wire.metadata import CONVERSATION_HEADERS
from tapeduck.wire.protocol import WireProtocol

_OF_THE_TRANSFER = re.compile(
    r"content-|accept|x-stainless-|sec-|x-tapeduck-|(host|connection|upgrade|transfer-encoding|user-agent)$"
)
_OF_ONE_CALL = re.compile(
    r"trace|span|baggage|b3|idempotency|request[-_]?id|correlation|session|thread|conversation|x-datadog"
    r"|turn-|forwarded|x-real-ip|^openai-(organization|project)$"
)
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class Gateway:
    url: str
    key_env: str | None = None
    key_header: str | None = None
    """None for the protocol's own."""
    key: str | None = field(default=None, repr=False)
    protocol: WireProtocol | None = None
    """The one that the config says it speaks. Else that is learnt from its refusals."""


@dataclass(frozen=True, kw_only=True)
class Target:
    gateway: Gateway
    model: str | None
    prefix: str = ""
    """What the recorded path had before the API's own ending, such as an Azure deployment."""
    query: str = ""
    headers: Headers = ()
    is_origin: bool = False
    """Whether this model at this upstream made the recorded answer."""
    call_id: str = ""
    """The call that it was chosen for."""

    @property
    def url(self) -> str:
        return self.gateway.url

    def address(self, protocol: WireProtocol) -> str:
        address = self.url + self.prefix + protocol.path
        if self.model and not self.is_origin and (old := deployment(address)):
            address = address.replace(f"/deployments/{old}/", f"/deployments/{quote(self.model, safe='')}/")
        return f"{address}?{self.query}" if self.query else address


class Destinations:
    def __init__(self, config: ReplayConfig, options: Options) -> None:
        self._config = config
        self._headers = _named("--send-header", options.send_headers)
        self._query = _named("--send-query", options.send_query)
        self._gateways: dict[str, Gateway] = {}
        self._chosen = self._checked("--upstream", options.upstream) or config.replay.upstream
        self._control = self._checked("--control-upstream", options.control_upstream)
        self._keyed: dict[str, str] = {}
        """For each variable with a default key, the one URL that gets it."""

    def target(self, call: Call, model: str | None = None, *, is_control: bool = False) -> Target:
        """`model` may be NAME@UPSTREAM, and None is the recorded one. Raises UsageError."""
        name, place = self.split(model) if model else (call.model, None)
        if is_control and self._control:
            gateway = self._gateway(self._control, call, keyed=False)
        else:
            gateway = self._gateway(place or self._chosen or self._default(call), call)
        is_home = call.source == "proxy" and call.upstream == gateway.url
        path = route(call.path)[1].rstrip("/")
        return Target(
            gateway=gateway,
            call_id=call.call_id,
            model=name,
            prefix=path.removesuffix(call.protocol.path) if is_home else "",
            query=self._query_for(call, is_home),
            headers=self._headers_for(call, is_home),
            is_origin=is_home and name == call.model,
        )

    def split(self, model: str) -> tuple[str, str | None]:
        """A model's own name may hold `@`, so only the name of a configured upstream is split off."""
        name, _, place = model.rpartition("@")
        if place.startswith(("http://", "https://")):
            raise UsageError(
                "After the @ of --model comes the name of an upstream. For a URL, use --upstream."
            )
        return (name, place) if name and place in self._config.upstreams else (model, None)

    def _default(self, call: Call) -> str:
        is_trusted = call.source == "proxy"
        if is_trusted and (name := route(call.path)[0]) and name in self._config.upstreams:
            return name
        if url := self._config.upstream or (call.upstream if is_trusted else None):
            return url
        lack = "Some calls have no recorded" if is_trusted else "Imported calls have no trusted"
        raise UsageError(f"{lack} upstream. Name one with --upstream URL or --model NAME@UPSTREAM.")

    def _gateway(self, place: str, call: Call, *, keyed: bool = True) -> Gateway:
        if place not in self._gateways:
            upstreams = self._config.upstreams
            named = upstreams.get(place) or next((u for u in upstreams.values() if u.url == place), None)
            speaks = (named and named.protocol) or self._config.replay.protocol
            protocol = None if speaks is None else registry.named(speaks)
            if named and (named.key_env or place in upstreams):
                self._gateways[place] = _with_own_key(named, protocol)
            elif keyed or place in (self._chosen, self._config.upstream):
                self._gateways[place] = self._with_default_key(place, protocol, call)
            else:
                return Gateway(place, protocol=protocol)
        return self._gateways[place]

    def _with_default_key(self, url: str, protocol: WireProtocol | None, call: Call) -> Gateway:
        settings, host = self._config.replay, urlsplit(url).hostname or ""
        key_header = settings.key_header or ("api-key" if host.endswith(".azure.com") else None)
        variable = settings.key_env or _key_variable(host, protocol, call, is_home=url == call.upstream)
        if not (key := os.environ.get(variable, "").strip()):
            return Gateway(url, variable, key_header, protocol=protocol)
        if self._keyed.setdefault(variable, url) != url:
            raise UsageError(
                f"These calls would go to both {self._keyed[variable]} and {url}, and the key in {variable} "
                "is meant for only one. Choose one with --upstream, select the calls of one with --where, "
                "or give each its own key under [upstreams] in the config."
            )
        return Gateway(url, variable, key_header, _usable(key, variable), protocol)

    def _checked(self, flag: str, place: str | None) -> str | None:
        try:
            return place if place is None or place in self._config.upstreams else check_url(place)
        except ValueError as error:
            known = ", ".join(self._config.upstreams) or "none"
            raise UsageError(f"{flag}: {error}. Named upstreams: {known}.") from None

    def _headers_for(self, call: Call, is_home: bool) -> Headers:
        kept: dict[str, str] = {}
        for name, value in call.request_headers:
            name = name.lower()
            is_wanted = name in self._headers or (is_home and _may_repeat(name) and "websocket" not in value)
            if is_wanted and _is_plain(value) and not _OF_THE_TRANSFER.match(name):
                kept[name] = f"{kept[name]}, {value}" if name in kept else value
        return tuple((kept | {name: value for name, value in self._headers.items() if value}).items())

    def _query_for(self, call: Call, is_home: bool) -> str:
        kept = [f"{name}={quote(value, safe='')}" for name, value in self._query.items() if value]
        for pair in filter(None, (call.query or "").split("&")):
            name = unquote_plus(pair.partition("=")[0]).lower()
            if not self._query.get(name) and (name in self._query or (is_home and _may_repeat(name))):
                kept.append(pair)
        return "&".join(kept)


def _key_variable(host: str, protocol: WireProtocol | None, call: Call, *, is_home: bool) -> str:
    """A maker's host gets only that maker's key. Any other gets the first that is set of two."""
    if maker := next((known for known in registry.PROTOCOLS if known.home_host == host), None):
        return maker.key_variable
    own, usual = (protocol or call.protocol).key_variable, registry.CHAT.key_variable
    first, second = (own, usual) if protocol or is_home else (usual, own)
    return second if os.environ.get(second) and not os.environ.get(first) else first


def _with_own_key(upstream: UpstreamSettings, protocol: WireProtocol | None) -> Gateway:
    key = upstream.key()
    return Gateway(
        upstream.url, upstream.key_env, upstream.key_header, key and _usable(key, upstream.key_env), protocol
    )


def _usable(key: str, variable: str | None) -> str:
    if not _is_plain(key):
        raise UsageError(f"The key in {variable} holds a line break or a character that is not ASCII.")
    return key


def _is_plain(value: str) -> bool:
    return value.isascii() and value.isprintable()


def _may_repeat(name: str) -> bool:
    return not (is_credential(name) or name in CONVERSATION_HEADERS or _OF_ONE_CALL.search(name))


def _named(flag: str, given: tuple[str, ...]) -> dict[str, str]:
    """Each NAME or NAME=VALUE. An empty value stands for the recorded one."""
    named = {}
    for name, _, value in (text.partition("=") for text in given):
        if is_credential(name):
            raise UsageError(
                f"{flag} {name}: flags are stored with the run, so they cannot carry a credential. "
                "Use key_env and key_header in the config."
            )
        if not (_TOKEN.fullmatch(name) and _is_plain(value)):
            raise UsageError(f"{flag} takes NAME or NAME=VALUE, in ASCII.")
        named[name.lower()] = value.strip()
    return named
