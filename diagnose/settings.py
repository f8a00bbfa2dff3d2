"""The settings of the history checks."""

from difflib import get_close_matches
from typing import Annotated, Self

from pydantic import Field, model_validator

from tapeduck.diagnose.findings import KINDS, Severity
from tapeduck.store.settings import Section


class SqlCheck(Section):
    """A query that returns `call_id`, and optionally `detail` and `related_call_id`."""

    query: str
    severity: Severity = "warning"


class CheckSettings(Section):
    mute: tuple[str, ...] = ()
    severity: dict[str, Severity] = {}
    immutable_state: tuple[str, ...] = ()
    """Keys of the state snapshot, such as `customer.id`, whose value must never change."""
    window_share: float = Field(default=0.9, gt=0, le=1)
    """The share of the model's window from which a request counts as near it."""
    sql: dict[Annotated[str, Field(pattern=r"^\w+$")], SqlCheck] = {}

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
