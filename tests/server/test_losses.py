"""What a lost request does to a caller, and how a conversation goes on past its own ceiling."""

import json
import re
from dataclasses import replace
from decimal import Decimal

import pytest

from orchestrator import Retry, UsageError
from orchestrator.server import Caller, Offer, Service
from orchestrator.testing import Cut, Say
from tests.server.serving import AGENT, by_header, workers

pytestmark = pytest.mark.anyio

UNCAPPED = {"chat": Offer(replace(AGENT, retry=Retry(first_delay_seconds=0.001)), max_usd=None)}


async def chat(client, **body):
    return (await client.post(f"{await client.session(**body)}/runs", prompt="Hello."))["result"]


@pytest.mark.parametrize(("first", "max_usd"), [(Cut("Half"), "0.50"), (None, 0)], ids=["closed", "spent"])
async def test_the_step_that_a_stopped_run_names_takes_the_conversation_on(tmp_path, first, max_usd):
    async with workers(tmp_path, [*filter(None, [first]), "Hi."]) as (provider, client):
        stopped = await chat(client, max_usd=max_usd, key="k")
        assert stopped["stopped_by"] == stopped["session_id"]
        body = json.loads(re.search(r"POST /sessions with (\{.*\})", stopped["message"])[1]) | {"key": "k"}

        assert await client.refusal("POST", "/sessions", body | {"max_usd": 2}) == (403, "ceiling_too_high")
        new, again = [await client.send("POST", "/sessions", body) for _ in range(2)]
        assert (new.status_code, again.status_code, again.json()["id"]) == (201, 200, new.json()["id"])
        assert [(each["id"], each["max_usd"], each["closed"]) for each in new.json()["ceilings"]] == [
            (new.json()["id"], 1, None),
            ("allowance:month/ada", 20, None),
        ]
        result = (await client.post(f"/sessions/{new.json()['id']}/runs"))["result"]
        assert (result["text"], provider.requests[-1].prompt) == ("Hi.", "Hello.")


async def test_going_on_keeps_the_agent_and_the_tier_and_takes_no_erased_history(tmp_path):
    agents = {"public": AGENT, "staff": Offer(AGENT, trust="operator")}
    async with workers(tmp_path, "Hi.", agents=agents) as (_, client):
        old = (await chat(client, agent="public"))["session_id"]
        assert (await client.post("/sessions", history=old))["agent"] == "public"
        assert (await chat(client, agent="staff"))["tier"] == "operator"
        assert (await chat(client, agent="staff", history=old))["tier"] == "untrusted"
        await client.send("DELETE", f"/sessions/{old}")
        assert await client.refusal("POST", "/sessions", {"history": old}) == (404, "not_found")


async def test_with_only_the_allowance_a_loss_is_counted_and_tried_again(tmp_path):
    async with workers(tmp_path, [Cut("Half"), "Hi."], agents=UNCAPPED) as (provider, client):
        assert (await client.get("/agents"))["agents"][0]["max_usd"] is None
        result, spending = await chat(client), await client.get("/cost")
        assert (result["text"], result["cost_usd"], result["max_usd"]) == ("Hi.", None, 20)
        assert (spending["allowance"]["closed"], spending["allowance"]["on_loss"]) == (None, "count")
        assert provider.invoice_usd <= spending["allowance"]["spent_usd"] == spending["cost"]["upper_bound_usd"]


async def test_a_run_that_gave_up_on_a_failing_provider_names_the_step_that_tries_again(tmp_path):
    async with workers(tmp_path, [*[Cut("Half")] * 4, "Hi."], agents=UNCAPPED) as (_, client):
        failed = await chat(client)
        assert (failed["reason"], failed["message"].endswith("again with no prompt.")) == ("stream_cut", True)
        assert (await client.post(f"/sessions/{failed['session_id']}/runs"))["result"]["text"] == "Hi."


async def test_with_no_ceiling_on_offer_all_work_is_under_the_allowance_and_a_later_ceiling_applies(tmp_path):
    async with workers(tmp_path, [], agents=UNCAPPED, allowance=0) as (_, client):
        session = await client.session()
        fork = await client.post(f"{session}/forks")
        heir = await client.post("/sessions", history=fork["id"])
        for path in (session, f"/sessions/{fork['id']}", f"/sessions/{heir['id']}"):
            assert (await client.post(f"{path}/runs", prompt="Hello."))["result"]["stopped_by"] == "allowance:month/ada"
        job = await client.post("/jobs", prompts=["Hello."])
        assert (await client.once(f"/jobs/{job['id']}", lambda job: job["stopped_by"]))["max_usd"] == 0
        assert (await chat(client, max_usd=50))["max_usd"] == 50
    async with workers(tmp_path, "Hi.", agents={"chat": Offer(AGENT, max_usd="0.25")}, run_jobs=False) as (_, client):
        assert (await client.post(f"{session}/runs"))["result"]["max_usd"] == Decimal("0.25")
    with pytest.raises(UsageError, match="allowance"):
        Service(UNCAPPED, authenticate=by_header, allowance=None)


@pytest.mark.slow
@pytest.mark.parametrize("amount", [None, 5], ids=["default limit", "named limit"])
async def test_an_allowance_that_closes_does_so_for_one_caller_and_until_the_service_switches_it(tmp_path, amount):
    def caller(request):
        return Caller(request.headers["x-caller"], allowance=amount)

    async with workers(tmp_path, [Cut("Half"), "Hi."], allowance=5, on_loss="close") as (_, ada):
        closed = await chat(ada)
        assert (closed["stopped_by"], "operator" in closed["message"]) == ("allowance:month/ada", True)
        assert (await chat(ada.calling_as("bob")))["outcome"] == "completed"
    for on_loss, outcome in ((None, "cost_unknown"), ("count", "completed"), (None, "completed")):
        async with workers(tmp_path, "Hi.", authenticate=caller, on_loss=on_loss) as (_, ada):
            assert (await chat(ada))["outcome"] == outcome
            assert (await ada.get("/cost"))["allowance"]["max_usd"] == 5
    with pytest.raises(UsageError, match="on_loss"):
        Service(UNCAPPED, authenticate=by_header, on_loss="open")


async def test_a_jobs_item_is_told_a_step_that_works_for_an_item(tmp_path):
    async with workers(tmp_path, []) as (_, client):
        job = await client.post("/jobs", prompts=["Hello."], max_usd_each=0)
        items = await client.once(f"/jobs/{job['id']}/items", lambda page: page["items"][0]["result"])
        assert items["items"][0]["result"]["message"].endswith("put its prompt in a new job.")


async def test_a_client_is_not_told_what_the_operator_must_sign(tmp_path):
    async with workers(tmp_path, Say("Hi.", served_model="claude-opus-4-1")) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        assert "--alias" not in str(await client.events(run["id"]))
        assert "Tell the server's operator" in run["result"]["message"]
