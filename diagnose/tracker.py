"""Follows calls, in the order in which they ended: links each, checks it, and remembers it."""

import logging
import re
import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from tapeduck.diagnose.checks import find_faults, fresh_faults, has_reported
from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.checks.session import state_shape
from tapeduck.diagnose.explain.budget import window_of
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.growth import grow
from tapeduck.diagnose.link.index import Index, index_key
from tapeduck.diagnose.link.index_keys import (
    TIP_LENGTH,
    example_index_key,
    failure_index_key,
    message_index_key,
    scope_of,
    summary_index_key,
    tip_index_key,
    tool_call_index_key,
)
from tapeduck.diagnose.link.linker import Link, Linker
from tapeduck.diagnose.link.node import Node, Setup
from tapeduck.diagnose.link.origins import trace
from tapeduck.diagnose.link.prompt import Prompt, is_linkable, json_object, read_prompt
from tapeduck.diagnose.link.references import ReplyItem, resolved
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.ids import new_id
from tapeduck.store.pricing import Pricing
from tapeduck.store.records import Call
from tapeduck.store.transfer.rebuilt_notes import REBUILT
from tapeduck.wire.meaning import USER

log = logging.getLogger(__name__)

_REMEMBERED_ITEMS = 20_000
_INSTRUCTION_CHARS = 25
_CHORE_CHARS = 300
_CHORE = re.compile(
    r"\b(title|summar(y|i[sz]e))\b.{0,60}\b(conversation|chat|transcript|above)\b"
    r"|\b(conversation|chat)\b.{0,60}\btitle\b",
    re.IGNORECASE | re.DOTALL,
)


class Review(Struct, frozen=True, gc=False):
    call: Call
    """With its links."""
    findings: list[Finding]
    cleared: list[str] = []
    """Earlier calls that have turned out to be side calls, so that their findings no longer stand."""


