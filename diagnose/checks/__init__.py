"""The checks, and the rules by which each fault is reported once. To add a check, list it here."""

from collections.abc import Callable, Iterable

from tapeduck.diagnose.checks import additions, caching, forks, losses, prompts, session, shape, tokens, tools
from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.findings import SEVERITIES

Check = Callable[[Context], Iterable[Fault]]

OF_ANY_CALL: tuple[Check, ...] = (tokens.window_pressure, additions.leak_inside, prompts.template_unfilled)
OF_ANY_TURN: tuple[Check, ...] = (
    *OF_ANY_CALL,
    losses.system_prompt_dropped,
    forks.history_forgotten,
    prompts.prompt_piles_up,
    prompts.system_prompt_duplicated,
    additions.foreign_chain,
    forks.lost_update,
    forks.stale_history,
    session.user_changed,
    session.state_changed,
    shape.tool_pairing,
    shape.role_sequence,
    tools.tool_result_broken,
    tools.tool_call_stripped,
    tools.tool_loop,
    tools.reasoning_dropped,
    caching.cache_break,
)
OF_A_CHANGED_HISTORY: tuple[Check, ...] = (
    losses.history_lost,
    forks.turn_without_history,
    additions.message_duplicated,
    additions.reply_in_two_forms,
    additions.cross_conversation_leak,
    additions.history_reordered,
    additions.history_rewritten,
    shape.role_changed,
    *OF_ANY_TURN,
)

OWN_KINDS = {"window_pressure", "cross_conversation_leak", "template_unfilled"}
"""Those of `OF_ANY_CALL`."""
_OF_ONE_REQUEST = {"window_pressure", "template_unfilled", "tool_loop"}
_SELF_EVIDENT = _OF_ONE_REQUEST | {"tool_pairing", "tool_result_broken", "reasoning_dropped"}
"""These need no other call to prove them."""
_HARMLESS_TO_THE_ORDER = _OF_ONE_REQUEST | {"user_changed", "state_changed", "cache_break"}
_REMEMBERED = 32


def find_faults(context: Context) -> list[Fault]:
    """Every fault that the request shows, whether or not it is new."""
    change = context.change
    is_plain = change.is_extension and len(change.added) == 1 and not context.transition.origins
    checks = OF_ANY_CALL if context.link.is_aside else OF_ANY_TURN if is_plain else OF_A_CHANGED_HISTORY
    faults = [fault for check in checks for fault in check(context)]
    doubt = _doubt(context) if faults else None
    return [_doubted(fault, doubt, context) for fault in faults] if doubt else faults


def fresh_faults(faults: list[Fault], context: Context) -> tuple[list[Fault], dict[str, int]]:
    """The faults that start at this call, at most one of a kind, and what the branch then knows.

    A fault is old if the branch has reported its subject, or showed its kind at the question before:
    a bug that strikes on every turn is one bug. It is new again only if it has become graver.
    """
    known, question = _known_faults(context), context.questions
    if not faults:
        return [], known
    causes = [f for f in faults if not f.is_symptom and f.kind not in _HARMLESS_TO_THE_ORDER]
    has_cause = any(fault.severity != "info" for fault in causes)
    fresh: dict[str, Fault] = {}
    seen: dict[str, int] = {}
    for fault in sorted(faults, key=lambda fault: (SEVERITIES.index(fault.severity), fault.is_symptom)):
        names = [f"{fault.kind} {one}" for one in SEVERITIES[: SEVERITIES.index(fault.severity) + 1]]
        running = [n for n in names if question - known.get(n, -2) <= 1 and fault.kind != "state_changed"]
        is_old = bool(running) or any(f"{name} {fault.subject}" in known for name in names)
        # A turn on which the bug looks harmless does not end its run.
        seen |= {} if fault.is_symptom else dict.fromkeys(running, question)
        is_explained = has_cause or (fault.severity == "info" and bool(fresh or causes))
        if not (is_old or (fault.is_symptom and is_explained)):
            fresh.setdefault(fault.kind, fault)
        seen[f"{names[-1]} {fault.subject}"] = 0
        if fault.subject and not (is_old and fault.is_symptom):
            seen[names[-1]] = question
    kept = {name: last for name, last in known.items() if name not in seen} | seen
    return list(fresh.values()), dict(list(kept.items())[-max(_REMEMBERED, len(seen)) :])


def _known_faults(context: Context) -> dict[str, int]:
    """A retry or regeneration repeats its sibling's faults, which were reported there."""
    before = context.link.last_run or context.parent or context.link.forgotten
    known = before.faults if before else {}
    for sibling in context.link.siblings:
        if context.prompt.is_chained or context.prompt.asks_as(sibling):
            known = known | sibling.faults
    return known


def _doubted(fault: Fault, doubt: str, context: Context) -> Fault:
    """No side call has a right to another user's words."""
    is_breach = (fault.kind, fault.severity) == ("cross_conversation_leak", "error")
    is_proven = fault.kind in _SELF_EVIDENT or (is_breach and bool(context.link.is_sure or context.leak))
    return fault if is_proven or fault.severity == "info" else fault.excused(doubt)


def _doubt(context: Context) -> str | None:
    """Why the request may not be the next turn that it looks like."""
    prompt, parent, setup = context.prompt, context.parent, context.prompt.setup
    if not context.link.is_sure:
        return "But little ties this call to the one before, which may be someone else's."
    if context.link.role == "side job":
        return "But it is a side job's call, which may need only part of the history."
    if parent is None or parent.code_version != prompt.call.code_version or prompt.is_chained:
        return None
    if setup.system:
        is_usual = setup.has_prompt_of(parent.setup) or parent.is_usual(setup)
        is_other_job = not (is_usual or losses.lacks_steady_prompt(prompt, parent))
    else:
        # The conversation may already have gone on from here, as when its older part is being summarised.
        looks_back = any(n.is_ok and n.setup.system and not prompt.asks_as(n) for n in context.link.siblings)
        is_other_job = looks_back or not setup.has_options_of(parent.setup)
    if (is_other_job and parent.setup.system) or context.is_routine:
        return "But it looks like a side call, such as for a title. X-Tapeduck-Purpose marks those."
    return None
