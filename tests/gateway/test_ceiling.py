"""The promise, for programs that speak to a gateway. The simulated provider's invoice is the truth."""

import threading
from decimal import Decimal

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator.gateway import proxy
from orchestrator.testing import Cut, RateLimit, Reject, Say, ServerError, SimulatedProvider, offline
from tests.gateway.calling import BY_OUTPUT, CHAT, PATHS, ask, body, client_of, connected, message_of, raw, until

pytestmark = pytest.mark.anyio
FIVE_CENTS = Say("Done.", output_tokens=5_000)


async def crowd(gateway, clients, each=1, **fields):
    """The status of every request, with None for one that broke off."""
    statuses = []

    async def one(client):
        for _ in range(each):
            try:
                statuses.append((await client.post(CHAT, json=body(**fields))).status_code)
            except Exception:
                statuses.append(None)

    async with client_of(gateway) as client, anyio.create_task_group() as tasks:
        for _ in range(clients):
            tasks.start_soon(one, client)
    return statuses


@pytest.mark.parametrize("protocol", PATHS)
async def test_a_reply_is_booked_by_the_time_that_it_has_been_read(protocol):
    async with offline("Hello there.") as orch, orch.gateway(max_usd="1") as gateway:
        response = await ask(gateway, protocol)
        assert (response.status_code, "Hell" in response.text) == (200, True)
        assert (await gateway.cost()).usd == orch.provider.invoice_usd > 0
        result = await gateway.result()
        assert (result.outcome, result.usage, gateway.requests) == ("completed", orch.provider.requests[0].usage, 1)


async def test_a_crowd_spends_the_ceiling_and_no_more():
    async with offline(FIVE_CENTS, prices=BY_OUTPUT) as orch, orch.gateway(max_usd="1") as gateway:
        statuses = await crowd(gateway, 64, each=2)
        result = await gateway.result()
    assert (statuses.count(200), statuses.count(402)) == (20, 108)
    assert result.cost_usd == orch.provider.invoice_usd == 1
    assert (result.outcome, result.reason, result.stopped_by) == ("budget_exhausted", "max_usd", gateway.id)


@pytest.mark.parametrize("cap", [5_000, None])
async def test_cheap_calls_wait_for_room_and_none_is_refused(cap):
    async with offline(Say("Yes.", output_tokens=60), prices=BY_OUTPUT) as orch, orch.gateway(max_usd="1") as gateway:
        assert await crowd(gateway, 64, cap=cap) == [200] * 64
    assert {request.max_output_tokens for request in orch.provider.requests} == {cap or 32_768}
    assert orch.provider.peak_in_flight <= (20 if cap else 3)


async def test_the_operator_chooses_the_cap_for_a_request_that_has_none():
    async with offline("Yes.") as orch, orch.gateway(max_usd="1", max_output_tokens=700) as gateway:
        await ask(gateway, cap=None)
        await ask(gateway, cap=900)
    assert [request.max_output_tokens for request in orch.provider.requests] == [700, 900]


@pytest.mark.parametrize("protocol", PATHS)
async def test_a_spent_ceiling_is_a_402_that_names_the_limit_and_the_next_step(protocol):
    async with offline("Yes.", prices=BY_OUTPUT) as orch, orch.gateway(max_usd="0.002") as gateway:
        response = await ask(gateway, protocol)
    assert (response.status_code, response.headers["x-should-retry"]) == (402, "false")
    assert all(part in message_of(response) for part in ("$0.002", gateway.id, "higher --max-usd"))
    shape = {"anthropic": ("type", "billing_error"), "gemini": ("code", 402)}.get(protocol, ("code", "max_usd"))
    assert response.json()["error"][shape[0]] == shape[1]
    assert orch.provider.requests == []


