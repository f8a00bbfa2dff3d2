"""The variables by which SDKs find their API: where they led before, and how they lead to us."""

from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

from pydantic import ValidationError

from tapeduck.config import Config
from tapeduck.proxy.network import Network, Upstream
from tapeduck.proxy.routing import is_loopback
from tapeduck.store.errors import UsageError
from tapeduck.wire.endpoints import check_url

PLACEHOLDER_KEY = "tapeduck-exec"
_LOOPBACK = ("127.0.0.1", "localhost")


@dataclass(frozen=True)
class Sdk:
    name: str
    """Also the name under `[upstreams]` that chooses its upstream."""
    url_variables: tuple[str, ...]
    """Its own first, then those of frameworks that wrap it."""
    key_variable: str
    home: str
    adds_version: bool
    """Whether it puts /v1 after its base URL by itself."""


OPENAI = Sdk(
    "openai", ("OPENAI_BASE_URL", "OPENAI_API_BASE"), "OPENAI_API_KEY", "https://api.openai.com/v1", False
)
ANTHROPIC = Sdk(
    "anthropic",
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    "ANTHROPIC_API_KEY",
    "https://api.anthropic.com/v1",
    True,
)
SDKS = (OPENAI, ANTHROPIC)


@dataclass(frozen=True)
class Routes:
    config: Config
    """With an upstream for each SDK."""
    names: dict[Sdk, str]
    """For each SDK that does not use the default upstream, the name of its own."""


def find_routes(config: Config, environ: Mapping[str, str], *, has_flag: bool) -> Routes:
    """`has_flag` says that the config's `upstream` came from --upstream, which beats all else."""
    configured = {sdk for sdk in SDKS if sdk.name in config.upstreams and not has_flag}
    given = {
        sdk: config.upstreams[sdk.name].url if sdk in configured else _given_upstream(sdk, config, environ)
        for sdk in SDKS
    }
    urls = {sdk: url or sdk.home for sdk, url in given.items()}
    names = {sdk: sdk.name for sdk in configured}
    upstreams = dict(config.upstreams)
    for sdk in SDKS:
        if sdk not in configured and urls[sdk] != (config.upstream or urls[OPENAI]):
            names[sdk] = sdk.name
            upstreams[sdk.name] = Upstream(url=urls[sdk])
    changes = {
        "upstream": config.upstream or urls[OPENAI],
        "upstreams": upstreams,
        "network": _network(config.network, list(filter(None, given.values())) or list(urls.values())),
    }
    return Routes(config.model_copy(update=changes), names)


def program_environment(environ: Mapping[str, str], url: str, routes: Routes | None) -> dict[str, str]:
    """Without `routes` nothing goes live, so the keys are replaced too."""
    changed = dict(environ)
    for sdk in SDKS:
        name = routes and routes.names.get(sdk)
        base = f"{url}/u/{name}" if name else url
        for variable in sdk.url_variables:
            # Some wrappers of Anthropic's API do take a /v1, and the earlier value shows that.
            has_version = not sdk.adds_version or environ.get(variable, "").rstrip("/").endswith("/v1")
            changed[variable] = f"{base}/v1" if has_version else base
        is_key_held = routes and name and routes.config.upstreams[name].key_env
        if routes is None or (is_key_held and not environ.get(sdk.key_variable)):
            changed[sdk.key_variable] = PLACEHOLDER_KEY  # an SDK does not start without one
    return changed | _proxy_exceptions(environ)


def _given_upstream(sdk: Sdk, config: Config, environ: Mapping[str, str]) -> str | None:
    # OpenAI has no Messages API, so it would only be handed Anthropic's key.
    is_foreign = (
        sdk is ANTHROPIC and urlsplit(config.upstream or "").hostname == urlsplit(OPENAI.home).hostname
    )
    if config.upstream and not is_foreign:
        return config.upstream
    for variable in sdk.url_variables:
        if environ.get(variable, "").strip():
            try:
                url = check_url(environ[variable])
            except ValueError as error:
                raise UsageError(f"{variable}: {error}. Correct it, or give --upstream.") from None
            return f"{url}/v1" if sdk.adds_version and not url.endswith("/v1") else url
    return None


def _network(network: Network, upstreams: list[str]) -> Network:
    """The program reached these through its HTTPS_PROXY, so now we must."""
    wanted = set(map(_proxy_for, upstreams))
    if network.http_proxy or len(wanted) != 1 or (proxy := wanted.pop()) is None:
        return network
    try:
        return Network(ca_file=network.ca_file, http_proxy=proxy if "//" in proxy else f"http://{proxy}")
    except ValidationError:
        raise UsageError(
            "HTTPS_PROXY or HTTP_PROXY is not a URL like http://proxy.internal:3128, so the upstream "
            "cannot be reached through it. Correct it, or set http_proxy under [network]."
        ) from None


def _proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), getproxies_environment()
    host = parts.hostname or ""
    exceptions = [name.strip().lstrip(".").lower() for name in proxies.get("no", "").split(",")]
    is_direct = any(name in ("*", host, parts.netloc) or host.endswith(f".{name}") for name in exceptions)
    return None if is_direct or is_loopback(host) else proxies.get(parts.scheme)


def _proxy_exceptions(environ: Mapping[str, str]) -> dict[str, str]:
    """Clients differ in which spelling they read, so both get the whole list."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environ):
        return {}
    spellings = ("no_proxy", "NO_PROXY")
    hosts = [host.strip() for name in spellings for host in environ.get(name, "").split(",") if host.strip()]
    listed = "*" if "*" in hosts else ",".join(dict.fromkeys([*hosts, *_LOOPBACK]))
    return dict.fromkeys(spellings, listed)
