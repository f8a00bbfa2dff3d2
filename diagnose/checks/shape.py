"""Faults in the form of a request: tool calls without results, and roles in an impossible order."""

import re
from collections.abc import Iterator

from tapeduck.diagnose.checks.context import REFUSED, Context, Fault, voice_of
from tapeduck.diagnose.link.node import ASSISTANT, voice_at
from tapeduck.diagnose.link.prompt import Prompt, has_references
from tapeduck.wire.meaning import REPLY, RESULT, SYSTEM, TOOL_CALL, UNKNOWN, USER
from tapeduck.wire.stored import restore

_ABOUT_PAIRING = re.compile(r"\btool_result\b|\btool_call_id|\btool_use`? ids?\b|function response")
_PAIRED_RESULTS = ("message", "function_call_output", "custom_tool_call_output")


def tool_pairing(context: Context) -> Iterator[Fault]:
    keys, call, errors = context.prompt.keys, context.prompt.call, list(pairing_errors(context))
    for at, is_result in errors:
        subject = str(keys[at])
        if not is_result:
            what = f"A tool call {context.at(at)} has no result after it."
            cause = "the tool failed or was stopped, and nothing was stored for it"
        elif all(key.voice == RESULT for key in keys[:at]):
            what, subject = f"The tool result {context.at(at)} has no call before it.", "front"
            cause = "the history was cut between a call and its result"
        else:
            what = f"The tool result {context.at(at)} answers no open call."
            cause = "the assistant's call was not stored, or its id changed"
        yield Fault("tool_pairing", "error", what, cause, subject=subject, is_symptom=True)
    # Providers have rules of their own, such as that a message's results stand before its text.
    if not errors and call.status in REFUSED and _ABOUT_PAIRING.search(call.error or ""):
        what = "The provider refused the order of the tool calls and results."
        cause = "text, such as a reminder, was put before a result"
        yield Fault("tool_pairing", "error", what, cause, subject="refused", is_symptom=True)


def pairing_errors(context: Context) -> Iterator[tuple[int, bool]]:
    """The index of each unpaired message, and whether it is a result. Ids may be reused, so order counts."""
    prompt = context.prompt
    is_itemised = prompt.call.protocol.has_itemised_replies
    if prompt.pasted or has_references(prompt.call):
        return
    if prompt.is_chained:
        yield from _unanswered_in_chain(context) if is_itemised else ()
        return
    waiting: list[tuple[str, int]] = []
    # Keys ignore tool-call ids, so even a history that has only grown is read whole.
    for at, message in enumerate(prompt.messages):
        if not waiting and message.hash < TOOL_CALL:
            continue
        voice = message.voice
        if voice == RESULT:
            unasked = [answered for answered in message.result_ids if not _settle(waiting, answered)]
            if message.kind in _PAIRED_RESULTS and not all(_was_running(prompt, at, one) for one in unasked):
                yield at, True
            continue
        if waiting and (voice == USER or (not is_itemised and prompt.keys[at - 1].voice != voice)):
            yield waiting[0][1], False
            waiting = []
        waiting += [(made, at) for made in message.tool_call_ids]
    if waiting:
        yield waiting[0][1], False


def _was_running(prompt: Prompt, at: int, answered: str | None) -> bool:
    """A tool that has answered with the status `running` gives its result later."""
    first = next((m for m in prompt.messages[:at] if answered and answered in m.result_ids), None)
    if first is None or first.hash == prompt.messages[at].hash:
        return False
    message = restore(prompt.call.protocol, first)
    return not message or any(r.id == answered and r.raw.get("status") == "running" for r in message.results)


def _settle(waiting: list[tuple[str, int]], answered: str | None) -> bool:
    """Takes the call that a result answers off the list. Old-style function results have no id."""
    for slot, (wanted, _) in enumerate(waiting):
        if wanted == answered or not (wanted and answered):
            del waiting[slot]
            return True
    return False


def _unanswered_in_chain(context: Context) -> Iterator[tuple[int, bool]]:
    """The provider holds the calls, so only their number is known, and only where each is an item."""
    prompt, parent = context.prompt, context.parent
    if parent is None or not prompt.keys or parent.is_vague:
        return
    made = sum(key.voice == TOOL_CALL for key in (*parent.reply, *prompt.keys))
    results = [at for at, m in enumerate(prompt.messages) if m.voice == RESULT and m.kind in _PAIRED_RESULTS]
    if len(results) != made:
        yield (results[-1], True) if len(results) > made else (0, False)


def role_changed(context: Context) -> Iterator[Fault]:
    prompt, change = context.prompt, context.change
    for gap in change.gaps:
        lost = {change.said[place].words: change.said[place] for place in gap.lost}
        for key in (*(prompt.keys[at] for at in gap.new), *prompt.setup.system) if lost else ():
            if (old := lost.get(key.words, key)) != key:
                where = next(at for at, m in enumerate(prompt.call.messages) if m.hash.startswith(key))
                what = f"The {voice_of(old)} message at position {where} is now sent as {voice_of(key)}."
                cause = "roles are mapped wrongly when the history is loaded"
                yield Fault("role_sequence", "warning", what, cause, subject=key.words)


def role_sequence(context: Context) -> Iterator[Fault]:
    prompt, keys, change, parent = context.prompt, context.prompt.keys, context.change, context.parent
    for at in change.added:
        if keys[at].voice == UNKNOWN:
            what = f"The role {context.at(at)} is none that the API defines."
            is_accepted = prompt.call.outcome == "ok" and parent is None
            yield Fault("role_sequence", "info" if is_accepted else "warning", what)
    if parent is None or not keys or prompt.is_chained:
        return
    has_kept_prompt = parent.starts_with_system and parent.setup.system[0] in prompt.setup.system
    if has_kept_prompt and prompt.call.messages[0].voice != SYSTEM:
        what, cause = "The system prompt no longer comes first.", "it is appended, or sorted with the turns"
        yield Fault("role_sequence", "warning", what, cause, subject="system")
    if prompt.last_voice == REPLY and not parent.is_vague:
        if not change.added or voice_at(keys, len(keys) - 2) in ASSISTANT:
            what = "The request ends with a reply, and nothing new to answer."
            cause = "the history was read before the question was stored, or the question has the wrong role"
            yield Fault("role_sequence", "warning", what, cause, subject="end", is_symptom=True)
    elif not context.link.siblings and not (change.is_extension and len(change.added) < 2):
        for at in (at for gap in change.gaps if gap.lead and not gap.lost for at in gap.new):
            if keys[at].voice == USER and USER in (voice_at(keys, at - 1), voice_at(keys, at + 1)):
                what = f"Two user messages stand in a row {context.at(at)}, which some providers refuse."
                yield Fault("role_sequence", "info", what, subject="users", is_symptom=True)
                return
