"""What a target's refusal asks for. To add a quirk, write one function and list it in `_QUIRKS`.

No fix drops what gives a request its meaning: a model that refuses its tools or schema gets `error`.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from tapeduck.replay.draft import Draft, Item, omit
from tapeduck.replay.sending.translate import to_chat
from tapeduck.wire.jsontext import as_objects

NOT_AT_TEMPERATURE = "temperature dropped: this model did not run at temperature"

_REFUSES = re.compile(
    r"unsupported|not (?:be )?(?:support|allow|permit|accept|available|compatible)|n't support|unknown"
    r"|unrecogni[sz]ed|unexpected|extra[ _](?:inputs|forbidden)|only .{0,40}(?:support|allow)|deprecated"
    r"|cannot (?:both )?be|instead|additional properties"
)
_TUNING = {"temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "stop", "seed"}
_TUNING |= {"logit_bias", "logprobs", "top_logprobs", "reasoning_effort", "parallel_tool_calls", "verbosity"}
_LIMITS = ("max_tokens", "max_completion_tokens")
_ESSENTIAL = {"model", "messages", "input", "prompt", "instructions", "tools", "tool_choice", "functions"}
_ESSENTIAL |= {"function_call", "response_format", "text", "dimensions", "max_output_tokens", *_LIMITS}
_REASONING = ("reasoning_content", "reasoning", "reasoning_details")


@dataclass(frozen=True)
class Refusal:
    status: int
    text: str
    """The error's message, and the parameter that it names, in lower case."""
    param: str | None = None

    def names(self, word: str) -> bool:
        return re.search(rf"(?<![\w-]){re.escape(word.lower())}(?![\w-])", self.text) is not None

    def says(self, pattern: str | re.Pattern[str]) -> bool:
        return re.search(pattern, self.text) is not None


@dataclass(frozen=True)
class Fix:
    topic: str
    """A target gets one fix for each topic, so that two fixes never undo each other."""
    adjustment: str = field(compare=False)
    change: Callable[[Draft], Draft] = field(compare=False)

    def apply(self, draft: Draft) -> Draft:
        return draft.adjusted(self.change(draft), self.adjustment)


def fix_for(refusal: Refusal, draft: Draft, tried: Collection[Fix]) -> Fix | None:
    """A fix that the refusal calls for, and that changes this request."""
    offered = (fix for quirk in _QUIRKS for fix in quirk(refusal, draft))
    return next((fix for fix in offered if fix not in tried and fix.apply(draft) is not draft), None)


def _no_responses_api(refusal: Refusal, draft: Draft) -> Iterator[Fix]:
    no_route = refusal.status in (404, 405, 501) and not refusal.says(r"\b(file|item|image|vector store)\b")
    if no_route or (refusal.says(r"/responses|responses (api|endpoint)") and refusal.says(_REFUSES)):
        yield Fix("api", "translated from Responses to Chat Completions", to_chat)


def _token_limit(refusal: Refusal, draft: Draft) -> Iterator[Fix]:
    for old, new in (_LIMITS, _LIMITS[::-1]):
        if refusal.names(old) and refusal.says(_REFUSES) and not refusal.says("too large|exceed|at most"):
            yield _rename(old, new)


def _rename(old: str, new: str) -> Fix:
    def change(draft: Draft) -> Draft:
        return draft.without(old).with_fields(**{new: draft.body[old]}) if old in draft.body else draft

    return Fix("limit", f"{old} renamed to {new}", change)


def _instruction_role(refusal: Refusal, draft: Draft) -> Iterator[Fix]:
    is_about_roles = refusal.names("role") or refusal.names("roles")
    for old, new in (("developer", "system"), ("system", "developer")):
        if (is_about_roles and old == "developer") or (
            refusal.names(old) and (is_about_roles or refusal.says(_REFUSES))
        ):
            yield _recast(old, new)


def _recast(old: str, new: str) -> Fix:
    change = _each_item(lambda item: item | {"role": new} if item.get("role") == old else item)
    return Fix("role", f"role {old} renamed to {new}", change)


