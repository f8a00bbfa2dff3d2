"""Whether an app kept a fact in front of its model: what `assert_remembers` and `why --test` rest on.

A fact is *said* in the first call of the main thread that holds it. Each later request must hold it too.
The message with which the user says it, or says it again, shows nothing about the app's memory. So only a
later turn that has the fact from somewhere else is evidence, and without evidence the answer is no.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from tapeduck.diagnose.explain.tree import build_tree
from tapeduck.diagnose.explain.why import fact_pattern, holds, users_turns
from tapeduck.diagnose.link.prompt import read_prompt
from tapeduck.diagnose.offline import linked_calls, review_calls
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.proxy.playback.turns import UserTurn, question_at, without_retried
from tapeduck.store.records import Call
from tapeduck.wire.blocks import message_text
from tapeduck.wire.meaning import SYSTEM, USER
from tapeduck.wire.message import strip_thinking
from tapeduck.wire.stored import StoredMessage, restore

_SHOWN_CALLS = 10
_SHOWN_CHARS = 60


class Recall(NamedTuple):
    verdict: Literal["kept", "lost", "no_evidence"]
    problem: str | None = None


class Fact:
    """It is found in any case and spacing, and only whole: J-123 is not in J-1234."""

    def __init__(self, text: str) -> None:
        self._pattern = fact_pattern([text])

    def is_in(self, *texts: str | None) -> bool:
        return any(holds(text, self._pattern) for text in texts)

    def is_in_messages(self, call: Call, messages: Iterable[StoredMessage] | None = None) -> bool:
        """In these of its messages, else in any. They are read as `why` reads them."""
        messages = call.messages if messages is None else messages
        return any(self.is_in(message_text(restore(call.protocol, message))) for message in messages)

    def is_in_reply(self, call: Call) -> bool:
        return self.is_in(
            strip_thinking(call.reply_text or ""), *(made.arguments for made in call.tool_calls)
        )


def find_side_calls(calls: Iterable[Call], settings: CheckSettings) -> set[str]:
    """The ids of all but the main thread."""
    reviews = review_calls(sorted(calls, key=lambda call: call.started_at), settings)
    conversations = defaultdict(list)
    for call in linked_calls(reviews):
        conversations[call.conversation_id].append(call)
    side_calls = set()
    for own in conversations.values():
        tree = build_tree(own, settings=settings)
        turns = set(users_turns(tree)) if any(call.turn for call in own) else set()
        side_calls |= {turn.call.call_id for at, turn in enumerate(tree.turns) if at not in turns}
    return side_calls


def user_turns(calls: Sequence[Call], settings: CheckSettings) -> list[Call]:
    """The first call for each message of the user's. A retry is no new message."""
    side_calls = find_side_calls(calls, settings)
    main = [call for call in without_retried(calls) if call.call_id not in side_calls]
    turns = []
    for before, call in zip([None, *main], main, strict=False):
        turn = UserTurn.of(call)
        is_retry = before is not None and before.outcome != "ok" and UserTurn.of(before) == turn
        if turn.question is not None and not turn.has_results and not is_retry:
            turns.append(call)
    return turns


def follow_fact(
    text: str, calls: Sequence[Call], side_calls: Collection[str], played_from: Mapping[str, Call]
) -> Recall:
    """`played_from` has the recording that answered a call, whose question is the user's own words."""
    fact = Fact(text)
    said: Call | None = None
    is_later_turn = has_evidence = False
    lacking = []
    for place, (call, is_stored) in enumerate(zip(calls, _stored_at_provider(fact, calls), strict=True)):
        if call.call_id in side_calls:
            continue
        turn, is_sent = UserTurn.of(call), is_stored or fact.is_in_messages(call)
        if said is None:
            said = call if is_sent or fact.is_in_reply(call) else None
            continue
        is_later_turn |= not turn.has_results and _dialogue(call) != _dialogue(said)
        if is_later_turn and (
            is_stored or _is_recalled(fact, call, played_from.get(call.call_id, call), said)
        ):
            has_evidence = True
        elif is_later_turn or not is_sent:
            lacking.append(_describe(place, turn, is_repeated=is_sent))
    if lacking:
        more = [f"  and {len(lacking) - _SHOWN_CALLS} more"] if len(lacking) > _SHOWN_CALLS else []
        return Recall("lost", "\n".join([f"The app forgot {text!r}:", *lacking[:_SHOWN_CALLS], *more]))
    if has_evidence:
        return Recall("kept")
    if said is not None:
        cause = "the main thread had no later turn"
    elif any(fact.is_in_messages(call) or fact.is_in_reply(call) for call in calls):
        cause = "only side calls hold it"
    else:
        cause = "no call holds it" if calls else "the app made no call"
    return Recall("no_evidence", f"Nothing shows whether the app remembers {text!r}: {cause}.")


def _dialogue(call: Call) -> list[str | None]:
    """Up to the user's last message. A retry and a regeneration repeat it."""
    asked = call.messages[: (question_at(call) or 0) + 1]
    return [call.previous_response_id, *(message.hash for message in asked if message.voice != SYSTEM)]


def _is_recalled(fact: Fact, call: Call, recording: Call, said: Call) -> bool:
    """Whether it has the fact from before this turn, and not just now from the user or a tool."""
    at = question_at(call)
    if at is None:
        return fact.is_in_messages(call)
    if (
        at
        and call.messages[at - 1].voice == USER
        and UserTurn.of(call).question == UserTurn.of(said).question
    ):
        at -= 1  # the app ends each request with a reminder, so the user spoke before that
    prompts = [message for message in call.messages[at:] if message.voice == SYSTEM]
    sent, own_words = call.messages[at].text or "", UserTurn.of(recording).question
    # What the app wrapped around the user's words counts.
    wrapping = sent.replace(own_words, "\n", 1) if own_words and own_words in sent else None
    return fact.is_in_messages(call, [*call.messages[:at], *prompts]) or fact.is_in(wrapping)


def _stored_at_provider(fact: Fact, calls: Iterable[Call]) -> Iterator[bool]:
    """For each call, whether the fact is in the response or conversation that it continues."""
    holders: dict[str | None, bool] = {}
    for call in calls:
        prompt = read_prompt(call)
        is_stored = holders.get(prompt.held_as, False)
        yield is_stored
        if call.outcome == "ok":
            items = (message for message in call.messages if not message.stands_apart)
            is_held = is_stored or fact.is_in_messages(call, items) or fact.is_in_reply(call)
            holders |= {name: is_held for name in (call.response_id, prompt.options.conversation) if name}


def _describe(place: int, turn: UserTurn, *, is_repeated: bool) -> str:
    asked = "tool results" if turn.question is None else repr(turn.question[:_SHOWN_CHARS])
    state = "has it only from that turn itself" if is_repeated else "lacks it"
    return f"  calls[{place}], for {asked}, {state}"
