"""The forms in which an app sends a reply back: in pieces, by reference, spelled out, or filled in."""

from collections.abc import Iterator
from zlib import crc32

from msgspec.structs import replace

from tapeduck.diagnose.link.align import Alignment
from tapeduck.diagnose.link.index import CANDIDATES, Index
from tapeduck.diagnose.link.marks import message_mark, replied_mark
from tapeduck.diagnose.link.node import ASSISTANT, Key, Keys, Node, ReplyItem, key_of, telling
from tapeduck.diagnose.link.prompt import Prompt, has_references
from tapeduck.store.records import Call
from tapeduck.wire.jsontext import Json, NotJSON, as_object, loads, to_column
from tapeduck.wire.meaning import (
    REFERENCE,
    REPLY,
    SILENT,
    TOOL_CALL,
    USER,
    meaning_hash,
    reference_hash,
    reply_hash,
)
from tapeduck.wire.message import Message
from tapeduck.wire.passages import Passages
from tapeduck.wire.stored import StoredMessage, restore

_REMEMBERED_ITEMS = 20_000
_WRAPPING = 3
"""So many passages around a reply are a label or a wrapper. More are words that the model never said."""


def reply_forms(call: Call) -> tuple[Keys, ...]:
    """Those that can be foreseen. The first is the reply as it came."""
    keys = tuple([key for key in map(key_of, call.reply_hashes) if key.voice != SILENT])
    is_itemised, calls = call.protocol.has_itemised_replies, call.own_tool_calls
    forms: list[Keys] = [(key,) for key in keys] if keys and not is_itemised else [keys]
    if calls and call.reply_text and call.reply_text.strip():
        if is_itemised:
            forms.append(tuple(key for key in keys if key.voice == TOOL_CALL))
        elif (text := key_of(reply_hash(call.reply_text))).voice != SILENT:
            bare = key_of(reply_hash(None, calls))
            forms += [(text, bare), (bare,)]
    if len(calls) > 1 and call.tier == "full" and not is_itemised:
        forms.append(tuple(key_of(reply_hash(None, [made])) for made in calls))
    if not calls and (call.reply_text or "").startswith("{"):  # the app may keep only the answer in it
        texts = [one for one in _arguments(call.reply_text).values() if isinstance(one, str) and one.strip()]
        forms += [(key_of(reply_hash(text)),) for text in sorted(texts, key=len)[-2:]]
    return tuple(forms)


def reply_items(call: Call) -> Iterator[ReplyItem]:
    """The sizes are rough: only that of the whole reply is known."""
    calls = iter(call.own_tool_calls)
    for item_id, key in zip(call.reply_item_ids, map(key_of, call.reply_hashes), strict=False):
        made = next(calls, None) if key.voice == TOOL_CALL else None
        text = call.reply_text if key.voice == REPLY else made.arguments if made else None
        if item_id:
            ids = (made.id or "",) if made else ()
            yield ReplyItem(key_of(reference_hash(item_id)), key, len(text or ""), ids)


def resolved(call: Call, index: Index, known: dict[Key, ReplyItem]) -> Call:
    """The call as if it had sent the items that it refers to. `known` saves looking them up on every turn."""

    def stand_in(message: StoredMessage) -> StoredMessage:
        if (key := key_of(message.hash)) not in known:
            known.update({i.reference: i for node in index.marked(message_mark(key), 1) for i in node.items})
        if (item := known.get(key)) is None:
            return message
        kind = "resolved" if item.hash.voice == SILENT else "message"
        return replace(message, kind=kind, hash=item.hash, chars=item.chars, tool_call_ids=item.tool_call_ids)

    if not has_references(call):
        return call
    if len(known) > _REMEMBERED_ITEMS:
        known.clear()
    return replace(call, messages=tuple(stand_in(m) if m.kind == REFERENCE else m for m in call.messages))


def spelled_out(prompt: Prompt, index: Index) -> Node | None:
    """The call whose reply stands inside the request's last assistant message.

    With only a wrapper around it, that is a form of the reply from now on. With more, it is a rewrite.
    """
    at, keys = prompt.closed - 1, prompt.keys
    if at < 1 or keys[at].voice != REPLY or keys[at - 1].voice in ASSISTANT:
        return None
    text = prompt.messages[at].fingerprints

    def holders(mark: int) -> Iterator[Node]:
        own = (node for node in index.marked(mark) if not node.is_aside and prompt.may_join(node))
        return (node for node in own if node.quotable.places_in(text) and not index.child(node))

    for node in holders(message_mark(keys[at - 1])):
        is_new_form = node.reply and (keys[at],) not in node.replies
        if node.sent[-2:] == keys[:at][-2:] and is_new_form and _is_only_wrapped(node, text):
            return index.put(replace(node, replies=((keys[at],), *node.replies)))
    if index.marks.latest(message_mark(keys[at]), 1):
        return None
    found = (node for passage in telling(text)[-CANDIDATES:] for node in holders(replied_mark(passage)))
    return next((n for n in found if [k for k in n.sent if k.voice == USER][-1:] == [keys[at - 1]]), None)


def _is_only_wrapped(node: Node, text: Passages) -> bool:
    at = node.quotable.places_in(text)[0]
    around = text[:at] + text[at + node.quotable.length :]
    return node.awaits_a_result or (len(around) <= _WRAPPING and not telling(around))


def with_filled_defaults(parent: Node, prompt: Prompt, change: Alignment, index: Index) -> Node | None:
    """The parent with one more form of its reply, if its tool calls came back with more arguments."""
    if change.is_echoed or not parent.argument_names:
        return None
    new = [at for at in change.added if prompt.keys[at].voice in ASSISTANT]
    names = iter(parent.argument_names)
    messages = filter(None, (restore(prompt.call.protocol, prompt.messages[at]) for at in new))
    if tuple(_with_only(names, message) for message in messages) not in parent.replies:
        return None
    return index.put(replace(parent, replies=(tuple(prompt.keys[at] for at in new), *parent.replies)))


def argument_names(call: Call) -> tuple[tuple[int, ...], ...]:
    return tuple([tuple(map(_name_hash, _arguments(made.arguments))) for made in call.own_tool_calls])


def _with_only(names: Iterator[tuple[int, ...]], message: Message) -> Key:
    parts = list(message.parts)
    for use in message.own_tool_uses:
        given = next(names, ())
        kept = {name: value for name, value in _arguments(use.arguments).items() if _name_hash(name) in given}
        parts[parts.index(use)] = replace(use, arguments=to_column(kept))
    return key_of(meaning_hash(replace(message, parts=tuple(parts))))


def _arguments(text: str | None) -> Json:
    try:
        return as_object(loads(text or "{}"))
    except NotJSON:
        return {}


def _name_hash(name: str) -> int:
    return crc32(name.encode(errors="replace")) & 0xFFFF
