"""For the app's side: the headers that tell the proxy about a call. Only the standard library is used."""

import json
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal
from urllib.parse import quote

MAX_JSON_BYTES = 64 << 10


def headers(
    *,
    conversation: object = None,
    user: object = None,
    code_version: str | bool | None = None,
    window: Mapping[str, Any] | None = None,
    assembly: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    tags: Mapping[str, Any] | None = None,
    purpose: str | None = None,
    record: Literal["full", "metadata", "off"] | None = None,
) -> dict[str, str]:
    """Headers to pass as the SDK's `extra_headers` or `default_headers`.

    `code_version=True` stands for the commit of the working directory, read once. No value makes a
    call fail: what JSON cannot hold is sent as its `str`, and what is over 64 KB as a note of its size.
    """
    if isinstance(code_version, bool):
        code_version = _commit_at_start() if code_version else None
    texts = {
        "Conversation": conversation,
        "User": user,
        "Code-Version": code_version,
        "Purpose": purpose,
        "Record": record,
    }
    objects = {"Window": window, "Assembly": assembly, "State": state, "Tags": tags}
    values = {name: _text(str(value)) for name, value in texts.items() if value is not None}
    values |= {name: _json(value) for name, value in objects.items() if value is not None}
    return {f"X-Tapeduck-{name}": value for name, value in values.items()}


def git_commit(path: str | os.PathLike[str] = ".") -> str | None:
    """HEAD of the repository at `path`, with `-dirty` if tracked files have changed. None outside one."""
    import subprocess

    command = ["git", "--no-optional-locks", "-C", path, "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")), "")
    if not commit.isalnum():
        return None
    return commit if all(line.startswith(b"#") for line in lines) else f"{commit}-dirty"


@cache
def _commit_at_start() -> str | None:
    if (commit := git_commit()) is None:
        import logging

        logging.getLogger("tapeduck").warning("code_version=True finds no git commit here. Pass a version.")
    return commit


def _text(value: str) -> str:
    """Headers are ASCII, so other text is written as RFC 8187 does."""
    if value.isascii() and value.isprintable() and value == value.strip() and not value.startswith("UTF-8''"):
        return value
    return "UTF-8''" + quote(value, errors="replace")


def _json(value: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(value, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        return json.dumps(f"not sent: {error}")
    return text if len(text) <= MAX_JSON_BYTES else json.dumps(f"not sent: {len(text):,} bytes is over 64 KB")


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
