"""What every kind of worker does: decide whether a job can go on, claim its items, run them, and give them back."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import anyio

from actors.backoff import backoff
from actors.budget.messages import AccountReport
from actors.context.history import history_file_bytes
from actors.errors import CallerFault, OrchestratorError, RecordError, ShuttingDown, UnverifiedRecord
from actors.messages import file_bytes
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.errors import Overloaded, SessionBusy
from orchestrator.events import Retrying
from orchestrator.jobs.agents import AgentElsewhere, WorkerAgents, check_can_send
from orchestrator.jobs.holdups import Holdup, providers_of
from orchestrator.jobs.item import Assignment, Trouble, run_item
from orchestrator.jobs.spec import read_spec
from orchestrator.jobs.status import reopened_sessions, stoppage
from orchestrator.record.jobs import claims, rows, waking
from orchestrator.record.jobs.claims import Claim, ItemEnding, OpenJob
from orchestrator.record.jobs.exchange import Exchange
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sql import Sql
from orchestrator.running import opening
from orchestrator.running.engine import Engine
from orchestrator.running.slow_groups import say_if_it_waited
from orchestrator.task_groups import is_fault
from orchestrator.tools.media import FILE_BYTES_AT_ONCE

T = TypeVar("T")
DepsFor = Callable[[str | None], Awaitable[object]]

POLL_SECONDS = 0.2
RECHECK_SECONDS = 1.0
FIRST_REST_SECONDS = 5.0
LONGEST_REST_SECONDS = 300.0
_RECHECKS_PER_SECOND = 20
_GIVE_BACK_SECONDS = 10
_OUTAGE_AFTER_ATTEMPTS = 4
_SMALL_BYTES = 2**18


@dataclass(slots=True)
class _KnownJob:
    """What this worker knows of one version of a job's settings."""

    seal: str
    assignment: Assignment | None = None
    trouble: str | None = None
    rests_in_a_row: int = 0
    rests_until: float = 0
    stopped_because: str | None = None
    parked_checked_at: float = -RECHECK_SECONDS


@dataclass(frozen=True, slots=True, eq=False)
class ClaimedItem:
    """One claimed item in this worker's hands. Cancelling `scope` gives the item back."""

    job: JobRow
    claim: Claim
    assignment: Assignment
    scope: anyio.CancelScope
    holdup: Holdup = field(default_factory=Holdup)


