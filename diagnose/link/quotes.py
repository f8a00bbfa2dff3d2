"""The earlier turns that a request quotes inside a message, and the question that is left beside them.

A history that was pasted into a template is turned back into a list, so the same linker and checks serve.
"""

import re
from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple
from zlib import crc32

from msgspec.structs import replace

from tapeduck.diagnose.link.index import CANDIDATES, Index
from tapeduck.diagnose.link.marks import asked_mark, replied_mark
from tapeduck.diagnose.link.node import Key, Node, telling
from tapeduck.diagnose.link.prompt import AWAY_MS, Prompt
from tapeduck.wire.meaning import USER
from tapeduck.wire.passages import PARTICULAR, Passages, split_passages
from tapeduck.wire.stored import StoredMessage

_PROBES = 48
_NEAR = 8
_TEMPLATE = 8
"""Two messages that share so many long passages come from one template."""
_DEEPEST = 400
_STAND_IN_CHARS = 40
_QUESTION_CHARS, _QUESTION_WORDS = 120, 16
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")
"""In scripts that have no spaces, each sign counts as one."""
_ALIKE = 0.5
"""The share of words in common, in order. Under 2% of tau-bench's consecutive questions reach it."""


class _Quote(NamedTuple):
    at: int
    """Among the passages of the request."""
    node: Node

    @property
    def span(self) -> range:
        return range(self.at, self.at + self.node.quotable.length)


def read_text(prompt: Prompt, index: Index) -> Prompt:
    """With its quotes and its question."""
    text, own, stranger = Passages(), list[_Quote](), None
    if not (prompt.closed or prompt.is_chained):
        messages = [message for message in prompt.call.messages if not is_a_demonstration(message, prompt)]
        text = tuple([passage for message in messages for passage in message.fingerprints])
        own, stranger = _find_quotes(prompt, text, index)
    last = prompt.messages[-1] if prompt.is_question else None
    question = last.fingerprints if last else ()
    ending = (last.text or "")[-_QUESTION_CHARS:].casefold() if last else ""
    if own:
        question = question[max(0, max(quote.span.stop for quote in own) - len(text) + len(question)) :]
        quoted = max((node for _, node in own), key=lambda node: node.id)
        prompt = replace(prompt, quotes=[node for _, node in own], quoted=quoted)
        if _continues(prompt, quoted, text):
            prompt = _unflattened(prompt, set(text))
            ending = " ".join(split_passages(ending)[-len(question) :]) if question else ending
    words = bytes([crc32(word.encode()) & 0xFF for word in _WORD.findall(ending)[-_QUESTION_WORDS:]])
    return replace(prompt, passages=text, stranger=stranger, question=question, words=words)


def are_alike(words: bytes, others: bytes, share: float = _ALIKE) -> bool:
    """Whether one question may be an edit of the other. Both are `Prompt.words`."""
    return bool(words and others) and SequenceMatcher(None, words, others).ratio() >= share


def is_a_demonstration(message: StoredMessage, prompt: Prompt) -> bool:
    """Whether it shows, before the task, how a task from the same template was done."""
    if message.voice != USER or not prompt.is_question or message.hash == prompt.messages[-1].hash:
        return False
    template = {passage for passage in prompt.messages[-1].fingerprints if passage & PARTICULAR}
    return len(template & set(message.fingerprints)) >= _TEMPLATE


def quoted_from(last: Node, text: Passages, index: Index) -> list[_Quote]:
    """Those of a call and its ancestors that the text quotes, in its order.

    From the latest turn back, each takes the last free place before the turn that followed it.
    """
    present, quotes, taken = set(text), list[_Quote](), set[int]()
    turns = [node for node in islice(index.ancestry(last), _DEEPEST) if node.quotable.start in present]
    givers = Counter(node.reply for node in turns)
    for node in turns:
        givers[node.reply] -= 1
        has_twin = givers[node.reply] > 0
        is_asked = node is last or not node.asked or not present.isdisjoint(node.asked)
        if has_twin and not is_asked:
            continue
        free = [at for at in node.quotable.places_in(text) if at not in taken]
        is_doubled = is_asked and bool(node.asked) and text.count(node.asked[-1]) > 1 and not has_twin
        in_order = [at for at in free if not quotes or at < quotes[-1].at]
        for at in free if is_doubled else (in_order or free)[-1:]:
            quotes.append(_Quote(at, node))
            taken.update(quotes[-1].span)
    return sorted(quotes, key=lambda quote: quote.at)


