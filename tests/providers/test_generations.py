"""The usage of a lost OpenRouter request is looked up afterwards."""

import json
import threading

import anyio
import pytest

from actors.usage import Usage
from orchestrator import Agent
from orchestrator.providers import generations, queries
from orchestrator.testing import Cut, Quirks, Say, ServerError, offline
from tests.providers.loopback import HANG_UP, chunk, head, response
from tests.providers.wire import chat_chunk, sse

pytestmark = pytest.mark.anyio
FINAL = {
    "id": "gen-1",
    "model": "maker/served",
    "finish_reason": None,
    "cancelled": True,
    "tokens_prompt": 99,
    "native_tokens_prompt": 10,
    "native_tokens_cached": 3,
    "native_tokens_completion": 25,
    "native_tokens_reasoning": 5,
    "total_cost": 0.0015,
    "upstream_inference_cost": 0.0012,
    "is_byok": False,
}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(generations, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(generations, "LONGEST_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(queries, "MAX_SECONDS", 3600)


def cut(name="gen-1", **headers):
    return [head(**headers), chunk(sse({**chat_chunk(content="Hal"), "id": name})), HANG_UP]


def listed(**changes):
    return response(json.dumps({"data": FINAL | changes}).encode())


async def test_it_is_asked_for_until_it_is_listed_and_final(server, url, ask, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "sk-or-key")
    unfinished = [
        response(b"{}", status=404),
        [HANG_UP],
        response(b"[]"),
        listed(cancelled=False, native_tokens_completion=1),
        listed(id="gen-2", native_tokens_completion=2),
        listed(native_tokens_completion=None),
        listed(native_tokens_prompt=0, native_tokens_cached=0, native_tokens_completion=0),
        listed(native_tokens_completion=-1),
        listed(total_cost=None),
        listed(model=None),
        listed(is_byok=True, upstream_inference_cost=None, total_cost=0),
    ]
    server.scripts = [cut(), *unfinished, listed()]
    found = await (await ask("openrouter:m", url)).look_up()
    assert (found.usage, found.reported_microusd) == (Usage(7, 3, 0, 0, 25, 5), 1500)
    assert (found.served_model, found.modifiers, found.failure.kind) == ("maker/served", (), "stream_cut")
    line, headers, _ = server.requests[-1]
    assert (line, headers["authorization"]) == ("GET /generation?id=gen-1", "Bearer sk-or-key")


async def test_what_changes_the_price_is_passed_on(server, ask):
    server.scripts = [cut("", x_generation_id="gen-1"), listed(is_byok=True, service_tier="flex", num_search_results=5)]
    found = await (await ask("openrouter:m")).look_up()
    assert (found.reported_microusd, found.modifiers) == (2700, ("server_tool=web_search", "service_tier=flex"))


@pytest.mark.parametrize(("status", "seconds"), [(404, 0.05), (401, 3600)])
async def test_it_gives_up_by_itself(server, ask, monkeypatch, status, seconds):
    monkeypatch.setattr(generations, "MAX_SECONDS", seconds)
    server.scripts = [cut(), response(b"{}", status=status)]
    assert await (await ask("openrouter:m")).look_up() is None


@pytest.mark.parametrize(("model", "name"), [("openai-chat:m", "gen-1"), ("openrouter:m", "gen-1\r\nx: y")])
async def test_only_openrouter_is_asked_and_only_for_a_plain_id(server, ask, model, name):
    server.scripts = [cut(name)]
    assert (await ask(model)).look_up is None


@pytest.mark.parametrize("step", [Cut("Half"), ServerError("Half", after="output"), Say("All", omit_usage=True)])
async def test_a_loss_closes_the_ceiling_and_its_usage_reopens_it(step, monkeypatch):
    may_look, find_usage = threading.Event(), generations.find_usage

    async def find_later(*arguments):
        while not may_look.is_set():
            await anyio.sleep(0.005)
        return await find_usage(*arguments)

    monkeypatch.setattr("orchestrator.providers.upstream.find_usage", find_later)
    async with offline([step, "Whole."], quirks=Quirks(generation_seconds=0.02)) as orch:
        try:
            session = await orch.start(Agent("openrouter:maker/model"), max_usd="1")
            assert (await session.run("One")).cost_usd is None
            assert (await session.run("Two")).reason == "billing_evidence_missing"
        finally:
            may_look.set()
        with anyio.fail_after(60):
            while (await session.cost()).status != "known":
                await anyio.sleep(0.01)
        assert (await session.run("Three")).text == "Whole."
        assert (await session.cost()).usd == orch.provider.invoice_usd
        assert await orch.lost(session.id) == []


async def test_a_charge_that_the_listed_counts_do_not_explain_stays_a_loss(tmp_path):
    """The endpoint counts a cache write as plain input, which is cheaper."""
    agent = Agent("openrouter:anthropic/claude-sonnet-5.6", instructions="A word. " * 2_000)
    async with offline([Cut("Half")], home=tmp_path) as orch:
        await (session := await orch.start(agent, max_usd="1")).run("One")
    assert orch.provider.requests[0].usage.cache_write_tokens
    async with offline([], home=tmp_path) as orch:
        assert [lost.why for lost in await orch.lost(session.id)] == ["stream_cut"]
