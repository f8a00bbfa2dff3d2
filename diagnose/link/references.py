"""Putting an earlier reply in the place of a reference to it. It needs no text, so it works in every tier."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from tapeduck.store.records import Call
from tapeduck.wire.meaning import REFERENCE, REPLY, SILENT, TOOL_CALL, reference_hash
from tapeduck.wire.stored import StoredMessage


class ReplyItem(Struct, frozen=True, array_like=True, gc=False):
    reference: str
    """The hash of a reference to it."""
    hash: str
    chars: int
    tool_call_id: str | None


def reply_items(call: Call) -> tuple[ReplyItem, ...]:
    """The sizes are rough: only that of the whole reply is known."""
    if not call.reply_item_ids:
        return ()
    calls = iter(call.own_tool_calls)
    items = []
    for item_id, digest in zip(call.reply_item_ids, call.reply_hashes, strict=False):
        made = next(calls, None) if digest[0] == TOOL_CALL else None
        text = call.reply_text if digest[0] == REPLY else made.arguments if made else None
        if item_id:
            items.append(
                ReplyItem(reference_hash(item_id), digest, len(text or ""), (made.id or "") if made else None)
            )
    return tuple(items)


def resolved(call: Call, look_up: Callable[[str], ReplyItem | None]) -> Call:
    """The call as if it had sent the items themselves. `look_up` takes the hash of a reference."""
    if not call.protocol.has_itemised_replies or all(m.kind != REFERENCE for m in call.messages):
        return call
    messages = [_stand_in(m, look_up(m.hash)) if m.kind == REFERENCE else m for m in call.messages]
    return replace(call, messages=tuple(messages))


def _stand_in(reference: StoredMessage, item: ReplyItem | None) -> StoredMessage:
    if item is None:
        return reference
    kind = "resolved" if item.hash[0] == SILENT else "message"
    made = () if item.tool_call_id is None else (item.tool_call_id,)
    return replace(reference, kind=kind, hash=item.hash, chars=item.chars, tool_call_ids=made)