def _find_quotes(prompt: Prompt, text: Passages, index: Index) -> tuple[list[_Quote], Node | None]:
    """Those of the conversation that fits best, and a turn of another user's."""
    present, named = set(text), prompt.named
    probes = telling(tuple(dict.fromkeys(reversed(text))))[:_PROBES]
    asked = () if named else probes[:CANDIDATES]
    marks = index.marks.in_use([*map(replied_mark, probes), *map(asked_mark, asked)])
    numbers = {number for mark in marks for number in index.marks.latest(mark, CANDIDATES)}
    if not (numbers or named):
        return [], None

    def quoted(nodes: Iterable[Node]) -> list[_Quote]:
        placed = ((node.quotable.places_in(text), node) for node in nodes if _is_meant(node, named, present))
        return [_Quote(places[-1], node) for places, node in placed if len(places) > node.dictated]

    def merit(chain: list[_Quote]) -> tuple[int, ...]:
        last = max((node for _, node in chain), key=lambda node: node.id)
        proofs = sum(len(present.intersection(node.asked)) + 1 for _, node in chain)
        return proofs, last.ended <= prompt.started, not index.child(last), last.id

    found = quoted(map(index.node, sorted(numbers)))
    # The latest turns may have said nothing telling.
    homes = [named] if named else {node.conversation for _, node in found}
    found += quoted(node for home in homes for node in index.latest(home) if node.id not in numbers)
    mine = [quote for quote in found if prompt.may_join(quote.node)]
    continued = {node.parent for _, node in mine}
    chains = [quoted_from(node, text, index) for _, node in mine if node.id not in continued]
    own = max(chains, key=merit, default=[])
    # A stranger's turn has its question right before it, where none of the user's own turns stands.
    taken = {at for quote in (*own, *mine) for at in quote.span}
    for quote in (quote for quote in found if not prompt.may_be_user_of(quote.node)):
        before = text[max(quote.at - _NEAR, 0) : quote.at]
        if taken.isdisjoint(quote.span) and any(one in before for one in quote.node.asked[-1:]):
            return own, quote.node
    return own, None


def _is_meant(node: Node, named: str | None, present: set[int]) -> bool:
    """Strangers get the same stock replies, and a document may hold one. So its question must be there."""
    is_at_home = named is not None and node.conversation == named
    return is_at_home or node.awaits_a_result or node.is_side or not node.asked or node.asked[-1] in present


def _continues(prompt: Prompt, last: Node, text: Passages) -> bool:
    """Whether the request is the next turn of a flattened history, and no other job that reads one."""
    if prompt.call.purpose or last.is_side or not prompt.setup.has_options_of(last.setup):
        return False
    if last.sent and last.sent[-1] in prompt.keys[:-1]:
        return False  # its question is a message of its own, so this is a list with a fault in it
    if last.awaits_a_result and not last.is_flat and set(last.asked).isdisjoint(text):
        return False  # only what its tool call stored has come back, as in a memory
    if not prompt.named and prompt.since(last) >= AWAY_MS:
        return False
    if last.parent is None and prompt.setup.system == last.setup.system:
        return True  # a template may have no heading until there is a history
    return (last.is_flat or last.parent is None) and last.lead == prompt.lead


def _unflattened(prompt: Prompt, present: set[int]) -> Prompt:
    """With the quoted turns as messages of their own, before the one that holds them."""
    keys: list[Key] = []
    for node in prompt.quotes:
        has_question = node.parent is None or not node.asked or not present.isdisjoint(node.asked)
        keys += (node.sent[-1:] if has_question else ()) + node.reply
    # A tool call and its result are mere text here, so they need no pairing.
    messages = [StoredMessage(role="", hash=key, digest=b"", chars=_STAND_IN_CHARS) for key in keys]
    prompt = replace(prompt, closed=len(keys), pasted=len(keys))
    return replace(prompt, messages=messages + prompt.messages, keys=(*keys, *prompt.keys))
