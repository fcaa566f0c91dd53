"""A bill above a request's bound closes the ceilings above it until the operator signs for it."""

import json
import threading
from decimal import Decimal

import anyio
import pytest

from orchestrator import Agent, KnownCost, UsageError
from orchestrator.testing import Prices, Say, offline
from tests.cli.process import command

AGENT = Agent("anthropic:model", max_output_tokens=1_000)
PRICES = Prices(input=0, output=10)
TOO_MUCH = Say("Long.", output_tokens=3_000, ignore_cap=True)
FINE = Say("Fine.", output_tokens=100)


@pytest.mark.anyio
async def test_an_allowance_reopens_once_every_excess_is_signed_for_and_its_cost_stays_known(record, tmp_path, midday):
    gate = threading.Event()
    both = [Say("Long.", output_tokens=3_000, ignore_cap=True, gate=gate)] * 2
    async with offline([*both, *[FINE] * 41], prices=PRICES, record=record.location, home=tmp_path) as orch:
        allowance = await orch.allowance("acme", max_usd=5)
        root = await orch.start(AGENT, allowance=allowance, max_usd=2)
        async with anyio.create_task_group() as tasks:
            results = tasks.start_soon(root.fan_out, ["One", "Two"])
            await orch.provider.await_requests(2)
            gate.set()
        assert [result.reason for result in results.return_value] == ["bound_exceeded"] * 2
        assert "--write-off" in results.return_value[0].message
        first, second = await orch.lost(allowance.id)
        assert (first.why, first.bound_usd, first.billed_usd) == ("bound_exceeded", Decimal("0.01"), Decimal("0.03"))
        with pytest.raises(UsageError, match="nothing to attest"):
            await orch.reconcile(allowance.id, not_billed=True)

        await orch.reconcile(allowance.id, request=first.request_id, write_off=True)
        assert (await allowance.ceiling()).closed == "bound_exceeded"
        [accepted] = await orch.reconcile(allowance.id, write_off=True)
        assert (accepted.request_id, accepted.state) == (second.request_id, "accepted")
        assert [ceiling.closed for ceiling in await root.ceilings()] == [None, None]
        await root.fan_out(["Enough for a checkpoint."] * 40)

    async with offline([FINE], prices=PRICES, record=record.location, home=tmp_path) as orch:
        assert (await (await orch.resume(root.id, AGENT)).run("More")).cost_usd == Decimal("0.101")
        assert await orch.reconcile(allowance.id, write_off=True) == []
        assert (await orch.replay(allowance.id)).cost == (await orch.report(allowance.id)).cost == KnownCost(101_000)


@pytest.mark.anyio
async def test_a_job_that_an_excess_stopped_goes_on_once_that_is_signed_for():
    async with offline([TOO_MUCH, FINE], prices=PRICES) as orch:
        submitted = await orch.jobs.submit(AGENT, items=["One", "Two"], max_usd=1, concurrency=1)
        await orch.jobs.work(until_idle=True)
        job = await orch.jobs.get(submitted.job_id)
        assert job.reason == "bound_exceeded" and f"reconcile {job.session_id} --write-off" in job.message

        await orch.reconcile(job.session_id, write_off=True)
        await orch.jobs.work(until_idle=True)
        assert (await orch.jobs.get(job.job_id)).state == "completed"


@pytest.mark.slow
def test_the_command_shows_the_bill_and_signs_for_it(tmp_path):
    async def overspend():
        async with offline([TOO_MUCH], prices=PRICES, home=tmp_path / "home") as orch:
            return (await (await orch.start(AGENT, max_usd=1)).run("Go")).session_id

    session_id = anyio.run(overspend)
    listed = command("reconcile", session_id)
    assert "bound_exceeded: $0.03 was billed" in listed.stdout and "--not-billed" not in listed.stderr
    signed = command("reconcile", session_id, "--write-off", "--yes").stdout
    assert "Accepted a bill of $0.03 for 1 request that held $0.01." in signed and "open, $0.97 left" in signed
    assert json.loads(command("replay", session_id, "--output-format", "json").stdout)["cost_usd"] == 0.03
