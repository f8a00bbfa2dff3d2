"""What ties a call to another job's turn: a task that it was handed, a quote, or the same question."""

import re
from collections.abc import Iterator
from itertools import islice

from tapeduck.diagnose.link.index import CANDIDATES, Index
from tapeduck.diagnose.link.marks import asked_mark, message_mark, replied_mark, shown_mark
from tapeduck.diagnose.link.node import Node, Role, telling, telling_ends
from tapeduck.diagnose.link.prompt import Prompt, client_thread

SAME_MOMENT_MS = 10_000

_PROBES = 24
_DEEPEST = 32
_SHORT_QUESTION = 400
"""In characters. A longer one may be mostly a template."""
_AT_ONCE_MS = 1000
"""Strangers say "yes" within the same moment, but an app starts its next call sooner."""
_OPEN_MS = 10 * 60 * 1000
_INSTRUCTION_CHARS = 25
_CHORE_CHARS, _CHORE_REACH = 300, 70
_CHORES = (
    *("title", "titel", "titre", "título", "タイトル", "标题", "제목"),
    *("summar", "résum", "resum", "zusammen", "要約", "总结", "요약"),
)
_CHAT = re.compile(r"chat|conversa|transcript|above|gespräch|unterhaltung|会話|チャット|对话|聊天|대화")


def served_turn(prompt: Prompt, forgotten: Node | None, index: Index) -> Node | None:
    """For an opening, by the strongest tie first. Strangers' side jobs often give the same replies."""
    if forgotten and _wraps_the_opening(prompt, forgotten, index):
        return forgotten
    quoted = _quoted_turn(prompt, index)
    surely_quoted = quoted if prompt.quoted and not prompt.quoted.is_side else None
    found = _delegator(prompt, index) or surely_quoted or _partner(prompt, index)
    return found or quoted or _carrier(prompt, index)


def role_under(turn: Node | None, prompt: Prompt, index: Index) -> Role:
    """A call that is only shown the user's question may just run beside the turn's tool call."""
    if prompt.client_thread:
        return "sub-agent"
    if turn is None or prompt.call.purpose or not turn.awaits_a_result or index.child(turn):
        return "side job"
    is_beside = prompt.asks_as(turn) or not set(turn.asked).isdisjoint(prompt.question)
    return "side job" if is_beside and _delegator(prompt, index) is None else "sub-agent"


def asked_the_same(prompt: Prompt, index: Index) -> Iterator[tuple[Node, bool]]:
    """Other jobs' calls of this moment, and whether strangers would hardly ask that at the same time."""

    def is_near(node: Node) -> bool:
        is_recent = prompt.since(node) < _OPEN_MS and node.started <= prompt.ended
        return is_recent and prompt.since(index.end_of(node, in_its_turn=True)) < SAME_MOMENT_MS

    if prompt.is_alone:
        return
    probes, mine = telling(prompt.passages or prompt.question)[-_PROBES:], telling(prompt.question)
    askers = {passage: index.marks.latest(asked_mark(passage), CANDIDATES) for passage in probes}
    whole: set[int] = set()
    if prompt.is_question:
        whole.update(index.marks.latest(message_mark(prompt.keys[-1]), CANDIDATES))
        shown = [set(index.marks.latest(shown_mark(one), CANDIDATES)) for one in prompt.question[-2:]]
        whole.update(set.intersection(*shown) if shown else ())
    for node in map(index.node, sorted(whole.union(*askers.values()), reverse=True)):
        if is_same_job(prompt, node) or not is_near(node):
            continue
        shared = {passage for passage, numbers in askers.items() if node.id in numbers}
        theirs = node.asked if node.asked_chars < _SHORT_QUESTION else ()
        holds_a_question = any(question and shared.issuperset(question) for question in (mine, theirs))
        # A template's words have been sent before.
        is_news = any(all(map(is_near, map(index.node, askers[one]))) for one in shared.intersection(mine))
        if node.id in whole or holds_a_question or is_news:
            is_telling = bool(shared) or (prompt.is_question and prompt.is_telling(-1))
            yield node, is_telling or prompt.since(index.end_of(node, in_its_turn=True)) < _AT_ONCE_MS


def is_same_job(prompt: Prompt, node: Node) -> bool:
    """Whether it may be. Another model or limit alone makes no other job, and nor does a new release."""
    setup, mine, theirs = prompt.setup, prompt.client_thread, client_thread(node.thread)
    if mine or theirs:
        return mine == theirs
    if not (setup.system or node.setup.system):
        return setup.has_options_of(node.setup) or prompt.lead == node.lead
    if setup.has_prompt_of(node.setup) or len({prompt.call.code_version, node.code_version} - {None}) > 1:
        return True
    is_redone = bool(setup.system and node.setup.system) and setup.has_options_of(node.setup)
    return node.is_usual(setup) or (is_redone and (bool(setup.tools) or prompt.lead == node.lead))


