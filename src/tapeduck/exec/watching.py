"""The variables that send a program's other connections through the tunnels, and have it trust them."""

import json
import ssl
from collections.abc import Mapping
from pathlib import Path

from tapeduck.proxy.addresses import url_of
from tapeduck.proxy.tunnels import Tunnels

_LOOPBACK = ("127.0.0.1", "localhost")
_NO_PROXY = ("no_proxy", "NO_PROXY")
_NODE_HOOK = Path(__file__).with_name("node_hook.cjs")
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
)


def can_watch(proxies: Mapping[str, str]) -> bool:
    """The tunnels go on only through an HTTP proxy, so a program with a SOCKS proxy keeps that."""
    earlier = [proxies.get(scheme) or proxies.get("all", "") for scheme in ("http", "https")]
    return not any(url.lower().startswith("socks") for url in earlier)


def bypass_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """They keep calls to tapeduck itself out of the program's own proxy."""
    direct = _direct_hosts(environ)
    return dict.fromkeys(_NO_PROXY, "*" if "*" in direct else ",".join(direct))


def proxy_variables(environ: Mapping[str, str], tunnels: Tunnels) -> dict[str, str]:
    """Clients differ in which spelling they read, so each variable is set in both."""
    if not can_watch(tunnels.proxies):
        return bypass_variables(environ)
    direct = _direct_hosts(environ)
    url = url_of(tunnels.listener)
    # What is taken out still goes direct, by way of the tunnels.
    kept = [host for host in direct if not tunnels.hosts.any_under(host)]
    variables = {"https_proxy": url, "wss_proxy": url, "no_proxy": ",".join(kept)}
    if tunnels.hosts.added or kept != direct:  # only a host of the user's own may serve plain HTTP
        variables |= {"http_proxy": url, "ws_proxy": url}
    hook = {"port": tunnels.listener.getsockname()[1], "hosts": tunnels.hosts.patterns}
    require = f"--require {json.dumps(str(_NODE_HOOK), ensure_ascii=False)}"
    return {
        **variables,
        **{name.upper(): value for name, value in variables.items()},
        "TAPEDUCK_NODE_HOOK": json.dumps(hook),
        "NODE_OPTIONS": f"{require} {environ.get('NODE_OPTIONS', '')}".strip(),
    }


def trust_variables(environ: Mapping[str, str], certificate: bytes, folder: Path) -> dict[str, str]:
    """Each names a new file in `folder`: the authorities that its readers trusted before, and this one."""
    paths = ssl.get_default_verify_paths()
    system = (paths.cafile, paths.openssl_cafile, "/etc/ssl/cert.pem", "/etc/ssl/certs/ca-certificates.crt")
    variables = {}
    for name in _BUNDLE_VARIABLES:
        sources = [Path(path) for path in (environ.get(name), *system) if path]
        trusted = next((source.read_bytes() for source in sources if source.is_file()), b"")
        bundle = folder / f"{name.lower()}.pem"
        bundle.write_bytes(trusted + b"\n" + certificate)
        variables[name] = str(bundle)
    return variables


def _direct_hosts(environ: Mapping[str, str]) -> list[str]:
    earlier = [host.strip() for name in _NO_PROXY for host in environ.get(name, "").split(",")]
    return list(dict.fromkeys(filter(None, [*earlier, *_LOOPBACK])))
