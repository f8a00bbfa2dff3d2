"""One word put for another of its kind, in a passage that is otherwise the same.

These words come and go in any paraphrase, so unlike facts they count only when they are exchanged in place.
"""

import re

from rapidfuzz.distance import Levenshtein

from tapeduck.replay.diff.words import LONGEST_ALIGNED, UNSPACED, quoted

# Within a kind, a space parts the meanings, and a slash the spellings of one.
_KINDS = (
    "first/1st second/2nd third/3rd fourth/4th fifth/5th sixth/6th last/final",
    "once twice thrice",
    "half all double",
    "least most",
    "more/greater/higher/above/over less/fewer/lower/below/under",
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


def swap_changes(old: str, new: str) -> list[str]:
    before, after = (_TOKEN.findall(_COPULA.sub("", text))[:LONGEST_ALIGNED] for text in (old, new))
    reasons = []
    for step, start, end, new_start, _ in Levenshtein.opcodes(before, after).as_list():
        if step == "replace" and end - start == 1 and _is_in_place(before, after, start, new_start):
            was, now = before[start], after[new_start]
            name = _swapped(was, now)
            # Anywhere but between two operands, these signs are bullets and emphasis.
            if name == "operator" and not all(_is_between_operands(*one) for one in ((was, old), (now, new))):
                continue
            if name:
                reasons.append(f"{name} {quoted(was.rstrip('('))} → {quoted(now.rstrip('('))}")
    return list(dict.fromkeys(reasons))


def _is_in_place(before: list[str], after: list[str], i: int, j: int) -> bool:
    return before[i - 1 : i] == after[j - 1 : j] and before[i + 1 : i + 2] == after[j + 1 : j + 2]


def _swapped(was: str, now: str) -> str | None:
    old, new = _MEANINGS.get(was.lower()), _MEANINGS.get(now.lower())
    if old and new and old[0] == new[0]:
        return None if old == new else "word"
    if was.lower() == now.lower():
        return None
    return next((name for name, shape in _SHAPES if shape.fullmatch(was) and shape.fullmatch(now)), None)


def _is_between_operands(sign: str, text: str) -> bool:
    return re.search(rf"[\w)] {re.escape(sign)} [\w(]", text) is not None
