"""The ceiling, judged by the invoice of a provider that does its own arithmetic."""

import errno
import threading
from collections import Counter
from decimal import Decimal

import pytest

from orchestrator import (
    Agent,
    BudgetExhausted,
    CapLowered,
    CostUnknown,
    ModelSettings,
    Orchestrator,
    Retry,
    UsageError,
    Waiting,
    tool,
)
from orchestrator.pricing.signing import revoke_cards, sign_card
from orchestrator.testing import Cut, Prices, RateLimit, Reject, Say, SimulatedProvider, offline

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-4-5"
MODELS = [MODEL, "openai:gpt-5", "openai-chat:gpt-5", "gemini:gemini-2.5-pro"]
OUTPUT_ONLY = Prices(input=0, output=10)  # 1,000 tokens cost a cent.
QUICK = Retry(first_delay_seconds=0.001)


@tool
async def step() -> str:
    """Take a step."""
    return "ok"


def prompts(count):
    return [f"Task {number}" for number in range(count)]


def outcomes(results):
    return Counter((result.outcome, result.reason) for result in results)


@pytest.fixture
def signed(tmp_path, monkeypatch):
    """Opens an ordinary orchestrator on a home folder, with a card of the test's choosing."""

    def open_with(provider, model=MODEL, **card):
        for name, value in provider.environment().items():
            monkeypatch.setenv(name, value)
        if card:
            sign_card(tmp_path / "home", model, context_window=200_000, **card)
        return Orchestrator()

    return open_with


@pytest.mark.parametrize("model", MODELS)
async def test_64_forks_use_most_of_one_dollar_and_no_more(model):
    async with offline(Say("Done.", output_tokens=3_300, delay_seconds=0.05)) as orch:
        session = await orch.start(Agent(model), max_usd="1.00")
        results = await session.fan_out(prompts(64))
        invoice = orch.provider.invoice_usd
        assert Decimal("0.90") <= invoice <= 1
        assert (await session.cost()).usd == invoice == sum(result.cost_usd for result in results)
        assert (await orch.replay(session.id)).cost.usd == invoice
        assert orch.provider.peak_in_flight > 1
    assert set(outcomes(results)) == {("completed", None), ("budget_exhausted", "max_usd")}
    assert {result.stopped_by for result in results} == {None, session.id}


async def test_holds_make_forks_wait_and_refuse_no_one():
    events = []
    async with offline(Say("Done.", output_tokens=100, delay_seconds=0.02), prices=OUTPUT_ONLY) as orch:
        session = await orch.start(Agent(MODEL, max_output_tokens=10_000), max_usd="0.50")
        results = await session.fan_out(prompts(32), on_event=events.append)
        assert 1 < orch.provider.peak_in_flight <= 5
    assert outcomes(results) == {("completed", None): 32}
    assert {event.ceiling for event in events if isinstance(event, Waiting)} == {session.id}


async def test_a_request_that_may_pass_a_tier_is_held_at_its_rates():
    prices = Prices(input=1, output=1, above={200_000: Prices(input=2, output=2)})
    gate = threading.Event()
    async with offline(Say("Done.", gate=gate), prices=prices, window_tokens=1_000_000) as orch:
        session = await orch.start(Agent(MODEL, max_output_tokens=1_000), max_usd=5)
        async with session.stream("x" * 210_000) as events:
            await orch.provider.await_requests(1)
            [ceiling] = await session.ceilings()
            cost = await session.cost()
            gate.set()
            await events.result()
    assert Decimal("0.42") < ceiling.held_usd < Decimal("0.43")
    assert (cost.status, cost.reason, cost.usd, cost.upper_bound_usd) == (
        "unknown",
        "usage_pending",
        None,
        ceiling.held_usd,
    )


async def test_the_tier_is_chosen_for_each_request():
    prices = Prices(input=1, output=1, above={200_000: Prices(input=2, output=2)})
    async with offline(Say("Done.", input_tokens=30_000, output_tokens=10), prices=prices) as orch:
        session = await orch.start(Agent("openai:gpt-5"), max_usd=5)
        await session.fan_out(["x" * 40_000] * 10)
        assert (await session.cost()).usd == Decimal("0.3001")


