"""Which calls only serve a turn: summarisers, rewriters, guardrails, titles and sub-agents.

A call that quotes a turn, or is handed its task by one, is known at once. Otherwise a side call looks
like a turn until the conversation goes on without it.
"""

from msgspec.structs import replace

from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.index_keys import asked_index_key, message_index_key, replied_index_key
from tapeduck.diagnose.link.linker import Link, may_be_same
from tapeduck.diagnose.link.node import Node, Setup
from tapeduck.diagnose.link.prompt import Prompt, lead_of
from tapeduck.diagnose.link.quotes import Quoting
from tapeduck.wire.meaning import TOOL_CALL, USER
from tapeduck.wire.passages import TELLING

_CANDIDATES = 6
_SAME_MOMENT_MS = 10_000
_OPEN_MS = 10 * 60 * 1000


def placed(prompt: Prompt, link: Link, quoting: Quoting, named: str | None, index: Index) -> Link:
    """The link with its caller, or with the conversation that an opening shares with another job."""
    if link.parent is not None:
        return replace(link, caller=_turn_beside(prompt, link, link.parent))
    if (
        prompt.closed
        or prompt.is_chained
        or (link.siblings and link.siblings[0].sent == prompt.keys and _is_same_job(prompt, link.siblings[0]))
    ):
        return link
    served = _delegator(prompt, named, index) or _reader_of(prompt, quoting, index)
    served = served or (_carrier(prompt, named, index) if named else None)
    if served and (served.parent or _awaits_a_result(served) or prompt.call.purpose or served.branch.is_side):
        return replace(
            link, conversation=served.branch.conversation, caller=served, forgotten=None, siblings=()
        )
    # Of two openings, only what follows will show which one is the turn.
    partner = served or (None if named else _partner(prompt, index))
    return replace(link, conversation=partner.branch.conversation) if partner else link


def passed_over(prompt: Prompt, link: Link, index: Index) -> list[Node]:
    """The calls of other jobs that the conversation now goes on without."""
    parent = link.parent
    if parent is None or link.caller or prompt.call.purpose or not _is_same_job(prompt, parent):
        return []
    others = [*link.siblings, *(index.children(link.conversation, None) if parent.parent is None else ())]
    return [
        node
        for node in others
        if node.is_ok and not (node.branch.is_side or _is_same_job(prompt, node) or index.has_child(node))
    ]


def _is_same_job(prompt: Prompt, node: Node) -> bool:
    """Another model or limit alone makes no other job."""
    setup, branch = Setup.of(prompt), node.branch
    if not (setup.system or branch.setup.system):
        return setup.has_options_of(branch.setup) or lead_of(prompt) == branch.lead
    is_redone = bool(setup.system and branch.setup.system and setup.tools) and setup.has_options_of(
        branch.setup
    )
    return (
        setup.has_prompt_of(branch.setup)
        or branch.is_usual(setup)
        or is_redone
        or prompt.call.code_version != branch.code_version
    )


def _turn_beside(prompt: Prompt, link: Link, parent: Node) -> Node | None:
    """The parent's own job has taken the same question already, or took it at the same time."""
    if prompt.call.purpose:
        return parent
    if _is_same_job(prompt, parent) or not prompt.system:
        return None
    usual = (node for node in link.siblings if node.branch.setup.is_like(parent.branch.setup))
    return next(
        (node for node in usual if node.is_ok and prompt.started - node.ended < _SAME_MOMENT_MS), None
    )


def _awaits_a_result(node: Node) -> bool:
    return any(key[0] == TOOL_CALL for key in node.reply)


def _delegator(prompt: Prompt, named: str | None, index: Index) -> Node | None:
    """The open tool call whose arguments hold the request's task."""
    task = prompt.messages[-1].fingerprints if prompt.keys else ()
    for passage in [passage for passage in task if passage & TELLING][-_CANDIDATES:]:
        for node in map(index.node, index.filed_under(replied_index_key(passage), _CANDIDATES)):
            is_open = _awaits_a_result(node) and 0 <= prompt.started - node.ended < _OPEN_MS
            is_echo = passage in node.quotable.asked and _is_same_job(prompt, node)
            if is_open and not is_echo and _may_share(prompt, named, node) and not index.has_child(node):
                return node
    return None


def _reader_of(prompt: Prompt, quoting: Quoting, index: Index) -> Node | None:
    """The conversation's own job may recall its earlier turns in a new one, and serves nothing by that."""
    last = quoting.latest
    if last is None or (
        _is_same_job(prompt, last) and lead_of(prompt) == last.branch.lead and not last.branch.is_side
    ):
        return None
    if last.branch.is_side:
        return next(
            (
                node
                for node in index.latest(last.branch.conversation, _CANDIDATES)
                if node.turn and not node.branch.is_side and not _is_same_job(prompt, node)
            ),
            None,
        )
    return index.end_of(last)


def _carrier(prompt: Prompt, named: str, index: Index) -> Node | None:
    """The latest turn of another job that has carried the named conversation's history."""
    turns = [node for node in index.latest(named, _CANDIDATES) if node.turn and not node.branch.is_side]
    if prompt.call.purpose:
        return next(iter(turns), None)
    if any(node.parent and _is_same_job(prompt, node) for node in turns):
        return None
    return next((node for node in turns if node.parent), None)


def _partner(prompt: Prompt, index: Index) -> Node | None:
    """An opening of another job, which was put the same question at the same moment."""
    if not prompt.keys or prompt.keys[-1][0] != USER:
        return None
    telling = [passage for passage in prompt.messages[-1].fingerprints if passage & TELLING]
    marks = [message_index_key(prompt.keys[-1]), *map(asked_index_key, telling[-2:])]
    for node in (index.node(number) for mark in marks for number in index.filed_under(mark, _CANDIDATES)):
        is_near = (
            prompt.started - node.ended < (_SAME_MOMENT_MS if telling else 1) and node.started <= prompt.ended
        )
        if is_near and _may_share(prompt, None, node) and not _is_same_job(prompt, node):
            openings = index.children(node.branch.conversation, None)
            if node.parent is None and not any(_is_same_job(prompt, other) for other in openings):
                return node
    return None


def _may_share(prompt: Prompt, named: str | None, node: Node) -> bool:
    return named in (None, node.branch.conversation) and may_be_same(prompt.call.user_id, node.branch.user)
