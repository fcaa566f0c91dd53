import json
import os
import pty
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import anyio
import pytest

from actors.budget.throttle import FIRST_REST_MS, LONGEST_REST_MS, LOSSES_BEFORE_REST, Slots, Throttle
from actors.dispatch.endings import Failure, Lost, Metered
from orchestrator import Agent, NotFound, Retry, Usage, UsageError
from orchestrator.cli.main import main
from orchestrator.testing import Cut, Reject, Say, offline

in_each_loop = pytest.mark.anyio

QUICK = Retry(first_delay_seconds=0.001)
AGENT = Agent("anthropic:claude-sonnet-4-5", max_output_tokens=1000, retry=QUICK)


@in_each_loop
async def test_a_write_off_reopens_the_ceiling_and_leaves_the_cost_unknown(record):
    async with offline(["Paid.", Cut("Half"), "Whole."], record=record.location) as orch:
        began = datetime.now(UTC).replace(microsecond=0)
        root = await orch.start(AGENT, max_usd=1)
        known = (await root.run("First.")).cost_usd
        child, sibling = await root.spawn(), await root.spawn()
        assert (await child.run("Second.")).reason == "billing_evidence_missing"
        assert (await sibling.run("Third.")).stopped_by == root.id

        (lost,) = await orch.lost(sibling.id)
        assert (lost.provider_request_id, lost.session_id) == (orch.provider.requests[1].id, child.id)
        assert (lost.model, lost.state, lost.reported_usage) == (AGENT.model, "open", None)
        assert began <= lost.admitted_at <= datetime.now(UTC)

        (done,) = await orch.reconcile(sibling.id, write_off=True)
        assert [done] == await orch.lost(root.id) and done.state == "written_off"
        assert await orch.reconcile(root.id, write_off=True) == []
        (ceiling,) = await root.ceilings()
        assert (ceiling.closed, ceiling.spent_usd) == (None, known + lost.bound_usd)

        known += (await sibling.run()).cost_usd
        for cost in (await root.cost(), (await orch.replay(root.id)).cost):
            assert (cost.usd, cost.reason) == (None, "billing_evidence_missing")
            assert (cost.known_usd, cost.upper_bound_usd) == (known, known + lost.bound_usd)
            assert cost.known_usd < orch.provider.invoice_usd <= cost.upper_bound_usd


@in_each_loop
@pytest.mark.parametrize("written_off_first", [False, True])
async def test_attested_usage_makes_the_cost_known_once(record, written_off_first):
    async with offline([Cut("Half")], record=record.location) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await session.run("Hi.")
        if written_off_first:
            await orch.reconcile(session.id, write_off=True)
        (billed,) = orch.provider.requests
        attest = partial(orch.reconcile, session.id, request=billed.id, usage=billed.usage)
        assert [done.attested_usd for done in await attest()] == [orch.provider.invoice_usd]
        with pytest.raises(NotFound):
            await attest()
        replayed = await orch.replay(session.id)
        assert (replayed.cost.usd, replayed.usage) == (orch.provider.invoice_usd, billed.usage)
        assert (await session.ceilings())[0].spent_usd == orch.provider.invoice_usd


