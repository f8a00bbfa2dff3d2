"""What `check` could not check, and what would help. A clean result is worth only as much as this allows."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.tracker import LINKABLE
from tapeduck.store.archive import Archive
from tapeduck.store.ids import short_id
from tapeduck.store.selection import Selection
from tapeduck.terminal import count_of
from tapeduck.wire.jsontext import as_json
from tapeduck.wire.registry import sql_names

_COUNTS = f"""
    SELECT count(*), count(*) FILTER ({LINKABLE}),
        count(*) FILTER (endpoint IN {sql_names("is_conversation")} OR {LINKABLE}),
        count(*) FILTER ({LINKABLE} AND user_id IS NULL),
        count(*) FILTER ({LINKABLE} AND inferred IS NOT false)
    FROM calls WHERE call_id IN ({{selected}})"""

_USERS = "SELECT call_id, user_id FROM calls WHERE call_id IN ?"
# The size of each request that has a full window: every question from the first clip on.
_CLIPPED = """
    SELECT any_value(upstream), any_value(message_count), count(*) FILTER (hash ^@ '2'),
        any_value(coalesce(input_tokens, request_bytes // 4))
    FROM (
        SELECT * FROM calls
        JOIN (SELECT conversation_id, min(started_at) AS since FROM calls WHERE call_id IN $ids GROUP BY ALL)
            USING (conversation_id)
        WHERE started_at >= since AND turn IS NOT NULL AND window_config IS NULL
        ORDER BY started_at DESC LIMIT 500
    ) JOIN messages USING (call_id)
    GROUP BY call_id HAVING arg_max(hash, position) ^@ '2'"""

_FEWEST_CLIPPED = 3
_STEADY_MESSAGES, _STEADY_TOKENS = 2, 0.7


class Coverage(Struct, frozen=True):
    calls: int
    checked: int
    chat_calls: int
    without_user: int
    without_conversation: int

    def gaps(self) -> Iterator[str]:
        if unread := self.chat_calls - self.checked:
            yield f"Not checked: {count_of(unread, 'call')} that could not be decoded. See `calls.notes`."
        if others := self.calls - self.chat_calls:
            yield f"Not checked: {count_of(others, 'call')} with no history that tapeduck can read."
        if self.without_user:
            calls = count_of(self.without_user, "call")
            yield f"No user id in {calls}: a session that users share cannot be seen."
        if self.without_conversation:
            calls = count_of(self.without_conversation, "call")
            yield f"No conversation id in {calls}: a lost history looks like a new conversation."
        if self.without_user or self.without_conversation:
            yield "To mend that, send extra_headers=tapeduck.headers(user=user.id, conversation=chat.id)"


def read_coverage(archive: Archive, selection: Selection) -> Coverage:
    sql, values = archive.resolve(selection).query()
    return Coverage(*archive.query(_COUNTS.replace("{selected}", sql), values).rows[0])


def leak_summaries(archive: Archive, findings: Sequence[Finding]) -> Iterator[str]:
    """For each call whose words went astray, every user who was sent them."""
    leaks = [f for f in findings if f.kind == "cross_conversation_leak" and f.severity == "error"]
    ids = list({call_id for leak in leaks for call_id in (leak.call_id, leak.related_call_id) if call_id})
    users = dict(archive.query(_USERS, [ids]).rows) if ids else {}
    for source in dict.fromkeys(leak.related_call_id for leak in leaks if leak.related_call_id in users):
        sent = {users.get(one.call_id) or "an unnamed user" for one in leaks if one.related_call_id == source}
        said = f"What {users[source] or 'a user'} said or was told in call {short_id(source or '')}"
        yield f"{said} was sent to {', '.join(sorted(sent))}."


def window_advice(archive: Archive, findings: Sequence[Finding]) -> str | None:
    """The config that would declare the window, if the histories are clipped to a steady size."""
    clips = [f.call_id for f in findings if f.kind == "history_clipped" and f.severity == "error"]
    rows = archive.query(_CLIPPED, {"ids": clips[-200:]}).rows if clips else []
    if len(rows) < _FEWEST_CLIPPED:
        return None
    upstreams, messages, turns, tokens = zip(*rows, strict=True)
    if len(set(turns)) == 1 and turns[0] > 1:
        limit = f"max_turns = {turns[0]}"
    elif max(messages) - min(messages) <= _STEADY_MESSAGES and min(turns) > 1:
        limit = f"max_messages = {min(messages)}"
    elif min(tokens) >= _STEADY_TOKENS * max(tokens) and min(turns) > 1:
        limit = f"max_tokens = {max(tokens)}"
    else:
        return None
    scope = f"upstream = {as_json(upstreams[0])}, " if len(set(upstreams)) == 1 and upstreams[0] else ""
    line = f'windows = [{{ {scope}window = {{ strategy = "sliding", {limit} }} }}]'
    return f"The clipped histories have a steady size. If that is meant, put this under [check]:\n{line}"