def is_surely_same_job(call: Prompt | Node, node: Node) -> bool:
    has_prompt = bool(call.setup.system) and call.setup.has_prompt_of(node.setup)
    return (has_prompt or call.lead == node.lead) and call.setup.has_options_of(node.setup)


def last_run(call: Prompt | Node, conversation: str | None, index: Index) -> Node | None:
    """Of the call's job, if that is known there as a side job."""
    jobs = (node for node in index.side_calls(conversation) if node.role == "side job")
    return next((node for node in jobs if is_surely_same_job(call, node)), None)


def reads_as_a_chore(prompt: Prompt) -> bool:
    """Whether it asks for a title or a summary of the conversation."""
    text = (prompt.messages[-1].text or "")[:_CHORE_CHARS].lower() if prompt.is_question else ""
    places = [text.index(word) for word in _CHORES if word in text]
    return any(_CHAT.search(text, max(at - _CHORE_REACH, 0), at + _CHORE_REACH) for at in places)


def is_a_known_chore(prompt: Prompt, index: Index) -> bool:
    """Whether other conversations were put these very words, and went on without the answer."""
    if not prompt.is_question or prompt.messages[-1].chars < _INSTRUCTION_CHARS:
        return False
    ends = [node for node in index.marked(message_mark(prompt.keys[-1]), 4) if not index.child(node)]
    return len({n.parent for n in ends if n.parent and next(index.turns(n.conversation), n).id > n.id}) >= 2


def _wraps_the_opening(prompt: Prompt, last: Node, index: Index) -> bool:
    """A side call under the app's own prompt, or under none, has no history either. That is no restart."""
    *_, first = islice(index.ancestry(last), _DEEPEST)
    is_wrapped = prompt.lead != first.lead or telling_ends(prompt.question)[:1] != first.asked[:1]
    return bool(first.asked) and set(first.asked) <= set(prompt.question) and is_wrapped


def _delegator(prompt: Prompt, index: Index) -> Node | None:
    """The open tool call whose arguments hold the request's task."""
    for passage in telling(prompt.question)[-CANDIDATES:]:
        for node in index.marked(replied_mark(passage)):
            is_open = node.awaits_a_result and 0 <= prompt.since(node) < _OPEN_MS
            if is_open and prompt.may_join(node) and not index.child(node):
                # Another conversation with the same task makes the same call. A side job's call may quote it.
                is_echo = passage in node.asked and is_same_job(prompt, node)
                if not is_echo and node.role != "side job":
                    return node
    return None


def _quoted_turn(prompt: Prompt, index: Index) -> Node | None:
    """A job that recalls its own earlier turns in a new conversation serves nothing by that."""
    if (last := prompt.quoted) is None:
        return None
    if last.is_side:
        return next((node for node in index.turns(last.conversation) if not is_same_job(prompt, node)), None)
    return None if is_same_job(prompt, last) and prompt.lead == last.lead else index.end_of(last)


def _partner(prompt: Prompt, index: Index) -> Node | None:
    """The turn of another job that was put the same question, and that this job has yet to serve."""
    for node, is_telling in asked_the_same(prompt, index):
        if node.is_side or not prompt.may_join(node):
            continue
        last = last_run(prompt, node.conversation, index)
        has_served = last and (last.id > node.id or (prompt.asks_as(last) and prompt.asks_as(node)))
        is_main_job = any(is_same_job(prompt, turn) for turn in index.turns(node.conversation))
        if (is_telling or last or prompt.named) and not (has_served or is_main_job):
            return index.end_of(node, in_its_turn=True)
    return None


def _carrier(prompt: Prompt, index: Index) -> Node | None:
    """In a named conversation, the turn of another job that carries the history or awaits a result."""
    turns = list(index.turns(prompt.named))
    if not turns or prompt.call.purpose:
        return next(iter(turns), None)
    leading = [node for node in turns if node.carries_history]
    leading = leading or [node for node in turns[:1] if node.awaits_a_result or prompt.client_thread]
    if leading and prompt.lead != leading[0].lead and last_run(prompt, prompt.named, index):
        return leading[0]
    return None if any(is_same_job(prompt, node) for node in leading) else next(iter(leading), None)
