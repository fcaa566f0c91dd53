"""A request's prefix stays the same, byte for byte, so that providers' caches hit."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest

from actors.messages import Prompt
from orchestrator import Agent, ModelSettings, tool
from orchestrator.testing import Call, Prices, Say, SimulatedProvider, offline
from orchestrator.testing.offline import OfflineOrchestrator
from tests.providers import sdk_types
from tests.providers.wire import body_of, encoder_for

pytestmark = pytest.mark.anyio
MODEL = "anthropic:claude-sonnet-4-5"
ROUTED = "openrouter:anthropic/claude-sonnet-5.6"
CHEAP = "anthropic:claude-haiku-4-5"
PRICES = {MODEL: Prices("3", "15", "0.30", "3.75"), CHEAP: Prices("1", "5", "0.10", "1.25")}
DOCUMENT = "abc " * 30_000
QUESTIONS = [f"What does topic{number} do?" for number in range(60)]


@tool
def look(number: int) -> str:
    """Look something up."""
    return f"Item {number} is fine."


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repo"
    folder.mkdir()
    (folder / "AGENTS.md").write_text("Be brief. " * 500)
    for number in range(60):
        (folder / f"topic{number}.py").write_text(f"def topic{number}():\n    pass\n")
    return folder


def prefix_of(request):
    """The body up to its last message's end. Breakpoints move from turn to turn, and are no part of a cache's key."""
    body = request.body.replace(b',"cache_control":{"type":"ephemeral"}', b"")
    return re.sub(rb'\],"(max_\w+|generationConfig)":[^\]]*$', b"", body)


@pytest.mark.parametrize(
    "model", [MODEL, ROUTED, "openai:gpt-5", "openai:gpt-6.2-sol", "openai-chat:gpt-5", "gemini:gemini-2.5-flash"]
)
async def test_each_request_begins_with_the_last_across_turns_a_restart_and_a_fork(model, tmp_path, repository):
    def agent():
        return Agent(model, instructions="Help.", tools=[look], workspace=repository)

    script = [Say(calls=[Call("look", number=1)], reasoning="Hm."), "One.", "Two.", "Three.", "Four.", "Five."]
    with SimulatedProvider(script) as provider:
        async with OfflineOrchestrator(provider, tmp_path / "home") as orch:
            session = await orch.start(agent())
            await session.run("Look at topic1.")
            await session.run("And topic2?")
        (repository / "AGENTS.md").write_text("Changed meanwhile.")
        async with OfflineOrchestrator(provider, tmp_path / "home") as orch:
            session = await orch.resume(session.id, agent())
            await session.run("And topic3?")
            child = await session.fork()
            await child.run("And topic4?")
            await child.fan_out(["And topic5?"])

    assert len(provider.requests) == 6
    for earlier, later in pairwise(map(prefix_of, provider.requests)):
        assert later.startswith(earlier + b",")


@pytest.mark.parametrize("model", [MODEL, ROUTED])
async def test_each_turn_reads_all_that_the_last_one_sent_even_after_many_calls(model):
    wide = Say(calls=[Call("look", number=number) for number in range(30)])
    async with offline([wide, wide, "Done.", "Yes."]) as orch:
        session = await orch.start(Agent(model, tools=[look]), max_usd="5")
        await session.run(DOCUMENT)
        await session.run("Sure?")

    for earlier, later in pairwise(request.usage for request in orch.provider.requests):
        assert later.cache_read_tokens == earlier.all_input_tokens


@pytest.mark.parametrize("instructions", ["", DOCUMENT], ids=["tools", "instructions"])
async def test_sessions_share_the_cached_head_of_a_claude_at_openrouter(instructions):
    def wordy() -> str:
        return ""

    wordy.__doc__ = DOCUMENT[:8000]
    async with offline("Yes.") as orch:
        for prompt in ("One?", "Two?"):
            await (await orch.start(Agent(ROUTED, instructions=instructions, tools=[tool(wordy)]), max_usd="5")).run(
                prompt
            )

    usage = orch.provider.requests[1].usage
    assert usage.cache_read_tokens == usage.all_input_tokens - 1


@pytest.mark.parametrize("model", ["openai:gpt-6.2-sol", "openai-chat:gpt-6.2-sol"])
def test_newer_gpts_get_instructions_first_with_a_breakpoint_and_a_key_for_them(model):
    encoder = encoder_for(model)
    first, second, other = (
        body_of(encoder, Prompt(prompt), system=system, cache=True)
        for system, prompt in [("Help.", "One?"), ("Help.", "Two?"), ("Hinder.", "One?")]
    )
    sdk_types.check(encoder.route.protocol, first)
    (part,) = (first.get("input") or first["messages"])[0]["content"]
    assert (part["text"], part["prompt_cache_breakpoint"]) == ("Help.", {"mode": "explicit"})
    assert first["prompt_cache_key"] == second["prompt_cache_key"] != other["prompt_cache_key"]
    assert "prompt_cache" not in str(body_of(encoder_for(model, cache=False), system="Help.", cache=True))


async def test_gpt_6_2_gets_no_instructions_field_which_would_follow_the_input():
    async with offline("Yes.") as orch:
        await (await orch.start(Agent("openai:gpt-6.2-sol", instructions="Help."))).run("Well?")

    body = orch.provider.requests[0].json
    assert "instructions" not in body
    assert body["input"][0] == {"role": "developer", "content": "Help."}


@pytest.mark.parametrize("model", [MODEL, ROUTED])
async def test_cache_false_sets_no_breakpoint(model):
    async with offline("Yes.") as orch:
        await (await orch.start(Agent(model, settings=ModelSettings(cache=False)))).run(DOCUMENT)

    assert b"cache_control" not in orch.provider.requests[0].body


@pytest.mark.parametrize("max_usd", [None, "10"])
@pytest.mark.parametrize("forks", ["same agent", "cheaper model", "smaller window"])
async def test_60_forks_cost_at_most_a_fifth_of_their_cold_cost(forks, max_usd, repository):
    parent = Agent(MODEL, workspace=repository)
    agent = {
        "same agent": parent,
        "cheaper model": replace(parent, model=CHEAP),
        "smaller window": replace(parent, model=CHEAP, context_window=100_000),  # so each fork is briefed anew
    }[forks]
    # An entry is readable only once its response begins, so forks that start together would all write it.
    async with offline(Say("Fine.", delay_seconds=0.1), prices=PRICES) as orch:
        session = await orch.start(parent, max_usd=max_usd)
        await session.run(DOCUMENT)
        results = await session.fan_out(QUESTIONS, agent=agent)
        cost = await session.cost()

    assert {result.outcome for result in results} == {"completed"}
    requests, prices = orch.provider.requests[1:], PRICES[agent.model]
    cold_microusd = sum(
        request.context_tokens * int(prices.input) + request.usage.output_tokens * int(prices.output)
        for request in requests
    )
    assert min(request.context_tokens for request in requests) > 30_000
    assert sum(request.microusd for request in requests) <= cold_microusd / 5
    assert sum(request.usage.cache_write_tokens > 30_000 for request in requests) == (forks != "same agent")
    assert cost.usd == orch.provider.invoice_usd
