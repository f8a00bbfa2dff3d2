"""Finding the call that a request continues.

Nearly every request extends a call that has no child yet, and one look-up of its last messages finds
that. The others are matched against the calls that first said their messages. A request that names no
conversation needs evidence, since strangers say the same things.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tapeduck.diagnose.link import marks
from tapeduck.diagnose.link.align import Alignment, compare
from tapeduck.diagnose.link.echoes import spelled_out, with_filled_defaults
from tapeduck.diagnose.link.evidence import ENOUGH, SURE, weigh
from tapeduck.diagnose.link.index import CANDIDATES, Index
from tapeduck.diagnose.link.node import ASSISTANT, UNSAID, Key, Node, Role, telling
from tapeduck.diagnose.link.prompt import Prompt, client_thread, names_a_summary
from tapeduck.wire.jsontext import as_text
from tapeduck.wire.meaning import RESULT, USER

_LATE_PROBES, _EARLY_PROBES = 8, 3
_SUMMARY_MESSAGES, _SUMMARY_PASSAGES = 4, 24
_RETRY_MS = 10 * 60 * 1000


class Link(Struct, frozen=True, gc=False):
    parent: Node | None
    change: Alignment
    conversation: str | None
    """None for a new one that has no name yet."""
    siblings: Sequence[Node] = ()
    """Earlier calls with the same parent, latest first."""
    is_sure: bool = True
    """False where the parent might belong to someone else who said the same."""
    forgotten: Node | None = None
    """The conversation's last turn, where the request shares nothing with it."""
    borrowed: Node | None = None
    """The previous response, where that is in another conversation."""
    caller: Node | None = None
    """The turn that it serves, if a side job or a sub-agent begins a run with it."""
    thread: str = ""
    last_run: Node | None = None
    """The call with which its side job began the run before."""
    role: Role = "main"
    is_aside: bool = False


