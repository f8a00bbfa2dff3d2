"""From the archive to the pure functions: a conversation's tree, a call's input, and the trace of a fact."""

from datetime import timedelta
from typing import Literal

from msgspec.structs import replace

from tapeduck.diagnose.explain.inputs import ModelInput, own_input
from tapeduck.diagnose.explain.tree import Tree, build_tree
from tapeduck.diagnose.explain.why import UNRECORDED, Trace, fact_pattern, holds, trace_fact
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.link.prompt import has_references, read_prompt
from tapeduck.store.archive import Archive
from tapeduck.store.errors import UsageError
from tapeduck.store.ids import short_id
from tapeduck.store.records import SUITE, Call
from tapeduck.store.selection import Selection
from tapeduck.wire.passages import TELLING, rank, split_passages

_OTHER_CALLS = 2000
_SUMMARY_AGE = timedelta(days=1)
_SUMMARY_PASSAGES = 8
_WRITERS = """
    SELECT call_id, len(list_filter($passages, lambda passage: contains(reply_text, passage))) AS shared
    FROM calls
    WHERE started_at BETWEEN $since AND $until AND conversation_id IS DISTINCT FROM $conversation
        AND shared > 0
    ORDER BY shared DESC, started_at DESC LIMIT 1"""


def load_tree(archive: Archive, conversation_id: str) -> Tree:
    """With the findings that the archive holds. The id must be whole."""
    whole = archive.calls(Selection(conversation=conversation_id))
    calls = [replace(call, request=None) for call in whole]  # each request repeats the history
    # A suite's cases are copies, which would read as regenerations beside their originals.
    calls = [call for call in calls if call.source != SUITE] or calls
    settings = getattr(archive.settings, "check", None)  # the store knows the config only in part
    return build_tree(calls, load_findings(archive, "conversation_id", conversation_id), settings)


def load_findings(
    archive: Archive, column: Literal["call_id", "conversation_id"], value: str
) -> list[Finding]:
    return [Finding(**row) for row in archive.query(f"FROM findings WHERE {column} = ?", [value]).dicts()]


def load_wanted(archive: Archive, wanted: str) -> tuple[Tree, int | None]:
    """The conversation with this id, or that of the call with this id, and that call's turn."""
    if conversation_id := archive.find_id("conversation", wanted):
        return load_tree(archive, conversation_id), None
    if not (call_id := archive.find_id("call", wanted)):
        raise UsageError(
            f"No conversation or call has an id that ends with {wanted!r}. `tapeduck calls` lists them."
        )
    (call,) = archive.load([call_id], bodies=False)
    tree = load_tree(archive, call.conversation_id) if call.conversation_id else build_tree([call])
    return tree, tree.index_of(call_id)


def load_inputs(archive: Archive, first: Call, second: Call) -> tuple[ModelInput, ModelInput]:
    """A conversation is read only if one of the requests leans on what the provider has stored."""
    if not any(read_prompt(call).held_as or has_references(call) for call in (first, second)):
        return own_input(first), own_input(second)
    names = filter(None, {first.conversation_id, second.conversation_id})
    trees: dict[str | None, Tree] = {name: load_tree(archive, name) for name in names}
    return _whole(first, trees.get(first.conversation_id)), _whole(second, trees.get(second.conversation_id))


def explain(archive: Archive, tree: Tree, text: str, end: int | None = None) -> Trace:
    """What `tapeduck why` and the page say, of the whole conversation or of one call."""
    spellings = archive.spellings(text)
    trace = trace_fact(tree, spellings, end)
    if trace.verdict == "never_sent":
        return _last_look(archive, tree, tree.latest() if end is None else end, spellings, trace)
    if trace.verdict == "lost_in_summary" and not trace.summary_call_id:
        return _with_writer(archive, tree, trace)
    return trace


def _whole(call: Call, tree: Tree | None) -> ModelInput:
    if tree is None or (index := tree.index_of(call.call_id)) is None:
        tree, index = build_tree([call]), 0
    held = [read_prompt(tree.turns[at].call).held_as for at in tree.path(index)]
    return ModelInput([tree.lines[n] for n in tree.turns[index].sent], held[0] if all(held) else None)


def _with_writer(archive: Archive, tree: Tree, trace: Trace) -> Trace:
    """A summariser that names a conversation of its own is not linked to this one."""
    at = tree.index_of(trace.call_id) or 0
    turn = tree.turns[at]
    older = {one for line in tree.lines if line.turn < at for one in split_passages(line.text or "")}
    own = [one for number in turn.summary for one in split_passages(tree.lines[number].text or "")]
    passages = [one for one in own if rank(one) & TELLING and one not in older][-_SUMMARY_PASSAGES:]
    until = turn.call.started_at
    values = {"since": until - _SUMMARY_AGE, "until": until, "conversation": turn.call.conversation_id}
    found = archive.query(_WRITERS, values | {"passages": passages}).rows if passages else []
    if not found:
        return trace
    conclusion = trace.conclusion.replace(UNRECORDED, f"made by call {short_id(found[0][0])}", 1)
    return replace(trace, summary_call_id=found[0][0], conclusion=conclusion)


def _last_look(archive: Archive, tree: Tree, end: int, spellings: list[str], trace: Trace) -> Trace:
    """Before "never sent": what hosted tools gave the model, and the user's other conversations."""
    pattern, last = fact_pattern(spellings), tree.turns[end].call
    for call in (tree.turns[at].call for at in tree.path(end)):
        if any(holds(made.output, pattern) for made in call.tool_calls) or holds(call.other_text, pattern):
            said = f"No request holds it, but a hosted tool gave it in call {short_id(call.call_id)}."
            return replace(trace, verdict="dropped", conclusion=said, call_id=call.call_id, turn=call.turn)
    if last.user_id is None:
        return trace
    own = Selection(user=last.user_id, until=last.started_at, limit=_OTHER_CALLS)
    for call in archive.calls(own, bodies=False):
        texts = [call.reply_text, *(part for m in call.messages[-2:] for part in (m.text, m.other_text))]
        if call.conversation_id != last.conversation_id and any(holds(one, pattern) for one in texts):
            said = (
                f"Never sent here, but it stands in the same user's call {short_id(call.call_id)}. "
                "Either that was another conversation, or the history was lost between the two."
            )
            return replace(trace, conclusion=said)
    return trace
