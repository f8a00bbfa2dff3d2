"""What became of the history between a call's parent and the call. Everything else only reads this."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct

from tapeduck.diagnose.link.align import Gap, is_beside_a_question
from tapeduck.diagnose.link.forks import Fork, fork_of
from tapeduck.diagnose.link.index import Index
from tapeduck.diagnose.link.linker import Link
from tapeduck.diagnose.link.node import ASSISTANT, SUMMARY_CHARS, UNSAID, Key, Node, key_of
from tapeduck.diagnose.link.origins import Origin, trace
from tapeduck.diagnose.link.prompt import Prompt, names_a_summary
from tapeduck.wire.meaning import REPLY, SYSTEM, USER

PINNED = 2
"""A window may keep this many opening messages, and cut after them."""


class HistorySummary(Struct, frozen=True, gc=False):
    positions: Sequence[int]
    """Of the request's messages that hold it."""
    writer: Node | None
    side_calls: Sequence[Node]
    """All that may have summarised something, latest first."""


class Transition(Struct, frozen=True, gc=False):
    """What was kept, added and moved is in the link's `change`."""

    fork: Fork
    origins: Mapping[int, Origin] = {}
    """For each message that was taken from elsewhere, by its index in the history."""
    losses: Sequence[tuple[Gap, list[int]]] = ()
    """At each gap, the places in `Alignment.said` of the messages that have no other in their stead."""
    summarised: Sequence[Gap] = ()
    """Those for which the app's summary or the provider's stands. What the others lost was dropped."""
    summary: HistorySummary | None = None

    def taken(self, *kinds: str) -> dict[int, Origin]:
        return {at: origin for at, origin in sorted(self.origins.items()) if origin.kind in kinds}


def transition_of(prompt: Prompt, link: Link, index: Index) -> Transition:
    if link.is_aside:
        return Transition(Fork("side"))  # it may take what it likes of the history that it borrows
    fork, origins, parent = fork_of(prompt, link, index), trace(prompt, link, index), link.parent
    gaps = [gap for gap in link.change.gaps if gap.lost]
    if parent is None or not (gaps or parent.is_summarised):
        return Transition(fork, origins)
    if link.change.is_extension and prompt.setup.system == parent.setup.system:
        return Transition(fork, origins)
    reader = _SummaryReader(prompt, link, parent, origins, index)
    summarised = [gap for gap in gaps if reader.is_compacted(gap) or reader.is_summarised(gap)]
    losses = [(gap, gap.lost if gap in summarised else _unreplaced(prompt, link, gap)) for gap in gaps]
    has_summary = summarised or (parent.is_summarised and reader.is_renewed())
    summary = reader.summary(summarised) if has_summary else None
    return Transition(fork, origins, [loss for loss in losses if loss[1]], summarised, summary)


