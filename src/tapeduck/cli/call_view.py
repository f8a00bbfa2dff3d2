"""One call, as `show` prints it."""

from rich.padding import Padding
from rich.text import Text

from tapeduck.cli.output import console, facts
from tapeduck.store.records import Call, Message, ToolCall
from tapeduck.store.terminal import printable
from tapeduck.store.wire.messages import message_value, tool_calls_of


def print_call(call: Call) -> None:
    out = console()
    counts = {
        "in": call.input_tokens,
        "cached": call.cached_tokens,
        "out": call.output_tokens,
        "reasoning": call.reasoning_tokens,
    }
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
                ("cost", None if call.cost_usd is None else f"${call.cost_usd:.6f}"),
                ("conversation", call.conversation_id),
                ("user", call.user_id),
                ("code version", call.code_version),
                ("window", call.window_config),
                ("assembly", call.assembly),
                ("state", call.state),
                ("tags", call.tags),
                ("purpose", call.purpose),
                ("params", call.params),
                ("fingerprint", call.request_sha256),
                ("kept as", _caveats(call)),
                *(("note", note) for note in call.notes),
            ]
        )
    )
    for position, message in enumerate(call.messages):
        out.print(Text(f"\n[{position}] {printable(message.role, one_line=True)}", "bold"))
        out.print(Padding(_message_text(message), (0, 0, 0, 4), expand=False))
    if call.reply_text or call.tool_calls or call.refusal:
        ending = f" ({printable(call.finish_reason, one_line=True)})" if call.finish_reason else ""
        out.print(Text(f"\nreply{ending}", "bold green"))
        out.print(
            Padding(
                _lines(call.reply_text or call.refusal, list(call.tool_calls)), (0, 0, 0, 4), expand=False
            )
        )


def _caveats(call: Call) -> str | None:
    found = {"metadata only": call.tier == "metadata", "redacted": call.redacted, "cut": call.cut}
    return ", ".join(word for word, holds in found.items() if holds) or None


def _message_text(message: Message) -> Text:
    value = message_value(message)
    if value is None:
        return Text(f"({message.chars:,} characters, not kept)", "dim")
    text = _lines(message.text, tool_calls_of(value))
    if message.media:
        text.append(f" [{message.media} attached]", "dim")
    return text or Text(f"({printable(message.kind)}, no text)", "dim")


def _lines(text: str | None, calls: list[ToolCall]) -> Text:
    lines = [Text(printable(text))] if text else []
    lines += [Text(printable(f"→ {made.name}({made.arguments or ''})"), "cyan") for made in calls]
    return Text("\n").join(lines)
