"""How often a verdict agrees with the labels on real pairs of replies.

python -m benchmarks.verdict_accuracy [--half held-out|tuning] [--meaning] [--pairs N]

Each set is halved by a hash of the prompt, so all edits of one summary fall into the same half. Work on
the rules with the tuning half alone: the held-out half gives the published figures.
"""

import argparse
from collections import defaultdict
from hashlib import sha256
from typing import Any

from tapeduck.replay.diff.verdict import compare
from tapeduck.wire.message import Message
from tapeduck.wire.reply import Reply
from tapeduck.wire.request import Request
from tests.support import corpus

Pair = dict[str, Any]


def is_held_out(pair: Pair) -> bool:
    return sha256(pair["prompt"].encode()).digest()[0] % 2 == 1
