CREATE TABLE saga_format (version INTEGER NOT NULL);

CREATE TABLE saga_setting (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE saga_run (
    id TEXT PRIMARY KEY CHECK (id <> ''),
    server TEXT NOT NULL,
    target TEXT NOT NULL,
    tenant TEXT NOT NULL,
    actor TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    at REAL NOT NULL,
    touched_at REAL NOT NULL,
    status TEXT NOT NULL,
    phase TEXT NOT NULL,
    steps INTEGER NOT NULL,
    parent_id TEXT,
    owner TEXT,
    wake_at REAL,
    ended_at REAL,
    flag TEXT,
    detail_json TEXT,
    CHECK ((status = 'running') = (ended_at IS NULL))
) WITHOUT ROWID;
-- A single call has neither a time nor an owner unless it must wait, so most never touch this.
CREATE INDEX saga_run_open ON saga_run (server, wake_at)
    WHERE ended_at IS NULL AND (kind <> 'call' OR wake_at IS NOT NULL OR owner IS NOT NULL);
CREATE INDEX saga_run_flagged ON saga_run (id) WHERE flag IS NOT NULL;
CREATE INDEX saga_run_children ON saga_run (parent_id) WHERE parent_id IS NOT NULL;

CREATE TABLE saga_step (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE CHECK (id <> ''),
    run_id TEXT NOT NULL,
    seq INTEGER NOT NULL,
    server TEXT NOT NULL,
    target TEXT NOT NULL,
    tenant TEXT NOT NULL,
    actor TEXT NOT NULL,
    tool TEXT NOT NULL,
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    status TEXT NOT NULL,
    at REAL NOT NULL,
    args TEXT NOT NULL,
    undoable INTEGER NOT NULL,
    resource TEXT,
    owner TEXT,
    began INTEGER,
    ended_at REAL,
    told_at REAL,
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
    hash TEXT PRIMARY KEY,
    step_id TEXT NOT NULL,
    digest TEXT NOT NULL,
    lasting INTEGER NOT NULL
) WITHOUT ROWID;

-- The empty resource stands for all of the server's and tenant's writes.
CREATE TABLE saga_last_write (
    server TEXT NOT NULL,
    tenant TEXT NOT NULL,
    resource TEXT NOT NULL,
    step_id TEXT NOT NULL,
    PRIMARY KEY (server, tenant, resource)
) WITHOUT ROWID;

CREATE TABLE saga_turn (
    name TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    ticket TEXT NOT NULL,
    tenant TEXT NOT NULL,
    holder TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE saga_outbox (
    server TEXT NOT NULL,
    id TEXT NOT NULL,
    run_id TEXT NOT NULL,
    tenant TEXT NOT NULL,
    actor TEXT NOT NULL,
    type TEXT NOT NULL,
    at REAL NOT NULL,
    data_json TEXT NOT NULL,
    PRIMARY KEY (server, id)
) WITHOUT ROWID;

CREATE TABLE saga_signal (
    run_id TEXT NOT NULL,
    name TEXT NOT NULL,
    position INTEGER NOT NULL,
    at REAL NOT NULL,
    payload TEXT NOT NULL,
    PRIMARY KEY (run_id, name, position)
) WITHOUT ROWID;

CREATE TABLE saga_spend (
    budget TEXT NOT NULL,
    at REAL NOT NULL,
    step_id TEXT NOT NULL,
    amount REAL NOT NULL,
    PRIMARY KEY (budget, at, step_id)
) WITHOUT ROWID;

CREATE TABLE saga_blob (hash TEXT PRIMARY KEY, body BLOB NOT NULL);

-- `user_id` is the step or run that keeps the blob from being pruned.
CREATE TABLE saga_blob_use (
    hash TEXT NOT NULL,
    user_id TEXT NOT NULL,
    PRIMARY KEY (hash, user_id)
) WITHOUT ROWID;

CREATE TABLE saga_owner (
    id TEXT PRIMARY KEY,
    server TEXT NOT NULL,
    target TEXT NOT NULL,
    host TEXT NOT NULL,
    pid INTEGER NOT NULL,
    at REAL NOT NULL
) WITHOUT ROWID;

CREATE TABLE saga_target (
    id TEXT PRIMARY KEY,
    server TEXT NOT NULL,
    source TEXT NOT NULL,
    variables_json TEXT NOT NULL,
    launch TEXT,
    at REAL NOT NULL
);

-- A row's rowid is its step's position.
CREATE VIRTUAL TABLE saga_words USING fts5 (
    words, tokenize = 'porter unicode61 remove_diacritics 2', detail = none, columnsize = 0
);

-- Steps that were indexed before they had an outcome, with the status that they had.
CREATE TABLE saga_words_early (position INTEGER PRIMARY KEY, status TEXT NOT NULL);
