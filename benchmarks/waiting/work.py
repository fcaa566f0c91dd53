"""The agent and the provider's replies that the waiting benchmarks share."""

from contextlib import contextmanager
from pathlib import Path

import anyio

from orchestrator import Agent, ModelSettings, tool
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, Say, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

MODEL = "anthropic:simulated"


@tool
async def step(words: int = 1) -> str:
    """Take a step."""
    return "word " * words


def make_agent(url=None, cap=None, cache=True):
    settings = ModelSettings(cache=cache)
    return Agent(MODEL, base_url=url, tools=[step], name="stepper", max_output_tokens=cap, settings=settings)


def reply(request, turns, words=1, **options):
    """Calls the tool on every turn but the last."""
    return Say("Done.", calls=[Call("step", words=words)] if request.turn < turns - 1 else [], **options)


async def count_finished(session, prompts, as_own_tasks):
    """Runs the prompts as a fan-out, or each in a task and a fork of its own."""
    if not as_own_tasks:
        return sum(result.outcome == "completed" for result in await session.fan_out(prompts))
    outcomes = []

    async def run(prompt):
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
