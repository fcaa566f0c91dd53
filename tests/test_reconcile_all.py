"""Reconciling the whole record, and the filters that choose among its lost requests."""

import os
import threading
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, Retry, Usage, UsageError
from orchestrator.cli.main import main
from orchestrator.testing import Cut, Reject, Say, offline
from tests.test_reconcile import reconcile_json

SONNET, GPT = "anthropic:claude-sonnet-4-5", "openai:gpt-5"
NOON = datetime(2025, 3, 10, 12, tzinfo=UTC)
ENDINGS = {
    "fine": "Fine.",
    "error": Reject(502),
    "cut": Cut("Half"),
    "no usage": Say("Whole.", omit_usage=True),
    "unpriced": Say("Whole.", served_model="another-model"),
    "excess": Say("Long.", output_tokens=30_000, ignore_cap=True),
}


@asynccontextmanager
async def opened(**options):
    """`orch.now` is the time."""
    now = [NOON]
    async with offline(lambda request: ENDINGS[request.prompt], clock=lambda: now[0].timestamp(), **options) as orch:
        orch.now = now
        yield orch


async def ending(orch, prompt, model=SONNET, **limits):
    """A new session, whose one request ends so."""
    agent = Agent(model, max_output_tokens=1_000, retry=Retry(attempts=1))
    session = await orch.start(agent, **limits or {"max_usd": 1})
    await session.run(prompt)
    return session


def sessions_of(lost):
    return [each.session_id for each in lost]


@pytest.mark.anyio
@pytest.mark.parametrize("in_checkpoint", [False, True])
async def test_every_kind_is_found_and_only_error_replies_are_unbilled_in_bulk(record, monkeypatch, in_checkpoint):
    monkeypatch.setattr("actors.budget.stored_ledger.CHECKPOINT_EVERY_ENTRIES", 1 if in_checkpoint else 64)
    async with opened(record=record.location) as orch:
        made = {}
        for prompt in ENDINGS:
            made[prompt] = await ending(orch, prompt)
            orch.now[0] += timedelta(seconds=1)
        ids = {prompt: session.id for prompt, session in made.items()}
        assert [(each.session_id, each.closes) for each in await orch.lost(all=True)] == [
            (each, (each,)) for each in list(ids.values())[1:]
        ]

        assert sessions_of(await orch.reconcile(all=True, not_billed=True)) == [ids["error"]]
        assert (await made["error"].cost()).usd == 0
        causes = ["stream_cut", "unpriced_usage", "bound_exceeded"]
        assert len(await orch.lost(all=True, why=causes)) == 3
        assert sessions_of(await orch.reconcile(all=True, not_billed=True, why=causes)) == [ids["cut"]]
        done = await orch.reconcile(all=True, write_off=True)
        assert [each.state for each in done] == ["written_off", "written_off", "accepted"]
        assert await orch.lost(all=True) == done
        assert [(await session.ceilings())[0].closed for session in made.values()] == [None] * 6


@pytest.mark.anyio
async def test_only_trees_with_a_loss_are_replayed_and_a_damaged_one_is_passed_over(record, tmp_path, caplog):
    async with opened(record=record.location, home=tmp_path) as orch:
        for number in range(6):
            async with anyio.create_task_group() as tasks:  # More trees than one page of the search has.
                for each in range(100):
                    tasks.start_soon(orch.budget.open_account, *[f"{'bz'[each % 9 == 0]}{number}-{each}"] * 2)
        fine, settled, sound, edited, garbled = [await ending(orch, each) for each in ("fine", *["error"] * 4)]
        await orch.reconcile(settled.id, not_billed=True)
        last = await ending(orch, "error", allowance=await orch.allowance("acme", max_usd=1))
    for each in (fine, settled, edited):  # A replay would report the first two as well.
        record.sql("UPDATE ledger SET seal = 'edited' WHERE tree = ? AND seq = 1", each.id)
    record.sql("UPDATE ledger SET body = ? WHERE tree = ? AND seq = 3", b"{", garbled.id)
    async with opened(record=record.location, home=tmp_path) as orch:
        assert set(sessions_of(await orch.reconcile(all=True, not_billed=True))) == {sound.id, last.id}
    logged = "".join(line for line in caplog.messages if "record_unverified" in line)
    assert [each.id in logged for each in (fine, settled, edited, garbled)] == [False, False, True, True]


