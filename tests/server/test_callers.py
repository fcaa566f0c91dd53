import sqlite3
from contextlib import closing
from decimal import Decimal
from functools import cache

import anyio
import pytest
from starlette.exceptions import HTTPException

from orchestrator import Agent, Memory, ToolContext, UsageError, Workspace, delegate, tool
from orchestrator.server import Caller, Limits, Offer, Service, bearer_tokens
from orchestrator.testing import Call, Say
from tests.server.serving import AGENT, MODEL, PATIENCE_SECONDS, by_header, text_of, workers

pytestmark = pytest.mark.anyio


@tool(approval=True)
async def refund(ctx: ToolContext[str | None], order: int) -> str:
    """Refund an order."""
    return f"Refunded {order} for {ctx.deps}."


CLERK = Agent(MODEL, tools=[refund, delegate()], max_output_tokens=1_000)


def clerk(request):
    if request.tool_results:
        return request.tool_results[0].text
    steps = {"Refund.": Call("refund", order=7), "Delegate.": Call("delegate", tasks=[{"prompt": "Refund."}])}
    return steps.get(request.prompt, "Hi.")


@pytest.fixture
def on_record(record):
    """The orchestrators' options, for an empty record of each kind."""
    return {"record": record.location}


@pytest.mark.slow
async def test_what_is_another_callers_looks_exactly_like_what_does_not_exist(tmp_path, on_record):
    async with workers(tmp_path, clerk, 2, {"clerk": CLERK}, on_record) as (_, ada, bob):
        bob = bob.calling_as("bob")
        session = await ada.session()
        run = await ada.post(f"{session}/runs", prompt="Delegate.")
        job = await ada.post("/jobs", prompts=["Refund."])
        await ada.once(f"/jobs/{job['id']}", lambda job: job["state"] == "awaiting_approval")
        approvals = (await ada.get("/approvals"))["approvals"]
        assert len(approvals) == 2
        own = await bob.session()

        probes = [("GET", f"{own}/runs?after={{}}", None, run["id"]), ("GET", "/jobs?after={}", None, job["id"])]
        for each in (run["session_id"], job["session_id"], *(approval["session_id"] for approval in approvals)):
            assert (await ada.get(f"/sessions/{each}"))["id"] == each
            probes += [("GET", f"/sessions/{{}}{tail}", None, each) for tail in ("", "/messages", "/children", "/runs")]
            probes += [("POST", f"/sessions/{{}}/{tail}", {}, each) for tail in ("runs", "forks")]
            probes += [("GET", f"{path}?after={{}}", None, each) for path in ("/sessions", f"{own}/children")]
            probes += [("DELETE", "/sessions/{}", None, each)]
            refusals = [await bob.send("POST", "/sessions", {"history": old}) for old in (each, "s_0", "\0")]
            assert {(answer.status_code, answer.text) for answer in refusals} == {(404, refusals[0].text)}
            if each != run["session_id"]:
                assert await ada.refusal("POST", "/sessions", {"history": each}) == (409, "not_runnable")
        probes += [("GET", path, None, run["id"]) for path in ("/runs/{}", "/runs/{}/events")]
        probes += [("GET", path, None, job["id"]) for path in ("/jobs/{}", "/jobs/{}/items", "/jobs/{}/events")]
        probes += [("POST", "/runs/{}/cancel", None, run["id"]), ("POST", "/jobs/{}/cancel", None, job["id"])]
        probes += [("POST", "/approvals/{}", {"approve": True}, approval["id"]) for approval in approvals]
        for method, path, body, real in probes:
            answers = [await bob.send(method, path.format(each), body) for each in (real, "s_0", "%00")]
            assert {(answer.status_code, answer.text) for answer in answers} == {(404, answers[0].text)}, path

        assert [f"/sessions/{each['id']}" for each in (await bob.get("/sessions"))["sessions"]] == [own]
        assert (await bob.get("/approvals"), await bob.get("/jobs")) == ({"approvals": []}, {"jobs": []})
        assert (await bob.get("/cost"))["cost"]["cost_usd"] == 0
        assert (await ada.get("/approvals"))["approvals"] == approvals


