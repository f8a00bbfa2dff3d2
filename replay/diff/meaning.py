"""A second opinion on prose from an entailment model. It never overrules a tool call or a changed value."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from statistics import fmean

from msgspec.structs import replace

from tapeduck.replay.diff.changes import Change
from tapeduck.replay.diff.passage import Passage
from tapeduck.replay.diff.verdict import Comparison, Prose
from tapeduck.replay.diff.words import similarity, words

Claim = tuple[str, str]
"""A premise, and a hypothesis."""
Entailment = Callable[[list[Claim]], list[float]]
"""For each claim, how likely it is that the hypothesis follows."""

_FOLLOWS = 0.15
_EDIT_FOLLOWS = 0.8
_EDIT_SIMILARITY, _EDIT_LENGTH, _EDIT_WORDS = 0.7, 0.8, 15
_QUESTION_BYTES, _WINDOW_BYTES = 200, 600
"""Two windows, each after the question, fit the 512 tokens that these models read, in any script."""


class MeaningReader:
    def __init__(self, entailment: Entailment) -> None:
        self._entailment = entailment

    def reconsider(self, comparisons: Sequence[Comparison], *, strict: bool) -> list[Comparison]:
        claims = [_claims(one.prose) if one.prose and is_open(one) else ([], []) for one in comparisons]
        scores = iter(self._entailment([claim for pair in claims for way in pair for claim in way]))
        found = []
        for comparison, ways in zip(comparisons, claims, strict=True):
            if comparison.prose and any(ways):
                kept, supported = (list(islice(scores, len(way))) for way in ways)
                objection = _objection(_is_edit(comparison.prose, comparison.changes), kept, supported)
                changes = _revised(comparison.changes, objection)
                comparison = Comparison.of(changes, comparison.similarity, strict=strict)
            found.append(comparison)
        return found


def is_open(comparison: Comparison) -> bool:
    """Whether the model's reading could alter the verdict."""
    return comparison.prose is not None and not any(map(_is_settled, comparison.changes))


def _is_settled(change: Change) -> bool:
    is_value = change.kind not in ("name", "topic", "negation", "word")
    is_put_for_another = bool(change.old and change.new)
    is_exact = change.kind in ("identifier", "address") or any(
        sign in f"{change.old}{change.new}" for sign in "$€£¥₹"
    )
    return change.impact == "action" or (
        change.impact == "answer" and is_value and (is_put_for_another or is_exact)
    )


def _objection(is_edit: bool, kept: list[float], supported: list[float]) -> str | None:
    """A reply may say more or less than the other. In a mere edit of it, nothing comes or goes by chance."""
    if not is_edit:
        follows = max(fmean(kept or [1.0]), fmean(supported or [1.0]))
        return "neither reply follows from the other" if follows < _FOLLOWS else None
    if min(kept, default=1.0) < _EDIT_FOLLOWS:
        return "the new reply does not say all that the recorded one did"
    if min(supported, default=1.0) < _EDIT_FOLLOWS:
        return "the new reply says what the recorded one did not"
    return None


def _is_edit(prose: Prose, changes: Sequence[Change]) -> bool:
    """Whether the two say much the same at some length, beyond the question, and no detail came or went."""
    asked = set(words(prose.question))
    old, new = ([word for word in words(text) if word not in asked] for text in (prose.old, prose.new))
    return (
        min(len(old), len(new)) >= max(_EDIT_WORDS, _EDIT_LENGTH * max(len(old), len(new)))
        and similarity(" ".join(old), " ".join(new)) >= _EDIT_SIMILARITY
        and not any(change.impact == "detail" for change in changes)
    )


def _revised(changes: Sequence[Change], objection: str | None) -> list[Change]:
    found = [change for change in changes if change.kind != "wording"]
    if objection:
        return [*found, Change("meaning", "answer", new=objection)]
    if any(change.impact == "answer" for change in found):
        found = [replace(change, impact="detail") for change in found if change.kind != "topic"]
        return [Change("meaning", "detail"), *found]
    return found


def _claims(prose: Prose) -> tuple[list[Claim], list[Claim]]:
    """That the new reply keeps each window of the old one, and that the old supports each of the new."""
    question = prose.question.encode(errors="replace")[-_QUESTION_BYTES:].decode(errors="ignore")

    def claims(premise: str, hypothesis: str) -> list[Claim]:
        candidates = _windows(premise, overlapping=True)
        return [
            (
                f"{question}\n{max(candidates, key=lambda one: similarity(one, window))}",
                f"{question}\n{window}",
            )
            for window in _windows(hypothesis, overlapping=False)
            if window not in premise
        ]

    return claims(prose.new, prose.old), claims(prose.old, prose.new)


def _windows(text: str, *, overlapping: bool) -> list[str]:
    """Runs of whole sentences. A sentence that is too long for one is cut."""
    if _size(text) <= _WINDOW_BYTES:
        return [text]
    pieces = []
    for sentence in Passage(text).sentences:
        step = math.ceil(len(sentence.text) / math.ceil(_size(sentence.text) / _WINDOW_BYTES))
        pieces += [sentence.text[at : at + step] for at in range(0, len(sentence.text), step)]
    windows, start = [], 0
    while start < len(pieces):
        end = start + 1
        while end < len(pieces) and _size(" ".join(pieces[start : end + 1])) <= _WINDOW_BYTES:
            end += 1
        windows.append(" ".join(pieces[start:end]))
        start = start + 1 if overlapping and end < len(pieces) else end
    return windows or [text[: _WINDOW_BYTES // 4]]


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
