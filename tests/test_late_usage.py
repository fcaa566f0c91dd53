"""Usage that a provider gives after its request was lost, and drains that wait while bytes come."""

from functools import partial

import anyio
import pytest

from actors.dispatch.endings import Failure, Lost, Metered
from orchestrator import Usage
from tests.test_budget_client import REQUEST_MICROUSD, budget, quote  # noqa: F401

pytestmark = pytest.mark.anyio

USAGE = Usage(input_tokens=100, output_tokens=10)


async def get_cut(look_up, permit):
    permit.sending()
    return Lost(Failure("stream_cut", "Cut."), look_up=look_up)


async def lose(budget, look_up):  # noqa: F811
    async with budget.run("root", "root") as run:
        return await run.spend(quote(budget), partial(get_cut, look_up))


async def test_the_ceiling_closes_first_and_reopens_by_the_usage_that_is_found(budget):  # noqa: F811
    is_listed = anyio.Event()

    async def look_up():
        await is_listed.wait()
        return Metered(USAGE)

    await budget.open_account("root", "root", max_microusd=1_000_000)
    assert (await lose(budget, look_up)).closed.reason == "billing_evidence_missing"
    drained = budget.drain()
    assert (await budget.statement("root", "root")).ceilings[0].closed
    is_listed.set()
    await drained.receive()
    statement = await budget.statement("root", "root")
    assert (statement.cost.microusd, statement.usage, statement.ceilings[0].closed) == (200, USAGE, None)


@pytest.mark.parametrize(
    ("found", "closed", "charged"),
    [
        (None, None, REQUEST_MICROUSD),
        (SystemExit(), None, REQUEST_MICROUSD),
        ("nonsense", None, REQUEST_MICROUSD),
        (Metered(Usage()), None, REQUEST_MICROUSD),
        (Metered(USAGE, reported_microusd=900), None, REQUEST_MICROUSD),
        (Metered(USAGE, reported_microusd=90_000), "unpriced_usage", 90_000),
        (Metered(Usage(input_tokens=50_000)), "bound_exceeded", 50_000),
    ],
)
async def test_a_look_up_with_no_price_leaves_the_loss_unless_it_shows_a_passed_bound(budget, found, closed, charged):  # noqa: F811
    async def look_up():
        if isinstance(found, BaseException):
            raise found
        return found

    await budget.set_allowance("root", 1_000_000, None)
    assert (await lose(budget, look_up)).closed is None
    await budget.drain().receive()
    [ceiling] = (await budget.statement("root", "root")).ceilings
    assert (ceiling.closed, ceiling.charged_microusd) == (closed, charged)


async def test_a_cut_drain_does_not_wait_for_a_look_up(budget):  # noqa: F811
    await budget.open_account("root", "root", max_microusd=1_000_000)
    await lose(budget, anyio.sleep_forever)
    with anyio.fail_after(30):
        await budget.drain(cut=True).receive()
    assert (await budget.statement("root", "root")).ceilings[0].closed
