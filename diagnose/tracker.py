"""Follows calls, in the order in which they ended: links each, checks it, and remembers it."""

import logging
import sqlite3
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tapeduck.diagnose.checks import OWN_KINDS, find_faults, fresh_faults
from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.checks.forks import overwritten
from tapeduck.diagnose.checks.session import state_of
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.indexing import remember
from tapeduck.diagnose.link.echoes import resolved
from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.leaks import LeakedWords, examine
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.marks import mark_of
from tapeduck.diagnose.link.node import Key, Node, ReplyItem, Setup
from tapeduck.diagnose.link.prompt import Prompt, client_thread, made_up_thread, read_prompt
from tapeduck.diagnose.link.quotes import read_text
from tapeduck.diagnose.link.regrouping import Move, new_conversation
from tapeduck.diagnose.link.threads import Placement
from tapeduck.diagnose.link.ties import SAME_MOMENT_MS, is_a_known_chore, reads_as_a_chore
from tapeduck.diagnose.link.transition import transition_of
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.pricing import Pricing
from tapeduck.store.records import SUITE, Call
from tapeduck.wire.message import COMPACTION
from tapeduck.wire.registry import sql_names

log = logging.getLogger(__name__)

LINKABLE = f"""(endpoint IN {sql_names("is_conversation")} OR purpose IS NOT DISTINCT FROM '{COMPACTION}')
    AND (message_count > 0 OR previous_response_id IS NOT NULL)"""
"""In SQL, the calls that have a history to read."""

_COMPARED_TURNS = 4


class Review(Struct, frozen=True, gc=False):
    call: Call
    """With its links."""
    findings: list[Finding]
    moved: Sequence[Move] = ()
    revised: Mapping[str, list[Finding]] = {}
    """For each earlier call that has turned out to be a side call, the findings that still stand."""
    is_unchecked: bool = False
    """Too little is left of the call or its history to check it, so what was found before stands."""
    context: Context | None = None
    node: Node | None = None
    """Both are None for a call that has no history to read."""


class Tracker:
    def __init__(self, index: Index, settings: CheckSettings, pricing: Pricing) -> None:
        self._index, self._settings, self._pricing = index, settings, pricing
        self._items: dict[Key, ReplyItem] = {}
        self._job: tuple[Setup, int] | None = None
        """That of the latest calls, and since when."""

    def review(self, call: Call) -> Review:
        """A call that has its links already keeps them."""
        is_chat = call.protocol.is_conversation or call.purpose == COMPACTION
        # A suite's case is a copy of a call, and would pass for a leak or a lost history.
        if not (is_chat and (call.messages or call.previous_response_id)) or call.source == SUITE:
            return Review(self._beside_its_source(call) if call.protocol.repeats_a_reply else call, [])
        try:
            return self._review(call)
        except sqlite3.Error:
            raise
        except Exception:
            # One strange call must not cost the others their links.
            log.exception("Call %s could not be checked, and starts a conversation", call.call_id)
            return Review(call if is_linked(call) or call.purpose else _alone(call), [])

    def _review(self, call: Call) -> Review:
        index, settings = self._index, self._settings
        prompt = read_prompt(resolved(call, index, self._items), settings.window_for(call))
        prompt = read_text(replace(prompt, is_alone=self._is_alone(prompt)), index)
        placement = Placement(prompt, index)
        link = placement.as_stored() if is_linked(call) else placement.find()
        leak, held = examine(prompt, link, index)
        context = self._context(prompt, link, leak)
        faults = find_faults(context)
        # Without a fault to withhold, the parent alone is worth looking at.
        before = index.latest(link.conversation, _COMPARED_TURNS) if faults else [link.parent]
        is_unchecked = call.is_erased or any(node.hashing != prompt.hashing for node in before if node)
        faults, known = fresh_faults([] if is_unchecked else faults, context)
        findings = [self._finding(fault, context) for fault in faults if fault.kind not in settings.mute]
        node = remember(index, context, known, [one for one in findings if one.kind in OWN_KINDS], held)
        if not is_linked(call):
            call = Move.of(node, link.parent, link.caller.call_id if link.caller else None).applied(call)
        revised = {side.call_id: list(side.own_findings) for side in placement.regrouping.demoted}
        return Review(call, findings, placement.regrouping.moves, revised, is_unchecked, context, node)

    def _is_alone(self, prompt: Prompt) -> bool:
        if self._job is None or self._job[0] != prompt.setup:
            self._job = prompt.setup, prompt.ended if self._index.next_id > 1 else 0
        return prompt.started - self._job[1] > SAME_MOMENT_MS

    def _context(self, prompt: Prompt, link: Link, leak: LeakedWords | None) -> Context:
        index, parent, is_chore = self._index, link.parent, reads_as_a_chore(prompt)
        is_cut = not (link.change.is_extension or prompt.window.limits)
        is_odd = is_cut or link.siblings or (parent and parent.setup.system and not prompt.setup.system)
        transition = transition_of(prompt, link, index)
        return Context(
            prompt=prompt,
            link=link,
            parent=parent,
            change=link.change,
            transition=transition,
            fork=transition.fork,
            questions=(parent.questions if parent else 0) + (prompt.is_question or not prompt.keys),
            leak=leak,
            state=state_of(prompt.call, parent, self._settings.immutable_state),
            settings=self._settings,
            pricing=self._pricing,
            overwritten=overwritten(parent, index) if parent else None,
            is_chore=is_chore,
            is_routine=bool(is_odd) and (is_chore or is_a_known_chore(prompt, index)),
        )

    def _beside_its_source(self, fetch: Call) -> Call:
        """A call that fetches a response belongs to the conversation of the call that asked for it."""
        found = self._index.marked(mark_of(fetch.response_id), 1) if fetch.response_id else []
        if fetch.conversation_id or not found:
            return fetch
        home, inferred = found[0].conversation, found[0].inferred
        return replace(fetch, conversation_id=home, inferred=inferred, caller_call_id=found[0].call_id)

    def _finding(self, fault: Fault, context: Context) -> Finding:
        call, parent, detail = context.prompt.call, context.parent, fault.detail
        related = fault.related or parent
        if parent and parent.code_version and call.code_version not in (None, parent.code_version):
            detail += f" The code version changed here, from {parent.code_version}."
        return Finding(
            kind=fault.kind,
            severity=self._settings.severity.get(fault.kind, fault.severity),
            call_id=call.call_id,
            related_call_id=related.call_id if related else None,
            conversation_id=context.link.conversation,
            code_version=call.code_version,
            detail=detail,
        )


def is_linked(call: Call) -> bool:
    return call.turn is not None or bool(call.parent_call_id or call.caller_call_id)


def without_links(call: Call) -> Call:
    named, thread = None if call.inferred else call.conversation_id, client_thread(call.thread_id)
    return Move(call.call_id, named, False if named else None, thread_id=thread).applied(call)


def _alone(call: Call) -> Call:
    named, thread = without_links(call).conversation_id, call.thread_id or made_up_thread(call.call_id)
    home = named or new_conversation(call)
    return Move(call.call_id, home, not named, turn=1, thread_id=thread).applied(call)
