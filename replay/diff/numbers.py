"""Numbers in prose: their value, sign and unit, and which of them only number a list."""

import re
from decimal import Decimal

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELLED = {word: n for n, word in enumerate(f"{_SMALL} sixteen seventeen eighteen nineteen".split())}
_SPELLED |= {word: 10 * n for n, word in enumerate(_TENS.split(), start=2)}
_LARGE = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES = _LARGE | {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9, "万": 10**4, "亿": 10**8}
_UNIT_SPELLINGS = (
    "$/usd/dollar €/eur/euro £/gbp %/percent cent second/sec ms/millisecond minute/min hour/hr day week "
    "month year/yr kg/kilogram/kilo g/gram mg/milligram mcg/μg/microgram lb/pound oz/ounce km/kilometer/"
    "kilometre m/meter/metre cm/centimeter/centimetre mm/millimeter/millimetre mile/mi ft/feet/foot "
    "inch/inches ml/milliliter/millilitre l/liter/litre kb mb gb tb °c/celsius °f/fahrenheit"
)
_UNITS = {name: names.split("/")[0] for names in _UNIT_SPELLINGS.split() for name in names.split("/")}
del _UNITS["$"], _UNITS["£"], _UNITS["pound"]  # the first two stand in front; a pound may be either
UNIT = "|".join(_UNITS)

_BELOW_100 = rf"(?:{'|'.join(_SPELLED)})(?:(?<=ty)[- ](?:{'|'.join(_SMALL.split()[1:10])}))?\b"
_ANY_LARGE = rf" (?:{'|'.join(_LARGE)})\b"
_OPENINGS = "|".join(sorted({word[:3] for word in (*_SPELLED, "minus", "negative")}))
NUMBER = re.compile(
    rf"(?=[-−–$€£¥₹.\d]|\b(?=[efmnostz])(?:{_OPENINGS}))"  # most places fail here, quickly
    r"(?P<minus>(?<![\w)%\0])[-−]|(?<![^\s(])–|\bnegative |(?:^|(?<=\b(?:is|of|to|at) ))minus )?"
    r"(?P<symbol>[$€£¥₹] ?)?(?P<minus2>(?<=[$€£¥₹])[-−–])?"
    r"(?:(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    rf"(?P<scale> ?(?:k|bn|{'|'.join(_LARGE)})\b| ?[万亿]|(?(symbol)[mb]\b|(?!)))?"
    rf"|\b(?P<words>{_BELOW_100}(?:(?:{_ANY_LARGE}){{1,2}}(?:(?: and)? {_BELOW_100})?){{0,6}}))"
    rf"(?:[ -]?(?:business |working |degrees )?(?P<unit>{UNIT})(?:s?\b|(?<=[%€])))?",
    re.IGNORECASE,
)
MONEY = re.compile(rf"(?=[-−–]?[$€£¥₹]){NUMBER.pattern}", re.IGNORECASE)

_LIST_MARK = re.compile(
    r"(?:^[- \t>#*_]{0,12}(?:(?:Step|Option) )?\(?(?P<first>\d{1,3})"
    r"(?:[.):][*_]{0,2}(?:[ \t]|(?=[^\W\d]))|、)"
    r"|(?=[(\d])(?<![^\s:;,。])\(?(?P<inline>\d\d?)\) ?(?=[^\W\d]))",
    re.MULTILINE,
)


def read_number(match: re.Match[str]) -> tuple[str, str | None]:
    """Its value, and its unit."""
    if digits := match["digits"]:
        value = Decimal(digits.replace(",", ""))
        if scale := match["scale"]:
            value *= _SCALES.get(scale.strip().casefold(), 1)
    else:
        value = Decimal(_spelled(match["words"]))
    text = f"{value:f}".rstrip("0").rstrip(".") if "." in f"{value:f}" else f"{value:f}"
    unit = (match["symbol"] or match["unit"] or "").strip().lower()
    sign = "-" if value and (match["minus"] or match["minus2"]) else ""
    return sign + text, _UNITS.get(unit, unit) or None


def _spelled(text: str) -> int:
    total = group = 0
    for word in re.split("[- ]", text.casefold()):
        if word == "hundred":
            group *= 100
        elif word in _LARGE:
            total, group = total + group * _LARGE[word], 0
        else:
            group += _SPELLED.get(word, 0)
    return total + group


def without_list_numbers(text: str) -> str:
    """A list counts up, so the lone number in "42. That is the answer." stays."""
    seen = {int(first or inline) for first, inline in _LIST_MARK.findall(text)}

    def unless_a_fact(mark: re.Match[str]) -> str:
        n = int(mark["first"] or mark["inline"])
        return "" if n - 1 in seen or n + 1 in seen or mark["first"] == "1" else mark[0]

    return _LIST_MARK.sub(unless_a_fact, text) if seen else text