class Tracker:
    def __init__(self, index: Index, settings: CheckSettings, pricing: Pricing) -> None:
        self._index, self._settings = index, settings
        self._linker = Linker(index)
        self._window = lru_cache(maxsize=256)(pricing.window)
        self._items: dict[str, ReplyItem] = {}

    def review(self, call: Call) -> Review:
        """A call that has its links already keeps them."""
        if not is_linkable(call):
            return Review(self._beside_its_source(call) if call.protocol.repeats_a_reply else call, [])
        try:
            return self._review(call)
        except sqlite3.Error:
            raise
        except Exception:
            # One strange call must not cost the others their links.
            log.exception("Call %s could not be checked, and starts a conversation", call.call_id)
            named = None if call.inferred else call.conversation_id
            return Review(call if is_linked(call) else _with_links(call, None, named), [])

    def _review(self, call: Call) -> Review:
        prompt = read_prompt(resolved(call, self._item))
        link = self._link(prompt)
        context = self._context(prompt, link)
        parent = link.parent
        question = (parent.questions if parent else 0) + (not prompt.keys or prompt.keys[-1][0] == USER)
        known = _known_faults(prompt, link)
        faults = find_faults(context)
        if faults:
            faults, known = fresh_faults(faults, known, question)
        if not is_linked(call):
            call = _with_links(call, parent, link.conversation)
        self._remember(context, grow(context, call, self._index.next_id, question, known))
        findings = [self._finding(f, call, parent) for f in faults if f.kind not in self._settings.mute]
        return Review(call, findings, _side_calls(context) if link.siblings else [])

    def _beside_its_source(self, fetch: Call) -> Call:
        """A call that fetches a response belongs to the conversation of the call that asked for it."""
        found = self._index.filed_under(index_key(fetch.response_id), 1) if fetch.response_id else []
        if fetch.conversation_id or not found:
            return fetch
        source = self._index.node(found[0])
        branch = source.branch
        return replace(
            fetch,
            conversation_id=branch.conversation,
            inferred=branch.inferred,
            caller_call_id=source.call_id,
        )

    def _item(self, reference: str) -> ReplyItem | None:
        if reference not in self._items:
            nodes = map(self._index.node, self._index.filed_under(message_index_key(reference), 1))
            if len(self._items) > _REMEMBERED_ITEMS:
                self._items.clear()
            self._items |= {item.reference: item for node in nodes for item in node.items}
        return self._items.get(reference)

    def _link(self, prompt: Prompt) -> Link:
        call = prompt.call
        named = None if call.inferred else call.conversation_id
        link = self._linker.link(prompt, named)
        if not is_linked(call):
            return link
        parent_id = link.parent.call_id if link.parent else None
        if parent_id == call.parent_call_id and link.conversation in (call.conversation_id, None):
            return link
        parent = self._index.find(call.conversation_id, call.parent_call_id) if call.parent_call_id else None
        is_sure = bool(named) or prompt.is_chained or (parent is not None and len(parent.said) > 2)
        return self._linker.under(parent, prompt, call.conversation_id, is_sure=is_sure)

    def _context(self, prompt: Prompt, link: Link) -> Context:
        call, parent, setup = prompt.call, link.parent, Setup.of(prompt)
        is_cut = not (link.change.is_extension or prompt.window.limits)
        has_lost_prompt = parent is not None and not prompt.system and bool(parent.branch.setup.system)
        snapshot = json_object(call.state) if call.state and call.state[0] == "{" else None
        return Context(
            prompt=prompt,
            link=link,
            setup=setup,
            origins={} if call.purpose else trace(prompt, link, self._index),
            state=None if snapshot is None else state_shape(snapshot, self._settings.immutable_state),
            window=window_of(call, self._window),
            settings=self._settings,
            rival=_rival(prompt, link, setup) if link.siblings else None,
            overwritten=self._overwritten(parent) if parent and parent.rival else None,
            latest=self._latest(prompt, link, setup) if prompt.assembly and link.conversation else None,
            is_routine=(is_cut or has_lost_prompt or bool(link.siblings)) and self._is_routine(prompt),
        )

    def _overwritten(self, parent: Node) -> Node | None:
        """Of two rival branches that both go on, only the first is blamed."""
        assert parent.rival
        rival = self._index.node(parent.rival)
        reported = self._end_of(rival).branch.faults.keys() - parent.branch.faults.keys()
        return None if any(has_reported(name, "lost_update", "error") for name in reported) else rival

    def _end_of(self, node: Node) -> Node:
        while children := self._index.children(node.branch.conversation, node, 1):
            node = children[0]
        return node

    def _latest(self, prompt: Prompt, link: Link, setup: Setup) -> Node | None:
        if prompt.revision is None:
            return None
        for node in self._index.latest(link.conversation, 4):
            has_ended = node.turn and node.ended <= prompt.started
            if has_ended and (node.branch.setup.has_prompt_of(setup) or node.branch.is_usual(setup)):
                return node
        return None

    def _is_routine(self, prompt: Prompt) -> bool:
        if not prompt.keys or prompt.keys[-1][0] != USER:
            return False
        question = prompt.messages[-1]
        if _CHORE.search((question.text or "")[:_CHORE_CHARS]):
            return True
        if question.chars < _INSTRUCTION_CHARS:
            return False
        askers = [self._index.node(n) for n in self._index.filed_under(message_index_key(prompt.keys[-1]), 4)]
        # Nobody goes on from a request for a title, while people do from a question.
        ends = [node for node in askers if not self._index.children(node.branch.conversation, node, 1)]
        return len({(node.branch.conversation, node.parent) for node in ends}) >= 2

    def _remember(self, context: Context, node: Node) -> None:
        index, parent = self._index, context.link.parent
        index.put(node, parent)
        for mark in _index_keys(context, node):
            index.file(mark, node.id)
        if parent and node.turn is not None:
            for mark in _tip_index_keys(parent):
                index.unfile(mark, parent.id)
        if context.rival and node.turn is not None:
            end = self._end_of(context.rival)
            index.put(replace(end, rival=node.id), index.parent(end))

    def _finding(self, fault: Fault, call: Call, parent: Node | None) -> Finding:
        related, detail = fault.related or parent, fault.detail
        if parent and (old := parent.branch.code_version) and call.code_version not in (None, old):
            detail += f" The code version changed here, from {old}."
        return Finding(
            kind=fault.kind,
            severity=self._settings.severity.get(fault.kind, fault.severity),
            call_id=call.call_id,
            related_call_id=related.call_id if related else None,
            conversation_id=call.conversation_id,
            code_version=call.code_version,
            detail=detail,
        )


