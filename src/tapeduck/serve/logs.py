"""The log of `serve`. It never holds a call's content, and never waits for a slow reader of stderr."""

import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from tapeduck.store.ids import short_id
from tapeduck.store.records import Call
from tapeduck.terminal import printable

_CALL_FIELDS = (
    "call_id",
    "method",
    "path",
    "model",
    "status",
    "outcome",
    "duration_ms",
    "first_token_ms",
    "input_tokens",
    "output_tokens",
    "cost_usd",
    "conversation_id",
    "code_version",
)


class Log(logging.Handler):
    """Lines wait in a bounded queue. If stderr is stuck, the newest are dropped."""

    def __init__(self, style: str) -> None:
        super().__init__()
        self._style = style
        self._lines: queue.Queue[str | None] = queue.Queue(256)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()
        logging.basicConfig(handlers=[self], level=logging.WARNING, format="%(message)s", force=True)
        logging.getLogger("tapeduck").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        at, level, text = (
            datetime.fromtimestamp(record.created, UTC),
            record.levelname.lower(),
            self.format(record),
        )
        if self._style == "json":
            self._put(json.dumps({"time": at.isoformat(), "level": level, "message": text}))
        else:
            self._put(
                f"{at.astimezone():%H:%M:%S} {'' if level == 'info' else level + ': '}{printable(text)}"
            )

    def calls(self, calls: Sequence[Call]) -> None:
        """One line for each call that the proxy recorded."""
        if self._style != "off":
            line = _json_line if self._style == "json" else _text_line
            self._put("\n".join([line(call) for call in calls if call.source == "proxy"]))

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(1.0)
        super().close()

    def _put(self, text: str) -> None:
        if text:
            with suppress(queue.Full):
                self._lines.put_nowait(text)

    def _write(self) -> None:
        while (text := self._lines.get()) is not None:
            data = memoryview(f"{text}\n".encode(errors="replace"))
            with suppress(OSError):
                while data:
                    data = data[os.write(sys.stderr.fileno(), data) :]


def _json_line(call: Call) -> str:
    fields = {name: getattr(call, name) for name in _CALL_FIELDS}
    return json.dumps({"time": call.started_at.isoformat(), "level": "info", "message": "call", **fields})


def _text_line(call: Call) -> str:
    line = f"{short_id(call.call_id)} {call.method} {call.path[:200]} {call.status or '-'} {call.outcome}"
    if call.model:
        line += f" {call.model[:100]}"
    if call.duration_ms is not None:
        line += f" {call.duration_ms:.0f} ms"
    if call.input_tokens is not None:
        line += f" {call.input_tokens}+{call.output_tokens or 0} tokens"
    return f"{call.started_at.astimezone().time().isoformat('seconds')} {printable(line, one_line=True)}"
