"""Which record an orchestrator uses."""

import os
from pathlib import Path

from actors.errors import UsageError
from orchestrator.home import PathArg
from orchestrator.record.sql import Database
from orchestrator.record.sqlite import SqliteRecord


def find_record(record: PathArg | Database | None, home: Path) -> Database:
    if record is None:
        record = os.environ.get("ORCHESTRATOR_RECORD", "").strip() or home / "record.db"
    if not isinstance(record, str | os.PathLike):
        return record
    location = os.fspath(record)
    if "://" in location or location == ":memory:":
        raise UsageError("The record must be the path of a SQLite file, such as ./record.db.")
    return SqliteRecord(Path(location).expanduser())
