"""PDFs and images over HTTP."""

import pytest

from orchestrator.server import Limits
from orchestrator.testing import Reject, Stall
from tests.documents.samples import INVOICE, LEASE, PNG, encoded, pages
from tests.server.serving import workers

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("midday")]


def inline(*files):
    return [{"base64": encoded(each)} for each in files]


@pytest.mark.slow
async def test_a_run_and_a_job_take_inline_files(tmp_path):
    async with workers(tmp_path, pages) as (provider, client):
        session = await client.session()
        documents = [{"base64": encoded(LEASE + bytes(2**21)), "name": "lease.pdf"}]
        run = await client.post(f"{session}/runs", prompt="Read.", documents=documents, images=inline(PNG))
        assert (run["result"]["text"], run["result"]["tier"]) == ("[3] and 1 images", "untrusted")
        assert provider.requests[0].documents[0].name == "lease.pdf"
        assert (await client.get(f"{session}/messages"))["messages"][0]["text"] == "Read."

        prompts = ["Read.", {"text": "Read.", "documents": inline(INVOICE)}]
        job = "/jobs/" + (await client.post("/jobs", prompts=prompts, images=inline(PNG)))["id"]
        await client.once(job, lambda found: found["state"] == "completed")
        items = (await client.get(f"{job}/items"))["items"]
        assert [item["result"]["text"] for item in items] == ["[] and 1 images", "[1] and 1 images"]
        assert (await client.settled_cost())["cost"]["cost_usd"] == provider.invoice_usd


async def test_a_client_is_told_how_to_go_on_after_a_refused_file(tmp_path):
    async with workers(tmp_path, [Reject(400, "Secret cause")]) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Read.", documents=inline(LEASE))
    assert "send another prompt" in run["result"]["message"] and "Secret" not in run["result"]["message"]


async def test_forks_cannot_fill_the_memory_with_copies_of_a_file(tmp_path):
    options = {"limits": Limits(body_bytes=2_000, file_bytes=5_000), "orchestrator": {"drain_seconds": 0}}
    async with workers(tmp_path, lambda request: Stall() if request.turn else "Read.", **options) as (_, client):
        session = await client.session()
        await client.post(f"{session}/runs", prompt="Read.", documents=inline(document := LEASE + bytes(3_500)))
        for _ in range(250_000 // len(encoded(document))):
            fork = await client.post(f"{session}/forks")
            await client.post(f"/sessions/{fork['id']}/runs", prompt="On.", mode="background")
        assert await client.refusal("POST", f"{session}/runs", {"prompt": "On."}) == (429, "too_many_files")


async def test_no_path_or_address_is_taken_and_the_limits_hold(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(LEASE)
    limits = Limits(body_bytes=2_000, file_bytes=5_000, daily_bytes_per_caller=100_000)
    async with workers(tmp_path, [], limits=limits) as (_, client):
        runs = f"{await client.session()}/runs"
        for documents in ([str(path)], [{"path": str(path)}], [{"base64": str(path)}], str(path), inline(PNG)):
            assert await client.refusal("POST", runs, {"prompt": "Hi", "documents": documents}) == (
                422,
                "invalid_request",
            )
            body = {"prompts": [{"text": "Hi", "documents": documents}]}
            assert await client.refusal("POST", "/jobs", body) == (422, "invalid_request")
        assert await client.refusal("POST", runs, {"documents": inline(LEASE)}) == (422, "invalid_request")
        for body in ({"prompt": "Hi", "documents": inline(LEASE + bytes(4_500))}, {"prompt": "x" * 2_000}):
            assert await client.refusal("POST", runs, body) == (413, "body_too_large")
        body = {"prompts": ["Hi"] * 95, "documents": inline(LEASE + bytes(3_000))}
        assert await client.refusal("POST", "/jobs", body) == (429, "too_much_stored")
        client.set_limits(file_bytes=0)
        assert await client.refusal("POST", runs, {"prompt": "Hi", "images": inline(PNG)}) == (413, "body_too_large")
