"""Bar charts as plain data, which templates/charts.html draws. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tapeduck.ui.rendering import compact

_ROUND_TOPS = (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10)
_LETTER_WIDTH = 2.4
"""In percent of the width, like every place along a chart."""


@dataclass(frozen=True)
class Column:
    values: Sequence[float | None]
    """One for each series. Each is drawn in front of the one before, as a part of it."""
    title: str
    link: str | None = None


@dataclass(frozen=True)
class Label:
    place: float
    text: str
    has_room: bool = True
    title: str = ""
    """What a shortened text stands for."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    name: str
    series: dict[str, str]
    """The name of each, by its CSS class."""
    columns: Sequence[Column]
    labels: Sequence[Label]
    marks: Sequence[Label] = ()
    limit: float | None = None
    unit: Callable[[float], str] = compact

    @property
    def peak(self) -> float:
        return max((value or 0 for column in self.columns for value in column.values), default=0)

    @property
    def top(self) -> float:
        """A round number that is above every bar, and the limit."""
        most = max(self.peak, self.limit or 0)
        if most <= 0:
            return 0
        scale = 10.0 ** math.floor(math.log10(most))
        return next((step * scale for step in _ROUND_TOPS if step * scale >= most), most)


def spaced(labels: Sequence[Label]) -> list[Label]:
    """Where labels crowd, the later ones get the room."""
    edge, placed = math.inf, []
    for label in sorted(labels, key=lambda label: -label.place):
        has_room = label.place <= edge - _LETTER_WIDTH * len(label.text)
        edge = label.place if has_room else edge
        placed.append(replace(label, has_room=has_room))
    return placed[::-1]


def column_labels(names: Sequence[str], most: int) -> list[Label]:
    """At most this many of the names, evenly spaced, each at the middle of its column."""
    step = math.ceil(len(names) / most)
    first = step // 2
    return [Label(100 * (at + 0.5) / len(names), names[at]) for at in range(first, len(names), step)]