class Runner:
    """The part of a worker that claims and runs items, whatever decides when."""

    def __init__(
        self, engine: Engine, agents: Mapping[str, Agent[Any, Any]], deps: object, deps_for: DepsFor | None
    ) -> None:
        self.engine = engine
        self.items: set[ClaimedItem] = set()
        self._record = engine.record
        self._agents = WorkerAgents(agents)
        self._deps = deps
        self._deps_for = deps_for
        self._jobs: dict[str, _KnownJob] = {}
        self._stopped_jobs = 0
        self._slow_jobs: set[str] = set()
        self._claiming = anyio.Lock()

    @property
    def troubles(self) -> dict[str, str]:
        return {job_id: known.trouble for job_id, known in self._jobs.items() if known.trouble}

    def holdups(self) -> Counter[Hashable]:
        """How many of this worker's items wait for each ceiling and each provider."""
        return Counter(filter(None, (item.holdup.cause() for item in self.items)))

    def held_up_elsewhere(self, job_id: str, holdups: Counter[Hashable]) -> int:
        """How many items wait for something that this job doesn't need, and so take none of its room.

        Until this worker knows the job's agent, that is all of them.
        """
        work = known.assignment if (known := self._jobs.get(job_id)) else None
        needs = (*work.session.lineage, *work.top_ups[-1:], providers_of(work.session.agent)) if work else ()
        return holdups.total() - sum(holdups[need] for need in needs)

    async def survey(self) -> list[OpenJob]:
        """The open jobs. Runs whose claim has gone, as after a cancel in another process, are stopped."""
        items, now_ms = list(self.items), self.engine.clock.now_ms()

        def read(sql: Sql) -> tuple[list[OpenJob], set[tuple[str, int]], bool]:
            live = claims.live_claims(sql) if items else set()
            return claims.open_jobs(sql, now_ms), live, waking.is_any_due(sql, now_ms)

        jobs, live, is_due = await self._record.read(read)
        if is_due:
            await self._record.transact(partial(waking.wake_due, now_ms=now_ms))
            jobs, live, _ = await self._record.read(read)
        if any(each.is_paused for each in jobs):
            await self._record.transact(partial(claims.put_paused_to_sleep, now_ms=now_ms))
        for item in items:
            if (item.claim.token, item.claim.position) not in live:
                item.scope.cancel()
        self.sum_up(self._jobs.keys() - {each.job.id for each in jobs})
        self._jobs = {each.job.id: self._jobs[each.job.id] for each in jobs if each.job.id in self._jobs}
        self._stopped_jobs = sum(known.stopped_because is not None for known in self._jobs.values())
        return jobs

    async def can_start(self, found: OpenJob) -> bool:
        """Whether this worker could run one more of the job's items now."""
        job, known, now = found.job, self._know(found.job), anyio.current_time()
        if now < known.rests_until or found.running >= job.concurrency or self.engine.draining.is_set():
            return False
        reopened = []
        if found.has_parked_items and now >= known.parked_checked_at + RECHECK_SECONDS:
            known.parked_checked_at = now
            if reopened := await reopened_sessions(self.engine, job):
                await self._record.transact(partial(claims.unpark, job_id=job.id, session_ids=reopened))
        if not (found.has_free_items or reopened):
            return False
        statement = await self.engine.budget.statement(job.tree, job.session)
        if stopped := stoppage(job, statement, self.engine.adapters.trust):
            if stopped.reason == "unverified_record":  # Most often it is this worker that has the wrong key.
                await self._rest(job.id, Trouble(stopped.message))
                return False
            if known.stopped_because != stopped.message:
                log.warn("job_stopped", job=job.id, message=stopped.message)
                self.sum_up([job.id])
                await self._record.transact(partial(rows.mark, job_id=job.id))  # Others' spending can stop a job.
            # However many jobs have stopped, looking at them leaves most of the time to those that run.
            known.rests_until = now + max(RECHECK_SECONDS, self._stopped_jobs / _RECHECKS_PER_SECOND)
            known.stopped_because = stopped.message
            return False
        known.stopped_because = None
        if job.dry_at_microusd is not None:
            await self._record.transact(partial(claims.refill, job_id=job.id, dry_at_microusd=job.dry_at_microusd))
        try:
            known.assignment = work = known.assignment or await self._assign(job)
            work.top_ups = statement.top_ups
            check_can_send(self.engine.adapters, work.session.agent, work.spec, statement)
        except (RecordError, ShuttingDown):
            raise
        except BaseException as error:
            if not is_fault(error):
                raise
            await self._rest(job.id, error)
            return False
        return True

    async def claim(self, job: JobRow, most: int) -> list[ClaimedItem]:
        """Claim up to `most` items of a job that `can_start`. The caller must `attempt` each item, and then `end`
        it."""
        known = self._know(job)
        if (work := known.assignment) is None:
            return []
        async with self._claiming:
            if known.trouble:  # One item finds out whether it has passed.
                most = min(most, int(not any(item.claim.job_id == job.id for item in self.items)))
            may_take_suspect = not any(item.claim.is_suspect for item in self.items)
            exchange = Exchange(job, (), most, may_take_suspect, self._fitting_in_memory(job.id, work))
            return await self._exchange(exchange, work) if most else []

    async def end(self, endings: Mapping[ClaimedItem, ItemEnding], *, replace: bool = False) -> list[ClaimedItem]:
        """End some items of one job. Whatever happens, each is then finished or free for another worker.

        If it may `replace` them, the same commit claims as many more, unless the job needs another look first.
        """
        first = next(iter(endings))
        work, known = first.assignment, self._jobs.get(first.job.id)
        goes_on = replace and known and known.assignment is work and not (known.trouble or known.stopped_because)
        is_routine = all(ending.state not in ("queued", "cost_unknown") for ending in endings.values())
        most = len(endings) if goes_on and is_routine and not self.engine.draining.is_set() else 0
        try:
            # Suspects and large prompts share limits with all other items, which only `claim` may judge.
            exchange = Exchange(
                first.job,
                [(item.claim, ending) for item, ending in endings.items()],
                most,
                fitting=partial(_count_small, work),
            )
            return await self._exchange(exchange, work)
        finally:
            self.items.difference_update(endings)

    async def _exchange(self, exchange: Exchange, work: Assignment) -> list[ClaimedItem]:
        engine, job = self.engine, exchange.job

        def commit() -> Awaitable[AccountReport]:
            return engine.budget.report(job.tree, job.session, partial(exchange.make, now_ms=engine.clock.now_ms()))

        try:
            report = await persistently(engine, commit)
        except UnverifiedRecord:  # The next look at the job says so.
            report = None
        except BaseException:  # The commit may have been on its way.
            await self._give_back(exchange)
            raise
        if report is None or (exchange.taken and stoppage(job, report.statement, engine.adapters.trust)):
            await self._give_back(exchange)
            return []
        work.top_ups = report.statement.top_ups
        items = [ClaimedItem(job, claim, work, anyio.CancelScope()) for claim in exchange.taken]
        self.items.update(items)
        return items

    def _fitting_in_memory(self, job_id: str, work: Assignment) -> Callable[[list[int]], int]:
        """A function that says how many prompts fit in memory. A small one always fits, and so does one item of each
        job."""
        taken = sum(_weight(len(item.claim.prompt), item.assignment) for item in self.items)
        least = int(not any(item.claim.job_id == job_id for item in self.items))

        def count(sizes: list[int]) -> int:
            totals = accumulate(_weight(size, work) for size in sizes)
            return max(least, sum(total <= max(0, FILE_BYTES_AT_ONCE - taken) for total in totals))

        return count

    async def attempt(self, item: ClaimedItem) -> ItemEnding:
        """Run one item. If this raises, the item has been given back."""
        try:
            with item.scope:
                return await self._attempt(item)
        except BaseException:
            try:
                await self._give_back(Exchange(item.job, [(item.claim, ItemEnding())]))
            finally:
                self.items.discard(item)
            raise
        return ItemEnding()

    async def _give_back(self, exchange: Exchange) -> None:
        """Give claimed items back. A slow record is waited for; a stalled one gets the write when it answers again."""
        commit = partial(self.engine.budget.commit, [exchange.job.tree], exchange.take_none)
        with self._record.threads.cleaning_up():
            await persistently(self.engine, commit, anyio.current_time() + _GIVE_BACK_SECONDS)

    async def _attempt(self, item: ClaimedItem) -> ItemEnding:
        job_id, work = item.claim.job_id, item.assignment
        try:
            deps = await self._deps_of(work)
            ending = await run_item(
                self.engine, work, item.claim, deps, item.holdup, partial(self._note_outage, job_id)
            )
        except (RecordError, SessionBusy, Overloaded, ShuttingDown):
            await pause(self.engine, RECHECK_SECONDS)
            return ItemEnding()
        except BaseException as error:
            if not is_fault(error):
                raise
            await self._rest(job_id, error)
            return ItemEnding(setback=True)
        if ending.state != "queued" and (known := self._jobs.get(job_id)):
            known.trouble, known.rests_in_a_row = None, 0
        return ending

    async def _deps_of(self, work: Assignment) -> object:
        """The deps for a job's items: those that the job names, or else the worker's."""
        if work.spec.agent_name is None and work.spec.recipe.deps:
            return work.spec.recipe.load_deps()
        return await self._deps_for(work.spec.owner) if self._deps_for else self._deps

    def sum_up(self, job_ids: Iterable[str] | None = None) -> None:
        """Say, once for each of these jobs or of all, if its items spent most of their time waiting for money."""
        for job_id in self._jobs if job_ids is None else job_ids:
            work = known.assignment if (known := self._jobs.get(job_id)) else None
            if work and work.runs.waited_seconds > work.runs.answered_seconds and job_id not in self._slow_jobs:
                self._slow_jobs.add(job_id)
                say_if_it_waited(work.runs, job_id)

    def is_resting(self, job: JobRow) -> bool:
        return anyio.current_time() < self._know(job).rests_until

    def _know(self, job: JobRow) -> _KnownJob:
        if job.id not in self._jobs or self._jobs[job.id].seal != job.seal:
            self._jobs[job.id] = _KnownJob(job.seal)
        return self._jobs[job.id]

    async def _assign(self, job: JobRow) -> Assignment:
        spec = await read_spec(self.engine.adapters, job.id)
        session = await opening.borrow(self.engine, spec.session_id, self._agents.of(spec))
        history = (await session.journal()).transcript.history if spec.forked else None
        shared_bytes = file_bytes(spec.files) + history_file_bytes(history)
        return Assignment(spec, session, self.engine.budget.group(), shared_bytes)

    async def _rest(self, job_id: str, error: BaseException) -> None:
        """Leave the job to other workers for a while, and say why where `jobs show` will find it."""
        known, now = self._jobs.get(job_id), anyio.current_time()
        if known is None or now < known.rests_until:
            return
        cause = error if isinstance(error, OrchestratorError | Trouble) else f"{type(error).__name__}: {error}"
        message = f"A worker can't run this job. {cause}"
        if is_news := message != known.trouble:
            log.warn("job_blocked", job=job_id, message=message)
        known.trouble, known.rests_in_a_row = message, known.rests_in_a_row + 1
        known.rests_until = now + backoff(FIRST_REST_SECONDS, LONGEST_REST_SECONDS, known.rests_in_a_row)
        needs_person = is_news and not isinstance(error, AgentElsewhere)
        note = partial(claims.note_trouble, job_id=job_id, message=message, needs_person=needs_person)
        await persistently(self.engine, partial(self._record.transact, note))

    def _note_outage(self, job_id: str, retrying: Retrying) -> None:
        if retrying.attempt >= _OUTAGE_AFTER_ATTEMPTS:
            message = f"Waiting for {retrying.model} to recover ({retrying.reason})."
            self.engine.tasks().start_soon(self._note, job_id, message)

    async def _note(self, job_id: str, message: str) -> None:
        with suppress(RecordError):
            await self._record.transact(partial(claims.note_trouble, job_id=job_id, message=message))


async def pause(engine: Engine, seconds: float) -> None:
    with anyio.move_on_after(seconds):
        await engine.draining.wait()


async def persistently(engine: Engine, commit: Callable[[], Awaitable[T]], give_up_at: float = math.inf) -> T | None:
    """Retry a commit until it works. A slow record is always waited for, and a failing one except on the way out."""
    while True:
        try:
            return await commit()
        except ShuttingDown:
            return None
        except (RecordError, CallerFault):
            if engine.draining.is_set() or anyio.current_time() >= give_up_at:
                return None
        await pause(engine, RECHECK_SECONDS)


def _weight(prompt_bytes: int, work: Assignment) -> int:
    size = prompt_bytes + work.shared_bytes
    return size if size > _SMALL_BYTES else 0


def _count_small(work: Assignment, sizes: list[int]) -> int:
    return next((count for count, size in enumerate(sizes) if _weight(size, work)), len(sizes))
