"""Which headers, query parameters and body fields hold credentials."""

import re
from functools import lru_cache
from urllib.parse import unquote_plus

MASK = "[credential]"

_NAMES = frozenset({"cookie", "set-cookie", "x-bf-vk", "sig", "x-portkey-config", "sec-websocket-protocol"})
_WORDS = re.compile(
    r"(?:^|[-_.])(?:auth|authentication|jwt|signature|credentials?)(?:$|[-_.])"
    r"|authorization|secret|passw(?:or)?d|(?:key|token)s?(?:$|[-_.])"
)
_HARMLESS = re.compile(r"rate-?limit|idempotency|cache[-_]key|[-_]tokens\b|token-count|^x-tapeduck-(?!token)")

_FIELD = re.compile(
    rb'("(?:[\w-]{0,32}(?:authorization|api[-_]?key|client[-_]?secret|connection_string'
    rb'|(?:access|auth|bearer|refresh|session|api)[-_]?token))"\s*:\s*"'
    rb'|"value"\s*:\s*"(?=ek_)'  # a realtime client secret
    rb'|"type"\s*:\s*"api_key"\s*,\s*"key"\s*:\s*")'  # an Azure data source
    rb'(?:[^"\\]|\\.)++',
    re.IGNORECASE,
)
_HINTS = (b"authorization", b"key", b"secret", b'token"', b"connection_string", b'"ek_')


@lru_cache(maxsize=1024)
def is_credential(name: str) -> bool:
    """Whether a header or query parameter is named like a key, token or secret."""
    name = name.lower()
    return name in _NAMES or bool(_WORDS.search(name) and not _HARMLESS.search(name))


def split_query(query: str) -> tuple[str, list[str]]:
    """The query string without its credentials, and their values."""
    kept: list[str] = []
    secrets: list[str] = []
    for pair in query.split("&"):
        name, _, value = pair.partition("=")
        if is_credential(unquote_plus(name)):
            secrets += {value, unquote_plus(value)}
        else:
            kept.append(pair)
    return "&".join(kept), secrets


def mask_fields(body: bytes) -> bytes:
    """The body with the value of each credential field masked, such as an MCP tool's `authorization`."""
    lowered = body.lower()
    if not any(hint in lowered for hint in _HINTS):
        return body
    return _FIELD.sub(rb"\1" + MASK.encode(), body)
