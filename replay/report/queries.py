"""The SQL behind a report. It adds up in DuckDB, so a report's memory does not grow with the run."""

from tapeduck.replay.diff.changes import IMPACTS
from tapeduck.replay.gate import ERROR
from tapeduck.replay.run.plan import CLUSTER
from tapeduck.wire.registry import CONVERSATIONAL

RESULTS = f"""
    WITH every AS NOT MATERIALIZED (FROM store.all_result_rows WHERE purpose IS NULL),
    own AS NOT MATERIALIZED (FROM every WHERE run_id = $run),
    borrowed AS NOT MATERIALIZED (
        SELECT * REPLACE (true AS is_control) FROM every
        SEMI JOIN own USING (call_id)
        WHERE run_id = $control_run
            AND if($its_control, is_control, (call_id, model) IN (SELECT (call_id, model) FROM calls))
    ),
    results AS NOT MATERIALIZED (
        SELECT r.*, c AS recorded, c.cluster, c.started_at,
            verdict IN ('same', 'reworded', 'changed') AS answered,
            verdict = 'changed' OR (verdict = 'error' AND NOT is_control) AS counts_against,
            CASE
                WHEN $by_grade AND grade_error IS NOT NULL THEN 'failed'
                WHEN $by_grade THEN ['worse', 'equal', 'better'][2 + sign(score - recorded_score)]
                WHEN verdict = 'same' THEN 'equal'
                ELSE replace(rating, 'unrated', 'failed')
            END AS quality
        FROM (FROM own UNION ALL FROM borrowed) AS r
        JOIN (
            SELECT call_id, started_at, {CLUSTER} AS cluster, turn, upstream, response_model, source,
                redacted, request_sha256, request_bytes, message_count, input_tokens, output_tokens,
                cost_usd, duration_ms
            FROM calls
        ) AS c USING (call_id)
    )"""
"""Comes before each query below. A run of format 1 may have borrowed its control from another."""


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
    SELECT model, is_control, histogram(verdict), histogram(rating), histogram(quality),
        count(DISTINCT cluster), avg(counts_against::INTEGER) FILTER (verdict != 'skipped'),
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
        SELECT model, is_control, verdict AS kind, coalesce(reasons[1], 'the reason was pruned') AS remark
        FROM results WHERE NOT answered
        UNION ALL
        SELECT model, is_control, 'grade', grade_error FROM results WHERE grade_error IS NOT NULL
        UNION ALL
        SELECT model, is_control, 'adjustment', unnest(adjustments) FROM results
    )
    GROUP BY model, is_control, kind, remark
    QUALIFY kind NOT IN ('error', 'grade')
        OR row_number() OVER (PARTITION BY model, is_control, kind ORDER BY calls DESC, remark) <= 5
    ORDER BY calls DESC, remark"""

_AGAINST = {
    "changed": """CASE
        WHEN verdict != 'changed' THEN []
        WHEN changes IS NULL THEN ['answer']
        ELSE list_sort(list_distinct([
            change ->> 'kind' FOR change IN changes::JSON[]
            IF (change ->> 'impact') IN ('action', 'answer') OR ($strict AND (change ->> 'impact') = 'detail')
        ]))
    END""",
    "worse": "CASE WHEN quality = 'worse' THEN ['answer'] WHEN quality IN ('better', 'equal') THEN [] END",
    "better": "CASE WHEN quality = 'better' THEN ['answer'] WHEN quality IN ('worse', 'equal') THEN [] END",
}


def outcomes(counted: str) -> str:
    """By model, how many conversations went each way. A repeated request counts once."""
    against = _AGAINST[counted]
    return f"""
    SELECT model, calls, count(*), sum(covered) FROM (
        SELECT model, list_sort(list((kinds, noise))) AS calls, sum(repeats) AS covered FROM (
            SELECT model, cluster, if(answered, {against}, ['{ERROR}']) AS kinds,
                coalesce(control, []) AS noise, count(*) OVER repeated AS repeats
            FROM results
            LEFT JOIN (
                SELECT call_id, if(answered, coalesce({against}, []), []) AS control FROM results
                WHERE is_control AND verdict != 'skipped'
            ) USING (call_id)
            WHERE NOT is_control AND verdict != 'skipped' AND (control IS NOT NULL OR NOT $paired)
                AND kinds IS NOT NULL
            WINDOW repeated AS (PARTITION BY model, coalesce(draft_sha256, call_id), recorded.request_sha256)
            QUALIFY row_number() OVER (repeated ORDER BY started_at, call_id) = 1
        ) GROUP BY model, cluster
    ) GROUP BY model, calls"""


DIVERGENCES = """
    SELECT model, is_control, count(*) OVER (PARTITION BY model, is_control), cluster, call_id, turn,
        coalesce(reasons, [verdict])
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
        count(*) FILTER (reused AND NOT is_control),
        (SELECT count(*) FROM store.all_run_calls WHERE run_id = $run)
    FROM results"""

_IMPACT_RANK = f"list_position({list(IMPACTS)}, impact)"
PATTERN = r"""concat_ws(':', kind, impact, if("old" IS NULL, '+', if("new" IS NULL, '-', '~')), tool,
    CASE WHEN kind IN ('argument', 'value', 'part') THEN regexp_replace(path, '\[\d+\]', '[*]', 'g')
        WHEN kind = 'format' THEN coalesce("old", "new") END)"""
"""What the changes of one pattern have in common, as one text."""

PATTERNS = f"""
    SELECT model, pattern, calls, in_control, call_id, kind, impact, "old", "new", path, tool FROM (
        SELECT *, count(DISTINCT call_id) OVER (PARTITION BY model, is_control, pattern) AS calls,
            count(DISTINCT call_id) FILTER (is_control) OVER (PARTITION BY pattern) AS in_control
        FROM (SELECT *, {PATTERN} AS pattern FROM replay_changes WHERE run_id = $run AND impact != 'wording')
        JOIN (SELECT call_id, model, is_control, similarity FROM own) USING (call_id, model, is_control)
        QUALIFY 1 = row_number()
            OVER (PARTITION BY model, is_control, pattern ORDER BY similarity, call_id, path, "old")
    )
    WHERE NOT is_control
    QUALIFY row_number() OVER (PARTITION BY model ORDER BY {_IMPACT_RANK}, calls DESC, pattern) <= $shown
    ORDER BY model, {_IMPACT_RANK}, calls DESC, pattern"""

WORST_FIRST = f"""list_position(['changed', 'error', 'reworded', 'same', 'skipped'], verdict),
    coalesce(grade, rating) IS DISTINCT FROM 'worse', {_IMPACT_RANK}, similarity, call_id, model"""

# The example of each pattern comes before the second of any.
WORST = f"""
    SELECT call_id, model FROM replay_results
    WHERE run_id = $run AND NOT is_control AND verdict IN ('changed', 'error', 'reworded')
    ORDER BY verdict = 'reworded', NOT list_contains($examples::VARCHAR[], call_id || model), {WORST_FIRST}
    LIMIT $shown"""

REPLIES = """
    SELECT call_id, model, verdict, coalesce(reasons, []), similarity, rating, impact, grade, duration_ms,
        endpoint, status, response
    FROM replay_results
    WHERE run_id = $run AND NOT is_control AND call_id IN (SELECT unnest($calls))"""
