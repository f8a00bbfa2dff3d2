"""A call's whole history, with what its app's own window had dropped put back from earlier calls. Pure."""

from dataclasses import dataclass

from tapeduck.replay.draft import split_instructions
from tapeduck.wire.meaning import meaning_hash
from tapeduck.wire.message import Message


@dataclass(frozen=True)
class Lineage:
    instructions: list[Message]
    turns: list[Message]
    hashes: list[str]
    """Of `turns`."""
    restored: bool = False

    def followed_by(self, reply: list[Message]) -> "Lineage":
        return Lineage(self.instructions, self.turns + reply, self.hashes + _hashes(reply))


def whole_history(messages: list[Message], parent: Lineage | None) -> Lineage:
    """`messages` are a request's, and `parent` is its parent's whole history and reply."""
    instructions, turns = split_instructions(messages)
    own = Lineage(instructions, turns, _hashes(turns))
    if parent is None:
        return own
    parent_end, own_end, shared = _overlap(parent.hashes, own.hashes)
    if not shared and any(message.speaker == "assistant" for message in turns):
        return own  # the app rewrote its history beyond recognition
    if shared == parent_end or (shared and own_end > parent_end):
        return own
    dropped, start = parent_end - shared, own_end - shared
    if not _is_missing(parent.hashes[:dropped], own.hashes[:start]):
        return own
    # System messages that the first call did not have are the app's summary of what is now put back.
    return Lineage(
        instructions[: len(parent.instructions)],
        parent.turns[:dropped] + turns[start:],
        parent.hashes[:dropped] + own.hashes[start:],
        restored=True,
    )


def _overlap(parent: list[str], own: list[str]) -> tuple[int, int, int]:
    """Where the latest run of messages that both have ends in each, and its length."""
    # The parent's reply may be missing here (a regeneration) or altered, so a few endings are tried.
    for parent_end in range(len(parent), max(len(parent) - 4, 0), -1):
        ends = [index + 1 for index, known in enumerate(own) if known == parent[parent_end - 1]]
        runs = [(_shared_ending(parent[:parent_end], own[:end]), -end) for end in ends]
        if runs:
            shared, end = max(runs)
            if parent_end == len(parent) or -end < len(own) or shared > 1:
                return parent_end, -end, shared
    return len(parent), 0, 0


def _shared_ending(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(first), len(second)))


def _is_missing(earlier: list[str], own: list[str]) -> bool:
    """As many messages as before, but other ones, are an edit. A lone one may be a summary of several."""
    return len(earlier) > len(own)


def _hashes(messages: list[Message]) -> list[str]:
    return list(map(meaning_hash, messages))