async def test_a_run_is_followed_and_cancelled_across_workers_on_each_record(tmp_path, on_record, gate):
    async with workers(tmp_path, Say("One two three.", gate=gate), 2, orchestrator=on_record) as (_, first, second):
        session = await first.session()
        run_id, seen = await first.leave_in_mid_reply(session)
        await second.post(f"/runs/{run_id}/cancel")
        events = await second.events(run_id)
        gate.set()
        assert (text_of(events), events[-1].data["result"]["outcome"]) == (text_of(seen), "cancelled")
        assert (await second.send("DELETE", session)).status_code == 204
        assert await first.refusal("GET", f"/runs/{run_id}") == (404, "not_found")


async def test_keys_are_each_callers_own_even_under_one_allowance(tmp_path):
    async def team_member(request):
        shared = await ada.service.orchestrator.allowance("team", max_usd=5)
        return Caller(request.headers["x-caller"], allowance=shared)

    async with workers(tmp_path, "Hi.", agents={"a": AGENT, "b": AGENT}, authenticate=team_member) as (_, ada):
        for path, body in (("/sessions", {}), ("/jobs", {"prompts": ["Hello."]})):
            body = {"agent": "a", "key": "k", **body}
            first, again, other = [await each.send("POST", path, body) for each in (ada, ada, ada.calling_as("bob"))]
            assert [each.status_code for each in (first, again, other)] == [201, 200, 201]
            assert first.json()["id"] == again.json()["id"] != other.json()["id"]
            assert await ada.refusal("POST", path, body | {"agent": "b"}) == (409, "key_in_use")
        assert (await ada.get("/cost"))["allowance"]["id"] == "allowance:team"


async def test_a_client_can_lower_a_ceiling_and_never_raise_it(tmp_path):
    async with workers(tmp_path, "Hi.", agents={"chat": Offer(AGENT, max_usd="0.50")}) as (provider, client):
        session = await client.session(max_usd=0.1 + 0.2)
        assert [each["max_usd"] for each in (await client.get(session))["ceilings"]] == [Decimal("0.3"), 20]
        for path, body in (("/sessions", {}), (f"{session}/forks", {}), ("/jobs", {"prompts": ["Hello."]})):
            assert await client.refusal("POST", path, body | {"max_usd": "0.500001"}) == (403, "ceiling_too_high")
        fork = await client.post(f"{session}/forks", max_usd=0.5)
        assert [each["max_usd"] for each in fork["ceilings"]] == [Decimal("0.5"), Decimal("0.3"), 20]
        result = (await client.post(f"{await client.session(max_usd=0)}/runs", prompt="Hello."))["result"]
        assert (result["reason"], provider.requests) == ("max_usd", [])
        assert "POST /sessions" in result["message"]


async def test_a_deploy_that_lowers_or_withdraws_an_offer_reaches_old_sessions(tmp_path):
    async with workers(tmp_path, "Hi.", agents={"chat": AGENT, "old": AGENT}) as (_, client):
        kept, withdrawn = await client.session(agent="chat"), await client.session(agent="old")
    async with workers(tmp_path, "Hi.", agents={"chat": Offer(AGENT, max_usd="0.25")}) as (_, client):
        assert (await client.post(f"{kept}/runs", prompt="Hello."))["result"]["max_usd"] == Decimal("0.25")
        assert await client.refusal("POST", f"{withdrawn}/runs", {"prompt": "Hello."}) == (409, "agent_withdrawn")


async def test_new_sessions_do_not_get_round_the_allowance_and_the_host_can_raise_it(tmp_path):
    plan = {"usd": "0.05"}

    def on_plan(request):
        return Caller("ada", allowance=plan["usd"])

    async with workers(tmp_path, Say("Hi.", output_tokens=200), authenticate=on_plan) as (provider, client):
        for _ in range(30):
            session = await client.session()
            result = (await client.post(f"{session}/runs", prompt="Hello."))["result"]
            if result["outcome"] != "completed":
                break
        assert result["stopped_by"] == "allowance:month/ada"
        assert result["message"].startswith("Your allowance is used up: the request needed up to $0.0")
        assert f"${Decimal('0.05') - provider.invoice_usd} was left. Ask" in result["message"]
        assert Decimal("0.04") < provider.invoice_usd <= Decimal("0.05")
        plan["usd"] = "1.00"
        assert (await client.post(f"{session}/runs"))["result"]["outcome"] == "completed"


