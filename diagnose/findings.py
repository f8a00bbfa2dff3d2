"""What the checks report."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from tapeduck.store.records import Row

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")

KINDS = {
    "system_prompt_dropped": "lost its system or developer prompt",
    "history_clipped": "lost its oldest turns",
    "message_dropped": "lost a message from the middle",
    "message_duplicated": "repeats a message that was said once",
    "history_reordered": "has turns out of order",
    "history_rewritten": "holds an assistant message that the model never said",
    "cross_conversation_leak": "holds words from another conversation",
    "lost_update": "lacks a turn that ran at the same time as its neighbour",
    "stale_history": "was built from an older history",
    "tool_pairing": "has a tool call with no result, or a result with no call",
    "role_sequence": "has an impossible order of roles",
    "user_changed": "belongs to another user than the turns before it",
    "state_changed": "lost or changed a key of the state",
    "window_pressure": "nears or passes the model's window",
    "tool_result_broken": "holds a tool result that the model cannot use",
    "tool_loop": "repeats one tool call and its result, with no progress",
    "template_unfilled": "has a system prompt with a placeholder in it",
    "reasoning_dropped": "lacks the reasoning of an open tool call",
    "cache_break": "lost the prompt cache",
}
"""Each kind, and what it says of a request."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A row of the `findings` view."""

    kind: str
    severity: Severity
    call_id: str
    related_call_id: str | None = None
    conversation_id: str | None = None
    code_version: str | None = None
    detail: str


def finding_row(call_id: str, findings: Iterable[Finding]) -> Row:
    """The row that makes these, and no others, the findings of a call."""
    stored = ("kind", "severity", "related_call_id", "detail")
    found = [{name: getattr(finding, name) for name in stored} for finding in findings]
    return Row("finding_rows", {"call_id": call_id, "checked_at": datetime.now(UTC), "findings": found})
