-- A run gets a new row whenever its state changes, and the latest wins.
CREATE TABLE store.run_rows (
    run_id VARCHAR,
    updated_at TIMESTAMPTZ,
    started_at TIMESTAMPTZ,
    options VARCHAR,
    state VARCHAR
);
