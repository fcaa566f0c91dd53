"""What only format 2 and later store must open in every later release. Change the code, never the fixture."""

from decimal import Decimal
from functools import partial

import pytest

from orchestrator.testing import OfflineOrchestrator, SimulatedProvider
from tests.stored import since_format_2 as stored
from tests.stored.restoring import fixture, restore
from tests.stored.write import model
from tests.test_stored_data import CARDS, REPLY_USD

pytestmark = pytest.mark.anyio

LOST_USD = 4 * Decimal("0.018807")


@pytest.fixture
def make(tmp_path, record):
    """Its clock stands at the end of the fixture's card, so that nothing else has expired."""
    home = restore(tmp_path / "home", record, version=2)
    with SimulatedProvider(model) as provider:
        yield partial(OfflineOrchestrator, provider, home, record=record.location, clock=lambda: CARDS[2][0] / 1_000)


@pytest.fixture
async def orch(make):
    async with make() as orch:
        yield orch


async def resumed(orch, key, agent=stored.simple):
    [found] = [session for session in await orch.sessions() if session.key == key]
    return await orch.resume(found.id, agent)


async def job_of(orch, key):
    [job] = [job for job in await orch.jobs.list() if job.key == key]
    return job


async def test_a_session_keeps_its_given_history_document_and_tags(orch):
    [listed] = await orch.sessions(tags={"feature": "größe"}, allowance="org")
    session = await orch.resume(listed.id, stored.simple)
    messages = await session.messages()

    assert [message.text for message in messages] == ["Earlier.", "Indeed.", "Read it.", "Noted: Read it."]
    assert (await session.run("More.")).cost_usd == REPLY_USD * 2
    assert [document.data for document in orch.provider.requests[0].messages[2].documents] == [stored.CONTRACT]


async def test_nested_allowances_keep_their_spend_and_their_counted_losses(orch):
    rows = await orch.spend(by=["allowance", "api_key"], allowance="org")
    cost = (await orch.replay("allowance:org")).cost

    assert (cost.known_usd, cost.upper_bound_usd) == (REPLY_USD * 2, REPLY_USD * 2 + LOST_USD)
    assert {(row.allowance, row.api_key): row.cost.known_usd for row in rows} == {
        ("team", None): REPLY_USD,
        ("team", "app"): REPLY_USD,
    }
    assert (await (await resumed(orch, "counted")).run("More.")).outcome == "completed"


async def test_a_search_keeps_its_fee_and_citation(orch):
    session = await resumed(orch, "searched", stored.searcher)

    assert (await orch.replay(session.id)).cost.usd == REPLY_USD + Decimal("0.01")
    assert [citation.url for citation in (await session.messages())[-1].citations] == ["https://example.com/tides"]


async def test_an_api_key_still_spends_and_a_revoked_one_stays_revoked(orch):
    response = await stored.ask_gateway(orch, (fixture(2) / "api-key.txt").read_text())

    assert response.json()["content"][0]["text"] == "Noted: Hi."
    assert {key.name: key.state for key in await orch.api_keys.list()} == {"app": "active", "old": "revoked"}


async def test_a_suspended_sub_agent_takes_its_delivery_and_a_kept_delivery_its_call(orch):
    [wait] = (await orch.deliver("paid-1", "Paid at last.")).waits
    lead = await resumed(orch, "delegated", stored.lead)

    assert wait.resume_id == lead.id != wait.session_id
    assert "Paid at last." in (await lead.run()).text
    assert "Paid early." in (await (await orch.start(stored.clerk, max_usd=1)).run("Collect 2")).text


async def test_a_reply_that_was_set_aside_is_not_paid_for_again(orch):
    result = await (await resumed(orch, "set-aside")).run()

    assert (result.text, result.cost_usd, len(orch.provider.requests)) == ("A long answer.", REPLY_USD, 0)


async def test_an_erased_session_keeps_only_its_cost(orch):
    [erased] = [session for session in await orch.sessions() if session.key == "erased"]

    assert (erased.state, erased.cost.usd) == ("erased", REPLY_USD)


async def test_a_sampled_job_keeps_its_estimate_and_pays_only_for_the_rest(orch):
    job = await job_of(orch, "sampled")
    assert (job.state, job.priority, job.cost_usd, job.estimate is None) == ("paused", 5, REPLY_USD * 2, False)

    await orch.jobs.submit(stored.labeller, items={f"row-{n}": f"Label {n}" for n in range(4)}, key="sampled")
    await orch.jobs.work(agents=stored.WORKING, until_idle=True)

    assert [item.result.output async for item in orch.jobs.results(job.job_id)] == [stored.Label("late")] * 4
    assert len(orch.provider.requests) == 2


async def test_a_topped_up_job_wakes_for_its_delivery(orch):
    job = await job_of(orch, "topped-up")
    assert (job.state, job.cost_usd) == ("suspended", REPLY_USD)

    await orch.deliver("paid-3", "Paid in full.")
    await orch.jobs.work(agents=stored.WORKING, until_idle=True)

    [item] = [item async for item in orch.jobs.results(job.job_id)]
    assert "Paid in full." in item.result.text
    assert (await orch.replay(job.session_id)).cost.usd == REPLY_USD * 2


async def test_a_chat_is_read_and_goes_on(make):
    async with stored.served(make()) as client:
        (await client.post("/chat", json=stored.chat_post("Again.", "m2"))).raise_for_status()
        messages = (await client.get("/chat/help")).json()["messages"]

    texts = [part["text"] for message in messages for part in message["parts"] if part["type"] == "text"]
    assert texts == ["Hello.", "Noted: Hello.", "Again.", "Noted: Again."]
