"""What a request has lost: its system prompt, its oldest turns, or something from the middle."""

from collections.abc import Iterator

from tapeduck.diagnose.checks.context import Context, Fault, describe
from tapeduck.diagnose.checks.shape import pairing_errors
from tapeduck.diagnose.checks.tools import tool_call_stripped
from tapeduck.diagnose.link.align import Gap, is_beside_a_question
from tapeduck.diagnose.link.node import Node, voice_at
from tapeduck.diagnose.link.prompt import AWAY_MS, CHARS_PER_TOKEN, Prompt
from tapeduck.diagnose.link.transition import PINNED
from tapeduck.wire.meaning import REPLY, RESULT, SYSTEM, TOOL_CALL, USER

_MOST_PINNED = 6
"""Some windows keep more opening messages than `PINNED`, but such a cut looks just like a dropped message."""
_TOKEN_SLACK = 0.7
"""Apps count tokens in their own way, so a budget counts as reached from this share."""
_CLIP_CAUSE = "a LIMIT or a slice on the history"
_DECLARE_IT = "If that is meant, declare it in X-Tapeduck-Window, or under [check]"


def system_prompt_dropped(context: Context) -> Iterator[Fault]:
    parent, prompt, system = context.parent, context.prompt, context.prompt.setup.system
    if parent is None or not (old := parent.setup.system) or old[0] in system:
        return
    is_sure = not system or lacks_steady_prompt(prompt, parent)
    if not (is_sure or set(system) <= set(old)) or (prompt.is_chained and not parent.has_instructions):
        return
    cause = "it is added only on the first turn, or is trimmed with the oldest messages"
    if prompt.is_chained:
        cause = "`instructions` are not carried over from the previous response, so send them every time"
    what = "The system prompt that the call before had is gone."
    fault = Fault("system_prompt_dropped", "error", what, cause)
    is_sure = is_sure or not parent.has_varying_prompt
    yield fault if is_sure else fault.excused("But it may be context meant for one turn.")


def lacks_steady_prompt(prompt: Prompt, parent: Node) -> bool:
    """Whether the message that led every request is gone, though a summary or context is left."""
    system, old = prompt.setup.system, parent.setup.system
    if parent.questions < 2 or parent.has_changed_lead or not 0 < len(system) < len(old) or old[0] in system:
        return False
    has_no_other = set(system) <= set(old) or prompt.call.messages[0].voice != SYSTEM
    return has_no_other and prompt.setup.has_options_of(parent.setup)


def history_lost(context: Context) -> Iterator[Fault]:
    parent = context.parent
    for gap, lost in context.transition.losses:
        assert parent
        if gap in context.transition.summarised:
            yield from _unsummarised(context, parent, lost)
        elif gap.lead == 0 and (gap.at == 0 or lost[-1] >= parent.preamble):
            yield from _clipped(context, parent, lost)
        elif gap.lead > PINNED or not context.prompt.window.has_size or _breach(context, parent, lost):
            yield from _dropped(context, parent, gap, lost)


def _unsummarised(context: Context, parent: Node, places: list[int]) -> Iterator[Fault]:
    """A quoted question may be beyond recognition, so it takes a reply that no side call was sent."""
    side_calls = context.transition.summary.side_calls if context.transition.summary else ()
    given = {key for node in side_calls for key in node.given}
    lost = [context.change.said[place] for place in places]
    unseen = [key for key in lost if key not in given and key.voice in (USER, REPLY)]
    if not given.isdisjoint(lost) and side_calls[0].id >= parent.id and any(k.voice == REPLY for k in unseen):
        what = f"A summary replaced older turns, but no summary call was sent {describe(unseen)} of them."
        cause = "the turns that the last summary left in place are neither summarised nor kept"
        yield Fault("message_dropped", "error", what, cause, side_calls[0], unseen[0])


def _clipped(context: Context, parent: Node, lost: list[int]) -> Iterator[Fault]:
    prompt, window = context.prompt, context.prompt.window
    breach = _breach(context, parent, lost) if window.limits else None
    if window.limits and not breach and (window.strategy != "summary" or parent.is_summarised):
        return
    what = f"The oldest {describe(context.change.said[place] for place in lost)} fell out of the history"
    is_summarised = parent.is_summarised and not window.limits
    if lost[-1] < parent.preamble:
        what += ". They were there from the first call: perhaps a greeting or examples."
        yield Fault("history_clipped", "info", what)
    elif not (prompt.named or is_summarised) and prompt.since(parent) > AWAY_MS:
        what += ", after a pause. It may be a new conversation that recalls this one."
        yield Fault("history_clipped", "info", what)
    elif breach:
        yield Fault("history_clipped", "error", f"{what}, though {breach}.", _CLIP_CAUSE)
    elif window.limits:
        what += ", and no summary took their place, though the declared strategy is summary."
        yield Fault("history_clipped", "warning", what)
    else:
        what += ", and the declared strategy is full." if window.strategy else ", and no window is declared."
        cause = _CLIP_CAUSE if window.strategy else f"{_CLIP_CAUSE}. {_DECLARE_IT}"
        yield Fault("history_clipped", "info" if is_summarised else "error", what, cause)


