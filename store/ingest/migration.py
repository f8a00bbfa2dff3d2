"""The one converter: calls, rows and whole archives of an older format, in the present one.

An archive is upgraded by reading every call again from its bodies into a new file, which then takes the
place of the old one under the write lock. Until that rename nothing has changed, so a migration may be
killed anywhere. Readers go on with the old format meanwhile, and the proxy goes on journalling.
"""

import logging
import shutil
import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import duckdb
import msgspec
from msgspec.structs import replace

from tapeduck.store import unlinked
from tapeduck.store.contents import Contents
from tapeduck.store.db import database, schema
from tapeduck.store.db.engine import memory_connection
from tapeduck.store.db.snapshot import write_snapshot
from tapeduck.store.db.tables import last_progress, move_tail, tail_has_gaps
from tapeduck.store.db.tail import PieceIds, Progress, read_progress
from tapeduck.store.decoder import UNCLOSED, Decoder
from tapeduck.store.errors import NoRoom
from tapeduck.store.folder import FORMAT_VERSION, Folder, sync
from tapeduck.store.ingest.erased import without_erased
from tapeduck.store.ingest.repeats import without_repeats
from tapeduck.store.losses import loss
from tapeduck.store.privacy.keys import Keys
from tapeduck.store.privacy.tiers import erased
from tapeduck.store.records import Call, Row
from tapeduck.store.selection import Selection
from tapeduck.wire.body_secrets import mask_bodies
from tapeduck.wire.jsontext import loads, omit, to_column
from tapeduck.wire.registry import named, recognise

log = logging.getLogger(__name__)

_WAIT_SECONDS = 30.0
_REPORT_SECONDS = 5.0
_PAGE_ROWS = 500
_PRUNED = "SELECT call_id FROM store.all_call_rows WHERE list_max(message_ids) < 0"
"""As strip.sql has always numbered the messages that it strips."""
_REPLAYED_AND_PRUNED = (
    "SELECT call_id FROM calls SEMI JOIN store.all_result_rows USING (call_id) WHERE tier != 'full'"
)
_BORROWED_CONTROLS = """
    WITH runs AS (
        SELECT run_id, options ->> 'control_run' AS lender,
            coalesce((options ->> 'control') = 'true', false) AS has_own_control
        FROM replay_runs
    )
    SELECT lent.* REPLACE (run.run_id AS run_id, true AS is_control, true AS reused)
    FROM runs AS run
    JOIN runs AS other ON other.run_id = run.lender AND NOT run.has_own_control
    JOIN store.all_result_rows AS lent ON lent.run_id = other.run_id AND lent.purpose IS NULL
    WHERE (run.run_id, call_id) IN (SELECT (run_id, call_id) FROM store.all_result_rows)
        AND if(other.has_own_control, is_control, (call_id, model) IN (SELECT (call_id, model) FROM calls))
        AND call_id IN ({selected})"""
"""In format 1, `--control-run` only named the other run. Now a run holds its control's results itself."""
_FETCHED_AND_BILLED = """
    SELECT response_id FROM calls
    WHERE input_tokens IS NOT NULL AND response_id IN (
        SELECT unnest(string_split(path, '/')) FROM calls WHERE response_id IS NULL
    )"""


def upgraded(call: Call, decoder: Decoder) -> Call:
    """A call from an older format, read again. It gains the facts that it lacked, and keeps the others.

    So a cost stays as it was worked out at the time, when the config's prices may have been others.
    Only its credentials go, where the older format had kept them. A damaged body keeps the hash that
    gives it away.
    """
    has_bodies = call.request is not None and call.response is not None
    telling = {f"{side}_sha256": getattr(call, f"{side}_sha256") for side in call.altered_bodies()}
    new = decoder.without_credentials(_with_new_facts(call, decoder) if has_bodies else call)
    return replace(new, **telling)


def present_call(decoder: Decoder, call: Call, version: int) -> Call:
    """A call that was stored in this format, in the present one."""
    try:
        return call if version == FORMAT_VERSION else upgraded(call, decoder)
    except Exception:
        log.exception("Call %s could not be read again, and stays as it was", call.call_id)
        return call


def present_calls(archive: Contents, selection: Selection, decoder: Decoder) -> Iterator[Call]:
    """The selected calls in the present format, whichever the archive has."""
    if _is_present(archive.folder):
        return archive.calls(selection)
    return (upgraded(call, decoder) for call in _older_calls(archive, selection))


def present_rows(archive: Contents, selection: Selection) -> Iterator[Row]:
    """Likewise its side rows."""
    rows = archive.side_rows(selection)
    if _is_present(archive.folder):
        return rows
    textless = {call_id for (call_id,) in archive.query(_REPLAYED_AND_PRUNED).rows}
    selected, values = archive.resolve(selection).query()
    borrowed = archive.query(_BORROWED_CONTROLS.format(selected=selected), values).dicts()
    rows = chain(rows, (Row("result_rows", result) for result in borrowed))
    return (
        _upgraded_result(row, textless, archive) if row.table == "result_rows" else _upgraded_run(row)
        for row in rows
    )


def upgrade(folder: Folder, decoder: Decoder, keys: Keys) -> None:
    """Leaves the tables and the tail in the present format. Only the archiver may call this."""
    if not _is_present(folder):
        _migrate(folder, decoder, keys)
    elif _has_older_tail(folder):  # a migration was killed just before it deleted those files
        with database.writing(folder, _WAIT_SECONDS) as connection:
            move_tail(connection, folder, PieceIds())
        shutil.rmtree(folder.cache, ignore_errors=True)


