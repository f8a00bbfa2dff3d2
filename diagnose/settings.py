"""The settings of the history checks."""

from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tapeduck.diagnose.findings import KINDS, Severity
from tapeduck.store.records import Call
from tapeduck.store.settings import Section
from tapeduck.wire.endpoints import route
from tapeduck.wire.jsontext import as_json_text, as_object, loads, to_column


class SqlCheck(Section):
    """A query that returns `call_id`, and optionally `detail` and `related_call_id`."""

    query: str
    severity: Severity = "warning"


class DeclaredWindow(Section):
    """For the calls that carry no window of their own, whenever they were recorded."""

    upstream: str | None = None
    """The name or the URL of the upstream that the app calls."""
    tag: Annotated[str, Field(pattern=r"^[^=]+=")] | None = None
    window: dict[str, Any]

    def covers(self, call: Call) -> bool:
        places = (None, route(call.path)[0], call.upstream, f"{call.upstream}/")
        name, _, value = (self.tag or "").partition("=")
        has_tag = self.tag is None or as_json_text(as_object(loads(call.tags or "{}")).get(name)) == value
        return self.upstream in places and has_tag


class CheckSettings(Section):
    mute: tuple[str, ...] = ()
    severity: dict[str, Severity] = {}
    immutable_state: tuple[str, ...] = ()
    """Keys of the state snapshot, such as `customer.id`, whose value must never change."""
    window_share: float = Field(default=0.9, gt=0, le=1)
    """The share of the model's window from which a request counts as near it."""
    sql: dict[Annotated[str, Field(pattern=r"^\w+$")], SqlCheck] = {}
    windows: tuple[DeclaredWindow, ...] = ()
    """The first that covers a call applies."""

    def window_for(self, call: Call) -> str | None:
        return next((to_column(one.window) for one in self.windows if one.covers(call)), None)

    @model_validator(mode="after")
    def _kinds_exist(self) -> Self:
        for name in self.sql.keys() & KINDS.keys():
            raise ValueError(f"the SQL check {name} has the name of a built-in kind")
        known = [*KINDS, *self.sql]
        for kind in (*self.mute, *self.severity):
            if kind not in known:
                near = get_close_matches(kind, known, n=1)
                hint = f"did you mean {near[0]}" if near else f"the kinds are {', '.join(known)}"
                raise ValueError(f"there is no kind of finding {kind!r} ({hint})")
        return self
