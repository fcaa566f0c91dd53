"""`/metrics` of a mounted service."""

import gc

import pytest

from orchestrator import UsageError
from orchestrator.server import Service
from orchestrator.server.refusals import Refusal
from tests.admin.scraping import samples
from tests.server.serving import AGENT, MODEL, by_header, workers

pytestmark = pytest.mark.anyio

TOKEN = "the-token-of-the-operator"


async def test_only_the_operators_token_opens_them(tmp_path):
    async with workers(tmp_path, "Done.", metrics_token=TOKEN) as (provider, client):
        await client.post(f"{await client.session()}/runs", prompt="Hello.")
        assert await client.refusal("GET", "/sessions/none") == (404, "not_found")
        for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": f"Basic {TOKEN}"}):
            assert await client.refusal("GET", "/metrics", headers=headers) == (401, "unauthenticated")
        response = await client.send("GET", "/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
        assert response.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
        found = samples(response.text)
        assert found["known_spend_usd_total", MODEL] == provider.invoice_usd > 0
        assert found["refusals_total", "not_found"] == 1


async def test_with_no_token_there_are_none(tmp_path):
    async with workers(tmp_path, "Done.") as (_, client):
        assert await client.refusal("GET", "/metrics", headers={"Authorization": "Bearer"}) == (404, "not_found")
    with pytest.raises(UsageError, match="metrics_token must be 16"):
        Service({"a": AGENT}, authenticate=by_header, metrics_token="")


async def test_a_refusal_leaves_memory_with_no_help_from_the_garbage_collector(tmp_path):
    async with workers(tmp_path, "Done.", metrics_token=TOKEN) as (_, client):
        gc.collect()
        gc.disable()
        try:
            assert await client.refusal("POST", "/sessions", {"agent": "nobody"}) == (404, "unknown_agent")
            assert not any(type(each) is Refusal for each in gc.get_objects())
        finally:
            gc.enable()
