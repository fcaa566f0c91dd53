"""Many children of one session, run at once under a group account."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from actors.budget.asks import Open
from actors.messages import Prompt
from orchestrator.agent import Agent, check_count
from orchestrator.events import OnEvent
from orchestrator.loop import run_agent
from orchestrator.output import OutputType
from orchestrator.result import Result
from orchestrator.running.journal import Journal
from orchestrator.running.opening import check_agent, new_id
from orchestrator.running.run import Run
from orchestrator.running.runs import Activity
from orchestrator.running.seat import Seat

if TYPE_CHECKING:
    from orchestrator.session import Session

# Providers cache no shorter prefix, so below this nothing is gained by letting one child go first.
WARM_ABOVE_TOKENS = 1_024


@dataclass(frozen=True, slots=True)
class Task:
    prompt: Prompt
    forked: bool
    max_microusd: int | None


class FanOut:
    def __init__(
        self,
        seat: Seat,
        handle: "type[Session[Any, Any]]",
        agent: Agent[Any, Any],
        deps: object,
        output: OutputType[Any] | None,
        on_event: OnEvent | None,
    ) -> None:
        check_agent(agent)
        self._seat = seat
        self._handle = handle
        self._agent = agent
        self._body = partial(run_agent, once=True, deps=deps, output=output)
        self._on_event = on_event
        self._activity = Activity(seat.lineage)
        self._warm = anyio.Event()
        self._results: dict[int, Result[Any]] = {}
        self._error: Exception | None = None

    async def run(
        self, tasks: Sequence[Task], prefix: str, key: str | None, max_microusd: int | None, concurrency: int | None
    ) -> list[Result[Any]]:
        """The group's account is named `prefix` and an id."""
        check_count("concurrency", concurrency)
        seat, engine = self._seat, self._seat.engine
        engine.runs.check_room()
        if not tasks:
            return []
        group = new_id(prefix, seat.row.id, key)
        with engine.runs.tracking(self._activity):
            base = (await seat.current_journal()).snapshot()
            await engine.consult(seat.row.tree, group, Open(seat.row.id, max_microusd))
            if not await self._is_worth_warming(base, tasks):
                self._warm.set()
            queue = enumerate(tasks)
            async with anyio.create_task_group() as workers:
                work = partial(self._work, queue, group, base, key is not None, workers.cancel_scope)
                workers.start_soon(work)
                await self._warm.wait()
                for _ in range(min(len(tasks), concurrency or len(tasks), engine.runs.room) - 1):
                    workers.start_soon(work)
        if self._error:
            raise self._error
        return [self._results[index] for index in range(len(tasks))]

    async def _is_worth_warming(self, base: Journal, tasks: Sequence[Task]) -> bool:
        kit = await self._seat.engine.toolbox.kit(self._agent)
        history = base.transcript.history if tasks[0].forked else None
        shared_tokens = kit.preamble(base.transcript.briefing).guess + (history.guess if history else 0)
        return self._agent.settings.cache and shared_tokens >= WARM_ABOVE_TOKENS

    async def _work(
        self, queue: Iterator[tuple[int, Task]], group: str, base: Journal, keyed: bool, all_work: anyio.CancelScope
    ) -> None:
        try:
            for index, task in queue:
                rank = next(self._seat.engine.ranks)  # Taken now, so that earlier prompts count as older runs.
                seat, report = await self._seat.child(
                    self._agent, group, base if task.forked else None, task.max_microusd, str(index) if keyed else None
                )
                child = self._handle(seat, self._agent, report.statement, report.created, task.max_microusd)
                run = Run(seat, child, self._on_event, None if self._warm.is_set() else self._warm.set, rank)
                if reason := self._activity.cancelled_because:
                    run.cancel(reason)
                del report
                self._results[index] = await run.perform(partial(self._body, prompt=task.prompt))
                self._warm.set()
        except Exception as error:  # Raised as it is, not wrapped in a group.
            self._error = self._error or error
            all_work.cancel()
