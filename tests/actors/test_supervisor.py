"""Races and crashes, each staged step by step on the real actors."""

from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest

from actors.budget.messages import Abandon, Admit, Consult, Drain, Open, Stop, Tighten
from actors.budget.supervisor import Supervisor
from actors.dispatch.endings import Lost, Metered, NeverSent
from actors.errors import RecordError, ShuttingDown
from actors.messages import Reply
from actors.metering.actor import metering_actor
from actors.runtime import Answer, Responder
from simulation.cards import project
from simulation.record import Change, Disk
from simulation.world import Crash
from tests.actors.test_ledger import FAILURE, KEYS, PROVIDER, TERMS, USAGE

pytestmark = pytest.mark.anyio
settle = anyio.wait_all_tasks_blocked
REQUEST = SimpleNamespace(head=b"", messages=list, digest="", guess=0)
SILENT = SimpleNamespace(waiting=lambda ceiling: None, admitted=lambda cap, bound: None)


class Record:
    """A commit lands once `gate` is set."""

    def __init__(self):
        self.disk, self.owner, self.gate, self.is_full = Disk(), "a", anyio.Event(), False
        self.gate.set()

    async def transact(self, work):
        result = work(change := Change(self.disk, self.owner))
        await self.gate.wait()
        if self.is_full:
            raise RecordError("The disk is full.")
        change.land()
        return result


class Call:
    """A provider for one request: it sends once `connected` is set, and ends with what `end` is given."""

    route = PROVIDER.route

    def __init__(self, name):
        self.name, self.sent, self.connected, self.answer, self._ending = name, False, anyio.Event(), Answer(), Answer()
        self.end = self._ending.send

    async def send(self, request, progress):
        await self.connected.wait()
        progress.sending()
        self.sent = True
        return await self._ending.receive()


class Stage:
    def __init__(self):
        self.record = Record()
        self.metering = metering_actor(SimpleNamespace(project=lambda sample: project(sample, KEYS)), KEYS)
        self.supervisor = Supervisor(self.record, KEYS, self.metering, lambda: 0, 100)
        self.post = self.supervisor.mailbox.post

    async def consult(self, change=None, tree="root"):
        self.post(Consult(tree, tree, answer := Answer(), change))
        return (await answer.receive()).statement

    def ask(self, call, *, connected=True):
        if connected:
            call.connected.set()
        self.post(
            Admit(
                call.name,
                "root",
                "root",
                "a",
                0,
                True,
                call,
                TERMS,
                REQUEST,
                100,
                600,
                0,
                SILENT,
                lambda *_: None,
                call.answer,
            )
        )
        return call

    async def supervise(self):
        try:
            await self.supervisor.run()
        except* Crash:
            pass
        finally:
            self.metering.close()


@asynccontextmanager
async def staged(max_microusd):
    stage = Stage()
    with anyio.fail_after(10):
        async with anyio.create_task_group() as actors:
            actors.start_soon(stage.metering.run)
            actors.start_soon(stage.supervise)
            await stage.consult(Open(None, max_microusd))
            yield stage
            with suppress(ShuttingDown):
                stage.post(Stop())


@pytest.mark.parametrize("ceiling_is_set_with_the_admission", [False, True])
async def test_a_loss_during_a_commit_stops_what_it_admits_even_under_a_newer_ceiling(
    ceiling_is_set_with_the_admission,
):
    async with staged(None) as stage:
        first = stage.ask(Call("first"))
        await settle()
        stage.post(Consult("root", "root", Answer(), Tighten(5_000)))
        if not ceiling_is_set_with_the_admission:
            await settle()
        stage.record.gate = anyio.Event()
        second = stage.ask(Call("second"))
        await settle()
        first.end(Lost(FAILURE))
        await settle()
        stage.record.gate.set()
        await settle()
        assert first.sent and not second.sent
        assert isinstance((await second.answer.receive()).ending, NeverSent)


async def test_a_cancel_closes_no_ceiling_that_was_set_while_the_request_was_in_flight():
    async with staged(None) as stage:
        call = stage.ask(Call("call"))
        await settle()
        await stage.consult(Tighten(5_000))
        stage.post(Abandon("root", "call"))
        await settle()
        call.end(Metered(USAGE, Reply("")))
        await settle()
        assert (await stage.consult()).cost.microusd == 16


async def test_finding_the_lock_gone_withdraws_unsent_holds_in_every_tree():
    async with staged(5_000) as stage:
        call = stage.ask(Call("call"), connected=False)
        await settle()
        stage.record.owner = "b"
        await stage.consult(Open(None, None), tree="another")
        call.connected.set()
        await settle()
        assert not call.sent


@pytest.mark.parametrize("nonsense", [None, "reply", Metered(None, Reply(""))])
async def test_an_adapter_that_returns_no_ending_loses_its_own_request_and_no_other(nonsense):
    async with staged(5_000) as stage:
        broken, sound = stage.ask(Call("broken")), stage.ask(Call("sound"))
        await settle()
        broken.end(nonsense)
        ended = await broken.answer.receive()
        assert (ended.ending.failure.kind, ended.closed.reason) == ("crashed", "billing_evidence_missing")
        sound.end(Metered(USAGE, Reply("")))
        assert (await sound.answer.receive()).microusd == 16


async def test_a_crash_in_the_middle_of_the_supervisors_mail_leaves_no_caller_waiting():
    class Fatal(Call):
        @property
        def route(self):
            raise Crash

    async with staged(5_000) as stage:
        calls = [stage.ask(Call("before")), stage.ask(Fatal("fatal")), stage.ask(Call("after"))]
        stage.post(Drain(drained := Answer()))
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

    responder = Responder(respond)
    with anyio.fail_after(10):
        async with anyio.create_task_group() as callers:
            callers.start_soon(ask)
            callers.start_soon(ask)
            await settle()
            with pytest.raises(Crash):
                await responder.run()


async def test_a_failed_commit_spares_requests_in_flight_and_is_not_held_against_the_exit():
    async with staged(5_000) as stage:
        call = stage.ask(Call("call"))
        await settle()
        stage.record.is_full = True
        with pytest.raises(RecordError):
            await stage.consult()
        assert stage.supervisor.unwritten is None
        stage.record.is_full = False
        call.end(Metered(USAGE, Reply("")))
        assert (await call.answer.receive()).microusd == 16
