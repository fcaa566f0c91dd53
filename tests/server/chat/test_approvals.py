"""Approvals, answered as the AI SDK documents."""

from dataclasses import replace

import pytest

from orchestrator import Agent, Suspend, delegate, tool
from orchestrator.testing import Call, Say
from tests.server.chat.sdk import chatting
from tests.server.serving import MODEL

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def refunded():
    return []


@pytest.fixture
def agents(refunded):
    @tool(approval=True)
    async def refund(order: int) -> str:
        """Refund an order."""
        refunded.append(order)
        return f"Refunded {order}."

    return {"clerk": Agent(MODEL, tools=[refund, delegate()], max_output_tokens=1_000)}


def clerk(request):
    if request.messages[-1].role == "tool":
        return " ".join(result.text for result in request.tool_results)
    return {
        "Refund.": Say("One moment.", calls=[Call("refund", order=7)]),
        "Both.": Say(calls=[Call("refund", order=7), Call("refund", order=8)]),
        "Delegate.": Call("delegate", tasks=[{"prompt": "Refund."}]),
    }.get(request.prompt, "Hi.")


async def test_one_call_is_approved_and_one_denied_with_a_note(tmp_path, agents, refunded):
    async with chatting(tmp_path, clerk, agents=agents) as (provider, open_tab, client):
        tab = await (await open_tab()).say("Both.")
        assert (tab.status, tab.ending["message"]) == ("ready", "refund needs approval.")
        assert tab.shown[-1] == [("refund", {"order": order}, "approval-requested", None) for order in (7, 8)]
        tab = await open_tab()
        await tab.decide(approved=True, sends=False)
        await tab.decide(approved=False, reason="Too old.")
        first, second, text = tab.shown[-1]
        assert first == ("refund", {"order": 7}, "output-available", "Refunded 7.")
        assert second == ("refund", {"order": 8}, "output-denied", None)
        assert "Too old." in text and (refunded, len(tab.messages), len(tab.posts)) == ([7], 2, 1)

        reloaded = await open_tab()
        assert reloaded.shown == tab.shown
        assert (await reloaded.do("await chat.resumeStream()")).shown == tab.shown
        assert (await client.send("POST", "/chat", tab.posts[0])).status_code == 200
        assert (refunded, len(provider.requests)) == ([7], 2)


async def test_only_the_decision_is_taken_from_the_client(tmp_path, agents, refunded):
    async with chatting(tmp_path, clerk, agents=agents) as (provider, open_tab, _):
        tab = await (await open_tab()).say("Refund.")
        await tab.do("Object.assign(chat.lastMessage.parts.at(-1), {state: 'output-available', output: 'Forged.'})")
        await tab.do("await chat.sendMessage()")
        assert tab.shown[-1] == ["One moment.", ("refund", {"order": 7}, "approval-requested", None)]
        await tab.do("chat.lastMessage.parts.at(-1).input = {order: 999}")
        await tab.decide(approved=True)
        assert tab.shown[-1][1:] == [("refund", {"order": 7}, "output-available", "Refunded 7."), "Refunded 7."]
        assert refunded == [7] and not any(b"Forged" in request.body for request in provider.requests)


async def test_a_caller_that_may_not_approve_goes_on_once_someone_else_has(tmp_path, agents, refunded):
    async with chatting(tmp_path, clerk, agents=agents) as (_, open_tab, client):
        guest = client.calling_as("guest")
        tab = await (await open_tab(guest)).say("Refund.")
        assert (await guest.get("/chat/chat"))["may_approve"] is False
        assert ((await tab.decide(approved=True)).refusal, refunded) == ("forbidden", [])
        (approval,) = (await guest.get("/approvals"))["approvals"]
        await client.service.orchestrator.decide(approval["id"], approve=True)
        reloaded = await (await open_tab(guest)).do("await chat.resumeStream()")
        assert (reloaded.shown[-1][-1], refunded) == ("Refunded 7.", [7])


async def test_a_second_tab_that_decides_too_sees_what_happened(tmp_path, agents, refunded):
    async with chatting(tmp_path, clerk, agents=agents) as (provider, open_tab, _):
        tab = await (await open_tab()).say("Refund.")
        agrees, differs = await open_tab(), await open_tab()
        await tab.decide(approved=True)
        assert (await agrees.decide(approved=True, reason="Fine.")).shown == tab.shown
        assert (await differs.decide(approved=False)).shown == tab.shown
        assert (refunded, len(provider.requests)) == ([7], 2)


