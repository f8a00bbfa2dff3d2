-- Moves the tail files in the view `moving` into store.pieces and store.call_rows.
--
-- The archiver remembers only recent pieces, so one may come again under a new id. It is renamed to its
-- first id, and dropped, unless a file that stays in the tail refers to it: those ids are in `awaited`.

CREATE OR REPLACE TEMP TABLE incoming AS SELECT id, digest FROM moving WHERE part = 'pieces';

CREATE OR REPLACE TEMP TABLE renamed AS
WITH copies AS (
    FROM incoming
    UNION ALL
    SELECT max(id), digest FROM store.pieces SEMI JOIN incoming USING (digest) GROUP BY digest
)
SELECT id, digest, kept FROM incoming
JOIN (SELECT digest, min(id) AS kept FROM copies GROUP BY digest HAVING count(*) > 1) USING (digest)
ANTI JOIN awaited USING (id)
WHERE id != kept;

-- One thread reads the files in order, so the ids ascend without a sort.
INSERT INTO store.pieces
SELECT {pieces} FROM moving WHERE part = 'pieces' AND id NOT IN (SELECT id FROM renamed);

-- The files' ids are consecutive, so a list maps them: quicker than joining each message of each call.
-- It is in a table because DuckDB would copy a variable's list for every few rows.
CREATE OR REPLACE TEMP TABLE lookup AS
SELECT min(id) - 1 AS before_first, list(kept ORDER BY id) AS kept_ids
FROM (SELECT unnest(range(min(id), max(id) + 1)) AS id FROM renamed) LEFT JOIN renamed USING (id);

INSERT INTO store.call_rows
SELECT {call_rows} FROM (
    SELECT * REPLACE (
        CASE WHEN before_first IS NULL THEN message_ids ELSE
            [coalesce(kept_ids[greatest(piece - before_first, 0)], piece) FOR piece IN message_ids]
        END AS message_ids,
        coalesce(kept_ids[greatest(tools_id - before_first, 0)], tools_id) AS tools_id
    )
    FROM moving, lookup WHERE part = 'call_rows'
)
ORDER BY started_at;
