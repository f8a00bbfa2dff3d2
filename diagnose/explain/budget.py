"""What fills a request's share of the model's window. Pure."""

from msgspec import Struct

from tapeduck.diagnose.link.prompt import CHARS_PER_TOKEN, read_prompt
from tapeduck.store.records import Call

_TOKENS_AN_ATTACHMENT = 800


class TokenBudget(Struct, frozen=True, kw_only=True):
    """In tokens. The parts of the input are estimates, scaled to the provider's count where there is one."""

    system: int
    tools: int
    images: int
    """With audio and files."""
    history: int
    reserve: int | None
    """For the reply: the request's limit, else the window config's."""
    window: int | None
    is_counted: bool
    """Whether the provider reported `input`."""

    @property
    def input(self) -> int:
        return self.system + self.tools + self.images + self.history

    @property
    def free(self) -> int | None:
        """Negative if the input and the reserve do not fit."""
        return None if self.window is None else self.window - self.input - (self.reserve or 0)


def token_budget(call: Call, window: int | None) -> TokenBudget:
    prompt = read_prompt(call)
    parts = [
        prompt.setup.system_chars / CHARS_PER_TOKEN,
        call.tools.chars / CHARS_PER_TOKEN if call.tools else 0,
        _TOKENS_AN_ATTACHMENT * sum(message.media for message in call.messages),
    ]
    estimate = sum(parts) + sum(message.chars for message in prompt.messages) / CHARS_PER_TOKEN
    total = call.input_tokens or round(estimate)
    # What the provider holds of a chained request is all history.
    scale = total / estimate if estimate and (total < estimate or not prompt.is_chained) else 1
    system, tools, images = (int(part * scale) for part in parts)
    return TokenBudget(
        system=system,
        tools=tools,
        images=images,
        history=total - system - tools - images,
        reserve=prompt.options.max_tokens or prompt.window.reserve_tokens,
        window=window,
        is_counted=bool(call.input_tokens),
    )
