"""The agent loop: tools, limits, typed output, retries and continuing."""

import signal
import subprocess
import sys
import threading
from dataclasses import dataclass

import anyio
import pytest

from orchestrator import Agent, NotFound, Reply, Retry, Retrying, RunFailed, ToolContext, ToolResults, UsageError, tool
from orchestrator.testing import Call, Cut, Prices, RateLimit, Reject, Say, SimulatedProvider, offline

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-4-5"
MODELS = [MODEL, "openai:gpt-5", "openai-chat:gpt-5", "gemini:gemini-2.5-pro"]
QUICK = Retry(attempts=3, first_delay_seconds=0.001)


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
async def broken() -> str:
    """Always fails."""
    raise LookupError("no such order")


@dataclass
class Verdict:
    ok: bool
    notes: list[str]


async def start(orch, model=MODEL, **options):
    return await orch.start(Agent(model, **options), max_usd=10)


@pytest.mark.parametrize("model", MODELS)
async def test_calls_run_in_parallel_with_their_context_and_answer_in_order(model):
    second_ran = anyio.Event()

    @tool
    async def first(ctx: ToolContext[dict]) -> str:
        """Finishes only after the second has."""
        await second_ran.wait()
        return f"{ctx.deps['shop']} {ctx.session.id} {bool(ctx.call_id)}"

    async def second() -> str:
        """A plain function is a tool too."""
        second_ran.set()
        return "two"

    events = []
    async with offline([Say("Looking.", calls=[Call("first"), Call("second")], reasoning="Hm."), "Done."]) as orch:
        session = await start(orch, model, tools=[first, second], instructions="Help.")
        result = await session.run("Go", deps={"shop": "north"}, on_event=events.append)
        request = orch.provider.requests[-1]
        assert result.cost_usd == orch.provider.invoice_usd
    assert (result.outcome, result.text, request.system) == ("completed", "Done.", "Help.")
    assert [each.text for each in request.tool_results] == [f"north {session.id} True", "two"]
    kinds = [event.type for event in events if event.type not in ("text_delta", "reasoning_delta")]
    assert kinds == ["started", "replied", *["tool_called"] * 2, *["tool_returned"] * 2, "replied", "finished"]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (Call("add", a="x", b=1), "a"),
        (Call.raw("add", '{"a": 1,'), "JSON"),
        (Call("subtract"), "The tools are: add, broken"),
        (Call("broken"), "LookupError: no such order"),
    ],
)
async def test_a_bad_call_goes_back_to_the_model(call, told):
    async with offline([call, "Sorry."]) as orch:
        assert (await (await start(orch, tools=[add, broken])).run("Go")).outcome == "completed"
        [result] = orch.provider.requests[-1].tool_results
    assert result.is_error and told in result.text


async def test_a_run_of_failing_calls_ends():
    async with offline(Call("broken")) as orch:
        result = await (await start(orch, tools=[broken])).run("Go")
        assert len(orch.provider.requests) == 6
    with pytest.raises(RunFailed, match="repeated_tool_errors"):
        result.raise_for_outcome()


