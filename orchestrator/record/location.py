"""Which record an orchestrator uses."""

import os
import re
from pathlib import Path

from actors.errors import UsageError
from orchestrator.home import PathArg
from orchestrator.record.sql import Database
from orchestrator.record.sqlite import SqliteRecord

_POSTGRES_SCHEME = re.compile(r"\s*postgres(ql)?(\+\w+)?://", re.IGNORECASE)
# Taken for a path, a mistyped address would put its password in a file's name.
_NOT_A_FILE = re.compile(r"://|^\W*postgres(ql)?:|(^|\s)(host|dbname|password)\s*=|^:memory:$", re.IGNORECASE)


def find_record(record: PathArg | Database | None, home: Path) -> Database:
    if record is None:
        record = os.environ.get("ORCHESTRATOR_RECORD", "").strip() or home / "record.db"
    if not isinstance(record, str | os.PathLike):
        return record
    location = os.fspath(record)
    if scheme := _POSTGRES_SCHEME.match(location):
        return _postgres(f"postgresql://{location[scheme.end() :].strip()}")
    if _NOT_A_FILE.search(location):
        raise UsageError(
            "The record must be the path of a SQLite file, such as ./record.db, "
            "or a URL in a string, such as postgresql://USER:PASSWORD@HOST/DATABASE."
        )
    return SqliteRecord(Path(location).expanduser())


def _postgres(url: str) -> Database:
    try:
        from orchestrator.record.postgres import PostgresRecord
    except ImportError:
        raise UsageError('A PostgreSQL record needs an extra. In a clone, run: pip install ".[postgres]"') from None
    return PostgresRecord(url)
