"""Telling a summary in the system prompt from the retrieved context that many apps put there. Pure."""

import re
from collections.abc import Iterable, Sequence

SUMMARY_CHARS = 20
"""A clock or a name changes a prompt's length by less."""
PROMPT_SIZES = 8
"""How many of a branch's system prompts are compared."""

_VARYING_PROMPTS = 3
_HEADING = re.compile(
    r"summary|so far|(earlier|previous) conversation|r[eé]sum[eéo]|zusammenfassung|摘要|总结|要約|요약", re.I
)


def is_varying(sizes: Sequence[int]) -> bool:
    """Whether system prompts of these lengths, one after the other, hold something new on each turn."""
    return len(sizes) >= _VARYING_PROMPTS and max(sizes) - min(sizes) > SUMMARY_CHARS


def has_gained_a_summary(sizes: Sequence[int], size: int, texts: Iterable[str | None]) -> bool:
    """`sizes` are those of the prompts before. One that varies must far outgrow them, or name a summary."""
    if not is_varying(sizes):
        return size > sizes[-1] + SUMMARY_CHARS
    return size > 2 * max(sizes) - min(sizes) or names_a_summary(texts)


def names_a_summary(texts: Iterable[str | None]) -> bool:
    return any(_HEADING.search(text or "") for text in texts)
