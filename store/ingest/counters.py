"""Running totals for the metrics. The archiver keeps them, for only it sees the calls of every worker.

A key is a metric's name and label values, joined by tabs. Every label has a bounded set of values.
"""

from bisect import bisect_left
from collections.abc import Sequence

from tapeduck.store.records import Call, Row

LATENCY_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
MAX_MODELS = 50
MAX_LABEL_LENGTH = 80


def count_calls(counters: dict[str, float], calls: Sequence[Call], rows: Sequence[Row]) -> None:
    def add(key: str, amount: float | None) -> None:
        if amount is not None:
            counters[key] = counters.get(key, 0) + amount

    models = {key.split("\t")[1] for key in counters if key.startswith("tokens\t")}
    for call in calls:
        if call.source != "proxy":
            continue
        # A name earns a label once an upstream has billed for it, so clients cannot invent labels.
        model = " ".join((call.model or "unknown").split())[:MAX_LABEL_LENGTH]
        if call.input_tokens is not None and len(models) < MAX_MODELS:
            models.add(model)
        model = model if model in models else "other"
        add(f"calls\t{model}\t{call.endpoint}\t{call.outcome}", 1)
        add(f"tokens\t{model}\tinput", call.input_tokens)
        add(f"tokens\t{model}\toutput", call.output_tokens)
        add(f"tokens\t{model}\tcached", call.cached_tokens)
        add(f"cost\t{model}", call.cost_usd)
        for name, millis in (("duration", call.duration_ms), ("first_token", call.first_token_ms)):
            if millis is not None:
                add(f"{name}\t{bisect_left(LATENCY_BUCKETS, millis / 1000)}", 1)
                add(f"{name}_sum", millis / 1000)
    for row in rows:
        if row.table == "losses":
            add("lost", row.values["lost_calls"] or 1)
        for finding in row.values.get("findings") or ():
            add(f"findings\t{finding['kind']}\t{finding['severity']}", 1)
