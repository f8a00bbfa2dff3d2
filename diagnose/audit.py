"""Checking an archive again with today's settings, and mending its links."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from itertools import chain

from msgspec import structs

from tapeduck.diagnose.checks.sql import run_sql_checks
from tapeduck.diagnose.findings import Finding, finding_row
from tapeduck.diagnose.link.regrouping import Move
from tapeduck.diagnose.live import REBUILT_CALLS, open_index
from tapeduck.diagnose.offline import by_ending, findings_by_call, review_calls
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.diagnose.tracker import LINKABLE, Review, Tracker, is_linked, without_links
from tapeduck.store.archive import Archive
from tapeduck.store.ingest import coordination
from tapeduck.store.records import Call, Row
from tapeduck.store.selection import Selection

Found = dict[str, list[Finding]]

_UNLINKED = f"""SELECT min(started_at) FROM calls
    WHERE {LINKABLE} AND turn IS NULL AND coalesce(purpose, parent_call_id, caller_call_id) IS NULL"""
_NEEDS_RESPONSES = {"reasoning_dropped"}
"""Reasoning with no text shows only in a response's body, which `check` does not load."""
_NEEDS_FIELDS = {"state_changed", "system_prompt_dropped", "window_pressure", "cache_break", "stale_history"}
_NEEDS_TEXT = {"tool_result_broken", "template_unfilled", *_NEEDS_FIELDS, *_NEEDS_RESPONSES}
"""The archiver sees these in a call before the `metadata` tier strips it, and nothing can afterwards."""

# The selected calls' conversations, and the first few calls elsewhere that said one of their messages.
_OWN = """
    WITH chosen AS ({selected}),
    own AS (
        SELECT call_id, message_ids FROM store.all_call_rows
        WHERE call_id IN (SELECT call_id FROM chosen)
            OR conversation_id IN (SELECT conversation_id FROM chosen)
    )"""
_HEARD = f"""{_OWN}
    SELECT DISTINCT hash FROM store.all_pieces
    WHERE role IN ('user', 'assistant') AND id IN (SELECT unnest(message_ids) FROM own)"""
_CONTEXT = f"""{_OWN},
    heard AS (SELECT unnest($heard::VARCHAR[]) AS hash),
    sources AS (
        SELECT unnest(arg_min(call_id, started_at, 6)) AS call_id FROM (
            SELECT call_id, started_at, unnest(reply_hashes) AS hash FROM store.all_call_rows
            UNION ALL
            SELECT call_id, started_at, hash
            FROM store.all_call_rows JOIN store.all_pieces ON id = message_ids[-1]
        ) SEMI JOIN heard USING (hash)
        GROUP BY hash
    )
    SELECT call_id FROM calls
    WHERE call_id IN (SELECT call_id FROM own UNION SELECT call_id FROM sources)
    ORDER BY started_at, call_id
"""


def check_archive(
    archive: Archive, settings: CheckSettings, selection: Selection | None = None
) -> list[Finding]:
    """The findings in the selected calls, oldest first. The `findings` view is updated to match."""
    archive.catch_up()
    if archive.folder.writable and (since := archive.query(_UNLINKED).rows[0][0]):
        relink(archive, settings, since)
    selection = archive.resolve(selection or Selection())
    stored, custom = _stored(archive, selection), list(run_sql_checks(archive, settings, selection))
    reviews = review_calls(_with_context(archive, selection), settings, archive.pricing)
    found = findings_by_call(_with_unseen(review, stored, settings) for review in reviews)
    for finding in custom:
        found.setdefault(finding.call_id, []).append(finding)
    sql, values = selection.query("call_id, started_at")
    chosen = f"SELECT call_id FROM ({sql}) WHERE call_id IN (SELECT unnest($ids::VARCHAR[]))"
    in_order = archive.query(f"{chosen} ORDER BY started_at, call_id", values | {"ids": list(found)}).rows
    found = {call_id: found[call_id] for (call_id,) in in_order}
    if archive.folder.writable and (changes := _changes(stored, found)):
        _write(archive, changes)
        archive.catch_up()
    return list(chain.from_iterable(found.values()))


