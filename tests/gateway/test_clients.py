"""The official SDKs and three frameworks, as unchanged programs that only the environment points at the gateway."""

import sys
from itertools import product
from pathlib import Path

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator.home import find_home
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, Prices, Say, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

pytestmark = pytest.mark.anyio
PRICES = {"cheap": Prices(3, 15), "dear": Prices(3_000, 15_000)}
# Runs a program, and ends it before it can look up or reach any host but loopback.
ON_LOOPBACK = """
import os, runpy, sys
def watch(event, details):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        host = details[0] if "get" in event else details[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            os.write(2, f"It tried to reach {host}.".encode())
            os._exit(1)
sys.addaudithook(watch)
runpy.run_path(sys.argv[1], run_name="__main__")
"""
HI, RAIN = "Hi there.", "It says: Rain in Oslo."
OPENAI = {"openai-chat", "openai-responses"}
# What each prints before it is refused, the requests that it pays for, and their protocols.
PROGRAMS = {
    "openai_sdk": ([HI, HI, "40", HI, HI, "2", "True", "cheap dear"], 6, OPENAI),
    "anthropic_sdk": ([HI, HI, "40", HI, "True", "cheap dear"], 3, {"anthropic"}),
    "google_sdk": ([HI, HI, "2", "True", "models/cheap models/dear"], 3, {"gemini"}),
    "langchain_app": ([RAIN] * 3, 6, {*OPENAI, "anthropic"}),
    "agents_app": ([RAIN] * 4, 8, OPENAI),
    "pydantic_app": ([RAIN] * 8, 16, {*OPENAI, "anthropic", "gemini"}),
}


@pytest.fixture
def anyio_backend():
    """Importing a client takes seconds, and the gateway's other tests cover both event loops."""
    return "asyncio"


def answer(request):
    if request.tool_results:
        return f"It says: {'Rain in Oslo.' if 'Rain in Oslo.' in request.tool_results[0].text else 'nothing.'}"
    return Call("weather", city="Oslo") if request.tools else Say(HI, output_tokens=40)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_client_works_costs_its_invoice_and_hears_a_refusal_once(name, monkeypatch, tmp_path):
    printed, paid, protocols = PROGRAMS[name]
    program, refusals = Path(__file__).parent / "programs" / f"{name}.py", []
    with SimulatedProvider(answer, prices=PRICES) as provider:
        for variable, value in provider.environment().items():
            monkeypatch.setenv(variable, value)
        for maker, model in product(("anthropic", "openai", "openai-chat", "gemini"), PRICES):
            sign_simulated_card(find_home(), resolve_route(f"{maker}:{model}"), provider)
        async with Orchestrator() as orch, orch.gateway(max_usd="1", on_refusal=refusals.append) as gateway:
            with monkeypatch.context() as users:
                # Each of these would lead past the gateway, straight to the provider.
                for variable in ("OPENAI_API_BASE", "ANTHROPIC_API_URL", "HTTP_PROXY", "OPENAI_PROXY"):
                    users.setenv(variable, provider.url)
                environment = gateway.environment() | {"HOME": str(tmp_path)}
            done = await anyio.run_process([sys.executable, "-c", ON_LOOPBACK, program], env=environment, check=False)
            result = await gateway.result()

    assert done.returncode == 0, done.stderr.decode()
    *lines, refused = done.stdout.decode().splitlines()
    assert lines == printed
    assert [refusal.reason for refusal in refusals] == ["max_usd"]
    assert refused.startswith("402 ") and refusals[0].message in refused
    assert len(provider.requests) == gateway.requests == paid
    assert {request.protocol for request in provider.requests} == protocols
    assert 0 < result.cost_usd == provider.invoice_usd
    assert gateway.api_key not in str([request.headers for request in provider.requests])
