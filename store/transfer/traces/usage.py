"""Token counts and finish reasons, in the words of any provider or tracer."""

from typing import Any

from tapeduck.store.transfer.loose import Fields, as_list, nested, plain_name
from tapeduck.wire.anthropic.reading import FINISH_REASONS
from tapeduck.wire.jsontext import Json, as_count, as_text, present
from tapeduck.wire.reply import Usage

_INPUT = ("input_tokens", "prompt_tokens", "input", "prompt", "prompt_token_count")
_OUTPUT = ("output_tokens", "completion_tokens", "output", "completion", "candidates_token_count")
_TOTAL = ("total_tokens", "total", "total_token_count")
_CACHED = (
    *("cache_read_input_tokens", "cached_tokens", "input_cached_tokens", "cached_input_tokens"),
    *("cache_read", "input_cache_read", "cache_read_tokens", "cached_content_token_count"),
)
_WRITTEN = (
    *("cache_creation_input_tokens", "cache_write_input_tokens", "cache_write_tokens", "cache_write"),
    *("input_cache_creation", "cache_creation"),
)
_REASONING = (
    *("reasoning_output_tokens", "reasoning_tokens", "output_reasoning_tokens", "output_reasoning"),
    *("reasoning", "thoughts_token_count", "thoughts_tokens"),
)
_FINISH_REASONS = {plain_name(theirs): ours for theirs, ours in FINISH_REASONS.items()} | {
    **dict.fromkeys(("toolcall", "toolcalls", "functioncall"), "tool_calls"),
    **dict.fromkeys(("contentfilter", "safety"), "content_filter"),
    **dict.fromkeys(("stop", "completed"), "stop"),
    **dict.fromkeys(("length", "maxoutputtokens"), "length"),
}


def read_usage(value: Any, *, excludes_cache: bool = False) -> Usage:
    """Some count the cache and reasoning inside the input and output, and some beside them.

    The total tells which. Without one, `excludes_cache` does, or a part that is larger than its whole.
    """
    counts = Fields(_flattened(Fields(value).raw))
    inputs, outputs, total = counts.count(*_INPUT), counts.count(*_OUTPUT), counts.count(*_TOTAL)
    cached, written, reasoning = counts.count(*_CACHED), counts.count(*_WRITTEN), counts.count(*_REASONING)
    if not (inputs or outputs or cached or written):
        return Usage()
    cache = (cached or 0) + (written or 0)
    spare = None if total is None else total - (inputs or 0) - (outputs or 0)
    is_beside = excludes_cache if spare is None else spare >= cache and spare != reasoning
    if inputs is not None and (is_beside or cache > inputs):
        inputs, spare = inputs + cache, spare and spare - cache
    if outputs is not None and spare and spare > 0:
        outputs, reasoning = outputs + spare, reasoning or spare
    return Usage(
        input_tokens=as_count(inputs),
        output_tokens=as_count(outputs),
        cached_tokens=cached,
        cache_write_tokens=written,
        reasoning_tokens=reasoning,
    )


def usage_under(attributes: Json, prefix: str) -> Usage:
    return read_usage(nested(attributes, prefix))


def write_usage(usage: Usage) -> Json | None:
    """As Chat Completions has it."""
    sent = present({"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens})
    counts = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "prompt_tokens_details": sent or None,
        "completion_tokens_details": present({"reasoning_tokens": usage.reasoning_tokens}) or None,
    }
    return present(counts) or None


def read_finish_reason(value: Any) -> str | None:
    reason = as_text(next(iter(as_list(value)), None))
    return reason and _FINISH_REASONS.get(plain_name(reason).removeprefix("finishreason"), reason.lower())


def _flattened(counts: Json) -> Json:
    """The members of a group of details go by their own names, and those of another group by both."""
    flat: Json = {}
    for name, value in counts.items():
        if isinstance(value, dict):
            prefix = "" if plain_name(name).endswith("details") else f"{name}_"
            flat = {prefix + key: count for key, count in _flattened(value).items()} | flat
        else:
            flat[name.rpartition("details.")[2]] = value
    return flat
