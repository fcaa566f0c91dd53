"""An item's figures, warnings, deps and waiting calls, through restarts and from one job to the next."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator import McpServer, ToolContext, tool
from orchestrator.testing import Call, offline
from tests.cli.process import command, data
from tests.cli.simulated import MODEL
from tests.jobs.batches import AGENT, SONNET, echo, finish, items_of, payer, paying, results, submit_file
from tests.mcp.test_mcp import SERVER

pytestmark = pytest.mark.anyio
SHOP = f"""
from orchestrator import Agent, ToolContext, tool

@tool
async def stock(ctx: ToolContext[dict]) -> str:
    "Count."
    return ctx.deps["count"]

clerk, north, south = Agent("{SONNET}", tools=[stock]), {{"count": "7"}}, {{"count": "9"}}
"""


async def test_no_figure_of_a_result_comes_from_its_stored_copy(record):
    async with offline(echo, record=record.location) as orch:
        await finish(orch, job := await orch.jobs.submit(AGENT, items=["a", "b" * 999], max_usd=5))
        before = await items_of(orch, job)
        [(body,)] = record.sql("SELECT result FROM job_items WHERE position = 1")
        edits = dict.fromkeys(("cost_usd", "known_usd", "upper_bound_usd", "max_usd"), "99")
        edited = json.loads(body) | edits | {"session_id": before[1].result.session_id}
        record.sql("UPDATE job_items SET result = ? WHERE position = 1", json.dumps(edited).encode())
        assert await items_of(orch, job) == before


async def test_a_job_that_is_made_to_name_anothers_account_has_no_known_cost(record):
    async with offline(echo, record=record.location) as orch:
        job, other = await orch.jobs.submit(AGENT, "a"), await orch.jobs.submit(AGENT, "b")
        await finish(orch, job)
        record.sql("UPDATE jobs SET session = ?, tree = ? WHERE id = ?", other.session_id, other.session_id, job.job_id)
        shown = [await orch.jobs.get(job.job_id), (await items_of(orch, job))[0].result]
        assert [(each.cost_usd, each.cost_reason) for each in shown] == [(None, "unverified_record")] * 2


@pytest.mark.slow
def test_under_another_hmac_key_no_result_has_a_known_cost(simulate, monkeypatch):
    simulate(echo)
    job_id = submit_file(1, "--max-usd", "1")
    command("worker", "--exit-when-idle")
    monkeypatch.setenv("ORCHESTRATOR_HMAC_KEY", "another-key-" + "7" * 32)
    for result in (results(job_id)[0], data("jobs", "show", job_id)["result"]):
        assert (result["cost_usd"], result["cost_reason"], result["max_usd"]) == (None, "unverified_record", None)


@pytest.mark.slow
def test_the_commands_say_what_items_went_on_without(simulate, record, monkeypatch):
    simulate(echo)
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    servers = {"up": {"command": sys.executable, "args": [SERVER]}, "shop": {"command": "no-such-program"}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    batch = submit_file(2, "--mcp-config", "mcp.json")
    one, sound = (data("jobs", "submit", "hi", *MODEL, *more)["job_id"] for more in (("--mcp-config", "mcp.json"), ()))
    command("worker", "--exit-when-idle")
    assert ["MCP server shop" in line["warnings"][0] for line in results(batch)] == [True, True]
    assert "2 of the items' results have warnings" in command("jobs", "watch", batch).stderr
    assert "MCP server shop" in command("jobs", "show", one).stderr
    assert data("jobs", "show", sound)["items_with_warnings"] == 0


@pytest.mark.slow
def test_nothing_is_sent_until_the_job_or_the_worker_has_deps(simulate):
    provider = simulate(lambda request: request.tool_results[0].text if request.turn else Call("stock"))
    Path("shop.py").write_text(SHOP)
    words = ("jobs", "submit", "Count.", "--agent", "shop:clerk")
    without = data(*words)
    assert "--deps MODULE:NAME" in command("worker", "--exit-when-idle", code=1).stderr
    assert provider.requests == []
    assert "no deps were given" in without["notices"][0]
    assert "no deps were given" in data("jobs", "show", without["job_id"])["message"]
    named = data(*words, "--deps", "shop:north")
    command("worker", "--exit-when-idle", "--deps", "shop:south")
    assert [results(job["job_id"])[0]["text"] for job in (without, named)] == ["9", "7"]


@pytest.mark.parametrize("prompt", ["Pay.", "Delegate."])
@pytest.mark.parametrize("decision", [True, False, None])
async def test_a_waiting_call_is_never_dropped_when_its_job_is_taken_over(record, prompt, decision):
    agents = payer(paid := [])
    async with offline(paying, record=record.location) as orch:
        await finish(orch, old := await orch.jobs.submit(agents["payer"], prompt, max_usd=1), agents=agents)
        if decision is not None:
            await orch.decide((await orch.approvals())[0], approve=decision)
        job = await finish(orch, await orch.jobs.carry_on(old.job_id, max_usd=2), agents=agents)
        if decision is None:
            assert (job.state, paid) == ("awaiting_approval", [])
            [approval] = await orch.approvals()
            await orch.decide(approval, approve=True)
            job = await finish(orch, job, agents=agents)
        assert (job.state, paid) == ("completed", [] if decision is False else [700])


def test_a_worker_takes_an_installed_module_as_the_submission_did(simulate):
    simulate(echo)
    Path("string.py").write_text("")
    command("jobs", "submit", "hi", *MODEL, "--deps", "string:digits")
    command("worker", "--exit-when-idle")
    assert data("jobs", "list")["jobs"][0]["state"] == "completed"


@pytest.mark.slow
async def test_an_item_that_stopped_before_its_prompt_is_sent_it_by_the_next_job():
    @tool
    async def stock(ctx: ToolContext[dict]) -> str:
        """Count."""

    agent = replace(AGENT, tools=[stock, McpServer(sys.executable, [SERVER])], name="clerk")
    async with offline(echo) as orch:
        old = await orch.jobs.submit(agent, "Count.")
        assert "no deps" in (await orch.jobs.work(agents={"clerk": agent}, until_idle=True))[old.job_id]
        await finish(orch, new := await orch.jobs.carry_on(old.job_id, max_usd=1), agents={"clerk": agent}, deps={})
        assert (await items_of(orch, new))[0].result.text == "done: Count."
