"""A conversation that is sent without its latest turn: after a race, from a stale copy, or with no history.

A user may edit a message, or go back to an older branch. That is rare, while a bug recurs.
"""

from collections.abc import Iterator

from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.findings import Severity
from tapeduck.diagnose.link.forks import HABIT, answered_siblings
from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.node import Node
from tapeduck.diagnose.link.ties import is_same_job

_FROZEN_TURNS = 2
_STALE_CAUSE = "a cache or a read replica that is behind"


def history_forgotten(context: Context) -> Iterator[Fault]:
    if not (last := context.link.forgotten):
        return
    what, cause = "None of the conversation's earlier messages was sent.", ""
    is_excused = context.prompt.window.limits or context.fork.relation == "edit"
    if context.prompt.setup.system and not is_same_job(context.prompt, last):
        what += " But the call has a prompt of its own."
    elif is_excused or not (last.lapses or last.questions > 1):
        what += " Either the history was not loaded, or the user edited the first message."
    elif last.lapses:
        cause = "the history is never loaded, or is kept in the memory of one of several processes"
    else:
        cause = "the history was kept in memory, and a restart or an expiry lost it"
    yield Fault("history_clipped", "error" if cause else "info", what, cause, last, "restart")


def turn_without_history(context: Context) -> Iterator[Fault]:
    """It passes for a side call or an opening, until its question and reply come back as a turn."""
    keys, parent = context.prompt.keys, context.parent
    for at, origin in context.transition.taken("own").items() if context.link.role == "main" else ():
        source = origin.source
        if not (parent and source and (source.is_side or source.conversation != parent.conversation)):
            continue
        if source.parent is None and keys[at] in source.reply and source.sent == keys[at - 1 : at]:
            what = f"The turn {context.at(at)} was answered with none of the history."
            fault = Fault("history_clipped", "error", what, related=source, subject="unseen")
            is_turn = source.setup.is_like(parent.setup) or (parent.setup.system and not source.setup.system)
            yield fault if is_turn else fault.excused("But it may have been another job's call.")


def overwritten(parent: Node, index: Index) -> Node | None:
    """The parent's rival. Of two rival branches that both go on, only the first is blamed."""
    rival = index.node(parent.rival) if parent.rival else None
    reported = index.end_of(rival).faults.keys() - parent.faults.keys() if rival else ()
    return None if any(name.startswith("lost_update error") for name in reported) else rival


def lost_update(context: Context) -> Iterator[Fault]:
    prompt, lost = context.prompt, context.overwritten
    if lost and prompt.since(lost) >= 0 and not any(k in prompt.keys for form in lost.replies for k in form):
        what = "The history lacks a turn that ran at the same time as its neighbour."
        cause = "two tabs or workers each read the history, and the last to write it won"
        yield _about(lost, "lost_update", "error", what, cause)
    elif context.fork.rival:
        what = "Another turn of the conversation ran at the same time, so neither saw the other."
        yield _about(context.fork.rival, "lost_update", "info", what)


def stale_history(context: Context) -> Iterator[Fault]:
    """What the app declares is the best proof. Without that, it takes more than one lost turn."""
    prompt, link, fork, latest = context.prompt, context.link, context.fork, context.fork.latest
    if fork.relation == "race" or any(node.sent == prompt.keys for node in link.siblings):
        return
    old, now = (latest.revision, prompt.revision) if latest else (None, None)
    if latest and old is not None and now is not None and now < old:
        what = f"The history's revision went back from {old:.15g} to {now:.15g}."
        yield _about(latest, "stale_history", "error", what, _STALE_CAUSE)
    elif link.parent and (link.siblings or fork.skipped):
        yield from _forked(context)


def _forked(context: Context) -> Iterator[Fault]:
    prompt, fork, answered = context.prompt, context.fork, answered_siblings(context.prompt, context.link)
    others = [node for node in answered if not prompt.asks_as(node)]
    passed_over = len({node.sent[-1:] for node in others}) if others == answered else 0
    if others and not prompt.window.branching:
        what = f"The history lacks the finished turn {others[0].depth}, and branching is false."
        yield _about(others[0], "stale_history", "error", what, _STALE_CAUSE)
    elif prompt.is_chained and passed_over >= _FROZEN_TURNS:
        what = "This is the third question or more on one previous response: the model sees no turn since."
        cause = "previous_response_id is stored once, and never updated"
        yield Fault("stale_history", "error", what, cause, others[0])
    elif fork.skipped and fork.lapses >= HABIT:
        what = f"The history lacks turn {fork.skipped.depth}, and the conversation has lost a turn before."
        cause = "some turns are not stored, or several processes each keep their own history"
        yield Fault("stale_history", "error", what, cause, fork.skipped)
    elif passed_over == _FROZEN_TURNS:
        what = (
            "This is the third question on the same history, which has stopped growing. Either the user "
            "edits one message again and again, or new turns are not stored, or a LIMIT keeps the oldest."
        )
        yield Fault("stale_history", "info", what, related=others[0])
    elif fork.skipped and fork.relation == "lost turn":
        what = (
            f"The history lacks turn {fork.skipped.depth}, and the question is no edit of that turn's. "
            "Either that turn was not stored or loaded, or the user went back and asked something else. "
            "If users cannot, declare branching as false."
        )
        yield _about(fork.skipped, "stale_history", "info", what)


def _about(turn: Node, kind: str, severity: Severity, what: str, cause: str = "") -> Fault:
    return Fault(kind, severity, what, cause, turn, turn.call_id[-12:])
