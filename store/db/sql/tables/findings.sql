-- All that one check found in one call. The latest row wins, so an empty list withdraws the findings.
CREATE TABLE store.finding_rows (
    call_id VARCHAR,
    checked_at TIMESTAMPTZ,
    findings STRUCT(kind VARCHAR, severity VARCHAR, related_call_id VARCHAR, detail VARCHAR)[]
);
