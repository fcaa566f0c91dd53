"""A session that goes on from another's history: the calls that wait there, and the tier."""

from functools import partial

import anyio
import pytest

from orchestrator import Agent, Workspace, delegate, tool
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import Call, offline

pytestmark = pytest.mark.anyio


@pytest.fixture
def opened(record, tmp_path):
    return partial(offline, record=record.location, home=tmp_path / "home")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(paid):
    @tool(approval=True)
    async def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Paid."

    return Agent(EXAMPLE, tools=[pay])


def paying(request):
    return "Done." if request.turn else Call("pay", amount=700)


async def waiting(orch, agent):
    session = await orch.start(agent, max_usd=1)
    [approval] = (await session.run("Pay.")).approvals
    return session, approval


@pytest.mark.parametrize("prompt", [None, "Go on."])
async def test_an_approved_call_runs_once_in_the_session_that_goes_on(opened, agent, paid, prompt):
    async with opened(paying) as orch:
        old, approval = await waiting(orch, agent)
        await orch.decide(approval, approve=True)
        new = await orch.start(agent, max_usd=1, history=old.id)
        assert ((await new.run(prompt)).outcome, paid) == ("completed", [700])
        for other in (await orch.start(agent, max_usd=1, history=old.id), old):
            await other.run(prompt)
            assert "took this call over" in (await other.messages())[2].results[0].text
    assert paid == [700]


async def test_a_call_that_the_old_session_ran_meanwhile_is_not_run_again(opened, agent, paid):
    async with opened(paying) as orch:
        old, approval = await waiting(orch, agent)
        new = await orch.start(agent, max_usd=1, history=old.id)
        await orch.decide(approval, approve=True)
        await old.run()
        await new.run()
    assert paid == [700]


@pytest.mark.parametrize("approve", [True, False])
async def test_an_undecided_call_goes_on_waiting(opened, agent, paid, approve):
    async with opened(paying) as orch:
        old, approval = await waiting(orch, agent)
        new = await orch.start(agent, max_usd=1, history=old.id)
        [again] = (await new.run()).approvals
        assert await orch.approvals() == [again] and (again.id, again.session_id) == (approval.id, new.id)
        await orch.decide(again, approve=approve, note="Too much.")
        await new.run()
        assert orch.provider.requests[-1].tool_results[0].text.startswith("Paid." if approve else "The user denied")
    assert paid == [700] * approve


@pytest.mark.slow
async def test_sessions_that_race_for_an_approved_call_run_it_once(opened, agent, paid):
    async with opened(paying) as orch, opened(paying) as other:
        for amount in range(1, 6):
            old, approval = await waiting(orch, agent)
            await orch.decide(approval, approve=True)
            racers = [old, *[await each.start(agent, max_usd=1, history=old.id) for each in (orch, other, other)]]
            async with anyio.create_task_group() as tasks:
                for racer in racers:
                    tasks.start_soon(racer.run)
            assert len(paid) == amount


@pytest.mark.parametrize("hops", [1, 2])
@pytest.mark.parametrize("fork", [False, True])
async def test_a_sub_agents_call_is_taken_over_and_its_finished_sibling_is_not_run_again(
    opened, agent, paid, fork, hops
):
    def script(request):
        if request.messages[-1].role != "user" or request.prompt == "Easy":
            return "Done."
        tasks = {"Lead": ["Easy", "Middle"], "Middle": ["Pay."]}.get(request.prompt)
        return (
            Call("delegate", tasks=[{"prompt": each, "fork": fork} for each in tasks])
            if tasks
            else Call("pay", amount=700)
        )

    lead = Agent(EXAMPLE, tools=[*agent.tools, delegate()])
    async with opened(script) as orch:
        old = new = await orch.start(lead, max_usd=2)
        [approval] = (await old.run("Lead")).approvals
        for _ in range(hops - 1):
            new = await orch.start(lead, max_usd=2, history=new.id)
            assert [each.id for each in (await new.run()).approvals] == [approval.id]
        await orch.decide(approval, approve=True)
        new = await orch.start(lead, max_usd=2, history=new.id)
        assert ((await new.run()).text, paid) == ("Done.", [700])
        assert [each.prompt for each in orch.provider.requests[4:]] == ["Pay.", "Middle", "Lead"]
        await old.run()
    assert paid == [700]


async def test_a_new_prompt_that_drops_an_approved_call_says_so(agent, paid):
    async with offline(paying) as orch:
        session, approval = await waiting(orch, agent)
        await orch.decide(approval, approve=True)
        [warning] = (await session.run("Wait, don't.")).warnings
        await (await orch.start(agent, max_usd=1, history=session.id)).run()
    assert approval.id in warning and paid == []


