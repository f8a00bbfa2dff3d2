"""Prices and window sizes, from the config first and then from genai-prices' offline table."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any

from tapeduck.store.settings import ModelFacts


class Pricing:
    def __init__(self, models: Mapping[str, ModelFacts] | None = None) -> None:
        self._models = models or {}

    def cost(
        self,
        model: str | None,
        input_tokens: int | None,
        output_tokens: int | None,
        cached_tokens: int | None = None,
        *,
        at: datetime | None = None,
        upstream: str | None = None,
    ) -> float | None:
        """US dollars at list prices for text tokens, or None if the price or a count is unknown."""
        if model is None or input_tokens is None or output_tokens is None:
            return None
        facts = self._configured(model)
        if facts and facts.input is not None:
            rates: tuple[Any, ...] = (facts.input, facts.cached_input, facts.output or 0.0)
        elif listed := _listed(model, upstream, (at or datetime.now(UTC)).date()):
            rates = listed[:3]
        else:
            return None
        fresh, cached, output = (_rate(rate, input_tokens) for rate in rates)
        if fresh is None or (output is None and output_tokens):
            return None
        reused = 0 if cached is None else min(cached_tokens or 0, input_tokens)
        return (
            (input_tokens - reused) * fresh + reused * (cached or 0) + output_tokens * (output or 0)
        ) / 1e6

    def window(self, model: str | None, upstream: str | None = None) -> int | None:
        """How many tokens the model's context holds, if known."""
        if model is None:
            return None
        if (facts := self._configured(model)) and facts.window:
            return facts.window
        listed = _listed(model, upstream, datetime.now(UTC).date())
        return listed[3] if listed else None

    def _configured(self, model: str) -> ModelFacts | None:
        """An entry for `gpt-4o` also covers dated snapshots, such as `gpt-4o-2024-08-06`."""
        if not self._models or model in self._models:
            return self._models.get(model)
        for name, facts in self._models.items():
            suffix = model.removeprefix(name + "-")
            if suffix != model and len(suffix) >= 4 and suffix.replace("-", "").isdigit():
                return facts
        return None


@lru_cache(maxsize=1024)
def _listed(model: str, upstream: str | None, day: date) -> tuple[Any, Any, Any, int | None] | None:
    """Input, cached and output prices for a million tokens, and the window."""
    import genai_prices  # a fifth of a second to import

    noon = datetime.combine(day, time(12), UTC)
    bare = model.rpartition("/")[2]
    guesses: list[tuple[str, dict[str, Any]]] = [
        (model, {"provider_api_url": upstream}),
        (bare, {}),
        (bare, {"provider_id": "openai"}),  # its embedding models are not found by name alone
    ]
    for name, provider in guesses:
        try:
            found = genai_prices.calc_price(
                genai_prices.Usage(), name, genai_request_timestamp=noon, **provider
            )
        except (LookupError, ValueError):
            continue
        price = found.model_price
        return price.input_mtok, price.cache_read_mtok, price.output_mtok, found.model.context_window
    return None


def _rate(price: Any, input_tokens: int) -> float | None:
    """Some prices rise, for the whole call, once its input passes a size."""
    if price is None:
        return None
    if not hasattr(price, "tiers"):
        return float(price)
    reached = [tier.price for tier in price.tiers if input_tokens > tier.start]
    return float(reached[-1] if reached else price.base)
