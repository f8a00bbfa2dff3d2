"""One conversation: a branch as a chat, its pictures, and the fate of a fact."""

from collections.abc import Sequence
from typing import Any

from tapeduck.diagnose.explain.budget import window_of
from tapeduck.diagnose.explain.loading import explain, load_tree
from tapeduck.diagnose.explain.tree import Tree
from tapeduck.diagnose.explain.why import Trace, trace_fact
from tapeduck.diagnose.findings import SEVERITIES
from tapeduck.diagnose.link.prompt import read_window
from tapeduck.store.archive import Archive
from tapeduck.store.records import Call
from tapeduck.ui import chat, commands, pictures
from tapeduck.ui.rendering import finder
from tapeduck.ui.visit import NotFound, View, Visit


def conversation(visit: Visit) -> View:
    """`at` names a call, and so the branch. `fact` is the text to follow."""
    archive, fact = visit.archive, visit.query.get("fact")
    conversation_id = visit.resolve("conversation", visit.query.get("id", ""))
    tree = load_tree(archive, conversation_id)
    if not tree.turns:
        raise NotFound("The calls of this conversation have just been removed or linked to another.")
    path = chat.branch_through(tree, _turn_at(tree, visit.query.get("at")))
    calls = [tree.turns[index].call for index in path]
    pattern = finder(fact) if fact else None
    holders = {at for at, line in enumerate(tree.lines) if pattern and pattern.search(line.text or "")}
    declared = read_window(calls[-1].window_config).max_tokens
    window = declared or window_of(calls[-1], archive.pricing.window)
    found = [(finding, turn.call) for turn in tree.turns for finding in turn.findings]
    values = {
        "conversation_id": conversation_id,
        "about": _about([turn.call for turn in tree.turns]),
        "findings": sorted(found, key=lambda pair: SEVERITIES.index(pair[0].severity)),
        "turn_views": chat.turn_views(tree, path),
        "fact": fact,
        "holders": holders,
        "trace": _trace(archive, tree, path[-1], fact) if fact else None,
        "map": pictures.context_map(tree, path, holders),
        "tokens": pictures.token_chart(calls, window),
        "window": window,
        "is_window_declared": bool(declared),
        "cached_share": _cached_share(calls),
        "nodes": pictures.tree_nodes(tree, path),
        "commands": commands.for_conversation(archive.folder, conversation_id),
    }
    return View("conversation", values)


def _turn_at(tree: Tree, call_id: str | None) -> int | None:
    found = next((index for index, turn in enumerate(tree.turns) if turn.call.call_id == call_id), None)
    if call_id and found is None:
        raise NotFound(f"This conversation has no call {call_id!r}.")
    return found


def _trace(archive: Archive, tree: Tree, end: int, fact: str) -> Trace:
    """Only the search for a summary's author needs more than the tree that is at hand."""
    trace = trace_fact(tree, fact, end)
    if trace.verdict == "lost_in_summary" and not trace.summary_call_id:
        return explain(archive, tree.turns[end].call.call_id, fact)
    return trace


def _about(calls: Sequence[Call]) -> dict[str, Any]:
    def distinct(name: str) -> list[str]:
        return list(dict.fromkeys(filter(None, (getattr(call, name) for call in calls))))

    costs = [call.cost_usd for call in calls if call.cost_usd is not None]
    return {
        "started_at": calls[0].started_at,
        "calls": len(calls),
        "cost": sum(costs) if costs else None,
        "unpriced": sum(call.cost_usd is None and call.outcome == "ok" for call in calls),
        "is_inferred": all(call.inferred for call in calls),
        "users": distinct("user_id"),
        "models": distinct("model"),
        "versions": distinct("code_version"),
    }


def _cached_share(calls: Sequence[Call]) -> float | None:
    """Over the calls that report it."""
    known = [call for call in calls if call.input_tokens and call.cached_tokens is not None]
    total = sum(call.input_tokens or 0 for call in known)
    return sum(call.cached_tokens or 0 for call in known) / total if total else None