class Linker:
    def __init__(self, prompt: Prompt, index: Index) -> None:
        self._prompt, self._index = prompt, index

    def find(self) -> Link:
        prompt, index = self._prompt, self._index
        if prompt.is_chained:
            return self._follow_chain()
        # A call that failed has used up its parent, but a stranger who opened alike may still be waiting.
        is_common = not prompt.named and prompt.closed <= marks.TIP_LENGTH
        first, second = (self._retry, self._extension) if is_common else (self._extension, self._retry)
        if link := first() or second():
            return link
        last = prompt.quoted if prompt.pasted else spelled_out(prompt, index)
        link = self._under(last, last.conversation) if last else self._search() or self._afresh()
        parent = link.parent and with_filled_defaults(link.parent, prompt, link.change, index)
        return self._under(parent, link.conversation, is_sure=link.is_sure) if parent else link

    def as_stored(self) -> Link:
        """The link that the call has, which is nearly always the one that is found again."""
        prompt, found = self._prompt, self.find()
        home, parent_id = prompt.call.conversation_id, prompt.call.parent_call_id
        if parent_id == (found.parent and found.parent.call_id) and found.conversation in (home, None):
            return replace(found, conversation=home)
        parent = self._index.find(home, parent_id)
        is_sure = bool(prompt.named) or prompt.is_chained or (parent is not None and len(parent.said) > 2)
        return self._under(parent, home, is_sure=is_sure)

    def _under(self, parent: Node | None, home: str | None, *, is_sure: bool = True) -> Link:
        siblings = self._index.children(parent, home) if home else ()
        return Link(parent, compare(parent, self._prompt), home, siblings, is_sure)

    def _beside(self, sibling: Node) -> Link:
        return self._under(self._index.parent(sibling), sibling.conversation)

    def _follow_chain(self) -> Link:
        named, found = self._prompt.named, self._index.marked(marks.mark_of(self._prompt.held_as or ""), 1)
        parent = next((node for node in found if named in (None, node.conversation) or node.inferred), None)
        link = self._under(parent, named or (parent.conversation if parent else None))
        return replace(link, borrowed=found[0]) if found and parent is None else link

    def _retry(self) -> Link | None:
        """Another try at a question that failed is the same turn."""
        prompt, index = self._prompt, self._index
        mark, stop = marks.failure_mark(prompt), prompt.closed + 1
        for node in index.marked(mark):
            is_alike = prompt.since(node) < _RETRY_MS and node.setup.is_like(prompt.setup)
            if node.sent[:stop] == prompt.keys[:stop] and (prompt.named or node.parent or is_alike):
                if prompt.call.purpose is None:
                    index.marks.remove(mark, node.id)
                return self._beside(node)
        if prompt.call.retry_count and prompt.keys and not prompt.named:
            # The first try succeeded, but its answer never reached the app.
            for node in index.marked(marks.message_mark(prompt.keys[-1])):
                if _is_twin(node, prompt) and prompt.since(node) < _RETRY_MS and not index.child(node):
                    return self._beside(node)
        return None

    def _extension(self) -> Link | None:
        prompt, named = self._prompt, self._prompt.named
        if not prompt.closed:
            return None
        mark = marks.tip_mark(named, prompt.call.user_id, prompt.keys[: prompt.closed])
        tips = self._index.marked(mark, 1 if named else CANDIDATES) or self._callers()
        fitting = []
        for node in tips:
            change = compare(node, prompt)
            fits = change.is_echoed and (named or not any(gap.new for gap in change.gaps[:-1]))
            if fits and (prompt.call.purpose or not node.has_purpose):
                fitting.append(Link(node, change, node.conversation))
        if len(fitting) < 2:
            return next(iter(fitting), None)
        return replace(max(fitting, key=lambda link: _tip_rank(link, prompt)), is_sure=False)

    def _callers(self) -> list[Node]:
        """A very short history may hold nothing but a tool call that strangers make too."""
        prompt, at = self._prompt, self._prompt.closed - 1
        made = prompt.messages[at].tool_call_ids
        if prompt.named or not made or prompt.closed >= marks.TIP_LENGTH:
            return []
        found = self._index.marked(marks.tool_call_mark(prompt.keys[at], made[-1]))
        return [node for node in found if prompt.may_be_user_of(node) and not self._index.child(node)]

    def _search(self) -> Link | None:
        prompt, index, named = self._prompt, self._index, self._prompt.named
        homes, candidates = self._candidates()
        ranked: list[tuple[bool, float, int]] = []
        for nodes in candidates:
            twins = (node for node in nodes if _is_twin(node, prompt) and (named or node.parent))
            if twin := next(twins, None):
                return self._beside(twin)
            if fit := _best_fit(nodes, prompt):
                node, change = fit
                if named and not change.is_echoed and index.child(node):
                    # Only the start is left, as under a window that pins it.
                    node = max(nodes, key=lambda other: (other.is_ok, other.id))
                weight = SURE if named else weigh(node, change, prompt, homes, bool(index.child(node)))
                if weight >= (ENOUGH if prompt.may_be_user_of(node) else SURE):
                    ranked.append((prompt.may_be_user_of(node), weight, node.id))
        if not ranked:
            return None
        _, weight, number = max(ranked)
        return self._under(index.node(number), index.node(number).conversation, is_sure=weight >= SURE)

    def _candidates(self) -> tuple[dict[Key, int], list[list[Node]]]:
        """How many conversations have said each probed message, and the likely calls of each conversation."""
        prompt, index, named = self._prompt, self._index, self._prompt.named
        past = prompt.keys[:-1] if prompt.is_question else prompt.keys
        keys = [key for key in past if key.voice == USER or key.voice in ASSISTANT]
        homes: dict[Key, int] = {}
        numbers: set[int] = set()
        for key in dict.fromkeys([*reversed(keys[-_LATE_PROBES:]), *keys[:_EARLY_PROBES]]):
            sayers = list(map(index.outline, index.marks.latest(marks.message_mark(key), CANDIDATES)))
            homes[key] = len({node.conversation for node in sayers})
            if named or homes[key] <= 2 or len(homes) <= 2:
                numbers.update(node.id for node in sayers if named in (None, node.conversation))
        groups: dict[str | None, dict[int, Node]] = defaultdict(dict, {named: {}} if named else {})
        for node in map(index.node, sorted(numbers)):
            if _is_open_to(node, prompt):
                groups[node.conversation][node.id] = node
        for conversation, nodes in groups.items():
            latest = [node for node in index.latest(conversation) if _is_open_to(node, prompt)]
            nodes |= {node.id: node for node in [*latest, *self._edited(latest)]}
        return homes, [list(nodes.values()) for nodes in groups.values()]

    def _edited(self, latest: Sequence[Node]) -> list[Node]:
        """The call at which an edit far back leaves its branch, however common the messages there are."""
        past = self._prompt.keys[: self._prompt.closed]
        if not (latest and past and latest[0].said[: len(past)] == past):
            return []
        return next(([node] for node in self._index.ancestry(latest[0]) if len(node.said) < len(past)), [])

    def _afresh(self) -> Link:
        """No message ties the request to a call: it is an opening, or all before it became a summary."""
        prompt, setup, named = self._prompt, self._prompt.setup, self._prompt.named
        if last := self._summarised():
            return self._under(last, last.conversation)
        declares_a_summary = prompt.window.summarises or "summary_call_id" in prompt.assembly
        for age, last in enumerate(self._index.turns(named)):
            has_summary = declares_a_summary or prompt.compaction
            is_refilled = age == 0 and not has_summary and _fills_the_template(prompt, last)
            has_prompt = is_refilled or setup.has_prompt_of(last.setup)
            is_same_agent = setup.has_options_of(last.setup) and (has_prompt or has_summary)
            if last.is_ok and is_same_agent and last.ended <= prompt.started:
                if has_prompt and _is_bare(prompt, last) and prompt.window.branching:
                    return Link(None, compare(None, prompt), named, forgotten=last)
                return self._under(last, named)
        return self._under(None, named)

    def _summarised(self) -> Node | None:
        """The last turn of the conversation whose summary the request holds."""
        prompt, index = self._prompt, self._index
        for mark in sorted(index.marks.in_use(_summary_marks(prompt))):
            for writer in index.marked(mark):
                if not writer.is_side or prompt.named not in (None, writer.conversation):
                    continue
                last = next((node for node in index.turns(writer.conversation) if node.is_ok), None)
                # Once a turn has followed the summary, another request with it is a recollection.
                if last is None or last.id > writer.id or not prompt.may_be_user_of(last):
                    continue
                has_read = writer.has_purpose or any(key.voice in ASSISTANT for key in writer.given)
                is_writer = writer.setup.is_like(prompt.setup) and not last.setup.is_like(prompt.setup)
                if has_read and not is_writer and last.setup.has_options_of(prompt.setup):
                    return last
        return None


