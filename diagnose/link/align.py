"""How a request differs from the request and reply that it continues. Pure, and over keys alone."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher

from msgspec import Struct

from tapeduck.diagnose.link.node import UNSAID, Keys, Node, voice_at
from tapeduck.diagnose.link.prompt import Prompt, has_references
from tapeduck.wire.meaning import RESULT, USER

Block = tuple[int, int, int]
"""A stretch that two lists share: where it starts in each, and its length."""

_LONGEST_SEARCH = 4_000_000


class Gap(Struct, frozen=True, gc=False):
    """A spot at which the two differ."""

    lost: list[int]
    """Places in `Alignment.said`."""
    new: list[int]
    """Indexes in the request's history."""
    at: int
    """The index at which it starts."""
    lead: int
    """How many of the conversation's own messages stand before it."""


class Alignment(Struct, frozen=True, gc=False):
    said: Keys
    """All that was said on the branch, the parent's reply included."""
    before: Keys
    """The parent's request and reply."""
    places: Sequence[int]
    """For each message of the request, its place in `said`, or UNSAID. It may stop short of the new ones."""
    gaps: Sequence[Gap]
    """The last one is always the end of the request, where the new messages are."""
    moved: Sequence[int] = ()
    is_echoed: bool = True
    """Whether the request holds the parent's reply."""
    is_extension: bool = False
    """Whether it only adds to the end."""

    @property
    def added(self) -> list[int]:
        return self.gaps[-1].new


def compare(parent: Node | None, prompt: Prompt) -> Alignment:
    keys, is_chained = prompt.keys, prompt.is_chained
    if parent is None:
        return Alignment((), (), (), [Gap([], list(range(len(keys))), 0, 0)], is_extension=True)
    reply = parent.reply if is_chained else _echo(parent, prompt)
    said = parent.said + reply
    before = said if parent.places is None else parent.sent + reply
    places: Sequence[int] = range(len(said))
    if parent.places is not None:
        places = (*parent.places, *range(len(parent.said), len(said)))
    if is_chained or keys[: len(before)] == before:
        start = 0 if is_chained else len(before)
        end = Gap([], list(range(start, len(keys))), start, len(before))
        return Alignment(said, before, places, [end], is_echoed=bool(reply), is_extension=True)
    return _differences(parent, prompt, said, before, places)


def shared_blocks(old: Sequence[str], new: Sequence[str], *, may_slide: bool = True) -> list[Block]:
    """The stretches that the lists share, in order. Their starts are matched first, then the end of `old`."""
    head = common_start(old, new)
    if may_slide and 0 < head < len(old):
        # A window may have slid from one "yes" to the next.
        end, tail = _end_of(old, new, 0)
        if end == tail > head:
            return [(len(old) - tail, 0, tail)]
    end, tail = _end_of(old, new, head)
    old_stop, new_stop = len(old) - tail, (end - tail if tail else len(new))
    middle: list[Block] = []
    if head < old_stop and head < new_stop:
        is_long = (old_stop - head) * (new_stop - head) > _LONGEST_SEARCH
        matcher = SequenceMatcher(None, old[head:old_stop], new[head:new_stop], autojunk=is_long)
        middle = [(head + a, head + b, size) for a, b, size in matcher.get_matching_blocks()]
    return [block for block in [(0, 0, head), *middle, (old_stop, new_stop, tail)] if block[2]]


def common_start(old: Sequence[str], new: Sequence[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(old), len(new)))


def is_beside_a_question(said: Keys, place: int) -> bool:
    """Whether a user message stands beside the real question, as context and reminders do."""
    is_beside = voice_at(said, place - 1) in (USER, RESULT) or voice_at(said, place + 1) == USER
    return said[place].voice == USER and is_beside


def _echo(parent: Node, prompt: Prompt) -> Keys:
    """The form in which the request holds the parent's reply, else the one in which it should."""
    may_lack = parent.is_vague or has_references(prompt.call)
    if len(parent.replies) > 1 or may_lack:
        # Where the parent's request is intact, its reply can only come after it.
        start = len(parent.sent) if prompt.keys[: len(parent.sent)] == parent.sent else 0
        for form in parent.replies:
            if all(key in prompt.keys[start:] for key in form):
                return form
    return () if may_lack else parent.reply


