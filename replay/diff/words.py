"""Text as words: how much two texts share, and where they part."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from rapidfuzz.distance import Indel

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
"""Scripts written without spaces: Thai, Lao, Burmese, Khmer, Japanese, Chinese. A character is a word."""

_LETTER = rf"(?:[^\W{UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])"
_WORD = re.compile(rf"[{UNSPACED}]|{_LETTER}+(?:(?:['’]|(?<=\d)[.,](?=\d)){_LETTER}+)*")
_ASCII_WORD = re.compile(r"\w+(?:(?:'|(?<=\d)[.,](?=\d))\w+)*", re.ASCII)
_TOKEN = re.compile(rf"({_WORD.pattern}|\S)\s*")
LONGEST_ALIGNED = 20_000
"""Aligning takes time and memory in the product of the lengths."""


@dataclass(frozen=True)
class Span:
    kind: Literal["equal", "removed", "added"]
    text: str


@lru_cache(maxsize=4)  # each rule asks for the words of the same two texts
def words(text: str) -> tuple[str, ...]:
    return tuple((_ASCII_WORD if text.isascii() else _WORD).findall(text.casefold()))


@lru_cache(maxsize=1)
def similarity(old: str, new: str) -> float:
    """From 0 to 1: the mean of the share of words in common, in any order and in the same order."""
    before, after = words(old) or old.split(), words(new) or new.split()
    if not (before and after):
        return float(before == after)
    shared = 2 * (Counter(before) & Counter(after)).total() / (len(before) + len(after))
    return (shared + Indel.normalized_similarity(before[:LONGEST_ALIGNED], after[:LONGEST_ALIGNED])) / 2


def word_diff(old: str, new: str) -> list[Span]:
    """Equal and added spans spell `new`; equal and removed ones spell `old`, but for white space."""
    before, after = list(_TOKEN.finditer(old)), list(_TOKEN.finditer(new))
    if len(before) * len(after) > LONGEST_ALIGNED**2:
        return [Span("removed", old), Span("added", new)]
    spans: list[Span] = []
    removed = added = ""
    steps = Indel.opcodes([token[1] for token in before], [token[1] for token in after]).as_list()
    for index, (step, old_start, old_end, new_start, new_end) in enumerate(steps):
        was = "".join(token[0] for token in before[old_start:old_end])
        now = "".join(token[0] for token in after[new_start:new_end])
        # A lone comma or "a" in common would only chop one change into two.
        is_stray = 0 < index < len(steps) - 1 and len(now.strip()) < 2 and now.isascii() and removed and added
        if step == "equal" and not is_stray:
            spans += [Span("removed", removed), Span("added", added), Span("equal", now)]
            removed, added = was[len(was.rstrip()) :] if now == now.rstrip() else "", ""
        else:
            removed, added = removed + was, added + now
    return [span for span in (*spans, Span("removed", removed), Span("added", added)) if span.text.strip()]


def quoted(text: str, length: int = 60) -> str:
    """Short enough for a reason."""
    line = " ".join(text[: length * 4].split())
    return line if len(line) <= length else line[: length - 1] + "…"
