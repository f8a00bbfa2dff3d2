"""Whether a reply and its tool calls fit the JSON schemas of the request."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tapeduck.replay.diff.changes import Change
from tapeduck.replay.diff.structure import arguments
from tapeduck.replay.diff.words import quoted
from tapeduck.wire.jsontext import NotJSON, dumps, loads
from tapeduck.wire.message import strip_thinking
from tapeduck.wire.paths import write_path
from tapeduck.wire.reply import Reply
from tapeduck.wire.request import Request


def schema_changes(old: Reply, new: Reply, request: Request) -> list[Change]:
    faults = dict(_misfits(new, request))
    known = dict(_misfits(old, request)) if faults else {}
    return [
        Change("schema", "action", None, why, tool, tool) for tool, why in faults.items() if tool not in known
    ]


def _misfits(reply: Reply, request: Request) -> Iterator[tuple[str | None, str]]:
    """The tool whose arguments do not fit, or None for the reply itself, and why."""
    if reply.final_text and not reply.tool_calls and request.output_format:
        try:
            fault = _fault(loads(strip_thinking(reply.final_text)), request.output_format.schema)
        except NotJSON:
            fault = "it is not JSON"
        if fault:
            yield None, fault
    for call in reply.tool_calls:
        schema = next((tool.schema for tool in request.tools if tool.name == call.name), None)
        if fault := _fault(arguments(call), schema):
            yield call.full_name, fault


def _fault(value: Any, schema: Any) -> str | None:
    if not isinstance(schema, dict):
        return None
    try:
        error = next(_validator(dumps(schema)).iter_errors(value), None)
    except Exception:  # a recorded schema may be wrong in any way, or refer to a remote one
        return None
    if error is None:
        return None
    place = write_path(tuple(error.absolute_path))
    return f"{place}{': ' * bool(place)}{quoted(error.message, 120)}"


@lru_cache(maxsize=256)
def _validator(text: bytes) -> Any:
    import jsonschema  # slow to import, and many runs have no schema
    import referencing

    schema = loads(text)
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry())  # an empty registry fetches nothing
