"""The Record port in memory, shared by several processes, with commits that take time and can fail either way."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import trio

from actors.errors import RecordError
from actors.ports import Sealed
from simulation.waiting import Host
from simulation.world import World

T = TypeVar("T")


class Disk:
    """What is durable, and which processes hold their lock."""

    def __init__(self) -> None:
        self.ledgers: dict[str, list[Sealed]] = defaultdict(list)
        self.checkpoints: dict[tuple[str, str], Sealed] = {}
        self.replies: set[str] = set()
        self.notes: set[str] = set()
        self.processes: set[str] = set()


class Change:
    """The Transaction port. Nothing reaches the disk before `land`."""

    def __init__(self, disk: Disk, process: str) -> None:
        self.process = process
        self.trees: Sequence[str] = ()
        self.appended: dict[str, list[Sealed]] = {}
        self.checkpoints: dict[tuple[str, str], Sealed] = {}
        self.replies: list[str] = []
        self.notes: list[str] = []
        self.parts_read = 0
        self.began_ms = 0
        self.is_poisoned = False  # By a write that was put off, and that the record will refuse.
        self._disk = disk

    def flush(self) -> None:
        if self.is_poisoned:
            raise ValueError("The record refuses a statement.")

    def finish(self) -> None:
        self.flush()

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        replies, notes = len(self.replies), len(self.notes)
        try:
            yield
            self.flush()
        except BaseException:
            del self.replies[replies:], self.notes[notes:]
            self.is_poisoned = False
            raise

    def is_own_failure(self, error: BaseException) -> bool:
        return False

    def is_alive(self, process: str) -> bool:
        return process in self._disk.processes

    def lock_trees(self, trees: Sequence[str], first: Callable[[], object] | None = None) -> Mapping[str, int]:
        self.trees = trees
        if first:
            first()
        return {tree: len(self._disk.ledgers[tree]) for tree in trees}

    def read_ahead(self, unread: Mapping[str, range]) -> None:
        pass

    def entries(self, tree: str, after_seq: int, limit: int) -> Sequence[Sealed]:
        return self._disk.ledgers[tree][after_seq : after_seq + limit]

    def append_entries(self, tree: str, entries: Iterable[Sealed]) -> None:
        appended = self.appended.setdefault(tree, [])
        for entry in entries:
            if entry.seq <= len(self._disk.ledgers[tree]) + len(appended):
                raise RecordError(f"Entry {entry.seq} of {tree} is taken.")
            appended.append(entry)

    def checkpoint_part(self, tree: str, key: str) -> Sealed | None:
        part = self._disk.checkpoints.get((tree, key))
        self.parts_read += bool(part and key)
        return part

    def checkpoint_parts(self, tree: str, keys: Sequence[str]) -> Mapping[str, Sealed]:
        return {key: part for key in keys if (part := self.checkpoint_part(tree, key))}

    def save_checkpoint(self, tree: str, parts: Mapping[str, Sealed]) -> None:
        self.checkpoints.update({(tree, key): part for key, part in parts.items()})

    def land(self) -> None:
        for tree, entries in self.appended.items():
            self._disk.ledgers[tree].extend(entries)
        self._disk.checkpoints.update(self.checkpoints)
        self._disk.replies.update(self.replies)
        self._disk.notes.update(self.notes)


class Connection:
    """One process's Record port. `landed` hears of each durable change, with the time at which it was asked for.

    While its `host` is paused it keeps its lock, and begins no transaction.
    """

    def __init__(
        self,
        world: World,
        disk: Disk,
        writing: trio.Lock,
        name: str,
        host: Host,
        landed: Callable[[Change, float], None],
    ) -> None:
        self.process = name
        self.reliable = False
        self._world = world
        self._disk = disk
        self._writing = writing
        self._host = host
        self._landed = landed
        self._ticks = world.random.choice(((0, 1), (1,), (1, 2), (1, 1, 2, 8)))
        disk.processes.add(name)

    def drop_lock(self) -> None:
        self._disk.processes.discard(self.process)

    async def transact(self, work: Callable[[Change], T]) -> T:
        world, asked_at = self._world, trio.current_time()
        while trio.current_time() < self._host.paused_until:
            await trio.sleep_until(self._host.paused_until)
        async with self._writing:
            await trio.lowlevel.checkpoint_if_cancelled()
            if self.process not in self._disk.processes:
                self.process += "+"
                self._disk.processes.add(self.process)
            change = Change(self._disk, self.process)
            change.began_ms = world.now_ms()
            result = work(change)
            change.flush()
            if change.appended or change.notes:
                await world.pause(*self._ticks)
                await trio.lowlevel.checkpoint_if_cancelled()
            if not self.reliable and world.injects("failed commit"):
                raise self._failure("The disk is full.")
            change.land()
            self._landed(change, asked_at)
        if not self.reliable and world.injects("commit lands but reports failure"):
            raise self._failure("The connection broke.")
        return result

    def _failure(self, message: str) -> RecordError:
        self._host.silent_until = max(self._host.silent_until, trio.current_time())
        return RecordError(message)