def _breach(context: Context, parent: Node, lost: list[int]) -> str | None:
    """Why the declared window does not account for the loss. Any one limit that is reached does."""
    prompt, change, window = context.prompt, context.change, context.prompt.window
    reasons = []
    if most := window.max_messages:
        # Windows cut at the start of a turn, and some cut deep once so as not to cut on every turn.
        turn_start = next((p for p in range(lost[-1], -1, -1) if change.said[p].voice == USER), 0)
        sent = len(prompt.call.messages) + prompt.pasted
        cuts_deep = window.strategy != "sliding" and sent + len(lost) > most and 2 * (sent + 1) >= most
        if sent + lost[-1] + 1 - turn_start >= most or cuts_deep:
            return None
        reasons.append(f"the window allows {most:,} messages and {sent:,} were sent")
    if most := window.max_turns:
        sent = sum(key.voice == USER for key in prompt.keys)
        if sent >= most or (window.strategy != "sliding" and 2 * (sent + 1) >= most > 2):
            return None
        reasons.append(f"the window allows {most:,} turns and {sent:,} were sent")
    if window.max_tokens:
        budget = window.max_tokens - (window.reserve_tokens or 0)
        needed = parent.tokens + sum(prompt.messages[at].chars for at in change.added) // CHARS_PER_TOKEN
        if max(needed, prompt.call.input_tokens or 0) >= _TOKEN_SLACK * budget:
            return None
        reasons.append(f"the window allows {budget:,} tokens and about {needed:,} would have held them")
    return " and ".join(reasons) or None


def _dropped(context: Context, parent: Node, gap: Gap, lost: list[int]) -> Iterator[Fault]:
    prompt, change, said = context.prompt, context.change, context.change.said
    keys = [said[place] for place in lost]
    # A reply right before a tool call is the remark that came with it.
    remarks = {at for at in lost if (said[at].voice, voice_at(said, at + 1)) == (REPLY, TOOL_CALL)}
    is_tools = all(said[place].voice in (TOOL_CALL, RESULT) or place in remarks for place in lost)
    if is_tools and (any(pairing_errors(context)) or any(tool_call_stripped(context))):
        return
    # Drafts, and the app's answers to them, as in a ReAct loop or a retry of invalid output.
    is_drafts = [key.voice for key in keys] == [REPLY, USER] * (len(lost) // 2)
    what = f"The history lost {describe(keys)} before position {prompt.position(gap.at)}."
    if is_tools and not any(key.voice == RESULT for key in prompt.keys[: gap.at]):
        harmless = "The app may leave finished tool calls out on purpose."
    elif is_tools and prompt.setup.model != parent.setup.model:
        harmless = "The model changed here, and another provider may run that tool itself."
    elif lost[-1] < parent.preamble:
        harmless = "It was there from the first call, so it may be an example."
    elif all(is_beside_a_question(said, place) for place in lost):
        harmless = "It stood beside another user message, so it may be context meant for one turn."
    elif is_drafts and change.is_echoed and lost[-1] + 1 == len(parent.said):
        harmless = "They stood between a question and its last reply, so they may be the app's own steps."
    elif _may_be_pinned(context, parent, gap, lost):
        harmless = "The declared window may keep the opening messages, and cut after them."
    else:
        cause = "a write that failed or came late, or a filter on the stored messages"
        yield Fault("message_dropped", "error", what, cause, subject=keys[0])
        return
    yield Fault("message_dropped", "info", f"{what} {harmless}")


def _may_be_pinned(context: Context, parent: Node, gap: Gap, lost: list[int]) -> bool:
    """Whether a declared window may have kept the opening, and cut after it."""
    gaps, window = context.change.gaps, context.prompt.window
    if not window.limits or gap is gaps[-1] or any(other.lost for other in gaps if other.at < gap.at):
        return False
    return gap.lead <= (_MOST_PINNED if window.has_size else PINNED) and not _breach(context, parent, lost)
