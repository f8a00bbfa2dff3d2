-- Given the table `named`, finds `dropped`: all of that person's calls. Then finds what only they said,
-- for leaks.sql.

-- A call that names nobody is theirs too if it is in a conversation that only they are named in.
CREATE OR REPLACE TEMP TABLE dropped AS
SELECT call_id FROM named
UNION
-- So is a call that only fetches one of their responses.
SELECT call_id FROM store.all_call_rows
WHERE contains(path, response_id)
    AND response_id IN (SELECT response_id FROM store.all_call_rows SEMI JOIN named USING (call_id))
UNION
SELECT call_id FROM store.all_call_rows
WHERE conversation_id IN (
    SELECT conversation_id FROM store.all_call_rows
    WHERE user_id IS NOT NULL
    GROUP BY conversation_id
    HAVING bool_and(call_id IN (FROM named))
);

CREATE OR REPLACE TEMP TABLE sent AS
SELECT theirs, thread, id, min(started_at) AS first_at, bool_or(is_last) AS was_last
FROM (
    SELECT call_id IN (FROM dropped) AS theirs, coalesce(conversation_id, call_id) AS thread, started_at,
        unnest(message_ids) AS id, unnest(range(len(message_ids))) = len(message_ids) - 1 AS is_last
    FROM store.all_call_rows
)
GROUP BY ALL;

-- What was really said in a conversation: a request's last message, a reply, or the result of a
-- tool call that a reply made. Prompts, examples and greetings are never among these.
CREATE OR REPLACE TEMP TABLE said AS
WITH replies AS (
    SELECT call_id IN (FROM dropped) AS theirs, coalesce(conversation_id, call_id) AS thread,
        reply_hashes, tool_calls
    FROM store.all_call_rows
)
SELECT theirs, hash FROM sent JOIN store.all_pieces USING (id)
WHERE role NOT IN ('system', 'developer') AND (was_last OR (thread, answers) IN (
    SELECT (thread, made.id) FROM (SELECT thread, unnest(tool_calls) AS made FROM replies)
))
UNION
SELECT theirs, unnest(reply_hashes) FROM replies;

-- What others said as well, such as "yes", is nobody's secret.
CREATE OR REPLACE TEMP TABLE secrets AS
SELECT hash FROM said WHERE theirs EXCEPT SELECT hash FROM said WHERE NOT theirs;

CREATE OR REPLACE TEMP VIEW texts_of_others AS
SELECT id, hash, role, text, answers IS NOT NULL AS is_result,
    hash IN (SELECT hash FROM said WHERE NOT theirs) AS is_said
FROM store.piece_texts WHERE id IN (SELECT id FROM sent WHERE NOT theirs);

-- What only they said, and when.
CREATE OR REPLACE TEMP TABLE spoken AS
SELECT trim(text) AS text, min(first_at) AS said_at FROM (
    SELECT text, first_at FROM store.piece_texts JOIN sent USING (id)
    WHERE theirs AND hash IN (FROM secrets)
    UNION ALL
    SELECT reply_text, started_at FROM store.all_call_rows
    WHERE call_id IN (FROM dropped) AND reply_hashes[-1] IN (FROM secrets)
)
WHERE text IS NOT NULL GROUP BY ALL;

-- Where their words are looked for. `id` is a piece's, and `call_id` that of a reply or a state.
CREATE OR REPLACE TEMP VIEW searched AS
SELECT id, NULL::VARCHAR AS call_id, false AS is_reply, text FROM texts_of_others
UNION ALL
SELECT NULL, call_id, unnest([true, false]), unnest([reply_text, concat(state, assembly)])
FROM store.all_call_rows WHERE call_id NOT IN (FROM dropped);
