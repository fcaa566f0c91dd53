"""A format's fixture as a home folder and a record of either kind."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg


def fixture(version):
    return Path(__file__).parent / f"format-{version}"


def restore(home, record, version=1):
    """Gives `home`, with the fixture's keys, cards and notes. On PostgreSQL, a record has one more table."""
    shutil.copytree(fixture(version), home)
    if not record.is_postgres:
        shutil.move(home / "record.db", record.location)
        return home
    with closing(sqlite3.connect(home / "record.db")) as stored, psycopg.connect(record.location) as db:
        db.execute("CREATE SCHEMA orchestrator; SET search_path = orchestrator")
        db.execute("CREATE TABLE tree_locks (tree TEXT PRIMARY KEY)")
        for kind, name, statement in stored.execute("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"):
            db.execute(statement.replace("BLOB", "BYTEA"))
            for row in stored.execute(f"SELECT * FROM {name}").fetchall() if kind == "table" else ():
                db.execute(f"INSERT INTO {name} VALUES ({', '.join(['%s'] * len(row))})", row)
    (home / "record.db").unlink()
    return home