async def test_cached_prompt_tokens_pay_the_cache_rate_alone():
    reply = Say("Done.", input_tokens=200, cache_read_tokens=800, output_tokens=1)
    async with offline(reply, prices=Prices(input=10, output=0, cache_read=1)) as orch:
        result = await (await orch.start(Agent("openai-chat:gpt-5"), max_usd=1)).run("Hi")
        assert orch.provider.requests[0].usage.all_input_tokens == 1_000
    assert (result.usage.input_tokens, result.usage.cache_read_tokens) == (200, 800)
    assert result.cost_usd == Decimal("0.0028")


@pytest.mark.parametrize(
    "reply",
    [Say("Hi", cache_write_tokens=50), Say("Hi", service_tier="priority"), Say("Hi", served_model="claude-opus-4-1")],
)
async def test_usage_that_the_card_does_not_price_closes_the_ceiling(signed, reply):
    with SimulatedProvider(reply) as provider:
        async with signed(provider, input=3, output=15) as orch:
            session = await orch.start(Agent(MODEL), max_usd=1)
            first, second = await session.run("One"), await session.run("Two")
        assert len(provider.requests) == 1
    assert (first.text, first.cost_usd, first.upper_bound_usd) == ("Hi", None, None)
    assert {(each.outcome, each.reason, each.cost_reason) for each in (first, second)} == {
        ("cost_unknown", "unpriced_usage", "unpriced_usage")
    }


async def test_a_card_with_no_cache_rates_is_never_made_to_write_a_cache(signed):
    with SimulatedProvider("Hi") as provider:
        async with signed(provider, input=3, output=15) as orch:
            result = await (await orch.start(Agent(MODEL), max_usd=1)).run("word " * 5_000)
        assert result.cost_usd == provider.invoice_usd


async def test_a_misspelt_model_sends_nothing_under_a_ceiling(signed):
    with SimulatedProvider("Hi") as provider:
        async with signed(provider, input=3, output=15) as orch:
            result = await (await orch.start(Agent("anthropic:claude-sonet-4-5"), max_usd=1)).run("Hi")
        assert provider.requests == []
    assert (result.outcome, result.reason, result.cost_usd) == ("cost_unknown", "no_verified_rate_card", None)
    assert "orchestrator rates sign anthropic:claude-sonet-4-5" in result.message
    with pytest.raises(CostUnknown):
        result.raise_for_outcome()


@pytest.mark.parametrize("reply", ["Hi", Cut("Hi"), Reject(400)])
async def test_with_no_card_the_cost_is_unknown_and_a_later_ceiling_starts_closed(signed, reply):
    with SimulatedProvider(reply) as provider:
        async with signed(provider) as orch:
            agent = Agent(MODEL, retry=Retry(attempts=1))
            result = await (await orch.start(agent)).run("Hi")
        async with signed(provider, input=3, output=15) as orch:
            again = await (await orch.resume(result.session_id, agent, max_usd=5)).run("More")
        assert len(provider.requests) == 1
    assert (result.cost_usd, result.cost_reason, result.upper_bound_usd) == (None, "no_verified_rate_card", None)
    assert (again.outcome, again.reason) == ("cost_unknown", "no_verified_rate_card")


async def test_revoking_a_card_changes_no_past_cost(signed, tmp_path):
    with SimulatedProvider("Hi") as provider:
        async with signed(provider, input=3, output=15) as orch:
            result = await (await orch.start(Agent(MODEL), max_usd=1)).run("Hi")
        revoke_cards(tmp_path / "home", lambda card: True)
        async with Orchestrator() as orch:
            assert (await orch.replay(result.session_id)).cost.usd == result.cost_usd > 0
            assert (await orch.replay(result.session_id, trust=False)).cost.reason == "unverified_record"
            assert (await (await orch.resume(result.session_id)).run("More")).reason == "no_verified_rate_card"