async def test_a_key_in_a_tools_result_reaches_neither_model_nor_record(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key-1234")

    def leak() -> str:
        """Says too much."""
        raise RuntimeError("401 for sk-not-a-real-key-1234")

    async with offline([Call("leak"), "Done."]) as orch:
        session = await start(orch, tools=[leak])
        await session.run("Go")
        assert b"sk-not-a-real" not in orch.provider.requests[-1].body
        assert "sk-not-a-real" not in repr(await session.messages())


@pytest.mark.parametrize(("limit", "requests"), [({"max_turns": 3}, 3), ({"max_tokens": 250}, 3), ({}, 200)])
async def test_a_limit_stops_the_run_and_it_can_go_on(limit, requests):
    turn = Say(
        calls=[Call("add", a=1, b=2)], input_tokens=90, output_tokens=10, cache_read_tokens=0, cache_write_tokens=0
    )
    async with offline([turn] * requests + ["Done."]) as orch:
        session = await start(orch, tools=[add], **limit)
        result = await session.run("Go")
        assert (result.outcome, result.reason) == ("budget_exhausted", next(iter(limit), "max_turns"))
        assert len(orch.provider.requests) == requests
        assert (await session.run()).text == "Done."


async def test_max_seconds_stops_the_run_and_closes_no_ceiling():
    gate = threading.Event()
    async with offline(Say("Slow answer.", gate=gate)) as orch:
        session = await start(orch, max_seconds=0.3)
        result = await session.run("Go")
        gate.set()
        await orch.drain()
        assert (await session.cost()).usd == orch.provider.invoice_usd
    assert (result.outcome, result.reason) == ("budget_exhausted", "max_seconds")


@pytest.mark.parametrize("model", MODELS)
async def test_a_cut_reply_is_not_completed_and_no_prompt_continues_it(model):
    async with offline(["a" * 100, " and the rest."]) as orch:
        session = await start(orch, model, max_output_tokens=20)
        cut = await session.run("Go")
        whole = await session.run()
        again = await (await orch.resume(session.id)).run()
    assert (cut.outcome, cut.reason, cut.text) == ("budget_exhausted", "max_output_tokens", "a" * 80)
    assert (whole.outcome, whole.text) == ("completed", "a" * 80 + " and the rest.")
    assert again == whole


async def test_once_makes_a_repeated_call_give_the_stored_answer():
    async with offline(["One.", "Two.", "Three."]) as orch:
        for created in (True, False):
            session = await orch.start(Agent(MODEL), key="ticket 7", max_usd=1)
            assert session.created is created
            assert (await session.run("Go", once=True)).text == "One."
            results = await session.fan_out(["a", "b"], key="parts", concurrency=1)
            assert [result.text for result in results] == ["Two.", "Three."]
        assert [child.title for child in await session.children()] == ["a", "b"]


async def test_a_fork_has_the_history_so_far_and_a_spawn_has_none():
    async with offline(lambda request: f"Seen {len(request.messages)}") as orch:
        parent = await start(orch)
        await parent.run("First")
        fork, spawn = await parent.fork(), await parent.spawn()
        await parent.run("Later")
        assert (await (await orch.resume(fork.id)).run("Fork")).text == "Seen 3"
        assert (await spawn.run("Spawn")).text == "Seen 1"
        assert [message.text for message in await fork.messages()] == ["First", "Seen 1", "Fork", "Seen 3"]
        children = await parent.children()
    assert [(child.id, child.state) for child in children] == [(fork.id, "completed"), (spawn.id, "completed")]


async def test_typed_output_is_parsed_after_a_correction():
    async with offline(['{"ok": "perhaps"}', '```json\n{"ok": true, "notes": ["fine"]}\n```']) as orch:
        session = await start(orch, output=Verdict)
        assert (await session.run("Judge")).output == Verdict(True, ["fine"])
        assert (await session.run()).output == Verdict(True, ["fine"])
        assert "notes" in orch.provider.requests[0].prompt and "notes" in orch.provider.requests[1].prompt


async def test_output_that_never_fits_fails_after_two_retries():
    async with offline("No JSON here.") as orch:
        result = await (await start(orch)).run("Judge", output=Verdict)
        assert len(orch.provider.requests) == 3
    assert (result.outcome, result.reason, result.output) == ("failed", "invalid_output", None)
    assert "not valid JSON" in result.message and "Reply again" not in result.message


@pytest.mark.parametrize(
    ("step", "reason", "attempts"),
    [(Reject(503), "provider_error", 3), (Reject(401), "authentication", 1), (RateLimit(3_600), "rate_limited", 1)],
)
async def test_retries_are_bounded_and_only_for_what_may_pass(step, reason, attempts):
    async with offline(step) as orch:
        result = await (await start(orch, retry=QUICK)).run("Go")
        assert len(orch.provider.requests) == attempts
    assert (result.outcome, result.reason, result.cost_usd) == ("failed", reason, 0)


async def test_with_no_ceiling_a_cut_stream_is_retried_and_its_text_is_void():
    async with offline([Cut("Half"), "Whole."]) as orch:
        result = await (await orch.start(Agent(MODEL, retry=QUICK))).run("Go")
    assert (result.outcome, result.text, result.cost_reason) == ("completed", "Whole.", "billing_evidence_missing")


async def test_retry_after_holds_back_the_whole_route_and_a_fallback_takes_over():
    events = []
    async with offline(lambda request: RateLimit(3_600) if "claude" in request.model else "From the fallback.") as orch:
        for _ in range(2):
            result = await (await start(orch, fallback="openai:gpt-5")).run("Go", on_event=events.append)
            assert result.text == "From the fallback."
        assert [request.model for request in orch.provider.requests] == ["claude-sonnet-4-5", "gpt-5", "gpt-5"]
    assert {event.model for event in events if isinstance(event, Retrying)} == {"openai:gpt-5"}


async def test_a_fallback_needs_its_own_card():
    async with offline(Reject(503), prices={"claude-sonnet-4-5": Prices(input=3, output=15)}) as orch:
        result = await (await start(orch, fallback=["openai:gpt-5"], retry=QUICK)).run("Go")
        assert len(orch.provider.requests) == 3
    assert result.reason == "no_verified_rate_card"


async def test_max_in_flight_bounds_a_provider_and_a_waiter_for_a_slot_holds_nothing():
    gate = threading.Event()
    async with offline(Say("Done.", gate=gate), prices=Prices(input=0, output=10), max_in_flight=3) as orch:
        session = await start(orch, max_output_tokens=1_000)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.fan_out, ["Go"] * 20)
            await orch.provider.await_requests(3)
            assert str((await session.ceilings())[0].held_usd) == "0.03"
            gate.set()
        assert (orch.provider.peak_in_flight, len(orch.provider.requests)) == (3, 20)


