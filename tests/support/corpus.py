"""Real traffic from a folder beside the checkout, or from TAPEDUCK_CORPUS. It is not part of the project."""

import gzip
import json
import os
from pathlib import Path

FOLDER = Path(os.environ.get("TAPEDUCK_CORPUS") or Path(__file__).parents[3] / "shared" / "corpus")


def read(name):
    with gzip.open(FOLDER / name, "rb") as file:
        return [json.loads(line) for line in file]


def turns(conversation):
    """Each call of a conversation, as its messages and its reply."""
    messages = conversation["messages"]
    return [(messages[:i], message) for i, message in enumerate(messages) if message["role"] == "assistant"]


def cut(data, rng, most=12):
    """The bytes in pieces, split at random places."""
    places = sorted({rng.randrange(len(data) + 1) for _ in range(rng.randrange(most))})
    return [data[a:b] for a, b in zip([0, *places], [*places, len(data)], strict=True) if a < b]
