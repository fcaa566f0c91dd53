"""Fan-outs that are repeated, and what their children share."""

import threading
from dataclasses import dataclass
from functools import partial

import anyio
import pytest

from actors.budget.cycle import CycleRunner
from actors.context.compaction import NOTICE, SUMMARISER
from orchestrator import Agent, Compacted, Finished, Passage, Section, UsageError, delegate
from orchestrator.testing import Call, Say, offline

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-4-5"
SMALL = Agent("anthropic:claude-haiku-4-5", context_window=8_000)
LONG = "the quick brown fox. " * 700


def echo(request):
    return "A summary." if request.system == SUMMARISER else f"Re: {request.prompt[-3:]}"


def summaries(orch):
    return sum(request.system == SUMMARISER for request in orch.provider.requests)


async def long_session(orch, agent=None):
    session = await orch.start(agent or Agent(MODEL), max_usd=5)
    for _ in range(2):
        await session.run(LONG)
    return session


async def test_a_repeated_key_never_gives_one_prompt_the_answer_to_another():
    async with offline(echo) as orch:
        session = await orch.start(Agent(MODEL), max_usd=1)
        await session.fan_out(["one", "two", "two"], key="k")
        results = await session.fan_out(["new", "two", "one", "two"], key="k")
        assert [result.text for result in results] == ["Re: new", "Re: two", "Re: one", "Re: two"]
        assert len({result.session_id for result in results}) == len(orch.provider.requests) == 4


async def test_forks_of_a_history_that_is_too_long_for_them_share_one_summary():
    async with offline(echo) as orch:
        alone = await (await long_session(orch)).fork(agent=SMALL)
        await alone.run("one")
        for_one = summaries(orch)
        session, events = await long_session(orch), []
        prompts = ["one", "two", "six", "ten"]
        results = await session.fan_out(prompts, agent=SMALL, key="k", on_event=events.append)
        assert [result.text for result in results] == [f"Re: {prompt}" for prompt in prompts]
        assert 0 < summaries(orch) - for_one <= for_one
        assert all(NOTICE in request.first_prompt for request in orch.provider.requests[-4:])
        ids = sorted(result.session_id for result in results)
        for kind in (Compacted, Finished):
            assert sorted(event.session_id for event in events if isinstance(event, kind)) == ids
        assert not any(source.name == "compaction" for source in (await session.context()).sources)

        sent = len(orch.provider.requests)
        assert await session.fan_out(prompts, agent=SMALL, key="k") == results
        assert len(orch.provider.requests) == sent
        child = await orch.resume(results[0].session_id, SMALL)
        assert [message.text for message in await child.messages()][::2] == [LONG, LONG, "one"]
        assert (await child.run("end")).text == "Re: end" and len(orch.provider.requests) == sent + 1
        assert (await session.cost()).usd + (await alone.cost()).usd < orch.provider.invoice_usd


async def test_a_repeated_fan_out_buys_no_summary_for_children_that_have_finished():
    async with offline(echo) as orch:
        session = await orch.start(Agent(MODEL), max_usd=5)
        for _ in range(3):
            await session.fan_out(["one", "two"], agent=SMALL, key="k")
            await session.run(LONG)
        assert summaries(orch) == 0


async def test_forked_sub_agents_share_a_summary_while_their_parents_call_is_open():
    tasks = [{"prompt": prompt, "fork": True} for prompt in ("one", "two", "six")]

    def script(request):
        if request.prompt == "Lead" and request.turn == 2:
            return Say(LONG, calls=[Call("delegate", tasks=tasks)])
        return echo(request)

    async with offline(script, window_tokens=16_000) as orch:
        session = await long_session(orch, Agent(MODEL, tools=[delegate()]))
        assert (await session.run("Lead")).outcome == "completed"
        assert (await session.messages())[-2].results[0].text.count("completed\nRe: ") == 3
        assert summaries(orch) == 2  # One for the sub-agents, and then the parent's own.


@pytest.mark.parametrize("parent_ran", [True, False])
async def test_forks_with_other_sources_share_one_briefing_and_one_cache_write(parent_ran):
    loads = []

    class Wiki:
        name, max_bytes, max_entries = "wiki", 50_000, 1

        async def load(self, query):
            loads.append(query.prompt)
            return Section(self.name, "Wiki", (Passage("page", LONG, "workspace"),))

    async with offline(lambda request: Say("Done.", delay_seconds=0.02)) as orch:
        session = await orch.start(Agent(MODEL), max_usd=5)
        if parent_ran:
            await session.run("Plan")
        await session.fan_out(["one", "two", "six"], agent=Agent(MODEL, sources=[Wiki()]))
        assert loads == ["Plan" if parent_ran else "one\ntwo\nsix"]
        assert [request.usage.cache_read_tokens > 3_000 for request in orch.provider.requests[-3:]] == [
            False,
            True,
            True,
        ]


async def test_an_answer_that_trips_its_types_own_check_stops_no_sibling():
    @dataclass
    class Grade:
        level: str

        def __post_init__(self):
            self.points = {"high": 3}[self.level]

    async with offline(lambda request: f'{{"level": "{request.first_prompt.split()[0]}"}}') as orch:
        good, bad = await (await orch.start(Agent(MODEL))).fan_out(["high", "huge"], output=Grade)
    assert (good.output.points, bad.reason) == (3, "invalid_output") and "KeyError" in bad.message


async def test_an_async_listener_is_refused_since_nothing_would_await_it():
    async def listen(event): ...

    async with offline([]) as orch:
        session = await orch.start(Agent(MODEL))
        for work in (session.run("Hi", on_event=listen), session.fan_out(["Hi"], on_event=listen)):
            with pytest.raises(UsageError, match="stream"):
                await work


async def test_a_cancelled_fan_out_stops_many_children_at_a_time_and_sends_no_more(monkeypatch):
    gate, commits = threading.Event(), []
    work = CycleRunner.work
    monkeypatch.setattr(CycleRunner, "work", lambda *arguments: commits.append(work(*arguments)))
    async with offline(Say("Slow.", gate=gate)) as orch:
        session = await orch.start(Agent(MODEL), max_usd=5)
        async with anyio.create_task_group() as tasks:
            fan_out = tasks.start_soon(partial(session.fan_out, ["Go"] * 1_000, concurrency=1))
            await orch.provider.await_requests(1)
            await session.cancel()
        gate.set()
        assert [result.outcome for result in fan_out.return_value] == ["cancelled"] * 1_000
    assert len(orch.provider.requests) == 1
    assert len(commits) < 500  # One at a time, each would take two or more.
