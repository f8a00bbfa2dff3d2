"""Feeding a candidate its own earlier replies, for as long as the recorded tool results still apply. Pure."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b

from tapeduck.replay.diff.structure import tool_call_changes
from tapeduck.replay.diff.verdict import spoken
from tapeduck.replay.draft import Draft, Item, Skip
from tapeduck.wire.messages import meaning_hash, role_of
from tapeduck.wire.reply import Reply

_OTHER_TOOLS = "its conversation had diverged: no recorded tool result fits the candidate's own calls"
_NO_REPLY = "its conversation had diverged: the candidate gave no reply to an earlier turn"


class Chain:
    """One candidate's way through one conversation, whose calls come in order."""

    def __init__(self, ignore: Sequence[str] = ()) -> None:
        self._ignore = ignore
        # By a recorded reply's hash: with the questions that led to it, and alone for a windowed history.
        self._own: dict[tuple[bytes | None, str], str | Skip | None] = {}

    def continued(self, draft: Draft) -> Draft:
        """The request with the candidate's words in place of the recorded replies. Raises Skip."""
        items = []
        for item, questions in _with_questions(draft.items):
            own = self._recall(questions, meaning_hash(item)) if role_of(item) == "assistant" else None
            if isinstance(own, Skip):
                raise Skip(str(own))
            if own is None:
                items.append(item)
            elif own or item.get("tool_calls"):
                # The recorded tool calls stay, since the recorded results answer to their ids.
                items.append(item | {"content": own or None})
        return draft.adjusted(draft.with_items(items), "earlier replies are the candidate's own")

    def remember(self, asked: Draft, recorded: Reply, new: Reply | None) -> None:
        """`asked` is the recorded request, and `new` is None if the candidate did not answer it."""
        *_, (_, questions) = _with_questions([*asked.items, {"role": "assistant"}])
        said = spoken(new.text, new.refusal) if new else ""
        stop = None
        if new is None or not (said or new.tool_calls):
            stop = Skip(_NO_REPLY)
        elif tool_call_changes(recorded.tool_calls, new.tool_calls, self._ignore):
            stop = Skip(_OTHER_TOOLS)
        for item in recorded.items if asked.endpoint == "responses" else recorded.items[:1]:
            own = stop or (said if "role" in item else None)
            said = "" if "role" in item else said
            reply_hash = meaning_hash(item)
            self._own[questions, reply_hash] = self._own[None, reply_hash] = own

    def _recall(self, questions: bytes, reply_hash: str) -> str | Skip | None:
        return self._own.get((questions, reply_hash), self._own.get((None, reply_hash)))


def _with_questions(items: list[Item]) -> Iterator[tuple[Item, bytes]]:
    """Each item, with a digest of what users and tools said before it. It tells one "Done." from another."""
    digest = blake2b(digest_size=16)
    for item in items:
        yield item, digest.digest()
        if role_of(item) in ("user", "tool"):
            digest.update(meaning_hash(item).encode())
