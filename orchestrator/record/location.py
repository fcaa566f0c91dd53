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


def named_record() -> str:
    return os.environ.get("ORCHESTRATOR_RECORD", "").strip()


def default_record(home: Path) -> Path:
    return home / "record.db"


def empty_record() -> Database:
    """An empty record, for a reader that needs none. No file can be at its path."""
    return _sqlite_reader(default_record(Path(os.devnull)), may_be_absent=True)


def find_record(record: PathArg | Database | None, home: Path, *, read_only: bool = False) -> Database:
    """Choose the record to open. A reader sees the home folder's as empty until it is made, but a named one must
    exist."""
    if record is None:
        if read_only and not named_record():
            return _sqlite_reader(default_record(home), may_be_absent=True)
        record = named_record() or default_record(home)
    if not isinstance(record, str | os.PathLike):
        return record
    location = os.fspath(record)
    if scheme := _POSTGRES_SCHEME.match(location):
        return _postgres(f"postgresql://{location[scheme.end() :].strip()}", read_only)
    if _NOT_A_FILE.search(location):
        raise UsageError(
            "The record must be the path of a SQLite file, such as ./record.db, "
            "or a URL in a string, such as postgresql://USER:PASSWORD@HOST/DATABASE."
        )
    path = Path(location).expanduser()
    return _sqlite_reader(path, may_be_absent=False) if read_only else SqliteRecord(path)


def _sqlite_reader(path: Path, *, may_be_absent: bool) -> Database:
    from orchestrator.record.sqlite_reader import SqliteReader

    return SqliteReader(path, may_be_absent=may_be_absent)


def _postgres(url: str, read_only: bool) -> Database:
    try:
        from orchestrator.record.postgres import PostgresRecord
        from orchestrator.record.postgres_reader import PostgresReader
    except ImportError:
        raise UsageError('A PostgreSQL record needs an extra. In a clone, run: pip install ".[postgres]"') from None
    return PostgresReader(url) if read_only else PostgresRecord(url)
