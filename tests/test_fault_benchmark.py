"""The benchmark of a failing provider, small and with many more faults. No reply goes silent, since that is timed."""

from dataclasses import replace

import pytest

from benchmarks.faults.checks import EXERCISED, judge
from benchmarks.faults.tenants import Plan, run_tenants
from benchmarks.faults.trials import run_trials

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SMALL = Plan(tenants=4, messages=320, fault_share=0.05, silence_seconds=None)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tenants_keep_going_within_their_limits_through_faults_and_a_kill(anyio_backend):
    verdicts = judge(*await run_tenants(SMALL))
    assert {name: cases for name, cases in verdicts.items() if cases} == {}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_allowances_that_close_lock_tenants_out(anyio_backend):
    verdicts = judge(*await run_tenants(replace(SMALL, messages=120, on_loss="close")))
    assert any("closed as billing_evidence_missing" in case for case in verdicts["No tenant is locked out"])
    assert {name for name, cases in verdicts.items() if cases} - {EXERCISED} == {"No tenant is locked out"}


async def test_a_max_usd_closes_at_the_first_real_loss_and_at_nothing_else():
    cases, attempts, _ = await run_trials(4, seed=1, silence_seconds=None)
    assert cases == []
    assert sum(each.is_real_loss for each in attempts) == 4
    assert any(each.fault and not each.is_real_loss for each in attempts)
