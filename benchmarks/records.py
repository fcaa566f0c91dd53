"""Empty records of each kind, for the benchmarks that run alone."""

import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg

from benchmarks.launch import scratch_folder


def add_postgres_option(parser):
    parser.add_argument(
        "--postgres", metavar="URL", help="also run on this server, in databases that are made and then dropped"
    )


def servers(postgres_url):
    """Each kind of record to run on, with what `empty_record` takes for it."""
    return {"SQLite": None} | ({"PostgreSQL": postgres_url} if postgres_url else {})


@contextmanager
def empty_record(postgres_url=None):
    """Gives a new home folder, and the location of a new record."""
    with scratch_folder() as home:
        if postgres_url is None:
            yield home, f"{home}/record.db"
            return
        name = f"benchmark_{secrets.token_hex(4)}"
        _execute(postgres_url, f"CREATE DATABASE {name}")
        try:
            url = urlsplit(postgres_url)
            yield home, f"{url.scheme}://{url.netloc}/{name}?{url.query}".rstrip("?")
        finally:
            _execute(postgres_url, f"DROP DATABASE {name} WITH (FORCE)")


def _execute(url, statement):
    try:
        with psycopg.connect(url, autocommit=True) as database:
            database.execute(statement)
    except psycopg.Error as error:
        raise SystemExit(f"--postgres needs a running server and a role that may create databases: {error}") from None