@pytest.mark.anyio
async def test_a_dead_process_s_hold_is_found_and_a_live_one_s_is_not(record, tmp_path):
    gate = threading.Event()
    async with (
        offline(Say("Slow.", gate=gate), record=record.location, home=tmp_path) as worker,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(ending, worker, "Hi.")
        await worker.provider.await_requests(1)
        try:
            async with offline([], record=record.location, home=tmp_path) as orch:
                assert await orch.lost(all=True) == []
            record.break_locks()
            async with offline([], record=record.location, home=tmp_path) as orch:
                assert [each.why for each in await orch.reconcile(all=True, write_off=True)] == ["process_died"]
        finally:
            gate.set()


@pytest.mark.anyio
async def test_filters_take_times_models_and_causes_as_people_write_them():
    async with opened() as orch:
        made = []
        for hours, prompt, model in ((0, "error", SONNET), (21.5, "error", GPT), (26, "cut", SONNET)):
            orch.now[0] = NOON + timedelta(hours=hours, milliseconds=400)
            made.append((await ending(orch, prompt, model)).id)
        orch.now[0] = NOON + timedelta(hours=27)  # They were at noon on the 10th, and 09:30 and 14:00 on the 11th.
        for filters, wanted in (
            ({"since": "2025-03-11"}, [1, 2]),
            ({"until": "10 March 2025"}, [0]),
            ({"since": date(2025, 3, 10), "until": date(2025, 3, 10)}, [0]),
            ({"since": "2025-03-11 09:30:00", "until": "2025-03-11T09:30:00Z"}, [1]),
            ({"since": "2025/3/11 9:31 UTC"}, [2]),
            ({"since": "March 11, 2025, 2pm"}, [2]),
            ({"until": "2025-03-11 11:29+02:00"}, [0]),
            ({"since": datetime(2025, 3, 11, 4, 30, tzinfo=timezone(timedelta(hours=-5)))}, [1, 2]),
            ({"since": datetime(2025, 3, 11, 9, 30, 0, 500_000, UTC)}, [2]),
            ({"since": "9:00", "until": "10am"}, [1]),
            ({"until": "2025-03-11 09"}, [0]),
            ({"until": "20250311 1000"}, [0, 1]),
            ({"until": "Yesterday"}, [0]),
            ({"since": "yesterday 13:00", "until": "now"}, [1, 2]),
            ({"since": "2h"}, [2]),
            ({"since": "1 day ago", "until": "90 mins"}, [1]),
            ({"model": "GPT-5"}, [1]),
            ({"model": "anthropic", "why": "502"}, [0]),
            ({"model": [SONNET, GPT], "why": "HTTP 502, timeout"}, [0, 1]),
            ({"model": "gpt"}, []),
        ):
            assert sessions_of(await orch.lost(all=True, **filters)) == [made[each] for each in wanted], filters
        assert await orch.lost(made[0], since="today") == []

        for ask, message in (
            ({}, "all=True"),
            ({"session_id": made[0], "all": True}, "all=True"),
            ({"all": "no"}, "all=True"),
            *(({"all": True, "since": each}, "year first") for each in ("03/04/2025", "", "25:00", "2 months", 5)),
            ({"all": True, "until": "9999-12-31 23:00-05:00"}, "year first"),
            ({"all": True, "until": "2025-03-11+02:00"}, "year first"),
            ({"all": True, "since": "1h", "until": "2h"}, "Swap"),
            *(({"all": True, "model": each}, "one or more names") for each in ("", [], [None], 5)),
            ({"all": True, "write_off": False, "usage": Usage(input_tokens=1)}, "one request"),
        ):
            with pytest.raises(UsageError, match=message):
                await orch.reconcile(**{"write_off": True} | ask)
        assert [each.state for each in await orch.lost(all=True)] == ["open"] * 3


def test_the_command_clears_an_outage_at_once_and_says_what_it_left(record, monkeypatch, capsys):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)

    async def outage():
        async with opened(home=Path(os.environ["ORCHESTRATOR_HOME"]), record=record.location) as orch:
            earlier = await ending(orch, "error")
            orch.now[0] += timedelta(days=1)
            counting = await orch.allowance("acme", max_usd=5, period=None)
            await ending(orch, "error", allowance=counting)
            return earlier.id, *[(await ending(orch, prompt)).id for prompt in ("error", "cut", "error")]

    earlier, _, cut, damaged = anyio.run(outage)
    assert main(["reconcile", "allowance:acme"]) == 0
    shown = capsys.readouterr()
    assert "closes no ceiling" in shown.err and "--write-off" not in shown.err and "open, $" in shown.out
    assert main(["reconcile", "--all", "--since", "11 Mar 2025"]) == 0
    shown = capsys.readouterr()
    for text in ("from 2025-03-11 00:00:00 UTC", "3 ceilings are closed", "--all --since '11 Mar 2025' --not-billed"):
        assert text in shown.err
    for words, message in (([], "either an ID"), ([cut, "--all"], "either an ID"), (["--all", "--write-off"], "--yes")):
        assert main(["reconcile", *words]) == 2
        assert message in capsys.readouterr().err

    ((seal,),) = record.sql("SELECT seal FROM ledger WHERE tree = ? AND seq = 1", damaged)
    record.sql("UPDATE ledger SET seal = 'edited' WHERE seal = ?", seal)
    assert main(["reconcile", "--all", "--since", "2025-03-11", "--not-billed", "--yes"]) == 4
    shown = capsys.readouterr()
    assert shown.out == "Attested 2 requests, at $0.\n"
    assert f"{damaged} is left out" in shown.err and "1 request that may have been billed (1 stream_cut)" in shown.err
    assert main(["reconcile", "--all", "--since", "2025-03-11", "--why", "502"]) == 4
    assert capsys.readouterr().out == "No such request is lost in the trees that verify.\n"
    record.sql("UPDATE ledger SET seal = ? WHERE seal = 'edited'", seal)
    after = reconcile_json(capsys, "--all", "--write-off", "--yes")
    assert ({each["session_id"] for each in after["reconciled"]}, after["damaged"]) == ({earlier, cut, damaged}, [])
