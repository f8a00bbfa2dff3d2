"""One rule for what is a credential: in headers, queries, URLs, bodies and the app's state."""

import re
from functools import lru_cache
from urllib.parse import unquote_plus

MASK = "[credential]"

_NAMES = frozenset({"cookie", "set-cookie", "x-bf-vk", "sig", "x-portkey-config", "sec-websocket-protocol"})
_WORDS = re.compile(
    r"(?:^|[-_.\[])(?:auth|authentication|jwt|signature|credentials?|pwd|passphrase)(?:$|[-_.\[\]])"
    r"|authorization|secret(?!ar)|passw(?:or)?d|connection[-_]?string|(?:key|token)s?(?:$|[-_.\[\]])"
)
_HARMLESS = re.compile(
    r"rate-?limit|idempotency|^x-tapeduck-(?!token)|token[-_](?:count|budget|limit|type|usage)"
    r"|(?:cache|sort|partition|primary|foreign|group|routing)[-_]?key|(?:page|[be]os|pad|stop|unk)[-_]?token"
)
_COUNT = re.compile(r"(?<!api)(?<!access)(?<!auth)[-_]tokens\b")
_COMMON_FIELDS = frozenset({"key", "keys", "token", "tokens", "sig", "signature"})
"""In JSON these mostly name something else, as in log probabilities."""

_CONTENT = frozenset(
    {"messages", "input", "system", "instructions", "prompt", "choices", "output", "content"}
)
_SCHEMA = frozenset({"properties", "$defs", "definitions"})
_TOOLS = frozenset({"tools", "mcp_servers"})
_LABELS = frozenset({"type", "name", "domain"})
_JSON_TOKEN = re.compile(rb'"((?:[^"\\\n]++|\\.)*+)"(\s*:)?|[{}\[\]]|\ndata:')
_HINTS = (
    b"auth",
    b"key",
    b"secret",
    b"token",
    b"pass",
    b"pwd",
    b"cred",
    b"jwt",
    b"cookie",
    b"connection",
    b"headers",
    b'"ek_',
    b"://",
    b":\\/\\/",
)
_URL = re.compile(r"(\w+:(?:\\?/){2})(?:([^\s/@\"]+)@)?([^\s?#\"]*)(?:\?([^\s#\"]*))?")
_KEY_IN_PATH = re.compile(r"(?<=/)(?=[\w=-]*\d)(?=[\w=-]*[A-Za-z])[\w=-]{20,}")


@lru_cache(maxsize=1024)
def is_credential(name: str) -> bool:
    """Whether a header, query parameter or field is named like a key, token or secret."""
    name = name.lower()
    return name in _NAMES or bool(_WORDS.search(name) and not (_HARMLESS.search(name) or _COUNT.search(name)))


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


def mask_urls(text: str, *, in_paths: bool = False) -> str:
    """Masks the password and the credential parameters of each URL. `in_paths` also what looks like a key."""

    def masked(url: re.Match[str]) -> str:
        scheme, user, place, query = url.groups()
        pairs = [pair.partition("=") for pair in (query or "").split("&")]
        kept = [f"{n}={MASK}" if v and is_credential(unquote_plus(n)) else n + s + v for n, s, v in pairs]
        place = _KEY_IN_PATH.sub(MASK, place) if in_paths else place
        return f"{scheme}{f'{MASK}@' if user else ''}{place}{'' if query is None else '?' + '&'.join(kept)}"

    return _URL.sub(masked, text)


def mask_fields(body: bytes) -> bytes:
    """JSON, or a stream of it, with its credentials masked. Messages, schemas and numbers stay exact."""
    lowered = body.lower()
    if not (body.lstrip()[:1] in b"{[de:\xef" and any(hint in lowered for hint in _HINTS)):
        return body
    path: list[str] = []

    def masked(token: re.Match[bytes]) -> bytes:
        if token[1] is None:
            if token[0] in b"{[":
                path.append("")
            else:
                del path[-1 if token[0] in b"}]" else 0 :]
        elif token[2] and path:
            path[-1] = token[1].decode("latin-1")
        elif token[1]:
            return b'"%s"' % _masked_value([key for key in path if key], token[1].decode("latin-1")).encode(
                "latin-1"
            )
        return token[0]

    return _JSON_TOKEN.sub(masked, body)


def _masked_value(path: list[str], value: str) -> str:
    is_in_tool = not _TOOLS.isdisjoint(path)
    is_content = not is_in_tool and not (_CONTENT.isdisjoint(path[:1]) and "output" not in path[:2])
    if not path or is_content or not _SCHEMA.isdisjoint(path):
        return value
    *outer, name = path
    is_header = bool(outer) and outer[-1].endswith("headers")
    if (
        (is_header and (is_in_tool or is_credential(name)))
        or _is_secret_field(name)
        or (name not in _LABELS and any(map(_is_secret_field, outer)))
        or (name == "value" and value.startswith("ek_"))  # a realtime client secret
    ):
        return MASK
    return mask_urls(value, in_paths=is_in_tool and name in ("server_url", "url"))


def _is_secret_field(name: str) -> bool:
    return name.lower() not in _COMMON_FIELDS and "signature" not in name.lower() and is_credential(name)