def relink(
    archive: Archive, settings: CheckSettings, since: datetime | None, *, only_unlinked: bool = False
) -> int:
    """Links and checks again, in order, the calls from `since` on. Returns how many links changed."""
    earlier = Selection(until=since, where=LINKABLE, limit=REBUILT_CALLS)
    later, before, after = Selection(since=since, where=LINKABLE), dict[str, Move](), dict[str, Move]()

    def review_again(call: Call) -> Review:
        if (only_unlinked or call.is_erased) and is_linked(call):
            tracker.review(call)
            return Review(call, [f for f in stored.get(call.call_id, []) if f.kind not in settings.sql])
        review = tracker.review(without_links(call))
        if Move.to(review.call) != Move.to(call):
            before[call.call_id], after[call.call_id] = Move.to(call), Move.to(review.call)
        after.update({move.call_id: move for move in review.moved})
        return review

    with coordination.take_over(archive.folder, archive.settings, archive.linking) as archiver:
        archiver.seal_all()
        archiver.close()
        with closing(open_index(archive.folder, afresh=True)) as index:
            tracker, stored = Tracker(index, settings, archive.pricing), _stored(archive, later)
            for call in by_ending(archive.calls(earlier, bodies=False)) if since else ():
                tracker.review(call)
            reviews = map(review_again, by_ending(archive.calls(later, bodies=False)))
            found = findings_by_call(_with_unseen(review, stored, settings) for review in reviews)
            for finding in chain.from_iterable(stored.values()):
                if finding.kind in settings.sql:
                    found.setdefault(finding.call_id, []).append(finding)
            moves = [move.as_row() for call_id, move in after.items() if move != before.get(call_id)]
            _write(archive, _changes(stored, found) + moves)
            index.commit(None)
        archiver.seal_all()
        archiver.move(30, keep_tail=False)
    return len(moves)


def _stored(archive: Archive, selection: Selection) -> Found:
    """What the `findings` view holds for the selected calls, by call."""
    sql, values = archive.resolve(selection).query()
    found: Found = defaultdict(list)
    for row in archive.query(f"FROM findings WHERE call_id IN ({sql})", values).dicts():
        found[row["call_id"]].append(Finding(**row))
    return dict(found)


def _with_context(archive: Archive, selection: Selection) -> Iterator[Call]:
    if selection == Selection():
        return archive.calls(Selection(where=LINKABLE), bodies=False)
    sql, values = selection.query("call_id, conversation_id")
    heard = archive.query(_HEARD.replace("{selected}", sql), values).rows
    spellings = [spelling for (digest,) in heard for spelling in archive.keys.spellings(digest)]
    context = archive.query(_CONTEXT.replace("{selected}", sql), values | {"heard": spellings})
    return archive.paged([call_id for (call_id,) in context.rows], bodies=False)


def _with_unseen(review: Review, stored: Found, settings: CheckSettings) -> Review:
    """A check cannot withdraw a finding whose evidence was not kept."""
    unseen = _NEEDS_TEXT if review.call.tier == "metadata" else _NEEDS_RESPONSES
    old = [f for f in stored.get(review.call.call_id, ()) if f.kind not in (*settings.mute, *settings.sql)]
    old = [finding for finding in old if review.is_unchecked or finding.kind in unseen]
    kept = [replace(one, severity=settings.severity.get(one.kind, one.severity)) for one in old]
    fresh = [finding for finding in review.findings if all(finding.kind != one.kind for one in kept)]
    return structs.replace(review, findings=fresh + kept)


def _changes(stored: Found, found: Found) -> list[Row]:
    now = {call_id: found.get(call_id, []) for call_id in stored | found}
    return [finding_row(key, new) for key, new in now.items() if set(new) != set(stored.get(key, ()))]


def _write(archive: Archive, rows: list[Row]) -> None:
    with archive.journal("check") as journal:
        for row in rows:
            journal.add_row(row.table, row.values)
