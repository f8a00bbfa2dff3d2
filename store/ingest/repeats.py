"""A stored response repeats its usage each time that it is fetched, but it is billed once."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from tapeduck.store.db import database
from tapeduck.store.folder import Folder
from tapeduck.store.records import Call

_NOTE = "its tokens and cost are counted in an earlier call with the same response_id"
_BILL = (
    *("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("cost_usd", "cost_source"),
)
_BILLED = "SELECT response_id FROM calls WHERE response_id IN (SELECT unnest(?)) AND input_tokens IS NOT NULL"


def counted_once(folder: Folder, calls: Sequence[Call]) -> Sequence[Call]:
    """The calls, less the usage of each fetch whose response the archive or this batch has counted."""
    fetched = [call.response_id for call in calls if is_billed_fetch(call)]
    if not fetched:
        return calls
    with database.reading(folder) as connection:
        billed = {response_id for (response_id,) in connection.execute(_BILLED, [fetched]).fetchall()}
    billed |= {
        call.response_id for call in calls if call.input_tokens is not None and not is_billed_fetch(call)
    }
    return list(without_repeats(calls, billed))


def without_repeats(calls: Iterable[Call], billed: set[str | None]) -> Iterator[Call]:
    """`billed` are the ids of the responses that have been counted, and grows."""
    for call in calls:
        if not is_billed_fetch(call):
            yield call
        elif call.response_id in billed:
            yield replace(call, **dict.fromkeys(_BILL), notes=(*call.notes, _NOTE))
        else:
            billed.add(call.response_id)
            yield call


def is_billed_fetch(call: Call) -> bool:
    return call.input_tokens is not None and call.protocol.repeats_a_reply
