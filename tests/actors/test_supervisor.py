"""Races and crashes, each staged step by step on the real actors."""

from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import anyio
import pytest

from actors.budget.admission import Quote
from actors.budget.client import Budget
from actors.budget.supervisor import Supervisor
from actors.dispatch.endings import Failure, Lost, Metered, NeverSent, Rejected
from actors.errors import CallerFault, RecordError, ShuttingDown, UsageError
from actors.metering.actor import metering_actor
from actors.ports import Route
from actors.runtime import Answer, Responder
from actors.usage import Usage
from simulation.cards import project
from simulation.record import Change, Disk
from simulation.world import Crash
from tests.actors.test_ledger import FAILURE, KEYS, ROUTE, TERMS, USAGE

pytestmark = pytest.mark.anyio
settle = anyio.wait_all_tasks_blocked
QUOTE = Quote(ROUTE, TERMS, 100, 600)


class Record:
    """A commit lands once `gate` is set."""

    def __init__(self):
        self.disk, self.process, self.gate, self.is_full = Disk(), "a", anyio.Event(), False
        self.gate.set()

    async def transact(self, work):
        result = work(change := Change(self.disk, self.process))
        await self.gate.wait()
        if self.is_full:
            raise RecordError("The disk is full.")
        change.land()
        return result


class Call:
    """One request: it is sent once `connected` is set, and ends with what `end` is given."""

    def __init__(self, *, connected=True):
        self.sent, self.connected, self.answer, self._ending = False, anyio.Event(), Answer(), Answer()
        self.end, self.scope = self._ending.send, anyio.CancelScope()
        if connected:
            self.connected.set()

    async def spend(self, run, quote):
        try:
            with self.scope:
                self.answer.send(await run.spend(quote, self._send))
        except Exception as error:
            self.answer.fail(error)

    async def _send(self, permit):
        await self.connected.wait()
        permit.sending()
        self.sent = True
        return await self._ending.receive()


class Stage:
    def __init__(self, tasks):
        self.record, self.tasks = Record(), tasks
        pricing = SimpleNamespace(project=lambda sample: project(sample, KEYS), terms=lambda route, at_ms: TERMS)
        self.metering = metering_actor(pricing, KEYS)
        self.supervisor = Supervisor(self.record, KEYS, self.metering, lambda: 0, 100)
        self.budget = Budget(self.supervisor.mailbox, pricing, lambda: 0)

    async def run(self):
        await (run := self.budget.new_run()).begin("root", "root")
        return run

    def ask(self, run, *, connected=True, quote=QUOTE):
        self.tasks.start_soon((call := Call(connected=connected)).spend, run, quote)
        return call

    async def cost(self):
        return (await self.budget.statement("root", "root")).cost

    async def supervise(self):
        try:
            await self.supervisor.run()
        except* Crash:
            pass
        finally:
            self.metering.close()


@asynccontextmanager
async def staged(max_microusd):
    with anyio.fail_after(10):
        async with anyio.create_task_group() as tasks:
            stage = Stage(tasks)
            tasks.start_soon(stage.metering.run)
            tasks.start_soon(stage.supervise)
            await stage.budget.open_account("root", "root", max_microusd=max_microusd)
            yield stage
            stage.budget.stop()


@pytest.mark.parametrize("ceiling_is_set_with_the_admission", [False, True])
async def test_a_loss_during_a_commit_stops_what_it_admits_even_under_a_newer_ceiling(
    ceiling_is_set_with_the_admission,
):
    async with staged(None) as stage:
        first, later = stage.ask(await stage.run()), await stage.run()
        await settle()
        stage.record.gate = blocker = anyio.Event()  # What is asked for behind this commit shares the next one.
        stage.tasks.start_soon(stage.cost)
        await settle()
        stage.tasks.start_soon(stage.budget.tighten, "root", "root", 5_000)
        await settle()
        if not ceiling_is_set_with_the_admission:
            blocker.set()
            await settle()
        stage.record.gate = anyio.Event()
        second = stage.ask(later)
        await settle()
        blocker.set()
        await settle()
        first.end(Lost(FAILURE))
        await settle()
        stage.record.gate.set()
        await settle()
        assert first.sent and not second.sent
        assert isinstance((await second.answer.receive()).ending, NeverSent)


async def test_a_cancel_closes_no_ceiling_that_was_set_while_the_request_was_in_flight():
    async with staged(None) as stage:
        call = stage.ask(await stage.run())
        await settle()
        await stage.budget.tighten("root", "root", 5_000)
        call.scope.cancel()
        await settle()
        call.end(Metered(USAGE))
        await settle()
        assert (await stage.cost()).microusd == 16


