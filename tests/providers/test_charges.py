"""What a provider says that a request cost."""

import pytest

from orchestrator.testing import Say, SimulatedProvider
from tests.providers.simulated import ending_from
from tests.providers.wire import DONE, chat_chunk, chat_usage, decode, sse


def reported(**usage):
    return decode("openai-chat", sse(chat_chunk("stop", content="Hi"), chat_usage(**usage)) + DONE)[0].reported_microusd


@pytest.mark.parametrize(
    ("cost", "microusd"),
    [(0, 0), (2, 2_000_000), (1e-9, 1), (0.0000113, 12), (0.000123, 123), (2.007, 2_007_000), (1e300, 10**15)],
)
def test_a_cost_is_read_as_the_decimal_that_was_written_and_rounded_up(cost, microusd):
    assert reported(cost=cost, is_byok=False, cost_details={"upstream_inference_cost": cost}) == microusd


def test_with_the_users_own_key_the_upstream_charge_is_added_to_the_fee():
    assert reported(cost=0.1, is_byok=True, cost_details={"upstream_inference_cost": 0.2}) == 300_000
    assert reported(cost=0.1, is_byok=True, cost_details=None) == 100_000


@pytest.mark.parametrize("cost", [None, -1, True, "free", {"total_cost": 1}, float("nan"), float("inf")])
def test_a_cost_that_is_no_amount_leaves_the_reply_metered(cost):
    assert reported(cost=cost, is_byok=False) is None


def test_another_hosts_cost_is_not_taken_for_dollars():
    assert reported(cost=250) is None


@pytest.mark.anyio
@pytest.mark.parametrize("model", ["openrouter:a/b", "openai:m", "anthropic:m"])
async def test_a_scripted_cost_is_billed_and_reported(model):
    with SimulatedProvider(Say("Hi", cost_usd="0.204")) as simulated:
        ending = await ending_from(simulated, model)
    assert ending.reported_microusd == simulated.invoice_microusd == 204_000


@pytest.mark.anyio
async def test_only_the_simulated_openrouter_reports_its_cost_unasked():
    with SimulatedProvider("Hi") as simulated:
        endings = [await ending_from(simulated, model) for model in ("openrouter:a/b", "groq:m")]
    assert [ending.reported_microusd for ending in endings] == [18, None]
