"""What the index keeps of a checked call, and under which marks.

Only new messages join what was said on a branch. Copies, leaks and rewrites do not, so a later request
that is right again is not blamed for lacking them.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from tapeduck.diagnose.checks.caching import cached_form
from tapeduck.diagnose.checks.context import Context
from tapeduck.diagnose.checks.prompts import prompt_copies
from tapeduck.diagnose.checks.tools import has_reasoning
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link import echoes, marks
from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.leaks import said_marks
from tapeduck.diagnose.link.node import ASSISTANT, UNSAID, Key, Keys, Node, Quotable, key_of, telling_ends
from tapeduck.diagnose.link.prompt import CHARS_PER_TOKEN
from tapeduck.diagnose.link.quotes import quoted_from
from tapeduck.store.rebuilt_notes import REBUILT
from tapeduck.wire.meaning import SYSTEM, USER
from tapeduck.wire.message import COMPACTION

_PROMPT_SIZES = 8
_MOST_SHOWN = 24
_UNFINISHED = ("length", "content_filter", "pause_turn")


def remember(
    index: Index, context: Context, faults: dict[str, int], own_findings: list[Finding], held: list[int]
) -> Node:
    """`faults` is what the branch has reported by now, and `held` the marks of what it was first given."""
    node, parent = _node(index, context, faults, own_findings), context.parent
    node = index.put(_continuing(parent, node, context) if parent else node)
    index.enlist(node)
    for mark in (*_marks(context, node), *held):
        index.marks.add(mark, node.id)
    if parent and not node.is_aside:
        for mark in _tip_marks(parent):
            index.marks.remove(mark, parent.id)
    if rival := context.fork.rival:
        index.put(replace(index.end_of(rival), rival=node.id))
    return node


def _node(index: Index, context: Context, faults: dict[str, int], own_findings: list[Finding]) -> Node:
    """As far as the call alone shows it."""
    prompt, link, call, parent = context.prompt, context.link, context.prompt.call, context.parent
    said, sent, places = _history(context)
    replied, rival = call.reply_fingerprints, context.fork.rival
    if rival is None and context.overwritten and context.overwritten.ended > prompt.started:
        rival = context.overwritten
    is_prefilled = prompt.last_voice in ASSISTANT and bool(link.change.added)
    is_pending = not (call.reply_hashes or call.finish_reason)  # as when it runs in the background
    is_whole = call.outcome == "ok" and not call.cut and call.finish_reason not in _UNFINISHED
    reply_tokens = max(call.output_tokens or 0, len(call.reply_text or "") // CHARS_PER_TOKEN)
    system = next((m for m in call.messages[:1] if m.voice == SYSTEM and m.chars), None)
    opening = call.messages[0].fingerprints if not prompt.closed and len(call.messages) > 1 else ()
    may_be_side = parent is None or link.is_aside or context.is_chore or prompt.setup != parent.setup
    is_plain_turn = not (prompt.pasted or link.is_aside)
    keeps_lead = parent and is_plain_turn and prompt.setup.system == parent.setup.system
    quotable = Quotable.of(replied)
    return Node(
        id=index.next_id,
        parent=parent.id if parent else None,
        conversation=link.conversation,
        inferred=link.conversation is not None and prompt.named is None,
        thread=link.thread,
        role=link.role,
        is_aside=link.is_aside,
        depth=call.turn or (parent.depth + 1 if parent else 1),
        rival=rival.id if rival else None,
        call_id=call.call_id,
        started=prompt.started,
        ended=prompt.ended,
        user=call.user_id or (parent.user if parent else None),
        code_version=call.code_version,
        hashing=prompt.hashing,
        has_purpose=bool(call.purpose),
        is_ok=call.outcome == "ok",
        input_tokens=call.input_tokens,
        estimate=prompt.estimate,
        tokens=max(call.input_tokens or 0, prompt.estimate) + reply_tokens,
        revision=prompt.revision if prompt.assembly else None,
        state=context.state,
        own_findings=tuple(own_findings),
        setup=prompt.setup,
        lead=parent.lead if parent and keeps_lead else prompt.lead,
        starts_with_system=system is not None,
        has_instructions=system is not None and system.stands_apart and call.protocol.has_itemised_replies,
        prompt_copies=prompt_copies(context),
        cached_form=cached_form(prompt),
        is_flat=bool(prompt.pasted),
        sent=sent,
        places=places,
        given=_given(index, context),
        asked=telling_ends(prompt.question),
        asked_chars=prompt.messages[-1].chars if prompt.is_question else parent.asked_chars if parent else 0,
        words=prompt.words,
        is_chore=context.is_chore or context.is_routine,
        replies=echoes.reply_forms(call),
        is_vague=is_prefilled or is_pending or not is_whole,
        quotable=quotable,
        dictated=len(quotable.places_in(opening)),
        told=telling_ends(replied) if may_be_side else (),
        items=tuple(echoes.reply_items(call)) if call.reply_item_ids else (),
        argument_names=echoes.argument_names(call) if call.tool_calls else (),
        has_reasoning=bool(call.tool_calls) and has_reasoning(call),
        said=said,
        began=parent.began if parent else prompt.started,
        opening_words=parent.opening_words if parent else prompt.words,
        preamble=parent.preamble
        if parent
        else max([0, *(at for at, key in enumerate(said) if key[0] == USER)]),
        questions=context.questions,
        carries_history=link.forgotten is not None and link.forgotten.carries_history,
        compaction=_compaction(context),
        has_cached=bool(call.cached_tokens) or (parent is not None and parent.has_cached),
        faults=faults,
        lapses=context.fork.lapses,
    )


def _continuing(parent: Node, node: Node, context: Context) -> Node:
    """With what the two calls show together."""
    old, new, counts = parent.setup, node.setup, {parent.input_tokens, node.input_tokens} - {None}
    has_new_prompt = new.system != old.system and bool(new.system and old.system)
    sizes = (*(parent.prompt_sizes[1 - _PROMPT_SIZES :] or [old.system_chars]), new.system_chars)
    return replace(
        node,
        carries_history=parent.carries_history or (context.prompt.is_question and context.change.is_echoed),
        is_summarised=parent.is_summarised or context.transition.summary is not None,
        counts_move=parent.counts_move or len(counts) == 2,
        prompt_sizes=sizes if has_new_prompt else parent.prompt_sizes,
        has_changed_lead=parent.has_changed_lead or (has_new_prompt and new.system[0] != old.system[0]),
    )


def _compaction(context: Context) -> Key:
    call, parent = context.prompt.call, context.parent
    if call.purpose == COMPACTION and call.reply_hashes:
        return key_of(call.reply_hashes[-1])
    block = context.prompt.compaction if context.transition.summary or parent is None else None
    return key_of(block.hash if block else parent.compaction if parent else "")


def _history(context: Context) -> tuple[Keys, Keys, tuple[int, ...] | None]:
    """What has been said, what was sent, and where the one stands in the other."""
    prompt, parent, change = context.prompt, context.parent, context.change
    keys, stop = prompt.keys, len(prompt.keys)
    while stop and keys[stop - 1].voice in ASSISTANT:
        stop -= 1
    # What an app holds of a reply that broke off is taken for that reply.
    keeps_all = parent is None or (parent.is_vague and prompt.closed == change.gaps[-1].at + 1)
    start = 0 if keeps_all else prompt.closed
    taken = context.transition.taken("copy", "foreign")
    fresh = [at for at in change.added if start <= at < stop and at not in taken]
    said = change.said + tuple([keys[at] for at in fresh])
    if change.is_extension and change.before is change.said and len(fresh) == len(change.added):
        return said, said, None
    carried = change.before if prompt.is_chained else ()
    sent = carried + keys
    places = [*change.places, *[UNSAID] * (len(sent) - len(change.places))]
    for place, at in enumerate(fresh, start=len(change.said)):
        places[len(carried) + at] = place
    return (said, said, None) if sent == said else (said, sent, tuple(places))


def _given(index: Index, context: Context) -> Keys:
    """For a call that is a side call, or that quotes turns as one does."""
    prompt, link, quotes = context.prompt, context.link, context.prompt.quotes
    if (link.parent and not link.is_aside) or (link.role == "main" and not quotes):
        return ()
    if link.caller and prompt.passages:
        quotes = [node for _, node in quoted_from(link.caller, prompt.passages, index)]
    return (*prompt.keys, *(key for node in quotes for key in node.sent[-1:] + node.reply))


def _tip_marks(node: Node) -> list[int]:
    named, end = None if node.inferred else node.conversation, node.sent[-marks.TIP_LENGTH :]
    return [marks.tip_mark(named, node.user, end + form) for form in node.replies if form]


def _marks(context: Context, node: Node) -> Iterator[int]:
    prompt, call = context.prompt, context.prompt.call
    yield from said_marks(prompt.question, call.reply_fingerprints)
    yield from _tip_marks(node)
    yield from [marks.message_mark(key) for form in node.replies for key in form]
    yield from [marks.message_mark(item.reference) for item in node.items]
    if node.is_side and node.conversation and node.is_ok:
        yield marks.mark_of(call.call_id)
        yield from map(marks.message_mark, call.reply_hashes[-1:])
    if prompt.is_question and not (node.is_aside and node.parent):
        yield marks.message_mark(prompt.keys[-1])
    if not prompt.keys and call.messages:
        yield from map(marks.shown_mark, call.messages[-1].fingerprints[-_MOST_SHOWN:])
    if node.is_aside:
        return
    if node.inferred and node.reply and call.own_tool_calls and (made := call.own_tool_calls[-1].id):
        yield marks.tool_call_mark(node.reply[-1], made)
    if call.response_id and (call.protocol.can_continue(prompt.options) or REBUILT in call.notes):
        yield marks.mark_of(call.response_id)
    if not node.is_ok:
        yield marks.failure_mark(prompt)
    elif prompt.options.conversation:
        yield marks.mark_of(prompt.options.conversation)
    if node.parent is None:
        yield from [marks.example_mark(prompt.keys[at]) for at in context.transition.taken("foreign")]
