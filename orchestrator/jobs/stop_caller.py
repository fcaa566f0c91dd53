"""Calling the application's `on_stop` when a job ends or needs a person, at least once for each stop."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup

from actors.backoff import backoff
from actors.errors import RecordError, ShuttingDown, UsageError
from orchestrator import log
from orchestrator.errors import NotFound
from orchestrator.jobs.job import Job
from orchestrator.jobs.runner import POLL_SECONDS, RECHECK_SECONDS, pause, persistently
from orchestrator.jobs.status import describe
from orchestrator.record.jobs import stop_calls
from orchestrator.record.jobs.stop_calls import Marked
from orchestrator.running.engine import Engine
from orchestrator.task_groups import is_fault, ungrouped
from orchestrator.threads import in_session_thread, thread_owner

OnStop = Callable[[Job], object]

CALL_SECONDS = 60.0
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 300.0
# While a job runs on, the approvals of this many seconds make one call.
GATHER_SECONDS = 2.0
MAX_CALLS = 256
_LAST_CALL_SECONDS = 5.0
_JOBS_AT_ONCE = 100
_NEEDS_NO_ONE = ("queued", "running", "suspended")


def check_on_stop(function: object, name: str) -> None:
    if function is None:
        return
    is_usable = callable(function)
    if callable(function):
        try:
            with suppress(ValueError):  # Some built-in functions have no signature.
                inspect.signature(function).bind(None)
        except TypeError:
            is_usable = False
    if not is_usable or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"{name} must be a function, sync or async, that takes one argument: the job.")


@asynccontextmanager
async def calling(engine: Engine, on_stop: OnStop | None, troubles: dict[str, str]) -> AsyncIterator[None]:
    """Makes the calls while the block runs, and then those that are due. `troubles` gets the ones that failed."""
    if on_stop is None:
        yield
        return
    caller = _StopCaller(engine, on_stop, troubles)
    switch_on = partial(stop_calls.switch_on, now_ms=engine.clock.now_ms())
    await persistently(engine, partial(engine.record.transact, switch_on))
    with ungrouped():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(caller.run, tasks)
            yield
            caller.finish()


class _StopCaller:
    """One worker's calls. Each has a task of its own, so a slow one holds up neither items nor other calls."""

    def __init__(self, engine: Engine, on_stop: OnStop, troubles: dict[str, str]) -> None:
        self._engine = engine
        self._record = engine.record
        self._on_stop = on_stop
        self._troubles = troubles
        self._calls: set[str] = set()
        self._asked_at: dict[str, float] = {}
        self._marks: dict[str, str] = {}
        self._is_finishing = False
        self._wake = anyio.Event()

    def finish(self) -> None:
        self._is_finishing = True
        self._wake.set()

    async def run(self, tasks: TaskGroup) -> None:
        with suppress(ShuttingDown):
            while not self._engine.draining.is_set():
                self._wake, is_last = anyio.Event(), self._is_finishing and not self._calls
                try:
                    has_more = await self._step(tasks)
                except RecordError:  # The worker says so.
                    await pause(self._engine, RECHECK_SECONDS)
                    continue
                if is_last and not (has_more or self._calls):
                    return
                with anyio.move_on_after(0 if has_more else POLL_SECONDS):
                    await self._wake.wait()
        while not self._is_finishing:  # The worker's items are still draining.
            self._wake = anyio.Event()
            await self._wake.wait()
        tasks.cancel_scope.deadline = anyio.current_time() + _LAST_CALL_SECONDS

    async def _step(self, tasks: TaskGroup) -> bool:
        """Whether there are more jobs to look at now."""
        now_ms, now = self._engine.clock.now_ms(), anyio.current_time()
        due = await self._record.read(partial(stop_calls.due, now_ms=now_ms, most=_JOBS_AT_ONCE))
        self._asked_at = {job.id: self._asked_at.get(job.id, now) for job, _ in due if job.ask_mark}
        gathered = {job_id for job_id, at in self._asked_at.items() if self._is_finishing or now >= at + GATHER_SECONDS}
        before, self._marks = self._marks, {job.id: job.mark for job, _ in due}

        def is_worth_a_look(job: Marked, is_running: bool) -> bool:
            """A job that is only between two items is marked again before the next look."""
            is_still = self._is_finishing or not job.is_open or before.get(job.id) == job.mark
            return job.id not in self._calls and (job.id in gathered or (is_still and not is_running))

        batch = [job for job, is_running in due if is_worth_a_look(job, is_running)][: MAX_CALLS - len(self._calls)]
        try:
            jobs = await describe(self._engine, [marked.id for marked in batch]) if batch else []
        except NotFound:  # One has just been deleted, and its mark with it.
            return True
        needless = []
        for marked, job in zip(batch, jobs, strict=True):
            stop, has_asks = _stop_of(job), marked.ask_mark is not None and _needs_person(job)
            if (stop and _is_new(marked, job, stop)) or (has_asks and (job.at_rest or job.job_id in gathered)):
                self._calls.add(job.job_id)
                tasks.start_soon(self._tell, marked, job, stop)
            elif not has_asks:
                needless.append(marked)
        if needless:
            await self._record.transact(partial(stop_calls.clear, jobs=needless))
        return bool(needless) and len(due) >= _JOBS_AT_ONCE

    async def _tell(self, marked: Marked, job: Job, stop: str | None) -> None:
        engine, failures = self._engine, marked.call_failures
        outcome = partial(stop_calls.release, job_id=marked.id, failures=failures, at_ms=0)
        try:
            claim = partial(stop_calls.claim, job=marked, now_ms=engine.clock.now_ms())
            if not await self._record.transact(claim):
                return
            if (fault := await self._call(job)) is None:
                self._troubles.pop(marked.id, None)
                await persistently(
                    engine, partial(self._record.transact, partial(stop_calls.told, job=marked, stop=stop))
                )
                return
            seconds = backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, failures + 1)
            self._troubles[marked.id] = f"on_stop {fault}. A worker will call it again."
            log.warn("on_stop_failed", job=marked.id, error=fault, effect=f"it is called again in {seconds:g} s")
            outcome = partial(outcome, failures=failures + 1, at_ms=engine.clock.now_ms() + round(seconds * 1_000))
            await persistently(engine, partial(self._record.transact, outcome))
        except (RecordError, ShuttingDown):  # The claim may have been committed.
            await persistently(engine, partial(self._record.transact, outcome))
        except BaseException:
            with self._record.threads.cleaning_up(), suppress(RecordError, ShuttingDown):
                await self._record.transact(outcome)
            raise
        finally:
            self._calls.discard(marked.id)
            self._asked_at.pop(marked.id, None)
            self._wake.set()

    async def _call(self, job: Job) -> str | None:
        """Call `on_stop`, and return what went wrong. The error's own text is left out, as it may hold a secret URL."""
        thread_owner.set(job.job_id)
        with anyio.move_on_after(CALL_SECONDS):
            try:
                is_async = inspect.iscoroutinefunction(self._on_stop)
                given = self._on_stop(job) if is_async else await in_session_thread(self._on_stop, job)
                if inspect.isawaitable(given):
                    await given
            except BaseException as error:
                if not is_fault(error):
                    raise
                return f"raised {type(error).__name__} at {log.place_of(error).partition(' < ')[0]}"
            return None
        return f"did not return within {CALL_SECONDS:g} s"


def _stop_of(job: Job) -> str | None:
    """What tells two stops apart when no item ran between them. A suspended job goes on without a person."""
    if job.state in _NEEDS_NO_ONE:
        return None
    return f"{job.state} {job.reason} {job.max_usd if job.reason == 'max_usd' else ''}"


def _needs_person(job: Job) -> bool:
    """A job that has not stopped has a message while a worker can't run it."""
    return "awaiting_approval" in job.counts or bool(job.message and not job.at_rest)


def _is_new(marked: Marked, job: Job, stop: str) -> bool:
    """Whether a stop is worth a call. Approvals that are still open aren't, however many other items have ended."""
    has_gone_on = marked.change_mark is not None and job.state != "awaiting_approval"
    return has_gone_on or bool(marked.is_open and stop != marked.told_stop)
