"""A tool loop that is about to spend its own ceiling answers with what it has."""

from dataclasses import dataclass
from decimal import Decimal

import pytest

from orchestrator import Agent, Finished, ModelSettings, TextDelta, UsageError, delegate, tool
from orchestrator.testing import Call, Cut, Prices, Quirks, Reject, Say, offline
from tests.test_ceiling import MODEL, MODELS

pytestmark = pytest.mark.anyio

NO_CACHE = Prices(input=3, output=15)


@dataclass
class Findings:
    pages: int


def reader(page_bytes=lambda number: 4_000):
    read = []

    @tool
    async def read_page() -> str:
        """Read the next page."""
        read.append(len(read))
        return "word " * (page_bytes(len(read)) // 5)

    return read_page, read


def is_asked_to_answer(request):
    return "call no tools" in request.messages[-1].text


def reads_for_ever(request):
    pages = sum(len(message.results) for message in request.messages)
    return f'{{"pages": {pages}}}' if is_asked_to_answer(request) else Say(calls=[Call("read_page")])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("prices", [{}, {"prices": NO_CACHE}], ids=["cached", "not cached"])
async def test_the_last_affordable_request_gets_an_answer(model, prices):
    read_page, read = reader()
    async with offline(reads_for_ever, **prices) as orch:
        silent = await (await orch.start(Agent(model, tools=[read_page]), max_usd="0.30")).run("Read.")
        turns_without, before = len(orch.provider.requests), orch.provider.invoice_usd
        read.clear()
        agent = Agent(model, tools=[read_page], output=Findings, wrap_up=True)
        result = await (await orch.start(agent, max_usd="0.30")).run("Read on.")
        requests = orch.provider.requests[turns_without:]
        assert result.cost_usd == orch.provider.invoice_usd - before <= Decimal("0.30")
    assert (silent.reason, silent.text) == ("max_usd", "")
    assert (result.outcome, result.reason, result.stopped_by) == ("budget_exhausted", "max_usd", result.session_id)
    assert result.output == Findings(len(read)) and "answered with what it had" in result.message
    assert [is_asked_to_answer(each) for each in requests] == [False] * len(read) + [True]
    assert len(requests) >= turns_without * 0.8 - 1


async def test_no_tool_runs_even_if_the_model_calls_one():
    read_page, read = reader()
    async with offline(Say("So far, little.", calls=[Call("read_page")])) as orch:
        session = await orch.start(Agent(MODEL, tools=[read_page], output=Findings, wrap_up=True), max_usd="0.10")
        result = await session.run("Read.")
        assert len(read) == len(orch.provider.requests) - 1
    assert (result.reason, result.text, result.output) == ("max_usd", "So far, little.", None)


async def test_a_reply_with_only_a_call_is_not_called_an_answer():
    async with offline(Call("read_page")) as orch:
        result = await (await orch.start(Agent(MODEL, tools=[reader()[0]], wrap_up=True), max_usd="0.10")).run("Read.")
    assert (result.reason, result.text) == ("max_usd", "") and "gave no answer" in result.message


async def test_a_summary_that_cannot_be_paid_for_gives_way_to_the_answer():
    async with offline(reads_for_ever, window_tokens=32_000, quirks=Quirks(counts="absent")) as orch:
        agent = Agent(MODEL, tools=[reader(lambda number: 16_000)[0]], wrap_up=True)
        result = await (await orch.start(agent, max_usd="0.28")).run("Read.")
    assert result.reason == "max_usd" and result.text.startswith('{"pages": ')


async def test_results_are_shortened_to_leave_the_answer_room_in_the_window():
    def script(request):
        if is_asked_to_answer(request):
            return Say("So far.", reasoning="Hm. " * 2_000)
        return Say(calls=[Call("read_page")], reasoning="Hm. " * 2_000) if request.tools else "Some pages were read."

    async with offline(script, window_tokens=16_000) as orch:
        agent = Agent(MODEL, tools=[reader(lambda number: 60_000)[0]], wrap_up=True)
        assert (await (await orch.start(agent, max_usd="0.30")).run("Read.")).text == "So far."


async def test_a_last_request_that_overflows_the_window_is_compacted_like_any_other():
    refusals = [Reject(400, "prompt is too long: 200001 tokens > 200000 maximum")]

    def script(request):
        if not request.tools:
            return "Some pages were read."
        return refusals.pop() if refusals and is_asked_to_answer(request) else reads_for_ever(request)

    async with offline(script) as orch:
        result = await (await orch.start(Agent(MODEL, tools=[reader()[0]], wrap_up=True), max_usd="0.20")).run("Read.")
    assert (result.outcome, refusals) == ("budget_exhausted", [])


@pytest.mark.parametrize("max_usd", ["0.60", "0.80"])
async def test_it_allows_for_the_cache_that_a_lowered_thinking_budget_loses(max_usd):
    agent = Agent(
        MODEL,
        tools=[reader(lambda number: 12_000)[0]],
        settings=ModelSettings(thinking_tokens=8_000),
        wrap_up=True,
    )
    async with offline(reads_for_ever) as orch:
        result = await (await orch.start(agent, max_usd=max_usd)).run("Read.")
    assert result.text.startswith('{"pages": ')


@pytest.mark.parametrize("max_usd", ["0.18", "0.20"])
async def test_it_allows_for_what_many_calls_and_thinking_add_to_the_last_request(max_usd):
    def script(request):
        calls = [Call("read_page")] * 16
        return "So far." if is_asked_to_answer(request) else Say(calls=calls, reasoning="Hm. " * 500)

    async with offline(script, quirks=Quirks(counts="absent")) as orch:
        agent = Agent(MODEL, tools=[reader(lambda number: 300)[0]], max_output_tokens=700, wrap_up=True)
        assert (await (await orch.start(agent, max_usd=max_usd)).run("Read.")).text == "So far."


@pytest.mark.parametrize("counts", ["exact", "absent"])
async def test_a_result_too_large_to_pay_for_is_shortened_for_the_answer_and_kept_whole(counts):
    read_page, _ = reader(lambda number: 60_000 if number == 2 else 100)
    async with offline(reads_for_ever, quirks=Quirks(counts=counts)) as orch:
        session = await orch.start(Agent(MODEL, tools=[read_page], wrap_up=True), max_usd="0.05")
        result = await session.run("Read.")
        sent = [result.text for message in orch.provider.requests[-1].messages for result in message.results]
        assert 1_000 < len(sent[-1]) < 40_000
        assert len((await session.messages())[-3].results[0].text) == 60_000
    assert result.text == '{"pages": 2}'


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("prompt", [None, "Now finish."])
async def test_it_is_paid_for_once_and_the_session_goes_on_under_a_new_ceiling(model, prompt, tmp_path):
    read_page, read = reader()
    agent = Agent(model, tools=[read_page], output=Findings, wrap_up=True)
    async with offline(reads_for_ever, home=tmp_path) as orch:
        first = await (await orch.start(agent, max_usd="0.08")).run("Read.")
    async with offline([Call("read_page"), '{"pages": 99}'], home=tmp_path) as orch:
        again = await (await orch.resume(first.session_id, agent)).run()
        assert (again.reason, again.output, orch.provider.requests) == ("max_usd", first.output, [])
        pages = len(read)
        last = await (await orch.start(agent, history=first.session_id, max_usd=5)).run(prompt)
        assert (prompt or "new budget") in orch.provider.requests[0].prompt
    assert (last.outcome, last.output, len(read)) == ("completed", Findings(99), pages + 1)


async def test_an_agent_that_finishes_in_time_is_not_told_to():
    read_page, _ = reader()
    async with offline([Call("read_page"), Call("read_page"), "All read."]) as orch:
        result = await (await orch.start(Agent(MODEL, tools=[read_page], wrap_up=True), max_usd="0.06")).run("Read.")
        assert not any(map(is_asked_to_answer, orch.provider.requests))
    assert result.outcome == "completed"


async def test_a_ceiling_that_others_share_is_not_the_loops_own():
    read_page, _ = reader()
    async with offline(reads_for_ever) as orch:
        root = await orch.start(Agent(MODEL, tools=[read_page], wrap_up=True), max_usd="0.08")
        assert (await (await root.fork()).run("Read.")).stopped_by == root.id
        assert not any(map(is_asked_to_answer, orch.provider.requests))


async def test_the_answer_is_streamed_and_a_lost_one_closes_the_ceiling():
    read_page, _ = reader()
    script = lambda request: Cut("So f") if is_asked_to_answer(request) else Call("read_page")  # noqa: E731
    async with offline(script) as orch:
        session = await orch.start(Agent(MODEL, tools=[read_page], wrap_up=True), max_usd="0.08")
        async with session.stream("Read.") as stream:
            events = [event async for event in stream if isinstance(event, TextDelta | Finished)]
    assert "".join(each.text for each in events[:-1]) == events[-1].result.text == "So f"
    assert events[-1].result.outcome == "cost_unknown"


@pytest.mark.parametrize(("options", "told"), [({}, '{"pages": '), ({"wrap_up": False}, "")])
async def test_sub_agents_have_a_last_word_by_default(options, told):
    def script(request):
        if request.first_prompt == "Lead.":
            return "Done." if request.turn else Call("delegate", tasks=[{"prompt": "Read."}])
        return reads_for_ever(request)

    async with offline(script) as orch:
        agent = Agent(MODEL, tools=[reader()[0], delegate(max_usd_each="0.08", **options)])
        assert (await (await orch.start(agent, max_usd=5)).run("Lead.")).outcome == "completed"
        heading, _, text = orch.provider.requests[-1].tool_results[0].text.partition("\n")
    assert "budget_exhausted" in heading and text[:10] == told


def test_wrap_up_must_be_true_or_false():
    with pytest.raises(UsageError, match="wrap_up must be True or False"):
        Agent(MODEL, wrap_up="no")
