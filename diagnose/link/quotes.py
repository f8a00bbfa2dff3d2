"""The earlier turns that a request quotes inside a message, and the list of messages that they amount to.

A history that was pasted into a template is turned back into a list, so the same linker and checks serve.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.index_keys import message_index_key, replied_index_key
from tapeduck.diagnose.link.linker import may_be_same
from tapeduck.diagnose.link.node import Node, Setup
from tapeduck.diagnose.link.prompt import ASSISTANT, Prompt, lead_of
from tapeduck.wire.meaning import REPLY, TOOL_CALL, USER
from tapeduck.wire.passages import TELLING, Passages
from tapeduck.wire.stored import StoredMessage

_PROBES, _SAYERS = 48, 6
_DEEPEST = 400
_AWAY_MS = 60 * 60 * 1000
_WRAPPING = 3
"""So many passages around a reply are a label or a wrapper. More are words that the model never said."""
_STAND_IN_CHARS = 40


class Quote(NamedTuple):
    at: int
    """Among the passages of the request."""
    node: Node


class Quoting(NamedTuple):
    text: Passages = ()
    own: list[Quote] = []
    """The turns of one conversation that may be the request's own, in the order of the text."""
    foreign: Quote | None = None
    """A turn of another user."""

    @property
    def latest(self) -> Node | None:
        return max((quote.node for quote in self.own), key=lambda node: node.id, default=None)


def find_quotes(prompt: Prompt, named: str | None, index: Index) -> Quoting:
    """For a request that holds no reply as a message of its own."""
    text = tuple([passage for message in prompt.call.messages for passage in message.fingerprints])
    present, user = set(text), prompt.call.user_id
    probes = [passage for passage in dict.fromkeys(reversed(text)) if passage & TELLING][:_PROBES]
    numbers = {number for one in probes for number in index.filed_under(replied_index_key(one), _SAYERS)}
    nodes = [*map(index.node, sorted(numbers)), *(index.latest(named, _SAYERS) if named else ())]
    placed = [(node.quotable.places_in(text), node) for node in nodes]
    found = [Quote(places[-1], node) for places, node in placed if len(places) > node.quotable.in_prompt]
    # Strangers get the same stock replies, and a document may hold one. So the question must be there too.
    found = [one for one in found if _is_meant(one.node, named, present)]
    mine = [
        one
        for one in found
        if named in (None, one.node.branch.conversation) and may_be_same(user, one.node.branch.user)
    ]
    chains = [_chain(one.node, text, present, index) for one in mine if _is_last_of_its_kind(one, mine)]
    own = max(chains, key=lambda chain: _merit(chain, prompt, present, index), default=[])
    taken = {quote.at for quote in own}
    foreign = (
        one
        for one in found
        if one.at not in taken and one.node.quotable.asked and not may_be_same(user, one.node.branch.user)
    )
    return Quoting(text, own, next(foreign, None))


def quoted_from(last: Node, text: Passages, index: Index) -> list[Quote]:
    """Those of a call and its ancestors that the text quotes."""
    return _chain(last, text, set(text), index)


def continues(prompt: Prompt, quoting: Quoting) -> bool:
    """Whether the request is the next turn of a flattened history, and no other job that reads one."""
    last = quoting.latest
    if last is None or prompt.call.purpose or last.turn is None:
        return False
    if last.sent and last.sent[-1] in prompt.keys[:-1]:
        return False  # its question is a message of its own, so this is a list with a fault in it
    branch, setup = last.branch, Setup.of(prompt)
    is_named = prompt.call.conversation_id is not None and not prompt.call.inferred
    if not setup.has_options_of(branch.setup) or not (is_named or prompt.started - last.ended < _AWAY_MS):
        return False
    if last.parent is None and setup.system == branch.setup.system and not branch.is_side:
        return True  # a template may have no heading until there is a history
    return (branch.is_flat or last.parent is None) and branch.lead == lead_of(prompt) and not branch.is_side


def unflattened(prompt: Prompt, quoting: Quoting) -> Prompt:
    """With the quoted turns as messages of their own, before the one that holds them."""
    present, stand_ins = set(quoting.text), list[str]()
    for _, node in quoting.own:
        asked = node.quotable.asked
        has_question = node.parent is None or not asked or not present.isdisjoint(asked)
        stand_ins += node.sent[-1:] * has_question + node.reply
    # A tool call and its result are mere text here, so they need no pairing.
    messages = [StoredMessage(role="", hash=key, digest=b"", chars=_STAND_IN_CHARS) for key in stand_ins]
    keys = (*stand_ins, *prompt.keys)
    return replace(
        prompt, messages=messages + prompt.messages, keys=keys, closed=len(stand_ins), pasted=len(stand_ins)
    )