class _SummaryReader:
    """Tells a summary from a loss, and from the retrieved context that many apps put in a prompt."""

    def __init__(
        self, prompt: Prompt, link: Link, parent: Node, origins: Mapping[int, Origin], index: Index
    ) -> None:
        self._prompt, self._link, self._parent, self._origins = prompt, link, parent, origins
        self._side_calls = [node for node in index.side_calls(link.conversation) if node.given]
        self._keys, self._compaction = [key_of(m.hash) for m in prompt.call.messages], prompt.compaction
        if self._compaction and key_of(self._compaction.hash) == parent.compaction:
            self._compaction = None
        self._writer, self._quoting = self._find_writer()

    def is_compacted(self, gap: Gap) -> bool:
        if self._compaction is None:
            return False
        at = self._prompt.call.messages.index(self._compaction)
        return not gap.at or self._prompt.position(gap.at - 1) <= at

    def is_summarised(self, gap: Gap) -> bool:
        prompt, parent = self._prompt, self._parent
        if prompt.pasted:
            return prompt.window.summarises or self._writer is not None
        if self._stand_ins(gap) and len(gap.lost) > (1 if gap.lead == 0 else len(gap.new)):
            return True
        if gap.lead > PINNED or (gap.lead and len(gap.lost) < 2):
            return False
        if prompt.assembly.get("summary_call_id") or self._was_read_by_the_writer(gap):
            return True
        if set(prompt.setup.system) <= set(parent.setup.system):
            return False
        return self._has_room_in_the_prompt() or prompt.window.summarises or parent.is_summarised

    def is_renewed(self) -> bool:
        """Whether a side call has written another summary since the parent."""
        return self._writer is not None and self._writer.id > self._parent.id

    def summary(self, gaps: Sequence[Gap]) -> HistorySummary:
        prompt, writer = self._prompt, self._writer
        if compaction := self._compaction:
            made = (node for node in self._side_calls if node.compaction == key_of(compaction.hash))
            return HistorySummary([prompt.call.messages.index(compaction)], next(made, self._parent), ())
        stand_ins = [prompt.position(at) for gap in gaps for at in self._stand_ins(gap)]
        old = self._parent.setup.system
        prompts = [at for at, key in enumerate(self._keys) if key.voice == SYSTEM and key not in old]
        return HistorySummary(sorted({*self._quoting, *stand_ins}) or prompts, writer, self._side_calls)

    def _find_writer(self) -> tuple[Node | None, list[int]]:
        """The latest side call whose reply the request holds, outside what was said, and where."""
        if not self._side_calls:
            return None, []
        prompt, change, keys = self._prompt, self._link.change, self._keys
        own = {prompt.keys[at] for at, place in enumerate(change.places) if place != UNSAID}
        old = {*self._parent.setup.system, *self._parent.sent}
        texts = {at: m.fingerprints for at, m in enumerate(prompt.call.messages) if keys[at] not in own}
        for node in self._side_calls:
            told = [at for at, text in texts.items() if not set(node.told).isdisjoint(text)]
            # A short reply, such as a guardrail's "safe", stands in old messages by chance.
            whole = [at for at in texts if keys[at] not in old and node.quotable.places_in(texts[at])]
            if told or whole:
                return node, told + whole
        return None, []

    def _was_read_by_the_writer(self, gap: Gap) -> bool:
        """Then even a summary that has not changed stands for them."""
        thread = self._writer.thread if self._writer else None
        given = {key for node in self._side_calls if node.thread == thread for key in node.given}
        replies = {key for place in gap.lost if (key := self._link.change.said[place]).voice == REPLY}
        return bool(replies) and replies <= given

    def _stand_ins(self, gap: Gap) -> list[int]:
        keys = self._prompt.keys
        new = [at for at in gap.new if at < len(keys) - 1 and keys[at].voice in (USER, REPLY)]
        return [at for at in new if at not in self._origins or self._origins[at].kind != "copy"]

    def _has_room_in_the_prompt(self) -> bool:
        """A prompt that varies anyway must far outgrow the earlier ones, or name a summary."""
        prompt, parent = self._prompt, self._parent
        size, sizes = prompt.setup.system_chars, parent.prompt_sizes
        if len(prompt.setup.system) > len(parent.setup.system):
            return True
        if not parent.has_varying_prompt:
            return size > parent.setup.system_chars + SUMMARY_CHARS
        return size > 2 * max(sizes) - min(sizes) or names_a_summary(prompt.system_messages)


def _unreplaced(prompt: Prompt, link: Link, gap: Gap) -> list[int]:
    """The lost messages, less those that have another in their place, or were sent in another role."""
    change = link.change
    is_end = gap is change.gaps[-1]
    others = Counter(_side(prompt.keys[at]) for at in gap.new if not is_end or at < prompt.closed)
    recast = {key.words for key in (*(prompt.keys[at] for at in gap.new if not is_end), *prompt.setup.system)}
    recast |= {prompt.keys[at].words for at in gap.new[:-1]}
    lost = []
    for place in gap.lost:
        key = change.said[place]
        is_moved_context = is_beside_a_question(change.said, place) and key in prompt.keys
        if others[_side(key)] > 0:
            others[_side(key)] -= 1
        elif key.words not in recast and not is_moved_context:
            lost.append(place)
    return lost


def _side(key: Key) -> str:
    return REPLY if key.voice in ASSISTANT else key.voice
