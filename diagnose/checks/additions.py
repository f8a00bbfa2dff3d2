"""What a request holds that it should not: copies, strangers' turns, words never said, a wrong order."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from tapeduck.diagnose.checks.context import Context, Fault, describe, voice_of
from tapeduck.diagnose.checks.tools import tool_call_stripped
from tapeduck.diagnose.findings import SEVERITIES, Severity
from tapeduck.diagnose.link.align import Gap
from tapeduck.diagnose.link.node import ASSISTANT, UNSAID, Node, voice_at
from tapeduck.diagnose.link.origins import MOST_LOOKUPS
from tapeduck.wire.meaning import REPLY, RESULT, TOOL_CALL, USER

_INTERJECTION_CHARS = 12
_REENCODED = "But the model changed here, so the history may only be written in its form."
_ORDER_CAUSE = "a query with no ORDER BY, or one on a time that ties"


def message_duplicated(context: Context) -> Iterator[Fault]:
    prompt, transition = context.prompt, context.transition
    # A stranger's turns bring the greetings and tool calls that both conversations have.
    foreign = {at for at, origin in transition.taken("foreign").items() if not origin.is_weak}
    leaked = {at for gap in context.change.gaps if not foreign.isdisjoint(gap.new) for at in gap.new}
    if not (copies := [at for at in transition.taken("copy") if at not in leaked]):
        return
    at, key = copies[0], prompt.keys[copies[0]]
    what = f"The request repeats {describe(prompt.keys[i] for i in copies)} {context.at(at)}."
    cause = "it is appended twice, as by a retry, or once when stored and once when sent"
    if tried := next((node for node in context.link.siblings if node.sent[-1:] == (key,)), None):
        cause = "a retry appended it to the history again"
    elif key.voice == USER and at >= prompt.closed and prompt.heft(at) <= _INTERJECTION_CHARS:
        yield Fault("message_duplicated", "info", f"{what} It is short, so the user may have said it twice.")
        return
    elif prompt.is_chained:
        cause = "the history is sent although the provider already holds it"
    yield Fault("message_duplicated", "error", what, cause, tried, key)


def reply_in_two_forms(context: Context) -> Iterator[Fault]:
    prompt, parent, change = context.prompt, context.parent, context.change
    if parent is None or not change.is_echoed or prompt.pasted:
        return
    for at in (at for gap in change.gaps[-2:] for at in gap.new if at not in context.transition.origins):
        is_beside = not set(parent.reply).isdisjoint(prompt.keys[max(0, at - 1) : at + 2 : 2])
        message = prompt.messages[at]
        if is_beside and message.voice == REPLY and parent.quotable.places_in(message.fingerprints):
            what = f"The last reply stands twice, in two forms, {context.at(at)}."
            cause = "both the raw reply and a processed copy are stored"
            yield Fault("message_duplicated", "error", what, cause, subject="forms")


def cross_conversation_leak(context: Context) -> list[Fault]:
    """The gravest one."""
    sources = {at: origin.source for at, origin in context.transition.taken("foreign").items()}
    leaks = [fault for at, source in sources.items() if source and (fault := _leak(context, at, source))]
    return sorted(leaks, key=lambda fault: SEVERITIES.index(fault.severity))[:1]


def leak_inside(context: Context) -> Iterator[Fault]:
    if context.leak:
        position, source = context.leak
        what = f"The message at position {position} holds words from another user's conversation."
        yield _leak_from(source, "error", what, "a memory, a store or a cache whose key lacks the user")


def foreign_chain(context: Context) -> Iterator[Fault]:
    if source := context.link.borrowed:
        is_own = context.prompt.may_be_user_of(source)
        whose = "another" if is_own else "another user's"
        what, cause = f"previous_response_id continues {whose} conversation.", "it is kept in a shared place"
        yield Fault("cross_conversation_leak", "info" if is_own else "error", what, cause, source)


def _leak(context: Context, at: int, source: Node) -> Fault | None:
    prompt, parent = context.prompt, context.parent
    what = f"The {voice_of(prompt.keys[at])} message {context.at(at)} was said in another conversation."
    user = prompt.call.user_id or (parent and parent.user)
    if context.transition.origins[at].is_weak:
        return _leak_from(source, "info", f"{what} But many say the same, so the match may be chance.")
    if parent is None and _has_unrecorded_turns(context):
        doubt = "But other turns here were never recorded, so the match may be chance."
        return _leak_from(source, "info", f"{what} {doubt}")
    if user and source.user and user != source.user:
        cause = "a history that users share, or a cache key without the user"
        return _leak_from(source, "error", f"{what} That is another user's.", cause)
    if parent is None and source.inferred:
        return None  # most likely its own start, from before the app gave it an id
    is_own = user is not None and user == source.user
    is_in_front = any(gap.lead == 0 for gap in context.change.gaps if at in gap.new)
    is_older = parent is None or source.ended <= parent.began
    cause = "the history is loaded by user instead of by conversation"
    if prompt.assembly.get("retrieved") or (any if is_own else all)([is_in_front, is_older]):
        return _leak_from(source, "info", what, f"{cause}, unless it is recalled on purpose")
    shared = "the history is loaded by the wrong key, or shared between conversations"
    return _leak_from(source, "warning", what, cause if is_own else shared)


def _leak_from(source: Node, severity: Severity, what: str, cause: str = "") -> Fault:
    return Fault("cross_conversation_leak", severity, what, cause, source, (source.conversation or "")[-12:])


def _has_unrecorded_turns(context: Context) -> bool:
    """As in a conversation that began before recording did. A greeting or added context does not count."""
    keys, closed = context.prompt.keys, context.prompt.closed
    for at in range(max(0, closed - MOST_LOOKUPS // 2), closed):
        is_reply = keys[at].voice in ASSISTANT and at > 0
        is_question = keys[at].voice == USER and USER not in (voice_at(keys, at - 1), voice_at(keys, at + 1))
        if (is_reply or is_question) and at not in context.transition.origins:
            return True
    return False


def history_reordered(context: Context) -> Iterator[Fault]:
    keys, change, parent = context.prompt.keys, context.change, context.parent
    if parent is None:
        return
    # Equal messages can be matched in several ways. It is enough that one of them is in order.
    said = iter(change.said)
    is_mixed = change.moved and not all(change.said[at] in said for at in change.places if at != UNSAID)
    if is_mixed and (at := _first_out_of_order(change.places, 0)) is not None:
        own = _first_out_of_order(change.places, parent.preamble)
        what = f"The message {context.at(at if own is None else own)} was said after the one that follows it."
        severity: Severity = "info" if own is None else "error"
        yield Fault("history_reordered", severity, what, _ORDER_CAUSE, subject=keys[at])
        return
    for at in () if change.added else (at for gap in change.gaps if not gap.lost for at in gap.new):
        if keys[at].voice in (USER, RESULT) and at not in context.transition.origins:
            what = f"The new question is {context.at(at)}, before older messages."
            yield Fault("history_reordered", "error", what, _ORDER_CAUSE, subject=keys[at])
            return
    for at, origin in context.transition.taken("own").items():
        source = origin.source
        if not (at and keys[at].voice == REPLY and source and source.sent and keys[at] in source.reply):
            continue
        asked = source.sent[-1]
        if not source.is_aside and asked in keys and keys[at - 1] not in (asked, *source.reply):
            what = f"The reply {context.at(at)} stands under a question that it did not answer."
            cause = "two turns ran at the same time, and each message was appended as it came"
            yield Fault("history_reordered", "warning", what, cause, source, keys[at])
            return


def _first_out_of_order(places: Sequence[int], start: int) -> int | None:
    placed = [(at, place) for at, place in enumerate(places) if place >= start]
    return next((at for (at, place), (_, following) in pairwise(placed) if place > following), None)


def history_rewritten(context: Context) -> Iterator[Fault]:
    prompt, parent, transition = context.prompt, context.parent, context.transition
    if parent is None or any(reply_in_two_forms(context)) or any(tool_call_stripped(context)):
        return
    foreign, traced = transition.taken("foreign"), transition.taken("copy", "own")
    for gap in context.change.gaps:
        recast = {context.change.said[place].words for place in gap.lost}
        replies = [at for at in gap.new if at < prompt.closed and prompt.keys[at].voice in ASSISTANT]
        unsaid = [at for at in replies if at not in traced and prompt.keys[at].words not in recast]
        has_leak = not foreign.keys().isdisjoint(gap.new)
        if unsaid and not has_leak and (fault := _rewrite(context, parent, gap, unsaid[0])):
            # For another provider, an app writes reasoning and hosted tools in another form.
            yield fault if prompt.setup.model == parent.setup.model else fault.excused(_REENCODED)


def _rewrite(context: Context, parent: Node, gap: Gap, at: int) -> Fault | None:
    keys, change, message = context.prompt.keys, context.change, context.prompt.messages[at]
    is_end, where = gap is change.gaps[-1], f"The assistant message {context.at(at)}"
    replaced = [place for place in gap.lost if change.said[place].voice in ASSISTANT]
    is_one_for_one = len(gap.lost) == len(replaced) == 1 and gap.at > 0
    is_last_reply = is_end and gap.lead > 0 and not change.is_echoed
    is_embellished = is_last_reply and parent.quotable.places_in(message.fingerprints)
    if (gap in context.transition.summarised or gap.lead == 0) and not (is_embellished or is_one_for_one):
        return None  # a summary, examples or a greeting
    if is_end and at == gap.at and (parent.is_vague or not parent.reply):
        return None
    if replaced:
        is_unclear = replaced[0] < parent.preamble or context.prompt.call.redacted
        # Without the text, a tool call that is sent back less its remark looks like a changed one.
        is_unclear |= is_end and message.voice == TOOL_CALL and message.raw is None
        # An app that asks for JSON often keeps only the text in it.
        is_unclear |= is_end and parent.setup.has_format and (message.text or "{").lstrip()[:1] not in "{["
        what = f"{where} is not what the model said there."
        cause = "the client holds the history and changed it, or the app stores a processed copy of the reply"
        return Fault("history_rewritten", "info" if is_unclear else "warning", what, cause, subject=keys[at])
    neighbours = voice_at(keys, at - 1), voice_at(keys, at + 1)
    # Between the last reply and a new question, it may be a greeting or context from the app.
    is_aside = is_end and not gap.lost and neighbours == (REPLY, USER)
    if message.voice == REPLY and any(voice in ASSISTANT for voice in neighbours) and not is_aside:
        what = f"{where} stands next to another, and the model never said it."
        return Fault("role_sequence", "warning", what, "a wrong role", subject=keys[at])
    if is_end:
        what = f"{where} is in no recorded reply. The app wrote it, or its call did not pass through here."
        return Fault("history_rewritten", "info", what)
    what = f"{where} was put into the history later, and the model never said it."
    return Fault("history_rewritten", "warning", what, "an edited history", subject=keys[at])
