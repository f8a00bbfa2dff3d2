"""The recorded and the new reply of chosen results, side by side."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tapeduck.replay.draft import Skip
from tapeduck.replay.history import History
from tapeduck.replay.report import queries
from tapeduck.replay.report.model import Difference, Side
from tapeduck.store.archive import Archive
from tapeduck.store.records import Call
from tapeduck.wire.decoding import read_reply
from tapeduck.wire.meaning import USER
from tapeduck.wire.registry import named


def load_differences(archive: Archive, run_id: str, keys: Sequence[tuple[Any, ...]]) -> list[Difference]:
    """Each key is a call's id and a candidate."""
    calls = {call.call_id: call for call in archive.load(list({call_id for call_id, _ in keys}))}
    if not calls:
        return []
    rows = archive.query(queries.REPLIES, {"run": run_id, "calls": list(calls)}).rows
    replies, history = {row[:2]: row[1:] for row in rows}, History(archive)
    return [_difference(history, calls[key[0]], replies[key]) for key in keys if key in replies]


def _difference(history: History, call: Call, row: tuple[Any, ...]) -> Difference:
    model, verdict, reasons, similarity, rating, impact, grade, duration_ms, endpoint, status, response = row
    recorded = Side("", ())
    with suppress(Skip):  # its text may have been pruned since
        recorded = Side.of(history.reply(call))
    return Difference(
        call_id=call.call_id,
        conversation_id=call.conversation_id,
        turn=call.turn,
        model=model,
        verdict=verdict,
        reasons=reasons,
        similarity=similarity,
        rating=rating,
        impact=impact,
        grade=grade,
        duration_ms=duration_ms,
        question=next((message.text for message in reversed(call.messages) if message.hash[0] == USER), None),
        recorded=recorded,
        replayed=Side.of(read_reply(named(endpoint or call.endpoint), response or b"", status)),
    )
