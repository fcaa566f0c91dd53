"""Fixtures that give a test an empty record of each kind, and a way to reach behind its back."""

import secrets
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.parts import postgres_server


class Stored:
    """`location` is what `record=` takes."""

    def __init__(self, location):
        self.location = str(location)
        self.is_postgres = "://" in self.location

    def sql(self, statement, *parameters):
        if self.is_postgres:
            with psycopg.connect(self.location, autocommit=True, options="-c search_path=orchestrator") as db:
                cursor = db.execute(statement.replace("?", "%s"), parameters or None)
                return cursor.fetchall() if cursor.description else []
        with closing(sqlite3.connect(self.location, isolation_level=None)) as db:
            return db.execute(statement, parameters).fetchall()

    def break_locks(self):
        """Every orchestrator now on the record loses its lock, and goes on running."""
        if self.is_postgres:
            self.sql(
                "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity "
                "WHERE datname = current_database() AND application_name = 'orchestrator'"
            )
        else:
            for path in Path(f"{self.location}-owners").iterdir():
                path.unlink()


@pytest.fixture(scope="session")
def cluster():
    with postgres_server() as server:
        yield server


@pytest.fixture
def postgres(cluster):
    name = f"record_{secrets.token_hex(4)}"
    Stored(cluster.url).sql(f"CREATE DATABASE {name}")
    yield Stored(f"{cluster.url.rpartition('/')[0]}/{name}")
    Stored(cluster.url).sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def record(request, tmp_path):
    return Stored(tmp_path / "record.db") if request.param == "sqlite" else request.getfixturevalue("postgres")