def _summary_marks(prompt: Prompt) -> list[int]:
    """Those of the side calls whose reply an opening request may hold."""
    early = prompt.call.messages[:-1][:_SUMMARY_MESSAGES] if prompt.closed <= _SUMMARY_MESSAGES else ()
    found = [marks.replied_mark(one) for m in early for one in telling(m.fingerprints)][-_SUMMARY_PASSAGES:]
    if call_id := as_text(prompt.assembly.get("summary_call_id")):
        found.append(marks.mark_of(call_id))
    if compaction := prompt.compaction:
        found.append(marks.message_mark(compaction.hash))
    return found


def _is_bare(prompt: Prompt, last: Node) -> bool:
    """Whether the request looks like the opening of `last`, with another question and no summary."""
    is_short = len(prompt.keys) <= last.preamble + 1 and len(prompt.setup.system) <= len(last.setup.system)
    return is_short and not prompt.compaction and prompt.last_voice != RESULT


def _fills_the_template(prompt: Prompt, last: Node) -> bool:
    """Whether the system prompt opens like the last one, with other context in it that is no summary."""
    opens_alike = bool(prompt.setup.system and last.setup.system) and prompt.lead == last.lead
    return opens_alike and not (prompt.asks_as(last) or names_a_summary(prompt.call.messages[:1]))


def _is_open_to(node: Node, prompt: Prompt) -> bool:
    """Another job that is only sent a side call's reply, such as a summary, does not continue it."""
    if not node.is_side or node.is_aside:
        return not node.is_aside
    is_own = node.setup.has_prompt_of(prompt.setup) or node.lead == prompt.lead
    return is_own or any(key in prompt.keys[:-1] for key in node.sent[-1:])


def _is_twin(node: Node, prompt: Prompt) -> bool:
    return node.sent == prompt.keys and prompt.may_be_user_of(node) and _is_open_to(node, prompt)


def _tip_rank(link: Link, prompt: Prompt) -> tuple[bool, ...]:
    node = link.parent
    assert node
    is_own, has_ended = client_thread(node.thread) == prompt.client_thread, node.ended <= prompt.started
    has_prompt, has_model = node.setup.system == prompt.setup.system, node.setup.model == prompt.call.model
    return is_own, link.change.is_extension, has_prompt, has_ended, has_model


def _best_fit(nodes: Iterable[Node], prompt: Prompt) -> tuple[Node, Alignment] | None:
    """The call that accounts for most of the request, with the fewest oddities."""
    wanted, ending = Counter(prompt.keys), [key.words for key in prompt.keys[-2:]]
    bounds = [(sum(map(wanted.__getitem__, wanted.keys() & _heard(node))), node.id, node) for node in nodes]
    best: tuple[tuple[int, bool, int, bool], Node, Alignment] | None = None
    for bound, _, node in sorted(bounds, reverse=True):
        if bound == 0 or (best and bound < best[0][0]):
            break
        change = compare(node, prompt)
        if change.is_echoed or _goes_on_without_the_reply(node, change, prompt):
            oddities = len(change.moved) + sum(len(gap.lost) for gap in change.gaps)
            known = len(prompt.keys) - sum(len(gap.new) for gap in change.gaps)
            # The other agents of a group chat are sent the reply as a user's message.
            has_reply = change.is_echoed or any(key.words in ending for key in node.reply)
            rank = (known, has_reply, -oddities, node.setup.is_like(prompt.setup))
            if best is None or rank > best[0]:
                best = rank, node, change
    return best and best[1:]


def _heard(node: Node) -> list[Key]:
    unsaid = () if node.places is None else node.sent
    return [*node.said, *unsaid, *(key for form in node.replies for key in form)]


def _goes_on_without_the_reply(node: Node, change: Alignment, prompt: Prompt) -> bool:
    asked = node.sent_places[-1] if node.sent else UNSAID
    if not change.added or asked == UNSAID or asked not in change.places:
        return False
    following = prompt.keys[change.added[0]]
    return following != node.sent[-1] and (node.is_ok or following.voice in ASSISTANT)