def is_linked(call: Call) -> bool:
    return call.turn is not None or call.parent_call_id is not None


def without_links(call: Call) -> Call:
    named = None if call.inferred else call.conversation_id
    return replace(
        call, conversation_id=named, inferred=False if named else None, parent_call_id=None, turn=None
    )


def _with_links(call: Call, parent: Node | None, conversation: str | None) -> Call:
    is_named = call.conversation_id is not None and not call.inferred
    if conversation is None and not call.purpose:
        # Derived from the call's id, so that linking again gives the same.
        conversation = new_id(call.started_at.timestamp(), blake2b(call.call_id.encode()).digest())
    return replace(
        call,
        conversation_id=conversation,
        inferred=None if conversation is None else not is_named,
        parent_call_id=parent.call_id if parent else None,
        turn=None if call.purpose else (parent.turn or 0) + 1 if parent else 1,
    )


def _known_faults(prompt: Prompt, link: Link) -> dict[str, int]:
    """A retry or regeneration repeats its sibling's faults, which were reported there."""
    before = link.parent or link.forgotten
    known = before.branch.faults if before else {}
    for sibling in link.siblings:
        if sibling.branch.faults and sibling.sent[-1:] == prompt.keys[-1:]:
            known = known | sibling.branch.faults
    return known


def _rival(prompt: Prompt, link: Link, setup: Setup) -> Node | None:
    """A sibling that answered another question at the same time."""
    if link.parent is None or prompt.call.outcome != "ok":
        return None
    for node in link.siblings:
        overlaps = node.started < prompt.ended and prompt.started < node.ended
        is_other = node.sent[-1:] != prompt.keys[-1:]
        if overlaps and is_other and node.is_ok and link.is_same_agent(node, setup):
            return node
    return None


def _side_calls(context: Context) -> list[str]:
    """The last sibling, if it had no system prompt and the conversation now passes over its question."""
    parent, last, prompt = context.link.parent, context.link.siblings[0], context.prompt
    if (
        parent is None
        or prompt.call.purpose
        or not (prompt.system and context.setup.is_like(parent.branch.setup))
    ):
        return []
    is_passed_over = last.is_ok and last.sent[-1:] != prompt.keys[-1:]
    return [last.call_id] if is_passed_over and not last.branch.setup.system else []


def _tip_index_keys(node: Node) -> Iterator[int]:
    branch = node.branch
    scope = scope_of(None if branch.inferred else branch.conversation, branch.user)
    return (tip_index_key(scope, node.sent[-TIP_LENGTH:] + form) for form in node.replies if form)


def _index_keys(context: Context, node: Node) -> Iterator[int]:
    prompt, call = context.prompt, context.prompt.call
    for form in node.replies:
        yield from map(message_index_key, form)
    yield from (message_index_key(item.reference) for item in node.items)
    if node.turn is None:
        if node.branch.conversation and node.is_ok:
            yield index_key(call.call_id)
            yield from [summary_index_key(call.reply_text)] if call.reply_text else []
        return
    yield from _tip_index_keys(node)
    if prompt.keys and prompt.keys[-1][0] == USER:
        yield message_index_key(prompt.keys[-1])
    if node.branch.inferred and node.reply and call.own_tool_calls and (made := call.own_tool_calls[-1].id):
        yield tool_call_index_key(node.reply[-1], made)
    if call.response_id and (call.protocol.can_continue(prompt.options) or REBUILT in call.notes):
        yield index_key(call.response_id)
    if not node.is_ok:
        scope = scope_of(None if node.branch.inferred else node.branch.conversation, call.user_id)
        yield failure_index_key(scope, prompt.keys[: prompt.closed + 1])
    if node.parent is None:
        yield from (
            example_index_key(prompt.keys[at]) for at, o in context.origins.items() if o.kind == "foreign"
        )
