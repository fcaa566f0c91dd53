"""Many children of one session, run at once under a group account."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from heapq import nlargest
from itertools import repeat
from typing import Any

import anyio
from anyio.abc import TaskGroup

from actors.budget.admission import Shortfall
from actors.context.assembly import Preamble
from actors.context.briefing import Briefing
from actors.context.estimate import calibrate, guess_files
from actors.context.history import History, history_file_bytes
from actors.context.transcript import Transcript
from actors.messages import File, Prompt, file_bytes
from orchestrator.agent import Agent, check_agent, check_count
from orchestrator.events import Compacted, Event, OnEvent, check_listener
from orchestrator.ids import new_id
from orchestrator.record import sessions
from orchestrator.result import Result
from orchestrator.running import opening
from orchestrator.running.briefing import brief
from orchestrator.running.compacting import compact_for_forks
from orchestrator.running.deps import checked_deps
from orchestrator.running.loop import run_agent
from orchestrator.running.opening import Base
from orchestrator.running.output import OutputType
from orchestrator.running.prompts import file_digest, prompt_digest
from orchestrator.running.run import Run
from orchestrator.running.runs import Activity
from orchestrator.running.slow_groups import say_if_it_waited
from orchestrator.running.state import SessionState
from orchestrator.running.stops import OutOfMoney
from orchestrator.running.target import Target, find_target, pressure_tokens
from orchestrator.task_groups import ungrouped
from orchestrator.tools.media import FILE_BYTES_AT_ONCE

# Providers cache no shorter prefix, so below this nothing is gained by letting one child go first.
WARM_ABOVE_TOKENS = 1_024
# How long the others wait for that child's first byte, if it has stalled.
_WARM_SECONDS = 3
_WARMED_TOKENS_A_SECOND = 20_000
_WORKERS_ONCE_CANCELLED = 500


@dataclass(frozen=True, slots=True)
class ChildTask:
    """What one child of a fan-out is to do."""

    prompt: Prompt
    forked: bool
    max_microusd: int | None


_Queue = Iterator[tuple[int, tuple[ChildTask, str | None]]]


@dataclass(frozen=True, slots=True)
class _ForkBase(Base):
    """The history that the forks begin with.

    `gathered` is their briefing, if it differs from the session's. `compacted` is set if it was summarised for them.
    """

    gathered: Briefing | None
    compacted: Compacted | None = None


class FanOut:
    """One call of `fan_out` or `delegate`.

    A child whose key one of `earlier_groups` has goes on from that group's child, and repeats none of its work.
    """

    def __init__(
        self,
        parent: SessionState,
        agent: Agent[Any, Any],
        deps: object,
        output: OutputType[Any] | None,
        on_event: OnEvent | None,
        *,
        wrap_up: bool | None = None,
    ) -> None:
        check_agent(agent)
        check_listener(on_event)
        self.earlier_groups: Sequence[str] = ()
        self.shortfalls: dict[str | None, Shortfall | None] = {}  # The last at each ceiling that stopped a child.
        self._parent = parent
        self._agent = agent
        self._deps = deps
        self._body = partial(run_agent, once=True, output=output, wrap_up=wrap_up)
        self._on_event = on_event
        self._activity = Activity(parent.lineage)
        self._warm = anyio.Event()
        self._runs = parent.engine.budget.group()
        self._worker_count = 0
        self._error: Exception | None = None
        self._results: dict[int, Result[Any]] = {}

    async def run(
        self,
        tasks: Sequence[ChildTask],
        prefix: str,
        key: str | None,
        max_microusd: int | None,
        concurrency: int | None,
    ) -> list[Result[Any]]:
        """Run the fan-out, under a group account whose name is `prefix` and an id."""
        check_count("concurrency", concurrency)
        parent, engine = self._parent, self._parent.engine
        engine.runs.check_room()
        if not tasks:
            return []
        group = new_id(prefix, parent.row.id, key)
        with engine.runs.tracking(self._activity):
            with engine.limiting_stalls(self._agent.max_seconds, self._activity):
                journal = (await parent.current_journal()).snapshot()
                opened = await engine.budget.open_account(
                    parent.row.tree, group, parent=parent.row.id, max_microusd=max_microusd
                )
            resolved, transcript, gathered = (
                await engine.toolbox.resolve(self._agent, (parent.row.id,)),
                journal.transcript,
                None,
            )
            checked_deps(self._agent, resolved, self._deps)
            if forked := [task.prompt.text[:200] for task in tasks[:100] if task.forked]:
                # A parent that has had no prompt gives no topic, so the forks' own prompts are the topic together.
                topic = Prompt("\n".join(forked))
                gathered = await brief(
                    resolved, parent.row.allowance_id, transcript, topic, self._target().window_tokens
                )
                gathered = gathered or transcript.briefing  # Or each fork would try a failed source again.
            base, preamble = (
                _ForkBase(parent.row.id, journal, gathered),
                resolved.preamble(gathered or transcript.briefing),
            )
            crowded = self._would_each_compact(preamble, transcript, tasks)
            if crowded and (opened.created or await self._has_summary(group)):
                base = await self._summarised(base, group)
            history = base.journal.transcript.history if tasks[0].forked else None
            shared_tokens = preamble.guess + (history.guess if history else 0) + guess_files(_shared_files(tasks))
            if shared_tokens < WARM_ABOVE_TOKENS or not self._gains_by_cache():
                self._warm.set()
            keys = repeat(None) if key is None else _keys(tasks)
            queue = enumerate(zip(tasks, keys, strict=False))
            with ungrouped():
                async with anyio.create_task_group() as workers:
                    self._add_worker(workers, queue, group, base)
                    with anyio.move_on_after(_WARM_SECONDS + shared_tokens / _WARMED_TOKENS_A_SECOND):
                        await self._warm.wait()
                    for _ in range(
                        min(len(tasks), concurrency or _fit_in_memory(tasks, history), engine.runs.room) - 1
                    ):
                        self._add_worker(workers, queue, group, base)
        say_if_it_waited(self._runs, group)
        if self._error:
            raise self._error
        return [self._results[index] for index in range(len(tasks))]

    def _target(self) -> Target:
        return find_target(self._parent.engine.adapters, self._agent, self._agent.models[0])

    def _gains_by_cache(self) -> bool:
        """Whether the forks can share a cached prefix. Anthropic caches only what is marked, and nothing is marked
        under a card that can't price a write."""
        if not self._agent.settings.cache:
            return False
        target = self._target()
        if (terms := target.terms) is None:
            return True
        return terms.discounts_cache_reads and (terms.prices_cache or target.provider.route.protocol != "anthropic")

    def _would_each_compact(self, preamble: Preamble, transcript: Transcript, tasks: Sequence[ChildTask]) -> bool:
        """Whether two or more forks would begin by summarising the history that they share."""
        agent, sizes = self._agent, nlargest(2, (len(task.prompt.text) for task in tasks if task.forked))
        if transcript.history is None or agent.compaction.pressure is None or len(sizes) < 2:
            return False
        prompt = next(task.prompt for task in tasks if len(task.prompt.text) == sizes[1])
        estimate = calibrate(preamble.guess + History(transcript.history, prompt).guess, transcript.last_metered)
        return estimate.tokens > pressure_tokens(agent, self._target())

    async def _has_summary(self, group: str) -> bool:
        """Whether the group has a summary. A repeated fan-out doesn't pay for one that its first run didn't need, as
        its children have their histories already."""
        session_id = new_id("s_", group, sessions.SUMMARY_KEY)
        return await self._parent.engine.record.read(partial(sessions.exists, session_id=session_id))

    async def _summarised(self, base: _ForkBase, group: str) -> _ForkBase:
        """Summarise the forks' history in one more fork, so the parent keeps its whole history and may keep running."""
        heard: list[Event] = []
        run = await self._child_run(group, base, None, sessions.SUMMARY_KEY, heard.append)
        await run.perform(partial(compact_for_forks, gathered=base.gathered))
        if not run.journal.summarised:
            return base
        compacted = next((event for event in heard if isinstance(event, Compacted)), None)
        return _ForkBase(run.id, run.journal, base.gathered, compacted)

    def _add_worker(self, workers: TaskGroup, queue: _Queue, group: str, base: _ForkBase) -> None:
        self._worker_count += 1
        workers.start_soon(self._work, workers, queue, group, base)

    async def _work(self, workers: TaskGroup, queue: _Queue, group: str, base: _ForkBase) -> None:
        try:
            await self._run_children(workers, queue, group, base)
        except Exception as error:  # Raised here, it would cancel siblings whose replies are being paid for.
            self._error = self._error or error
            self._warm.set()

    async def _run_children(self, workers: TaskGroup, queue: _Queue, group: str, base: _ForkBase) -> None:
        for index, (task, key) in queue:
            if self._error:
                return
            earlier = [new_id("s_", each, key) for each in self.earlier_groups]
            begun = await opening.begun(self._parent.engine, earlier) if earlier else None
            forked = base if task.forked and not begun else None
            run = await self._child_run(group, begun or forked, task.max_microusd, key, self._on_event)
            run.on_answering = None if self._warm.is_set() else self._warm.set
            if base.compacted and task.forked:
                run.emit(replace(base.compacted, session_id=run.id))
            body = partial(self._body, prompt=None if begun else task.prompt, gathered=forked and forked.gathered)
            self._results[index] = await run.perform(body)
            if isinstance(run.stopped, OutOfMoney):
                self.shortfalls[run.stopped.stopped_by] = run.stopped.shortfall
            self._warm.set()
            # Those left send nothing, but each needs a session to resume, and many share a commit.
            if self._activity.cancelled_because and self._worker_count < _WORKERS_ONCE_CANCELLED:
                self._add_worker(workers, queue, group, base)

    async def _child_run(
        self, group: str, base: Base | None, max_microusd: int | None, key: str | None, on_event: OnEvent | None
    ) -> Run:
        # Made before the session is, so that earlier prompts count as older runs. A summary is no like work.
        budget = self._parent.engine.budget.new_run(None if key == sessions.SUMMARY_KEY else self._runs)
        with self._parent.engine.limiting_stalls(None, self._activity):
            state = await opening.child(
                self._parent, self._agent, base=base, account=group, max_microusd=max_microusd, key=key
            )
        run = Run(state, on_event, budget=budget, deps=self._deps)
        if reason := self._activity.cancelled_because:
            run.activity.cancel(reason)
        return run


def _shared_files(tasks: Sequence[ChildTask]) -> list[File]:
    """The files that every prompt begins with."""
    shared: list[File] = []
    for index, part in enumerate(tasks[0].prompt.parts):
        if isinstance(part, str) or any(task.prompt.parts[index : index + 1] != (part,) for task in tasks):
            break
        shared.append(part)
    return shared


def _fit_in_memory(tasks: Sequence[ChildTask], history: History | None) -> int:
    """How many children may run at once. Each one's request has copies of its files, and of those that it inherits."""
    total_bytes = sum(file_bytes(task.prompt.files) for task in tasks) + len(tasks) * history_file_bytes(history)
    return max(1, len(tasks) * FILE_BYTES_AT_ONCE // total_bytes) if total_bytes else len(tasks)


def _keys(tasks: Sequence[ChildTask]) -> Iterator[str]:
    """Make each task's key from its prompt, not its position, so a changed list gives no prompt another's answer."""
    seen, digest_of = Counter[str](), cache(file_digest)
    for task in tasks:
        digest = prompt_digest(task.prompt, digest_of)[:32]
        seen[digest] += 1
        yield f"{digest}/{seen[digest]}"
