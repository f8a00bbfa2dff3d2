"""One call: what the model saw and said, how that differs from another call, and its exact bytes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from tapeduck.diagnose.explain.budget import token_budget, window_of
from tapeduck.diagnose.explain.inputs import Pair, diff_inputs, tools_by_name
from tapeduck.diagnose.explain.loading import load_findings
from tapeduck.replay.diff.words import Span, word_diff
from tapeduck.store.ids import short_id
from tapeduck.store.records import Call
from tapeduck.ui import chat, commands
from tapeduck.ui.visit import Download, NotFound, View, Visit
from tapeduck.wire.headers import header

_PREVIEW_BYTES = 4000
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
    """`against` names the call to compare it with, in place of its parent."""
    archive, found = visit.archive, _load(visit)
    against = visit.query.get("against")
    other_id = visit.resolve("call", against) if against else found.parent_call_id
    other = next(iter(archive.load([other_id] if other_id else [], bodies=False)), None)
    diff = other and diff_inputs(other, found)
    values = {
        "call": found,
        "findings": load_findings(archive, "call_id", found.call_id),
        "other": other,
        "diff": diff,
        "changes": list(_changes(diff.messages)) if diff else [],
        "messages": chat.request_bubbles(found),
        "reply": chat.reply_bubbles(found),
        "tools": tools_by_name(found),
        "budget": token_budget(found, window_of(found, archive.pricing.window)) if found.messages else None,
        "previews": {"request": _preview(found.request), "response": _preview(found.response)},
        "replays": visit.rows(_REPLAYS, [found.call_id]),
        "commands": commands.for_call(archive.folder, found.call_id),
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
            yield from (ShownPair(p, spans=word_diff(p.first_text or "", p.second_text or "")) for p in run)
        else:
            yield from map(ShownPair, run)


def _preview(data: bytes | None) -> str:
    data = data or b""
    text = data[:_PREVIEW_BYTES].decode(errors="backslashreplace").replace("\r\n", "\n")
    return text + "…" * (len(data) > _PREVIEW_BYTES)
