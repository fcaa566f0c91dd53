"""Callers under a parent allowance, and the tags that their host and they themselves give."""

import pytest

from orchestrator.server import Caller
from tests.server.serving import workers

pytestmark = pytest.mark.anyio


async def chat(client, **body):
    return (await client.post(f"{await client.session(**body)}/runs", prompt="Hello."))["result"]


async def test_callers_share_their_parents_limit_and_see_none_of_its_figures(tmp_path, caplog):
    def who(request):
        name = request.headers["x-caller"]
        return Caller(name, allowance=5, parent="acme") if name == "ada" else Caller(name)

    async with workers(tmp_path, "Hi.", authenticate=who, parent="org") as (provider, ada):
        orch, bob = ada.service.orchestrator, ada.calling_as("bob")
        assert await bob.refusal("POST", "/sessions", {}) == (500, "server_error")
        assert "allowances set org" in caplog.text
        org = await orch.allowance("org", max_usd=100)
        await orch.allowance("acme", max_usd=10, parent=org)
        ours, _ = await chat(ada), await chat(bob)
        assert [(each.key, each.max_usd) for each in await orch.allowances()] == [
            *[("org", 100), ("acme", 10), ("month@acme/ada", 5)],
            ("month@org/bob", 20),
        ]
        assert (await org.cost()).usd == provider.invoice_usd
        assert (await ada.get("/cost"))["cost"]["cost_usd"] == ours["cost_usd"]
        session = await ada.get(f"/sessions/{ours['session_id']}")
        assert [each["id"] for each in session["ceilings"]] == [session["id"], "allowance:month@acme/ada"]
        await orch.allowance("org", max_usd=0)
        assert (await chat(bob))["stopped_by"] == org.id


async def test_a_client_adds_tags_and_overrides_none_of_its_hosts(tmp_path):
    async with workers(tmp_path, "Hi.", authenticate=lambda _: Caller("ada", tags={"plan": "free"})) as (_, client):
        first = await chat(client, tags={"plan": "gold", "page": "home"})
        await chat(client, history=first["session_id"])
        job = await client.post("/jobs", prompts=["Hi."], tags={"plan": "gold", "page": "batch"})
        await client.once(f"/jobs/{job['id']}", lambda job: job["state"] == "completed")
        rows = await client.service.orchestrator.spend(by=["tag:plan", "tag:page"])
        assert {(row.tags["plan"], row.tags["page"], row.requests) for row in rows} == {
            ("free", "home", 2),
            ("free", "batch", 1),
        }
        for tags in ({"a b": "c"}, {"a": ""}, {"a": "x\n"}, {"a": 1}, ["a"], {f"n{n}": "x" for n in range(16)}):
            for path, body in (("/sessions", {}), ("/jobs", {"prompts": ["Hi."]})):
                assert await client.refusal("POST", path, body | {"tags": tags}) == (422, "invalid_request")
