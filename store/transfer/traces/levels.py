"""Finding the model calls in one trace, each once.

A framework and the SDK under it often both trace a call, one span inside the other. The inner span is
closer to the wire, so it is the call, and the outer only adds what the inner lacks. An outer span
around several calls, such as retries or an agent's steps, is no call of its own. A model that a tool
calls is another call, even if the tool's span stands inside a model's.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import asdict, replace

from tapeduck.store.transfer.times import EPOCH
from tapeduck.store.transfer.traces.conventions import is_model_call, is_tool_run, read_span
from tapeduck.store.transfer.traces.span import WHOLE_TRACE, Span, Traced, combined
from tapeduck.wire.message import Message

_OWN_SPAN = "tapeduck.call_id"


class ModelCall(NamedTuple):
    span: Span
    traced: Traced
    ancestors: Sequence[Span]
    """From its parent outwards, and then the record of the whole trace."""


def model_calls(records: Sequence[Span]) -> list[ModelCall]:
    spans: dict[str, Span] = {}
    for record in records:
        known = spans.get(record.span_id)
        spans[record.span_id] = _joined(known, record) if known else record
    found = {
        span_id: ModelCall(span, read_span(span), list(_ancestors(span, spans)))
        for span_id, span in spans.items()
        if span_id != WHOLE_TRACE and is_model_call(span)
    }
    for outer in sorted(found.values(), key=lambda call: -len(call.ancestors)):
        inside = [call for call in found.values() if _is_directly_inside(call, outer, found)]
        _fold(outer, inside, found)
    return list(found.values())


def _fold(outer: ModelCall, inside: list[ModelCall], found: dict[str, ModelCall]) -> None:
    same = [call for call in inside if _may_be_one(outer.traced, call.traced)]
    if not same:
        return
    if outer.traced.messages and not any(call.traced.messages for call in same):
        for call in same:
            del found[call.span.span_id]
        found[outer.span.span_id] = outer._replace(traced=combined([outer.traced, same[-1].traced]))
        return
    del found[outer.span.span_id]
    if len(inside) == 1:
        # A failed attempt must not gain the reply that the framework made up or got elsewhere.
        extra = replace(outer.traced, choices=()) if same[0].span.error else outer.traced
        found[same[0].span.span_id] = same[0]._replace(traced=combined([same[0].traced, extra]))


def _joined(first: Span, second: Span) -> Span:
    facts = {name: getattr(first, name) or fact for name, fact in asdict(second).items()}
    events = first.events if first.events == second.events else first.events + second.events
    return replace(Span(**facts), attributes=second.attributes | first.attributes, events=events)


def _ancestors(span: Span, spans: dict[str, Span]) -> Iterator[Span]:
    seen = {span.span_id}
    while span.parent_id and span.parent_id in spans and span.parent_id not in seen:
        span = spans[span.parent_id]
        seen.add(span.span_id)
        yield span
    if WHOLE_TRACE in spans:
        yield spans[WHOLE_TRACE]


def _is_directly_inside(call: ModelCall, outer: ModelCall, found: dict[str, ModelCall]) -> bool:
    nearest = next((span for span in call.ancestors if span.span_id in found or is_tool_run(span)), None)
    return nearest is outer.span


def _may_be_one(outer: Traced, inner: Traced) -> bool:
    """Each level spells a call in its own way, so either the last message or the reply has to agree."""
    if not (outer.messages and inner.messages and outer.choices and inner.choices):
        return True
    asked = _gist(outer.messages[-1:]) == _gist(inner.messages[-1:])
    is_billed_alike = outer.usage.input_tokens is not None and outer.usage == inner.usage
    return asked or is_billed_alike or _gist(outer.choices[0]) == _gist(inner.choices[0])


def _gist(messages: Sequence[Message]) -> tuple[str, list[str | None]]:
    text = "".join(message.text or "" for message in messages)
    return "".join(text.split()), [use.name for message in messages for use in message.own_tool_uses]


def without_twins(calls: Sequence[ModelCall]) -> list[ModelCall]:
    """Of calls with one response id. Tracers that do not know of each other put a call in two traces."""
    kept: list[ModelCall] = []
    for call in sorted(calls, key=lambda one: (one.span.start or EPOCH, one.span.span_id)):
        if not (kept and _are_twins(kept[-1], call)):
            kept.append(call)
            continue
        first, second = (call, kept[-1]) if _OWN_SPAN in call.span.attributes else (kept[-1], call)
        kept[-1] = ModelCall(
            first.span,
            combined([first.traced, second.traced]),
            [*first.ancestors, second.span, *second.ancestors],
        )
    return kept


def _are_twins(earlier: ModelCall, later: ModelCall) -> bool:
    """A cache or a mock gives a response id again, so the spans must also overlap, and ask the same."""
    if _OWN_SPAN in earlier.span.attributes and _OWN_SPAN in later.span.attributes:
        return False
    asked = [_gist(call.traced.messages[-1:]) for call in (earlier, later) if call.traced.messages]
    apart = (later.span.start or EPOCH) - (earlier.span.start or EPOCH)
    return asked[:1] == asked[-1:] and apart < timedelta(milliseconds=earlier.span.duration_ms or 0)
