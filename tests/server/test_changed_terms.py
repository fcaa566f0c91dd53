"""A run learns from its own commit whether the host's terms have changed, so each change must still reach it."""

from dataclasses import replace
from decimal import Decimal

import pytest

from orchestrator.server import Offer
from tests.server.serving import AGENT, workers
from tests.server.test_costs import Page

pytestmark = pytest.mark.anyio


async def test_an_old_sessions_next_run_records_the_hosts_allowance(tmp_path):
    async with workers(tmp_path, "Hi.") as (_, client):
        service, runs = client.service, f"{await client.session()}/runs"

        async def after_a_run():
            await client.post(runs, prompt="Hello.")
            ceiling = await (await service.orchestrator.allowance("month/ada")).ceiling()
            return ceiling.max_usd, ceiling.on_loss

        for recorded, kept in ((30, 20), (5, 5)):  # The default only lowers.
            await service.orchestrator.allowance("month/ada", max_usd=recorded)
            assert await after_a_run() == (kept, "count")
        for allowance, on_loss in ((7, None), (3, None), (3, "close")):
            service.policy = replace(service.policy, allowance=allowance, on_loss=on_loss)
            assert await after_a_run() == (allowance, on_loss or "count")


async def test_a_lower_offer_reaches_a_chat_that_went_on_in_a_fork(tmp_path):
    async with workers(tmp_path, "Hi.") as (_, client):
        page = Page(client)
        root = (await page.say("Hello."))[0]["messageMetadata"]["session_id"]
        again = await page.post(page.messages[:1], trigger="regenerate-message")
        page.messages[1]["id"] = again[0]["messageId"]
        client.service.policy = replace(client.service.policy, offers={"chat": Offer(AGENT, max_usd="0.5")})
        assert (await page.say("More."))[0]["messageMetadata"]["session_id"] != root
        assert (await client.get(f"/sessions/{root}"))["ceilings"][0]["max_usd"] == Decimal("0.5")
