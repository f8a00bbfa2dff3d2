CREATE OR REPLACE VIEW replay_runs AS
SELECT run_id, started_at, updated_at, options::JSON AS options, state, error, selected_calls
FROM store.all_run_rows
QUALIFY row_number() OVER (PARTITION BY run_id ORDER BY updated_at DESC) = 1;

COMMENT ON VIEW replay_runs IS 'One row for each replay run';
COMMENT ON COLUMN replay_runs.run_id IS 'A UUIDv7';
COMMENT ON COLUMN replay_runs.started_at IS 'When the run first started';
COMMENT ON COLUMN replay_runs.updated_at IS 'When its state last changed';
COMMENT ON COLUMN replay_runs.options IS 'The flags that it was given, with the contents of the files that they name';
COMMENT ON COLUMN replay_runs.state IS 'running (also after kill -9), done, interrupted, stopped (by --max-cost) or failed';
COMMENT ON COLUMN replay_runs.error IS 'Why it stopped or failed';
COMMENT ON COLUMN replay_runs.selected_calls IS 'How many calls it selected';

CREATE OR REPLACE VIEW replay_results AS
SELECT
    * EXCLUDE (purpose, draft_sha256, made_calls, impact, changes, recorded_score, score, grade_error)
        REPLACE (if(reused, 0, cost_usd) AS cost_usd),
    from_json(made_calls, '[{"id": "VARCHAR", "name": "VARCHAR", "arguments": "VARCHAR"}]') AS tool_calls,
    impact, recorded_score, score,
    CASE sign(score - recorded_score) WHEN 1 THEN 'better' WHEN -1 THEN 'worse' WHEN 0 THEN 'equal' END AS grade,
    grade_error
FROM store.all_result_rows WHERE purpose IS NULL;

COMMENT ON VIEW replay_results IS 'One row for each call and model of a run';
COMMENT ON COLUMN replay_results.run_id IS 'The run';
COMMENT ON COLUMN replay_results.call_id IS 'The recorded call';
COMMENT ON COLUMN replay_results.model IS 'As --model gave it, else the recorded model';
COMMENT ON COLUMN replay_results.is_control IS 'Whether this is the recorded request on the recorded model, sent to measure noise';
COMMENT ON COLUMN replay_results.finished_at IS 'When the result was known';
COMMENT ON COLUMN replay_results.verdict IS 'same, reworded, changed, error or skipped';
COMMENT ON COLUMN replay_results.reasons IS 'Why, in words';
COMMENT ON COLUMN replay_results.similarity IS 'From 0 to 1: the share of words in common. For embeddings, the lowest cosine';
COMMENT ON COLUMN replay_results.adjustments IS 'How the request differs from the recorded one, beyond what the flags asked for';
COMMENT ON COLUMN replay_results.rating IS 'Model-labelled by --judge: the new reply is better, worse, equal or unrated';
COMMENT ON COLUMN replay_results.upstream IS 'The base URL that the request went to';
COMMENT ON COLUMN replay_results.endpoint IS 'The API that was called: another than the recorded one where the call was translated';
COMMENT ON COLUMN replay_results.response_model IS 'The model that the response names';
COMMENT ON COLUMN replay_results.status IS 'The HTTP status of the last attempt';
COMMENT ON COLUMN replay_results.error IS 'What went wrong, in the words of the upstream or the network';
COMMENT ON COLUMN replay_results.reply_text IS 'The text of the new reply';
COMMENT ON COLUMN replay_results.tool_calls IS 'The tool calls in the new reply';
COMMENT ON COLUMN replay_results.finish_reason IS 'Why the model stopped';
COMMENT ON COLUMN replay_results.input_tokens IS 'As the provider reports them';
COMMENT ON COLUMN replay_results.output_tokens IS 'As the provider reports them';
COMMENT ON COLUMN replay_results.cost_usd IS 'What it cost. 0 for a reused row';
COMMENT ON COLUMN replay_results.duration_ms IS 'The latency of the last attempt';
COMMENT ON COLUMN replay_results.reused IS 'Whether an identical request had been answered, so that nothing was sent or spent';
COMMENT ON COLUMN replay_results.request IS 'The exact body that was sent';
COMMENT ON COLUMN replay_results.response IS 'The exact body that came back, with the key masked where it is echoed';
COMMENT ON COLUMN replay_results.impact IS 'That of its worst change: action, answer, detail or wording';
COMMENT ON COLUMN replay_results.recorded_score IS 'What --grade gave the recorded reply';
COMMENT ON COLUMN replay_results.score IS 'What --grade gave the new reply';
COMMENT ON COLUMN replay_results.grade IS 'By those scores, the new reply is better, worse or equal';
COMMENT ON COLUMN replay_results.grade_error IS 'The exception that the grading function raised';

CREATE OR REPLACE VIEW replay_changes AS
SELECT run_id, call_id, model, kind, impact, path, "old", "new", tool, is_control
FROM (
    SELECT run_id, call_id, model, is_control, unnest(from_json(changes, '[{
        "kind": "VARCHAR", "impact": "VARCHAR", "path": "VARCHAR", "old": "VARCHAR", "new": "VARCHAR", "tool": "VARCHAR"
    }]'), recursive := true)
    FROM store.all_result_rows WHERE purpose IS NULL
);

COMMENT ON VIEW replay_changes IS 'One row for each change between a recorded reply and a new one';
COMMENT ON COLUMN replay_changes.run_id IS 'The run';
COMMENT ON COLUMN replay_changes.call_id IS 'The recorded call';
COMMENT ON COLUMN replay_changes.model IS 'As in replay_results';
COMMENT ON COLUMN replay_changes.kind IS 'What changed, such as argument, refusal, number or name';
COMMENT ON COLUMN replay_changes.impact IS 'action, answer, detail or wording';
COMMENT ON COLUMN replay_changes.path IS 'A JSON path, after the name of the tool in a tool call. In prose, the word before the value';
COMMENT ON COLUMN replay_changes."old" IS 'The recorded value, shortened. NULL for what was added';
COMMENT ON COLUMN replay_changes."new" IS 'The new value, shortened. NULL for what is gone';
COMMENT ON COLUMN replay_changes.tool IS 'The tool, for a change to its call';
COMMENT ON COLUMN replay_changes.is_control IS 'As in replay_results';

CREATE OR REPLACE VIEW replay_side_calls AS
SELECT run_id, call_id, model, purpose, reply_text, error, input_tokens, output_tokens, cost_usd, request, response
FROM store.all_result_rows WHERE purpose IS NOT NULL;

COMMENT ON VIEW replay_side_calls IS 'The summaries and ratings that a run asked for';
COMMENT ON COLUMN replay_side_calls.run_id IS 'The run';
COMMENT ON COLUMN replay_side_calls.call_id IS 'The recorded call that first needed it';
COMMENT ON COLUMN replay_side_calls.model IS 'The candidate that it served';
COMMENT ON COLUMN replay_side_calls.purpose IS 'summary or judge';
COMMENT ON COLUMN replay_side_calls.reply_text IS 'The summary, or the words of the judge';
COMMENT ON COLUMN replay_side_calls.error IS 'What went wrong';
COMMENT ON COLUMN replay_side_calls.input_tokens IS 'As the provider reports them';
COMMENT ON COLUMN replay_side_calls.output_tokens IS 'As the provider reports them';
COMMENT ON COLUMN replay_side_calls.cost_usd IS 'An estimate: the tokens at list or configured prices';
COMMENT ON COLUMN replay_side_calls.request IS 'The exact body that was sent';
COMMENT ON COLUMN replay_side_calls.response IS 'The exact body that came back';
