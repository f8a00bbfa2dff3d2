-- Moves the tail files in the view `moving` into store.pieces and store.call_rows.
-- Each file has its own ids for its pieces. One that is stored already keeps its first id.

CREATE OR REPLACE TEMP TABLE incoming AS SELECT id, digest FROM moving WHERE part = 'pieces';

CREATE OR REPLACE TEMP TABLE renamed AS
SELECT incoming.id, coalesce(stored.id, min(incoming.id) OVER (PARTITION BY digest)) AS kept
FROM incoming
LEFT JOIN (
    SELECT digest, max(id) AS id FROM store.pieces SEMI JOIN incoming USING (digest) GROUP BY digest
) AS stored USING (digest);

INSERT INTO store.pieces
SELECT {pieces} FROM moving
WHERE part = 'pieces' AND id IN (SELECT id FROM renamed WHERE id = kept)
ORDER BY id;

CREATE OR REPLACE TEMP TABLE histories AS
SELECT file_batch, call_id, list(kept ORDER BY position) AS kept_ids
FROM (
    SELECT file_batch, call_id, unnest(message_ids) AS id, unnest(range(len(message_ids))) AS position
    FROM moving WHERE part = 'call_rows'
)
JOIN renamed USING (id)
GROUP BY ALL;

INSERT INTO store.call_rows
SELECT {call_rows} FROM (
    SELECT moving.* REPLACE (coalesce(kept_ids, []) AS message_ids, renamed.kept AS tools_id)
    FROM moving
    LEFT JOIN histories USING (file_batch, call_id)
    LEFT JOIN renamed ON renamed.id = moving.tools_id
    WHERE part = 'call_rows'
)
ORDER BY started_at;
