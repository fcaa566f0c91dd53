"""The worker on Temporal. Temporal decides which worker runs next; the record decides what is claimed and paid."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from hashlib import sha256
from itertools import takewhile

import anyio
from anyio.abc import TaskGroup
from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import Worker

from actors.errors import OrchestratorError, RecordError, ShuttingDown
from orchestrator import log
from orchestrator.errors import Overloaded
from orchestrator.ids import new_id
from orchestrator.jobs.runner import POLL_SECONDS, RECHECK_SECONDS, ClaimedItem, Runner, pause
from orchestrator.jobs.temporal_workflow import CANCEL_JOB, LANE, RUN_ITEM, Lane
from orchestrator.record.jobs import claims, rows
from orchestrator.record.jobs.claims import OpenJob
from orchestrator.record.jobs.intake import session_key
from orchestrator.record.jobs.rows import JobRow

HEARTBEAT_SECONDS = 1.0
OPEN_LANES_EVERY_SECONDS = 2.0
MAX_LANES = 1_000
_JOBS_AHEAD = 50
_CALL_TIMEOUT = timedelta(seconds=10)


class TemporalUnreachable(OrchestratorError):
    """The worker could not connect to Temporal as it started."""


@dataclass(slots=True)
class _Activity:
    """One activity's item. It runs in a task of the worker's, so it outlives an activity that times out."""

    job_id: str
    session_id: str | None = None
    item: ClaimedItem | None = None
    error: Exception | None = None
    done: anyio.Event = field(default_factory=anyio.Event)


class TemporalWorker:
    """A worker that Temporal tells when to take an item."""

    _tasks: TaskGroup

    def __init__(self, runner: Runner, concurrency: int, address: str, task_queue: str | None) -> None:
        self._runner = runner
        self._record = runner.engine.record
        self._concurrency = concurrency
        self._address = address
        # Installations that share a namespace have different keys, and so never take each other's work.
        mark = sha256(runner.engine.adapters.trust.seal(b"task queue").encode()).hexdigest()[:12]
        self._queue = task_queue or f"orchestrator-{mark}"
        self._lanes_opened_at: dict[str, float] = {}
        self._errands = 0
        self._with_free_items: list[JobRow] = []

    async def run(self, *, until_idle: bool) -> None:
        client = await self._connect()
        worker = Worker(
            client,
            task_queue=self._queue,
            workflows=[Lane],
            activities=[self.run_item, self.cancel_job],
            max_concurrent_activities=self._concurrency,
            max_heartbeat_throttle_interval=timedelta(seconds=2),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            graceful_shutdown_timeout=timedelta(seconds=2),
        )
        async with anyio.create_task_group() as self._tasks, worker:
            await self._open_lanes_as_needed(client, until_idle)

    @activity.defn(name=RUN_ITEM)
    async def run_item(self, job_id: str) -> str | None:
        """Runs the next free item of this job or one ahead of it, and gives its session's id. None ends the lane."""
        errand = _Activity(job_id)
        with _nameless_errors():
            if not self._has_room(job_id, self._errands):
                raise Overloaded("Another worker can take it.")
            self._tasks.start_soon(self._run_errand, errand)
            self._errands += 1
            while not errand.done.is_set():
                with anyio.move_on_after(HEARTBEAT_SECONDS):
                    await errand.done.wait()
                    break
                if self._errands >= self._concurrency and errand.item and errand.item.holdup.cause():
                    break  # The item waits on here, and Temporal may give its slot to another job.
                if self._errands < self._concurrency and errand.item and errand.item.claim.job_id != job_id:
                    break  # There is room for the lane's own job again.
                activity.heartbeat(errand.session_id)
            if errand.error:
                raise errand.error
        return errand.session_id

    @activity.defn(name=CANCEL_JOB)
    async def cancel_job(self, job_id: str) -> None:
        with _nameless_errors():
            await self._record.transact(partial(rows.cancel, job_id=job_id))

    def _has_room(self, job_id: str, taken: int) -> bool:
        """Whether this worker can take another item. Temporal no longer counts those whose activity ended or timed
        out."""
        if taken >= self._concurrency:
            taken -= self._runner.held_up_elsewhere(job_id, self._runner.holdups())
        return taken < self._concurrency

    async def _in_turn(self, job_id: str) -> list[OpenJob]:
        """The lane's job, after those that are ahead of it: Temporal hands out slots in the order of asking.

        Among equals, an older job is ahead only for the worker's last slot.
        """
        runner, ahead = self._runner, []
        if own := next((job for job in self._with_free_items if job.id == job_id), None):
            is_full = self._errands >= self._concurrency
            earlier = takewhile(lambda job: job is not own, self._with_free_items)
            ahead = [job for job in earlier if (is_full or job.priority > own.priority) and not runner.is_resting(job)]
        only = [*(job.id for job in ahead[:_JOBS_AHEAD]), job_id]
        return await self._record.read(partial(claims.open_jobs, now_ms=runner.engine.clock.now_ms(), only=only))

    async def _run_errand(self, errand: _Activity) -> None:
        runner = self._runner
        try:
            for found in await self._in_turn(errand.job_id):
                if errand.item or not await runner.can_start(found):
                    continue
                if not self._has_room(found.job.id, len(runner.items)):  # Now that the job's agent is known.
                    if found.job.id != errand.job_id:
                        continue
                    raise Overloaded("Another worker can take it.")
                for item in await runner.claim(found.job, 1):
                    key = session_key(item.claim.position, item.claim.generation)
                    ceiling = (found.job.session, *item.assignment.top_ups)[-1]
                    errand.session_id, errand.item = new_id("s_", ceiling, key), item
                    await runner.end({item: await runner.attempt(item)})
            if errand.session_id is None and runner.engine.draining.is_set():
                raise ShuttingDown("Another worker can take it.")
        except OrchestratorError as error:
            errand.error = error
        finally:
            self._errands -= 1
            errand.done.set()

    async def _connect(self) -> Client:
        try:
            options = ClientConfig.load_client_connect_config()
            options["target_host"] = self._address
            client = await Client.connect(**options)
            await client.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=client.namespace), timeout=_CALL_TIMEOUT
            )
            return client
        except (RuntimeError, ValueError, RPCError) as error:
            raise TemporalUnreachable(
                f"Can't connect to Temporal at {self._address}: {str(error)[:300]}. Check the address (HOST:PORT) and "
                "the TEMPORAL_* variables. To start a server here: temporal server start-dev"
            ) from None

    async def _open_lanes_as_needed(self, client: Client, until_idle: bool) -> None:
        runner, last_fault = self._runner, None
        with suppress(ShuttingDown):
            while not runner.engine.draining.is_set():
                try:
                    if not await self._step(client) and until_idle:
                        return
                    last_fault = None
                except (RecordError, RPCError) as error:
                    if type(error) is not last_fault:
                        event = "record_unavailable" if isinstance(error, RecordError) else "temporal_unavailable"
                        log.warn(event, error=str(error), effect="the worker keeps trying")
                    last_fault = type(error)
                await pause(runner.engine, RECHECK_SECONDS if last_fault else POLL_SECONDS)

    async def _step(self, client: Client) -> bool:
        """Do one round of the worker's loop. Returns False if nothing runs in any worker, and nothing could start."""
        runner, now = self._runner, anyio.current_time()
        recent = {job: at for job, at in self._lanes_opened_at.items() if now < at + OPEN_LANES_EVERY_SECONDS}
        self._lanes_opened_at = recent
        busy = bool(runner.items)
        jobs = await runner.survey()
        self._with_free_items = [found.job for found in jobs if found.has_free_items]
        for found in jobs:
            busy = busy or found.running > 0 or found.job.id in recent
            if found.job.id not in recent and await runner.can_start(found):
                busy = True
                await self._open_lanes(client, found.job)
                recent[found.job.id] = anyio.current_time()
        return busy

    async def _open_lanes(self, client: Client, job: JobRow) -> None:
        counts = await self._record.read(partial(rows.counts, job_id=job.id, sample=job.sample))
        for lane in range(min(job.concurrency, MAX_LANES, counts.get("running", 0) + counts.get("queued", 0))):
            if self._runner.engine.draining.is_set():
                return
            await client.start_workflow(
                LANE,
                job.id,
                id=f"{self._queue}/{job.id}/{lane}",
                task_queue=self._queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                rpc_timeout=_CALL_TIMEOUT,
            )


@contextmanager
def _nameless_errors() -> Iterator[None]:
    """Reduce an error to its type. Temporal stores its message, which might quote a prompt or name a host."""
    try:
        yield
    except Exception as error:
        raise ApplicationError("See the worker's log.", type=type(error).__name__) from None
