"""`--max-cost`. A request goes only if the most that it is likely to cost still fits."""

import asyncio
from collections.abc import Awaitable, Callable

from tapeduck.replay.draft import LIMIT_FIELDS, Draft
from tapeduck.replay.sending.answer import Answer, Halt
from tapeduck.replay.sending.targets import Target
from tapeduck.store.errors import UsageError
from tapeduck.store.pricing import Pricing
from tapeduck.wire.jsontext import as_count

_FEWEST_BYTES_A_TOKEN = 2
_LEAST_OUTPUT_ALLOWANCE = 256
_LONG_REPLY_TOKENS = 16_384


class OverBudget(Halt):
    exit_status = 3


def output_limit(draft: Draft) -> int | None:
    if draft.endpoint == "embeddings":
        return 0
    limit = next(filter(None, (as_count(draft.body.get(name)) for name in LIMIT_FIELDS)), None)
    return limit and limit * (as_count(draft.body.get("n")) or 1)


def require_price(pricing: Pricing, target: Target) -> None:
    if pricing.cost(target.model, 1, 0, upstream=target.url) is None:
        raise UsageError(
            f"--max-cost needs the price of {target.model}, which is unknown. "
            f'Give it in the config: input and output under [models."{target.model}"].'
        )


class Budget:
    def __init__(self, pricing: Pricing, limit: float, spent: float = 0.0) -> None:
        self._pricing, self._limit, self._spent = pricing, limit, spent
        self._held: list[float] = []
        self._settled = asyncio.Condition()
        self._longest_output: dict[str | None, int] = {}
        self._most_input_per_byte = 1 / _FEWEST_BYTES_A_TOKEN

    async def spend(
        self, draft: Draft, size: int, target: Target, send: Callable[[], Awaitable[Answer]]
    ) -> Answer:
        """Raises OverBudget once the request would not fit even with no other in flight."""
        async with self._settled:
            while (
                self._spent + sum(self._held) + (ceiling := self._ceiling(draft, size, target)) > self._limit
            ):
                if not self._held:
                    raise OverBudget(
                        f"Stopped at ${self._spent:.4f}: the next request could cost ${ceiling:.4f}, "
                        f"and --max-cost is ${self._limit:g}."
                    )
                await self._settled.wait()
            self._held.append(ceiling)
        try:
            answer = await send()
            self._settle(answer, size, target, ceiling)
            return answer
        finally:
            self._held.remove(ceiling)
            async with self._settled:
                self._settled.notify_all()

    def _settle(self, answer: Answer, size: int, target: Target, ceiling: float) -> None:
        was_refused = (answer.status or 0) >= 400
        self._spent += answer.cost_usd if answer.cost_usd is not None else 0 if was_refused else ceiling
        if (made := answer.reply.output_tokens) is not None:
            self._longest_output[target.model] = max(made, self._longest_output.get(target.model, 0))
        self._most_input_per_byte = max(self._most_input_per_byte, (answer.reply.input_tokens or 0) / size)

    def _ceiling(self, draft: Draft, size: int, target: Target) -> float:
        """Without a limit in the request, nothing bounds a reply. Twice the longest so far stands in.

        Beside others, a request sets aside a very long reply. Near the limit they so go one at a time,
        and a surprise can overshoot it once, not once for each request in flight.
        """
        require_price(self._pricing, target)
        if (output := output_limit(draft)) is None:
            if target.model not in self._longest_output and self._held:
                return float("inf")  # the first reply comes alone, to show how long they are
            least = _LONG_REPLY_TOKENS if self._held else _LEAST_OUTPUT_ALLOWANCE
            output = max(2 * self._longest_output.get(target.model, 0), least)
        sent = round(size * self._most_input_per_byte)
        return self._pricing.cost(target.model, sent, output, upstream=target.url) or 0.0
