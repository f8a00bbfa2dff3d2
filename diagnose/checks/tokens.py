"""Faults of size: a nearly full window, and an input that the provider cut."""

import re
from collections.abc import Iterator

from tapeduck.diagnose.checks.context import REFUSED, Context, Fault
from tapeduck.store.pricing import Pricing
from tapeduck.store.records import Call

_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum context|(prompt|input) is too long", re.I)
_SMALLEST_WINDOW = 256
_ADVICE = "Trim or summarise the history sooner."


def window_of(call: Call, pricing: Pricing) -> int | None:
    """A deployment or an alias may name the model only in the response."""
    return pricing.window(call.model, call.upstream) or pricing.window(call.response_model, call.upstream)


def window_pressure(context: Context) -> Iterator[Fault]:
    prompt, call = context.prompt, context.prompt.call
    window = window_of(call, context.pricing)
    reserve, counted = prompt.options.max_tokens or prompt.window.reserve_tokens or 0, call.input_tokens
    # A provider that runs tools itself bills the context once for each step. What it answered did fit.
    is_summed = (window and (counted or 0) > window) or any(made.kind == "hosted" for made in call.tool_calls)
    counted = None if is_summed and call.outcome == "ok" else counted
    tokens, is_refused = counted or prompt.estimate, call.status in (*REFUSED, 413)
    if is_refused and _TOO_LONG.search(call.error or ""):
        yield Fault("window_pressure", "error", f"The provider refused the input as too long. {_ADVICE}")
    elif _seems_cut(context):
        what = f"The provider counted {tokens:,} input tokens for about {prompt.estimate:,} that were sent"
        cause = "it cuts the input to a smaller window, silently"
        yield Fault("window_pressure", "warning", f"{what}, and its count does not follow the input.", cause)
    elif window and (needed := tokens + reserve) >= context.settings.window_share * window:
        size = f"{tokens:,} input tokens" if counted else f"An estimated {tokens:,} input tokens"
        reserved = f" and {reserve:,} reserved for the reply" if reserve else ""
        what = f"{size}{reserved} take {needed / window:.0%} of the window of {window:,}. {_ADVICE}"
        yield Fault("window_pressure", "error" if is_refused and needed > window else "warning", what)


def _seems_cut(context: Context) -> bool:
    prompt, parent = context.prompt, context.parent
    counted = prompt.call.input_tokens or 0
    if counted < _SMALLEST_WINDOW or prompt.is_chained:
        return False
    is_short = counted + (prompt.call.cached_tokens or 0) < 0.75 * prompt.estimate
    if parent and parent.input_tokens and parent.setup.model == prompt.call.model:
        has_grown = context.change.is_extension and prompt.estimate > parent.estimate
        if has_grown and counted == parent.input_tokens and parent.counts_move:
            return context.prompt.setup.is_like(parent.setup)
        if has_grown and counted < parent.input_tokens and is_short:
            return True
    # Local servers cut to a power of two.
    return is_short and counted > 2000 and 0 <= (1 << (counted - 1).bit_length()) - counted <= 8
