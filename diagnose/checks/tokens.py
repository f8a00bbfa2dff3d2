"""Faults of size: a nearly full window, an input that the provider cut, a lost prompt cache."""

import re
from collections.abc import Iterator

from tapeduck.diagnose.checks.context import Context, Fault
from tapeduck.diagnose.link.node import Node
from tapeduck.diagnose.link.prompt import CHARS_PER_TOKEN

_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum context|(prompt|input) is too long", re.I)
_SMALLEST_WINDOW = 256
_SMALLEST_CACHED = 1024
_CACHE_BLOCK = 128
_CACHE_MS = 60 * 60 * 1000


def window_pressure(context: Context) -> Iterator[Fault]:
    prompt, call, window = context.prompt, context.prompt.call, context.window
    reserve = prompt.options.max_tokens or prompt.window.reserve_tokens or 0
    tokens = call.input_tokens or prompt.estimate
    advice = "Trim or summarise the history sooner."
    if call.status in (400, 413, 422) and _TOO_LONG.search(call.error or ""):
        yield Fault("window_pressure", "error", f"The provider refused the input as too long. {advice}")
    elif _seems_cut(context):
        detail = (
            f"The provider counted {tokens:,} input tokens for about {prompt.estimate:,} that were sent, and "
            "its count does not follow the input. Likely cause: "
            "it cuts the input to a smaller window, silently."
        )
        yield Fault("window_pressure", "warning", detail)
    elif window and tokens + reserve >= context.settings.window_share * window:
        size = f"{tokens:,} input tokens" if call.input_tokens else f"An estimated {tokens:,} input tokens"
        reserved = f" and {reserve:,} reserved for the reply" if reserve else ""
        detail = (
            f"{size}{reserved} take {(tokens + reserve) / window:.0%} of the window of {window:,}. {advice}"
        )
        is_refused = tokens + reserve > window and call.status in (400, 413, 422)
        yield Fault("window_pressure", "error" if is_refused else "warning", detail)


def _seems_cut(context: Context) -> bool:
    prompt, parent = context.prompt, context.link.parent
    counted = prompt.call.input_tokens or 0
    if counted < _SMALLEST_WINDOW or prompt.is_chained:
        return False
    is_short = counted + (prompt.call.cached_tokens or 0) < 0.75 * prompt.estimate
    if parent and parent.input_tokens and parent.branch.setup.model == prompt.call.model:
        has_grown = context.link.change.is_extension and prompt.estimate > parent.estimate
        if has_grown and counted == parent.input_tokens and parent.branch.counts_move:
            return context.setup.is_like(parent.branch.setup)
        if has_grown and counted < parent.input_tokens and is_short:
            return True
    # Local servers cut to a power of two.
    return is_short and counted > 2000 and 0 <= (1 << (counted - 1).bit_length()) - counted <= 8


def cache_break(context: Context) -> Iterator[Fault]:
    prompt, parent = context.prompt, context.link.parent
    if parent is None or (context.link.change.is_extension and context.setup == parent.branch.setup):
        return
    is_warm = parent.branch.setup.model == prompt.call.model and prompt.started - parent.ended < _CACHE_MS
    if not is_warm or not (found := _first_change(context, parent)):
        return
    what, intact = found
    cached, before = prompt.call.cached_tokens, max(parent.input_tokens or 0, parent.estimate)
    if cached is not None and parent.input_tokens:
        before, intact = parent.input_tokens, cached
    if (before >= _SMALLEST_CACHED or parent.branch.has_cached) and before - intact >= _CACHE_BLOCK:
        detail = (
            f"{what} changed, so about {before - intact:,} tokens could not come from the prompt cache. "
            "Put what varies, such as the time, at the end."
        )
        yield Fault("cache_break", "info", detail, is_symptom=True)


def _first_change(context: Context, parent: Node) -> tuple[str, int] | None:
    """What changed first, and about how many tokens stand before it. A window's cut is no change."""
    prompt, old, gaps = context.prompt, parent.branch.setup, context.link.change.gaps
    if any(len(gap.lost) > len(gap.new) for gap in gaps):
        return None
    if context.setup.tools != old.tools:
        return "The tool list", 0
    if prompt.system[:1] != old.system[:1] and not prompt.is_chained:
        return "The system prompt", 0
    places = [prompt.position(gap.at) for gap in gaps[:-1] if gap.new or gap.lost][:1]
    changed = tuple(set(prompt.system) - set(old.system))
    places += [at for at, message in enumerate(prompt.call.messages) if message.hash.startswith(changed)][:1]
    if not places:
        return None
    chars = sum(m.chars for m in (*prompt.call.messages[: min(places)], prompt.call.tools) if m)
    return f"The message at position {min(places)}", chars // CHARS_PER_TOKEN
