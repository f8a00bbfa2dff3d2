"""Linking and checking calls without an archive."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from heapq import heappop, heappush

from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.diagnose.tracker import Review, Tracker
from tapeduck.store.pricing import Pricing
from tapeduck.store.records import Call

_MOST_OPEN = 5000


def check_calls(
    calls: Iterable[Call], settings: CheckSettings | None = None, pricing: Pricing | None = None
) -> list[Finding]:
    """The findings of the built-in checks. The calls may come in any order."""
    found = findings_by_call(review_calls(sorted(calls, key=lambda call: call.started_at), settings, pricing))
    return [finding for findings in found.values() for finding in findings]


def review_calls(
    calls: Iterable[Call], settings: CheckSettings | None = None, pricing: Pricing | None = None
) -> Iterator[Review]:
    """Each call with its links and findings. The calls must come in the order in which they started."""
    with closing(Index()) as index:
        tracker = Tracker(index, settings or CheckSettings(), pricing or Pricing())
        yield from map(tracker.review, by_ending(calls))


def linked_calls(reviews: Iterable[Review]) -> list[Call]:
    """With the links that they have at the end."""
    calls: dict[str, Call] = {}
    for review in reviews:
        calls[review.call.call_id] = review.call
        calls |= {m.call_id: m.applied(calls[m.call_id]) for m in review.moved if m.call_id in calls}
    return list(calls.values())


def findings_by_call(reviews: Iterable[Review]) -> dict[str, list[Finding]]:
    """The findings that stand at the end. The list is empty for a call whose findings were all withdrawn."""
    found: dict[str, list[Finding]] = {}
    for review in reviews:
        if review.findings:
            found[review.call.call_id] = review.findings
        found |= review.revised
        for call_id, home, *_ in review.moved:
            if call_id in found:
                found[call_id] = [replace(finding, conversation_id=home) for finding in found[call_id]]
    return found


def by_ending(calls: Iterable[Call]) -> Iterator[Call]:
    """From the order of their starts to that of their ends, in which the archiver sees them."""
    running: list[tuple[datetime, int, Call]] = []
    for number, call in enumerate(calls):
        while running and (running[0][0] <= call.started_at or len(running) > _MOST_OPEN):
            yield heappop(running)[2]
        ended = call.started_at + timedelta(milliseconds=call.duration_ms or 0)
        heappush(running, (ended, number, call))
    while running:
        yield heappop(running)[2]
