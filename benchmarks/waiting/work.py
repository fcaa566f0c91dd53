"""The agent and the provider's replies that the waiting benchmarks share."""

from contextlib import contextmanager
from pathlib import Path

import anyio

from orchestrator import Agent, tool
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, Say, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

MODEL = "anthropic:simulated"


@tool
async def step() -> str:
    """Take a step."""
    return "ok"


def make_agent(url=None, cap=None):
    return Agent(MODEL, base_url=url, tools=[step], name="stepper", max_output_tokens=cap)


def reply(request, turns, **options):
    """Calls the tool on every turn but the last."""
    return Say("Done.", calls=[Call("step")] if request.turn < turns - 1 else [], **options)


async def count_finished(session, prompts, as_own_tasks, at_once=None):
    """Runs the prompts as a fan-out, or each in a task and a fork of its own."""
    if not as_own_tasks:
        results = await session.fan_out(prompts, concurrency=at_once)
        return sum(result.outcome == "completed" for result in results)
    outcomes, slots = [], anyio.Semaphore(at_once or len(prompts))

    async def run(prompt):
        async with slots:
            outcomes.append((await (await session.fork()).run(prompt)).outcome)

    async with anyio.create_task_group() as tasks:
        for prompt in prompts:
            tasks.start_soon(run, prompt)
    return outcomes.count("completed")


@contextmanager
def signed_provider(script, home):
    """A simulated provider, with its card signed in `home` for other processes."""
    with SimulatedProvider(script, keep_bodies=False) as provider:
        sign_simulated_card(Path(home), resolve_route(MODEL, provider.url), provider)
        yield provider