def _reasoning_in_history(refusal: Refusal, draft: Draft) -> Iterator[Fix]:
    if draft.endpoint != "chat":
        return
    if refusal.names("reasoning_content") and refusal.says("missing|required|must be passed"):
        yield Fix("reasoning", "reasoning_content added to earlier replies", _each_item(_with_reasoning))
    elif any(map(refusal.names, _REASONING)) and refusal.says("message|reasoning_content|reasoning_details"):
        strip = _each_item(lambda item: omit(item, *_REASONING))
        yield Fix("reasoning", "reasoning stripped from earlier replies", strip)


def _with_reasoning(item: Item) -> Item:
    if item.get("role") != "assistant" or item.get("reasoning_content"):
        return item
    return item | {"reasoning_content": item.get("reasoning") or " "}


def _tool_call_ids(refusal: Refusal, draft: Draft) -> Iterator[Fix]:
    if refusal.says(r"tool[ _]?(call|use)s?\W{0,3}(\d+\W{1,2})?[ _]?ids?\b|\bcall_id"):
        yield Fix("ids", "tool-call ids renumbered", lambda old: old.with_items(renumbered(old.items)))


def renumbered(items: list[Item]) -> list[Item]:
    """Ids of 9 letters and digits, which every provider takes. A repeated id is paired by position."""
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)
    count = 0

    def issue(old: object) -> str:
        nonlocal count
        count += 1
        waiting[str(old)].append(f"call{count:05d}")
        return waiting[str(old)][-1]

    def renumber(item: Item) -> Item:
        if calls := as_objects(item.get("tool_calls")):
            waiting.clear()
            return item | {"tool_calls": [call | {"id": issue(call.get("id"))} for call in calls]}
        if "call_id" in item and str(item.get("type")).endswith("_call"):
            return item | {"call_id": issue(item["call_id"])}
        for name in ("tool_call_id", "call_id"):
            if name in item and (open_ids := waiting[str(item[name])]):
                return item | {name: open_ids.popleft()}
        return item

    return list(map(renumber, items))


def _only_streams(refusal: Refusal, draft: Draft) -> Iterator[Fix]:
    if refusal.says(r"stream\W* must be (set to )?true|only supports? stream"):
        yield Fix("stream", "streamed, as the target requires", _streamed)


def _streamed(draft: Draft) -> Draft:
    usage = {"stream_options": {"include_usage": True}} if draft.endpoint == "chat" else {}
    return draft.with_fields(stream=True, **usage)


def _refused_field(refusal: Refusal, draft: Draft) -> Iterator[Fix]:
    """A common word counts only in quotes or after a colon; a tuning parameter, wherever it stands."""
    # Responses stores by default, so there `store: false` is what keeps replay off live state.
    kept = _ESSENTIAL | {"store"} if draft.endpoint == "responses" else _ESSENTIAL
    is_refusing = refusal.says(_REFUSES)
    for name in sorted(
        draft.body.keys() - kept, key=lambda name: (name != refusal.param, name == "temperature")
    ):
        is_param = name == (refusal.param or "").partition(".")[0]
        if name in _TUNING:
            is_meant = is_param or (refusal.names(name) and (is_refusing or refusal.says("invalid|must be")))
        else:
            quoted = rf"""(?:["'`]|: ){re.escape(name.lower())}(?:["'`.,]|$)"""
            is_named = refusal.says(quoted) or ("_" in name and refusal.names(name))
            is_meant = is_refusing and (is_param or (is_named and not refusal.says(r"messages\W")))
        if is_meant:
            yield _drop(name, draft)


def _drop(name: str, refused: Draft) -> Fix:
    def change(draft: Draft) -> Draft:
        return draft if (name, draft.endpoint) == ("store", "responses") else draft.without(name)

    said = f"{NOT_AT_TEMPERATURE} {refused.body[name]}" if name == "temperature" else f"{name} dropped"
    return Fix(f"field {name}", said, change)


def _each_item(change: Callable[[Item], Item]) -> Callable[[Draft], Draft]:
    return lambda draft: draft.with_items(list(map(change, draft.items)))


_QUIRKS = (
    _no_responses_api,
    _token_limit,
    _tool_call_ids,
    _reasoning_in_history,
    _instruction_role,
    _only_streams,
    _refused_field,
)