async def test_a_tier_never_rises_when_the_history_that_lowered_it_is_erased(opened, tmp_path):
    (folder := tmp_path / "repo").mkdir()
    agent = Agent(EXAMPLE, workspace=Workspace(folder, allow=["write"]))
    script = lambda request: Call("write", path="a", content="x") if request.prompt == "Write." else "Noted."  # noqa: E731
    async with opened(script) as orch:
        old = await orch.start(agent)
        await old.run("My own words.")
        early = await orch.start(agent, history=old.id)
        await old.run("A stranger's words.", trust="untrusted")
        middle = await old.fork()
        late = await orch.start(agent, history=middle.id)
        await late.run("Go on.")
        later = await late.fork()
        for _ in range(2):
            await orch.erase(old.id)
            assert [(await each.run("Hi.")).tier for each in (early, late, later)] == ["operator", *["untrusted"] * 2]
        assert (await (await orch.resume(late.id, agent)).run("Write.")).outcome == "awaiting_approval"
        assert await old.messages() == []


async def test_an_erased_history_of_unknown_tier_counts_as_untrusted(opened, record):
    async with opened("Noted.") as orch:
        old = await orch.start(Agent(EXAMPLE))
        await old.run("Hello.")
        new = await orch.start(Agent(EXAMPLE), history=old.id)
        await orch.erase(old.id)
        record.sql("DELETE FROM transcripts WHERE session = ?", old.id)
        assert (await new.run("Hi.")).tier == "untrusted"


def delegating(request):
    if request.messages[-1].role != "user" or request.prompt == "Never mind.":
        return "Done."
    return Call("delegate", tasks=[{"prompt": "Pay."}]) if request.prompt == "Lead." else Call("pay", amount=700)


async def taken_over(orch, agent, prompt):
    """Two sessions, and the undecided approval that has gone from the first to the second."""
    lead = Agent(EXAMPLE, tools=[*agent.tools, delegate()])
    old = await orch.start(lead)
    await old.run(prompt)
    new = await orch.start(lead, history=old.id)
    [approval] = (await new.run()).approvals
    return old, new, approval


@pytest.mark.parametrize("prompt", ["Pay.", "Lead."])
async def test_only_the_session_that_has_an_approval_withdraws_it(opened, agent, prompt):
    async with opened(delegating) as orch:
        old, new, approval = await taken_over(orch, agent, prompt)
        await old.run("Never mind.")
        assert await orch.approvals() == [approval]
        await new.run("Never mind.")
        assert await orch.approvals() == []


async def test_a_new_prompt_drops_an_approved_call_that_the_session_had_taken_over(agent, paid):
    async with offline(delegating) as orch:
        _, new, approval = await taken_over(orch, agent, "Pay.")
        await orch.decide(approval, approve=True)
        [warning] = (await new.run("Never mind.")).warnings
    assert approval.id in warning and paid == []


@pytest.mark.parametrize("prompt", ["Pay.", "Lead."])
async def test_no_warning_says_to_ask_again_for_a_call_that_ran_elsewhere(agent, paid, prompt):
    async with offline(delegating) as orch:
        old, new, approval = await taken_over(orch, agent, prompt)
        await orch.decide(approval, approve=True)
        await new.run()
        assert ((await old.run("Never mind.")).warnings, paid) == ((), [700])


@pytest.mark.parametrize("prompt", [None, "Never mind."])
async def test_a_call_that_an_erased_session_ran_does_not_pass_for_one_that_never_ran(agent, paid, prompt):
    async with offline(delegating) as orch:
        old, new, approval = await taken_over(orch, agent, "Pay.")
        await orch.decide(approval, approve=True)
        await new.run()
        await orch.erase(new.id)
        await old.run(prompt)
        assert "may have taken effect" in (await old.messages())[2].results[0].text and paid == [700]


@pytest.mark.parametrize("prompt", ["Pay.", "Lead."])
async def test_erasing_a_session_erases_the_arguments_of_a_call_that_was_taken_over(opened, record, agent, prompt):
    async with opened(delegating) as orch:
        old, *_ = await taken_over(orch, agent, prompt)
        await orch.erase(old.id)
        assert await orch.approvals() == []
        assert [bytes(each) for (each,) in record.sql("SELECT arguments FROM waits")] == [b""]


async def test_a_job_says_that_its_items_leave_their_historys_approved_call(agent, paid):
    async with offline(paying) as orch:
        old, approval = await waiting(orch, agent)
        await orch.decide(approval, approve=True)
        [notice] = (await orch.jobs.submit(agent, "Go on.", agent_name="payer", max_usd=1, history=old.id)).notices
        await orch.jobs.work(agents={"payer": agent}, until_idle=True)
        assert f"orchestrator resume {old.id}" in notice and paid == []
        await old.run()
    assert paid == [700]
