"""One word put for another of its kind, in a passage that is otherwise the same.

These words come and go in any paraphrase, so unlike facts they count only when they are exchanged in place.
"""

import re

from rapidfuzz.distance import Levenshtein

from tapeduck.replay.diff.changes import Change
from tapeduck.replay.diff.words import LONGEST_ALIGNED, UNSPACED, quoted

# Within a kind, a space parts the meanings, and a slash the spellings of one.
_KINDS = (
    "first/1st second/2nd third/3rd fourth/4th fifth/5th sixth/6th last/final",
    "once twice thrice",
    "half all double",
    "least most",
    "more/greater/higher/above/over less/fewer/lower/below/under",
    "high/highest/top low/lowest/bottom",
    "increase/rise/rose/raise/grow/grew/gain/boost/improve decrease/fall/fell/drop/reduce/loss/worsen",
    "good/better/best bad/worse/worst/poor",
    "large/larger/big/bigger/major small/smaller/minor",
    "long/longer short/shorter",
    "fast/faster slow/slower",
    "cheap/cheaper/free expensive/costly/paid",
    "simple/easy complex/difficult/hard",
    "full/whole/complete partial",
    "always often sometimes rarely",
    "same/similar different",
    "new old",
    "next previous",
    "open close/shut",
    "start/begin stop/end",
    "buy/bought sell/sold",
    "win/won lose/lost",
    "allow/permit ban/forbid/prohibit",
    "add remove",
    "safe dangerous",
    "required/mandatory optional",
    "public private",
    "north south east west",
    "left right",
    "up down",
    "minimum/min maximum/max",
    "before/earlier after/later",
    "noon/midday midnight",
    "mon/monday tue/tuesday wed/wednesday thu/thursday fri/friday sat/saturday sun/sunday",
    "positive negative neutral",
    "yes/true/✅/✔/✓ no/false/❌/✗/✘",
    "accepted/approved/granted/confirmed rejected/denied/declined/refused",
    "pass/passed/succeeded/success/successful fail/failed/failure/unsuccessful",
    "==/=== !=/!==/≠ < > <=/≤ >=/≥",
    "一 二/两 三 四 五 六 七 八 九 十 百 千 万 亿",
)
_MEANINGS = {
    word: (kind, meaning) for kind in _KINDS for meaning in kind.split() for word in meaning.split("/")
}
_NAME = r"[\w~.-]*(?:/[\w.-]*\w){2,}|\w{2,}(?:\.[a-z]\w+)+|\w+(?=\()"
_SHAPES = (
    ("choice", re.compile(r"[A-H]|\([a-hA-H]\)")),
    ("identifier", re.compile(rf"[A-Z]{{2}}|[a-z]+[A-Z]\w*|\w+\(|{_NAME}")),
    ("operator", re.compile(r"[-+*/]")),
)
_COPULA = re.compile(r"\b(?:was|were|(?:has|have) been) ")  # so that "was successful" lines up with "failed"
_TOKEN = re.compile(
    rf"[{UNSPACED}]|\([a-hA-H]\)|(?a:\b\w+\((?!s\))|(?<![\w~./-])(?:{_NAME})|\w+)|[=!<>]=+|\S"
)


def swap_changes(old: str, new: str) -> list[Change]:
    before, after = (_TOKEN.findall(_COPULA.sub("", text))[:LONGEST_ALIGNED] for text in (old, new))
    changes = []
    for step, start, end, new_start, _ in Levenshtein.opcodes(before, after).as_list():
        if step != "replace":
            continue
        for was, now in zip(before[start:end], after[new_start:], strict=False):
            is_alone = end - start == 1 and _is_in_place(before, after, start, new_start)
            name = "word" if _are_opposed(was, now) else _same_shape(was, now) if is_alone else None
            # Anywhere but between two operands, these signs are bullets and emphasis.
            if name == "operator" and not all(_is_between_operands(*one) for one in ((was, old), (now, new))):
                continue
            if name:
                changes.append(
                    Change("word", "answer", quoted(was.rstrip("(")), quoted(now.rstrip("(")), name)
                )
    return changes


def _is_in_place(before: list[str], after: list[str], i: int, j: int) -> bool:
    return before[i - 1 : i] == after[j - 1 : j] and before[i + 1 : i + 2] == after[j + 1 : j + 2]


def _are_opposed(was: str, now: str) -> bool:
    old, new = _meaning(was.lower()), _meaning(now.lower())
    return old is not None and new is not None and old[0] == new[0] and old != new


def _meaning(word: str) -> tuple[str, str] | None:
    forms = (word, word.removesuffix("s"), word.removesuffix("d"), word.removesuffix("ed"))
    return next(filter(None, map(_MEANINGS.get, forms)), None)


def _same_shape(was: str, now: str) -> str | None:
    if was.lower() == now.lower():
        return None
    return next((name for name, shape in _SHAPES if shape.fullmatch(was) and shape.fullmatch(now)), None)


def _is_between_operands(sign: str, text: str) -> bool:
    return re.search(rf"[\w)] {re.escape(sign)} [\w(]", text) is not None
