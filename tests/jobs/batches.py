"""What the tests of jobs share."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from orchestrator import Agent, Retry
from tests.cli.process import command, parsed
from tests.cli.simulated import MODEL, SONNET

AGENT = Agent(SONNET, max_output_tokens=256)
ONE_TRY = Retry(attempts=1)


def echo(request):
    return f"done: {request.first_prompt}"


def tickets(count):
    return {f"k{number}": f"ticket {number}" for number in range(count)}


async def items_of(orch, job):
    return [item async for item in orch.jobs.results(job.job_id)]


async def finish(orch, job, **options):
    assert await orch.jobs.work(until_idle=True, **options) == {}
    return await orch.jobs.get(job.job_id)


@asynccontextmanager
async def working(orch, **options):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: orch.jobs.work(**options))
        yield
        tasks.cancel_scope.cancel()


def submit_file(count, *words, agent=MODEL):
    lines = (json.dumps({"id": key, "prompt": prompt}) + "\n" for key, prompt in tickets(count).items())
    Path("tickets.jsonl").write_text("".join(lines))
    arguments = ("--each", "tickets.jsonl", "--key", "id", "--max-output-tokens", "256", *agent, *words)
    return command("jobs", "submit", *arguments).stdout.strip()


def results(job_id):
    return [parsed(line) for line in command("jobs", "results", job_id).stdout.splitlines()]