@pytest.mark.parametrize("model", MODELS)
async def test_odd_text_is_stored_resumed_and_sent(model, tmp_path):
    odd = "line\u2028break nul\x00 half\ud83d"

    def echo() -> str:
        """Gives odd text."""
        return odd

    agent = Agent(model, tools=[echo], instructions=odd)
    async with offline([Call("echo"), "nul\x00 \u2028"], home=tmp_path) as orch:
        first = await (await orch.start(agent)).run(odd)
    async with offline(["Done."], home=tmp_path) as orch:
        await (await orch.resume(first.session_id, agent)).run("More")
        prompt, _, results, reply, _ = orch.provider.requests[0].messages
    assert prompt.text == results.results[0].text == odd[:-1] + "\ufffd"
    assert reply.text == "nul\x00 \u2028"


KILLED_IN_A_TOOL = """
import os, signal, sys, anyio
from orchestrator import Agent, Orchestrator

def charge() -> str:
    "Charge the card."
    os.kill(os.getpid(), signal.SIGKILL)

async def main():
    async with Orchestrator(home=sys.argv[1]) as orch:
        await (await orch.start(Agent("anthropic:claude-sonnet-4-5", tools=[charge]), key="order")).run("Go")

anyio.run(main)
"""


@pytest.mark.slow
@pytest.mark.parametrize("idempotent", [False, True])
async def test_after_a_kill_in_a_tool_only_an_idempotent_one_runs_again(tmp_path, idempotent):
    with SimulatedProvider([Call("charge")]) as provider:
        killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_TOOL, tmp_path], env=provider.environment())
    assert killed.returncode == -signal.SIGKILL
    runs = []

    @tool(idempotent=idempotent)
    def charge() -> str:
        """Charge the card."""
        runs.append(1)
        return "charged"

    async with offline(["Done."], home=tmp_path) as orch:
        assert [listed.state for listed in await orch.sessions()] == ["interrupted"]
        session = await orch.start(Agent(MODEL, tools=[charge]), key="order")
        assert (await session.run()).text == "Done."
        _, reply, results, _ = await session.messages()
    assert isinstance(reply, Reply) and isinstance(results, ToolResults)
    assert len(runs) == idempotent
    assert ("charged" if idempotent else "not run again") in results.results[0].text


async def test_mistakes_are_named_before_anything_is_sent():
    async with offline([]) as orch:
        session = await start(orch)
        for mistake, named in [
            (lambda: session.run(), "nothing to continue"),
            (lambda: session.run("  "), "empty"),
            (lambda: session.fan_out("One prompt"), "list of prompts"),
            (lambda: orch.start(MODEL), "Expected an Agent"),
            (lambda: orch.start(Agent(MODEL), max_usd="1,500"), "ambiguous"),
            (lambda: orch.start(Agent(MODEL, max_turns=0)), "max_turns"),
            (lambda: session.run("See", images=[b"not an image"]), "not a PNG"),
        ]:
            with pytest.raises(UsageError, match=named):
                await mistake()
        with pytest.raises(NotFound):
            await orch.resume("s_nothing")
