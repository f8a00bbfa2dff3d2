"""The answer that a reply marks as such. Where both replies mark one, the rest is only their working."""

import re
from collections.abc import Callable
from functools import lru_cache

from tapeduck.replay.diff.facts import plain, read_facts

_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}|<answer>(.+?)</answer>", re.DOTALL)
_ANSWER = (
    r"answer|antwort|antwoord|réponse|respuesta|resposta|risposta|odpowiedź|cevap|jawaban|ответ|答案|答え|답"
)
_LABELLED = re.compile(
    rf"(?:^\W{{0,6}}(?:\w+ )?(?:{_ANSWER})(?: final\w*)?[*_ ]*:|(?:{_ANSWER})(?: final\w*)?"
    r"(?: (?:is|ist|lautet|est|es|é|è)\b|[是は为]):?"
    r"|^#{4} (?=[^\n]{1,20}\Z)|(?<=\n)A:(?=[^\n]{1,40}\Z))[*_\s]*(\S.{0,120})$",
    re.IGNORECASE | re.MULTILINE,
)
_TOKEN = r"\[[^\[\]\n]{1,20}\]|\([A-Za-z]\)"
_QUOTED = r"[\"'“‘`]([^\"'“”‘’`\n]{1,24})[\"'”’`]"
_ALTERNATIVES = re.compile(
    rf"(?:{_QUOTED}(?:,| ?/|,? \w{{1,4}}) ?)+{_QUOTED}|(?:(?:{_TOKEN})(?:,| ?/|,? \w{{1,4}}) ?)+(?:{_TOKEN})"
)
_LISTED = re.compile(r"^\s*\(?([A-H])[.)]", re.MULTILINE)
_RESULT = re.compile(r"\d[^=\n]{0,20}[-+*/×x÷][^=\n]{0,40}=([^=\n]{1,30})")


def marked_answer(text: str, instructions: str) -> str | None:
    return (
        _last(_BOX, text)
        or _asked_form(instructions)(text)
        or _last(_LABELLED, text)
        or _closing_result(text)
    )


def chosen_answer(text: str, pattern: str) -> str | None:
    """By `--answer`: the last match, or its first group that took part."""
    return _last(re.compile(pattern, re.MULTILINE), text)


def _last(pattern: re.Pattern[str], text: str) -> str | None:
    matches = [next(filter(None, match.groups()), match[0]) for match in pattern.finditer(text)]
    return matches[-1].strip().rstrip(".") if matches else None


@lru_cache(maxsize=64)
def _asked_form(instructions: str) -> Callable[[str], str | None]:
    """Reads the option that a reply chose, of those that the prompt lists or quotes as alternatives."""
    forms = []
    if len(letters := "".join(set(_LISTED.findall(instructions)))) > 1:
        forms += [rf"\(([{letters}])\)", rf"\A\W*([{letters}])(?:[.):*]|\Z)"]
    for found in _ALTERNATIVES.finditer(instructions):
        for option in re.findall(_QUOTED, found[0]) or re.findall(_TOKEN, found[0]):
            bare = re.escape(option.strip("[]()"))
            forms += [rf"(?i:(?:\A|\n(?=.*\Z))[^\w\n]*({bare})[^\w\n]*(?:\n|\Z))"]
            forms += [rf"(?i:\[({bare})\])"] * option.startswith("[")
    pattern = re.compile("|".join(forms) or "(?!)")

    def read(text: str) -> str | None:
        chosen = [next(filter(None, match.groups()), "") for match in pattern.finditer(text)]
        # A reply that names several options has not marked one.
        return chosen[-1] if len({option.casefold() for option in chosen}) == 1 else None

    return read


def _closing_result(text: str) -> str | None:
    """The result of the last calculation, if the closing line states it."""
    results = [read_facts(plain(found))[0][:1] for found in _RESULT.findall(text)]
    if not (results and results[-1]):
        return None
    closing = read_facts(plain(text.rpartition("\n")[2]))[0]
    return next((fact.written for fact in closing if fact.agrees(results[-1][0])), None)
