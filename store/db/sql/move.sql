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

-- The files' ids are consecutive, so a list maps them: quicker than joining each message of each call.
-- It is in a table because DuckDB would copy a variable's list for every few rows.
CREATE OR REPLACE TEMP TABLE lookup AS
SELECT min(id) - 1 AS before_first, list(kept ORDER BY id) AS kept_ids
FROM (SELECT unnest(range(min(id), max(id) + 1)) AS id FROM renamed) LEFT JOIN renamed USING (id);

INSERT INTO store.call_rows
SELECT {call_rows} FROM (
    SELECT * REPLACE (
        [kept_ids[piece - before_first] FOR piece IN message_ids] AS message_ids,
        kept_ids[tools_id - before_first] AS tools_id
    )
    FROM moving, lookup WHERE part = 'call_rows'
)
ORDER BY started_at;
