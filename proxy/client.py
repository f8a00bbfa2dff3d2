"""The HTTP client that talks to upstreams, with every default that would change a call turned off."""

import ssl

import aiohttp

from tapeduck.proxy.headers import CLIENT_DEFAULTS, MAX_HEADER_SIZE, MAX_HEADERS
from tapeduck.proxy.settings import ProxySettings
from tapeduck.store.errors import UsageError
from tapeduck.store.settings import Network

_POOL_SECONDS = 4.0  # many servers drop an idle connection after 5
READ_BUFFER_BYTES = 64 << 10


def tls_context(network: Network) -> ssl.SSLContext | bool:
    """The system's authorities, and the private one that the config names."""
    if network.ca_file is None:
        return True
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(network.ca_file)
    except OSError as error:
        raise UsageError(f"Cannot use {network.ca_file} as ca_file: {error.strerror}.") from None
    return context


def new_session(settings: ProxySettings, network: Network) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_POOL_SECONDS, ssl=tls_context(network)),
        timeout=aiohttp.ClientTimeout(
            total=None, connect=settings.connect_seconds, sock_read=settings.idle_seconds
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=CLIENT_DEFAULTS,
        auto_decompress=False,
        proxy=network.http_proxy,
        read_bufsize=READ_BUFFER_BYTES,
        max_line_size=MAX_HEADER_SIZE,
        max_field_size=MAX_HEADER_SIZE,
        max_headers=MAX_HEADERS,
    )
    session._retry_connection = False  # aiohttp would send a PUT or DELETE a second time
    return session