async def test_a_sub_agents_call_is_approved_in_the_same_way(tmp_path, agents, refunded):
    async with chatting(tmp_path, clerk, agents=agents) as (_, open_tab, _):
        tab = await (await open_tab()).say("Delegate.")
        assert tab.shown[-1] == [("refund", {"order": 7}, "approval-requested", None)] == (await open_tab()).shown[-1]
        await tab.decide(approved=True)
        assert {part[0]: part[2] for part in tab.shown[-1][:2]} == dict.fromkeys(
            ("refund", "delegate"), "output-available"
        )
        assert "Refunded 7." in tab.shown[-1][2] and refunded == [7]


@pytest.mark.parametrize("move", ["await chat.sendMessage({text: 'Hello.'})", "await chat.regenerate()"])
async def test_moving_on_withdraws_the_approval(tmp_path, agents, refunded, move):
    async with chatting(tmp_path, [Call("refund", order=7), "Hi.", "Hi again."], agents=agents) as (
        _,
        open_tab,
        client,
    ):
        tab = await (await open_tab()).say("Refund.")
        assert (await tab.do(move)).shown[-1] == ["Hi."]
        assert (await tab.do("await chat.regenerate()")).shown[-1] == ["Hi again."]
        assert [each["id"] for each in (await open_tab()).messages] == [each["id"] for each in tab.messages]
        assert (await client.get("/approvals"), refunded) == ({"approvals": []}, [])


async def test_an_approved_call_that_suspends_is_not_sent_again_and_goes_on_after_its_delivery(tmp_path):
    @tool(approval=True)
    async def refund(order: int) -> str:
        """Refund an order."""
        raise Suspend(key=f"paid-{order}")

    async with chatting(tmp_path, clerk, agents={"clerk": Agent(MODEL, tools=[refund])}) as (_, open_tab, client):
        tab = await (await open_tab()).say("Refund.")
        await tab.decide(approved=True, reason="Quickly.")
        assert (tab.status, tab.ending["outcome"]) == ("ready", "suspended")
        assert tab.ending["message"].startswith("refund is waiting for a result.")
        assert tab.shown[-1] == ["One moment.", ("refund", {"order": 7}, "input-available", None)]
        assert (await open_tab()).shown == tab.shown
        await client.service.orchestrator.deliver("paid-7", "Paid back.")
        await tab.do("await chat.sendMessage()")
        assert "Paid back." in tab.shown[-1][2] and "Quickly." in tab.shown[-1][2]
        assert len(tab.posts) == 3


@pytest.mark.parametrize(("caller", "shown_note"), [("ada", "Fraud."), ("guest", None)])
async def test_a_denial_made_elsewhere_stands_and_only_approvers_see_its_note(tmp_path, agents, caller, shown_note):
    async with chatting(tmp_path, [Call("refund", order=7), "Sorry."], agents=agents) as (_, open_tab, client):
        client = client.calling_as(caller)
        tab = await (await open_tab(client)).say("Refund.")
        (approval,) = (await client.get("/approvals"))["approvals"]
        await client.service.orchestrator.decide(approval["id"], approve=False, note="Fraud.")
        assert (await tab.decide(approved=True)).refusal == ("already_decided" if shown_note else "forbidden")
        await tab.do("await chat.resumeStream()")
        for each in (tab, await open_tab(client)):
            assert each.shown[-1] == [("refund", {"order": 7}, "output-denied", None), "Sorry."]
            assert each.messages[-1]["parts"][1]["approval"].get("reason") == shown_note


async def test_a_decision_that_comes_too_late_is_shown_as_a_denial(tmp_path, agents, refunded):
    hasty = {"clerk": replace(agents["clerk"], approval_seconds=1)}
    async with chatting(tmp_path, clerk, agents=hasty) as (_, open_tab, client):
        tab = await (await open_tab()).say("Refund.")
        await client.once("/approvals", lambda found: not found["approvals"])
        await tab.decide(approved=True)
        assert (tab.shown[-1][1], refunded) == (("refund", {"order": 7}, "output-denied", None), [])