@pytest.mark.parametrize("change", ["revoked", "replaced"])
async def test_a_request_that_waits_is_not_sent_under_a_card_that_has_gone(signed, tmp_path, monkeypatch, change):
    monkeypatch.setattr("orchestrator.pricing.files.RECHECK_SECONDS", 0)
    gate = threading.Event()
    with SimulatedProvider(Say("Hi", output_tokens=100, gate=gate)) as provider:
        async with signed(provider, input=0, output=10) as orch:
            root = await orch.start(Agent(MODEL), max_usd="0.10")  # Room for one hold.
            async with (await root.spawn()).stream("First") as first:
                await provider.await_requests(1)
                async with (await root.spawn()).stream("Waits") as second:
                    while not isinstance(await anext(second), Waiting):
                        pass
                    if change == "revoked":
                        revoke_cards(tmp_path / "home", lambda card: True)
                    else:
                        sign_card(tmp_path / "home", MODEL, context_window=200_000, input=0, output=11)
                    gate.set()
                    early, late = await first.result(), await second.result()
    assert early.cost_usd == Decimal("0.001")
    if change == "revoked":
        assert (late.reason, len(provider.requests)) == ("no_verified_rate_card", 1)
    else:
        assert late.cost_usd == Decimal("0.0011")


async def test_a_rates_file_that_cant_be_opened_just_now_is_read_later(signed, tmp_path, monkeypatch):
    def no_descriptors(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("orchestrator.pricing.files.RECHECK_SECONDS", 0)
    with SimulatedProvider(Say("Hi", output_tokens=100)) as provider:
        async with signed(provider, input=0, output=10) as orch:
            root = await orch.start(Agent(MODEL), max_usd=1)
            sign_card(tmp_path / "home", MODEL, context_window=200_000, input=0, output=20)
            with monkeypatch.context() as shortage:
                shortage.setattr("orchestrator.pricing.files.open", no_descriptors, raising=False)
                during = await (await root.spawn()).run("Hi")
            after = await (await root.spawn()).run("Hi")
    assert (during.cost_usd, after.cost_usd) == (Decimal("0.001"), Decimal("0.002"))


async def test_a_ceiling_of_zero_sends_nothing_even_for_free():
    async with offline("Hi", prices=Prices(input=0, output=0)) as orch:
        result = await (await orch.start(Agent(MODEL), max_usd=0)).run("Hi")
        assert orch.provider.requests == []
    with pytest.raises(BudgetExhausted) as raised:
        result.raise_for_outcome()
    assert raised.value.args == ("max_usd",)


async def test_a_provider_side_tool_is_refused_under_a_ceiling():
    settings = ModelSettings(provider_tools=({"type": "web_search_20250305", "name": "web_search"},))
    async with offline("Hi") as orch:
        result = await (await orch.start(Agent(MODEL, settings=settings), max_usd=1)).run("Hi")
        assert orch.provider.requests == []
    assert (result.outcome, result.reason) == ("cost_unknown", "unpriced_usage")


async def test_a_child_at_its_own_ceiling_keeps_its_text_and_the_parent_goes_on():
    events = []
    async with offline([Say("word " * 4_000), "Fine."], prices=OUTPUT_ONLY) as orch:
        parent = await orch.start(Agent(MODEL), max_usd=1)
        child = await parent.fork(max_usd="0.01")
        cut = await child.run("Write at length.", on_event=events.append)
        after = await parent.run("Go on.")
    assert (cut.outcome, cut.reason, cut.stopped_by) == ("budget_exhausted", "max_usd", child.id)
    assert cut.text.startswith("word word") and cut.cost_usd == cut.max_usd == Decimal("0.01")
    assert CapLowered(child.id, child.id, 1_000) in events
    assert after.outcome == "completed"


async def test_the_root_pays_for_a_grandchild_and_no_child_can_widen_its_ceiling():
    async with offline(Say("Done.", output_tokens=2_000), prices=OUTPUT_ONLY) as orch:
        root = await orch.start(Agent(MODEL), max_usd="0.021")
        grandchild = await (await root.fork()).spawn(max_usd=100)
        assert (await grandchild.run("One")).outcome == "completed"
        assert (await root.cost()).usd == Decimal("0.02")
        assert (await grandchild.run("Two")).stopped_by == root.id


async def test_a_group_ceiling_and_a_ceiling_for_each_both_hold():
    async with offline(Say("Done.", output_tokens=1_000), prices=OUTPUT_ONLY) as orch:
        root = await orch.start(Agent(MODEL, max_output_tokens=1_000), max_usd=1)
        grouped = await root.fan_out(prompts(10), max_usd="0.05")
        each = await root.fan_out(prompts(3), max_usd_each="0.001")
    assert outcomes(grouped) == {("completed", None): 5, ("budget_exhausted", "max_usd"): 5}
    assert {result.stopped_by[:8] for result in grouped if result.stopped_by} == {"fan_out:"}
    assert [result.stopped_by for result in each] == [result.session_id for result in each]


@pytest.mark.parametrize("model", MODELS)
async def test_a_cut_stream_closes_the_ceiling_for_siblings_and_for_good(model, tmp_path):
    async with offline([Cut("Half an ans")], home=tmp_path) as orch:
        root = await orch.start(Agent(model), max_usd=1)
        cut = await (await root.fork()).run("One")
        sibling = await (await root.fork()).run("Two")
        invoice = orch.provider.invoice_usd
    async with offline([], home=tmp_path) as orch:
        resumed = await (await orch.resume(root.id, Agent(model))).run("Three")
    for result in (cut, sibling, resumed):
        assert (result.outcome, result.reason, result.stopped_by) == (
            "cost_unknown",
            "billing_evidence_missing",
            root.id,
        )
    assert cut.text == "Half an ans"
    assert cut.cost_usd is None and cut.known_usd == 0 < invoice <= cut.upper_bound_usd


@pytest.mark.slow
async def test_none_of_a_thousand_queued_requests_is_sent_after_a_loss():
    steps = [Say("Done.", output_tokens=1)] * 9 + [Cut("Half")]
    async with offline(steps, prices=OUTPUT_ONLY) as orch:
        # There is room for one hold at a time, so all the others are queued.
        root = await orch.start(Agent(MODEL, max_output_tokens=60_000), max_usd=1)
        results = await root.fan_out(prompts(1_000))
        assert len(orch.provider.requests) == 10
    assert outcomes(results) == {("completed", None): 9, ("cost_unknown", "billing_evidence_missing"): 991}


async def test_requests_in_flight_at_a_loss_finish_and_are_booked():
    gate = threading.Event()
    async with offline([Say("Slow but whole.", gate=gate), Cut("Half")]) as orch:
        root = await orch.start(Agent(MODEL), max_usd=1)
        async with (await root.fork()).stream("One") as slow:
            await orch.provider.await_requests(1)
            await (await root.fork()).run("Two")
            gate.set()
            result = await slow.result()
        assert result.outcome == "completed"
        assert (await root.cost()).known_usd == result.cost_usd == Decimal(orch.provider.requests[0].microusd) / 10**6


async def test_a_whole_reply_with_no_usage_is_kept_and_its_cost_is_unknown():
    async with offline(Say("Whole.", omit_usage=True)) as orch:
        capped = await (await orch.start(Agent("openai-chat:gpt-5"), max_usd=1)).run("Hi")
        uncapped = await (await orch.start(Agent("openai-chat:gpt-5"))).run("Hi")
    assert (capped.outcome, uncapped.outcome) == ("cost_unknown", "completed")
    assert {(each.text, each.cost_usd, each.cost_reason) for each in (capped, uncapped)} == {
        ("Whole.", None, "billing_evidence_missing")
    }


async def test_a_server_that_ignores_the_cap_is_booked_in_full_and_closes_the_ceiling():
    async with offline(Say("Long.", output_tokens=50_000, ignore_cap=True)) as orch:
        session = await orch.start(Agent("openai-chat:gpt-5", max_output_tokens=300), max_usd=10)
        first, second = await session.run("One"), await session.run("Two")
        assert first.cost_usd == second.cost_usd == orch.provider.invoice_usd > Decimal("0.75")
    assert {(each.outcome, each.reason) for each in (first, second)} == {("cost_unknown", "bound_exceeded")}


async def test_an_unbilled_rejection_is_retried_at_no_cost_and_any_other_status_is_a_loss():
    async with offline([RateLimit(0.01), Reject(529), "Done.", Reject(502)]) as orch:
        session = await orch.start(Agent(MODEL, retry=QUICK), max_usd=1)
        assert (await session.run("One")).cost_usd == orch.provider.invoice_usd
        assert (await session.run("Two")).reason == "billing_evidence_missing"


async def test_a_card_with_no_unbilled_statuses_closes_on_a_429(signed):
    with SimulatedProvider([RateLimit()]) as provider:
        async with signed(provider, input=3, output=15, unbilled_statuses=()) as orch:
            assert (await (await orch.start(Agent(MODEL), max_usd=1)).run("Hi")).outcome == "cost_unknown"


async def test_a_refused_connection_costs_nothing(signed):
    with SimulatedProvider([]) as provider:
        orchestrator = signed(provider, input=3, output=15)
    async with orchestrator as orch:
        result = await (await orch.start(Agent(MODEL, retry=QUICK), max_usd=1)).run("Hi")
    assert (result.outcome, result.reason, result.cost_usd) == ("failed", "connection_failed", 0)


async def test_resume_tightens_and_never_widens():
    async with offline(Say("Done.", output_tokens=1_000), prices=OUTPUT_ONLY) as orch:
        first = await (await orch.start(Agent(MODEL), max_usd=1)).run("One")
        for asked in (None, 5):
            session = await orch.resume(first.session_id, max_usd=asked)
            assert session.max_usd == 1 and "$1.00 stays" in session.notice
        stopped = await (await orch.resume(first.session_id, max_usd="0.005")).run("Two")
        assert (stopped.reason, stopped.max_usd) == ("max_usd", Decimal("0.005"))

        with pytest.raises(UsageError, match="needs a new one"):
            await orch.start(Agent(MODEL), history=first.session_id)
        fresh = await (await orch.start(Agent(MODEL), history=first.session_id, max_usd=1)).run()
        assert (fresh.outcome, fresh.cost_usd) == ("completed", Decimal("0.01"))
        assert [message.text for message in orch.provider.requests[-1].messages] == ["One", "Done.", "Two"]


async def test_tightening_judges_waiters_again_and_lets_holds_stand():
    gate = threading.Event()
    async with offline([Say("Done.", output_tokens=1, gate=gate)], prices=OUTPUT_ONLY) as orch:
        root = await orch.start(Agent(MODEL), max_usd="0.10")
        async with (await root.spawn()).stream("Held") as held:
            await orch.provider.await_requests(1)
            async with (await root.spawn()).stream("Waits") as waiting:
                async for event in waiting:
                    if isinstance(event, Waiting):
                        await orch.resume(root.id, max_usd=0)
                assert (await waiting.result()).reason == "max_usd"
            gate.set()
            assert (await held.result()).outcome == "completed"


@pytest.mark.parametrize("fault", ["raises", "underprices"])
async def test_a_failing_pricing_strategy_gives_unpriced_usage(signed, tmp_path, fault):
    from dataclasses import replace

    from orchestrator.pricing.cards import load_pricing
    from orchestrator.pricing.keys import load_trust

    with SimulatedProvider("Hi") as provider:
        signed(provider, input=3, output=15)
        real = load_pricing(tmp_path / "home", load_trust(tmp_path / "home"))

        class Faulty:
            terms = staticmethod(real.terms)

            def project(self, sample):
                return 1 / 0 if fault == "raises" else replace(real.project(sample), microusd=0)

        async with Orchestrator(pricing=Faulty()) as orch:
            result = await (await orch.start(Agent(MODEL), max_usd=1)).run("Hi")
    assert (result.outcome, result.cost_reason) == ("cost_unknown", "unpriced_usage")
