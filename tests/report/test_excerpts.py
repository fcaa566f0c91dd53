"""One session under an allowance is read from its own stretches of the ledger, and gives what a replay would."""

from dataclasses import replace
from itertools import chain

import pytest

from actors.budget import stored_checkpoint, stored_ledger
from actors.budget.entries import Booked, CeilingSet, ExcessAccepted, Opened, Unpriced, WentMissing, WrittenOff
from actors.budget.stored_ledger import Chain, StoredLedger
from actors.budget.stretches import MAX_STRETCHES, with_stretch
from actors.usage import Usage
from benchmarks.interfaces._round_trips import CountingRelay
from orchestrator import Orchestrator, UnverifiedRecord
from orchestrator.admin import excerpt, losses
from orchestrator.ids import top_up_id
from orchestrator.record import allowances, sessions, trees
from orchestrator.report import gather
from orchestrator.testing import offline
from tests.cli.process import command, data
from tests.jobs.batches import finish
from tests.jobs.test_top_ups import clerk, refunding
from tests.report.histories import History
from tests.report.ledgers import NEW_YEAR_MS as NOW
from tests.report.ledgers import request

pytestmark = pytest.mark.anyio

ACME, CHAT = "allowance:acme", "s_0c"


def others(count, name):
    for session in (f"s_{name}{number:04}" for number in range(count)):
        yield from (Opened(NOW, session, ACME, None), *request(session, NOW, 1, 100))


async def write(orch, *entries):
    book = StoredLedger(ACME, orch.engine.adapters.trust)

    def work(sql):
        book.begin(sql, trees.last_seqs(sql, [ACME])[ACME])
        allowances.claim(sql, allowances.AllowanceRow(ACME, ACME, None))
        for entry in entries if book.chain.seq else (Opened(NOW, ACME, None, 10**9, on_loss="count"), *entries):
            if isinstance(entry, Opened) and entry.account.startswith("s_"):
                sessions.create(sql, sessions.SessionRow(entry.account, ACME, None, None, 0, None, 0, "clerk", ""))
            book.write(entry)
            book.end(())
            sql.flush()

    await orch.engine.record.transact(work)


async def write_chat(orch, crowd=100):
    """A session with a request before a crowd of others and one after it, and then a checkpoint."""
    first = [Opened(NOW, CHAT, ACME, None), *request(CHAT, NOW, 1, 700)]
    await write(orch, *first, *others(crowd, "a"), *request(CHAT, NOW, 1, None), *others(50, "b"))


async def by_replay(monkeypatch, read):
    with monkeypatch.context() as patch:
        for module in (gather, losses):
            patch.setattr(module, "is_excerpted", lambda *_: False)
        return await read()


def figures(report):
    lines = [replace(each, started_at_ms=0, ended_at_ms=0) for each in report.requests]
    accounts = [replace(each, opened_at_ms=0) for each in report.accounts]
    return report.problem, report.total, report.entries, report.ceiling, report.ceilings_above, accounts, lines


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
async def test_every_session_has_the_figures_and_losses_of_a_whole_replay(record, monkeypatch, seed):
    monkeypatch.setattr(excerpt, "PAGE_ENTRIES", 50)
    async with Orchestrator(record=record.location, clock=lambda: NOW / 1000 + 86_400) as orch:
        history, accounts = History(seed), []
        while not accounts:
            tree = (await history.write(orch, [130])).trees[-1]
            if tree.startswith("allowance:"):
                accounts = [each.id for each in (await orch.report(tree)).accounts if each.kind == "session"]
        for account in accounts:

            async def read(account=account):
                found = await losses.find_losses(orch.engine, tree, losses.Selection(), account)
                return figures(await gather.gather(orch.engine, tree, account)), set(found.requests)

            assert await read() == await by_replay(monkeypatch, read)


async def test_no_more_entries_are_read_in_a_larger_allowance(tmp_path, monkeypatch):
    follow, counts = Chain.follow, []

    def counted(self, rows):
        counts[-1] += len(rows := list(rows))
        return follow(self, rows)

    for crowd in (128, 1280):
        async with Orchestrator(home=tmp_path / str(crowd)) as orch:
            await write_chat(orch, crowd)
            counts.append(0)
            with monkeypatch.context() as patch:
                patch.setattr(Chain, "follow", counted)
                assert ((await orch.report(CHAT)).total.requests, len(await orch.lost(CHAT))) == (2, 1)
    assert 0 < counts[0] == counts[1] < 384


