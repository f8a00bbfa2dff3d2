"""One conversation: a branch as a chat, its pictures, and the fate of a fact."""

from collections.abc import Sequence
from typing import Any

from tapeduck.diagnose.checks.tokens import window_of
from tapeduck.diagnose.explain.asides import asides_of, threads_of
from tapeduck.diagnose.explain.loading import explain, load_tree
from tapeduck.diagnose.explain.tree import Tree
from tapeduck.diagnose.explain.why import Trace, fact_pattern, holds
from tapeduck.diagnose.findings import SEVERITIES
from tapeduck.matches import finder
from tapeduck.store.archive import Archive
from tapeduck.store.records import Call
from tapeduck.ui import chat, commands, pictures
from tapeduck.ui.visit import NotFound, View, Visit
from tapeduck.ui.waterfall import Spending


def conversation(visit: Visit) -> View:
    """`at` names a call, and so the branch. `fact` is the text to follow."""
    archive, fact = visit.archive, visit.query.get("fact")
    conversation_id = visit.resolve("conversation", visit.query.get("id", ""))
    tree = load_tree(archive, conversation_id)
    if not tree.turns:
        raise NotFound("The calls of this conversation have just been removed or linked to another.")
    asides = asides_of(tree)
    path = chat.branch_through(tree, _turn_at(tree, visit.query.get("at")), asides)
    views = chat.turn_views(tree, asides, path)
    calls = [tree.turns[index].call for index in path]
    patterns = [finder(spelling) for spelling in archive.spellings(fact)] if fact else []
    holders = {
        at for at, line in enumerate(tree.lines) if any(one.search(line.text or "") for one in patterns)
    }
    declared = tree.turns[path[-1]].window.max_tokens
    window = declared or window_of(calls[-1], archive.pricing)
    found = [(finding, turn.call) for turn in tree.turns for finding in turn.findings]
    matching = _matching(views, fact) if fact else {}
    threads = threads_of(tree)
    values = {
        "conversation_id": conversation_id,
        "about": _about([turn.call for turn in tree.turns]),
        "findings": sorted(found, key=lambda pair: SEVERITIES.index(pair[0].severity)),
        "turn_views": views,
        "shown": {call.call_id for call in calls},
        "threads": threads,
        "thread_calls": {one.number: [tree.turns[at].call for at in one.turns] for one in threads.values()},
        "spending_of": Spending.of,
        "costliest": _costliest(views),
        "fact": fact,
        "matching": matching,
        "trace": _trace(archive, tree, fact, bool(matching)) if fact else None,
        "map": pictures.context_map(tree, path, holders),
        "tokens": pictures.token_chart(calls, window),
        "window": window,
        "is_window_declared": bool(declared),
        "cached_share": _cached_share([turn.call for turn in tree.turns]),
        "nodes": pictures.tree_nodes(tree, path),
        "offer": commands.for_conversation(archive, conversation_id, [t.call for t in tree.turns]),
    }
    return View("conversation", values)


def _turn_at(tree: Tree, call_id: str | None) -> int | None:
    found = tree.index_of(call_id) if call_id else None
    if call_id and found is None:
        raise NotFound(f"This conversation has no call {call_id!r}.")
    return found


def _costliest(views: Sequence[chat.TurnView]) -> tuple[Call, float] | None:
    """The turn that cost most, together with the calls that serve it."""
    costs = [
        (view.turn.call, sum(one.turn.call.cost_usd or 0 for one in view.with_nested())) for view in views
    ]
    return max(costs, key=lambda pair: pair[1]) if len({cost for _, cost in costs}) > 1 else None


def _matching(views: Sequence[chat.TurnView], fact: str) -> dict[str, str]:
    """The calls whose part of the chat has the text, and where. That may be what no request holds."""
    search, found = finder(fact).search, {}
    for view in (inner for outer in views for inner in outer.with_nested()):
        call = view.turn.call
        pieces = [(one, piece) for one in (*view.asked, *view.answered) for piece in one.pieces or ()]
        places = [("error", call.error or "")] + [
            (bubble.role + " message" if piece.block.kind == "text" else piece.block.label, piece.block.text)
            for bubble, piece in pieces
        ]
        if place := next((place for place, text in places if search(text)), None):
            found[call.call_id] = place
    return found


def _trace(archive: Archive, tree: Tree, fact: str, is_marked: bool) -> Trace | None:
    """What `why` says. None where "never sent" would mislead: the text is in reasoning, or inside a word."""
    trace = explain(archive, tree, fact)
    if is_marked and trace.verdict == "never_sent":
        pattern = fact_pattern([fact])
        return trace if any(holds(line.text, pattern) for line in tree.lines) else None
    return trace


def _about(calls: Sequence[Call]) -> dict[str, Any]:
    def distinct(name: str) -> list[str]:
        return list(dict.fromkeys(filter(None, (getattr(call, name) for call in calls))))

    return {
        "started_at": calls[0].started_at,
        "spending": Spending.of(calls),
        "is_inferred": all(call.inferred for call in calls),
        "users": distinct("user_id"),
        "models": distinct("model"),
        "versions": distinct("code_version"),
    }


def _cached_share(calls: Sequence[Call]) -> float | None:
    """As from the `conversations` view: `cached_tokens / input_tokens`."""
    cached = [call.cached_tokens for call in calls if call.cached_tokens is not None]
    total = sum(call.input_tokens or 0 for call in calls)
    return sum(cached) / total if cached and total else None
