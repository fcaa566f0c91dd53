"""Runs that outlive the request that began them, and the one task that keeps the record up with them.

Each tick it saves new events, picks up cancellations asked of other workers, and reads for all who follow those
workers' runs. So the number of commits and reads doesn't grow with the number of clients.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from actors.budget.messages import AccountReport
from actors.errors import CallerFault, OrchestratorError, RecordError
from actors.runtime import Answer, Doorbell
from orchestrator import log
from orchestrator.events import Event, Finished, OnEvent, OwnListener, Started, SubAgentEvent, is_delta
from orchestrator.record import run_rows
from orchestrator.record.run_rows import RunEvents, RunRow
from orchestrator.record.sql import Sql
from orchestrator.result import Result
from orchestrator.running.engine import Engine
from orchestrator.server import copies
from orchestrator.server.feed import Feed, Follower
from orchestrator.server.policy import Limits
from orchestrator.server.refusals import RETRY_SOON, Refusal, refusal_for, shutting_down
from orchestrator.server.views import Aborted, Accepted, shown_event

TICK_SECONDS = 0.2
EXPIRY_SECONDS = 60


@dataclass(frozen=True, slots=True)
class PlannedRun:
    """A run to start. `create` stores its row, and `perform` is given the report on its session from that commit.

    After `max_seconds`, it stops waiting for a record that has stalled.
    """

    row: RunRow
    tree: str
    caller: str
    create: Callable[[Sql], bool]
    perform: Callable[[AccountReport, OnEvent], Awaitable[Result[Any]]]
    max_seconds: float | None


class Relay:
    """The runs of one server process, and those who follow any run."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self._record = engine.record
        self._limits = limits
        self._feeds: dict[str, Feed] = {}
        self._ended: list[Feed] = []  # Those whose endings the record doesn't have yet.
        self._running: Counter[str] = Counter()
        self._followers: list[tuple[RunRow, int, Answer[RunEvents]]] = []
        self._doorbell = Doorbell()
        self._closing = False
        self._closed = anyio.Event()
        self._record_failed = False
        engine.tasks().start_soon(self._keep_up)

    @property
    def has_ending_to_show(self) -> bool:
        return not all(feed.over.is_set() for feed in self._ended)

    async def start(self, run: PlannedRun) -> Follower | None:
        """Returns once the run has its session, or raises what kept it out. None if `create` stored no row."""
        if self._closing:
            raise shutting_down()
        self._engine.runs.check_room()
        if self._running[run.caller] >= self._limits.runs_per_caller:
            message = f"You have {self._limits.runs_per_caller:,} runs under way. Wait for one to end."
            raise Refusal(429, "too_many_runs", message, RETRY_SOON)
        began: Answer[Feed | None] = Answer()
        self._engine.tasks().start_soon(self._run, run, began)
        self._running[run.caller] += 1
        feed = await began.receive()
        return Follower(run.row, feed, self._feeds, self._read) if feed else None

    def follow(self, run: RunRow) -> Follower:
        return Follower(run, self._feeds.get(run.id), self._feeds, self._read)

    async def cancel(self, run_id: str) -> None:
        if feed := self._feeds.get(run_id):
            feed.cancel()
        else:
            await self._record.transact(partial(run_rows.ask_to_cancel, run_id=run_id))

    async def abandon(self, run_id: str) -> None:
        """`cancel`, for a request that has no one left to answer and may itself be cancelled."""
        with anyio.move_on_after(self._limits.stall_seconds, shield=True):
            try:
                await self.cancel(run_id)
            except RecordError as error:
                self._note(error)

    async def _read(self, run: RunRow, after: int, at_next_tick: bool) -> RunEvents:
        """What the record has after that event."""
        if self._closed.is_set():
            raise shutting_down()
        if at_next_tick:
            answer: Answer[RunEvents] = Answer()
            self._wake_if_idle()
            self._followers.append((run, after, answer))
            saved = await answer.receive()
        else:
            saved = await self._record.read(partial(run_rows.progress, run=run, after=after))
        return await copies.checked_progress(self._engine, run, saved)

    async def aclose(self) -> None:
        """Waits for the runs to end, so drain the orchestrator first."""
        self._closing = True
        self._doorbell.ring()
        await self._closed.wait()

    async def _run(self, run: PlannedRun, began: Answer[Feed | None]) -> None:
        # Draining ends the run, in its own time, even if the block around the orchestrator was cancelled.
        with anyio.CancelScope(shield=True):
            try:
                if (report := await self._store(run, began)).worked:
                    await self._perform(run, report, began)
                began.send(None)
            except Exception as error:
                began.fail(error)
            finally:
                self._running[run.caller] -= 1
                if not self._running[run.caller]:
                    del self._running[run.caller]
                if self._closing:
                    self._doorbell.ring()

    async def _store(self, run: PlannedRun, began: Answer[Feed | None]) -> AccountReport:
        try:
            with self._engine.limiting_stalls(run.max_seconds):
                return await self._engine.budget.report(run.tree, run.row.session_id, run.create)
        except RecordError as error:
            began.fail(error)
            with suppress(OrchestratorError):  # The commit may yet land, and its row would say "running" for ever.
                await self._engine.budget.commit([run.tree], partial(run_rows.forget, row=run.row))
            raise

    async def _perform(self, run: PlannedRun, report: AccountReport, began: Answer[Feed | None]) -> None:
        feed = Feed(run.row, run.tree, self._limits.event_bytes)
        run_id, session_id = feed.row.id, feed.row.session_id
        started = False

        def hear(event: Event) -> None:
            nonlocal started
            if isinstance(event, Started):
                started = True
                feed.attach(self._engine.runs.running(session_id))
                began.send(feed)
            if isinstance(event, SubAgentEvent) and is_delta(event):
                feed.hold(event)
            elif not isinstance(event, Finished):
                feed.add(shown_event(event))

        self._wake_if_idle()
        self._feeds[run_id] = feed
        feed.add(Accepted(session_id, run_id))
        try:
            result = await run.perform(report, OwnListener(hear, hears_sub_agents=True))
            if result.outcome in ("failed", "cost_unknown"):
                log.warn("run_stopped", run=run_id, session=session_id, outcome=result.outcome, why=result.message)
            for warning in result.warnings:
                log.warn("run_warned", run=run_id, session=session_id, why=warning)
            feed.end(shown_event(Finished(session_id, result)))
        except (Exception, anyio.get_cancelled_exc_class()) as error:  # This is shielded, so a tool cancelled its task.
            refusal = refusal_for(error if isinstance(error, Exception) else CallerFault.of("A tool", error))
            feed.end(Aborted(session_id, refusal.problem))
            if not started:
                # Nothing ran, so the key is free for another try.
                del self._feeds[run_id]
                feed.show_ending()
                await self._engine.budget.commit([feed.tree], partial(run_rows.forget, row=run.row))
                raise refusal from None
        self._ended.append(feed)
        self._doorbell.ring()
        began.send(feed)

    def _wake_if_idle(self) -> None:
        if not (self._feeds or self._followers):
            self._doorbell.ring()

    async def _keep_up(self) -> None:
        next_tick = next_expiry = anyio.current_time()
        with anyio.CancelScope(shield=True):
            try:
                while True:
                    is_last = self._closing and not self._running
                    now = anyio.current_time()
                    if now >= next_expiry:
                        next_expiry = now + min(EXPIRY_SECONDS, self._limits.event_seconds / 2)
                        await self._expire()
                    await self._save(everything=now >= next_tick)
                    if now >= next_tick and (self._feeds or self._followers):
                        await self._look()
                        next_tick = anyio.current_time() + TICK_SECONDS
                    if is_last:
                        return
                    due = min(next_tick, next_expiry) if self._feeds or self._followers else next_expiry
                    await self._doorbell.wait(due - anyio.current_time())
            finally:
                self._closed.set()
                for _, _, answer in self._followers:
                    answer.fail(shutting_down())

    async def _save(self, *, everything: bool) -> None:
        """Save the runs' events. An ending is shown only once saved, so the client's next request finds it anywhere."""
        ended = self._ended.copy()
        chunks = [(feed, chunk) for feed in (self._feeds.values() if everything else ended) if (chunk := feed.chunk())]
        if not (chunks or ended):
            return
        trust = self._engine.adapters.trust
        is_saved = await self._write(
            partial(self._engine.budget.commit, {feed.tree for feed in (*ended, *(feed for feed, _ in chunks))}),
            partial(
                run_rows.save,
                chunks=[copies.sealed_chunk(trust, feed.row, chunk) for feed, chunk in chunks],
                ended=[copies.sealed_ending(trust, feed.row) for feed in ended],
                now_ms=self._engine.clock.now_ms(),
                max_bytes=self._limits.event_bytes,
            ),
        )
        for feed in ended:
            feed.show_ending()
        if is_saved:
            for feed, chunk in chunks:
                feed.note_saved(chunk)
            for feed in ended:
                del self._feeds[feed.row.id]
            del self._ended[: len(ended)]

    async def _look(self) -> None:
        followers, self._followers = self._followers, []

        def look(sql: Sql) -> tuple[list[str], list[RunEvents]]:
            return run_rows.cancelling(sql), [run_rows.progress(sql, run, after) for run, after, _ in followers]

        try:
            cancelling, found = await self._record.read(look)
        except RecordError as error:
            self._note(error)
            cancelling, found = [], [RunEvents(())] * len(followers)
        for (_, _, answer), progress in zip(followers, found, strict=True):
            answer.send(progress)
        for run_id in self._feeds.keys() & cancelling:
            self._feeds[run_id].cancel()

    async def _expire(self) -> None:
        before_ms = self._engine.clock.now_ms() - int(self._limits.event_seconds * 1000)
        await self._write(self._record.transact, partial(run_rows.expire, before_ms=before_ms))

    async def _write(self, commit: Callable[[Any], Awaitable[None]], work: Callable[[Sql], None]) -> bool:
        try:
            await commit(work)
        except OrchestratorError as error:
            self._note(error)
        else:
            self._record_failed = False
        return not self._record_failed

    def _note(self, error: Exception) -> None:
        if not self._record_failed:
            log.warn("record_failed", error=str(error), effect="other workers see this one's runs late")
        self._record_failed = True
