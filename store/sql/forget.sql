-- Given the table `named`, finds `dropped`: all of that person's calls. Then finds `leaks`: where their
-- words stand in someone else's request.

-- A call that names nobody is theirs too if it is in a conversation that only they are named in.
CREATE OR REPLACE TEMP TABLE dropped AS
SELECT call_id FROM named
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

-- A message leaks whole, or quoted inside one that the app made up, such as a system prompt.
CREATE OR REPLACE TEMP TABLE leaks AS
WITH quotable AS (
    SELECT DISTINCT trim(text) AS quote FROM store.piece_texts SEMI JOIN secrets USING (hash)
    WHERE length(trim(text)) >= 20
),
suspects AS (
    SELECT id, hash, text FROM store.piece_texts
    WHERE id IN (SELECT id FROM sent WHERE NOT theirs)
        AND hash NOT IN (SELECT hash FROM said WHERE NOT theirs)
),
leaked AS (
    SELECT id FROM suspects SEMI JOIN secrets USING (hash)
    UNION
    SELECT id FROM suspects JOIN quotable ON contains(text, quote)
)
SELECT thread, min(first_at) AS since FROM sent SEMI JOIN leaked USING (id) WHERE NOT theirs GROUP BY thread;

-- From there on the model may have repeated it, so every later call of that conversation is in doubt.
CREATE OR REPLACE TEMP TABLE tainted AS
SELECT call_id, thread, user_id FROM store.all_call_rows JOIN leaks ON thread = coalesce(conversation_id, call_id)
WHERE started_at >= since AND call_id NOT IN (FROM dropped);
