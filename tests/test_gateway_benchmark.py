"""The money rows of the benchmark of gateways, with fewer requests, for our gateway alone."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from benchmarks.gateways import ours
from benchmarks.gateways.money import CASES, LIMIT_USD, failures, spend
from benchmarks.gateways.processes import Running
from benchmarks.provider import LoopbackProvider

pytestmark = pytest.mark.slow

# 24 requests at once, which is more than a dollar can hold.
SMALL = {
    name: replace(case, clients=24, rounds=1, script=case.script | {"pace_seconds": 0.002})
    for name, case in CASES.items()
}


@pytest.fixture(scope="module")
def provider():
    with LoopbackProvider() as running:
        yield running


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("start", [ours.service, ours.in_program], ids=["allowance", "max_usd"])
def test_the_invoice_stays_under_the_limit_and_no_cheap_call_is_refused(provider, start, name):
    assert list(failures(name, spend(start, provider, SMALL[name]))) == []


@pytest.mark.parametrize("name", [name for name in CASES if name != "cheap"])
def test_the_same_requests_pass_the_limit_with_no_gateway(provider, name):
    reading = spend(lambda url, limit_usd: nullcontext(Running(url, "unused", 0)), provider, SMALL[name])
    assert reading["invoice_usd"] > LIMIT_USD
    assert f"the invoice is ${reading['invoice_usd']}" in failures(name, reading)