@in_each_loop
async def test_a_request_attested_as_not_billed_costs_nothing():
    async with offline([Reject(502), "Whole."]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        assert (await session.run("Hi.")).outcome == "cost_unknown"
        assert [lost.why for lost in await orch.reconcile(session.id, not_billed=True)] == ["http_502"]
        assert (await session.run()).cost_usd == orch.provider.invoice_usd


@in_each_loop
async def test_usage_attested_above_the_bound_is_booked_and_closes_the_ceiling():
    async with offline([Cut("Half")]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await session.run("Hi.")
        await orch.reconcile(session.id, usage=Usage(output_tokens=100_000))
        result = await session.run()
        assert (result.reason, result.cost_usd) == ("bound_exceeded", Decimal("1.5"))


@in_each_loop
async def test_a_written_off_unpriced_request_leaves_no_upper_bound():
    async with offline([Say("Hello.", served_model="claude-opus-4-1"), "Again."]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        assert (await session.run("Hi.")).reason == "unpriced_usage"
        await orch.reconcile(session.id, write_off=True)
        (lost,) = await orch.lost(session.id)
        assert lost.reported_usage == orch.provider.requests[0].usage and "claude-opus-4-1" in lost.why
        result = await session.run("More.")
        assert (result.outcome, result.cost_reason, result.upper_bound_usd) == ("completed", "unpriced_usage", None)


@in_each_loop
async def test_the_ceiling_stays_closed_until_every_loss_is_reconciled_and_bad_asks_change_nothing():
    async with offline([Cut("Half"), Cut("Half"), "Whole."]) as orch:
        session = await orch.start(AGENT)
        await session.run("Hi.")
        session = await orch.resume(session.id, AGENT, max_usd=1)
        first, second = (lost.request_id for lost in await orch.lost(session.id))
        usage = Usage(input_tokens=1)
        for ask, message in (
            ({}, "exactly one"),
            ({"write_off": True, "not_billed": True}, "exactly one"),
            ({"write_off": "no"}, "exactly one"),
            ({"usage": Usage(), "request": first}, "not all zero"),
            ({"usage": Usage(input_tokens=1.5), "request": first}, "whole token counts"),
            ({"usage": usage}, "has 2 lost requests"),
            ({"not_billed": True}, "has 2 lost requests"),
            ({"usage": usage, "request": [first, second]}, "exactly one"),
            ({"write_off": True, "request": [first, "r_none"]}, "No request 'r_none'"),
        ):
            with pytest.raises(UsageError, match=message):
                await orch.reconcile(session.id, **ask)
        assert [lost.state for lost in await orch.lost(session.id)] == ["open", "open"]

        await orch.reconcile(session.id, request=f" {first.upper()}\n", write_off=True)
        assert (await session.ceilings())[0].closed == "billing_evidence_missing"
        await orch.reconcile(session.id, request=second, write_off=True)
        assert (await session.ceilings())[0].closed is None


@in_each_loop
async def test_without_the_signing_key_one_can_list_but_not_reconcile(tmp_path):
    async with offline([Cut("Half")], home=tmp_path) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await session.run("Hi.")
        (tmp_path / "signing.key").unlink()
        with pytest.raises(UsageError, match="Only the operator"):
            await orch.reconcile(session.id, write_off=True)
        assert [lost.state for lost in await orch.lost(session.id)] == ["open"]


@in_each_loop
async def test_reconciling_writes_nothing_to_the_home_folder(tmp_path):
    async with offline([Cut("Half")], home=tmp_path) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await session.run("Hi.")
        (tmp_path / "rates.lock").unlink()
        (tmp_path / "rates.lock").mkdir()  # Not even root can open this for writing.
        assert [lost.state for lost in await orch.reconcile(session.id, write_off=True)] == ["written_off"]


@in_each_loop
async def test_a_write_off_card_retries_through_losses_and_counts_each_at_its_bound():
    async with offline([Cut("Half"), Reject(502), "Whole."], write_off_lost=True) as orch:
        session = await orch.start(AGENT, max_usd=1)
        result = await session.run("Hi.")
        lost = await orch.lost(session.id)
        assert (result.outcome, result.text, result.cost_usd) == ("completed", "Whole.", None)
        assert [each.state for each in lost] == ["written_off"] * 2
        assert result.upper_bound_usd == result.known_usd + sum(each.bound_usd for each in lost)
        assert result.known_usd < orch.provider.invoice_usd <= result.upper_bound_usd


@in_each_loop
async def test_write_offs_use_up_the_ceiling_and_never_pass_it():
    async with offline(Cut("Half", output_tokens=1000), write_off_lost=True) as orch:
        result = await (await orch.start(AGENT, max_usd="0.045")).run("Hi.")
        assert (result.outcome, result.reason) == ("budget_exhausted", "max_usd")
        assert 0 < orch.provider.invoice_usd <= result.upper_bound_usd <= Decimal("0.045")


@in_each_loop
async def test_repeated_losses_rest_the_route_before_they_eat_the_ceiling(monkeypatch):
    loop_ms = 0
    monkeypatch.setattr("actors.budget.supervisor._loop_ms", lambda: loop_ms)
    impatient = Agent(AGENT.model, max_output_tokens=1000, retry=Retry(max_seconds=0.1, first_delay_seconds=0.001))
    async with offline(
        lambda request: Cut("Half") if "sonnet" in request.model else "Whole.",
        write_off_lost=True,
    ) as orch:
        root = await orch.start(impatient, max_usd=10)
        results = await root.fan_out(["Hi."] * 30, concurrency=1)
        assert len(orch.provider.requests) == LOSSES_BEFORE_REST
        assert {(result.outcome, result.reason) for result in results[LOSSES_BEFORE_REST:]} == {
            ("failed", "repeated_losses")
        }
        other_route = await root.spawn(agent=Agent("anthropic:claude-haiku-4-5"))
        assert (await other_route.run("Hi.")).outcome == "completed"

        loop_ms += FIRST_REST_MS
        await root.fan_out(["Hi."] * 30)
        assert len(orch.provider.requests) == LOSSES_BEFORE_REST + 2


def test_a_lane_s_rests_double_to_a_limit_with_one_probe_between_and_a_reply_ends_them():
    throttle, now_ms, rests = Throttle(Slots(100), Slots(100)), 0, []
    for _ in range(LOSSES_BEFORE_REST + 12):
        throttle.learn(Lost(Failure("stream_cut", "", transient=True)), True, now_ms)
        if not throttle.room(now_ms):
            rests.append(throttle.rests_until_ms - now_ms)
            now_ms = throttle.rests_until_ms
            assert throttle.room(now_ms) == 1
    assert rests == [min(FIRST_REST_MS * 2**number, LONGEST_REST_MS) for number in range(13)]
    throttle.learn(Metered(Usage(output_tokens=1)), False, now_ms)
    assert throttle.room(now_ms) == 100


@pytest.fixture
def closed(record, midday, monkeypatch):
    """A session with one lost request, in the record that commands use, and what the provider billed for it."""
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)

    async def lose():
        async with offline([Cut("Half")], home=Path(os.environ["ORCHESTRATOR_HOME"]), record=record.location) as orch:
            session = await orch.start(AGENT, max_usd=1, allowance=await orch.allowance("Acme Ltd", max_usd=5))
            await session.run("Hi.")
            return session.id, orch.provider.requests[0]

    return anyio.run(lose)


def reconcile_json(capsys, *words):
    capsys.readouterr()
    assert main(["reconcile", *map(str, words), "--output-format", "json"]) == 0
    return json.loads(capsys.readouterr().out, parse_float=Decimal)


def test_the_command_lists_losses_and_writes_them_off(closed, capsys):
    session_id, billed = closed
    (lost,) = reconcile_json(capsys, session_id)["lost"]
    assert main(["reconcile", "allowance:Acme Ltd"]) == 0
    shown = capsys.readouterr()
    for text in (lost["request_id"], billed.id, AGENT.model, f"${lost['bound_usd']}", lost["admitted_at"][11:19]):
        assert text in shown.out
    assert "orchestrator reconcile 'allowance:Acme Ltd' --write-off" in shown.err

    after = reconcile_json(capsys, session_id, "--write-off", "--request", lost["request_id"], "--yes")
    assert after["reconciled"] == after["lost"] == [lost | {"state": "written_off", "closes": []}]
    assert (after["cost_usd"], after["known_usd"], after["upper_bound_usd"]) == (None, 0, lost["bound_usd"])
    assert [ceiling["closed"] for ceiling in after["ceilings"]] == [None, None]


def test_the_command_attests_usage(closed, capsys):
    session_id, billed = closed
    counts = ["--input-tokens", billed.usage.input_tokens, "--output-tokens", billed.usage.output_tokens]
    after = reconcile_json(capsys, session_id, *counts, "--yes")
    assert (after["lost"], after["cost_usd"] * 10**6) == ([], billed.microusd)


def test_the_command_refuses_unclear_asks_and_attests_that_nothing_was_billed(closed, capsys):
    session_id, _ = closed
    for words, message in (
        ([session_id, "--write-off"], "add --yes"),
        ([session_id, "--yes"], "Say what to sign"),
        ([session_id, "--write-off", "--not-billed", "--yes"], "only one of"),
        ([session_id, "--input-tokens", "1,200", "--yes"], "needs both"),
        ([session_id, "--input-tokens", "0", "--output-tokens", "0", "--yes"], "--not-billed"),
        (["allowance:acme ltd"], "No allowance"),
        (["s_none"], "No session"),
    ):
        assert main(["reconcile", *words]) == 2
        assert message in capsys.readouterr().err
    assert reconcile_json(capsys, session_id, "--not-billed", "--yes")["cost_usd"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("record", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("typed", "code", "state"), [(b"\n", 1, "open"), (b"Y\n", 0, "written_off")])
def test_on_a_terminal_the_command_shows_what_it_would_sign_and_asks(closed, capsys, typed, code, state):
    session_id, billed = closed
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    command = [sys.executable, "-m", "orchestrator", "reconcile", session_id, "--write-off"]
    finished = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    os.close(keyboard)
    os.close(terminal)
    assert finished.returncode == code
    assert billed.id in finished.stderr and "Write off 1 request, at $0.0" in finished.stderr
    assert reconcile_json(capsys, session_id)["lost"][0]["state"] == state
