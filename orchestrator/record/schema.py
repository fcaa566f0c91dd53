"""The record's tables, and the version that names their shape and the JSON inside them.

Format 2 is frozen, so a change here needs a new version, a step in `migrations.py` and a fixture in `tests/stored/`.
A `process` column holds a claim, as `processes.py` explains.
"""

from actors.errors import RecordError

FORMAT_VERSION = 2

# Text from users, models and tools is stored as {bytes}, since PostgreSQL's text can't hold NUL.
_TABLES = """
CREATE TABLE record_format (version INTEGER NOT NULL);

CREATE TABLE ledger (
    tree TEXT NOT NULL, seq BIGINT NOT NULL, body {bytes} NOT NULL, seal TEXT NOT NULL, format INTEGER NOT NULL,
    PRIMARY KEY (tree, seq)
);

CREATE TABLE ledger_days (
    tree TEXT NOT NULL, day BIGINT NOT NULL, first_seq BIGINT NOT NULL, last_opening_seq BIGINT NOT NULL,
    PRIMARY KEY (tree, day)
);

CREATE TABLE checkpoints (
    tree TEXT NOT NULL, part TEXT NOT NULL, seq BIGINT NOT NULL, body {bytes} NOT NULL, seal TEXT NOT NULL,
    PRIMARY KEY (tree, part)
);

CREATE TABLE allowances (id TEXT PRIMARY KEY, tree TEXT NOT NULL, parent TEXT);
CREATE INDEX allowances_by_parent ON allowances (parent);

CREATE TABLE sessions (
    id TEXT PRIMARY KEY, tree TEXT NOT NULL, parent TEXT, key TEXT, created_at_us BIGINT NOT NULL,
    base TEXT, base_length INTEGER NOT NULL, agent TEXT NOT NULL, recipe TEXT NOT NULL,
    title {bytes}, process TEXT, outcome TEXT, reason TEXT, erased INTEGER NOT NULL DEFAULT 0,
    erasures INTEGER NOT NULL DEFAULT 0, allowance TEXT, given_length INTEGER NOT NULL DEFAULT 0,
    used_at_ms BIGINT NOT NULL DEFAULT 0, tags TEXT NOT NULL DEFAULT ''
);
CREATE INDEX sessions_by_parent ON sessions (parent, created_at_us);
CREATE INDEX sessions_by_base ON sessions (base) WHERE base IS NOT NULL;
CREATE INDEX sessions_with_text ON sessions (created_at_us) WHERE erased <> 1;

CREATE TABLE purge (
    id INTEGER PRIMARY KEY, asked BIGINT NOT NULL, begun BIGINT NOT NULL DEFAULT 0, done BIGINT NOT NULL DEFAULT 0,
    at_table TEXT, at_row BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE recipes (seal TEXT PRIMARY KEY, body {bytes} NOT NULL);

CREATE TABLE transcripts (
    session TEXT NOT NULL, position INTEGER NOT NULL, body {bytes} NOT NULL,
    PRIMARY KEY (session, position)
);

CREATE TABLE files (id TEXT PRIMARY KEY, base64 {bytes} NOT NULL);
CREATE TABLE file_uses (session TEXT NOT NULL, file TEXT NOT NULL, PRIMARY KEY (session, file));
CREATE INDEX file_uses_by_file ON file_uses (file);

CREATE TABLE set_aside (
    session TEXT NOT NULL, position INTEGER NOT NULL, body {bytes} NOT NULL,
    PRIMARY KEY (session, position)
);

CREATE TABLE waits (
    id TEXT PRIMARY KEY, session TEXT NOT NULL, tool TEXT NOT NULL, arguments {bytes} NOT NULL,
    asked_at_ms BIGINT NOT NULL, decision TEXT, note {bytes}, seal TEXT,
    kind TEXT NOT NULL DEFAULT 'approval', key TEXT, allowance TEXT, until_ms BIGINT, terms_seal TEXT, tier TEXT,
    resumes TEXT, is_open INTEGER NOT NULL DEFAULT 1, caller TEXT
);
CREATE INDEX waits_open ON waits (asked_at_ms) WHERE is_open = 1;
CREATE INDEX waits_by_caller ON waits (caller, asked_at_ms, id) WHERE is_open = 1 AND caller IS NOT NULL;
CREATE INDEX waits_by_session ON waits (session);
CREATE INDEX waits_by_key ON waits (key) WHERE key IS NOT NULL;

CREATE TABLE deliveries (
    id TEXT PRIMARY KEY, address TEXT NOT NULL, allowance TEXT NOT NULL, at_us BIGINT NOT NULL, mark TEXT NOT NULL,
    body {bytes}, tier TEXT, seal TEXT
);
CREATE INDEX deliveries_by_address ON deliveries (address, at_us);
CREATE INDEX deliveries_by_age ON deliveries (at_us);

CREATE TABLE jobs (
    id TEXT PRIMARY KEY, session TEXT NOT NULL, tree TEXT NOT NULL, key TEXT, owner TEXT, agent TEXT NOT NULL,
    created_at_ms BIGINT NOT NULL, concurrency INTEGER NOT NULL, seal TEXT NOT NULL,
    is_open INTEGER NOT NULL, cancelled INTEGER NOT NULL, dry_at_microusd BIGINT, trouble {bytes}, dry_need TEXT,
    is_asleep INTEGER NOT NULL DEFAULT 0,
    priority INTEGER NOT NULL DEFAULT 0, not_before_ms BIGINT, sample INTEGER,
    mark TEXT, change_mark TEXT, ask_mark TEXT, told_stop TEXT,
    call_process TEXT, call_failures INTEGER NOT NULL DEFAULT 0, call_at_ms BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX jobs_marked ON jobs (call_at_ms) WHERE mark IS NOT NULL;
CREATE INDEX jobs_by_age ON jobs (created_at_ms);
CREATE INDEX jobs_open ON jobs (created_at_ms) WHERE is_open = 1 AND is_asleep = 0;
CREATE INDEX jobs_by_owner ON jobs (owner, created_at_ms);
CREATE INDEX jobs_by_session ON jobs (session);

CREATE TABLE job_stops_told (since_ms BIGINT NOT NULL);

CREATE TABLE job_specs (job TEXT PRIMARY KEY, seal TEXT NOT NULL, body {bytes} NOT NULL);

CREATE TABLE job_items (
    job TEXT NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'queued',
    session TEXT NOT NULL, generation INTEGER NOT NULL DEFAULT 0, base TEXT, process TEXT, claim TEXT,
    crashes INTEGER NOT NULL DEFAULT 0, is_suspect INTEGER NOT NULL DEFAULT 0, setbacks INTEGER NOT NULL DEFAULT 0,
    digest TEXT NOT NULL, prompt {bytes}, result {bytes}, has_warnings INTEGER NOT NULL DEFAULT 0,
    is_sampled INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (job, position)
);
CREATE INDEX job_samples ON job_items (job, is_sampled, state, is_suspect, setbacks, position) WHERE is_sampled = 1;
CREATE INDEX job_warnings ON job_items (job, has_warnings) WHERE has_warnings = 1 AND result IS NOT NULL;
CREATE INDEX job_items_by_state ON job_items (state, job, is_suspect, setbacks, position);
CREATE INDEX job_items_by_digest ON job_items (digest);
CREATE INDEX job_items_by_session ON job_items (session);

CREATE TABLE job_waits (
    job TEXT NOT NULL, position INTEGER NOT NULL, wait TEXT NOT NULL, due_at_ms BIGINT,
    PRIMARY KEY (job, position, wait)
);
CREATE INDEX job_waits_by_wait ON job_waits (wait);
CREATE INDEX job_waits_by_time ON job_waits (due_at_ms);

CREATE TABLE job_arrivals (
    job TEXT NOT NULL, token TEXT NOT NULL, process TEXT, has_new_settings INTEGER NOT NULL,
    PRIMARY KEY (job, token)
);

CREATE TABLE served (
    id TEXT PRIMARY KEY, caller TEXT NOT NULL, kind TEXT NOT NULL, agent TEXT NOT NULL, key TEXT UNIQUE,
    created_at_us BIGINT NOT NULL
);
CREATE INDEX served_by_caller ON served (caller, kind, created_at_us);

CREATE TABLE runs (
    id TEXT PRIMARY KEY, session TEXT NOT NULL, caller TEXT NOT NULL, created_at_us BIGINT NOT NULL,
    process TEXT NOT NULL, cancelling INTEGER NOT NULL DEFAULT 0, events BIGINT NOT NULL DEFAULT 0, ending {bytes},
    chat TEXT, chat_number INTEGER, chat_turn {bytes}
);
CREATE UNIQUE INDEX runs_by_chat ON runs (chat, chat_number) WHERE chat IS NOT NULL;
CREATE INDEX runs_by_session ON runs (session, created_at_us);
CREATE INDEX runs_cancelling ON runs (id) WHERE cancelling = 1;

CREATE TABLE run_events (
    run TEXT NOT NULL, last_number BIGINT NOT NULL, end_byte BIGINT NOT NULL, saved_at_ms BIGINT NOT NULL,
    body {bytes} NOT NULL,
    PRIMARY KEY (run, last_number)
);
CREATE INDEX run_events_by_age ON run_events (saved_at_ms);

CREATE TABLE api_keys (digest TEXT PRIMARY KEY, name TEXT NOT NULL, body {bytes} NOT NULL, seal TEXT NOT NULL);
"""


def statements(bytes_type: str) -> list[str]:
    """What makes an empty database a record."""
    tables = _TABLES.format(bytes=bytes_type).split(";")[:-1]
    return [*tables, f"INSERT INTO record_format VALUES ({FORMAT_VERSION})"]


def check_readable(version: object, where: str) -> None:
    """Raise for a format that this release can't read. An earlier one is readable, since it can be migrated."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise RecordError(
            f"The record at {where} has format {version!r}, and this release reads formats up to {FORMAT_VERSION}. "
            "It was left untouched. Upgrade actor-orchestrator to open it."
        )
