-- After forget.sql, and with `matches` filled by upkeep/quotations.py: where the person's words have leaked.

-- Words that a shared prompt or someone else had first, such as a suggested question, are not theirs.
-- Nor is a mere passage that the model also wrote for someone who was never sent it.
CREATE OR REPLACE TEMP TABLE quoted AS
WITH known AS (
    -- The minute allows for calls that overlap, where a leak may be recorded before its source.
    SELECT hash, min(CASE WHEN theirs THEN first_at ELSE first_at + INTERVAL 1 MINUTE END) AS known_at
    FROM sent JOIN store.all_pieces USING (id) WHERE hash NOT IN (FROM secrets) GROUP BY hash
),
first_sent AS (
    SELECT quote, thread, min(first_at) AS first_at FROM matches JOIN sent USING (id) WHERE NOT theirs GROUP BY ALL
),
common AS (
    SELECT quote FROM matches JOIN store.all_pieces USING (id) JOIN known USING (hash) WHERE known_at <= said_at
    UNION
    SELECT matches.quote FROM matches JOIN store.all_call_rows USING (call_id)
    ANTI JOIN first_sent ON first_sent.quote = matches.quote
        AND thread = coalesce(conversation_id, call_id) AND first_at <= started_at
    WHERE is_reply AND NOT is_whole
)
FROM matches ANTI JOIN common USING (quote) WHERE NOT is_reply;

-- A message leaks whole, or quoted in what the app put together: a prompt, a tool's result, its state.
-- Another user may well type the same short sentence, so there it must also be set off as a quotation.
CREATE OR REPLACE TEMP TABLE leaks AS
WITH leaked AS (
    SELECT id FROM texts_of_others SEMI JOIN secrets USING (hash)
    UNION
    SELECT id FROM texts_of_others JOIN quoted USING (id)
    WHERE NOT is_said OR role NOT IN ('user', 'assistant') OR is_result
        OR (role = 'user' AND (is_set_off OR (is_whole AND length >= 60)))
),
sightings AS (
    SELECT thread, first_at FROM sent SEMI JOIN leaked USING (id) WHERE NOT theirs
    UNION ALL
    SELECT coalesce(conversation_id, call_id), started_at FROM store.all_call_rows SEMI JOIN quoted USING (call_id)
)
SELECT thread, min(first_at) AS since FROM sightings GROUP BY thread;

-- From there on the model may have repeated it, so every later call of that conversation is in doubt.
CREATE OR REPLACE TEMP TABLE tainted AS
SELECT call_id, thread, user_id FROM store.all_call_rows JOIN leaks ON thread = coalesce(conversation_id, call_id)
WHERE started_at >= since AND call_id NOT IN (FROM dropped);