async def test_finding_the_lock_gone_withdraws_unsent_holds_in_every_tree():
    async with staged(5_000) as stage:
        call = stage.ask(await stage.run(), connected=False)
        await settle()
        stage.record.process = "b"
        await stage.budget.open_account("another", "another")
        call.connected.set()
        await settle()
        assert not call.sent


@pytest.mark.parametrize(
    "nonsense",
    [
        None,
        "reply",
        Metered(None),
        Metered(USAGE, reported_microusd=2**70),
        Lost(None),
        Lost(Failure("\ud800", "")),
        Rejected("429", FAILURE),
        Rejected(429, Failure("rate_limited", "", True, float("nan"))),
    ],
    ids=ascii,
)
async def test_an_adapter_that_returns_no_ending_loses_its_own_request_and_no_other(nonsense):
    async with staged(5_000) as stage:
        broken, sound = stage.ask(await stage.run()), stage.ask(await stage.run())
        await settle()
        broken.end(nonsense)
        ended = await broken.answer.receive()
        assert (ended.ending.failure.kind, ended.closed.reason) == ("crashed", "billing_evidence_missing")
        sound.end(Metered(USAGE))
        assert (await sound.answer.receive()).microusd == 16


@pytest.mark.parametrize("ending", [Metered(Usage(input_tokens=1.0)), Lost(FAILURE, None, "\ud800")], ids=ascii)
async def test_what_the_ledger_could_not_store_or_read_back_is_a_plain_loss(ending):
    async with staged(5_000) as stage:
        call = stage.ask(await stage.run())
        await settle()
        call.end(ending)
        assert isinstance((await call.answer.receive()).ending, Lost)
        stage.supervisor.cycles.forget()
        assert (await stage.cost()).reason == "billing_evidence_missing"


@pytest.mark.parametrize(
    "change",
    [{"terms": replace(TERMS, rates=())}, {"max_output_tokens": 0.5}, {"route": "model"}],
    ids=["terms", "cap", "route"],
)
async def test_a_quote_that_makes_no_sense_fails_its_own_caller(change):
    async with staged(5_000) as stage:
        with pytest.raises(CallerFault, match="quote"):
            await stage.ask(await stage.run(), quote=replace(QUOTE, **change)).answer.receive()
        assert (await stage.cost()).microusd == 0


@pytest.mark.parametrize(("account", "max_microusd"), [("\ud800", 1), ("child", -1), ("child", 1.5), ("child", 2**64)])
async def test_an_account_that_the_ledger_could_not_store_is_refused(account, max_microusd):
    async with staged(5_000) as stage:
        with pytest.raises(UsageError):
            await stage.budget.open_account("root", account, max_microusd=max_microusd)
        assert (await stage.cost()).microusd == 0


async def test_a_crash_in_the_middle_of_the_supervisors_mail_leaves_no_caller_waiting():
    class Fatal(Route):
        def __hash__(self):
            if stage.record.gate.is_set():
                raise Crash
            return 0

    async with staged(5_000) as stage:
        run, fatal = await stage.run(), replace(QUOTE, route=Fatal("", "", "", ""))
        stage.record.gate = anyio.Event()  # The mail piles up behind one commit.
        stage.tasks.start_soon(stage.cost)
        await settle()
        calls = [stage.ask(run), stage.ask(run, quote=fatal), stage.ask(run)]
        await settle()
        drained = stage.budget.drain()
        stage.record.gate.set()
        assert await drained.receive() is None
        for call in calls:
            with pytest.raises(ShuttingDown):
                await call.answer.receive()


async def test_a_crash_in_the_middle_of_a_responders_mail_leaves_no_caller_waiting():
    def respond(question):
        raise Crash

    async def ask():
        with pytest.raises(ShuttingDown):
            await responder.ask("question")

    responder = Responder("Answering", respond)
    with anyio.fail_after(10):
        async with anyio.create_task_group() as callers:
            callers.start_soon(ask)
            callers.start_soon(ask)
            await settle()
            with pytest.raises(Crash):
                await responder.run()


async def test_a_failed_commit_spares_requests_in_flight_and_is_not_held_against_the_exit():
    async with staged(5_000) as stage:
        call = stage.ask(await stage.run())
        await settle()
        stage.record.is_full = True
        with pytest.raises(RecordError):
            await stage.cost()
        assert stage.supervisor.unwritten is None
        stage.record.is_full = False
        call.end(Metered(USAGE))
        assert (await call.answer.receive()).microusd == 16
