"""Paths into JSON, such as `messages[0].content`, `messages[*].name` or `metadata.*`."""

import json
import re
from typing import Any

from tapeduck.store.errors import UsageError

Path = tuple[str | int | None, ...]
"""None stands for every key or item."""

_STEP = re.compile(r"""\[(?:(-?\d+)|\*?|"([^"]*)"|'([^']*)')\]|(?:^|\.)([^.\[\]]+)""")
_PLAIN_KEY = re.compile(r"[^\W\d][\w-]*")


def parse_path(text: str) -> Path:
    rest = text.strip().removeprefix("$")
    steps: list[str | int | None] = []
    at = 0
    while at < len(rest) or not steps:
        if not (step := _STEP.match(rest, at)):
            raise UsageError(f"{text!r} is not a path such as user, metadata.run or messages[0].content.")
        index, key = step[1], step[2] or step[3] or step[4]
        steps.append(int(index) if index else None if key is None or step[4] == "*" else key)
        at = step.end()
    return tuple(steps)


def write_path(path: Path) -> str:
    """In the form that `parse_path` reads."""
    steps = (
        f".{step}" if isinstance(step, str) and _PLAIN_KEY.fullmatch(step) else f"[{json.dumps(step)}]"
        for step in path
    )
    return "".join(steps).removeprefix(".")


def without(value: Any, path: Path) -> Any:
    """A copy with nothing at the path. An item of a list becomes None, so the others keep their places."""
    step, rest = path[0], path[1:]
    if isinstance(value, dict):
        hit = {key for key in value if step is None or key == str(step)}
        return {k: without(v, rest) if k in hit else v for k, v in value.items() if rest or k not in hit}
    if isinstance(value, list):
        return [
            (without(item, rest) if rest else None)
            if step is None or str(step) in (str(index), str(index - len(value)))
            else item
            for index, item in enumerate(value)
        ]
    return value
