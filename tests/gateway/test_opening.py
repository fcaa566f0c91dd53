"""A gateway inside a program: under a session, beside other work, and as it closes."""

import os
import sys
import threading

import anyio
import pytest

from orchestrator import Agent, Orchestrator, ToolContext, UsageError, tool
from orchestrator.running import engine
from orchestrator.testing import Call, Cut, Say, offline
from tests.gateway.calling import BY_OUTPUT, ask, body, connected, raw, rest_of, until
from tests.providers.wire import MODELS

pytestmark = pytest.mark.anyio
MODEL = MODELS["anthropic"]
PROGRAM = """
import json, os, urllib.request
body = {"model": "served", "max_tokens": 5000, "messages": [{"role": "user", "content": "From a subprocess."}]}
url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", os.environ["OPENAI_API_KEY"]
request = urllib.request.Request(url, json.dumps(body).encode(), {"authorization": "Bearer " + key})
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


@tool
async def hand_over(ctx: ToolContext) -> str:
    """Give the work to another program."""
    async with ctx.session.gateway() as gateway:
        return (await anyio.run_process([sys.executable, "-c", PROGRAM], env=gateway.environment())).stdout.decode()


async def test_a_subprocess_is_a_sub_agent_under_its_sessions_ceiling():
    async with offline([Call("hand_over"), "Found it.", "All done."], prices=BY_OUTPUT) as orch:
        session = await orch.start(Agent(MODEL, tools=[hand_over], max_output_tokens=5_000), max_usd="0.06")
        result = await session.run("Go.")
        [child] = await session.children()
    assert (result.text, result.cost_usd) == ("All done.", orch.provider.invoice_usd)
    assert orch.provider.requests[2].tool_results[0].text.strip() == "Found it."
    assert child.cost.microusd == orch.provider.requests[1].microusd


async def test_a_loss_through_a_sessions_gateway_closes_the_session():
    async with offline([Cut(after="nothing")]) as orch:
        session = await orch.start(Agent(MODEL), max_usd="1")
        async with session.gateway(max_usd="0.5") as gateway:
            await ask(gateway)
            assert [ceiling.id for ceiling in await gateway.ceilings()] == [gateway.id, session.id]
        assert (await session.run("Go.")).outcome == "cost_unknown"


async def test_a_program_may_point_its_own_variables_at_its_gateway(gateway, server, monkeypatch):
    for name, value in gateway.environment().items():
        if os.environ.get(name) != value:
            monkeypatch.setenv(name, value)
    assert ((await ask(gateway)).status_code, len(server.requests)) == (200, 1)


async def test_tags_come_from_the_gateway_and_from_a_header_which_cannot_replace_them():
    async with offline("Yes.") as orch, orch.gateway(max_usd="1", tags={"team": "search"}) as gateway:
        await ask(gateway, headers={"x-orchestrator-tags": "team=other, user = zoë,".encode()})
        [row] = await orch.spend(by=["tag:team", "tag:user"])
    assert row.group == {"tag:team": "search", "tag:user": "zoë"}


@pytest.mark.parametrize("how", ["leaving", "draining"])
async def test_closing_finishes_what_is_in_flight_and_turns_away_what_waits(how):
    gate = threading.Event()
    async with offline(Say("One two.", gate=gate, output_tokens=10), prices=BY_OUTPUT) as orch:
        gateway = await orch.gateway(max_usd="0.06").__aenter__()
        async with connected(gateway, raw(gateway)) as (_, first), anyio.create_task_group() as tasks:
            await first.receive_until(b"data: ", 2**16)
            waiting = raw(gateway, body(), "expect: 100-continue")
            async with connected(gateway) as (_, idle), connected(gateway, waiting[:-1]) as (stream, second):
                await second.receive_until(b"\r\n\r\n", 100)
                await stream.send(waiting[-1:])
                await gateway.cost()
                tasks.start_soon(*((gateway.__aexit__, None) if how == "leaving" else (orch.drain,)))
                assert (await rest_of(idle), (await rest_of(second))[:12]) == (b"", b"HTTP/1.1 503")
            gate.set()
            assert (await rest_of(first)).endswith(b"[DONE]\n\n\r\n0\r\n\r\n")
        assert (await gateway.cost()).usd == orch.provider.invoice_usd > 0


async def test_an_error_in_the_block_comes_out_at_once_and_the_reply_is_still_metered():
    gate = threading.Event()
    async with offline(Say("One two.", gate=gate)) as orch:
        with pytest.raises(KeyError):
            async with orch.gateway(max_usd="1") as gateway, connected(gateway, raw(gateway)) as (_, reader):
                await reader.receive_until(b"data: ", 2**16)
                raise KeyError
        gate.set()

        async def is_booked():
            return (await gateway.cost()).usd == orch.provider.invoice_usd

        await until(is_booked)


async def test_a_listener_that_raises_harms_no_request():
    async with offline("Yes.") as orch, orch.gateway(max_usd=0, on_refusal=lambda refusal: 1 / 0) as gateway:
        assert [(await ask(gateway)).status_code for _ in range(2)] == [402, 402]


@pytest.mark.parametrize(
    "options",
    [
        {"max_usd": "lots"},
        {"allowance": "team"},
        {"tags": ["a"]},
        {"max_output_tokens": 0},
        {"wait_seconds": float("nan")},
        {"on_refusal": 1},
    ],
    ids=str,
)
async def test_a_bad_setting_is_refused_before_anything_is_recorded(options):
    async with Orchestrator() as orch:
        with pytest.raises(UsageError):
            orch.gateway(**options)
        assert await orch.sessions() == []


async def test_a_gateway_says_when_it_is_not_open_or_the_provider_is_unknown():
    async with Orchestrator() as orch:
        gateway = orch.gateway()
        with pytest.raises(UsageError, match="async with"):
            gateway.base_url("openai")
        async with gateway:
            assert gateway.base_url("openai-chat") == gateway.base_url("OpenAI") == f"{gateway.url}/openai/v1"
            with pytest.raises(UsageError, match="Providers: anthropic"):
                gateway.base_url("claude")


@pytest.mark.slow
async def test_a_drain_waits_through_silence_for_a_reply_whose_client_still_waits(monkeypatch):
    monkeypatch.setattr(engine, "PATIENCE_SECONDS", 2)
    responses = {}

    async def script(request):
        await anyio.sleep(3 if request.prompt == "Patient." else 3_600)
        return "Whole."

    async def patient():
        responses["patient"] = await ask(gateway, prompt="Patient.", stream=False)

    async with offline(script) as orch, anyio.create_task_group() as tasks:
        gateway = await orch.gateway(max_usd="1").__aenter__()
        tasks.start_soon(patient)
        async with connected(gateway, raw(gateway, body(prompt="Gone.", stream=False))):
            await orch.provider.await_requests(2)
        await orch.drain()
        assert [lost.why for lost in await orch.lost(gateway.id)] == ["cancelled"]
    assert responses["patient"].json()["choices"][0]["message"]["content"] == "Whole."


async def test_a_gateway_is_listed_among_the_sessions_with_how_it_ended():
    async with offline("Yes.") as orch:
        async with orch.gateway(max_usd=0) as gateway:
            await ask(gateway)
            assert [(each.id, each.state) for each in await orch.sessions()] == [(gateway.id, "running")]
        assert [each.state for each in await orch.sessions()] == ["budget_exhausted"]