def question_in(prompt: Prompt, quoting: Quoting) -> Passages:
    """The passages of the last message that are new."""
    asked = prompt.messages[-1].fingerprints if prompt.keys and prompt.keys[-1][0] == USER else ()
    if not quoting.own:
        return asked
    end = max(at + node.quotable.length for at, node in quoting.own)
    return asked[max(0, end - len(quoting.text) + len(asked)) :]


def rendered_reply(prompt: Prompt, index: Index) -> Node | None:
    """The call whose reply the request's last assistant message spells out, with that as one of its forms."""
    at = prompt.closed - 1
    if at < 1 or prompt.keys[at][0] != REPLY or prompt.keys[at - 1][0] in ASSISTANT:
        return None
    for node in map(index.node, index.filed_under(message_index_key(prompt.keys[at - 1]), _SAYERS)):
        is_asked = node.sent[-2:] == prompt.keys[:at][-2:]
        if is_asked and renders(prompt.messages[at], node) and _may_continue(prompt, node, index):
            node = replace(node, replies=((prompt.keys[at],), *node.replies))
            index.put(node, index.parent(node))
            return node
    return None


def embellished_reply(prompt: Prompt, index: Index) -> Node | None:
    """The call whose reply stands, with more beside it, in the request's last assistant message."""
    at = prompt.closed - 1
    if at < 1 or prompt.keys[at][0] != REPLY or index.filed_under(message_index_key(prompt.keys[at]), 1):
        return None
    text = prompt.messages[at].fingerprints
    for passage in [passage for passage in text if passage & TELLING][-_SAYERS:]:
        for node in map(index.node, index.filed_under(replied_index_key(passage), _SAYERS)):
            asked = [key for key in node.sent if key[0] == USER][-1:]
            if (
                asked == [prompt.keys[at - 1]]
                and _may_continue(prompt, node, index)
                and node.quotable.places_in(text)
            ):
                return node
    return None


def _may_continue(prompt: Prompt, node: Node, index: Index) -> bool:
    is_home = prompt.call.inferred is not False or prompt.call.conversation_id == node.branch.conversation
    is_own = bool(node.turn) and may_be_same(node.branch.user, prompt.call.user_id)
    return is_home and is_own and not index.has_child(node)


def renders(message: StoredMessage, node: Node) -> bool:
    text, is_call = message.fingerprints, any(key[0] == TOOL_CALL for key in node.reply)
    is_other = (message.hash[: len(node.reply[0])],) not in node.replies if node.reply else False
    is_wrapped = is_call or (len(text) <= node.quotable.length + _WRAPPING and _adds_nothing(text, node))
    return is_other and is_wrapped and bool(node.quotable.places_in(text))


def _adds_nothing(text: Passages, node: Node) -> bool:
    at = next(iter(node.quotable.places_in(text)), 0)
    return not any(passage & TELLING for passage in text[:at] + text[at + node.quotable.length :])


def _is_meant(node: Node, named: str | None, present: set[int]) -> bool:
    if named is not None and node.branch.conversation == named:
        return True
    is_call = any(key[0] == TOOL_CALL for key in node.reply)
    return is_call or node.branch.is_side or not node.quotable.asked or node.quotable.asked[-1] in present


def _is_last_of_its_kind(quote: Quote, quotes: list[Quote]) -> bool:
    return all(other.node.parent != quote.node.id for other in quotes)


def _chain(last: Node, text: Passages, present: set[int], index: Index) -> list[Quote]:
    """A reply that several turns gave is placed as often as they gave it. Further copies go to the oldest."""
    turns = [node for node in _ancestors(last, index) if node.quotable.start in present]
    quotes: dict[int, Node] = {}
    for node in turns:
        free = [at for at in node.quotable.places_in(text) if at not in quotes]
        has_twin = any(other.id < node.id and other.reply == node.reply for other in turns)
        is_asked = node is last or not node.quotable.asked or not present.isdisjoint(node.quotable.asked)
        is_doubled = is_asked and bool(node.quotable.asked) and text.count(node.quotable.asked[-1]) > 1
        if is_asked or not has_twin:
            quotes |= dict.fromkeys(free if is_doubled and not has_twin else free[-1:], node)
    return [Quote(at, quotes[at]) for at in sorted(quotes)]


def _ancestors(last: Node, index: Index) -> Iterator[Node]:
    node: Node | None = last
    for _ in range(_DEEPEST):
        if node is None:
            return
        yield node
        node = index.parent(node)


def _merit(chain: list[Quote], prompt: Prompt, present: set[int], index: Index) -> tuple[int, ...]:
    last = max((node for _, node in chain), key=lambda node: node.id)
    proofs = sum(len(present.intersection(node.quotable.asked)) + 1 for _, node in chain)
    return proofs, last.ended <= prompt.started, not index.has_child(last), last.id
