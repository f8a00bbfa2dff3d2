"""Listening sockets, and the URLs that lead to them."""

import ipaddress
import socket
from urllib.parse import urlsplit

from tapeduck.store.errors import TapeduckError, UsageError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = (
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0] if ":" in host else socket.AF_INET
        )
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except socket.gaierror:
        raise UsageError(f"Cannot listen on {host}: that host name is not known.") from None
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0].lower()
        raise TapeduckError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another with --port or --host."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def leads_to(url: str, host: str, port: int) -> bool:
    """Whether the URL is that of a listener on this machine."""
    parts = urlsplit(url)
    return port == (parts.port or (443 if parts.scheme == "https" else 80)) and _reaches(
        parts.hostname or "", host
    )


def _reaches(name: str, own: str) -> bool:
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_DGRAM)
    except OSError:
        return False
    for family, kind, _, _, address in found:
        if address[0] == own or ipaddress.ip_address(address[0]).is_unspecified:
            return True
        if ipaddress.ip_address(own).is_unspecified:
            with socket.socket(family, kind) as probe:
                try:
                    probe.bind(address)  # only an address of this machine can be bound
                except OSError:
                    continue
                return True
    return False
