"""A range names its month or half of the day once: "May 3-5", "9-11am". Each end needs it to be a fact."""

import re

from tapeduck.replay.diff.numbers import UNIT

MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_HALF = r" ?[apAP]\.?[mM]\b"
_UNTIL = r"(?: ?[-–] ?| to )"
_ALONE = r"(?<![\w.:/$-])"

_HINT = re.compile(rf"\d(?:st|nd|rd|th)?{_UNTIL}\d")
# Each first takes what is a date already, so that "May 3 to 5 June" stays as it is.
_DAYS = re.compile(
    rf"\b(?P<before>{MONTH})\.? {_DAY}{_UNTIL}"
    rf"(?P<bare>(?={_DAY}\b(?![.:/-]\d|%|{_HALF}| (?:of )?{MONTH}\b| ?(?:{UNIT})s?\b)))?"
    rf"|{_ALONE}(?P<first>{_DAY}){_UNTIL}(?={_DAY} (?:of )?(?P<after>{MONTH})\b)"
)
_HOURS = re.compile(
    rf"\b{MONTH}\.? {_DAY}\b|{_ALONE}(?P<first>(?P<start>1[0-2]|[1-9])(?::\d\d)?){_UNTIL}"
    rf"(?=(?P<end>1[0-2]|[1-9])(?::\d\d)?(?P<half>{_HALF}))"
)


def with_whole_ranges(text: str) -> str:
    return _HOURS.sub(_whole_hours, _DAYS.sub(_whole_days, text)) if _HINT.search(text) else text


def _whole_days(match: re.Match[str]) -> str:
    if match["after"]:
        return f"{match['first']} {match['after']} to "
    return match[0] if match["bare"] is None else f"{match[0]}{match['before']} "


def _whole_hours(match: re.Match[str]) -> str:
    if not match["half"]:
        return match[0]
    ends_late, crosses = "p" in match["half"].lower(), int(match["start"]) % 12 > int(match["end"]) % 12
    return f"{match['first']} {'PM' if ends_late != crosses else 'AM'} to "
