"""How far two replies open alike, since a reply's answer is what it says first beyond the question."""

from collections.abc import Iterator
from typing import NamedTuple

from tapeduck.replay.diff.passage import Passage, root, stem
from tapeduck.replay.diff.stance import without_disclaimer
from tapeduck.replay.diff.words import words

_WORD_WEIGHT = 0.4
"""Of an ordinary word, where a name or a value weighs 1."""
_FADING = 0.5
"""Each name or value halves the weight of all that follows it."""


class _Point(NamedTuple):
    said: str
    weight: float
    is_kept: bool


def shared_opening(question: str, old: str, new: str) -> float:
    """From 0 to 1. A reply may say more than the other, so it is enough that one opening is kept."""
    asked, before, after = map(Passage, (question, without_disclaimer(old), without_disclaimer(new)))
    return max(_share_kept(before, after, asked), _share_kept(after, before, asked))


def _share_kept(ours: Passage, theirs: Passage, asked: Passage) -> float:
    kept = total = passed = 0.0
    for point in {point.said: point for point in _points(ours, theirs, asked)}.values():
        weight = point.weight * _FADING**passed
        kept += weight * point.is_kept
        total += weight
        passed += point.weight
    return kept / total if total else 0.0


def _points(ours: Passage, theirs: Passage, asked: Passage) -> Iterator[_Point]:
    """What `ours` says beyond the question, in order."""
    for sentence in ours.sentences:
        terms = {word: term for term in sentence.terms for word in words(term.written)}
        for word in words(sentence.text):
            if term := terms.get(word):
                if not (asked.states(term) or (term.kind == "name" and root(word) in asked.roots)):
                    yield _Point(term.value, 1, theirs.states(term))
            elif stem(word) in ours.content and root(word) not in asked.roots:
                yield _Point(root(word), _WORD_WEIGHT, root(word) in theirs.roots)
