import json
import os
import subprocess
import sys
import threading
from decimal import Decimal

import pytest

from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, Say, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

pytestmark = pytest.mark.slow

MODEL, AGENTS, DESCRIPTORS = "anthropic:claude-sonnet-4-5", 100, 48
AT_ONCE = 8
PROGRAM = f"""
import json, resource, sys
import anyio
from orchestrator import Agent, Orchestrator, Retry

async def look(number: int) -> str:
    "Look a number up."
    return "found"

async def main():
    agent = Agent({MODEL!r}, base_url=sys.argv[2], tools=[look], retry=Retry(attempts=1))
    async with Orchestrator(max_in_flight=10_000) as orch:
        session = await orch.start(agent, max_usd="1000")
        results = await session.fan_out(["Go."] * {AGENTS})
        cost = await session.cost()
    endings = sorted({{(each.outcome, each.message or each.text) for each in results}})
    print(json.dumps([endings, cost.status, str(cost.usd)]))

resource.setrlimit(resource.RLIMIT_NOFILE, ({DESCRIPTORS}, {DESCRIPTORS}))
anyio.run(main, backend=sys.argv[1])
"""


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_running_out_of_descriptors_makes_requests_wait_and_loses_none(tmp_path, anyio_backend, host):
    enough_at_once = threading.Event()

    def script(request):
        if provider.in_flight >= AT_ONCE:
            enough_at_once.set()
        if b"found" in request.body:
            return "Done."
        return Say(calls=[Call("look", number=1)], delay_seconds=0.05, gate=enough_at_once)

    with SimulatedProvider(script) as provider:
        url = provider.base_url(MODEL).replace("127.0.0.1", host)
        sign_simulated_card(tmp_path / "home", resolve_route(MODEL, url), provider)
        command = [sys.executable, "-c", PROGRAM, anyio_backend, url]
        ran = subprocess.run(command, env=os.environ | provider.environment(), capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    outcomes, status, usd = json.loads(ran.stdout)
    assert (outcomes, status) == ([["completed", "Done."]], "known")
    assert (Decimal(usd), len(provider.requests)) == (provider.invoice_usd, 2 * AGENTS)
    assert AT_ONCE <= provider.peak_in_flight < DESCRIPTORS


TWO_PROVIDERS = """
import json, os, resource, sys
import anyio
from orchestrator import Agent, Orchestrator

async def look() -> str:
    "Open a file."
    open(os.devnull).close()
    return "found"

async def main():
    async def fan_out(model):
        results.extend(await session.fan_out(["Go."] * 150, agent=Agent(model, tools=[look])))

    results = []
    async with Orchestrator() as orch:
        session = await orch.start(Agent(sys.argv[2]), max_usd="1000")
        async with anyio.create_task_group() as tasks:
            for model in sys.argv[2:]:
                tasks.start_soon(fan_out, model)
    print(json.dumps(sorted({each.text for each in results})))

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
anyio.run(main, backend=sys.argv[1])
"""


def test_two_providers_together_leave_descriptors_for_tools(tmp_path, anyio_backend):
    def script(request):
        return request.tool_results[0].text if request.turn else Say(calls=[Call("look")], delay_seconds=0.2)

    models = [MODEL, "openai-chat:gpt-5"]
    with SimulatedProvider(script) as provider:
        for model in models:
            sign_simulated_card(tmp_path / "home", resolve_route(model, provider.base_url(model)), provider)
        command = [sys.executable, "-c", TWO_PROVIDERS, anyio_backend, *models]
        ran = subprocess.run(command, env=os.environ | provider.environment(), capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ('["found"]\n', "")
    assert provider.peak_in_flight <= 80


OFFLINE = """
import resource, sys
import anyio
from orchestrator import Agent
from orchestrator.testing import Say, offline

async def main():
    async with offline(Say("Done.", delay_seconds=0.2)) as orch:
        session = await orch.start(Agent(sys.argv[2]), max_usd="1000")
        print({each.text for each in await session.fan_out(["Go."] * 1_000)})

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
anyio.run(main, backend=sys.argv[1])
"""


def test_a_simulated_provider_that_shares_our_descriptors_still_answers_everyone(anyio_backend):
    ran = subprocess.run([sys.executable, "-c", OFFLINE, anyio_backend, MODEL], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("{'Done.'}\n", "")
