"""Writing results. They go to stdout, all else to stderr, and recorded text never acts as markup."""

import csv
import io
import os
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any, cast

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tapeduck.tabular import EXCEL_MARK, as_csv_cell, as_display_text, as_json_object
from tapeduck.terminal import printable

TABLE_ROWS = 1000
_PIPE_WIDTH = 200


def console(*, stderr: bool = False) -> Console:
    """Markup is off, so text is safe once it is `printable`. Style it with `rich.text.Text`."""
    stream = sys.stderr if stderr else sys.stdout
    file, width = (None, None) if stream.isatty() else (cast(IO[str], _Trimmed(stream)), _PIPE_WIDTH)
    return Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


class _Trimmed(io.TextIOBase):
    """rich pads each line to the width of its table, which is only clutter in a file."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        *lines, unfinished = text.split("\n")
        self._stream.write("".join(line.rstrip(" ") + "\n" for line in lines) + unfinished)
        self._stream.flush()
        return len(text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Shown only on a terminal."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        yield bar


def table(*columns: str, right: Sequence[str] = ()) -> Table:
    """An empty table in the house style. The columns in `right` hold numbers."""
    made = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0)
    )
    for name in columns:
        made.add_column(Text(printable(name)), justify="right" if name in right else "left", overflow="fold")
    return made


def facts(pairs: Iterable[tuple[str, object]]) -> Table:
    """Names beside values. What is None is left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in pairs:
        if value is not None:
            grid.add_row(name, value if isinstance(value, Text) else Text(printable(str(value))))
    return grid


def write_rows(
    form: str, columns: Sequence[str], types: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """As `table`, `json`, `jsonl` or `csv`. All but the table are written as the rows come."""
    if form == "table":
        _write_table(columns, types, rows)
    elif form == "csv":
        _write_csv(columns, rows)
    else:
        count = 0
        for count, row in enumerate(rows, start=1):
            before = "" if form == "jsonl" else "[\n" if count == 1 else ",\n"
            print(before + as_json_object(columns, types, row), end="\n" if form == "jsonl" else "")
        if form == "json":
            print("\n]" if count else "[]")


def _write_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Only a new file gets Excel's mark: a program behind a pipe would take it for part of the header."""
    cells: Iterable[list[str]] = ([as_csv_cell(value) for value in row] for row in chain([columns], rows))
    if sys.stdout.isatty():
        cells = ([printable(cell) for cell in row] for row in cells)
    if not _is_new_file(sys.stdout):
        csv.writer(sys.stdout, lineterminator="\n").writerows(cells)
        return
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="") as spool:
        csv.writer(spool, lineterminator="\n").writerows(cells)
        spool.seek(0)
        sys.stdout.write("" if all(map(str.isascii, spool)) else EXCEL_MARK)
        spool.seek(0)
        sys.stdout.writelines(spool)


def _is_new_file(stream: IO[str]) -> bool:
    try:
        status = os.fstat(stream.fileno())
    except io.UnsupportedOperation:
        return False
    return stat.S_ISREG(status.st_mode) and not status.st_size


def _write_table(columns: Sequence[str], types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    numeric = ("INT", "DOUBLE", "FLOAT", "DECIMAL")
    numbers = [
        name for name, kind in zip(columns, types, strict=True) if any(word in kind for word in numeric)
    ]
    made = table(*columns, right=numbers)
    is_cut = False
    for count, row in enumerate(rows):
        if is_cut := count == TABLE_ROWS:
            break
        made.add_row(
            *(Text("NULL", "dim") if v is None else Text(printable(as_display_text(v))) for v in row)
        )
    out = console()
    if len(columns) * 12 <= out.width:
        out.print(made)
    else:
        for row in zip(*(column.cells for column in made.columns), strict=True):
            out.print(facts(zip(map(printable, columns), row, strict=True)), "")
    if is_cut:
        note(f"These are the first {TABLE_ROWS:,} rows. --format csv, json or jsonl gives them all.")
