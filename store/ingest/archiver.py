"""The archiver: journals to tail files (a seal), and tail files to tables (a move).

One works at a time, by file lock. All its state follows from the last batch, so it may be killed
anywhere, and after any failure it is simply thrown away and made again.
"""

import heapq
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import itemgetter

from duckdb import DuckDBPyConnection

from tapeduck.store.db import database, schema
from tapeduck.store.db.tables import last_progress, move_tail
from tapeduck.store.db.tail import PieceIds, Progress, batch_file, is_readable, misfit, write_batch
from tapeduck.store.decoder import Decoder, undecoded
from tapeduck.store.errors import TapeduckError
from tapeduck.store.folder import Folder, replacing
from tapeduck.store.ids import new_id
from tapeduck.store.ingest import migration
from tapeduck.store.ingest.erased import Forgotten, without_erased
from tapeduck.store.ingest.linking import Linking, LinkingFactory
from tapeduck.store.ingest.repeats import counted_once
from tapeduck.store.journal.reader import Cursor, Entry, JournalReader, writers
from tapeduck.store.journal.writer import is_recording
from tapeduck.store.losses import loss, set_aside
from tapeduck.store.pricing import Pricing
from tapeduck.store.privacy.policy import PrivacyPolicy
from tapeduck.store.records import Call, Exchange, Row
from tapeduck.store.settings import StoreSettings

log = logging.getLogger(__name__)

Observer = Callable[[Sequence[Call], Sequence[Row]], None]

_BATCH_HELD_BYTES = 48 << 20
_BATCH_READ_BYTES = 256 << 20
_MESSAGE_REFERENCE_BYTES = 64
_BATCH_ENTRIES = 2000
_OF_THE_SYSTEM = (OSError, MemoryError, TapeduckError)
"""No call is to blame for these, so the whole batch is tried again."""


