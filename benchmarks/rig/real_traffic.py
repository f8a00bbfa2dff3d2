"""The corpus's conversations, repeated without end.

Each repeat has other text: every word is swapped for another word of the corpus that is about as common,
and every number changes.
"""

import hashlib
import json
import random
import re
from collections import Counter
from itertools import count

from tests.support import corpus, traffic

_WORD = re.compile(r"(?<!\\)\b[A-Za-z]{3,}\b(?!\":)|(?<=[1-9])\d")


def reworded(conversations, seed):
    """The system prompt stays, as an app's does."""
    rng = random.Random(seed)
    texts = (m.get("content") or "" for one in conversations for m in one["messages"][1:])
    words = [w for w, _ in Counter(_WORD.findall(" ".join(texts))).most_common() if w.isalpha()]
    swaps = dict(zip("0123456789", rng.sample("0123456789", 10), strict=True))
    for start in range(0, len(words), 20):
        band = words[start : start + 20]
        swaps |= zip(band, rng.sample(band, len(band)), strict=True)

    def swap(text):
        return text and _WORD.sub(lambda match: swaps.get(match[0], match[0]), text)

    def message(old):
        new = {**old, "content": swap(old.get("content"))}
        if calls := old.get("tool_calls"):
            new["tool_calls"] = [
                {
                    **c,
                    "id": f"{c['id']}{seed}",
                    "function": {**c["function"], "arguments": swap(c["function"]["arguments"])},
                }
                for c in calls
            ]
        return new | ({"tool_call_id": f"{old['tool_call_id']}{seed}"} if "tool_call_id" in old else {})

    return [{"messages": [one["messages"][0], *map(message, one["messages"][1:])]} for one in conversations]


def calls():
    """Each a request, its response, and the name of its conversation."""
    conversations = corpus.read("conversations.jsonl.gz")
    for seed in count():
        for number, one in enumerate(reworded(conversations, seed) if seed else conversations):
            for messages, reply in corpus.turns(one):
                request = {"model": "gpt-4o", "messages": messages}
                size = len(json.dumps(request))
                usage = {"prompt_tokens": size // 4, "completion_tokens": len(json.dumps(reply)) // 4}
                response = traffic.completion(reply, usage=usage)
                response["id"] = (
                    "chatcmpl-" + hashlib.sha256(f"{seed} {number} {size}".encode()).hexdigest()[:29]
                )
                yield request, response, f"chat-{seed}-{number}"