async def test_losses_take_no_round_trip_each(postgres):
    counts = []
    with CountingRelay(postgres.location) as relay:
        async with Orchestrator(record=relay.url) as orch:
            for name, number, lost in (("a", 32, 32), ("b", 128, 160)):
                ids = [CHAT, *(f"s_{name}{each}" for each in range(number))][name == "b" :]
                entries = [[Opened(NOW, each, ACME, None), *request(each, NOW, 1, None)] for each in ids]
                await write(orch, *chain(*entries))
                before = relay.round_trips
                assert len(await orch.lost(CHAT)) == lost + 1
                counts.append(relay.round_trips - before)
    assert counts[0] == counts[1]


async def test_entries_that_move_no_money_are_found_too(record):
    held, booked = request("s_0d", NOW, 1, 30_000)
    start = [Opened(NOW, CHAT, ACME, None), Opened(NOW, "s_0d", CHAT, None), held, booked]
    later = [
        Opened(NOW, "s_0e", "s_0d", 900),
        CeilingSet(NOW, "s_0e", 500),
        ExcessAccepted(NOW, held.request, "signed"),
    ]
    async with Orchestrator(record=record.location) as orch:
        await write(orch, *start, *chain(*([*others(50, name), each] for name, each in zip("abc", later, strict=True))))
        assert [float(each.max_usd or 0) for each in (await orch.report(CHAT)).accounts] == [0, 0, 0.0005]
        assert [each.state for each in await orch.lost(CHAT)] == ["accepted"]


async def test_a_job_is_read_with_its_top_ups_and_so_is_an_item_under_one(record, monkeypatch):
    job = [Opened(NOW, CHAT, ACME, 50_000), Opened(NOW, "s_0d", CHAT, None), *request("s_0d", NOW, 1, None)]
    top_up = top_up_id(CHAT, None)
    more = [Opened(NOW, top_up, ACME, 70_000, replaces=CHAT), Opened(NOW, "s_0e", top_up, None)]
    entries = [*job, *others(50, "a"), *more, *request("s_0e", NOW, 1, 900), *others(50, "b")]
    async with Orchestrator(record=record.location) as orch:
        await write(orch, *entries)
        for name in (CHAT, "s_0d", "s_0e"):
            report, whole = await orch.report(name), await by_replay(monkeypatch, lambda name=name: orch.report(name))
            assert (figures(report), report.events, report.problem) == (figures(whole), whole.events, None)
            assert report.levels[-1] == whole.levels[-1]


async def test_the_chart_of_a_session_with_only_an_allowance_over_it_is_its_own():
    async with Orchestrator() as orch:
        await write_chat(orch)
        report = await orch.report(CHAT)
    assert (report.ceiling.id, float(report.ceiling.spent_usd), report.levels[-1].spent_microusd) == (ACME, 0.0357, 700)
    assert "This shows the session alone" in report.html()
    assert "for this session" in report.html()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE ledger SET seal = 'x' WHERE seq = 3",
        "DELETE FROM ledger WHERE seq = 4",
        "DELETE FROM ledger WHERE seq = 256",
        "UPDATE ledger SET seal = 'x' WHERE seq = 256",
        "DELETE FROM ledger WHERE seq BETWEEN 300 AND 440",
        f"DELETE FROM checkpoints WHERE part = '{CHAT}'",
        f"UPDATE checkpoints SET seal = 'x' WHERE part = '{CHAT}'",
    ],
)
async def test_damage_to_what_a_report_reads_is_found(record, damage):
    async with Orchestrator(record=record.location) as orch:
        await write_chat(orch)
        record.sql(damage)
        assert (await orch.report(CHAT)).cost.reason == "unverified_record"


