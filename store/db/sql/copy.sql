-- After strip.sql: copies the other calls, and then just the pieces that some call still refers to.

INSERT INTO fresh.store.call_rows
FROM source_calls
WHERE NOT (tier = 'full' AND call_id IN (FROM stripped))
ORDER BY started_at;

CREATE OR REPLACE TEMP TABLE needed AS
SELECT DISTINCT unnest(list_append(message_ids, tools_id)) AS id FROM fresh.store.call_rows;

INSERT INTO fresh.store.pieces
FROM source_pieces SEMI JOIN needed USING (id)
ORDER BY id;

INSERT INTO fresh.store.pieces
SELECT * REPLACE (
    -id AS id, digest || '\x00'::BLOB AS digest, NULL AS raw, NULL AS text, false AS plain, NULL AS repaired,
    NULL AS other_text
)
FROM source_pieces
WHERE -id IN (FROM needed EXCEPT SELECT id FROM fresh.store.pieces)
ORDER BY id;
