"""A user's file as text. It is UTF-8, unless a byte order mark says otherwise."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import webencodings

from tapeduck.store.errors import UsageError

_MOST_NAME_PARTS = 100
_TOML_STRING_OR_COMMENT = re.compile(r"""["](?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""")
_TOO_MANY_PARTS = re.compile(rf"(?:\.[\w \t-]*+){{{_MOST_NAME_PARTS}}}")


def read_text(path: str | os.PathLike[str]) -> str:
    """Raises UsageError, which names the file and the cause."""
    try:
        return decode_text(Path(path).expanduser().read_bytes(), os.fspath(path))
    except OSError as error:
        raise UsageError(f"Cannot read {os.fspath(path)}: {error.strerror or error}.") from None


def decode_text(data: bytes, name: str) -> str:
    """With LF for each line end. Raises UsageError."""
    try:
        text, _ = webencodings.decode(data, webencodings.UTF8, errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"Cannot read {name}: line {line} is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"Cannot read {name}: it holds null bytes, so it is not text. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError or RecursionError. tomllib's time grows with the square of a name's parts."""
    if _TOO_MANY_PARTS.search(_TOML_STRING_OR_COMMENT.sub("", text)):
        raise ValueError(f"a name has more than {_MOST_NAME_PARTS} dotted parts")
    return tomllib.loads(text)


def invisible_hint(text: str) -> str:
    """For a syntax error, whose cause may be a character that looks like a space."""
    found = re.search("[\xa0\u200b\u202f\u3000]", text)
    if found is None:
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f" Line {line} holds U+{ord(found[0]):04X}, which only looks like a space."
