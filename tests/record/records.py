"""Fixtures that give a test an empty record of each kind, and a way to reach behind its back."""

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
    """It needn't sync: tests end the server, and never the machine."""
    with postgres_server(syncs=False) as server:
        yield server


@pytest.fixture(scope="session")
def shared_database(cluster):
    """The tests of one process take turns in it, since making a database costs more than most tests do."""
    Stored(cluster.url).sql("CREATE DATABASE record")
    return f"{cluster.url.rpartition('/')[0]}/record"


@pytest.fixture
def postgres(shared_database):
    yield Stored(shared_database)
    Stored(shared_database).sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'record' AND pid <> pg_backend_pid(); "
        "DROP SCHEMA IF EXISTS orchestrator, public CASCADE; CREATE SCHEMA public"
    )


@pytest.fixture(params=["sqlite", "postgres"])
def record(request, tmp_path):
    return Stored(tmp_path / "record.db") if request.param == "sqlite" else request.getfixturevalue("postgres")
