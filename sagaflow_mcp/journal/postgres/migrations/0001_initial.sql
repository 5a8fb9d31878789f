-- The tables of the SQLite journal. Ids are compared as bytes, because a run's steps are one range of them.
CREATE TABLE saga_format (version BIGINT NOT NULL);

CREATE TABLE saga_setting (name TEXT COLLATE "C" PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE saga_run (
    id TEXT COLLATE "C" PRIMARY KEY CHECK (id <> ''),
    server TEXT COLLATE "C" NOT NULL,
    target TEXT NOT NULL,
    tenant TEXT COLLATE "C" NOT NULL,
    actor TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    touched_at DOUBLE PRECISION NOT NULL,
    status TEXT COLLATE "C" NOT NULL,
    phase TEXT NOT NULL,
    steps BIGINT NOT NULL,
    parent_id TEXT COLLATE "C",
    owner TEXT COLLATE "C",
    wake_at DOUBLE PRECISION,
    ended_at DOUBLE PRECISION,
    flag TEXT,
    detail_json TEXT,
    CHECK ((status = 'running') = (ended_at IS NULL))
);
CREATE INDEX saga_run_open ON saga_run (server, wake_at) WHERE ended_at IS NULL;
CREATE INDEX saga_run_flagged ON saga_run (id) WHERE flag IS NOT NULL;
CREATE INDEX saga_run_children ON saga_run (parent_id) WHERE parent_id IS NOT NULL;

CREATE TABLE saga_step (
    position BIGINT PRIMARY KEY,
    id TEXT COLLATE "C" NOT NULL UNIQUE CHECK (id <> ''),
    run_id TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    server TEXT COLLATE "C" NOT NULL,
    target TEXT NOT NULL,
    tenant TEXT COLLATE "C" NOT NULL,
    actor TEXT NOT NULL,
    tool TEXT NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    kind TEXT NOT NULL,
    status TEXT COLLATE "C" NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    args TEXT NOT NULL,
    undoable BIGINT NOT NULL,
    resource TEXT COLLATE "C",
    owner TEXT COLLATE "C",
    began BIGINT,
    ended_at DOUBLE PRECISION,
    told_at DOUBLE PRECISION,
    result TEXT,
    state_before TEXT,
    state_after TEXT,
    detail_json TEXT
);
CREATE INDEX saga_step_status ON saga_step (status, position) WHERE status <> 'completed';
CREATE INDEX saga_step_place ON saga_step (server, tenant, resource, position) WHERE state_after IS NOT NULL;
-- Positions follow the clock, so they serve as the index by time. These rows are the exceptions.
CREATE INDEX saga_step_late ON saga_step (position) WHERE position > (at + 1) * 1000000;

CREATE TABLE saga_key (
    hash TEXT COLLATE "C" PRIMARY KEY,
    step_id TEXT COLLATE "C" NOT NULL,
    digest TEXT NOT NULL,
    lasting BIGINT NOT NULL
);

-- The empty resource stands for all of the server's and tenant's writes.
CREATE TABLE saga_last_write (
    server TEXT COLLATE "C" NOT NULL,
    tenant TEXT COLLATE "C" NOT NULL,
    resource TEXT COLLATE "C" NOT NULL,
    step_id TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (server, tenant, resource)
);

CREATE TABLE saga_turn (
    name TEXT COLLATE "C" PRIMARY KEY,
    owner TEXT COLLATE "C" NOT NULL,
    ticket TEXT NOT NULL,
    tenant TEXT COLLATE "C" NOT NULL,
    holder TEXT NOT NULL
);

CREATE TABLE saga_outbox (
    server TEXT COLLATE "C" NOT NULL,
    id TEXT COLLATE "C" NOT NULL,
    run_id TEXT COLLATE "C" NOT NULL,
    tenant TEXT COLLATE "C" NOT NULL,
    actor TEXT NOT NULL,
    type TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    data_json TEXT NOT NULL,
    PRIMARY KEY (server, id)
);

CREATE TABLE saga_signal (
    run_id TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    position BIGINT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    payload TEXT NOT NULL,
    PRIMARY KEY (run_id, name, position)
);

CREATE TABLE saga_spend (
    budget TEXT COLLATE "C" NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    step_id TEXT COLLATE "C" NOT NULL,
    amount DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (budget, at, step_id)
);

CREATE TABLE saga_blob (hash TEXT COLLATE "C" PRIMARY KEY, body BYTEA NOT NULL);

-- `user_id` is the step or run that keeps the blob from being pruned.
CREATE TABLE saga_blob_use (
    hash TEXT COLLATE "C" NOT NULL,
    user_id TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (hash, user_id)
);

CREATE TABLE saga_owner (
    id TEXT COLLATE "C" PRIMARY KEY,
    server TEXT COLLATE "C" NOT NULL,
    target TEXT NOT NULL,
    host TEXT NOT NULL,
    pid BIGINT NOT NULL,
    at DOUBLE PRECISION NOT NULL
);

CREATE TABLE saga_target (
    id TEXT COLLATE "C" PRIMARY KEY,
    server TEXT COLLATE "C" NOT NULL,
    source TEXT NOT NULL,
    variables_json TEXT NOT NULL,
    launch TEXT,
    at DOUBLE PRECISION NOT NULL
);

-- Unlogged, so that a crash or a failover ends every lease: either may lose commits that were not synced.
CREATE UNLOGGED TABLE saga_lease (
    owner TEXT COLLATE "C" PRIMARY KEY REFERENCES saga_owner ON DELETE CASCADE,
    renewed_at TIMESTAMPTZ NOT NULL,
    length INTERVAL NOT NULL
);

-- Each writer's latest batch, for when the answer to a commit is lost.
CREATE TABLE saga_commit (writer TEXT COLLATE "C" PRIMARY KEY, batch BIGINT NOT NULL, at TIMESTAMPTZ NOT NULL);

-- These rows are rewritten all the time. Emptier pages are cleared of old versions sooner.
ALTER TABLE saga_commit SET (fillfactor = 10);
ALTER TABLE saga_last_write SET (fillfactor = 30);

CREATE FUNCTION saga_row_changed() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'a row was not as sagaflow-mcp expected, so it will look again (this is harmless)' USING ERRCODE = 'SF001';
END $$;

-- Words arrive already split, and english_stem would drop stop words such as "not".
CREATE TEXT SEARCH DICTIONARY saga_english (TEMPLATE = snowball, LANGUAGE = english);
CREATE FUNCTION saga_stems(words TEXT) RETURNS TEXT[] LANGUAGE sql IMMUTABLE SET search_path FROM CURRENT AS $$
    SELECT ARRAY(
        SELECT DISTINCT coalesce((ts_lexize('saga_english', word))[1], word)
        FROM unnest(string_to_array(words, ' ')) AS word
    )
$$;

-- A row's rowid is its step's position.
CREATE TABLE saga_words (rowid BIGINT PRIMARY KEY, stems TEXT[] COLLATE "C" NOT NULL);
CREATE INDEX saga_words_stems ON saga_words USING gin (stems);

-- Steps that were indexed before they had an outcome, with the status that they had.
CREATE TABLE saga_words_early (position BIGINT PRIMARY KEY, status TEXT COLLATE "C" NOT NULL);
