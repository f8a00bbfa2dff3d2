"""A lost prompt cache: where the prefix broke, whose doing that was, and what it cost."""

from collections.abc import Iterator
from functools import lru_cache, partial
from hashlib import blake2b

from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.link.node import Node
from tapeduck.diagnose.link.prompt import CHARS_PER_TOKEN, Prompt
from tapeduck.wire.jsontext import dumps, loads, omit
from tapeduck.wire.reply import Usage

_SMALLEST_CACHED = 1024
_CACHE_BLOCK = 128
_CACHE_MS = 60 * 60 * 1000
_SHORTEST_CACHE_MS = 5 * 60 * 1000
_ADVICE = "Put what varies, such as the time, at the end."
_PROVIDERS_MISS = "That is the provider's miss, not the app's."


def cache_break(context: Context) -> Iterator[Fault]:
    prompt, parent, cached = context.prompt, context.parent, context.prompt.call.cached_tokens
    if parent is None or parent.setup.model != prompt.call.model:
        return
    before, idle = max(parent.input_tokens or 0, parent.estimate), prompt.since(parent)
    if not (before >= _SMALLEST_CACHED or parent.has_cached) or idle >= _CACHE_MS or prompt.pasted:
        return
    is_intact = context.change.is_extension and prompt.setup == parent.setup
    if found := _changed_form(prompt, parent) or (None if is_intact else _first_change(context, parent)):
        opening, intact, ending = f"{found[0]} changed, so", found[1], _ADVICE
    elif is_intact and cached == 0 and parent.has_cached and idle < _SHORTEST_CACHE_MS:
        opening, intact, ending = "The prefix did not change, yet", 0, _PROVIDERS_MISS
    else:
        return
    missed = parent.input_tokens - cached if cached is not None and parent.input_tokens else before - intact
    if missed >= _CACHE_BLOCK:
        what = f"{opening} about {missed:,} tokens could not come from the prompt cache"
        yield Fault("cache_break", "info", f"{what}{_price(context, missed)}. {ending}", is_symptom=True)


def cached_form(prompt: Prompt) -> tuple[str, str]:
    """Equal meaning is not enough for a cache. Empty where the text was not kept."""
    tools, options = prompt.call.tools, prompt.options
    written = _as_written(tools.raw, prompt.call.protocol.cache_mark) if tools and tools.raw else ""
    thinking = {name: value for name, value in options.extras.items() if "thinking" in name.lower()}
    digest = blake2b(dumps(thinking), digest_size=3).hexdigest() if thinking else ""
    return written, f"{options.effort or ''} {options.verbosity or ''} {digest}"


@lru_cache(maxsize=32)
def _as_written(tools: bytes, mark: str | None) -> str:
    unmarked = [omit(tool, mark or "") if isinstance(tool, dict) else tool for tool in loads(tools)]
    return blake2b(dumps(unmarked), digest_size=6).hexdigest()


def _changed_form(prompt: Prompt, parent: Node) -> tuple[str, int] | None:
    (old_tools, old_settings), (tools, settings) = parent.cached_form, cached_form(prompt)
    if prompt.setup.tools == parent.setup.tools and tools and old_tools and tools != old_tools:
        return "The order of the properties in the tool list", 0
    if settings != old_settings:
        return "The thinking settings, the reasoning effort or the verbosity", 0
    return None


def _price(context: Context, tokens: int) -> str:
    call = context.prompt.call
    cost = partial(context.pricing.cost, at=call.started_at, upstream=call.upstream)
    usage = partial(Usage, input_tokens=tokens, output_tokens=0, service_tier=call.service_tier)
    fresh, reused = (cost(usage(cached_tokens=n), call.response_model, call.model).usd for n in (0, tokens))
    extra = fresh - reused if fresh and reused is not None else 0
    return f", which cost ${extra:.4f} more" if extra > 0 else ""


def _first_change(context: Context, parent: Node) -> tuple[str, int] | None:
    """What changed first, and about how many tokens stand before it. A window's cut is no change."""
    prompt, old, gaps = context.prompt, parent.setup, context.change.gaps
    if any(len(gap.lost) > len(gap.new) for gap in gaps):
        return None
    if context.prompt.setup.tools != old.tools:
        return "The tool list", 0
    if prompt.setup.system[:1] != old.system[:1] and not prompt.is_chained:
        return "The system prompt", 0
    places = [prompt.position(gap.at) for gap in gaps[:-1] if gap.new or gap.lost][:1]
    changed = tuple(set(prompt.setup.system) - set(old.system))
    places += [at for at, message in enumerate(prompt.call.messages) if message.hash.startswith(changed)][:1]
    if not places:
        return None
    chars = sum(m.chars for m in (*prompt.call.messages[: min(places)], prompt.call.tools) if m)
    return f"The message at position {min(places)}", chars // CHARS_PER_TOKEN
