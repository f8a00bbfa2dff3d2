"""Templates, and the ways in which values are written.

Every value is escaped, and its control codes are shown as escapes. `marked` alone makes markup.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from tapeduck.diagnose.findings import KINDS
from tapeduck.replay.diff.verdict import VERDICTS
from tapeduck.replay.report import wording
from tapeduck.store.ids import short_id
from tapeduck.terminal import count_of, excerpt, printable, size_of
from tapeduck.ui.commands import first_steps
from tapeduck.ui.visit import url
from tapeduck.wire.jsontext import as_json

UNKNOWN = "–"


def render(template: str, values: Mapping[str, Any]) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def number(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def compact(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"


def round_money(amount: float) -> str:
    return f"${Decimal(f'{amount:.2g}'):,f}"


def money(amount: float | None, unpriced: int = 0) -> str:
    """One call may cost a hundredth of a cent. `unpriced` is the number of calls that a sum leaves out."""
    if amount is None:
        return UNKNOWN
    written = round_money(amount) if 0 < amount < 0.001 else wording.dollars(amount)
    return f"{written} + {unpriced:,} with no price" if unpriced else written


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    return f"{ms:.2g} ms" if ms < 10 else f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:,.1f} s"


def moment(at: datetime) -> str:
    local = at.astimezone()
    year = "" if local.year == datetime.now().astimezone().year else f" {local.year}"
    return f"{local:%b} {local.day}{year}, {local:%H:%M:%S}"


def indented(text: str) -> str:
    """JSON laid out to be read, with every value as it was written. Any other text is left as it is."""
    try:
        return msgspec.json.format(text, indent=2) if text.startswith(("{", "[")) else text
    except (ValueError, RecursionError):
        return text


def finder(wanted: str) -> re.Pattern[str]:
    """Matches in any case, and across any white space."""
    return re.compile("(" + r"\s+".join(map(re.escape, wanted.split())) + ")", re.IGNORECASE)


def marked(text: str, wanted: str | None) -> Markup:
    parts = finder(wanted).split(text) if wanted else [text]
    return Markup().join(
        Markup("<mark>{}</mark>").format(printable(part)) if at % 2 else printable(part)
        for at, part in enumerate(parts)
    )


def around(text: str, wanted: str | None, length: int = 160, lead_in: int = 40) -> str:
    """An excerpt that starts at a word a little before the first match."""
    found = finder(wanted).search(text) if wanted else None
    start = max(found.start() - lead_in, 0) if found else 0
    if found and start:
        start = text.find(" ", start - 1, found.start()) + 1 or start
    return "…" * bool(start) + excerpt(text[start:], length)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tapeduck.ui"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_written,
    )
    filters = [number, money, duration, moment, indented, marked, around]
    filters += [excerpt, short_id, count_of, size_of, as_json]
    environment.filters |= {function.__name__: function for function in filters}
    environment.globals |= {"url": url, "wording": wording, "KINDS": KINDS, "VERDICTS": VERDICTS}
    environment.globals["first_steps"] = first_steps
    return environment


def _written(value: Any) -> Any:
    """A bare float is a coordinate."""
    if type(value) is float:
        return round(value, 3)
    return printable(value) if type(value) is str else value
