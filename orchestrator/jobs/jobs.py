"""`orch.jobs`: submitting jobs, following them, and working on them."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Any, overload

import anyio

from actors.errors import RecordError, UsageError
from actors.messages import File, Prompt, Tier
from actors.money import Dollars, optional_usd, parse_usd
from orchestrator.agent import Agent, check_agent, check_count
from orchestrator.ids import check_key, new_id
from orchestrator.jobs import going_on, submitting
from orchestrator.jobs.job import Item, Job, Submission
from orchestrator.jobs.outputs import KnownOutputs, typed
from orchestrator.jobs.plan import make_plan
from orchestrator.jobs.runner import POLL_SECONDS, DepsFor, Runner
from orchestrator.jobs.spec import Reading, Spec
from orchestrator.jobs.spool import Items, Spool
from orchestrator.jobs.start_time import StartTime
from orchestrator.jobs.status import describe, items_with_costs
from orchestrator.jobs.stop_caller import OnStop, calling, check_on_stop
from orchestrator.jobs.worker import Worker
from orchestrator.recipes.recipe import Recipe, recipe_of
from orchestrator.record.jobs import intake, rows
from orchestrator.record.jobs.rows import JobRow
from orchestrator.result import Output
from orchestrator.running import opening
from orchestrator.running.allowance import Allowance, check_handle
from orchestrator.running.building import build_agent
from orchestrator.running.engine import Engine
from orchestrator.running.prompts import DocumentArg, ImageArg, PromptArg, check_prompt, load_files
from orchestrator.tags import check_tags
from orchestrator.tools.function import check_tier
from orchestrator.tools.media import within_limits

if TYPE_CHECKING:
    from orchestrator.jobs.temporal_worker import TemporalWorker

JOB_CONCURRENCY = 32
WORKER_CONCURRENCY = 256
MAX_CONCURRENCY = 100_000
_PAGE_ITEMS = 200
_SLOWEST_POLL_SECONDS = 2.0


class Jobs:
    """The jobs in an orchestrator's record. Wherever an `owner` is given, anyone else's job raises `NotFound`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._outputs = KnownOutputs()

    async def submit(
        self,
        agent: Agent[Any, Any] | Recipe,
        prompt: PromptArg | None = None,
        *,
        items: Items | None = None,
        key: str | None = None,
        agent_name: str | None = None,
        max_usd: Dollars | None = None,
        max_usd_each: Dollars | None = None,
        concurrency: int | None = None,
        allowance: Allowance | None = None,
        owner: str | None = None,
        history: str | None = None,
        images: Sequence[ImageArg] | None = None,
        documents: Sequence[DocumentArg] | None = None,
        trust: Tier | None = None,
        rerun_changed: bool = False,
        tags: Mapping[str, str] | None = None,
        sample: int | None = None,
        priority: int | None = None,
        not_before: StartTime | None = None,
        reading: Reading | None = None,
    ) -> Submission:
        """Queue one `prompt`, or `items`: prompts, (key, prompt) pairs, or a mapping from keys to prompts.

        With a `key` it is get-or-create, for each `owner` apart. Only a worker that was given an agent called
        `agent_name` runs the job; that is `agent.name` by default, for an agent that can't be recorded.
        Each item begins with the conversation of session `history`, and is sent the `images` and `documents`. A prompt
        that is a list of parts has files of its own. All are read now, and stored with the job. A job that is found
        keeps each setting that is left out. A new one's `trust` is `operator`. `reading` is kept for the command.
        `tags` label all that a new job spends. Left out, they are the history's. A job that is found keeps its own.
        With a `sample`, that many items run and the job pauses, until it is submitted without one. A higher `priority`
        runs first. No item starts before `not_before`: a time, a span from now, or text such as "tomorrow 9am".
        """
        engine, adapters = self._engine, self._engine.adapters
        agent = build_agent(agent) if isinstance(agent, Recipe) else agent
        agent_name, each_microusd = _name_for_workers(agent, agent_name), optional_usd(max_usd_each, "max_usd_each")
        max_microusd, labels = optional_usd(max_usd), None if tags is None else check_tags(tags)
        check_handle(allowance)
        items = _one_or_many(prompt, items)
        _check_options(concurrency, owner, trust)
        shared = Prompt(await load_files(images or (), documents or ()))
        plan = make_plan(sample, priority, not_before, adapters.clock.now_ms())
        job_id = new_id("j_", owner, key := plan.key_for(key))
        old = await adapters.record.read(partial(rows.look_up, job_id=job_id))
        kept, remarks = None, []
        # Neither submitting again nor going on from a history escapes an allowance.
        if allowance is None and (earlier := old.session if old else None if max_usd is None else history):
            allowance = await opening.find_allowance_over(engine, earlier)
        if old:
            session_id = new_id("s_", allowance.id if allowance else None, job_id)
            await adapters.record.read(partial(intake.check_same_session, job=old, session_id=session_id))
            if kept := await submitting.settings_to_keep(adapters, job_id):
                each_microusd = kept.each_microusd if each_microusd is None else each_microusd
                files: list[File] = [*(kept.documents if documents is None else ()), *shared.files]
                shared = Prompt(within_limits([*files, *(kept.images if images is None else ())]))
                trust, reading = trust or kept.trust, reading or kept.reading
            else:
                trust = trust or "untrusted"
                remarks.append(f"The job's settings didn't match their seal, so none was kept. Its trust is {trust}.")
        has_ceiling = any(limit is not None for limit in (max_microusd, each_microusd, allowance))
        submitting.check_cards(adapters, agent, has_ceiling=has_ceiling)
        with SpooledTemporaryFile(2**20) as file:
            await anyio.to_thread.run_sync((spool := Spool(file)).fill, items, shared.files)
            session = await opening.start(
                engine,
                agent,
                max_microusd=max_microusd,
                key=job_id,
                allowance=allowance,
                history=history,
                tags=labels,
                is_job=True,
            )
            if old and labels not in (None, await opening.tags_of(engine, session.row)):
                remarks.append("The job keeps the tags that it began with. For others, give another --name.")
            if history is not None and session.row.base != (await opening.find_row(engine, history)).id:
                remarks.append("The job keeps the history that it began with. For another, give another --name.")
            elif history is not None and (await session.journal()).transcript.open_calls:
                remarks.append(
                    f"Session {history} has calls with no result. No item runs them, even if they are approved. "
                    f"To run them: orchestrator resume {history}"
                )
            spec = Spec(
                session_id=session.row.id,
                owner=owner,
                agent_name=agent_name,
                recipe=recipe_of(agent),
                each_microusd=each_microusd,
                trust=trust or "operator",
                forked=session.row.base is not None,
                images=shared.images,
                documents=shared.documents,
                reading=reading or Reading(),
            )
            concurrency = concurrency or (old.concurrency if old else JOB_CONCURRENCY)
            job, body = submitting.job_row(job_id, session, key, concurrency, spec, adapters)
            merge = plan.along_with(partial(intake.merge, job=job, spool=spool, rerun_changed=rerun_changed), job_id)
            equal_seal = old.seal if old and kept and spec.runs_like(kept) else None
            merged = await intake.in_parts(adapters.record, engine.budget, job, body, merge, equal_seal)
            self._outputs.submitted(job_id, agent_name, agent)
            return submitting.submission(job, session, merged, *remarks, *plan.remarks)

    async def carry_on(self, job_id: str, *, max_usd: Dollars, owner: str | None = None) -> Submission:
        """Move what a job has not finished to a new job, under a new ceiling. Repeating it finds that same job."""
        if max_usd is None:
            raise UsageError("Going on from a job needs a new ceiling: give max_usd.")
        return await submitting.carry_on(self._engine, await self._find(job_id, owner), max_usd)

    async def top_up(self, job_id: str, *, max_usd: Dollars, key: str | None = None, owner: str | None = None) -> Job:
        """Let the job spend `max_usd` from now on, in place of what it has left. A repeat changes nothing.

        With no `key`, the newest top-up's amount is taken for a repeat until that ceiling is used up.
        """
        await going_on.top_up(self._engine, job := await self._find(job_id, owner), parse_usd(max_usd), key)
        return await self.get(job.id)

    async def retry(self, job_id: str, *, max_usd_each: Dollars | None = None, owner: str | None = None) -> Job:
        """Queue the items that failed, were cancelled or reached a limit. Those at their own ceiling need a new one."""
        job = await self._find(job_id, owner)
        await going_on.retry(self._engine, job, optional_usd(max_usd_each, "max_usd_each"))
        return await self.get(job.id)

    async def get(self, job_id: str, *, owner: str | None = None) -> Job:
        return (await describe(self._engine, [(await self._find(job_id, owner)).id]))[0]

    @overload
    def results(
        self, job_id: str, *, owner: str | None = None, after: int = 0, output: type[Output]
    ) -> AsyncGenerator[Item[Output], None]: ...
    @overload
    def results(
        self, job_id: str, *, owner: str | None = None, after: int = 0, output: object = None
    ) -> AsyncGenerator[Item, None]: ...
    async def results(
        self, job_id: str, *, owner: str | None = None, after: int = 0, output: object = None
    ) -> AsyncGenerator[Item, None]:
        """Every item whose position is above `after`, in the order of submission. Positions begin at 1.

        Outputs have the type `output`: by default the agent's, if this orchestrator has submitted it or worked with it.
        Otherwise, or with `output=object`, they are plain JSON data.
        """
        job = await self._find(job_id, owner)
        kind = await self._outputs.of(self._engine.adapters, job.id, output)
        read = self._engine.record.read
        next_page = partial(rows.page, job_id=job.id, limit=_PAGE_ITEMS, columns="key, state, result, generation")
        while page := await read(partial(next_page, after=max(0, min(after, 2**30)))):
            for item in await items_with_costs(self._engine, job, page):
                yield typed(item, kind, is_asked=output is not None)
            if len(page) < _PAGE_ITEMS:
                return
            after = page[-1][0]

    async def watch(self, job_id: str, *, owner: str | None = None) -> AsyncIterator[Job]:
        """Yield the job now and after each change, until it is `at_rest`. This waits out a restart of the database."""
        job = await self.get(job_id, owner=owner)
        yield job
        seconds = POLL_SECONDS
        while not job.at_rest:
            await anyio.sleep(seconds)
            began = anyio.current_time()
            try:
                latest = await self.get(job_id)
            except RecordError:
                continue
            # A very large job takes long to count, which must leave the record to its workers most of the time.
            seconds = min(max(POLL_SECONDS, 10 * (anyio.current_time() - began)), _SLOWEST_POLL_SECONDS)
            if latest != job:
                yield (job := latest)

    async def wait(self, job_id: str, *, owner: str | None = None) -> Job:
        """Wait until the job has ended or waits for a person, and return it."""
        async for job in self.watch(job_id, owner=owner):
            last = job
        return last

    async def cancel(self, job_id: str, *, owner: str | None = None) -> Job:
        """Cancel a job: nothing more starts, and every worker stops its runs of it. Finished items keep their
        results."""
        job = await self._find(job_id, owner)
        await self._engine.record.transact(partial(rows.cancel, job_id=job.id))
        return await self.get(job.id)

    async def work(
        self,
        *,
        agents: Mapping[str, Agent[Any, Any]] | None = None,
        deps: object = None,
        deps_for: DepsFor | None = None,
        concurrency: int = WORKER_CONCURRENCY,
        until_idle: bool = False,
        temporal: str | None = None,
        task_queue: str | None = None,
        on_stop: OnStop | None = None,
    ) -> dict[str, str]:
        """Run items, `concurrency` at once, until `orch.drain()` or, with `until_idle`, until none can go on.

        `await deps_for(owner)` gives each item its deps, in place of `deps`. `temporal` is a server's HOST:PORT.
        `on_stop(job)`, sync or async, is called at least once whenever a job ends or needs a person.
        Gives the jobs that this worker could not run, or whose `on_stop` failed, each with the reason.
        """
        check_on_stop(on_stop, "on_stop")
        check_count("concurrency", concurrency)
        runner = Runner(self._engine, agents or {}, deps, deps_for)
        self._outputs.named(agents or {})
        if temporal is None and task_queue is not None:
            raise UsageError("A task queue is Temporal's. Give its address too, with --temporal HOST:PORT.")
        worker = (
            Worker(runner, concurrency) if temporal is None else _on_temporal(runner, concurrency, temporal, task_queue)
        )
        failed_calls: dict[str, str] = {}
        try:
            async with calling(self._engine, on_stop, failed_calls):
                await worker.run(until_idle=until_idle)
        finally:
            runner.sum_up()
        return failed_calls | runner.troubles

    async def list(self, *, owner: str | None = None, limit: int | None = 100) -> list[Job]:
        """List jobs, newest first."""
        check_count("limit", limit)
        _check_options(None, owner, None)
        engine = self._engine
        found = await engine.record.read(partial(rows.newest, owner=owner, limit=limit))
        return await describe(engine, [job.id for job in found])

    async def _find(self, job_id: str, owner: str | None) -> JobRow:
        if not isinstance(job_id, str):
            raise UsageError(f"Expected a job's id, such as submission.job_id. Got a {type(job_id).__name__}.")
        find = partial(rows.find, job_id=job_id.strip().lower(), owner=owner)
        return await self._engine.record.read(find)