async def test_only_a_caller_who_may_approve_does_and_tools_get_the_callers_deps(tmp_path):
    def staff_or_customer(request):
        return Caller("acme", deps="Acme", may_approve=request.headers["x-caller"] == "staff")

    async with workers(tmp_path, clerk, agents={"clerk": CLERK}, authenticate=staff_or_customer) as (_, customer):
        staff, session = customer.calling_as("staff"), await customer.session()
        (approval,) = (await customer.post(f"{session}/runs", prompt="Refund."))["result"]["approvals"]
        path = f"/approvals/{approval['id']}"
        assert await customer.refusal("POST", path, {"approve": True}) == (403, "forbidden")
        assert await staff.post(path, approve=True) == approval
        assert await staff.refusal("POST", path, {"approve": False}) == (409, "already_decided")
        assert (await customer.post(f"{session}/runs"))["result"]["text"] == "Refunded 7 for Acme."
        assert await customer.refusal("POST", "/jobs", {"prompts": ["Refund."]}) == (500, "server_error")


@pytest.mark.slow
async def test_a_job_runs_in_the_service_and_an_approval_wakes_it(tmp_path, on_record):
    async def deps_of(caller_id):
        return caller_id.title()

    async with workers(tmp_path, clerk, 1, {"clerk": CLERK}, on_record, job_deps=deps_of) as (provider, client):
        job = "/jobs/" + (await client.post("/jobs", prompts=["Hello.", "Refund.", "Hello."]))["id"]
        await client.once(job, lambda job: job["state"] == "awaiting_approval")
        (approval,) = (await client.get("/approvals"))["approvals"]
        await client.post(f"/approvals/{approval['id']}", approve=True)
        done = await client.once(job, lambda job: job["state"] == "completed")
        items = (await client.get(f"{job}/items?after=1"))["items"]
        assert [item["result"]["text"] for item in items] == ["Refunded 7 for Ada.", "Hi."]
        assert (await client.get(f"{job}/items?after=1&limit=1"))["items"] == items[:1]
        assert done["cost"]["cost_usd"] == (await client.get("/cost"))["cost"]["cost_usd"] == provider.invoice_usd
        path = f"/sessions/{approval['session_id']}/runs"
        assert await client.refusal("POST", path, {"prompt": "Hello."}) == (409, "not_runnable")


async def test_unfinished_jobs_are_limited_and_can_be_cancelled(tmp_path):
    async with workers(tmp_path, "Hi.", run_jobs=False, limits=Limits(jobs_per_caller=1)) as (_, client):
        first = await client.post("/jobs", prompts=["Hello."])
        assert await client.refusal("POST", "/jobs", {"prompts": ["Hello."]}) == (429, "too_many_jobs")
        assert (await client.post(f"/jobs/{first['id']}/cancel"))["state"] == "cancelled"
        second = await client.post("/jobs", prompts=["Hello."])
        assert [job["id"] for job in (await client.get(f"/jobs?after={second['id']}"))["jobs"]] == [first["id"]]


async def test_what_one_caller_stores_in_a_day_is_limited(tmp_path):
    seconds, limits = 20_000 * 86_400 + 1, Limits(daily_bytes_per_caller=3_000)
    async with workers(tmp_path, "Hi.", limits=limits, orchestrator={"clock": lambda: seconds}) as (_, ada):
        session, full = await ada.session(), (429, "too_much_stored")
        assert await ada.refusal("POST", f"{session}/runs", {"prompt": "x" * 2_000}) == full
        assert await ada.refusal("POST", "/jobs", {"prompts": ["a", "b"]}) == full
        await ada.post(f"{session}/forks")
        assert (await ada.send("POST", "/sessions", {})).headers["Retry-After"] == "86399"
        assert len((await ada.get("/sessions"))["sessions"]) == 1
        await ada.calling_as("bob").session()
        seconds += 86_399
        await ada.session()


