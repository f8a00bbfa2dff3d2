"""The calls in a file of any kind that we read. Its first bytes tell the kind, whatever its name."""

import codecs
import gzip
import io
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

from tapeduck.store.errors import UsageError
from tapeduck.store.ingest.decoder import Decoder
from tapeduck.store.records import Call
from tapeduck.store.transfer.fields import MARK, BadRecord, from_fields, to_fields
from tapeduck.store.transfer.fixture import from_line
from tapeduck.store.transfer.jsonstream import objects
from tapeduck.store.transfer.logs import LogReader
from tapeduck.store.transfer.sources import Source, find_sources

_HEAD_BYTES = 16
_PACKED = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh9": "bzip2"}


class Problem(NamedTuple):
    """Something that could not be read."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


class SourceReader:
    def __init__(self, decoder: Decoder, encoding: str | None = None) -> None:
        try:
            if encoding is not None:
                io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise UsageError(f"{encoding!r} is not a text encoding, such as cp1252 or shift_jis.") from None
        self.share = 0.0
        """How much of the present file has been read, from 0 to 1."""
        self._decoder, self._encoding = decoder, encoding

    def read(self, source: Source) -> Iterator[Call | Problem]:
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

    def _by_kind(self, source: Source, raw: IO[bytes], path: Path | None) -> Iterator[Call | Problem]:
        head, stream = _peek(raw)
        if head.startswith(b"\x1f\x8b"):
            head, stream = _peek(gzip.GzipFile(fileobj=stream))
            path = None
        if kind := next((kind for magic, kind in _PACKED.items() if head.startswith(magic)), None):
            raise BadRecord(f"it is a {kind} file; unpack it first")
        if head.startswith(b"PAR1") or head[8:12] == b"DUCK":
            with NamedTemporaryFile() as copy:
                if path is None:
                    shutil.copyfileobj(stream, copy)
                    copy.flush()
                yield from self._rows(source.name, path or Path(copy.name), head.startswith(b"PAR1"))
            return
        for item in self._lines(source.name, _as_text(stream, head, self._encoding)):
            self.share = raw.tell() / source.size if source.size and raw.seekable() else 0.0
            yield item

    def _rows(self, name: str, path: Path, is_parquet: bool) -> Iterator[Call | Problem]:
        from tapeduck.store.transfer.columnar import read_parquet
        from tapeduck.store.transfer.snapshot import read_snapshot

        rows = (
            read_parquet(path)
            if is_parquet
            else ((at, to_fields(call)) for at, call in read_snapshot(path, self._decoder))
        )
        for number, (self.share, row) in enumerate(rows, start=1):
            yield from _attempt(f"{name}, row {number}", self._row, row)

    def _row(self, row: dict[str, Any]) -> list[Call]:
        return [from_fields(row, self._decoder)]

    def _lines(self, name: str, text: IO[str]) -> Iterator[Call | Problem]:
        log = LogReader(self._decoder)

        def read(line: dict[str, Any]) -> list[Call]:
            return [from_line(line, self._decoder)] if MARK in line else log.calls(line)

        for number, value in objects(text):
            if isinstance(value, BadRecord):
                yield Problem(f"{name}:{number}", str(value))
            else:
                yield from _attempt(f"{name}:{number}", read, value)


def read_calls(*paths: str | os.PathLike[str], encoding: str | None = None) -> list[Call]:
    """All the calls in some fixtures, exports or logs. Raises UsageError at anything unreadable."""
    reader, calls = SourceReader(Decoder(), encoding), []
    for source in find_sources(paths):
        for item in reader.read(source):
            if isinstance(item, Problem):
                raise UsageError(f"{item}.")
            calls.append(item)
    return calls


def _attempt(
    place: str, read: Callable[[dict[str, Any]], list[Call]], value: dict[str, Any]
) -> Sequence[Call | Problem]:
    try:
        return read(value)
    except BadRecord as error:
        return [Problem(place, str(error))]


def _as_text(stream: IO[bytes], head: bytes, encoding: str | None) -> IO[str]:
    """Lines end at CR and LF only. Bytes that are not in the encoding spoil only their own line."""
    # A log that was truncated while its writer had it open starts with zeros.
    found = "utf-8" if head.startswith(bytes(4)) else json.detect_encoding(head)
    if found.startswith(("utf-16", "utf-32")):
        return io.TextIOWrapper(stream, found, errors="surrogatepass")
    if any(0 < byte < 9 for byte in head):
        raise BadRecord("it is not JSON text, a Parquet file or a DuckDB file")
    named = None if head.startswith(codecs.BOM_UTF8) else encoding
    return io.TextIOWrapper(stream, named or "utf-8-sig", errors="surrogateescape")


def _peek(stream: IO[bytes] | gzip.GzipFile) -> tuple[bytes, IO[bytes]]:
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
