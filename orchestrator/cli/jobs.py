"""`orchestrator jobs`: list, show, watch, top up, retry and cancel jobs, and print their results."""

import argparse
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import fields
from functools import partial
from typing import Any

from actors.errors import UsageError
from actors.messages import clean_text
from actors.money import format_usd, optional_usd, parse_usd
from orchestrator.agent import check_count
from orchestrator.cli.arguments import add_ceiling_argument
from orchestrator.cli.ids import find_job
from orchestrator.cli.jobs_results import print_results
from orchestrator.cli.jobs_submit import configure_submit
from orchestrator.cli.output import add_output_format, note, one_line, printable, say, say_json, table
from orchestrator.cli.running import EXIT_CODES, answer_of, cost_of, print_warnings, run_with_orchestrator
from orchestrator.jobs import advice, going_on
from orchestrator.jobs.job import Job
from orchestrator.orchestrator import Orchestrator
from orchestrator.plurals import plural
from orchestrator.record.jobs import rows
from orchestrator.record.jobs.rows import JobRow

_Action = Callable[[argparse.Namespace, Orchestrator], Awaitable[int]]
_PAUSED_EXIT_CODE = 7


def configure_jobs(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    configure_submit(actions.add_parser("submit", help="queue a prompt or a batch", allow_abbrev=False))

    def add(name: str, action: _Action, summary: str, *more_formats: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(handler=lambda arguments: run_with_orchestrator(partial(action, arguments)))
        add_output_format(command, *more_formats)
        if name != "list":
            command.add_argument("id", metavar="ID", help="a job's id, or a unique beginning of it")
        return command

    listing = add("list", _list, "list jobs, newest first")
    listing.add_argument("--limit", type=int, default=100, metavar="N", help="default: %(default)s")
    listing.add_argument("--owner", help="only the jobs that a program submitted for this owner")
    add("show", _show, "show a job's state and cost")
    add("watch", _watch, "follow a job until it ends or needs you; the exit code says which", "stream-json")
    add(
        "results",
        print_results,
        "print a line of JSON for each item; json: one object; csv: a table",
        "stream-json",
        "csv",
    )
    topping_up = add("top-up", _top_up, "give the rest of a job a new ceiling")
    add_ceiling_argument(topping_up, help="the most that the job may spend from now on; it replaces what is left")
    topping_up.add_argument("--key", type=clean_text, help="repeating a top-up with this key grants nothing more")
    retrying = add("retry", _retry, "queue the items that failed, were cancelled or reached a limit of their own")
    add_ceiling_argument(retrying, "--max-usd-each", "a new ceiling on each item, so that those at theirs go on too")
    add("cancel", _cancel, "stop a job in every worker")


async def _list(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    check_count("--limit", arguments.limit)
    jobs = await orch.jobs.list(owner=arguments.owner, limit=arguments.limit + 1)
    if len(jobs) > arguments.limit:
        jobs.pop()
        note(f"There are more than these {len(jobs):,}. Raise --limit to see them.")
    if arguments.output_format == "json":
        say_json({"jobs": jobs})
        return 0
    lines = [("JOB", "SUBMITTED (UTC)", "STATE", "FINISHED", "COST", "NAME")]
    for job in jobs:
        created = f"{job.created_at:%Y-%m-%d %H:%M}"
        cost = "unknown" if job.cost_usd is None and job.cost_reason != "usage_pending" else _spent(job)
        progress = f"{job.finished:,}/{job.total:,}"
        lines.append((job.job_id, created, job.state, progress, cost, one_line(job.key or job.agent, 200)))
    say(table(lines) if jobs else "No jobs. Queue one with: orchestrator jobs submit")
    return 0


async def _show(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    await _print(orch, await orch.jobs.get(await find_job(orch, arguments.id)), arguments.output_format)
    return 0


async def _cancel(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    await _print(orch, await orch.jobs.cancel(await find_job(orch, arguments.id)), arguments.output_format)
    return 0


async def _top_up(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    if arguments.max_usd is None:
        raise UsageError("Give --max-usd USD: the most that the job may spend from now on.")
    row, microusd = await _find_row(orch, arguments.id), parse_usd(arguments.max_usd)
    if await going_on.top_up(orch.engine, row, microusd, arguments.key, warns=False):
        note(f"From now on the job may spend {format_usd(microusd)}. What its last ceiling had left is not added.")
    else:
        note(
            f"The job has had this top-up of {format_usd(microusd)}, so nothing was changed. For another: "
            f"orchestrator jobs top-up {row.id} --max-usd USD --key NEW_KEY"
        )
    return await _say_what_is_next(orch, row.id, arguments.output_format)


async def _retry(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    row = await _find_row(orch, arguments.id)
    done = await going_on.retry(orch.engine, row, optional_usd(arguments.max_usd_each))
    note(f"{done.items:,} to be tried again." if done.items else "No item was queued again.")
    if done.at_ceiling:
        more = advice.retry(row.id, with_more_each=True)
        note(f"{done.at_ceiling:,} used up the ceiling on each item. To go on, give a higher one: {more}")
    return await _say_what_is_next(orch, row.id, arguments.output_format)


async def _find_row(orch: Orchestrator, given: str) -> JobRow:
    return await orch.engine.record.read(partial(rows.find, job_id=await find_job(orch, given)))


async def _say_what_is_next(orch: Orchestrator, job_id: str, output_format: str) -> int:
    await _print(orch, job := await orch.jobs.get(job_id), output_format)
    if job.state == "queued":
        note(f"Run it with: orchestrator worker. Follow it with: orchestrator jobs watch {job_id}")
    return 0


async def _watch(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    changes = orch.jobs.watch(await find_job(orch, arguments.id))
    if arguments.output_format == "stream-json":
        async for job in changes:
            say_json(job)
    else:
        job = await (_with_bar if sys.stderr.isatty() else _with_lines)(changes)
        await _print(orch, job, arguments.output_format)
    return next((code for outcome, code in EXIT_CODES.items() if outcome == job.state), _PAUSED_EXIT_CODE)


async def _with_lines(changes: AsyncIterator[Job]) -> Job:
    """Log a job's progress: a line for each twentieth of it, and for each thing that holds it up."""
    said: object = None
    async for job in changes:
        if not job.at_rest and said != (now := (20 * job.finished // max(1, job.total), job.message)):
            note(f"{job.finished:,}/{job.total:,} · {_cost(job)} · {_doing(job)}")
            said = now
    return job


async def _with_bar(changes: AsyncIterator[Job]) -> Job:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
    from rich.table import Column

    words = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1))
    columns = (BarColumn(24), MofNCompleteColumn(), TimeRemainingColumn(), words)
    with Progress(*columns, console=Console(stderr=True), transient=True, expand=True) as bar:
        task = None
        async for job in changes:
            text = printable(f"{_cost(job)} · {_doing(job)}")
            # Made with its count, so that earlier progress doesn't pass for speed.
            task = bar.add_task(text, completed=job.finished) if task is None else task
            bar.update(task, description=text, completed=job.finished, total=job.total)
    return job


async def _print(orch: Orchestrator, job: Job, output_format: str) -> None:
    """Print a job. A job of one item comes with that item's result."""
    results = [item.result async for item in orch.jobs.results(job.job_id)] if job.total == 1 else [None]
    warned = await orch.engine.record.read(partial(rows.count_with_warnings, job_id=job.job_id))
    if output_format == "json":
        say_json({**_as_dict(job), "items_with_warnings": warned, "result": results[0]})
        return
    facts = {
        "job": job.job_id,
        "name": job.key,
        "agent": job.agent,
        "session": job.session_id,
        "state": job.state if job.reason in (None, job.state) else f"{job.state} ({job.reason})",
        "priority": job.priority or None,
        "items": ", ".join(f"{count:,} {state}" for state, count in job.counts.items()),
        "cost": _cost(job),
    }
    say("\n".join(f"{name:8} {fact}" for name, fact in facts.items() if fact))
    if message := (results[0] and results[0].message) or job.message:
        say(f"\n{message}")
        if job.reason == "items_failed" and (retry := advice.retry(job.job_id)) not in message:
            say(f"To try again: {retry}")
    if results[0]:
        print_warnings([results[0]])
    elif warned:
        note(f"warning: {warned:,} of the items' results have warnings. See: orchestrator jobs results {job.job_id}")
    if results[0] and (answer := answer_of(results[0])):
        say(f"\n{answer}")


def _doing(job: Job) -> str:
    if job.message or job.state == "queued":
        return job.message or "waiting for a worker (orchestrator worker)"
    return ", ".join(f"{n:,} {state}" for state, n in job.counts.items() if state not in ("queued", "completed"))


def _spent(job: Job) -> str:
    return f"${job.known_usd} so far" if job.cost_reason == "usage_pending" else cost_of(job)


def _cost(job: Job) -> str:
    top_ups = f" with {plural(job.top_ups, 'top-up')}" if job.top_ups else ""
    return _spent(job) + ("" if job.max_usd is None else f" · ceiling ${job.max_usd}{top_ups}")


def _as_dict(value: Job) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}
