"""The SQL behind a report. It adds up in DuckDB, so a report's memory does not grow with the run."""

from tapeduck.replay.run.plan import CLUSTER
from tapeduck.wire.registry import CONVERSATIONAL

RESULTS = f"""
    WITH own AS NOT MATERIALIZED (FROM replay_results WHERE run_id = $run),
    borrowed AS NOT MATERIALIZED (
        SELECT * REPLACE (true AS is_control) FROM replay_results
        SEMI JOIN own USING (call_id)
        WHERE run_id = $control_run
            AND if($its_control, is_control, (call_id, model) IN (SELECT (call_id, model) FROM calls))
    ),
    results AS NOT MATERIALIZED (
        SELECT r.*, c AS recorded, c.cluster, c.started_at,
            verdict IN ('same', 'reworded', 'changed') AS answered,
            verdict = 'changed' OR (verdict = 'error' AND NOT is_control) AS counts_against
        FROM (FROM own UNION ALL FROM borrowed) AS r
        JOIN (
            SELECT call_id, started_at, {CLUSTER} AS cluster, turn, upstream, response_model, source,
                redacted, request_sha256, request_bytes, message_count, input_tokens, output_tokens,
                cost_usd, duration_ms
            FROM calls
        ) AS c USING (call_id)
    )"""
"""Comes before each query below. An earlier run may lend its results as the control."""


def _usage(row: str, condition: str) -> str:
    only = f"FILTER ({condition})"
    totals = (
        f"CASE WHEN count({row}{name}) {only} = count(*) {only} THEN sum({row}{name}) {only} END"
        for name in ("input_tokens", "output_tokens")
    )
    cost, unpriced = f"sum({row}cost_usd) {only}", f"count(*) {only} - count({row}cost_usd) {only}"
    latencies = (f"quantile_cont({row}duration_ms, {share}) {only}" for share in (0.5, 0.95))
    return f"row(count(*) {only}, {', '.join([*totals, cost, *latencies, unpriced])})"


TOTALS = f"""
    SELECT model, is_control, histogram(verdict), histogram(rating), count(DISTINCT cluster),
        avg(counts_against::INTEGER) FILTER (verdict != 'skipped'),
        {_usage("", "answered")}, {_usage("recorded.", "answered")}
    FROM results GROUP BY ALL ORDER BY is_control, model"""

SUMMARIES = f"""
    SELECT model, {_usage("", "error IS NULL")} FROM store.all_result_rows
    WHERE run_id = $run AND purpose = 'summary' GROUP BY ALL"""

# A stream without `include_usage`, or an imported log, has no token counts. The request's size stands in,
# unless the window left every message in: then the sizes differ only by parameters and JSON style.
_SENT_MESSAGES = "coalesce({})".format(
    ", ".join(
        f"json_array_length(decode(request), '$.{protocol.history_field}') "
        f"+ (decode(request) ->> '{protocol.system_field}' IS NOT NULL)::INTEGER"
        for protocol in reversed(CONVERSATIONAL)
    )
)
UNWINDOWED = f"""
    SELECT model, any_value(coalesce(response_model, model)), any_value(upstream),
        avg(CASE
            WHEN recorded.input_tokens IS NOT NULL THEN recorded.input_tokens
            WHEN recorded.message_count = {_SENT_MESSAGES} THEN input_tokens
            ELSE input_tokens * recorded.request_bytes / octet_length(request)
        END),
        avg(coalesce(recorded.output_tokens, output_tokens)), count(*)
    FROM results WHERE answered AND NOT is_control GROUP BY model"""

SPENT = """
    SELECT if(count(*) = 0, 0, sum(cost_usd)), count(*) - count(cost_usd) FROM store.all_result_rows
    WHERE run_id = $run AND NOT reused AND status < 300"""

REMARKS = """
    SELECT model, is_control, kind, remark, count(*) AS calls FROM (
        SELECT model, is_control, verdict AS kind, reasons[1] AS remark FROM results WHERE NOT answered
        UNION ALL
        SELECT model, is_control, 'adjustment', unnest(adjustments) FROM results
    )
    GROUP BY model, is_control, kind, remark
    QUALIFY kind != 'error'
        OR row_number() OVER (PARTITION BY model, is_control, kind ORDER BY calls DESC, remark) <= 5
    ORDER BY calls DESC, remark"""

# A repeated request was answered once, so it is one observation however often it was recorded.
# Noise can explain a changed answer, but not the lack of one.
CLUSTER_COUNTS = """
    SELECT model, calls, excess, count(*) FROM (
        SELECT model, count(*) AS calls, sum(excess) AS excess FROM (
            SELECT model, cluster, if(answered, counts_against::INTEGER - coalesce(noise, 0), 1) AS excess
            FROM results
            LEFT JOIN (
                SELECT call_id, counts_against::INTEGER AS noise FROM results
                WHERE is_control AND verdict != 'skipped'
            ) USING (call_id)
            LEFT JOIN (
                SELECT call_id, model, draft_sha256 FROM store.all_result_rows
                WHERE run_id = $run AND purpose IS NULL AND NOT is_control
            ) USING (call_id, model)
            WHERE NOT is_control AND verdict != 'skipped' AND (noise IS NOT NULL OR NOT $paired)
            QUALIFY row_number() OVER (
                PARTITION BY model, recorded.request_sha256, draft_sha256 ORDER BY started_at, call_id
            ) = 1
        ) GROUP BY model, cluster
    ) GROUP BY model, calls, excess"""

COVERED = """
    SELECT model, count(*) FROM results
    WHERE NOT is_control AND verdict != 'skipped' AND (
        NOT $paired OR call_id IN (SELECT call_id FROM results WHERE is_control AND verdict != 'skipped')
    )
    GROUP BY model"""

DIVERGENCES = """
    SELECT model, is_control, count(*) OVER (PARTITION BY model, is_control), cluster, call_id, turn, reasons
    FROM (
        FROM (
            SELECT model, is_control, cluster, call_id, reasons, verdict, started_at, coalesce(
                recorded.turn,
                row_number() OVER (PARTITION BY model, is_control, cluster ORDER BY started_at, call_id)
            ) AS turn
            FROM results
        )
        WHERE verdict IN ('changed', 'error')
        QUALIFY row_number() OVER (PARTITION BY model, is_control, cluster ORDER BY turn, started_at) = 1
    )
    QUALIFY row_number() OVER (PARTITION BY model, is_control ORDER BY turn, started_at) <= $shown
    ORDER BY turn, started_at"""

DOUBTS = """
    SELECT
        count(DISTINCT call_id) FILTER (recorded.redacted AND verdict != 'skipped'),
        count(*)
            FILTER (is_control AND answered AND recorded.source = 'proxy' AND upstream != recorded.upstream),
        any_value((recorded.response_model, response_model))
            FILTER (is_control AND response_model != recorded.response_model),
        count(*) FILTER (reused AND NOT is_control)
    FROM results"""

WORST = """
    SELECT call_id, model FROM replay_results
    WHERE run_id = $run AND NOT is_control AND verdict IN ('changed', 'error', 'reworded')
    ORDER BY list_position(['changed', 'error', 'reworded'], verdict), rating IS DISTINCT FROM 'worse',
        similarity, call_id, model
    LIMIT $shown OFFSET $skipped"""

REPLIES = """
    SELECT call_id, model, verdict, reasons, similarity, rating, endpoint, status, response
    FROM replay_results
    WHERE run_id = $run AND NOT is_control AND call_id IN (SELECT unnest($calls))"""