def _end_of(old: Sequence[str], new: Sequence[str], head: int) -> tuple[int, int]:
    """Where in `new` the longest ending of `old` stops, and its length. Neither reaches into the head."""
    best = (0, 0)
    if head == len(old):
        return best
    last = old[-1]
    for end in [at + 1 for at in range(len(new) - 1, head - 1, -1) if new[at] == last]:
        most = min(end, len(old)) - head
        if most < best[1]:
            break
        is_all = old[len(old) - most :] == new[end - most : end]
        size = most if is_all else next(n for n in range(most) if old[-1 - n] != new[end - 1 - n])
        best = (end, size) if size >= best[1] else best
    return best


def _differences(parent: Node, prompt: Prompt, said: Keys, before: Keys, known: Sequence[int]) -> Alignment:
    keys, preamble = prompt.keys, parent.preamble
    places = [UNSAID] * len(keys)
    spots: list[tuple[range, range, int]] = []
    old_at = new_at = lead = 0
    blocks = shared_blocks(before, keys, may_slide=UNSAID not in known)  # else a copy may have been taken out
    for old, new, size in [*blocks, (len(before), len(keys), 0)]:
        if old > old_at or new > new_at or not size:
            spots.append((range(old_at, old), range(new_at, new), lead))
        places[new : new + size] = known[old : old + size]
        lead += len([place for place in known[old : old + min(size, preamble + 8)] if place >= preamble])
        old_at, new_at = old + size, new + size

    missing = [at for lost, _, _ in spots for at in lost]
    unplaced = [at for _, new, _ in spots for at in new]
    movable = [at for at in missing if known[at] == UNSAID or not is_beside_a_question(said, known[at])]
    found = _moves(prompt, before, movable, unplaced, len(before) - len(parent.sent))
    for index, at in found.items():
        places[index] = known[at]
    settled = found.keys() | _restore(prompt, said, known, places, [i for i in unplaced if i not in found])
    gone = set(missing) - set(found.values())
    gaps = []
    for old_spot, new_spot, lead in spots:
        lost = [known[at] for at in old_spot if at in gone and known[at] != UNSAID]
        gaps.append(Gap(lost, [index for index in new_spot if index not in settled], new_spot.start, lead))
    is_echoed = any(at not in gone for at in range(len(parent.sent), len(before)))
    return Alignment(said, before, places, gaps, moved=list(found), is_echoed=is_echoed)


def _moves(
    prompt: Prompt, before: Keys, movable: list[int], unplaced: list[int], replied: int
) -> dict[int, int]:
    """Pairs messages that left one spot with those that turned up in another."""
    waiting = defaultdict(list)
    for at in reversed(movable):
        waiting[before[at]].append(at)
    # Where the history shrank, a last "yes" is a new one, and not the old one that fell out.
    stop = prompt.answered
    if len(prompt.keys) > len(before):
        # So are the results of the last reply's calls, however common they are.
        calls = sum(len(m.tool_call_ids) for m in prompt.messages[: prompt.closed][-max(replied, 1) :])
        stop = max(stop, len(prompt.keys) - calls)
    return {i: waiting[prompt.keys[i]].pop() for i in unplaced if i < stop and waiting.get(prompt.keys[i])}


def _restore(prompt: Prompt, said: Keys, known: Sequence[int], places: list[int], new: list[int]) -> set[int]:
    """Places the messages that the parent had left out and that are now back."""
    new = [index for index in new if index < prompt.answered]
    if not new:
        return set()
    wanted, taken = {prompt.keys[index] for index in new}, set(known)
    absent = defaultdict(list)
    for place in [place for place, key in enumerate(said) if key in wanted and place not in taken]:
        absent[said[place]].append(place)
    restored, ceiling, pending = set(), len(said), set(new)
    for index in reversed(range(len(places))):
        if index in pending and (options := absent.get(prompt.keys[index])):
            places[index] = max((place for place in options if place < ceiling), default=options[0])
            options.remove(places[index])
            restored.add(index)
        ceiling = ceiling if places[index] == UNSAID else places[index]
    return restored
