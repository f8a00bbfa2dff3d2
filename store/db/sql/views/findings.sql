CREATE OR REPLACE VIEW findings AS
SELECT
    found.kind AS kind,
    found.severity AS severity,
    call_id,
    found.related_call_id AS related_call_id,
    conversation_id,
    code_version,
    found.detail AS detail
FROM (
    SELECT call_id, unnest(findings) AS found
    FROM (SELECT call_id, arg_max(findings, checked_at) AS findings FROM store.all_finding_rows GROUP BY call_id)
)
JOIN store.all_call_rows USING (call_id);

COMMENT ON VIEW findings IS 'Faults in how histories were assembled, each at the call where it starts';
COMMENT ON COLUMN findings.kind IS 'Such as history_clipped, or the name of a SQL check in the config';
COMMENT ON COLUMN findings.severity IS 'error, warning, or info where the traffic may have a harmless cause';
COMMENT ON COLUMN findings.call_id IS 'The call whose request has the fault';
COMMENT ON COLUMN findings.related_call_id IS 'The call that proves it: the one before, or the source of a foreign turn';
COMMENT ON COLUMN findings.conversation_id IS 'The conversation of the call';
COMMENT ON COLUMN findings.code_version IS 'The version of the app that made the call';
COMMENT ON COLUMN findings.detail IS 'What is wrong and its likely cause. Built-in checks quote no message or state value';
