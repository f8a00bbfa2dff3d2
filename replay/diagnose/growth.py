"""The node that a checked call becomes.

Only fresh messages join what was said. Copies, leaks and rewrites stay strays, so a later request that
is right again is not blamed for lacking them.
"""

from msgspec.structs import replace

from tapeduck.replay.diagnose.checks.losses import is_summarised
from tapeduck.replay.diagnose.checks.scene import Scene
from tapeduck.replay.diagnose.node import STRAY, Branch, Node
from tapeduck.replay.diagnose.prompt import ASSISTANT, CHARS_PER_TOKEN, Keys, reply_forms
from tapeduck.replay.diagnose.summaries import PROMPT_SIZES
from tapeduck.store.records import Call
from tapeduck.store.wire.messages import SYSTEM, USER


def grow(scene: Scene, call: Call, number: int, questions: int, faults: dict[str, int]) -> Node:
    """`call` has its links."""
    prompt, parent = scene.prompt, scene.link.parent
    said, sent, places = ((), (), None) if call.purpose else _history(scene)
    is_prefilled = bool(prompt.keys) and prompt.keys[-1][0] in ASSISTANT and bool(scene.link.change.added)
    is_question = bool(prompt.keys) and prompt.keys[-1][0] == USER
    replied = max(call.output_tokens or 0, len(call.reply_text or "") // CHARS_PER_TOKEN)
    is_pending = scene.overwritten is not None and scene.overwritten.ended > prompt.started
    rival = scene.rival or (scene.overwritten if is_pending else None)
    return Node(
        id=number,
        parent=parent.id if parent else None,
        call_id=call.call_id,
        turn=None if call.purpose else (call.turn or 1),
        questions=questions,
        started=prompt.started,
        ended=prompt.ended,
        is_ok=call.outcome == "ok",
        is_vague=call.outcome != "ok"
        or call.cut
        or is_prefilled
        or call.finish_reason in ("length", "content_filter"),
        said=said,
        sent=sent,
        places=places,
        replies=reply_forms(call),
        asked_chars=prompt.messages[-1].chars if is_question else parent.asked_chars if parent else 0,
        tokens=max(call.input_tokens or 0, prompt.estimate) + replied,
        input_tokens=call.input_tokens,
        estimate=prompt.estimate,
        revision=prompt.revision if prompt.assembly else None,
        rival=rival.id if rival else None,
        branch=_branch(scene, call, said, faults),
    )


def _history(scene: Scene) -> tuple[Keys, Keys, tuple[int, ...] | None]:
    """What has been said, what was sent, and where the one stands in the other."""
    prompt, change = scene.prompt, scene.link.change
    keys, fresh = prompt.keys, _fresh(scene)
    said = change.said + tuple([keys[at] for at in fresh])
    if change.is_extension and change.before is change.said and len(fresh) == len(change.added):
        return said, said, None
    carried = change.before if prompt.is_chained else ()
    sent = carried + keys
    places = [*change.places, *[STRAY] * (len(sent) - len(change.places))]
    for place, at in enumerate(fresh, start=len(change.said)):
        places[len(carried) + at] = place
    return (said, said, None) if sent == said else (said, sent, tuple(places))


def _fresh(scene: Scene) -> list[int]:
    prompt, parent, end = scene.prompt, scene.link.parent, scene.link.change.gaps[-1]
    keys = prompt.keys
    stop = len(keys)
    while stop and keys[stop - 1][0] in ASSISTANT:
        stop -= 1
    # What an app holds of a reply that broke off is taken for that reply.
    start = 0 if parent is None or (parent.is_vague and prompt.closed == end.at + 1) else prompt.closed
    strays = [at for at, origin in scene.origins.items() if origin.kind in ("copy", "foreign")]
    return [at for at in end.new if start <= at < stop and at not in strays]


def _branch(scene: Scene, call: Call, said: Keys, faults: dict[str, int]) -> Branch:
    parent, change = scene.link.parent, scene.link.change
    old = parent.branch if parent else _first_branch(scene, said)
    first = call.messages[0] if call.messages else None
    system = first if first and first.hash[0] == SYSTEM and first.chars else None
    counts = (parent.input_tokens if parent else None, call.input_tokens)
    sizes, has_changed_lead = old.prompt_sizes, old.has_changed_lead
    if scene.setup.system != old.setup.system and scene.setup.system and old.setup.system:
        sizes = (*(sizes[1 - PROMPT_SIZES :] or [old.setup.system_chars]), scene.setup.system_chars)
        has_changed_lead |= scene.setup.system[0] != old.setup.system[0]
    return replace(
        old,
        conversation=call.conversation_id,
        inferred=bool(call.inferred),
        user=call.user_id or old.user,
        code_version=call.code_version,
        setup=scene.setup,
        starts_with_system=system is not None,
        has_instructions=system is not None and (system.raw or b"").startswith(b'"'),
        is_summarised=old.is_summarised or any(is_summarised(scene, gap) for gap in change.gaps if gap.lost),
        counts_move=old.counts_move or (None not in counts and counts[0] != counts[1]),
        has_cached=old.has_cached or bool(call.cached_tokens),
        state=old.state if scene.state is None else scene.state,
        faults=faults,
        prompt_sizes=sizes,
        has_changed_lead=has_changed_lead,
    )


def _first_branch(scene: Scene, said: Keys) -> Branch:
    preamble = next((at for at in reversed(range(len(said))) if said[at][0] == USER), 0)
    return Branch(scene.prompt.started, preamble, scene.setup)
