"""A PostgreSQL record that is only read: by a role that may only SELECT, in a read-only session, or on a standby."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from actors.ports import Trust
from orchestrator.record import reading
from orchestrator.record.postgres import other_tables, tables
from orchestrator.record.postgres_channels import PROCESS_LOCKS, ReadingChannel
from orchestrator.record.postgres_link import SCHEMA, PostgresServer, is_standby
from orchestrator.record.postgres_pipeline import Pipeline
from orchestrator.record.postgres_transaction import PostgresTransaction
from orchestrator.record.sql import Sql
from orchestrator.record.threads import STALL_SECONDS, Call, RecordThreads
from orchestrator.redaction import url_secrets

T = TypeVar("T")

_CAN_MIGRATE = (
    "SELECT NOT pg_is_in_recovery() AND current_setting('default_transaction_read_only') = 'off' "
    "AND pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = CAST('ledger' AS REGCLASS)"
)
_OTHERWISE = "Run any command on the primary, as the role that owns the record, such as: orchestrator sessions"


class _OnStandby(PostgresTransaction):
    """A transaction that sees none of the primary's locks, and so has no proof of any process's death."""

    def is_alive(self, process: str) -> bool:
        return True


class PostgresReader(reading.Reader):
    """The `Database` in a PostgreSQL schema, for reading only. It keeps one connection, and takes no advisory lock."""

    def __init__(self, url: str) -> None:
        self.secrets = url_secrets(url)
        self._link = PostgresServer(url, read_only=True)
        self._channel = ReadingChannel(self._link, f"SELECT process FROM {PROCESS_LOCKS}")
        self._has_warned = False
        self.threads = RecordThreads(self.location)

    @property
    def location(self) -> str:
        return self._link.location

    async def open(self, trust: Trust) -> None:
        await self.threads.read(self._open)
        await self.read(lambda _: None)

    async def aclose(self) -> None:
        await self.threads.close(self._channel.close, STALL_SECONDS)

    def _open(self, call: Call) -> None:
        self._channel.open()
        if self._channel.is_pooled:  # Reading would work, and so pass for a test of an address that writers can't use.
            with self._link.explained(), closing(self._link.connect()[0]) as second:
                self._channel.check_pooler(second)
        self._channel.transact(self._check_tables, call)

    def _check_tables(self, pipeline: Pipeline) -> None:
        pipeline.send()
        if not (found := tables(pipeline.db)):
            raise reading.no_record(self.location)
        if "record_format" not in found:
            raise other_tables(self.location)
        pipeline.ask(f"SELECT FROM {SCHEMA}.record_format")  # A schema that the role can't use is left off its path.

    def _read(self, work: Callable[[Sql], T], call: Call) -> T:
        def perform(pipeline: Pipeline) -> T:
            on_standby, were_alive = is_standby(pipeline.db), set[str]()
            kind = _OnStandby if on_standby else PostgresTransaction
            connection = kind(pipeline, "", needs_lock=False, only_looks=True)
            sql = reading.ReadingSql(connection, call, were_alive, partial(self._doubt, on_standby))
            reading.check_format(sql, self.location, lambda: bool(sql.query(_CAN_MIGRATE)[0][0]), _OTHERWISE)
            were_alive.update(process for (process,) in self._channel.rows_from_just_before(pipeline))
            return sql.perform(work)

        return self._channel.transact(perform, call)

    def _doubt(self, on_standby: bool, _: str) -> None:
        if on_standby and not self._has_warned:
            self._has_warned = True
            reading.warn_of_doubt("this is a standby, and only the primary knows")
