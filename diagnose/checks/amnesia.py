"""A named conversation that is sent without its latest turn: with no history, or with another's half of it.

A user may edit the first message, or go back to an older branch. That is rare, while a bug recurs.
"""

from collections.abc import Iterator
from zlib import crc32

from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.link.node import Node

_LAST_WORDS = 20
_ALIKE = 0.7


def history_forgotten(context: Context) -> Iterator[Fault]:
    if not (last := context.link.forgotten):
        return
    what = "None of the conversation's earlier messages was sent."
    is_excused = context.prompt.window.limits or _resembles_the_opening(context, last)
    if last.branch.lapses and not is_excused:
        cause = "the history is never loaded, or is kept in the memory of one of several processes"
    elif last.questions > 1 and not is_excused:
        cause = "the history was kept in memory, and a restart or an expiry lost it"
    else:
        detail = f"{what} Either the history was not loaded, or the user edited the first message."
        yield Fault("history_clipped", "info", detail, last)
        return
    yield Fault("history_clipped", "error", f"{what} Likely cause: {cause}.", last)


def history_split(context: Context) -> Iterator[Fault]:
    if (latest := _skipped_turn(context)) and lapses(context) > 2:
        detail = (
            "The history lacks the conversation's latest turn, and it keeps changing between two branches. "
            "Likely cause: each of several processes keeps the turns that it served in its own memory."
        )
        yield Fault("stale_history", "error", detail, latest)


def lapses(context: Context) -> int:
    before = context.link.forgotten or context.latest or context.link.parent
    return (before.branch.lapses if before else 0) + bool(context.link.forgotten or _skipped_turn(context))


def opening_words(context: Context) -> bytes:
    """A byte for each word. Empty if the text was not kept."""
    text = context.prompt.messages[-1].text if context.prompt.messages else None
    words = (text or "")[-400:].casefold().encode(errors="replace").split()[-_LAST_WORDS:]
    return bytes([crc32(word) & 0xFF for word in words])


def _resembles_the_opening(context: Context, last: Node) -> bool:
    """As an edit of the first message would. A template makes all openings alike, so not for ever."""
    new, old = set(opening_words(context)), set(last.branch.opening_words)
    if not (new and old):
        return not last.branch.lapses and context.prompt.call.tier != "full"
    return last.branch.lapses < 2 and len(new & old) >= _ALIKE * len(new | old)


def _skipped_turn(context: Context) -> Node | None:
    """The latest turn, where the request goes on from the end of another branch."""
    parent, latest = context.link.parent, context.latest
    if not (parent and latest) or latest.id <= parent.id or context.link.siblings or context.is_side:
        return None
    is_held = any(key in context.prompt.keys for key in latest.reply)
    return (
        latest
        if latest.is_ok
        and latest.started >= parent.ended
        and latest.sent[-1:] != parent.sent[-1:]
        and not is_held
        else None
    )
