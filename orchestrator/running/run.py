"""One run's hold on its session: claiming it, writing its transcript, telling its listener, and letting go."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from actors.budget.messages import AccountReport, RunEnded, Write
from actors.budget.supervisor import POLL_SECONDS
from actors.codec import encode
from actors.context.transcript import Exposed, Item, Transcript
from actors.errors import UnverifiedRecord
from actors.messages import Reply, Tier, lowest
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.events import Event, Finished, OnEvent, check_listener
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.result import Result, Stopped, make_result
from orchestrator.running.forecast import Forecast
from orchestrator.running.journal import Journal
from orchestrator.running.runs import Activity
from orchestrator.running.seat import Seat
from orchestrator.running.stops import cancelled, unverified
from orchestrator.tools.toolbox import Kit

if TYPE_CHECKING:
    from orchestrator.session import Session


@dataclass(slots=True)
class Caller:
    """A tool call under way. The runs that it starts take its `tier`, and its result takes the lowest of theirs."""

    tier: Tier
    heard: Tier = "operator"


calling: ContextVar[Caller | None] = ContextVar("calling", default=None)


class Run:
    """`text`, `output` and `warnings` are what the result will say, however the run ends."""

    __slots__ = (
        "_on_event",
        "_seat",
        "activity",
        "agent",
        "engine",
        "forecast",
        "id",
        "journal",
        "kit",
        "on_answering",
        "output",
        "owner",
        "session",
        "siblings_rank",
        "spent_microusd",
        "streamed",
        "streamed_tier",
        "text",
        "tree",
        "under_way",
        "warnings",
    )
    kit: Kit

    def __init__(
        self,
        seat: Seat,
        session: "Session[Any, Any]",
        on_event: OnEvent | None,
        rank: int | None = None,
    ) -> None:
        check_listener(on_event)
        self.engine = engine = seat.engine
        self.id = seat.row.id
        self.tree = seat.row.tree
        self.session = session
        self.agent: Agent[Any, Any] = session.agent
        self.journal = Journal()
        self.on_answering: Callable[[], None] | None = None
        self.forecast: Forecast | None = None
        self.siblings_rank: int | None = None
        self.spent_microusd = 0
        self.owner = ""
        self.text = ""
        self.streamed: list[str] = []
        self.streamed_tier: Tier = "operator"
        self.output: object = None
        self.warnings: list[str] = []
        self._seat = seat
        self._on_event = on_event
        # Work that a running session hands down is as old as that session's run, and under way from the start.
        above = next(filter(None, map(engine.runs.running, seat.lineage[1:])), None)
        self.under_way = above is not None
        self.activity = Activity(seat.lineage, above.rank if above else rank or next(engine.ranks))
        self.activity.progress_microusd = above.progress_microusd if above else 0

    @property
    def rank(self) -> int:
        return self.activity.rank

    @property
    def row(self) -> SessionRow:
        return self._seat.row

    @property
    def transcript(self) -> Transcript:
        return self.journal.transcript

    @property
    def tier(self) -> Tier:
        """The text of a cut reply is in the result too, and may come from a provider's own search."""
        return lowest(self.transcript.tier, self.streamed_tier) if self.streamed else self.transcript.tier

    @property
    def is_watched(self) -> bool:
        return self._on_event is not None

    async def perform(self, body: Callable[["Run"], Awaitable[None]], *, records_outcome: bool = True) -> Result[Any]:
        work, tracer = self._perform(body, records_outcome), self.engine.tracer
        return await (tracer.agent(self, self._seat.row.parent, work) if tracer else work)

    async def _perform(self, body: Callable[["Run"], Awaitable[None]], records_outcome: bool) -> Result[Any]:
        runs = self.engine.runs
        runs.claim(self.id, self.activity)
        stopped: Stopped | None = None
        recorded: tuple[str | None, str | None] = ("cancelled", "cancelled")
        with runs.tracking(self.activity):
            try:
                stopped = await self._attempt(body)
                recorded = (stopped.outcome, stopped.reason) if stopped else ("completed", None)
            except Exception:
                recorded = (None, None)
                raise
            finally:
                self._let_go(*recorded if records_outcome else (None, None))
            statement = await self.engine.statement(self.tree, self.id)
        text = self.text + "".join(self.streamed)
        result = make_result(self.id, text, self.output, stopped, statement, self.tier, self.warnings)
        self.emit(Finished(self.id, result))
        return result

    def count_paid(self, microusd: int) -> None:
        """Once under way, a fan-out's children are equally old, so the one that has come furthest goes first."""
        self.under_way = True
        self.spent_microusd += microusd
        self.activity.progress_microusd += microusd
        self.activity.rank = min(self.rank, self.siblings_rank or self.rank)

    def add(self, item: Item) -> None:
        """Append to the transcript. It is durable before the run's next request, without a commit of its own."""
        position = self.journal.length
        self.write(partial(self._store, position, encode(item)))
        self.journal.absorb(position, item)

    def keeper(
        self, as_item: Callable[[Reply], Item | None], sets_aside: Callable[[Reply], bool]
    ) -> Callable[[Sql, Reply], None]:
        """Stores the coming reply at the transcript's next position, in the transaction that books its cost.

        A reply that it `sets_aside` then stays out of the transcript until a run with no prompt takes it.
        """
        position = self.journal.length

        def keep(sql: Sql, reply: Reply) -> None:
            if (item := as_item(reply)) and sets_aside(reply):
                sessions.set_aside(sql, self.id, position, encode(item))
            elif item:
                self._store(position, encode(item), sql)

        return keep

    async def take_set_aside(self) -> bool:
        """Take what an earlier run paid for and didn't wait for, once it has landed. Whether there was such a reply."""
        length = self.journal.length
        take = partial(sessions.take_set_aside, session_id=self.id, position=length)
        while True:
            report = await self.engine.consult(self.tree, self.id, None, take, asks_in_flight=True)
            self.journal.absorb_stored(report.worked)
            if report.worked or not report.in_flight:
                return self.journal.length > length
            await anyio.sleep(POLL_SECONDS)

    def write(self, work: Callable[[Sql], object]) -> None:
        self.engine.post(Write(work, self.tree))

    async def consult(self, work: Callable[[Sql], object] | None = None) -> AccountReport:
        return await self.engine.consult(self.tree, self.id, None, work)

    def emit(self, event: Event) -> None:
        if self._on_event:
            try:
                self._on_event(event)
            except Exception as error:  # It may be called from an actor, which a listener must not bring down.
                log.warn("on_event_failed", session=self.id, error=repr(error))

    async def _attempt(self, body: Callable[["Run"], Awaitable[None]]) -> Stopped | None:
        try:
            with self.activity.scope:
                self.journal = await self._seat.journal()
                self.owner, erasures, stored = (await self.consult(partial(self._claim, self.journal.length))).worked
                self.journal = await self._seat.caught_up(self.journal, erasures, stored)
                base, calls = self.row.base, [call.name for call in self.transcript.open_calls]
                self.kit = await self.engine.toolbox.kit(self.agent, (self.id, base) if base else (self.id,), calls)
                self._take_tier(lowest(self.kit.tier, caller.tier) if (caller := calling.get()) else self.kit.tier)
                await body(self)
                return None
        except Stopped as stopped:
            return stopped.with_traceback(None)
        except UnverifiedRecord as error:
            return unverified(self.id, str(error))
        return cancelled(self.id, self.activity.cancelled_because or "cancelled")

    def _take_tier(self, tier: Tier) -> None:
        if lowest(tier, self.transcript.tier) != self.transcript.tier:
            self.add(Exposed(tier))

    def _claim(self, known_length: int, sql: Sql) -> tuple[str, int, list[tuple[int, bytes]]]:
        return sql.owner, sessions.claim(sql, self.id), sessions.items(sql, self.id, known_length)

    def _store(self, position: int, body: bytes, sql: Sql) -> None:
        sessions.append_item(sql, self.id, self.owner, position, body)

    def _let_go(self, outcome: str | None, reason: str | None) -> None:
        """Only posts, so a cancelled caller waits for nothing. A later claim queues behind these messages."""
        self.engine.runs.release(self.id)
        if caller := calling.get():
            caller.heard = lowest(caller.heard, self.tier)
        if self.engine.is_open:
            self.write(partial(sessions.release, session_id=self.id, owner=self.owner, outcome=outcome, reason=reason))
            self.engine.post(RunEnded(self.tree, self.id))
