"""Who first said a passage, and who else is sent it.

A passage proves nothing if many users said it or were told it, or if a prompt or a document held it first.
"""

from collections.abc import Iterator

from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.marks import asked_mark, held_mark, mark_of, message_mark, replied_mark
from tapeduck.diagnose.link.node import Key, Node, key_of, telling, voice_at
from tapeduck.diagnose.link.prompt import Prompt
from tapeduck.diagnose.link.quotes import is_a_demonstration
from tapeduck.wire.meaning import RESULT, SYSTEM, USER
from tapeduck.wire.passages import PARTICULAR, Passages
from tapeduck.wire.stored import StoredMessage

_SAYERS = 8
_MOST_LOOKED_UP, _MOST_FILED = 96, 24
"""Of each new message: its first passages and its last."""
_RETYPED_CHARS = 3
_KINDS_OF_MARK = (held_mark, asked_mark, replied_mark)

LeakedWords = tuple[int, Node]
"""The position of a message that holds another user's words, and the call that said them."""


def examine(prompt: Prompt, link: Link, index: Index) -> tuple[LeakedWords | None, list[int]]:
    """The first leak in the request's new messages, and the marks of what it is the first to be given."""
    user = prompt.call.user_id or (link.parent and link.parent.user)
    leak, marks = None, list[int]()
    for message, is_typed in _new_messages(prompt, link, index):
        seen = mark_of("held", message.hash)
        if (not user) if is_typed else index.marks.latest(seen, 1):
            continue
        passages = _ends([one for one in message.fingerprints if one & PARTICULAR], _MOST_LOOKED_UP)
        used = index.marks.in_use([mark(one) for one in passages for mark in _KINDS_OF_MARK])
        unheld = [one for one in passages if held_mark(one) not in used]
        said = [one for one in unheld if asked_mark(one) in used or replied_mark(one) in used]
        owners = [_owner(one, is_typed, index) for one in said if user]
        others = [n for n in owners if n and n.user not in (None, user) and not _is_said_alike(message, n)]
        # Someone may type one sentence that the model told another, but hardly two.
        if len(others) > is_typed and leak is None and not is_a_demonstration(message, prompt):
            leak = prompt.call.messages.index(message), others[0]
        if not is_typed:
            new = [one for one in unheld if one not in said and one not in prompt.question]
            marks += map(held_mark, new)
            if message.voice == SYSTEM and passages and new == unheld:
                marks.append(seen)
    if leak is None and prompt.stranger:
        leak = len(prompt.call.messages) - 1, prompt.stranger
    return leak, marks


def said_marks(asked: Passages, replied: Passages) -> Iterator[int]:
    yield from map(asked_mark, _ends(telling(asked), _MOST_FILED))
    yield from map(replied_mark, _ends(telling(replied), _MOST_FILED))


def _owner(passage: int, is_typed: bool, index: Index) -> Node | None:
    """The call that first said it, if it has only ever been one user's."""
    asked, replied = (index.marks.latest(mark(passage), _SAYERS) for mark in (asked_mark, replied_mark))
    first = min(asked + replied)
    if _SAYERS in (len(asked), len(replied)) or (is_typed and first in asked):
        return None  # two people may well type the same
    users = {index.outline(number).user for number in (asked + replied if first in asked else replied)}
    return index.node(first) if len(users) == 1 else None


def _new_messages(prompt: Prompt, link: Link, index: Index) -> Iterator[tuple[StoredMessage, bool]]:
    """And whether a user may have typed each. One that stands right before the question is the app's."""
    known, keys = link.parent.setup.system if link.parent else (), prompt.keys
    yield from ((message, False) for message in prompt.system_messages if key_of(message.hash) not in known)
    for at in [at for gap in link.change.gaps for at in gap.new if at >= prompt.pasted][-_SAYERS:]:
        message = prompt.messages[at]
        is_in_front = message.voice == USER == voice_at(keys, at + 1) and len(message.fingerprints) > 1
        if message.voice == RESULT or (is_in_front and not _is_reminder(keys[at + 1], link, index)):
            yield message, False
        elif message.voice == USER and at >= prompt.closed:
            yield message, True


def _is_said_alike(message: StoredMessage, source: Node) -> bool:
    """Whether it is the source's question and no more, where a user's words cannot be told from an app's."""
    is_unclear = message.voice == USER or [key.voice for key in source.sent[-2:]] == [USER, USER]
    return is_unclear and abs(message.chars - source.asked_chars) <= _RETYPED_CHARS


def _is_reminder(key: Key, link: Link, index: Index) -> bool:
    """Whether an app ends one request after another with this message, so that it is no question."""
    if link.parent:
        return link.parent.sent[-1:] == (key,)
    sayers = index.marked(message_mark(key), _SAYERS)
    return any((end := index.end_of(node)).id != node.id and end.sent[-1:] == (key,) for node in sayers)


def _ends(passages: list[int], most: int) -> list[int]:
    ends = passages if len(passages) <= most else passages[: most // 2] + passages[-most // 2 :]
    return list(dict.fromkeys(ends))
