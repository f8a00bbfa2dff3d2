"""How strongly a request that names no conversation points to a call. One telling message weighs 1."""

from collections.abc import Mapping

from tapeduck.diagnose.link.align import Alignment, Gap
from tapeduck.diagnose.link.node import ASSISTANT, UNSAID, Key, Node
from tapeduck.diagnose.link.prompt import Prompt
from tapeduck.wire.meaning import REPLY, USER

ENOUGH = 0.5
"""To link the two."""
SURE = 1.2
"""To call a difference between them a fault."""

_TOOL_WEIGHT = 0.2
_EXAMPLE_WEIGHT = 0.1
_DOUBT_BY_VOICE = {USER: 1.0, **dict.fromkeys(ASSISTANT, 0.5)}


def weigh(node: Node, change: Alignment, prompt: Prompt, homes: Mapping[Key, int], has_child: bool) -> float:
    """`homes` says, for some keys, how many conversations have said them."""
    spoken = tools = 0.0
    for index, place in enumerate(change.places):
        key = prompt.keys[index]
        if place == UNSAID:
            continue
        if place < node.preamble:
            tools += _EXAMPLE_WEIGHT
        elif key.voice in (USER, REPLY):
            spoken += _worth(prompt.is_telling(index), homes.get(key))
        else:
            tools += _TOOL_WEIGHT
    against = sum(_doubt(gap, node, change, prompt, homes) for gap in change.gaps)
    # Strangers with one task make the same tool calls, so those count only if little speaks against.
    weight = spoken + (tools if against <= ENOUGH else min(tools, 2 * _TOOL_WEIGHT)) - against
    is_whole = change.is_echoed and not any(gap.lost for gap in change.gaps)
    return weight + is_whole - (ENOUGH if has_child else 0)


def _worth(is_telling: bool, homes: int | None) -> float:
    if homes is None:
        return 0.5
    if homes > 1:
        return 0.4 if is_telling else 0.2
    return 1.0 if is_telling else 0.6


def _doubt(gap: Gap, node: Node, change: Alignment, prompt: Prompt, homes: Mapping[Key, int]) -> float:
    """How much it speaks against the link that the request has other messages here."""
    new = [index for index in gap.new if index < prompt.closed]
    lost = [place for place in gap.lost if place >= node.preamble]
    if not new or (gap.lost and not lost):
        return 0.0
    if {prompt.keys[i].words for i in new} <= {change.said[place].words for place in lost}:
        return -ENOUGH  # the same words in another role
    if not lost:
        return min(0.25 * len(new), 1.5)
    is_summary = len(new) <= 2 and len(lost) > len(new) and not any(homes.get(prompt.keys[i]) for i in new)
    if is_summary:
        return 0.2 * len(new)
    is_last_question = len(new) == len(lost) == 1 and USER not in [k[0] for k in change.said[lost[0] + 1 :]]
    if is_last_question and change.said[lost[0]].voice == USER:
        # Retrieved context is often put into the question for one turn, and then left out.
        return 0.0 if 2 * prompt.messages[new[0]].chars < node.asked_chars else 1.0
    return sum(_DOUBT_BY_VOICE.get(prompt.keys[i].voice, 0.1) for i in new)