def test_callers_share_a_memory_or_a_writable_workspace_only_on_request(tmp_path):
    for agent in (Agent(MODEL, sources=[Memory()]), Agent(MODEL, workspace=Workspace(tmp_path, ["write"]))):
        with pytest.raises(UsageError, match="shared=True"):
            Service({"chat": agent}, authenticate=by_header)
        assert Offer(agent, shared=True).agent is agent
    assert not Offer(Agent(MODEL, workspace=tmp_path)).shared


async def test_each_caller_may_have_an_agent_of_its_own_and_prompts_are_untrusted(tmp_path):
    @cache
    def agent_of(name):
        return Agent(MODEL, instructions=f"You work for {name}.")

    agents = {"own": Offer(lambda caller: agent_of(caller.id))}
    async with workers(tmp_path, lambda request: request.system, agents=agents) as (_, ada):
        for name in ("ada", "bob"):
            client = ada.calling_as(name)
            result = (await client.post(f"{await client.session()}/runs", prompt="Who?"))["result"]
            assert f"You work for {name}." in result["text"]
            assert result["tier"] == "untrusted"


async def test_sessions_and_children_come_in_pages(tmp_path, on_record):
    async with workers(tmp_path, "Hi.", orchestrator=on_record) as (_, client):
        roots = [(await client.post("/sessions"))["id"] for _ in range(3)]
        forks = [(await client.post(f"/sessions/{roots[0]}/forks"))["id"] for _ in range(3)]
        for path, wanted in (("/sessions", roots[::-1]), (f"/sessions/{roots[0]}/children", forks)):
            pages = [(await client.get(f"{path}?limit=2&after={after}"))["sessions"] for after in ("", wanted[1])]
            assert [[each["id"] for each in page] for page in pages] == [wanted[:2], wanted[2:]]


async def test_erasing_leaves_no_text_in_any_table_and_keeps_the_cost(tmp_path):
    async with workers(tmp_path, Say("swordfish", chunks=1)) as (provider, client):
        session = await client.session()
        await client.post(f"{session}/runs", prompt="swordfish")
        await client.post(f"/sessions/{(await client.post(f'{session}/forks'))['id']}/runs", prompt="swordfish")

        def stored():
            with closing(sqlite3.connect(tmp_path / "record.db")) as record:
                return b"swordfish".hex() in "".join(record.iterdump()).lower()

        assert stored()
        assert (await client.send("DELETE", session)).status_code == 204
        assert not stored()
        with anyio.fail_after(PATIENCE_SECONDS):
            while any(b"swordfish" in path.read_bytes() for path in tmp_path.glob("record.db*") if path.is_file()):
                await client.get("/health")
        erased = await client.get(session)
        assert (erased["state"], erased["cost"]["cost_usd"]) == ("erased", provider.invoice_usd)
        assert await client.refusal("POST", f"{session}/runs", {"prompt": "Hello."}) == (404, "not_found")


async def test_only_the_right_bearer_token_gets_in(tmp_path):
    token = "0123456789abcdef"
    async with workers(tmp_path, "Hi.", authenticate=bearer_tokens({token: Caller("ada")})) as (_, client):
        for header in ("", "Bearer", f"Bearer {token}x", f"Basic {token}", token, "Bearer é".encode()):
            response = await client.send("GET", "/agents", headers={"Authorization": header})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        assert (await client.send("GET", "/agents", headers={"Authorization": f"bearer  {token}"})).is_success


async def test_a_faulty_host_function_lets_no_one_in_and_tells_no_secret(tmp_path, caplog):
    def faulty(request):
        if request.headers["x-caller"] == "banned":
            raise HTTPException(403, "Your plan has lapsed.")
        if request.headers["x-caller"] == "crash":
            raise KeyError("sk-" + "secret")
        return True

    async with workers(tmp_path, "Hi.", authenticate=faulty) as (_, client):
        assert await client.refusal("GET", "/agents") == (500, "server_error")
        assert await client.calling_as("banned").refusal("GET", "/agents") == (403, "forbidden")
        crashed = await client.calling_as("crash").send("GET", "/agents")
        assert crashed.status_code == 500
        assert "KeyError" in caplog.text
        assert "sk-secret" not in crashed.text + caplog.text
