"""Which job in its conversation made a call: the main thread, a side job or a sub-agent.

A call is in the thread whose history it continues. One that continues none joins the conversation of the
turn that it is tied to (`ties.py`). What a thread is follows from the whole of it (`regrouping.py`).
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.linker import Link, Linker
from tapeduck.diagnose.link.node import Node, Role
from tapeduck.diagnose.link.prompt import Prompt, made_up_thread
from tapeduck.diagnose.link.regrouping import Regrouping, new_conversation
from tapeduck.diagnose.link.ties import SAME_MOMENT_MS, is_same_job, last_run, role_under, served_turn


class Placement:
    """Gives one call its link and its thread."""

    def __init__(self, prompt: Prompt, index: Index) -> None:
        self._prompt, self._index = prompt, index
        self.regrouping = Regrouping(prompt, index)

    def find(self) -> Link:
        prompt, link = self._prompt, Linker(self._prompt, self._index).find()
        if (parent := link.parent) is None:
            link = self._opening(link)
        elif parent.is_side:
            link = self._after_a_side_call(link, parent)
        elif caller := self._turn_beside(link, parent):
            link = self._serving(link, caller, "sub-agent" if prompt.client_thread else "side job")
        else:
            link = replace(link, thread=parent.thread)
        if link.role == "main" and link.parent:
            link = self.regrouping.pass_over(link, link.parent)
        if link.role == "main" and prompt.is_question and (link.parent or prompt.named):
            self.regrouping.adopt(link)
        return link

    def as_stored(self) -> Link:
        """For a call that has its links. Archives before format 3 have no threads."""
        prompt, index, link = self._prompt, self._index, Linker(self._prompt, self._index).as_stored()
        call, parent = prompt.call, link.parent
        if call.turn is not None:
            before = parent or link.forgotten
            link = replace(link, thread=call.thread_id or self._thread_of(before))
            is_bare = not (before or prompt.closed or prompt.is_chained)
            last = next(index.turns(prompt.named), None) if is_bare else None
            # Another job turned out to have taken over without the history.
            is_abandoned = last and last.carries_history and not is_same_job(prompt, last)
            return replace(link, forgotten=last) if is_abandoned else link
        caller = index.find(link.conversation, call.caller_call_id)
        if parent and parent.is_side:
            return replace(self._under_a_side_call(link, parent), caller=caller)
        link = self._serving(link, caller, "side job" if parent else role_under(caller, prompt, index))
        return replace(link, thread=call.thread_id or link.thread)

    def _thread_of(self, earlier: Node | None) -> str:
        prompt = self._prompt
        return earlier.thread if earlier else prompt.client_thread or made_up_thread(prompt.call.call_id)

    def _opening(self, link: Link) -> Link:
        prompt, index = self._prompt, self._index
        is_retry = any(node.sent == prompt.keys and is_same_job(prompt, node) for node in link.siblings[:1])
        if is_retry and link.siblings[0].is_side:
            return self._serving(link, next(index.turns(link.conversation), None), link.siblings[0].role)
        if turn := None if is_retry or prompt.is_chained else served_turn(prompt, link.forgotten, index):
            link, role = replace(link, conversation=turn.conversation), role_under(turn, prompt, index)
            if role == "sub-agent" or turn.parent or prompt.call.purpose:
                return self._serving(link, turn, role)
        elif prompt.call.purpose:
            return self._serving(link, None, "side job")
        earlier = (node for node in index.turns(link.conversation) if is_same_job(prompt, node))
        thread = self._thread_of(link.forgotten or next(earlier, None))
        return replace(link, conversation=link.conversation or new_conversation(prompt.call), thread=thread)

    def _under_a_side_call(self, link: Link, parent: Node) -> Link:
        return replace(link, thread=parent.thread, role=parent.role, is_aside=bool(self._prompt.call.purpose))

    def _after_a_side_call(self, link: Link, parent: Node) -> Link:
        """A new question that no turn accounts for shows that the user is talking to this thread."""
        prompt, turns = self._prompt, list(self._index.turns(link.conversation))
        link = self._under_a_side_call(link, parent)
        is_main_job = any(is_same_job(prompt, turn) for turn in turns) and not is_same_job(prompt, parent)
        if not (prompt.is_question or is_main_job) or prompt.call.purpose or prompt.client_thread:
            return link
        if parent.role == "sub-agent" and turns and turns[0].awaits_a_result:
            return link
        has_main = any(turn.carries_history for turn in turns)
        if has_main and not is_main_job and (prompt.setup.has_format or self._repeats(link, turns)):
            return replace(link, caller=turns[0])
        return self.regrouping.promote(link, parent, has_main=has_main)

    def _repeats(self, link: Link, turns: Sequence[Node]) -> bool:
        """Whether the new messages hold a turn's words, as those of the other agents in a group chat do."""
        words = {key.words for turn in turns for key in turn.sent[-1:] + turn.reply}
        return any(
            self._prompt.keys[at].words in words
            or any(turn.quotable.places_in(self._prompt.messages[at].fingerprints) for turn in turns)
            for at in link.change.added
        )

    def _serving(self, link: Link, caller: Node | None, role: Role) -> Link:
        prompt = self._prompt
        may_recur = role == "side job" and link.conversation and not prompt.client_thread
        earlier = last_run(prompt, link.conversation, self._index) if may_recur else None
        link = replace(link, caller=caller, role=role, last_run=earlier, thread=self._thread_of(earlier))
        return replace(link, is_aside=bool(link.parent or prompt.call.purpose), forgotten=None, siblings=())

    def _turn_beside(self, link: Link, parent: Node) -> Node | None:
        """The turn that it serves, if another job only borrows the main thread's history."""
        prompt = self._prompt
        if prompt.call.purpose or prompt.client_thread not in (None, parent.thread):
            return parent
        if is_same_job(prompt, parent) or not prompt.setup.system:
            return None
        for node in link.siblings:
            if node.is_ok and node.setup.is_like(parent.setup) and prompt.since(node) < SAME_MOMENT_MS:
                return node
        return parent if last_run(prompt, link.conversation, self._index) else None
