"""The calls in files of any kind that we read. A file's content tells its kind, whatever its name."""

import codecs
import gzip
import io
import logging
import os
import re
import shutil
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, Any

import webencodings
from msgspec.structs import replace

from tapeduck.store.decoder import Decoder
from tapeduck.store.errors import BadRecord, TapeduckError, UsageError
from tapeduck.store.folder import Folder
from tapeduck.store.records import Call
from tapeduck.store.selection import Selection
from tapeduck.transfer.call_fields import MARK, UnknownRecord, from_fields, to_fields
from tapeduck.transfer.documents import documents
from tapeduck.transfer.fixture import from_line
from tapeduck.transfer.foreign_json import Fields
from tapeduck.transfer.formats import FORMATS
from tapeduck.transfer.formats.base import FileLine, Format
from tapeduck.transfer.jsonstream import NOT_UTF_8
from tapeduck.transfer.logs import LogReader
from tapeduck.transfer.outcomes import Item, PassedOver, Problem
from tapeduck.transfer.sources import Source, find_sources
from tapeduck.transfer.spool import Spool
from tapeduck.transfer.traces.rebuilding import calls_of_traces
from tapeduck.transfer.traces.span import TraceSpan

log = logging.getLogger(__name__)

_KINDS = (
    "tapeduck reads its own exports, logs with messages, Langfuse and OpenTelemetry traces, "
    "LiteLLM logs, OpenAI batches, vcrpy cassettes and HAR files. A CSV file must start with its header"
)
_HEAD_BYTES = 16
_GZIP = b"\x1f\x8b"
_PACKED = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh9": "bzip2"}
_CONTROL_CODE = re.compile(r"[\x01-\x08]|\0[^\0]{1,2}\0|^[^\0]\0")
"""Zeros alone are none, since a log that was truncated while its writer had it open starts with them."""


class SourceReader:
    """Give each file to `read`, and then call `finish`: a trace or a batch may span several files."""

    def __init__(self, decoder: Decoder, encoding: str | None = None) -> None:
        try:
            if encoding is not None:
                io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise UsageError(f"{encoding!r} is not a text encoding, such as cp1252 or shift_jis.") from None
        self.share = 0.0
        """How much of the present file has been read, from 0 to 1."""
        self._decoder = decoder
        self._encoding = webencodings.Encoding(encoding, codecs.lookup(encoding or "utf-8"))
        self._formats = [form(decoder) for form in FORMATS]
        self._spans: Spool[TraceSpan] = Spool()

    def read(self, source: Source) -> Iterator[Item]:
        self.share = 0.0
        try:
            with source.fetch() as path, ExitStack() as opened:
                raw = sys.stdin.buffer if path is None else opened.enter_context(path.open("rb"))
                yield from self._by_kind(source, raw, path if raw.seekable() else None)
        except BadRecord as error:
            yield Problem(source.name, str(error))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            yield Problem(source.name, f"the gzip data is damaged or cut short ({error})")
        except UnicodeError as error:
            yield Problem(source.name, f"the rest of the text cannot be decoded ({error})")
        except OSError as error:
            yield Problem(source.name, f"it cannot be read ({error.strerror or error})")

    def finish(self) -> Iterator[Item]:
        for form in self._formats:
            yield from form.finish()
        yield from calls_of_traces(self._spans.drain(), self._decoder)

    def _by_kind(self, source: Source, raw: IO[bytes], path: Path | None) -> Iterator[Item]:
        head, stream = _peek(raw)
        if head.startswith(_GZIP):
            path, (head, stream) = None, _peek(gzip.GzipFile(fileobj=stream))
        if kind := next((kind for magic, kind in _PACKED.items() if head.startswith(magic)), None):
            raise BadRecord(f"it is a {kind} file; unpack it first")
        if head.startswith(b"PAR1") or head[8:12] == b"DUCK":
            with NamedTemporaryFile() as copy:
                if path is None:
                    shutil.copyfileobj(stream, copy)
                    copy.flush()
                yield from self._rows(source.name, path or Path(copy.name), head.startswith(b"PAR1"))
            return
        if source.shipment:  # read as empty text, it would count as merged
            raise BadRecord("the Parquet file is damaged or incomplete (it does not start as one)")
        start, encoding = webencodings.decode(head, self._encoding)
        if _CONTROL_CODE.search(start):
            raise BadRecord(f"it is not JSON text, a Parquet file or a DuckDB file, or else {NOT_UTF_8}")
        # Bytes that are not in the encoding spoil only their own line.
        text = io.TextIOWrapper(stream, encoding.codec_info.name, errors="surrogateescape")
        for item in self._text(source, text):
            self.share = raw.tell() / source.size if source.size and raw.seekable() else 0.0
            yield item

    def _rows(self, name: str, path: Path, is_parquet: bool) -> Iterator[Item]:
        from tapeduck.transfer.columnar import read_parquet

        rows = (
            read_parquet(path)
            if is_parquet
            else ((at, to_fields(call)) for at, call in _read_database(path, self._decoder))
        )
        for number, (self.share, row) in enumerate(rows, start=1):
            try:
                yield from_fields(row, self._decoder, may_be_edited=False)
            except BadRecord as error:
                yield Problem(f"{name}, row {number}", str(error))

    def _text(self, source: Source, text: IO[str]) -> Iterator[Item]:
        """Problems wait until some object is of a known kind, so that a foreign file gets one message."""
        own_log = LogReader(self._decoder)
        waiting: list[tuple[int, BadRecord]] = []
        is_known = False
        for line, value in documents(text):
            place = FileLine(source.name, line)
            items: Iterable[Item] = ()
            if isinstance(value, BadRecord):
                waiting.append((line, value))
            else:
                try:
                    items = self._object(value, place, own_log)
                    is_known = True
                except BadRecord as error:
                    waiting.append((line, error))
                    is_known = is_known or not isinstance(error, UnknownRecord)
            if is_known:
                yield from (Problem(f"{source.name}:{at}", str(error)) for at, error in waiting)
                yield from items
                waiting.clear()
        if waiting:
            yield _unreadable(source, *waiting[0], len(waiting))

    def _object(self, value: dict[str, Any], place: FileLine, own_log: LogReader) -> Iterable[Item]:
        """Raises BadRecord at once, or not at all."""
        if MARK in value:
            return [from_line(value, self._decoder)]
        record = Fields(value)
        if form := next((form for form in self._formats if form.recognises(record)), None):
            return list(self._without_spans(form, record, place))
        return own_log.calls(value)

    def _without_spans(self, form: Format, record: Fields, place: FileLine) -> Iterator[Item]:
        for item in form.read(record, place):
            if isinstance(item, TraceSpan):
                self._spans.add(item.trace_id, replace(item, origin=form.name, place=str(place)))
            else:
                yield item