class Archiver:
    """The caller must hold the archiver lock: see `coordination.py`."""

    def __init__(
        self,
        folder: Folder,
        settings: StoreSettings,
        linking: LinkingFactory | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.folder = folder
        self._decoder = Decoder(Pricing(settings.models), settings.archiver.max_decoded_size)
        self._policy = PrivacyPolicy(settings.privacy, self._decoder, folder)
        self.keys = self._policy.keys
        self.piece_ids = PieceIds()
        self._new_linking, self._observer = linking, observer
        self._linking: Linking | None = None
        self._damage: list[Row] = []
        folder.create()
        self._home = folder.root.stat()
        with database.kept_open(folder):
            self._progress = self._recover()
            self._forgotten = Forgotten(folder, self.keys)
        self._note_lost_end()
        self._unmoved = set(folder.tail_files())
        cursors = self._progress.cursors
        self._readers = {writer: self._reader(writer, cursors[writer]) for writer in cursors}

    def seal(self, until: float | None = None) -> bool:
        """Puts what was journalled before `until` in one tail file. Returns False if more is waiting."""
        until = until or time.time()
        self._require_home()
        is_whole = self._unmoved <= {*self.folder.tail_files()} and not self.folder.cut_tail_files()
        if not (is_whole or self._damage):  # a new archiver refers to none of its pieces
            raise TapeduckError("A tail file is missing or cut short, and the loss is being noted.")
        for writer in writers(self.folder) - self._readers.keys():
            self._readers[writer] = self._reader(writer, Cursor())
        calls: list[Call] = []
        rows, self._damage = self._damage, []
        is_all = True
        for entry, is_full in self._entries(until):
            if isinstance(entry, Row):
                rows.append(entry)
            else:
                calls.append(entry)
            is_all &= not is_full
        if calls or rows:
            self._write(self._forgotten.without(calls), rows)
        self._trim()
        return is_all

    def seal_all(self) -> None:
        until = time.time()
        while not self.seal(until):
            pass

    def move(self, timeout: float, *, keep_tail: bool) -> None:
        """Raises Busy if a reader holds the file. Unless a proxy records, the views may then stand alone."""
        self._require_home()
        keep_tail = keep_tail or is_recording(self.folder)
        with database.writing(self.folder, timeout) as connection:
            self.move_into(connection)
            schema.install_views(connection, self.folder.tail if keep_tail else None)

    def move_into(self, connection: DuckDBPyConnection) -> None:
        move_tail(connection, self.folder, self.piece_ids)
        self._unmoved.clear()
        if not self._damage:  # else the next archiver must find it, should this one never seal
            self.folder.newest_batch.unlink(missing_ok=True)

    def blank_journals(self) -> None:
        """Leaves no sealed bytes in any journal, even where an open call keeps a segment alive."""
        for reader in self._readers.values():
            reader.blank()

    def close(self) -> None:
        linking, self._linking = self._linking, None
        if linking is not None:
            linking.close()

    def _require_home(self) -> None:
        """All that this archiver knows is of one folder, and would make no sense in another of that name."""
        if not (self.folder.root.exists() and os.path.samestat(self._home, self.folder.root.stat())):
            raise TapeduckError(f"{self.folder.root} was moved or deleted, so a new archive starts there.")

    def _recover(self) -> Progress:
        for draft in self.folder.tail.glob("*.tmp"):
            draft.unlink()
        if not self.folder.database.exists():
            database.create(self.folder.database, self.folder.tail if is_recording(self.folder) else None)
        self._set_aside_cut_files()
        migration.upgrade(self.folder, self._decoder, self.keys)
        return last_progress(self.folder)

    def _reader(self, writer: str, cursor: Cursor) -> JournalReader:
        return JournalReader(self.folder, writer, cursor, partial(migration.present_call, self._decoder))

    def _set_aside_cut_files(self) -> None:
        """The next batch notes the loss. If a later file is whole, the gap before it counts the calls."""
        files = self.folder.tail_files()
        damaged = {*self.folder.cut_tail_files(), *(file for file in files[-1:] if not is_readable(file))}
        for file in sorted(damaged):
            noted = set_aside(self.folder, file.name, file.read_bytes(), "it cannot be read", None)
            file.unlink()
            self._damage.append(loss(None, noted.values["cause"], is_damage=True))

    def _note_lost_end(self) -> None:
        with suppress(FileNotFoundError, ValueError):
            newest = int(self.folder.newest_batch.read_bytes())
            if newest > self._progress.batch and not self._damage:
                cause = f"tail file {newest} is missing, and with it any call that had left the journal"
                self._damage.append(loss(None, cause, is_damage=True))

    def _entries(self, until: float) -> Iterator[tuple[Call | Row, bool]]:
        """In the order in which they ended. A full batch still takes what each reader has read ahead."""
        is_full = False

        def until_full(reader: JournalReader) -> Iterator[tuple[float, Entry]]:
            for timed in reader.read(until):
                yield timed
                if is_full:
                    return

        read = held = 0
        parsed_before = self._decoder.parsed_bytes
        merged = heapq.merge(*map(until_full, self._readers.values()), key=itemgetter(0))
        for count, (_, entry) in enumerate(merged, start=1):
            # Framing at once finds the body in the CPU's cache, and lets its resent history go.
            taken = entry if isinstance(entry, Row) else self._framed(self._admit(entry))
            read += _size(entry)
            held += _size(taken) if isinstance(entry, Exchange) else _size(taken) + _size(entry)
            is_full = (
                count >= _BATCH_ENTRIES
                or read >= _BATCH_READ_BYTES
                or held + self._decoder.parsed_bytes - parsed_before >= _BATCH_HELD_BYTES
            )
            yield taken, is_full

    def _admit(self, entry: Exchange | Call) -> Call:
        try:
            if isinstance(entry, Exchange):
                return self._policy.redact(self._decoder.decode(entry))
            return self._policy.redact(self._decoder.with_history(entry))
        except Exception as error:
            log.exception("Could not decode call %s", entry.call_id)
            call = undecoded(entry, type(error).__name__) if isinstance(entry, Exchange) else entry
            return self._policy.after_failure(call)

    def _framed(self, call: Call) -> Call:
        try:
            return self._decoder.framed(call)
        except Exception:
            log.exception("Could not frame call %s", call.call_id)
            return call

    def _write(self, calls: Sequence[Call], rows: list[Row]) -> None:
        with self._surviving_link_failure():
            if self._linking is None and self._new_linking is not None and calls:
                self._linking = self._new_linking(self.folder, self._progress.batch)
            if self._linking is not None:
                calls, found = self._linking.review(calls)
                rows += found
        with _surviving("Repeated replies could not be looked up, and may be counted twice"):
            calls = counted_once(self.folder, calls)
        kept, rows = self._policy.keep(
            calls, without_erased(self.folder, rows, {call.call_id for call in calls})
        )
        self._require_home()
        cursors = {writer: reader.cursor for writer, reader in self._readers.items()}
        try:
            self._progress = write_batch(self.folder, self._progress, self.piece_ids, kept, rows, cursors)
        except _OF_THE_SYSTEM:
            raise
        except Exception:
            entries = [*map(self._fitting, kept), *map(self._fitting, rows)]
            kept, rows = (
                [e for e in entries if isinstance(e, Call)],
                [e for e in entries if isinstance(e, Row)],
            )
            self._progress = write_batch(self.folder, self._progress, self.piece_ids, kept, rows, cursors)
        self._unmoved.add(batch_file(self.folder, self._progress.batch))
        with suppress(OSError), replacing(self.folder.newest_batch, durable=False) as draft:
            draft.write_text(str(self._progress.batch))
        with self._surviving_link_failure():
            if self._linking is not None:
                self._linking.sealed(self._progress.batch)
        if self._observer is not None:
            with _surviving("A batch was archived, but could not be logged or counted"):
                self._observer(calls, rows)

    def _fitting(self, entry: Call | Row) -> Call | Row:
        """The entry, or a note of its loss: one bad value must not hold up all the calls behind it."""
        if (reason := misfit(entry)) is None:
            return entry
        lost_calls = int(isinstance(entry, Call))
        return set_aside(self.folder, f"{new_id()}.txt", repr(entry).encode(), reason, lost_calls)

    @contextmanager
    def _surviving_link_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            log.exception("Linking failed; calls are archived without links. `tapeduck check` mends that")
            self.close()

    def _trim(self) -> None:
        self._require_home()
        for writer, reader in list(self._readers.items()):
            if reader.trim(self._progress.cursors.get(writer, Cursor())):
                del self._readers[writer]


@contextmanager
def _surviving(message: str) -> Iterator[None]:
    """For a step that calls can do without."""
    try:
        yield
    except _OF_THE_SYSTEM:
        raise
    except Exception:
        log.exception(message)


def _size(entry: Exchange | Call | Row) -> int:
    if isinstance(entry, Exchange):
        return len(entry.request) + sum(map(len, entry.chunks))
    if isinstance(entry, Call):
        references = _MESSAGE_REFERENCE_BYTES * len(entry.messages)
        return len(entry.request or b"") + len(entry.response or b"") + references
    return sum(len(value) for value in entry.values.values() if isinstance(value, bytes | str))
