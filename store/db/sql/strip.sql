-- What a copy takes: the calls, with those in `stripped` brought down to the metadata tier just as
-- privacy/tiers.py does. A piece without its text takes the negative of its id, for other calls may
-- still need the whole one. The caller fills the two tables of fingerprints before it reads the views.

CREATE OR REPLACE TEMP TABLE reply_fingerprints (call_id VARCHAR, fingerprints BIGINT[]);
CREATE OR REPLACE TEMP TABLE piece_fingerprints (id BIGINT, fingerprints BIGINT[]);

CREATE OR REPLACE TEMP MACRO only_numbers_and(fields, names) AS
to_json(map_from_entries(list_filter(
    map_entries(fields::JSON::MAP(VARCHAR, JSON)),
    lambda field: list_contains(names, field.key)
        OR json_type(field.value) IN ('BOOLEAN', 'BIGINT', 'UBIGINT', 'DOUBLE')
)))::VARCHAR;

CREATE OR REPLACE TEMP VIEW copied_calls AS
FROM source_calls WHERE NOT (tier = 'full' AND call_id IN (FROM stripped))
UNION ALL
SELECT * EXCLUDE (fingerprints) REPLACE (
    'metadata' AS tier,
    NULL AS query,
    CASE WHEN outcome = 'error' AND error IS NOT NULL THEN concat('HTTP ', status) ELSE error END AS error,
    NULL AS reply_text,
    NULL AS reasoning_text,
    NULL AS refusal,
    only_numbers_and(params, getvariable('word_params')) AS params,
    only_numbers_and(CASE WHEN assembly ^@ '"' THEN '{}' ELSE assembly END, getvariable('assembly_ids')) AS assembly,
    NULL AS state,
    [-id FOR id IN message_ids] AS message_ids,
    -tools_id AS tools_id,
    [struct_update(made, arguments := NULL::VARCHAR, output := NULL::VARCHAR) FOR made IN tool_calls]
        AS tool_calls,
    NULL AS other_text,
    fingerprints AS reply_passages,
    NULL AS frame,
    NULL AS separator,
    NULL AS response,
    '[]' AS request_headers,
    '[]' AS response_headers,
    [] AS chunk_sizes,
    [] AS chunk_ms
)
FROM source_calls LEFT JOIN reply_fingerprints USING (call_id)
WHERE tier = 'full' AND call_id IN (FROM stripped);

CREATE OR REPLACE TEMP TABLE needed AS
SELECT DISTINCT unnest(list_append(message_ids, tools_id)) AS id FROM copied_calls;

CREATE OR REPLACE TEMP VIEW whole_pieces AS FROM source_pieces SEMI JOIN needed USING (id);

CREATE OR REPLACE TEMP TABLE to_strip AS
SELECT -id AS id FROM (FROM needed EXCEPT SELECT id FROM source_pieces) WHERE id IS NOT NULL;

CREATE OR REPLACE TEMP VIEW stripped_pieces AS
SELECT * EXCLUDE (fingerprints) REPLACE (
    -id AS id, digest || '\x00'::BLOB AS digest, NULL::VARCHAR AS raw, NULL::VARCHAR AS text, false AS plain,
    NULL::VARCHAR AS repaired, NULL::VARCHAR AS other_text, fingerprints AS passages
)
FROM source_pieces SEMI JOIN to_strip USING (id) LEFT JOIN piece_fingerprints USING (id);
