"""What a database must offer to hold the record, and the kernel's `Transaction` on top of that."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from actors.errors import RecordError
from actors.ports import Sealed, Trust
from orchestrator.record.schema import FORMAT_VERSION
from orchestrator.record.threads import Call, RecordThreads

T = TypeVar("T")
Row = Sequence[Any]

_APPEND = f"INSERT INTO ledger VALUES (?, ?, ?, ?, {FORMAT_VERSION})"
ENTRIES = "SELECT seq, body, seal FROM ledger WHERE tree = ? AND seq > ? ORDER BY seq LIMIT ?"
CHECKPOINT_PART = "SELECT seq, body, seal FROM checkpoints WHERE tree = ? AND part = ?"
MARK_DAY = (
    "INSERT INTO ledger_days VALUES (?, ?, ?, ?) "
    "ON CONFLICT (tree, day) DO UPDATE SET last_opening_seq = excluded.last_opening_seq"
)


class Connection(Protocol):
    """An open transaction. Statements use `?` for their parameters, and failures raise `RecordError`."""

    @property
    def process(self) -> str: ...

    def is_alive(self, process: str) -> bool: ...

    def is_own_failure(self, error: BaseException) -> bool: ...

    def lock_trees(self, trees: Sequence[str]) -> Mapping[str, int]: ...

    def query(self, statement: str, parameters: Row) -> Sequence[Row]: ...

    def execute(self, statement: str, parameters: Row) -> int:
        """Run a statement, and return the number of rows changed."""

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        """Run a statement for each row. The connection may delay them until just before its next statement."""


class Sql:
    """One transaction. Deferred statements go out in batches, before the next other statement or the commit."""

    def __init__(self, connection: Connection, call: Call | None = None) -> None:
        self.process = connection.process
        self._connection = connection
        self._call = call or Call()
        self._deferred: dict[str, list[Row]] = {}
        self._common: set[tuple[str, tuple[Any, ...]]] = set()
        self._alive = {self.process: True}
        self._failure: Exception | None = None

    def perform(self, work: Callable[["Sql"], T]) -> T:
        self._call.answered()
        result = work(self)
        self.finish()
        self._call.answered()
        self._call.asking()  # For the commit.
        return result

    def query(self, statement: str, parameters: Row = ()) -> Sequence[Row]:
        self._hand_over()
        return self._send(self._connection.query, statement, parameters)

    def execute(self, statement: str, parameters: Row = ()) -> int:
        self._hand_over()
        return self._send(self._connection.execute, statement, parameters)

    def defer(self, statement: str, parameters: Row) -> None:
        """Queue a write for later. Its order among the other deferred statements must not matter."""
        self._deferred.setdefault(statement, []).append(parameters)

    def defer_common(self, statement: str, parameters: Row) -> None:
        """Queue a write to a row that several trees may write at once. These go last and in order, to avoid
        deadlock."""
        self._common.add((statement, tuple(parameters)))

    def flush(self) -> None:
        """Make the deferred writes now, and raise their errors."""
        self._hand_over()

    def finish(self) -> None:
        """Make every write that is left. No statement may follow, so the commit may go with them."""
        self._hand_over()
        common, self._common = self._common, set()
        for statement, parameters in sorted(common):
            self._send(self._connection.execute_many, statement, [parameters])

    def _hand_over(self) -> None:
        deferred, self._deferred = self._deferred, {}
        for statement, rows in deferred.items():
            self._send(self._connection.execute_many, statement, rows)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self.execute("SAVEPOINT work")
        common = self._common.copy()
        try:
            yield
            self.flush()
        except BaseException as error:
            if self.is_own_failure(error):
                raise
            self._deferred, self._common = {}, common
            self.execute("ROLLBACK TO SAVEPOINT work")
            self.execute("RELEASE SAVEPOINT work")
            raise
        self.execute("RELEASE SAVEPOINT work")

    def is_own_failure(self, error: BaseException) -> bool:
        """Whether the error is this record's. A caller's work may use its own database, with errors of the same
        types."""
        return error is self._failure

    def _send(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            self._call.asking()
            try:
                return method(*arguments)
            finally:
                self._call.answered()
        except Exception as error:
            if isinstance(error, RecordError) or self._connection.is_own_failure(error):
                self._failure = error
            raise

    def is_alive(self, process: str) -> bool:
        if process not in self._alive:
            self._alive[process] = self._send(self._connection.is_alive, process)
        return self._alive[process]

    def lock_trees(self, trees: Sequence[str], first: Callable[[], object] | None = None) -> Mapping[str, int]:
        last_seqs = self._send(self._connection.lock_trees, trees) if trees else {}
        if first:
            first()
        return last_seqs

    def read_ahead(self, unread: Mapping[str, range]) -> None:
        """Take a hint of which entries are read next. Only a remote database gains by this."""

    def entries(self, tree: str, after_seq: int, limit: int) -> Sequence[Sealed]:
        return [_sealed(row) for row in self._send(self._connection.query, ENTRIES, (tree, after_seq, limit))]

    def append_entries(self, tree: str, entries: Iterable[Sealed]) -> None:
        for entry in entries:
            self.defer(_APPEND, (tree, entry.seq, entry.body, entry.seal))
            if entry.opens_day is not None:
                self.defer(MARK_DAY, (tree, entry.opens_day, entry.seq, entry.seq))

    def checkpoint_part(self, tree: str, key: str) -> Sealed | None:
        rows = self._send(self._connection.query, CHECKPOINT_PART, (tree, key))
        return _sealed(rows[0]) if rows else None

    def checkpoint_parts(self, tree: str, keys: Sequence[str]) -> Mapping[str, Sealed]:
        # The list is padded to a power of two, so that there are few statements for a connection to keep prepared.
        padded = [*keys, *[keys[0]] * ((1 << (len(keys) - 1).bit_length()) - len(keys))]
        marks = ", ".join("?" * len(padded))
        statement = f"SELECT seq, body, seal, part FROM checkpoints WHERE tree = ? AND part IN ({marks})"
        return {row[3]: _sealed(row) for row in self._send(self._connection.query, statement, (tree, *padded))}

    def save_checkpoint(self, tree: str, parts: Mapping[str, Sealed]) -> None:
        for key, part in parts.items():
            self.defer(
                "INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?) ON CONFLICT (tree, part) "
                "DO UPDATE SET seq = excluded.seq, body = excluded.body, seal = excluded.seal",
                (tree, key, part.seq, part.body, part.seal),
            )


def as_bytes(value: object) -> bytes:
    """A column's value as bytes, since SQLite lets an edit change its type. Its seal or its decoder then judges it."""
    return value if isinstance(value, bytes) else str(value).encode()


