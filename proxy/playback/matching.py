"""When two requests mean the same, and where they differ if they do not.

Only spelling is overlooked: key order, spacing, 1.0 for 1, a null field, text as one part, and
whether a stream was asked for. Anything that could change a model's answer counts.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from hashlib import blake2b
from itertools import zip_longest
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from tapeduck.proxy.playback.paths import Path, parse_path, without
from tapeduck.store.errors import UsageError
from tapeduck.store.records import Call, header
from tapeduck.wire.endpoints import route
from tapeduck.wire.jsontext import NotJSON, as_object, as_objects, canonical, loads
from tapeduck.wire.messages import TEXT_PARTS

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "ABSENT"})()

_DELIVERY = ("stream", "stream_options")
_MASKED = "\N{FULL BLOCK}"
_BOUNDARY = re.compile(r'boundary="?([^";\s]+)')


class Meaning(NamedTuple):
    target: str
    """The method, and the path as the upstream gets it."""
    query: dict[str, list[str]]
    body: Any

    @property
    def key(self) -> bytes:
        return blake2b(canonical(list(self)), digest_size=16).digest()


class Difference(NamedTuple):
    path: Path
    recorded: Any
    sent: Any


class Matcher:
    def __init__(self, ignore: Iterable[str] = (), mask: Iterable[str] = ()) -> None:
        self._ignored = [parse_path(path) for path in ignore]
        self._masks = [_compile(pattern) for pattern in mask]

    def meaning(self, call: Call) -> Meaning:
        query: dict[str, list[str]] = {}
        for name, value in parse_qsl(call.query or "", keep_blank_values=True):
            query.setdefault(name, []).append(self._masked(value))
        target = f"{call.method} {self._masked(route(call.path)[1].rstrip('/'))}"
        return Meaning(target, query, self._body(call))

    def _body(self, call: Call) -> Any:
        raw = call.request or b""
        try:
            body = self._plain(loads(raw))
        except NotJSON:
            if boundary := _BOUNDARY.search(header(call.request_headers, "content-type") or ""):
                raw = raw.replace(boundary[1].encode(), b"boundary")  # a client picks it at random
            return self._masked(raw.decode("latin-1"))
        if isinstance(body, dict) and call.endpoint != "other":
            body = {name: value for name, value in _present(body).items() if name not in _DELIVERY}
            for name in ("messages", "input"):
                if isinstance(body.get(name), list):
                    body[name] = [_message(item) if isinstance(item, dict) else item for item in body[name]]
        for path in self._ignored:
            body = without(body, path)
        # An app that leaves out `metadata` means the same as one that fills it with ignored fields.
        emptied = {path[0] for path in self._ignored}
        return (
            {k: v for k, v in body.items() if v != {} or k not in emptied} if isinstance(body, dict) else body
        )

    def _plain(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._masked(value)
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def _masked(self, text: str) -> str:
        for mask in self._masks:
            text = mask.sub(_MASKED, text)
        return text


def differences(recorded: Meaning, sent: Meaning) -> list[Difference]:
    return [
        *_differ(("URL",), recorded.target, sent.target),
        *_differ(("query",), recorded.query, sent.query),
        *_differ((), recorded.body, sent.body),
    ]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"The mask {pattern!r} is not a regular expression: {error}.") from None
    if compiled.fullmatch(""):
        raise UsageError(f"The mask {pattern!r} matches empty text. Use + in place of *.")
    return compiled


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _message(item: dict[str, Any]) -> dict[str, Any]:
    message = _present(item)
    match message.get("content"):
        case [{"type": str(kind), "text": str(text), **rest}] if kind in TEXT_PARTS and not rest:
            message["content"] = text
    for call in [
        message,
        *(as_object(made.get("function")) for made in as_objects(message.get("tool_calls"))),
    ]:
        if isinstance(call.get("arguments"), str):
            with suppress(NotJSON):
                call["arguments"] = loads(call["arguments"])
    return message


def _differ(path: Path, recorded: Any, sent: Any) -> Iterator[Difference]:
    if isinstance(recorded, dict) and isinstance(sent, dict):
        for key in recorded | sent:
            yield from _differ((*path, key), recorded.get(key, ABSENT), sent.get(key, ABSENT))
    elif isinstance(recorded, list) and isinstance(sent, list):
        # Aligned first, so that one lost message is not reported as a change to all that follow it.
        aligner = SequenceMatcher(None, [*map(canonical, recorded)], [*map(canonical, sent)], autojunk=False)
        for kind, old_at, old_end, new_at, new_end in aligner.get_opcodes():
            pairs = zip_longest(recorded[old_at:old_end], sent[new_at:new_end], fillvalue=ABSENT)
            for offset, (old, new) in enumerate(() if kind == "equal" else pairs):
                yield from _differ((*path, (old_at if new is ABSENT else new_at) + offset), old, new)
    elif recorded is ABSENT or sent is ABSENT or canonical(recorded) != canonical(sent):
        yield Difference(path, recorded, sent)
