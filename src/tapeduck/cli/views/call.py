"""One call, as `show` prints it."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import to_builtins
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tapeduck.cli.output import console, facts
from tapeduck.cli.views.block import block_label, block_text
from tapeduck.cli.views.finding import finding_line
from tapeduck.diagnose.explain.budget import TokenBudget, token_budget
from tapeduck.diagnose.explain.inputs import own_input, tools_by_name
from tapeduck.diagnose.findings import Finding
from tapeduck.store.records import Call
from tapeduck.terminal import printable
from tapeduck.transfer.call_fields import JSON_FIELDS
from tapeduck.wire.blocks import ToolUses, blocks_of, tool_uses
from tapeduck.wire.jsontext import loads
from tapeduck.wire.message import Message
from tapeduck.wire.stored import restore

_CUT = {"length": ", cut at its limit of tokens", "content_filter": ", cut by a content filter"}


def call_document(call: Call, window: int | None, findings: Sequence[Finding]) -> dict[str, Any]:
    """For `--format json`: the columns of `calls`, and then what `print_call` adds to them."""
    columns = {name: getattr(call, name) for name in takewhile("messages".__ne__, Call.__struct_fields__)}
    return (
        columns
        | {name: loads(columns[name]) for name in JSON_FIELDS if columns[name] is not None}
        | {
            "started_at": call.started_at.isoformat(),
            "messages": [{"role": one.role, "text": one.text} for one in own_input(call).messages],
            "tools": tools_by_name(call),
            "tool_calls": msgspec.to_builtins(call.tool_calls),
            "budget": to_builtins(token_budget(call, window)) if call.messages else None,
            "findings": [to_builtins(finding) for finding in findings],
        }
    )


def print_call(
    call: Call, window: int | None = None, findings: Sequence[Finding] = (), parent: Call | None = None
) -> None:
    """`window` is the model's, in tokens. In a chain, only the `parent` has the calls that results answer."""
    out = console()
    counts = {
        "in": call.input_tokens,
        "cached": call.cached_tokens,
        "written to the cache": call.cache_write_tokens or None,
        "out": call.output_tokens,
        "reasoning": call.reasoning_tokens,
    }
    source = {
        "config": " at your prices",
        "gateway": " says the gateway",
        "list": " at list prices",
        None: "",
    }[call.cost_source]
    timing = {"in all": call.duration_ms, "to the first token": call.first_token_ms}
    out.print(
        facts(
            [
                ("call", call.call_id),
                ("started", f"{call.started_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"),
                ("request", f"{call.method} {call.path}" + (f" → {call.upstream}" if call.upstream else "")),
                ("model", call.model),
                ("answered by", call.response_model if call.response_model != call.model else None),
                ("outcome", call.outcome + (f" (HTTP {call.status})" if call.status else "")),
                ("error", call.error),
                (
                    "time",
                    ", ".join(f"{ms:,.0f} ms {what}" for what, ms in timing.items() if ms is not None)
                    or None,
                ),
                ("tokens", ", ".join(f"{n:,} {what}" for what, n in counts.items() if n is not None) or None),
                ("cost", None if call.cost_usd is None else f"${call.cost_usd:.6f}{source}"),
                ("service tier", call.service_tier),
                ("budget", _budget(token_budget(call, window)) if call.messages else None),
                (
                    "conversation",
                    f"{call.conversation_id} (inferred)" if call.inferred else call.conversation_id,
                ),
                ("thread", call.thread_id),
                ("turn", call.turn),
                ("continues", call.parent_call_id),
                ("serves", call.caller_call_id),
                ("response id", call.response_id),
                ("user", call.user_id),
                ("code version", call.code_version),
                ("window", call.window_config),
                ("assembly", call.assembly),
                ("state", call.state),
                ("tags", call.tags),
                ("purpose", call.purpose),
                ("params", call.params),
                ("tools", ", ".join(tools_by_name(call)) or None),
                ("fingerprint", call.request_sha256),
                ("kept as", _caveats(call)),
                *(("note", note) for note in call.notes),
                *(("finding", finding_line(finding)) for finding in findings),
            ]
        )
    )
    uses: ToolUses = {made.id: made for made in parent.tool_calls if made.id} if parent else {}
    for position, message in enumerate(call.messages):
        out.print(Text(f"\n[{position}] {printable(message.role, one_line=True)}", "bold"))
        if typed := restore(call.protocol, message):
            out.print(_indented(_parts([typed], uses)))
            uses = {**uses, **tool_uses([typed])}
        else:
            out.print(_indented(Text(f"({message.chars:,} characters, not kept)", "dim")))
    reason = call.finish_reason
    ending = f" ({printable(reason, one_line=True)}{_CUT.get(reason, '')})" if reason else ""
    for number, choice in enumerate(call.reply().choices):
        out.print(Text(f"\nreply {number + 1}" if number else f"\nreply{ending}", "bold green"))
        out.print(_indented(_parts(choice, tool_uses(choice))))


def _budget(budget: TokenBudget) -> str:
    parts = {
        "system": budget.system,
        "tools": budget.tools,
        "images": budget.images,
        "history": budget.history,
    }
    shares = " + ".join(f"{name} {tokens:,}" for name, tokens in parts.items())
    text = (
        f"{shares} = {budget.input:,} tokens ({'the split is' if budget.is_counted else 'all'} estimated)\n"
    )
    text += f"reserve {budget.reserve:,}" if budget.reserve else "no reserve"
    if budget.window is None or budget.free is None:
        return f"{text}; the model's window is unknown"
    left = f"{budget.free:,} free" if budget.free >= 0 else f"{-budget.free:,} too many"
    return f"{text}; {1 - budget.free / budget.window:.0%} of a window of {budget.window:,}, {left}"


def _caveats(call: Call) -> str | None:
    found = {"metadata only": call.tier == "metadata", "redacted": call.redacted, "cut": call.cut}
    return ", ".join(word for word, holds in found.items() if holds) or None


def _indented(body: Text | Table) -> Padding:
    return Padding(body, (0, 0, 0, 4), expand=False)


def _parts(messages: Sequence[Message], uses: ToolUses) -> Text | Table:
    """What a part is stands in a column of its own, where no recorded text can."""
    blocks = [block for message in messages for block in blocks_of(message, uses)]
    return (
        facts((block_label(block), Text(printable(block_text(block)))) for block in blocks)
        if blocks
        else Text("(empty)", "dim")
    )
