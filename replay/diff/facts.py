"""The facts in prose that can be checked without a model: URLs, dates, times, identifiers and numbers.

Each kind is taken out of the text before the next is looked for, so a date is not also three numbers.
To add a kind, write its pattern and its reader, and list them in `_KINDS`.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import zip_longest

from tapeduck.replay.diff.words import quoted

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELLED = {word: n for n, word in enumerate(f"{_SMALL} sixteen seventeen eighteen nineteen".split())}
_SPELLED |= {word: 10 * n for n, word in enumerate(_TENS.split(), start=2)}
_SCALES = {"hundred": 10**2, "k": 10**3, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_UNITS = {"usd": "$", "dollar": "$", "eur": "€", "euro": "€", "gbp": "£", "percent": "%"}
_MEASURES = "second|minute|hour|day|week|month|year|kg|lb|km|mile|mg|ml|[mgt]b"
_TAKEN = "\0"

_LIST_NUMBER = re.compile(r"^([ \t>#*_]{0,12})\(?\d{1,3}(?:[.)][*_]{0,2}\s|、)", re.MULTILINE)
_URL = re.compile(
    r"(?:https?://|www\.)[!#-&*-;=?-Z_a-z~]*[\w/=]|(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+", re.ASCII
)
_DATE = re.compile(
    r"(?=[\dJFMASOND])(?:(?<![\d-])(?P<y>\d{4})[-/年](?P<m>\d\d?)[-/月](?P<d>\d\d?)(?:T(?=\d)|日|(?![\d-]))"
    rf"|\b(?P<m2>{_MONTH})\.? (?P<d2>\d\d?)(?:st|nd|rd|th)?\b(?:,? (?P<y2>\d{{4}})\b)?"
    rf"|\b(?P<d3>\d\d?)(?:st|nd|rd|th)? (?:of )?(?P<m3>{_MONTH})\b(?:,? (?P<y3>\d{{4}})\b)?"
    r"|\b\d\d?/\d\d?/\d{2,4}\b)",
    re.ASCII,
)
_DAY_OR_MONTH = re.compile(
    r"\b(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|January|February|March|April|June|July|August"
    r"|September|October|November|December|[Tt]oday(?!\?)|[Tt]omorrow|[Yy]esterday)\b"
)
_TIME = re.compile(
    r"\b(?P<h>\d\d?)(?=:\d\d| ?[ap]\.?m\b)(?::(?P<m>\d\d)(?::(?P<s>\d\d))?)?(?: ?(?P<half>[ap])\.?m\b)?",
    re.IGNORECASE | re.ASCII,
)
_IDENTIFIER = re.compile(
    r"(?<![\w-])(?:(?=[\w-]{0,80}\d)(?:[a-z]|\d+[a-z]+[-_]?\d|\d+[-_][a-z]*\d+[-_a-z]|\d+(?-i:[A-Z])\b(?<!K))"
    r"\w*(?:[-.]\w+)*|[a-z]+(?:_[a-z]+)+\b|\d+(?:\.\d+){2,}|0\d{2,}\b)",
    re.IGNORECASE | re.ASCII,
)
_NUMBER = re.compile(
    r"(?=[-−$€£¥₹.\d]|\b[efnostz])"  # most places fail here, quickly
    r"(?P<minus>(?<![\w)%\0])[-−])?(?P<symbol>[$€£¥₹] ?)?(?P<minus2>(?<=[$€£¥₹])[-−])?"
    r"(?:(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    rf"|\b(?P<word>{'|'.join(_SPELLED)})(?:(?<=ty)[- ](?P<ones>{'|'.join(_SMALL.split()[1:10])}))?\b)"
    rf"(?: ?(?P<scale>{'|'.join(_SCALES)})\b)?"
    rf"(?:[ -]?(?P<unit>[%€]|(?:{'|'.join(_UNITS)}|{_MEASURES}))(?:s?\b|(?<=[%€])))?",
    re.IGNORECASE,
)
_CODE = re.compile(r"\b[A-Z]{3,8}\b", re.ASCII)
_NO_WORD = re.compile(r"(?=.{5}).*[^AEIOUY]{3}")
_LABEL = re.compile(r"\b([^\W\d]{2,30})(?: (?:of|is|was|are|be|at|on|for))?[ :*#=\"'`]{1,6}$")


@dataclass(frozen=True)
class Fact:
    kind: str
    value: str
    qualifier: str | None
    """A unit or a year, which counts only if both texts state one."""
    written: str
    label: str | None
    """The word before it, such as `amount`."""
    start: int

    def agrees(self, other: "Fact") -> bool:
        return None in (self.qualifier, other.qualifier) or self.qualifier == other.qualifier


Reading = tuple[str, str | None]


def fact_changes(old: str, new: str) -> list[str]:
    (before, old_frame), (after, new_frame) = read_facts(old), read_facts(new)
    lost, gained = _unmatched(before, after), _unmatched(after, before)
    if not (lost or gained) and old_frame == new_frame and _lines(old) != _lines(new):
        # The same sentence with its facts in other places: "from 200 to 100".
        pairs = zip(before, after, strict=False)
        return [_changed(was, now) for was, now in pairs if was.value != now.value]
    reasons: list[str] = []
    for kind in dict.fromkeys(fact.kind for fact in lost + gained):
        reasons += _describe(*([fact for fact in facts if fact.kind == kind] for facts in (lost, gained)))
    return [*reasons, *_code_changes(old_frame, new_frame)]


def read_facts(text: str) -> tuple[list[Fact], str]:
    """The facts in order, and the text that is left around them."""
    rest = text = _LIST_NUMBER.sub(r"\1", unicodedata.normalize("NFKC", text))
    facts: list[Fact] = []
    for kind, hint, pattern, read in _KINDS:
        kept, end = [], 0
        for match in pattern.finditer(rest) if hint.search(rest) else ():
            label = _LABEL.search(text, max(0, match.start() - 40), match.start())
            name = label[1].lower() if label and len(label[1]) > 3 and label[1].isascii() else None
            facts.append(Fact(kind, *read(match), match[0], name, match.start()))
            kept += [rest[end : match.start()], _TAKEN * len(match[0])]
            end = match.end()
        rest = "".join(kept) + rest[end:]
    return sorted(facts, key=lambda fact: fact.start), " ".join(re.sub("\0+", _TAKEN, rest).split())


def _unmatched(facts: list[Fact], others: list[Fact]) -> list[Fact]:
    known: dict[tuple[str, str], dict[str | None, Fact]] = {}
    for other in others:
        known.setdefault((other.kind, other.value), {})[other.qualifier] = other
    missing = {
        (fact.kind, fact.value, fact.qualifier): fact
        for fact in facts
        if not any(map(fact.agrees, known.get((fact.kind, fact.value), {}).values()))
    }
    return list(missing.values())


def _describe(lost: list[Fact], gained: list[Fact]) -> Iterator[str]:
    for was, now in zip_longest(lost, gained):
        fact = was or now
        if was and now:
            yield _changed(was, now)
        elif fact.written.lower() not in ("one", "today"):  # mostly a pronoun, and a courtesy
            yield f"{fact.kind} {quoted(fact.written)} {'no longer given' if was else 'added'}"


def _changed(was: Fact, now: Fact) -> str:
    name = was.label if was.label and was.label == now.label else was.kind
    return f"{name} {quoted(was.written)} → {quoted(now.written)}"


def _code_changes(old: str, new: str) -> Iterator[str]:
    """JFK for LAX. Capitals are also emphasis, so one that only comes or goes must look like no word."""
    before, after = _CODE.findall(old), _CODE.findall(new)
    if before == after:
        return
    if _CODE.sub("", old) != _CODE.sub("", new):
        before, after = _only_in(before, new), _only_in(after, old)
    for was, now in zip_longest(before, after):
        if was and now and was != now:
            yield f"identifier {was} → {now}"
        elif was != now and _NO_WORD.match(was or now):
            yield f"identifier {was} no longer given" if was else f"identifier {now} added"


def _only_in(codes: list[str], other: str) -> list[str]:
    present = set(re.findall("[A-Z]+", other.upper()))
    return [code for code in dict.fromkeys(codes) if code not in present]


def _lines(text: str) -> list[str]:
    return sorted(_LIST_NUMBER.sub(r"\1", text).split("\n"))


def _as_written(match: re.Match[str]) -> Reading:
    return match[0].rstrip("/"), None


def _caseless(match: re.Match[str]) -> Reading:
    return match[0].lower(), None


def _date(match: re.Match[str]) -> Reading:
    year, month, day = (match[part] or match[part + "2"] or match[part + "3"] for part in "ymd")
    if month is None:
        return match[0], None  # which part of 3/4/26 is the month, only its writer knows
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
    return f"{number}-{int(day)}", year


def _time(match: re.Match[str]) -> Reading:
    hour = int(match["h"])
    if half := match["half"]:
        hour = hour % 12 + 12 * (half.lower() == "p")
    return f"{hour}:{match['m'] or '00'}:{match['s'] or '00'}", None


def _number(match: re.Match[str]) -> Reading:
    if digits := match["digits"]:
        value = Decimal(digits.replace(",", ""))
    else:
        value = Decimal(sum(_SPELLED.get((match[part] or "").casefold(), 0) for part in ("word", "ones")))
    if scale := match["scale"]:
        value *= _SCALES.get(scale.casefold(), 1)
    text = f"{value:f}".rstrip("0").rstrip(".") if "." in f"{value:f}" else f"{value:f}"
    unit = (match["symbol"] or match["unit"] or "").strip().lower()
    return ("-" if value and (match["minus"] or match["minus2"]) else "") + text, _UNITS.get(
        unit, unit
    ) or None


# The patterns are slow to fail, so each has a quick hint without which it cannot match.
_DIGIT = re.compile(r"\d")
_KINDS: tuple[tuple[str, re.Pattern[str], re.Pattern[str], Callable[[re.Match[str]], Reading]], ...] = (
    ("address", re.compile(r"@|://|www\."), _URL, _as_written),
    ("date", _DIGIT, _DATE, _date),
    ("day", re.compile("day|omorrow|[JFMASOND]"), _DAY_OR_MONTH, _caseless),
    ("time", re.compile(r"\d(?::| ?[apAP]\.?[mM])"), _TIME, _time),
    ("identifier", re.compile(r"_|\d[-.a-zA-Z]|[-a-zA-Z]\d|0\d\d"), _IDENTIFIER, _caseless),
    ("number", re.compile(r"\w"), _NUMBER, _number),
)
