"""How a call stands to the other calls of its thread: whether it follows the latest, and if not, why."""

from typing import Literal

from msgspec import Struct

from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.node import Node
from tapeduck.diagnose.link.prompt import Prompt
from tapeduck.diagnose.link.quotes import are_alike
from tapeduck.diagnose.link.ties import is_same_job, is_surely_same_job

Relation = Literal[
    "opening", "next", "retry", "regeneration", "edit", "race", "lost turn", "switch", "restart", "side"
]
"""A `switch` goes back to another branch. A `restart` has none of a named conversation's history."""

_LAPSE = 2
"""What one lost turn or one restart counts."""
HABIT = 2 * _LAPSE
"""From so many lapses on, the app is blamed rather than the user."""
_SAME_OPENING = 0.85
_TERSE = 2
"""An edit of so few words, such as from yes to no, need keep none of them."""
_FURTHEST_LOST = 4
"""An app loses the latest turns. Going back further is a user's doing."""


class Fork(Struct, frozen=True, gc=False):
    relation: Relation
    latest: Node | None = None
    """The thread's last turn before this one started. Looked up only for a question or a revision."""
    skipped: Node | None = None
    """The turn that it goes on without. In a race, the one that ran at the same time."""
    lapses: int = 0
    """The conversation's sum so far. A user may leave a turn behind now and then, but a bug recurs."""

    @property
    def rival(self) -> Node | None:
        return self.skipped if self.relation == "race" else None


def fork_of(prompt: Prompt, link: Link, index: Index) -> Fork:
    parent, latest = link.parent, None
    if link.role == "main" and (parent or prompt.named) and (prompt.is_question or prompt.assembly):
        turns = (node for node in index.turns(link.conversation, None) if node.ended <= prompt.started)
        latest = next((node for node in turns if node.thread == link.thread), None)
    before = link.forgotten or latest or parent
    lapses = before.lapses if before else 0
    relation, skipped = _relation(prompt, link, latest)
    if link.forgotten:
        lapses += _LAPSE
    elif parent and skipped and relation in ("lost turn", "switch") and _is_one_users(prompt, link, lapses):
        is_long = skipped.questions - parent.questions > 1
        lapses += _LAPSE + is_long if relation == "lost turn" else 1
    return Fork("side" if link.role != "main" and relation != "race" else relation, latest, skipped, lapses)


def answered_siblings(prompt: Prompt, link: Link) -> list[Node]:
    """Those of the same job with the same options, so that neither they nor the request are a side call."""
    usual = link.parent.is_usual if link.parent and link.parent.is_usual(prompt.setup) else lambda _: False
    answered, setup = [node for node in link.siblings if node.is_ok], prompt.setup
    return [n for n in answered if n.setup.is_like(setup) or is_surely_same_job(prompt, n) or usual(n.setup)]


def _relation(prompt: Prompt, link: Link, latest: Node | None) -> tuple[Relation, Node | None]:
    parent, words = link.parent, prompt.words
    if link.forgotten:
        return "edit" if _resembles_the_opening(prompt, link.forgotten) else "restart", link.forgotten
    if not link.siblings:
        is_switch = parent and latest and _is_skipped(latest, parent, prompt)
        return ("switch", latest) if is_switch else ("next" if parent else "opening", None)
    answered, asked = answered_siblings(prompt, link), prompt.keys[-max(len(link.change.added), 1) :]
    twin = next((node for node in link.siblings if node.sent[-len(asked) :] == asked), None)
    if twin and (not twin.is_ok or prompt.call.retry_count):
        return "retry", None
    for node in answered if parent and prompt.call.outcome == "ok" else ():
        if node.started < prompt.ended and prompt.started < node.ended and not prompt.asks_as(node):
            return "race", node
    if twin or parent is None:
        return "regeneration" if twin else "opening", None
    if not any(node.is_ok for node in link.siblings):
        return "retry", None
    worded = [node for node in answered if node.words]
    is_edit = any(max(len(words), len(n.words)) <= _TERSE or are_alike(words, n.words) for n in worded)
    if is_edit or not (worded and words and latest):
        return "edit", None
    skipped = latest if latest.questions > parent.questions else worded[0]
    is_near = skipped.questions - parent.questions <= _FURTHEST_LOST
    return ("lost turn", skipped) if is_near else ("edit", None)


def _resembles_the_opening(prompt: Prompt, last: Node) -> bool:
    """As an edit of the first message would. A template makes all openings alike, so not for ever."""
    if not (prompt.words and last.opening_words):
        return not last.lapses and prompt.call.tier != "full"
    return last.lapses < HABIT and are_alike(prompt.words, last.opening_words, _SAME_OPENING)


def _is_skipped(latest: Node, parent: Node, prompt: Prompt) -> bool:
    """Whether it came after the parent, and is neither that turn over again nor in the request."""
    if latest.id <= parent.id or latest.started < parent.ended or not latest.is_ok:
        return False
    is_held = any(key in prompt.keys for key in latest.reply)
    return latest.sent[-1:] != parent.sent[-1:] and is_same_job(prompt, latest) and not is_held


def _is_one_users(prompt: Prompt, link: Link, lapses: int) -> bool:
    """With no id, strangers who were given one cached answer look like forks of one conversation."""
    if prompt.named or prompt.call.user_id:
        return True
    if not link.siblings:
        return lapses > 0
    return len(link.siblings) == 1 and link.parent is not None and link.parent.questions > 1