def _peek(stream: IO[bytes] | gzip.GzipFile) -> tuple[bytes, IO[bytes]]:
    """The first bytes, and the stream from its start."""
    head = stream.read(_HEAD_BYTES)
    return head, io.BufferedReader(_Rewound(head, stream), 64 << 10)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, which a pipe cannot do itself."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # One read at a time, so that what precedes damage in a gzip file is not lost with it.
        return int(self._head.readinto(buffer) or self._rest.readinto1(buffer))


def _unreadable(source: Source, line: int, first: BadRecord, count: int) -> Problem | PassedOver:
    if not isinstance(first, UnknownRecord):
        more = f"; nor can anything after it be read ({count - 1:,} more)" if count > 1 else ""
        return Problem(f"{source.name}:{line}", f"{first}{more}")
    if source.may_be_unrelated:
        return PassedOver("YAML and CSV files that are no cassettes or Langfuse exports")
    return Problem(source.name, f"it is of no known kind (line {line}: {first}); {_KINDS}")


def read_calls(*paths: str | os.PathLike[str], encoding: str | None = None) -> list[Call]:
    """All the calls in some fixtures, exports, traces or logs. Raises UsageError at anything unreadable."""
    reader = SourceReader(Decoder(), encoding)
    calls: list[Call] = []
    passed_over: Counter[str] = Counter()

    def take(items: Iterator[Item]) -> Iterator[Call]:
        for item in items:
            if isinstance(item, Problem):
                raise UsageError(f"{item}.")
            if isinstance(item, PassedOver):
                passed_over[item.what] += 1
            else:
                yield item

    calls += take(chain.from_iterable(map(reader.read, find_sources(paths))))
    calls += sorted(take(reader.finish()), key=lambda call: call.started_at)
    for what, count in passed_over.items():
        log.warning("Passed over %s: %d.", what, count)
    return calls


def _read_database(path: Path, decoder: Decoder) -> Iterator[tuple[float, Call]]:
    """Each call of a stand-alone file or a whole archive, with the share read so far. Neither is changed."""
    import duckdb

    from tapeduck.store.contents import Contents
    from tapeduck.store.ingest.migration import present_calls

    with TemporaryDirectory() as scratch:
        folder = Folder.at(path)
        if not folder.exists():
            folder = Folder(Path(scratch))
            folder.database.symlink_to(path.resolve())
        contents = Contents(folder.root)
        try:
            total = contents.count(Selection())
            for number, call in enumerate(present_calls(contents, Selection(), decoder), start=1):
                yield min(1.0, number / max(total, 1)), call
        except (TapeduckError, duckdb.Error) as error:
            raise BadRecord(str(error).replace(str(folder.database), "it").rstrip(".")) from None
