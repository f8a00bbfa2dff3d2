"""Where the messages come from that a request has and its parent had not."""

from collections.abc import Container
from typing import Literal

from msgspec import Struct

from tapeduck.diagnose.link.align import Alignment, Gap
from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.marks import example_mark, message_mark
from tapeduck.diagnose.link.node import ASSISTANT, Key, Keys, Node, voice_at
from tapeduck.diagnose.link.prompt import Prompt
from tapeduck.wire.meaning import RESULT, USER

MOST_LOOKUPS = 64


class Origin(Struct, frozen=True, gc=False):
    kind: Literal["copy", "own", "foreign", "stock"]
    """A second copy; said on another branch or by a side call; said in another conversation; or in many."""
    source: Node | None = None
    is_weak: bool = False
    """Whether the words are so common that the source is a guess."""


def trace(prompt: Prompt, link: Link, index: Index) -> dict[int, Origin]:
    """By index in the request's history. A message that nobody is known to have said has none."""
    gaps, keys = link.change.gaps, prompt.keys
    if len(gaps) == 1 and len(gaps[0].new) == 1 and keys[gaps[0].new[0]][0] not in ASSISTANT:
        return {}
    unplaced = {at for gap in gaps for at in gap.new}
    new = [at for at in sorted(unplaced) if not _fills_a_hole(keys, at, unplaced)]
    may_repeat = prompt.is_chained or len(set(keys)) < len(keys)
    origins = {at: Origin("copy") for at in _copies(prompt, link, new)} if new and may_repeat else {}
    doubled = {keys[at] for at in origins}
    spoken = [at for at in new if keys[at].voice in (USER, *ASSISTANT) and keys[at] not in doubled]
    past = [at for at in spoken if at < len(keys) - 1 or not prompt.is_question]
    wanted = {at: message_mark(keys[at]) for at in past[-MOST_LOOKUPS:]}
    known = index.marks.in_use(wanted.values())
    for at, mark in wanted.items():
        if mark in known and (origin := _look_up(prompt, link, index, at)):
            origins[at] = origin
    return origins


def _copies(prompt: Prompt, link: Link, new: list[int]) -> list[int]:
    keys, end = prompt.keys, link.change.gaps[-1]
    fresh = set(new)
    held = set(link.change.before if prompt.is_chained else [k for i, k in enumerate(keys) if i not in fresh])
    copies: list[int] = []
    for at in new:
        key = keys[at]
        is_open = at >= max(prompt.closed, end.at) and key.voice not in ASSISTANT
        if key.voice == RESULT:
            answers = prompt.messages[at].answers
            around = [i for i in (at - 1, at + 1) if 0 <= i < len(keys) and (i < at or i not in fresh)]
            is_copy = any(keys[i] == key and prompt.messages[i].answers == answers for i in around)
        elif is_open:
            is_copy = at > 0 and keys[at - 1] == key and at - 1 in fresh
        elif key not in held or (key.voice in ASSISTANT and _may_recur(keys, link, at, fresh, copies)):
            is_copy = False
        else:
            # A user may say it again in a turn that was not recorded, but then its reply is new too.
            has_new_reply = at + 1 in fresh and keys[at + 1].voice in ASSISTANT and keys[at + 1] not in held
            is_copy = not has_new_reply
        if is_copy:
            copies.append(at)
    return copies


def _may_recur(keys: Keys, link: Link, at: int, fresh: Container[int], copies: list[int]) -> bool:
    """Whether an assistant message has a right to stand there again. None has twice in a row."""
    if keys[at] in (*keys[max(at - 1, 0) : at], *keys[at + 1 : at + 2]):
        return False
    if keys[at] not in link.change.said:
        return True  # the app's own words, such as a greeting
    # An old reply may answer something new, as in a turn that failed or was not recorded.
    if at == 0 or keys[at - 1].voice in ASSISTANT:
        return False
    if at - 1 in fresh:
        return at - 1 not in copies[-1:]
    return link.parent is not None and link.parent.is_vague and at == link.change.gaps[-1].at


def _look_up(prompt: Prompt, link: Link, index: Index, at: int) -> Origin | None:
    key = prompt.keys[at]
    sources = [node for node in index.marked(message_mark(key)) if _has_said(node, key)]
    for node in sources:
        if node.conversation == (link.conversation or "") or _is_its_last_turn(node, prompt, link.parent):
            is_repeat = key.voice == USER and key in prompt.keys[:at] and prompt.is_telling(at)
            return Origin("copy" if is_repeat else "own", node)
    sources = [node for node in sources if not node.is_aside]
    if not sources:
        return None
    if link.parent is None and len(index.marks.latest(example_mark(key), 2)) == 2:
        return Origin("stock")
    user = prompt.call.user_id
    sources.sort(key=lambda node: user is None or node.user != user)
    asked = prompt.keys[at - 1] if at > 0 and key.voice != USER else ""
    answering = [node for node in sources if asked[:1] == USER and node.sent[-1:] == (asked,)]
    is_one = len({node.conversation for node in answering or sources}) == 1
    source = (answering or sources)[0]
    if answering and (is_one or link.parent is not None):
        return Origin("foreign", source, is_weak=not (is_one or prompt.is_telling(at - 1)))
    if link.parent is None:
        return Origin("stock", source)  # a lone message at the start may be a greeting
    gap = next(gap for gap in link.change.gaps if at in gap.new)
    if not gap.lost and gap.lead > 0 and gap is not link.change.gaps[-1]:
        # Nothing but a fault puts a message into the middle.
        return Origin("foreign", source, is_weak=key.voice == USER and not prompt.is_telling(at))
    is_foreign = is_one and prompt.is_telling(at) and not _may_be_own(prompt, link.change, gap, at)
    return Origin("foreign" if is_foreign else "stock", source)


def _is_its_last_turn(node: Node, prompt: Prompt, parent: Node | None) -> bool:
    """One that was sent no history opens a conversation. Only the user's id tells that from a leak."""
    if parent is None or node.parent or not (node.inferred and node.user and node.user == parent.user):
        return False
    turn = (*parent.reply, *node.sent, *node.reply)
    return parent.ended <= node.started and prompt.keys[: prompt.closed][-len(turn) :] == turn


def _may_be_own(prompt: Prompt, change: Alignment, gap: Gap, at: int) -> bool:
    """Whether these may be this user's words, though another happened to say them too."""
    is_reworded = any(change.said[place].voice == USER for place in gap.lost)
    is_before_reminder = at >= prompt.closed and prompt.keys[-1] in change.before
    return prompt.keys[at].voice == USER and (is_reworded or is_before_reminder)


def _fills_a_hole(keys: Keys, at: int, fresh: Container[int]) -> bool:
    """Whether a question stands between two old replies, where one has to be."""
    is_before_old = at + 1 not in fresh and voice_at(keys, at + 1) in ASSISTANT
    return is_before_old and keys[at].voice == USER and voice_at(keys, at - 1) in ASSISTANT


def _has_said(node: Node, key: Key) -> bool:
    """Of the messages beside a question, the app's own cannot be told from the user's."""
    if key.voice != USER:
        return any(key in form for form in node.replies)
    return node.sent[-1:] == (key,) and (len(node.sent) == 1 or node.sent[-2].voice in ASSISTANT)
