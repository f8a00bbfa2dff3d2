"""Faults in a tool loop: a broken result, a call or its reasoning left out, and a loop that gets nowhere."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress

from tapeduck.diagnose.checks.caching import cached_form
from tapeduck.diagnose.checks.context import REFUSED, Context, Fault
from tapeduck.diagnose.link.node import UNSAID, key_of
from tapeduck.store.records import Call
from tapeduck.wire.jsontext import NotJSON, loads
from tapeduck.wire.meaning import REPLY, RESULT, SILENT, TOOL_CALL, USER, meaning_hash
from tapeduck.wire.message import Message, Reasoning, Text, ToolResult
from tapeduck.wire.stored import restore

UNSERIALISED = re.compile(
    r"\[object [A-Z]\w+\]|<(?:\w+ object \S{1,200}+|[\w.<>]{1,200}+ object|function \S{1,200}+)"
    r" at 0x[0-9a-fA-F]+>"
    r"|\A[\w$.]+\.[A-Z][\w$]*@[0-9a-f]{5,8}\Z|\ASystem\.[\w.]+(?:`\d\[.*\]|\[\])\Z|\Aundefined\Z"
)
"""What JavaScript, Python, Java and .NET print of an object in place of its contents."""
_ABOUT_REASONING = re.compile("reason|think|thought|signature", re.IGNORECASE)
_SHORT_RESULT = 300
_REPEATS, _LONGEST_ROUND = 3, 8


def tool_result_broken(context: Context) -> Iterator[Fault]:
    prompt, change = context.prompt, context.change
    for gap in change.gaps:
        replaced = {change.said[place] for place in gap.lost}
        for at in (at for at in gap.new if prompt.keys[at].voice == RESULT):
            text, where = prompt.messages[at].text or "", f"The tool result {context.at(at)}"
            if len(text) < _SHORT_RESULT and UNSERIALISED.search(text):
                what = f"{where} is an object's name, not its contents."
                yield Fault("tool_result_broken", "warning", what, "it was never serialised")
            elif replaced and not replaced.isdisjoint(_before_mangling(text)):
                what = f"{where} came back escaped or encoded once more."
                yield Fault("tool_result_broken", "warning", what, "how it is stored")
            elif gap is change.gaps[-1] and at >= prompt.closed and _is_placeholder(context, at):
                what = f"{where} was cleared before the model ever read it."
                cause = "the rule that clears old results keeps none"
                yield Fault("tool_result_broken", "error", what, cause)


def _is_placeholder(context: Context, at: int) -> bool:
    """Whether the same words stand where an older result stood."""
    keys, change = context.prompt.keys, context.change
    if change.is_extension and change.before is change.said:
        return False
    past = zip(keys[: context.prompt.closed], change.places, strict=False)
    return (keys[at], UNSAID) in past and keys[at] not in change.said


def _before_mangling(text: str) -> set[str]:
    earlier = [html.unescape(text)]
    with suppress(NotJSON):
        earlier.append(loads(text))
    with suppress(UnicodeError):
        earlier.append(text.encode("latin-1").decode())
    results = [ToolResult(None, (Text(one),)) for one in earlier if isinstance(one, str)]
    return {key_of(meaning_hash(Message("tool", (result,)))) for result in results}


def tool_call_stripped(context: Context) -> Iterator[Fault]:
    parent, keys, added = context.parent, context.prompt.keys, context.change.added
    is_answered = any(key.voice == RESULT for node in context.link.siblings for key in node.sent[-1:])
    if parent is None or is_answered or not parent.awaits_a_result:
        return
    remarks = {key for form in parent.replies for key in form if key.voice == REPLY}
    later = keys[min([*added, len(keys)]) - 1 :]
    if not (remarks.isdisjoint(later) or any(key.voice in (TOOL_CALL, RESULT) for key in later[1:])):
        what = "The last reply's text was sent back without its tool call, which was never answered."
        cause = "only the content of a reply is stored"
        yield Fault("tool_pairing", "error", what, cause, subject="stripped")


def tool_loop(context: Context) -> Iterator[Fault]:
    prompt, call = context.prompt, context.prompt.call
    if prompt.last_voice != RESULT:
        return
    keys = (context.change.before if prompt.is_chained else ()) + prompt.keys
    for last in (keys[-size:] for size in range(2, _LONGEST_ROUND + 1)):
        repeated = last * (_REPEATS + 1)
        if keys[-len(repeated) :] == repeated and all(key.voice != USER for key in last):
            tokens, cost = call.input_tokens or prompt.estimate, call.cost_usd
            spent, each = (f"${n * cost:.4f}" if cost else f"{n * tokens:,} tokens" for n in (_REPEATS, 1))
            what = (
                f"The same tool call has had the same result {_REPEATS + 1} times in a row. The repeats have "
                f"cost about {spent}, and each further one costs {each} or more. "
                "Limit the steps, or make the result say what to do next."
            )
            yield Fault("tool_loop", "warning", what, subject=min(last))
            return


def has_reasoning(call: Call) -> bool:
    """Whether the reply holds any, even if only encrypted."""
    if call.reasoning_text:
        return True
    if call.protocol.has_itemised_replies:
        return bool(call.reasoning_tokens) and any(key_of(one).voice == SILENT for one in call.reply_hashes)
    may_be_signed = call.reasoning_tokens or b'thinking"' in (call.response or b"")
    messages = call.reply().messages if may_be_signed else ()
    return any(map(_reasons, messages))


def reasoning_dropped(context: Context) -> Iterator[Fault]:
    prompt, parent, call = context.prompt, context.parent, context.prompt.call
    if parent is None or prompt.is_chained or prompt.last_voice != RESULT:
        return
    # The provider took these settings on the call before, so what it refuses now is the history.
    is_same = parent.has_reasoning or cached_form(prompt) == parent.cached_form
    is_same = is_same and call.model == parent.setup.model
    is_refused = call.status in REFUSED and is_same and _ABOUT_REASONING.search(call.error or "")
    if not (is_refused or parent.has_reasoning):
        return
    asked = max((at for at, message in enumerate(call.messages) if message.voice == USER), default=0)
    is_sent = any(m.kind == "resolved" or _reasons(restore(call.protocol, m)) for m in call.messages[asked:])
    what = f"The reasoning that came with an open tool call was {'altered' if is_sent else 'not sent back'}"
    if is_refused:
        what += ", and the provider refused the request."
        yield Fault("reasoning_dropped", "error", what, "only known fields are stored")
    elif not is_sent:
        yield Fault("reasoning_dropped", "info", f"{what}, so the model must think it through again.")


def _reasons(message: Message | None) -> bool:
    """One whose text was not kept may."""
    return message is None or any(type(part) is Reasoning for part in message.parts)