@pytest.mark.parametrize(("tokens", "outcome"), [(100, "completed"), (5_000, "budget_exhausted")])
async def test_the_cap_is_lowered_to_what_is_left_and_a_reply_that_it_cuts_counts_as_a_stop(tokens, outcome):
    async with offline(Say("Yes.", output_tokens=tokens), prices=BY_OUTPUT) as orch:
        async with orch.gateway(max_usd="0.01") as gateway:
            response = await ask(gateway)
        assert (response.status_code, response.headers["x-orchestrator-max-output-tokens"]) == (200, "1000")
        assert orch.provider.requests[0].max_output_tokens == 1_000
        assert (await gateway.result()).outcome == outcome


@pytest.mark.parametrize("step", [Cut("Half"), Say("Whole.", omit_usage=True), ServerError()], ids=repr)
async def test_a_request_with_no_usage_closes_the_ceiling_until_it_is_reconciled(step):
    async with offline([step, "Again."], prices=BY_OUTPUT) as orch, orch.gateway(max_usd="1") as gateway:
        [first] = await crowd(gateway, 1)
        assert first == {Cut: None, Say: 200, ServerError: 500}[type(step)]
        refused = await ask(gateway)
        assert (refused.status_code, f"orchestrator reconcile {gateway.id}" in message_of(refused)) == (402, True)
        result = await gateway.result()
        assert (result.outcome, result.cost_usd, result.upper_bound_usd) == ("cost_unknown", None, Decimal("0.05"))
        await orch.reconcile(gateway.id, write_off=True)
        assert (await ask(gateway)).status_code == 200


async def test_a_loss_with_no_answer_is_told_as_the_closure_that_it_causes():
    async with offline(Cut(after="nothing")) as orch, orch.gateway(max_usd="1") as gateway:
        response = await ask(gateway)
    assert (response.status_code, response.headers["x-orchestrator-reason"]) == (402, "billing_evidence_missing")


async def test_an_allowance_counts_each_loss_and_says_how_to_raise_it():
    async with offline(Cut("Half", output_tokens=5_000), prices=BY_OUTPUT) as orch:
        async with orch.gateway(allowance=await orch.allowance("a team", max_usd="0.15")) as gateway:
            assert await crowd(gateway, 1, each=3) == [None] * 3
            assert "orchestrator allowances set 'a team' --max-usd" in message_of(await ask(gateway))
        assert (await gateway.cost()).upper_bound_usd == orch.provider.invoice_usd == Decimal("0.15")


async def test_a_providers_refusal_passes_once_and_costs_nothing():
    async with offline([Reject(400, "No such field."), RateLimit(), "Yes."]) as orch:
        async with orch.gateway(max_usd="1") as gateway:
            responses = [await ask(gateway) for _ in range(3)]
        assert [each.status_code for each in responses] == [400, 429, 200]
        assert message_of(responses[0]) == "No such field."
        assert (await gateway.cost()).usd == orch.provider.invoice_usd


async def test_a_long_pause_is_passed_on_without_asking_the_provider():
    async with offline([RateLimit(50)]) as orch, orch.gateway(max_usd="1") as gateway:
        responses = [await ask(gateway) for _ in range(2)]
    assert [(each.status_code, int(each.headers["retry-after"]) > 5) for each in responses] == [(429, True)] * 2


async def test_a_client_that_hangs_up_is_still_metered():
    gate = threading.Event()
    async with offline(Say("One two three.", gate=gate)) as orch:
        async with orch.gateway(max_usd="1") as gateway:
            async with connected(gateway, raw(gateway)) as (_, reader):
                await reader.receive_until(b"data: ", 2**16)
            gate.set()
        assert (await gateway.cost()).usd == orch.provider.invoice_usd > 0


async def test_a_client_that_hangs_up_while_it_waits_costs_nothing():
    gate = threading.Event()
    async with offline(Say("One two.", gate=gate, output_tokens=10), prices=BY_OUTPUT) as orch:
        async with orch.gateway(max_usd="0.06") as gateway, connected(gateway, raw(gateway)) as (_, reader):
            await reader.receive_until(b"data: ", 2**16)
            async with connected(gateway, raw(gateway, body(prompt="Gone."))):
                pass
            gate.set()
            assert (await ask(gateway, prompt="Later.")).status_code == 200
        assert [request.prompt for request in orch.provider.requests] == ["Hi.", "Later."]


