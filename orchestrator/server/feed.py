"""A run of this process, its newest events, and those who read them."""

from collections.abc import Awaitable, Callable, Mapping

import anyio

from orchestrator.events import Event, EventBuffer, Sleepers
from orchestrator.record.run_rows import Chunk, RunEvents, RunRow
from orchestrator.running.runs import Activity
from orchestrator.serialise import to_json

_PAST_EVERY_EVENT = 2**62

Read = Callable[[RunRow, int, bool], Awaitable[RunEvents]]


class Feed:
    """The events of one run of this process.

    Events are numbered from 1. The run never waits for a reader: one that falls behind reads the record.
    A saved event stays until the next chunk is taken, so that one who keeps up never has to.
    """

    def __init__(self, row: RunRow, tree: str, max_bytes: int) -> None:
        self.row = row
        self.tree = tree
        self.over = anyio.Event()  # Set once its ending may be shown.
        self._max_bytes = max_bytes
        self._events: list[bytes] = []
        self._count = self._saved_count = 0
        self._total_bytes = self._saved_bytes = 0
        self._readers = Sleepers()
        self._activity: Activity | None = None
        self._cancelled = False
        self._held: EventBuffer | None = None

    def attach(self, activity: Activity | None) -> None:
        self._activity = activity
        if self._cancelled:
            self.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        if self._activity:
            self._activity.cancel("cancelled")

    def hold(self, delta: Event) -> None:
        """Keep a sub-agent's delta until the next other event or chunk, and merge it with those that follow.

        One by one, the deltas of many sub-agents would push every other event out of `max_bytes`.
        """
        self._held = self._held or EventBuffer()
        self._held.add(delta)

    def add(self, event: object) -> None:
        self._release()
        self._append(event)

    def _release(self) -> None:
        for delta in self._held.take_all() if self._held else ():
            self._append(delta)

    def _append(self, event: object) -> None:
        if self._total_bytes - self._saved_bytes > self._max_bytes:  # The record is not keeping up.
            self._saved_count, self._saved_bytes = self._count, self._total_bytes  # Readers are told of the gap.
            self._events.clear()
        self._events.append(line := to_json(event))
        self._count += 1
        self._total_bytes += len(line)
        self._readers.wake()

    def end(self, event: object) -> None:
        self._release()
        self.row = self.row.ended(self._count, to_json(event))

    def show_ending(self) -> None:
        self.over.set()
        self._readers.wake()

    def chunk(self) -> Chunk | None:
        """The events that the record doesn't have yet."""
        self._release()
        del self._events[: self._saved_count - self.first_number + 1]
        return Chunk(self.row.id, self._count, self._total_bytes, self._events.copy()) if self._events else None

    def note_saved(self, chunk: Chunk) -> None:
        if chunk.last_number > self._saved_count:
            self._saved_count, self._saved_bytes = chunk.last_number, chunk.end_byte

    @property
    def first_number(self) -> int:
        """The number of the oldest event that is still kept."""
        return self._count - len(self._events) + 1

    def has_news(self, after: int) -> bool:
        return self._count > after or self.over.is_set()

    def progress(self, after: int) -> RunEvents:
        first = max(after + 1, held_from := self.first_number)
        events = list(enumerate(self._events[first - held_from :], first))
        return RunEvents(events, self.row if self.over.is_set() else None)

    def changed(self) -> Awaitable[None]:
        return self._readers.sleep()


class Follower:
    """One reader of a run. If the run is in this process's `feeds`, the reader holds on to its feed until the end.

    `read` gives what the record has after an event, at once or, if so asked, at the relay's next tick.
    """

    def __init__(self, run: RunRow, feed: Feed | None, feeds: Mapping[str, Feed], read: Read) -> None:
        self.run = run
        self._feeds = feeds
        self._read = read
        self._feed = feed

    @property
    def is_live(self) -> bool:
        """Whether it met the run under way in this process."""
        return self._feed is not None

    async def progress(self, after: int, *, patient: bool) -> RunEvents:
        """The events after number `after`, if any. A `patient` call that reads the record waits for the next tick."""
        feed = self._feed = self._feed or self._feeds.get(self.run.id)
        if feed and feed.first_number <= after + 1:
            if not feed.has_news(after):
                await feed.changed()
            return feed.progress(after) if feed.first_number <= after + 1 else RunEvents(())
        first_held = feed and feed.first_number
        saved = await self._read(self.run, after, patient and not feed)
        if not feed or feed.first_number != first_held or saved.events or saved.ended:
            return saved
        if patient and not feed.has_news(feed.first_number - 1):  # All so far have expired.
            await feed.changed()
            return RunEvents(())
        return feed.progress(after)

    async def ended(self) -> RunRow:
        if self._feed:
            await self._feed.over.wait()
        while not (found := (await self.progress(_PAST_EVERY_EVENT, patient=True)).ended):
            pass
        return found
