"""One call: what the model saw and said, how that differs from another call, and its exact bytes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from tapeduck.diagnose.checks.tokens import window_of
from tapeduck.diagnose.explain.budget import token_budget
from tapeduck.diagnose.explain.inputs import Pair, Setting, diff_inputs, tools_by_name
from tapeduck.diagnose.explain.loading import load_findings, load_inputs
from tapeduck.replay.diff.words import Span, folded, word_diff
from tapeduck.store.ids import short_id
from tapeduck.store.records import Call
from tapeduck.ui import bubbles, commands, images
from tapeduck.ui.visit import Download, Image, NotFound, View, Visit
from tapeduck.wire.headers import header
from tapeduck.wire.jsontext import as_json

_PREVIEW_BYTES = 4000
_CONTEXT_CHARS = 80
_REPLAYS = """
    SELECT run_id, model, verdict, reasons FROM replay_results
    WHERE call_id = ? AND NOT is_control ORDER BY finished_at DESC LIMIT 10"""


@dataclass(frozen=True)
class ShownPair:
    """A message that differs, or a run of messages that do not."""

    pair: Pair
    count: int = 1
    spans: Sequence[Span] = ()


def call(visit: Visit) -> View:
    """`against` names the call to compare it with, in place of its parent. `q` is a text to mark."""
    archive, found = visit.archive, _load(visit)
    against = visit.query.get("against")
    other_id = visit.resolve("call", against) if against else found.parent_call_id
    related = archive.load([*filter(None, {other_id, found.parent_call_id})], bodies=False)
    by_id: dict[str | None, Call] = {one.call_id: one for one in related}
    other = by_id.get(other_id)
    diff = other and diff_inputs(other, found, load_inputs(archive, other, found))
    values = {
        "call": found,
        "findings": load_findings(archive, "call_id", found.call_id),
        "other": other,
        "diff": diff,
        "settings": [(setting, _setting_spans(setting)) for setting in diff.settings] if diff else [],
        "changes": list(_changes(diff.messages)) if diff else [],
        "messages": bubbles.request_bubbles(found, by_id.get(found.parent_call_id)),
        "reply": bubbles.choice_bubbles(found),
        "tools": tools_by_name(found),
        "budget": token_budget(found, window_of(found, archive.pricing)) if found.messages else None,
        "previews": {"request": _preview(found.request), "response": _preview(found.response)},
        "replays": visit.rows(_REPLAYS, [found.call_id]),
        "offer": commands.for_call(archive, found),
    }
    return View("call", values)


def body(visit: Visit) -> Download:
    found, side = _load(visit), visit.parts["side"]
    data, headers = (
        (found.request, found.request_headers)
        if side == "request"
        else (found.response, found.response_headers)
    )
    if data is None:
        raise NotFound("This call has no bodies: it is kept in the metadata tier.")
    is_stream = "event-stream" in (header(headers, "content-type") or "")
    ending = "sse" if is_stream else "json" if data.lstrip().startswith((b"{", b"[")) else "bin"
    name = re.sub(r"[^\w-]", "_", short_id(found.call_id), flags=re.ASCII)
    return Download(f"{name}-{side}.{ending}", data)


def image(visit: Visit) -> Image:
    if not (found := images.find_image(_load(visit), visit.parts["digest"])):
        raise NotFound("This call holds no such image.")
    return Image(*found)


def _load(visit: Visit) -> Call:
    wanted = visit.parts["id"]
    found = visit.archive.load([wanted]) or [visit.archive.call(visit.resolve("call", wanted))]
    return found[0]


def _changes(pairs: Sequence[Pair]) -> Iterator[ShownPair]:
    for change, group in groupby(pairs, lambda pair: pair.change):
        run = list(group)
        if change == "same":
            yield ShownPair(run[0], len(run))
        elif change == "changed":
            yield from (ShownPair(p, spans=_spans(p.first_text or "", p.second_text or "")) for p in run)
        else:
            yield from map(ShownPair, run)


def _setting_spans(setting: Setting) -> list[Span]:
    """Empty for values that are short enough to stand whole, side by side."""
    values = setting.first, setting.second
    old, new = (value if isinstance(value, str) else as_json(value) for value in values)
    is_long = None not in values and old != new and max(len(old), len(new)) > _CONTEXT_CHARS
    return _spans(old, new) if is_long else []


def _spans(old: str, new: str) -> list[Span]:
    return folded(word_diff(old, new), _CONTEXT_CHARS)


def _preview(data: bytes | None) -> str:
    data = data or b""
    text = data[:_PREVIEW_BYTES].decode(errors="backslashreplace").replace("\r\n", "\n")
    return f"{text}…" if len(data) > _PREVIEW_BYTES else text
