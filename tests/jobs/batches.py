"""What the tests of jobs share."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from orchestrator import Agent, Retry, delegate, tool
from orchestrator.testing import Call
from tests.cli.process import command, data, parsed, started
from tests.cli.simulated import MODEL, SONNET

AGENT = Agent(SONNET, max_output_tokens=256)
ONE_TRY = Retry(attempts=1)
_FILE = ("--each", "tickets.jsonl", "--key", "id", "--max-output-tokens", "256")


def echo(request):
    return f"done: {request.first_prompt}"


def payer(paid):
    @tool(approval=True)
    async def pay(usd: int) -> str:
        """Pay."""
        paid.append(usd)
        return "Paid."

    return {"payer": Agent(SONNET, tools=[pay, delegate()], name="payer", max_output_tokens=256)}


def paying(request):
    if request.turn:
        return request.tool_results[-1].text
    return Call("delegate", tasks=[{"prompt": "Pay."}]) if request.prompt == "Delegate." else Call("pay", usd=700)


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


def _write_tickets(count):
    lines = (json.dumps({"id": key, "prompt": prompt}) + "\n" for key, prompt in tickets(count).items())
    Path("tickets.jsonl").write_text("".join(lines))


def submit_file(count, *words, agent=MODEL):
    _write_tickets(count)
    return command("jobs", "submit", *_FILE, *agent, *words).stdout.strip()


def results(job_id):
    return [parsed(line) for line in command("jobs", "results", job_id).stdout.splitlines()]


_PAUSING = """
from orchestrator.record.jobs import intake
intake.PART_ITEMS, intake._PAUSE_SECONDS = 5, 3_600
import runpy; runpy.run_module("orchestrator", run_name="__main__")
"""


def submit_and_stop(count, signal_number):
    """Sends the signal to `jobs submit` between two parts, of five items. `submit_file(count)` repeats it."""
    _write_tickets(count)
    with started("jobs", "submit", *_FILE, *MODEL, program=[sys.executable, "-c", _PAUSING]) as submitter:
        while not (jobs := data("jobs", "list")["jobs"]):
            assert submitter.poll() is None
        submitter.send_signal(signal_number)
        assert submitter.wait() != 0
    return jobs[0]["job_id"]
