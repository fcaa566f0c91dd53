import re
from decimal import Decimal

import anyio
import pytest

from orchestrator import Agent
from orchestrator.server import Offer
from orchestrator.testing import Cut, Reject, Say, SimulatedProvider
from tests.server.serving import MODEL, workers
from tests.server.test_serve import serving

pytestmark = pytest.mark.anyio

AGENT = Agent(MODEL, max_output_tokens=256)
PROMPTS = [f"ticket {number}" for number in range(20)]


def dear(request):
    return Say("Done.", output_tokens=250)


async def at_rest(client, path):
    return await client.once(path, lambda job: job["state"] not in ("queued", "running"))


@pytest.mark.slow
async def test_a_job_is_topped_up_and_retried_within_its_cap(tmp_path):
    faults = {"ticket 2": Reject(400)}
    agents = {"chat": Offer(AGENT, max_usd="0.03", job_max_usd="0.5")}
    async with workers(tmp_path, lambda r: faults.pop(r.prompt, None) or dear(r), agents=agents) as (provider, ada):
        path = "/jobs/" + (await ada.post("/jobs", prompts=PROMPTS))["id"]
        dry = await at_rest(ada, path)
        assert (dry["state"], dry["max_usd"]) == ("budget_exhausted", Decimal("0.03"))
        for tail in ("top-ups", "retry"):
            refused = await ada.calling_as("bob").refusal("POST", f"{path}/{tail}", {"max_usd": 0.1})
            assert refused == (404, "not_found")
        assert await ada.refusal("POST", f"{path}/top-ups", {"max_usd": 0.000001}) == (409, "ceiling_too_low")
        too_much = await ada.send("POST", f"{path}/top-ups", {"max_usd": "0.5"})
        [(step, most)] = re.findall(r"POST (\S+) with a max_usd of at most \$([\d.]+\d)", dry["message"])
        assert too_much.json()["error"]["message"].endswith(f"at most ${most}.")
        body = {"max_usd": most, "key": "k"}
        assert [(await ada.send("POST", step, body)).status_code for _ in range(2)] == [201, 200]
        ended = await at_rest(ada, path)
        assert ended["counts"] == {"completed": 19, "failed": 1} and ended["message"].endswith(f"POST {path}/retry.")
        [failed] = [each for each in (await ada.get(f"{path}/items"))["items"] if each["state"] == "failed"]
        assert (await ada.send(*re.findall(r"(POST) (\S+)\.", failed["result"]["message"])[0])).status_code == 200
        done = await at_rest(ada, path)
        assert (done["state"], done["max_usd"], done["top_ups"]) == ("completed", Decimal("0.5"), 1)
        assert done["message"] is None
        assert done["cost"]["cost_usd"] == provider.invoice_usd
        assert await ada.refusal("POST", f"{path}/top-ups", {"max_usd": 0.01}) == (403, "ceiling_too_high")
        assert await ada.refusal("POST", f"{path}/top-ups", {}) == (422, "invalid_request")


async def test_a_job_that_has_its_whole_cap_is_never_told_to_top_up(tmp_path):
    async with workers(tmp_path, dear, agents={"chat": Offer(AGENT, max_usd="0.03")}) as (_, ada):
        path = "/jobs/" + (await ada.post("/jobs", prompts=PROMPTS))["id"]
        assert (await at_rest(ada, path))["message"].endswith("Put the prompts that are left in a new job.")
        for usd in (0.000001, 0.03):
            assert await ada.refusal("POST", f"{path}/top-ups", {"max_usd": usd}) == (403, "ceiling_too_high")


@pytest.mark.slow
async def test_no_road_and_no_race_passes_the_cap(tmp_path, record):
    options = {"agents": {"chat": Offer(AGENT, max_usd="0.06")}, "orchestrator": {"record": record.location}}
    async with workers(tmp_path, dear, count=2, **options) as (provider, *clients):
        ada = clients[0]
        assert await ada.refusal("POST", "/jobs", {"prompts": PROMPTS, "max_usd": 1}) == (403, "ceiling_too_high")
        path = "/jobs/" + (await ada.post("/jobs", prompts=PROMPTS, max_usd="0.02", key="job"))["id"]
        for round_ in range(3):
            await at_rest(ada, path)
            async with anyio.create_task_group() as tasks:
                for number in range(8):
                    body = {"max_usd": f"0.0{20 + 3 * number}", "key": f"{round_}/{number}"}
                    tasks.start_soon(clients[number % 2].send, "POST", f"{path}/top-ups", body)
            await ada.post("/jobs", prompts=PROMPTS, max_usd="0.06", key="job")
        job = await at_rest(ada, path)
        assert job["top_ups"] and Decimal("0.02") < provider.invoice_usd <= job["max_usd"] <= Decimal("0.06")


async def test_a_retry_counts_as_an_unfinished_job(tmp_path):
    async with workers(tmp_path, dear, run_jobs=False) as (_, ada):
        first, second = ["/jobs/" + (await ada.post("/jobs", prompts=["Go."]))["id"] for _ in range(2)]
        await ada.post(f"{first}/cancel")
        ada.set_limits(jobs_per_caller=1)
        assert await ada.refusal("POST", f"{first}/retry") == (429, "too_many_jobs")
        await ada.post(f"{second}/cancel")
        assert (await ada.post(f"{first}/retry"))["state"] == "queued"


async def test_a_job_whose_cost_is_unknown_is_not_topped_up(tmp_path):
    async with workers(tmp_path, Cut("par"), agents={"chat": Offer(AGENT, job_max_usd=9)}) as (_, ada):
        path = "/jobs/" + (await ada.post("/jobs", prompts=["Go."]))["id"]
        await at_rest(ada, path)
        assert await ada.refusal("POST", f"{path}/top-ups", {"max_usd": 2}) == (409, "cost_unknown")


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_serve_takes_the_cap(tmp_path, environment_for, anyio_backend):
    with SimulatedProvider("Done.") as provider:
        flags = ("--model", MODEL, "--no-jobs", "--job-max-usd", "3")
        async with serving(tmp_path, environment_for(provider), *flags) as (_, client):
            path = "/jobs/" + (await client.post("/jobs", prompts=["Go."]))["id"] + "/top-ups"
            assert await client.refusal("POST", path, {"max_usd": 3.01}) == (403, "ceiling_too_high")
            assert (await client.post(path, max_usd=3))["max_usd"] == 3