def _sealed(row: Row) -> Sealed:
    return Sealed(row[0] if isinstance(row[0], int) else -1, as_bytes(row[1]), str(row[2]))


class Database(Protocol):
    """The kernel's `Record`, for the statements in this package."""

    @property
    def location(self) -> str:
        """Where the record is, as messages show it. It never includes a password."""

    @property
    def secrets(self) -> Sequence[str]:
        """Text that must be taken out of tool results."""

    @property
    def threads(self) -> RecordThreads:
        """Where `transact` and `read` run. Each gives its `Call` to the `Sql` that it makes."""

    async def open(self, trust: Trust) -> None:
        """Make, check or migrate the tables, and take the lock that shows this orchestrator to be alive."""

    async def transact(self, work: Callable[[Sql], T]) -> T:
        """Run `work` once, in a thread, and commit durably. If it raises, nothing is written.

        If the connection proves dead at the work's first statement, the work begins again on a new one.
        If the caller is cancelled, all of it is written or none.
        Work that begins with `lock_trees` may run beside other such work, so it writes only those trees' rows.
        Any other work has the record to itself.
        """

    async def read(self, work: Callable[[Sql], T]) -> T:
        """Run `work` on one snapshot, in a thread, without holding up writers."""

    async def purge(self) -> bool:
        """Clear deleted rows out of the database's own files. False if copies may remain there."""

    async def aclose(self) -> None: ...
