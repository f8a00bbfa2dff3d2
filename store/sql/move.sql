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
SET VARIABLE before_first = (SELECT min(id) - 1 FROM renamed);
SET VARIABLE kept_ids = (
    SELECT list(kept ORDER BY id)
    FROM (SELECT unnest(range(min(id), max(id) + 1)) AS id FROM renamed) LEFT JOIN renamed USING (id)
);

INSERT INTO store.call_rows
SELECT {call_rows} FROM (
    SELECT * REPLACE (
        [getvariable('kept_ids')[id - getvariable('before_first')] FOR id IN message_ids] AS message_ids,
        getvariable('kept_ids')[tools_id - getvariable('before_first')] AS tools_id
    )
    FROM moving WHERE part = 'call_rows'
)
ORDER BY started_at;
