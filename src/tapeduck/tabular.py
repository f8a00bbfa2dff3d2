"""Query results as JSON, CSV and display text, for the commands and the web page."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from tapeduck.terminal import csv_text
from tapeduck.wire.jsontext import as_json, jsonable

EXCEL_MARK = "\ufeff"
"""Without this byte order mark, Excel reads a CSV file in the system's old code page. ASCII needs none."""


def as_json_object(columns: Sequence[str], types: Sequence[str], row: Sequence[Any]) -> str:
    """JSON columns are nested, not quoted. A repeated column name gets a number, so no value is lost."""
    values: dict[str, Any] = {}
    for index, (name, kind, value) in enumerate(zip(columns, types, row, strict=True)):
        is_json = kind == "JSON" and value is not None
        values[f"{name}_{index}" if name in values else name] = json.loads(value) if is_json else value
    return as_json(values)


def as_display_text(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone() if value.tzinfo else value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, float):
        return f"{value:.10f}".rstrip("0").rstrip(".") if 1e-8 < abs(value) < 1 else f"{value:.12g}"
    return _text(value)


def as_csv_cell(value: Any) -> str:
    return "" if value is None else csv_text(_text(value))


def _text(value: Any) -> str:
    plain = jsonable(value)
    return plain if isinstance(plain, str) else as_json(plain)
