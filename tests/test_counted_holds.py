"""When money is short, the provider's own count bounds a request's input. And a stop says what was missing."""

import threading
from decimal import Decimal

import anyio
import pytest

from orchestrator import Agent, CapLowered, Waiting, tool
from orchestrator.running.delegate import delegate
from orchestrator.testing import Call, Cut, Quirks, RateLimit, Say, offline
from tests.test_ceiling import MODEL, OUTPUT_ONLY, QUICK, outcomes, prompts

pytestmark = pytest.mark.anyio

COUNTING = [MODEL, "openai:gpt-5", "gemini:gemini-2.5-pro"]
PAGE = "Some words on a page. " * 2_640  # 58 KB, and 14,520 tokens.


@tool
async def read_page(number: int) -> str:
    """Read a page."""
    return PAGE


@pytest.mark.parametrize("model", COUNTING)
async def test_a_request_that_its_bytes_would_refuse_is_sent_by_its_count(model):
    async with offline("Done.") as orch:
        result = await (await orch.start(Agent(model), max_usd="0.40")).run(PAGE * 2)
        [sent], [counted] = orch.provider.requests, orch.provider.count_requests
    assert (result.outcome, sent.max_output_tokens, counted.prompt) == ("completed", 8_192, sent.prompt)
    assert result.cost_usd == orch.provider.invoice_usd < Decimal("0.12")


@pytest.mark.parametrize("max_usd", [None, 50])
async def test_nothing_is_counted_while_there_is_room(max_usd):
    async with offline("Done.") as orch:
        await (await orch.start(Agent(MODEL), max_usd=max_usd)).fan_out([PAGE + each for each in prompts(8)])
        assert not orch.provider.count_requests


async def test_a_ceiling_that_no_count_could_help_shows_the_provider_nothing():
    async with offline(Cut("Do")) as orch:
        for max_usd in (0, "0.003"):  # The second is below the lowest output cap alone.
            assert (await (await orch.start(Agent(MODEL), max_usd=max_usd)).run(PAGE)).reason == "max_usd"
        closed = await orch.start(Agent(MODEL), max_usd="0.20")
        await closed.run("Hi")
        assert (await closed.run(PAGE * 2)).reason == "billing_evidence_missing"
        assert not orch.provider.count_requests


async def test_a_sub_agent_reads_two_pages_and_finishes():
    def script(request):
        if request.first_prompt == "Research":
            return "Told." if request.turn else Call("delegate", tasks=[{"prompt": "Read", "max_usd": 0.25}])
        return "Both read." if request.turn else Say(calls=[Call("read_page", number=n) for n in (1, 2)])

    async with offline(script) as orch:
        await (await orch.start(Agent(MODEL, tools=[read_page, delegate()]), max_usd=5)).run("Research")
        [reading] = [each for each in orch.provider.requests if len(each.tool_results) == 2]
        assert [each.text for each in reading.tool_results] == [PAGE, PAGE]
        assert orch.provider.requests[-1].tool_results[0].text == "Task 1: completed\nBoth read."


@pytest.mark.parametrize("counts", ["absent", "failing", lambda request: 0, lambda request: 10**9])
async def test_with_no_usable_count_the_bytes_stay_the_bound(counts):
    async with offline("Done.", quirks=Quirks(counts=counts)) as orch:
        lowered = []
        session = await orch.start(Agent(MODEL), max_usd="0.30")
        fits = await session.run(PAGE, on_event=lambda event: isinstance(event, CapLowered) and lowered.append(event))
        too_large = await (await orch.start(Agent(MODEL), max_usd="0.30")).run(PAGE * 2)
        assert orch.provider.count_requests
    assert (fits.outcome, len(lowered), too_large.reason) == ("completed", 1, "max_usd")


async def test_requests_that_would_wait_go_together_once_they_are_counted():
    gate = threading.Event()
    async with offline(Say("Done.", gate=gate)) as orch, anyio.create_task_group() as tasks:
        root = await orch.start(Agent(MODEL, max_output_tokens=300), max_usd="0.60")  # Two holds, by their bytes.
        fan_out = tasks.start_soon(root.fan_out, [each + PAGE for each in prompts(4)])
        try:
            with anyio.fail_after(30):
                await orch.provider.await_requests(4)
        finally:
            gate.set()
    assert outcomes(fan_out.return_value) == {("completed", None): 4}
    assert len(orch.provider.count_requests) == 2


async def test_a_waiter_goes_when_there_is_room_although_its_count_has_stalled():
    gate, waiting = threading.Event(), []

    def hear(event):
        if isinstance(event, Waiting):
            waiting.append(event)
            gate.set()

    async with offline(Say("Done.", gate=gate), quirks=Quirks(counts="stalled")) as orch:
        root = await orch.start(Agent(MODEL, max_output_tokens=300), max_usd="0.40")
        results = await root.fan_out([each + PAGE for each in prompts(2)], on_event=hear)
    assert (outcomes(results), len(waiting)) == ({("completed", None): 2}, 1)


async def test_a_retry_is_not_counted_again():
    async with offline([RateLimit(0), "Done."]) as orch:
        result = await (await orch.start(Agent(MODEL, retry=QUICK), max_usd="0.40")).run(PAGE * 2)
        assert (result.outcome, len(orch.provider.count_requests)) == ("completed", 1)


async def test_a_count_is_never_taken_for_usage():
    async with offline(Say("Done.", omit_usage=True)) as orch:
        result = await (await orch.start(Agent(MODEL), max_usd="0.40")).run(PAGE * 2)
        assert orch.provider.count_requests
    assert (result.cost_usd, result.known_usd, result.usage.total_tokens) == (None, 0, 0)
    assert orch.provider.invoice_usd <= result.upper_bound_usd <= Decimal("0.40")


@pytest.mark.parametrize(
    ("max_usd", "words"),
    [
        ("0.002", "needed up to $0.08192, or $0.00256 with the lowest output cap, and $0.002 was left"),
        ("0.01", "needed up to $0.08192, and $0.01 was left"),
    ],
    ids=["refused", "cut by a lowered cap"],
)
async def test_a_stop_says_what_the_request_needed_and_what_was_left(max_usd, words):
    async with offline(Say("Long.", output_tokens=5_000), prices=OUTPUT_ONLY) as orch:
        result = await (await orch.start(Agent(MODEL), max_usd=max_usd)).run("Hi")
    assert result.reason == "max_usd" and words in result.message