def _is_present(folder: Folder) -> bool:
    return database.stored_version(folder) == FORMAT_VERSION


def _has_older_tail(folder: Folder) -> bool:
    return any(read_progress(file).format < FORMAT_VERSION for file in folder.tail_files()[:1])


def _with_new_facts(call: Call, decoder: Decoder) -> Call:
    was_decoded = call.protocol.is_decoded
    if not was_decoded:
        call = replace(call, endpoint=recognise(call.method, call.path).name)
    call, reply, facts = decoder.read_again(call)
    if call.protocol.is_decoded and reply.streamed and not was_decoded:
        call = replace(call, stream=True)
        if call.outcome == "ok" and not (reply.finished or reply.error or call.cut):
            call = replace(call, outcome="truncated", error=UNCLOSED)
    if call.input_tokens is not None:
        facts = omit(facts, "cost_usd", "cost_source")
    call = replace(call, **{name: fact for name, fact in facts.items() if getattr(call, name) is None})
    return replace(call, outcome="error", error=reply.error) if reply.error and call.outcome == "ok" else call


def _older_calls(archive: Contents, selection: Selection) -> Iterator[Call]:
    """Older formats kept the passages of pruned text. Here they are left out."""
    pruned = {call_id for (call_id,) in archive.query(_PRUNED).rows}
    return (erased(call) if call.call_id in pruned else call for call in archive.calls(selection))


def _upgraded_result(row: Row, textless: set[str], archive: Contents) -> Row:
    """Older formats kept credentials in a replay's bodies, and the plain hash of a pruned request."""
    result = row.values
    if result["call_id"] in textless and result["draft_sha256"]:
        result = result | {"draft_sha256": archive.keys.all[0].keyed(result["draft_sha256"])}
    protocol, sides = named(result["endpoint"] or "other"), ("request", "response")
    bodies = mask_bodies(protocol, "", result["status"], *(result[side] or b"" for side in sides))
    return Row(row.table, result | {side: body for side, body in zip(sides, bodies, strict=True) if body})


def _upgraded_run(row: Row) -> Row:
    if row.table != "run_rows" or not (options := loads(row.values["options"])).get("control_run"):
        return row
    return Row(row.table, row.values | {"options": to_column(options | {"control": True})})


def _migrate(folder: Folder, decoder: Decoder, keys: Keys) -> None:
    progress = last_progress(folder)
    workshop = folder.cache / "migration"  # in the cache, where `forget` finds what a kill leaves
    shutil.rmtree(workshop, ignore_errors=True)
    needed = sum(file.stat().st_size for file in (folder.database, *folder.tail_files()))
    job = f"upgrading the archive to format {FORMAT_VERSION}"
    folder.require_room(needed, job)
    with database.writing(folder, 1.0):
        pass  # a reader that keeps the file open would make all the work in vain
    try:
        folder.cache.mkdir(mode=0o700, exist_ok=True)
        workshop.mkdir(mode=0o700)
        draft, old = workshop / folder.database.name, Contents(folder.root)
        try:
            billed = {response_id for (response_id,) in old.query(_FETCHED_AND_BILLED).rows}
            calls = without_repeats(_upgraded_calls(old, decoder), billed)
            write_snapshot(draft, map(keys.keyed, calls), chain(_living_rows(old), _unnoted_losses(folder)))
            _continue_from(draft, progress)
        except (OSError, duckdb.Error) as error:
            if "No space left" not in str(error):
                raise
            raise NoRoom(f"The disk filled up while {job}. Nothing was changed. Free some space.") from None
        folder.hide_from_git()
        _replace(folder, draft)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def _upgraded_calls(old: Contents, decoder: Decoder) -> Iterator[Call]:
    version = database.stored_version(old.folder)
    total, reported_at, is_noted = old.count(Selection()), time.monotonic(), False
    for done, call in enumerate(_older_calls(old, Selection())):
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            log.warning("Upgrading the archive to format %d: %d of %d calls.", FORMAT_VERSION, done, total)
        new = present_call(decoder, call, version)
        if new.endpoint != call.endpoint and not is_noted:
            unlinked.note(old.folder, "migration", call.started_at)
            is_noted = True
        yield new


def _continue_from(draft: Path, progress: Progress) -> None:
    """The journals are to be read on from where the old archive stopped."""
    with memory_connection() as connection:
        connection.execute(f"ATTACH {schema.literal(draft)} AS fresh")
        cursors = msgspec.json.encode(progress.cursors).decode()
        connection.execute(
            "UPDATE fresh.store.progress SET batch = ?, cursors = ?", [progress.batch, cursors]
        )
    sync(draft)


def _replace(folder: Folder, draft: Path) -> None:
    with database.writing(folder, _WAIT_SECONDS) as connection:
        connection.execute("CHECKPOINT archive")  # a log left behind would be replayed onto the new file
        draft.replace(folder.database)
        sync(folder.root)
        _delete_tail(folder)


def _delete_tail(folder: Folder) -> None:
    """And the index, which knows nothing of the calls that have only now been decoded."""
    for file in folder.tail_files():
        file.unlink()
    shutil.rmtree(folder.cache)


def _living_rows(old: Contents) -> Iterator[Row]:
    """Format 1 kept what a replay wrote about a call after it was erased."""
    rows = present_rows(old, Selection())
    while page := list(islice(rows, _PAGE_ROWS)):
        yield from without_erased(old.folder, page)


def _unnoted_losses(folder: Folder) -> Iterator[Row]:
    """A move would have noted them."""
    if tail_has_gaps(folder):
        yield loss(None, "a tail file was missing when the archive was upgraded", is_damage=True)
