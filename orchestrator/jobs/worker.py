"""The embedded worker: it polls the record, and needs nothing else to run."""

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import cancel_shielded_checkpoint

from actors.errors import RecordError, ShuttingDown
from orchestrator import log
from orchestrator.jobs.item import Assignment
from orchestrator.jobs.runner import POLL_SECONDS, RECHECK_SECONDS, ClaimedItem, Runner, pause
from orchestrator.record.jobs.claims import ItemEnding, OpenJob
from orchestrator.record.jobs.rows import JobRow


class Worker:
    """A worker that polls the record for items."""

    def __init__(self, runner: Runner, concurrency: int) -> None:
        self._runner = runner
        self._concurrency = concurrency
        self._item_ended = anyio.Event()
        self._ended = 0
        self._endings: dict[Assignment, dict[ClaimedItem, ItemEnding]] = {}
        self._outranked: set[str] = set()  # The jobs that come after one that could use more room.

    async def run(self, *, until_idle: bool) -> None:
        runner, record_is_down = self._runner, False
        async with anyio.create_task_group() as tasks:
            while not runner.engine.draining.is_set():
                self._item_ended = anyio.Event()
                try:
                    busy = await self._step(tasks)
                except ShuttingDown:
                    return
                except RecordError as error:
                    if not record_is_down:
                        log.warn("record_unavailable", error=str(error), effect="the worker keeps trying")
                    record_is_down = True
                    await pause(runner.engine, RECHECK_SECONDS)
                    continue
                record_is_down = False
                if until_idle and not busy:
                    return
                with anyio.move_on_after(POLL_SECONDS):
                    await self._item_ended.wait()

    async def _step(self, tasks: TaskGroup) -> bool:
        """Start what can be started. False if nothing is running in any worker, and nothing could start."""
        runner = self._runner
        busy, self._ended = bool(runner.items), 0
        jobs, holdups = await runner.survey(), runner.holdups()
        first = next((at for at, found in enumerate(jobs) if self._wants_room(found)), len(jobs))
        self._outranked = {found.job.id for found in jobs[first + 1 :]}

        def room_for(job: JobRow) -> int:
            taken = len(runner.items) - runner.held_up_elsewhere(job.id, holdups)
            if job.priority < jobs[0].job.priority:  # Room that has come since is offered to the more urgent first.
                taken += self._ended
            return max(0, min(self._concurrency - taken, runner.engine.runs.room))

        for found in jobs:
            busy = busy or found.running > 0
            if not room_for(found.job):
                busy = True
            elif await runner.can_start(found):
                busy, holdups = True, runner.holdups()  # An item that has ended since would free its room twice.
                for item in await runner.claim(found.job, room_for(found.job)):
                    tasks.start_soon(self._perform, tasks, item)
        return busy

    def _wants_room(self, found: OpenJob) -> bool:
        return found.has_free_items and found.running < found.job.concurrency and not self._runner.is_resting(found.job)

    async def _perform(self, tasks: TaskGroup, item: ClaimedItem) -> None:
        """Run an item and end it. Items of one job that end together share one write, made by the first one's task."""
        runner, ending = self._runner, await self._runner.attempt(item)
        (endings := self._endings.setdefault(item.assignment, {}))[item] = ending
        if len(endings) > 1:
            return
        await cancel_shielded_checkpoint()
        del self._endings[item.assignment]
        spare = min(self._concurrency - len(runner.items), runner.engine.runs.room - len(endings))
        successors = await runner.end(endings, replace=spare >= 0 and item.job.id not in self._outranked)
        for successor in successors:
            tasks.start_soon(self._perform, tasks, successor)
        if freed := len(endings) - len(successors):
            self._ended += freed
            self._item_ended.set()
