"""Moving earlier calls to another thread, role or conversation, once a later one shows what they were.

Of two jobs that open a conversation together, either may be the main one, until one goes on.
"""

from datetime import UTC, datetime
from hashlib import blake2b
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.node import Node
from tapeduck.diagnose.link.prompt import Prompt, client_thread, made_up_thread
from tapeduck.diagnose.link.quotes import are_alike
from tapeduck.diagnose.link.ties import asked_the_same, is_same_job, is_surely_same_job, last_run
from tapeduck.store.ids import new_id
from tapeduck.store.records import Call, Row

_MOST_MOVED = 32
_INSTRUCTION_WORDS = 4


class Move(NamedTuple):
    """Where a call belongs. The fields are those of `Call`."""

    call_id: str
    conversation_id: str | None
    inferred: bool | None
    parent_call_id: str | None = None
    caller_call_id: str | None = None
    turn: int | None = None
    thread_id: str | None = None

    @classmethod
    def to(cls, call: Call) -> "Move":
        return cls(*(getattr(call, name) for name in cls._fields))

    @classmethod
    def of(cls, node: Node, parent: Node | None, caller: str | None) -> "Move":
        inferred, thread = (node.inferred, node.thread) if node.conversation else (None, None)
        parent_id, turn = parent.call_id if parent else None, None if node.is_side else node.depth
        return cls(node.call_id, node.conversation, inferred, parent_id, caller, turn, thread)

    def applied(self, call: Call) -> Call:
        return replace(call, **self._asdict())

    def as_row(self) -> Row:
        return Row("links", {"linked_at": datetime.now(UTC), **self._asdict()})


class Regrouping:
    """The moves that one call causes."""

    def __init__(self, prompt: Prompt, index: Index) -> None:
        self._prompt, self._index = prompt, index
        self.moves: list[Move] = []
        self.demoted: list[Node] = []
        """Calls that were checked as turns, and were none."""

    def promote(self, link: Link, parent: Node, *, has_main: bool) -> Link:
        """Makes turns of the side calls that the request goes on from."""
        prompt, index, home = self._prompt, self._index, link.conversation
        chain = list(takewhile(lambda node: node.is_side, islice(index.ancestry(parent), _MOST_MOVED)))
        above = index.parent(chain[-1])
        if has_main and above is None and not prompt.named and chain[-1].inferred:
            home = new_conversation(prompt.call)  # it only opened like another conversation
        thread = above.thread if above else made_up_thread(chain[-1].call_id)
        for node in reversed(chain):
            self._move(replace(node, role="main", is_aside=False), home, thread)
        return replace(link, parent=index.node(parent.id), conversation=home, thread=thread, role="main")

    def pass_over(self, link: Link, parent: Node) -> Link:
        """The calls that the main thread goes on without were side calls, if another job made them."""
        prompt, index = self._prompt, self._index
        is_young = not parent.carries_history and (prompt.is_question or parent.parent is None)
        turns = index.turns(link.conversation, _MOST_MOVED)
        others = list(turns if is_young else takewhile(lambda node: node.id > parent.id, turns))
        if not ((others or link.siblings) and is_same_job(prompt, parent)):
            return link
        carrying = {node.thread for node in others if node.carries_history}
        for _, node in sorted({node.id: node for node in (*others, *link.siblings)}.items()):
            if node.is_side or node.id == parent.id:
                continue
            is_end = not (index.child(node) or node.awaits_a_result)
            if node.thread != link.thread:
                is_lone = is_end and node.parent is None
                is_passed = node.thread not in carrying and (prompt.is_question or is_lone)
            else:
                is_passed = node.is_ok and is_end and self._is_a_side_job(node)
            if is_passed:
                self._demote(node, prompt.call.call_id if prompt.asks_as(node) else parent.call_id, link)
        if is_young and any(map(index.child, self.demoted)):
            # That job led for a while, so others were taken to serve it.
            moved = {move.call_id for move in self.moves}
            for node in index.side_calls(link.conversation):
                if node.call_id not in moved and node.role == "side job":
                    self._demote(node, parent.call_id, link)
        return replace(link, siblings=index.children(parent, link.conversation)) if self.demoted else link

    def adopt(self, link: Link) -> None:
        """A guardrail or a router that ran before the turn, with no id, opened a conversation itself."""
        prompt, index = self._prompt, self._index
        taken: list[Node] = []
        for node, is_telling in asked_the_same(prompt, index):
            is_elsewhere = node.conversation != link.conversation and prompt.may_be_user_of(node)
            if node.parent or not is_elsewhere or any(is_surely_same_job(node, other) for other in taken):
                continue
            calls = index.latest(node.conversation, _MOST_MOVED) if node.conversation else [node]
            is_named = node.conversation is not None and not all(one.inferred for one in calls)
            if is_named or any(one.carries_history or is_same_job(prompt, one) for one in calls):
                continue
            if is_telling or last_run(node, link.conversation, index):
                taken.append(node)
                for one in reversed(calls):
                    self._demote(one, prompt.call.call_id, link)

    def _is_a_side_job(self, node: Node) -> bool:
        """Even under its usual prompt, an app may ask for a title, or for suggestions after each turn."""
        prompt, index = self._prompt, self._index
        was_shown_this = not set(node.asked).isdisjoint(prompt.question) and node.lead != prompt.lead
        if node.is_chore or not is_same_job(prompt, node) or (was_shown_this and node.parent is None):
            return True
        return len(node.words) >= _INSTRUCTION_WORDS and any(
            other.parent != node.parent and are_alike(other.words, node.words) and not index.child(other)
            for other in index.latest(node.conversation, _MOST_MOVED)
            if other.id < node.id and other.is_ok and other.setup.is_like(node.setup)
            if other.is_aside or node.sent[-1:] == other.sent[-1:]
        )

    def _demote(self, node: Node, caller: str, link: Link) -> None:
        parent, node = self._index.parent(node), replace(node, role="side job")
        if parent and parent.is_side:
            self._move(node, link.conversation, parent.thread)
            return
        earlier = last_run(node, link.conversation, self._index)
        node = replace(node, is_aside=node.is_aside or parent is not None, given=node.given or node.sent)
        thread = earlier.thread if earlier else made_up_thread(node.call_id)
        self._move(node, link.conversation, thread, caller)
        self.demoted.append(node)

    def _move(self, node: Node, home: str | None, thread: str, caller: str | None = None) -> None:
        inferred, thread = node.inferred or node.conversation is None, client_thread(node.thread) or thread
        node = self._index.put(replace(node, conversation=home, inferred=inferred, thread=thread))
        self._index.enlist(node)
        self.moves.append(Move.of(node, self._index.parent(node), caller))


def new_conversation(call: Call) -> str:
    """Derived from the call's id, so that linking again gives the same."""
    return new_id(call.started_at.timestamp(), blake2b(call.call_id.encode()).digest())