async def test_a_wait_is_bounded_and_may_be_tried_again():
    gate = threading.Event()
    async with offline(Say("One two.", gate=gate, output_tokens=10), prices=BY_OUTPUT) as orch:
        allowance = await orch.allowance("team", max_usd="0.06")
        async with orch.gateway(allowance=allowance) as patient, connected(patient, raw(patient)) as (_, reader):
            await reader.receive_until(b"data: ", 2**16)
            async with orch.gateway(allowance=allowance, wait_seconds=0.05) as hasty:
                response = await ask(hasty)
            gate.set()
        assert (response.status_code, response.headers["x-should-retry"]) == (429, "true")
        assert ((await hasty.result()).outcome, len(orch.provider.requests)) == ("completed", 1)


async def test_a_model_with_no_card_is_refused_with_the_command_that_signs_one(monkeypatch):
    refusals = []
    with SimulatedProvider("Yes.") as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.base_url("openai"))
        async with Orchestrator() as orch, orch.gateway(on_refusal=refusals.append) as gateway:
            response = await ask(gateway)
            result = await gateway.result()
    assert (response.status_code, provider.requests) == (402, [])
    assert message_of(response).endswith("orchestrator rates sign openai-chat:served")
    assert (result.outcome, result.cost_usd) == ("cost_unknown", None)
    assert [refusal.reason for refusal in refusals] == ["no_verified_rate_card"]


@pytest.mark.parametrize("protocol", ["anthropic", "openai-responses", "gemini"])
async def test_a_request_that_its_bytes_would_stop_is_counted_first(protocol):
    async with offline("Yes.") as orch, orch.gateway(max_usd="0.20") as gateway:
        response = await ask(gateway, protocol, cap=1_000, prompt="word " * 20_000)
        assert (response.status_code, len(orch.provider.count_requests)) == (200, 1)
        assert (await gateway.cost()).usd == orch.provider.invoice_usd


async def test_the_cost_is_pending_while_a_reply_streams():
    gate = threading.Event()
    async with offline(Say("One two.", gate=gate)) as orch, orch.gateway(max_usd="1") as gateway:
        async with connected(gateway, raw(gateway)) as (_, reader):
            await reader.receive_until(b"data: ", 2**16)
            assert (await gateway.cost()).reason == "usage_pending"
            gate.set()

        async def is_known():
            return (await gateway.cost()).status == "known"

        await until(is_known)


@pytest.mark.parametrize("hangs_up", [False, True], ids=["idle", "gone while it waits"])
async def test_a_full_gateway_drops_a_connection_that_is_of_no_use(hangs_up, monkeypatch):
    monkeypatch.setattr(proxy, "descriptor_limit", lambda: 6)
    monkeypatch.setattr(proxy, "_LEAST_IDLE_SECONDS", 60 if hangs_up else 0.05)
    gate = threading.Event()
    async with offline(Say("One two.", gate=gate, output_tokens=10), prices=BY_OUTPUT) as orch:
        async with orch.gateway(max_usd="0.06") as gateway, connected(gateway, raw(gateway)) as (_, reader):
            await reader.receive_until(b"data: ", 2**16)
            async with connected(gateway, raw(gateway) if hangs_up else b"") as (useless, _):
                if hangs_up:
                    await useless.aclose()
                try:
                    async with connected(gateway, b"HEAD / HTTP/1.1\r\n\r\n") as (_, third):
                        with anyio.fail_after(20):
                            assert await third.receive_exactly(12) == b"HTTP/1.1 200"
                finally:
                    gate.set()
        assert len(orch.provider.requests) == 1


@pytest.mark.parametrize("period", ["month", None])
async def test_only_an_allowance_with_a_period_is_said_to_renew(period):
    async with offline("Hi.") as orch:
        allowance = await orch.allowance("team", max_usd=0, period=period)
        async with orch.gateway(allowance=allowance) as gateway:
            assert ("next period" in message_of(await ask(gateway))) == bool(period)
