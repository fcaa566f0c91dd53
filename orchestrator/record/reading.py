"""Reading a record without writing to it, on either database.

A process that may write records a dead owner's holds as lost before it gives a cost. A reader works out the same
entries and keeps them in memory, so both give the same answer.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn, TypeVar

from actors.budget.entries import Demanded, WentMissing, decode_entry
from actors.budget.ledger import Ledger
from actors.errors import RecordError, UsageError
from actors.ports import Sealed
from orchestrator import log
from orchestrator.record import migrations, schema
from orchestrator.record.sql import Connection, Database, Row, Sql
from orchestrator.record.threads import Call, RecordThreads
from orchestrator.record.trees import last_seqs

T = TypeVar("T")

READ_ONLY = "This orchestrator was opened with read_only=True, so it changes nothing. To write, open one without that."


class NeedsMigration(RecordError):
    """The error for a reader of a record that has an earlier format, and that this user could migrate."""


class ReadingSql(Sql):
    """One snapshot, on which the budget can work out statements.

    `were_alive` has the processes that lived just before it was taken. One of those may have booked its holds and left
    since, so it isn't taken for dead. `doubt` is called for a process of which the database can't tell.
    """

    def __init__(
        self, connection: Connection, call: Call, were_alive: Container[str], doubt: Callable[[str], None]
    ) -> None:
        super().__init__(connection, call)
        # The budget reads its ledgers afresh under a new name, and so forgets the entries that were not stored.
        self.process = f"reader-{secrets.token_hex(8)}"
        self._were_alive = were_alive
        self._doubt = doubt

    def is_alive(self, process: str) -> bool:
        if is_alive := process in self._were_alive or super().is_alive(process):
            self._doubt(process)
        return is_alive

    def lock_trees(self, trees: Sequence[str], first: Callable[[], object] | None = None) -> Mapping[str, int]:
        super().lock_trees((), first)
        return last_seqs(self, trees)

    def append_entries(self, tree: str, entries: Iterable[Sealed]) -> None:
        if not all(isinstance(decode_entry(each.body), WentMissing | Demanded) for each in entries):
            raise RecordError(READ_ONLY)

    def save_checkpoint(self, tree: str, parts: Mapping[str, Sealed]) -> None:
        pass

    def execute(self, statement: str, parameters: Row = ()) -> NoReturn:
        raise UsageError(READ_ONLY)

    def defer(self, statement: str, parameters: Row) -> NoReturn:
        raise UsageError(READ_ONLY)

    def defer_common(self, statement: str, parameters: Row) -> NoReturn:
        raise UsageError(READ_ONLY)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        yield


class Reader(ABC):
    """What a `Database` that is only read does on either database."""

    threads: RecordThreads

    async def transact(self, work: Callable[[Sql], T]) -> NoReturn:
        raise UsageError(READ_ONLY)

    async def read(self, work: Callable[[Sql], T]) -> T:
        return await self.threads.read(partial(self._read, work))

    async def purge(self) -> bool:
        return False

    @abstractmethod
    def _read(self, work: Callable[[Sql], T], call: Call) -> T:
        """Perform the work on one snapshot, in the record's thread."""


class Snapshots:
    """The kernel's `Record` for a reader: each of the budget's transactions is a snapshot."""

    def __init__(self, record: Database) -> None:
        self._record = record

    async def transact(self, work: Callable[[Sql], T]) -> T:
        return await self._record.read(work)


def unrecorded_losses(sql: Sql, ledger: Ledger) -> list[WentMissing]:
    """The losses of dead processes' holds, which the next writer will add to this fully read ledger.

    When the process died is not known, so each has the time of its hold.
    """
    holds = ledger.holds.values() if isinstance(sql, ReadingSql) else ()
    return [WentMissing(hold.at_ms, hold.request, "process_died") for hold in holds if not sql.is_alive(hold.owner)]


def check_format(sql: Sql, where: str, can_migrate: Callable[[], bool], otherwise: str) -> None:
    """Raise unless the record has the current format. `otherwise` is the advice if it can't be migrated."""
    if (version := migrations.version_of(sql, where)) == schema.FORMAT_VERSION:
        return
    cause = f"The record at {where} has format {version}, and must be migrated before this release can read it."
    if can_migrate():
        raise NeedsMigration(f"{cause} Open it once without read_only, or run: orchestrator sessions")
    raise RecordError(f"{cause} It can't be written from here. {otherwise}")


def no_record(where: str) -> RecordError:
    return RecordError(
        f"There is no record at {where}, and nothing was created. Check ORCHESTRATOR_RECORD, or record= in Python. "
        "If it is right, the first command that writes makes the record, such as: orchestrator run"
    )


def warn_of_doubt(cause: str) -> None:
    effect = "a process that died still shows as running, and its requests as pending"
    log.warn("cannot_tell_which_processes_are_alive", cause=cause, effect=effect)