async def test_damage_elsewhere_is_left_to_a_replay(record):
    async with Orchestrator(record=record.location) as orch:
        await write_chat(orch)
        record.sql("UPDATE ledger SET seal = 'x' WHERE seq = 150")
        assert ((await orch.report(CHAT)).problem, len(await orch.lost(CHAT))) == (None, 1)
        assert (await orch.replay(CHAT)).problem == (await orch.report(ACME)).problem is not None
        with pytest.raises(UnverifiedRecord, match="entry 150"):
            await orch.reconcile(CHAT, write_off=True)


@pytest.mark.slow
async def test_the_commands_say_that_they_read_an_excerpt_and_sign_only_over_a_whole_ledger(record, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    async with Orchestrator() as orch:
        await write_chat(orch)
    assert [data("report", name)["is_excerpt"] for name in (CHAT, ACME)] == [True, False]
    record.sql("UPDATE ledger SET seal = 'x' WHERE seq = 150")
    assert len(data("reconcile", CHAT)["lost"]) == 1
    assert "entry 150 doesn't match its seal" in command("reconcile", CHAT, "--write-off", "--yes", code=4).stderr


@pytest.mark.parametrize("ending", ["lost", "written off", "unpriced", "excess"])
async def test_a_loss_that_is_taken_out_of_the_checkpoint_is_missed(record, ending):
    held, booked = request(CHAT, NOW, 1, 30_000)
    held, lost = replace(held, write_off_lost=False), WentMissing(NOW, held.request, "timeout")
    endings = {"lost": [lost], "written off": [lost, WrittenOff(NOW, held.request, "signed")], "excess": [booked]}
    endings["unpriced"] = [Unpriced(NOW, held.request, Usage(5), "No rate.")]
    async with Orchestrator(record=record.location) as orch:
        await write(orch, Opened(NOW, CHAT, ACME, None), held, *endings[ending], *others(50, "a"))
        [found] = await orch.lost(CHAT)
        assert found.reported_usage == (Usage(5) if ending == "unpriced" else None)
        assert (found.billed_usd is None) != isinstance(endings[ending][0], Booked)
        record.sql("DELETE FROM checkpoints WHERE part IN (?, ?)", held.request, f"excess:{held.request}")
        with pytest.raises(UnverifiedRecord, match="doesn't match the entries"):
            await orch.lost(CHAT)
        record.sql("DELETE FROM checkpoints")
        assert await orch.lost(CHAT) == [found]


def test_stretches_are_bounded_and_still_cover_every_one():
    added, kept = [(number**2, number**2 + 1) for number in range(2, 300)], ()
    for stretch in added:
        kept = with_stretch(kept, *stretch)
    assert len(kept) == MAX_STRETCHES
    assert all(any(after <= first and last <= end for after, end in kept) for first, last in added)


async def test_an_account_that_was_stored_with_no_stretches_is_read_from_the_start(record, monkeypatch):
    async with Orchestrator(record=record.location) as orch:
        with monkeypatch.context() as patch:
            patch.setattr(stored_checkpoint, "with_stretch", lambda *_: ())
            await write_chat(orch)
        assert (await orch.report(CHAT)).total.requests == 2
        await write(orch, *request(CHAT, NOW, 1, 5), *others(50, "c"))
        assert (await orch.report(CHAT)).total.requests == 3


async def test_a_real_job_that_is_topped_up_beside_another_has_the_figures_of_a_replay(record, monkeypatch):
    monkeypatch.setattr(stored_ledger, "CHECKPOINT_EVERY_ENTRIES", 2)
    async with offline(refunding, record=record.location) as orch:
        acme, agent, prompts = await orch.allowance("acme", max_usd=50), clerk([]), ["Refund.", "Delegate."]
        jobs = [await orch.jobs.submit(agent, prompts, max_usd=each, allowance=acme) for each in ("0.02", "5")]
        states = [(await finish(orch, job, agents={"clerk": agent})).state for job in jobs]
        await orch.jobs.top_up(jobs[0].job_id, max_usd=5)
        states.append((await finish(orch, jobs[0], agents={"clerk": agent})).state)
        assert states == ["budget_exhausted", "completed", "completed"]
        for name in [each.id for each in (await orch.report(acme.id)).accounts if each.kind == "session"]:
            report, whole = await orch.report(name), await by_replay(monkeypatch, lambda name=name: orch.report(name))
            assert (figures(report), report.events, report.problem) == (figures(whole), whole.events, None)