def _on_temporal(runner: Runner, concurrency: int, address: str, task_queue: str | None) -> "TemporalWorker":
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError(
            "Temporal's client needs asyncio. Run this worker under it, or use: orchestrator worker"
        ) from None
    if find_spec("temporalio") is None:
        raise UsageError('Temporal needs its extra. In a clone of the project, run: pip install ".[temporal]"')
    from orchestrator.jobs.temporal_worker import TemporalWorker

    return TemporalWorker(runner, concurrency, address, task_queue)


def _name_for_workers(agent: Agent[Any, Any], name: str | None) -> str | None:
    check_agent(agent)
    if name is None and recipe_of(agent).needs_python and (name := agent.name) is None:
        raise UsageError(
            "This agent has parts that can't be recorded, so workers must know it by name. "
            "Give it a name=, and pass it to them: `orch.jobs.work(agents={name: agent})`."
        )
    if name is not None:
        check_key(name)
    return name


def _one_or_many(prompt: PromptArg | None, items: Items | None) -> Items:
    if items is not None and prompt is None:
        return items
    if items is not None or prompt is None:
        raise UsageError("Give either one prompt, or items.")
    check_prompt(prompt)
    return {"1": prompt}


def _check_options(concurrency: int | None, owner: str | None, trust: Tier | None) -> None:
    check_count("concurrency", concurrency)
    if concurrency and concurrency > MAX_CONCURRENCY:
        raise UsageError(f"concurrency can be at most {MAX_CONCURRENCY:,}. Give a lower one.")
    if owner is not None:
        check_key(owner)
    if trust is not None:
        check_tier(trust)
