"""Query results as JSON, CSV and display text, for the commands and the web page."""

import base64
import json
import math
import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from tapeduck.store.terminal import csv_text

_ACTIVE = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def as_json(value: Any, indent: int | None = None) -> str:
    """Valid JSON for anything that DuckDB returns, with nothing in it that a terminal would act on."""
    text = json.dumps(_plain(value), ensure_ascii=False, indent=indent)
    return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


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
    plain = _plain(value)
    return plain if isinstance(plain, str) else as_json(plain)


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case Decimal():
            return float(value) if Decimal(str(float(value))) == value else str(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(value).decode()}
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return str(value)
