"""Each fault that can be scripted, what it is billed, and what it does to a ceiling."""

import pytest

from actors.dispatch.endings import Lost, Rejected
from orchestrator import Agent, Retry
from orchestrator.testing import Cut, Quirks, Reject, ScriptError, ServerError, SimulatedProvider, Stall, offline
from tests.providers.simulated import ending_from
from tests.providers.wire import MODELS

pytestmark = pytest.mark.anyio
EVERY = [*MODELS.values(), "openrouter:m"]
FORGIVING = (MODELS["anthropic"], MODELS["gemini"], "openrouter:m")


async def run(script, model, **options):
    async with offline(script, **options) as orch:
        agent = Agent(model, retry=Retry(first_delay_seconds=0.001))
        return await (await orch.start(agent, max_usd="1")).run("Hi"), orch.provider


@pytest.mark.parametrize("model", EVERY)
async def test_an_overload_or_a_rate_limit_inside_a_stream_closes_no_ceiling(model):
    result, provider = await run([Reject(503, in_stream=True), Reject(429, in_stream=True), "Fine."], model)
    assert (result.text, result.cost_usd, len(provider.requests)) == ("Fine.", provider.invoice_usd, 3)


async def test_an_empty_account_inside_a_stream_costs_nothing():
    result, _ = await run([Reject(429, code="insufficient_quota", in_stream=True)], "openai:m")
    assert (result.reason, result.cost_usd) == ("no_credit", 0)


async def test_an_overflow_inside_a_stream_is_compacted():
    script = ["A word. " * 500] * 2 + [Reject(400, code="context_length_exceeded", in_stream=True), "Summary.", "Fine."]
    async with offline(script) as orch:
        session = await orch.start(Agent("openai:m"), max_usd="1")
        results = [await session.run("Go on.") for _ in range(3)]
        assert (results[-1].text, (await session.cost()).usd) == ("Fine.", orch.provider.invoice_usd)


@pytest.mark.parametrize("after", ["nothing", "opening", "output"])
@pytest.mark.parametrize("model", EVERY)
async def test_a_server_error_is_billed_unless_its_provider_says_otherwise(model, after):
    with SimulatedProvider(ServerError("Half", after=after)) as simulated:
        ending = await ending_from(simulated, model)
    assert type(ending) is (Lost if after == "output" else Rejected)
    assert (after == "output" or ending.status == 500, ending.failure.transient) == (True, True)
    assert (simulated.invoice_microusd == 0) == (model in FORGIVING and after != "output")


@pytest.mark.parametrize("after", ["nothing", "opening", "output"])
@pytest.mark.parametrize(("step", "kind"), [(Cut, "stream_cut"), (Stall, "timeout")])
async def test_a_cut_or_a_stall_is_billed_and_lost(step, kind, after):
    with SimulatedProvider(step("Half", after=after)) as simulated:
        for seconds in (0.05, 2, 60) if step is Stall else (60,):  # The first that lets the request arrive.
            ending = await ending_from(simulated, "anthropic:m", silence_seconds=seconds)
            if simulated.invoice_microusd:
                break
    assert (type(ending), ending.failure.kind, simulated.invoice_microusd > 0) == (Lost, kind, True)


@pytest.mark.parametrize("model", EVERY)
async def test_a_compressed_reply_is_read(model):
    result, provider = await run([Reject(429), "Fine."], model, quirks=Quirks(gzip=True))
    assert (result.text, result.cost_usd) == ("Fine.", provider.invoice_usd)


def test_a_wrong_fault_is_refused_where_it_is_written():
    with pytest.raises(ScriptError, match="after must be"):
        Cut(after="text")
    with pytest.raises(ScriptError, match="Keep-alives need"):
        Stall(after="nothing", keep_alive_seconds=1)
