"""A list of waits reads about as many as it gives, whatever other callers have."""

import pytest

from orchestrator import Agent, tool
from orchestrator.record import waits
from orchestrator.testing import Call, Say
from tests.server.serving import MODEL, workers
from tests.server.test_costs import asked  # noqa: F401


@tool(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""


@pytest.mark.anyio
async def test_a_list_of_waits_reads_only_the_pages_that_it_needs(tmp_path, record, asked, monkeypatch):  # noqa: F811
    monkeypatch.setattr(waits, "_PAGE_ROWS", 4)
    script, agents = Say(calls=[Call("refund", order=n) for n in range(14)]), {"clerk": Agent(MODEL, tools=[refund])}
    async with workers(tmp_path, script, 1, agents, {"record": record.location}, run_jobs=False) as (_, ada):
        for client in (ada.calling_as("bob"), ada):
            fork = await client.post(f"{await client.session()}/forks")
            result = (await client.post(f"/sessions/{fork['id']}/runs", prompt="Refund."))["result"]

        async def listed(path, client=ada):
            asked.clear()
            (found,) = (await client.get(path)).values()
            return [each["id"] for each in found], asked["rows"]

        ids, _ = await listed("/waits")
        assert sorted(ids) == sorted(each["id"] for each in result["waits"]) and len(ids) == 14
        assert await listed("/waits?limit=2") == (ids[:2], 4)
        assert await listed("/waits", ada.calling_as("eve")) == ([], 0)
        for each in (*ids[:5], ids[-1]):
            await ada.post(f"/approvals/{each}", approve=True)
        assert await listed("/waits?due=true") == ([*ids[:5], ids[-1]], 6)
        assert await listed("/approvals?limit=2") == (ids[5:7], 8)

        engine = ada.service.orchestrator.engine
        await engine.record.transact(lambda sql: sql.execute("UPDATE waits SET caller = NULL"))  # As in format 1.
        await engine.record.transact(waits.name_callers)
        assert (await listed("/waits"))[0] == ids
