"""What a process gives up when it finds that it has lost its lock."""

import threading
from contextlib import suppress

import pytest

from actors.budget.reserves import Reserves
from orchestrator import Agent, RecordError, TextDelta
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import Say, offline


@pytest.mark.anyio
async def test_a_run_with_a_reply_in_flight_no_longer_has_money_reserved(record, monkeypatch):
    """It can send nothing more, so other processes needn't leave it room until its reply ends."""
    trees, give_up, gate = [], Reserves.give_up, threading.Event()
    monkeypatch.setattr(Reserves, "give_up", lambda reserves, run: (trees.append(run.tree), give_up(reserves, run)))
    async with offline([Say("A long answer.", gate=gate), "Hello."], record=record.location) as orch:
        session = await orch.start(Agent(EXAMPLE), max_usd=1)
        with suppress(RecordError):
            async with session.stream("Hi.") as events:
                while not isinstance(await anext(events), TextDelta):
                    pass
                trees.clear()
                record.break_locks()
                await (await orch.start(Agent(EXAMPLE), max_usd=1)).run("Hi.")
                given_up = session.id in trees
                gate.set()
                await events.result()
    assert given_up
