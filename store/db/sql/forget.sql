-- Given the table `named`, finds `dropped`: all of that person's calls. Then finds `leaks`: where their
-- words stand in someone else's request.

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

-- The secrets that are long enough to be recognised inside other text, also as JSON would escape them.
-- Words that a shared prompt or someone else had first, such as a suggested question, are not theirs.
CREATE OR REPLACE TEMP TABLE quotes AS
WITH spoken AS (
    SELECT trim(text) AS quote, min(first_at) AS said_at FROM (
        SELECT text, first_at FROM store.piece_texts JOIN sent USING (id)
        WHERE theirs AND hash IN (FROM secrets)
        UNION ALL
        SELECT reply_text, started_at FROM store.all_call_rows
        WHERE call_id IN (FROM dropped) AND reply_hashes[-1] IN (FROM secrets)
    )
    WHERE length(trim(text)) >= 20 GROUP BY ALL
),
known AS (
    -- The minute allows for calls that overlap, where a leak may be recorded before its source.
    SELECT hash, min(CASE WHEN theirs THEN first_at ELSE first_at + INTERVAL 1 MINUTE END) AS known_at
    FROM sent JOIN store.all_pieces USING (id) WHERE hash NOT IN (FROM secrets) GROUP BY hash
),
common AS (
    SELECT quote FROM texts_of_others JOIN known USING (hash)
    JOIN spoken ON known_at <= said_at AND contains(text, quote)
)
SELECT DISTINCT unnest([quote, (to_json(quote)::VARCHAR)[2:-2]]) AS quote
FROM spoken ANTI JOIN common USING (quote);

-- A message leaks whole, or quoted in what the app put together: a prompt, a tool's result, its state.
-- Another user may well type the same short sentence, so there it must also be set off as a quotation.
CREATE OR REPLACE TEMP TABLE leaks AS
WITH leaked AS (
    SELECT id FROM texts_of_others SEMI JOIN secrets USING (hash)
    UNION
    SELECT id FROM texts_of_others JOIN quotes ON contains(text, quote)
    WHERE NOT is_said OR role NOT IN ('user', 'assistant') OR is_result OR (role = 'user' AND (
        length(quote) >= 60
        OR regexp_matches(text[:instr(text, quote) - 1], '[\n:>"''\]*-] *$')
    ))
),
sightings AS (
    SELECT thread, first_at FROM sent SEMI JOIN leaked USING (id) WHERE NOT theirs
    UNION ALL
    SELECT coalesce(conversation_id, call_id), started_at
    FROM store.all_call_rows JOIN quotes ON contains(concat(state, assembly), quote)
    WHERE (state IS NOT NULL OR assembly IS NOT NULL) AND call_id NOT IN (FROM dropped)
)
SELECT thread, min(first_at) AS since FROM sightings GROUP BY thread;

-- From there on the model may have repeated it, so every later call of that conversation is in doubt.
CREATE OR REPLACE TEMP TABLE tainted AS
SELECT call_id, thread, user_id FROM store.all_call_rows JOIN leaks ON thread = coalesce(conversation_id, call_id)
WHERE started_at >= since AND call_id NOT IN (FROM dropped);
