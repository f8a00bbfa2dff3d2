"""The objects in a text. Its first line tells a YAML cassette or a CSV export from JSON."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from tapeduck.store.transfer.fields import BadRecord, UnknownRecord
from tapeduck.store.transfer.jsonstream import NOT_UTF_8, PIECE_CHARS, UNDECODED, Found, objects
from tapeduck.wire.jsontext import as_object

_PREAMBLE = re.compile(r"\s*(#.*|---|%YAML.*|sep=.)?\s*")
_CASSETTE = re.compile(r"""["']?((http_)?interactions["']?:|version["']?: *["']?1["']?\s*$)""")
_TRACE_COLUMN = re.compile(r'(?:^|[,;\t]) *"?(?:trace[_ ]?id|bookmarked)"? *([,;\t])', re.IGNORECASE)
_LONGEST_CELL = 2**31 - 1


def documents(text: IO[str]) -> Iterator[Found]:
    """Each object, or why it is broken, with the line on which it starts."""
    head: list[str] = []
    while (line := text.readline(PIECE_CHARS)) and _PREAMBLE.fullmatch(line):
        head.append(line)
    if _CASSETTE.match(line):
        yield _cassette("".join([*head, line, text.read()]))
    elif not line.lstrip().startswith(("{", "[")) and (column := _TRACE_COLUMN.search(line)):
        yield from _rows(chain([line], text), column[1], len(head))
    else:
        yield from objects(text, [*head, line])


def _cassette(text: str) -> Found:
    import yaml

    if UNDECODED.search(text):
        return 1, BadRecord(NOT_UTF_8)
    try:
        loaded = yaml.load(text, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        return error.problem_mark.line + 1 if error.problem_mark else 1, BadRecord(
            f"bad YAML ({error.problem})"
        )
    except (yaml.YAMLError, ValueError) as error:
        return 1, BadRecord(f"bad YAML ({str(error).splitlines()[0]})")
    listed = {name: value for name, value in as_object(loaded).items() if str(name).endswith("interactions")}
    return 1, listed or UnknownRecord("it is YAML, but no cassette")


def _rows(lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[Found]:
    csv.field_size_limit(_LONGEST_CELL)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    names = next(rows)
    while (number := skipped + rows.line_num + 1) and (cells := next(rows, None)) is not None:
        if not any(map(str.strip, cells)):
            continue
        if len(cells) != len(names):
            yield number, BadRecord(f"it has {len(cells)} cells, and the header {len(names)}")
        elif any(map(UNDECODED.search, cells)):
            yield number, BadRecord(NOT_UTF_8)
        else:
            yield (
                number,
                {
                    name: None if cell in ("", r"\N") else cell
                    for name, cell in zip(names, cells, strict=True)
                },
            )
