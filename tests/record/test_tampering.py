"""What verification catches, and the limits that docs/formats.md states."""

from functools import partial

import pytest

from orchestrator import Agent, UnverifiedRecord
from orchestrator.testing import offline

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5")
PAST_A_CHECKPOINT = 33


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def opened(record, tmp_path):
    return partial(offline, "Fine.", record=record.location, home=tmp_path)


async def talk(session, turns):
    for _ in range(turns):
        (await session.run("Hi.")).raise_for_outcome()
    return session.id


async def two_trees(opened, turns):
    async with opened() as orch:
        return await talk(await orch.start(AGENT, max_usd=5), turns), await talk(await orch.start(AGENT), turns)


def edit(record, table, where, *parameters):
    ((body,),) = record.sql(f"SELECT body FROM {table} WHERE {where}", *parameters)
    record.sql(f"UPDATE {table} SET body = ? WHERE {where}", body.replace(b'":', b'": ', 1), *parameters)


def transplant(record, table, where, tree, other, *, source=None):
    ((body, seal),) = record.sql(f"SELECT body, seal FROM {table} WHERE tree = ? AND {source or where}", other)
    record.sql(f"UPDATE {table} SET body = ?, seal = ? WHERE tree = ? AND {where}", body, seal, tree)


def reorder(record, tree, other):
    for old, new in ((3, 99), (5, 3), (99, 5)):
        record.sql("UPDATE ledger SET seq = ? WHERE tree = ? AND seq = ?", new, tree, old)


def move_whole_tree(record, tree, other):
    record.sql("DELETE FROM ledger WHERE tree = ?", tree)
    record.sql("INSERT INTO ledger SELECT ?, seq, body, seal, format FROM ledger WHERE tree = ?", tree, other)


ENTRIES = {
    "edited": lambda record, tree, other: edit(record, "ledger", "tree = ? AND seq = 3", tree),
    "genesis edited": lambda record, tree, other: edit(record, "ledger", "tree = ? AND seq = 1", tree),
    "removed": lambda record, tree, other: record.sql("DELETE FROM ledger WHERE tree = ? AND seq IN (2, 3)", tree),
    "all removed": lambda record, tree, other: record.sql("DELETE FROM ledger WHERE tree = ?", tree),
    "reordered": reorder,
    "moved": lambda record, tree, other: transplant(record, "ledger", "seq = 5", tree, other),
    "all moved": move_whole_tree,
}
CHECKPOINTS = {
    "head edited": lambda record, tree, other: edit(record, "checkpoints", "tree = ? AND part = ''", tree),
    "head moved": lambda record, tree, other: transplant(record, "checkpoints", "part = ''", tree, other),
    "part edited": lambda record, tree, other: edit(record, "checkpoints", "part = ?", tree),
    "part moved": lambda record, tree, other: transplant(record, "checkpoints", "part <> ''", tree, other),
    "part removed": lambda record, tree, other: record.sql("DELETE FROM checkpoints WHERE part = ?", tree),
    "ledger cut": lambda record, tree, other: record.sql("DELETE FROM ledger WHERE tree = ? AND seq > 9", tree),
}


@pytest.mark.parametrize("damage", [*ENTRIES, *CHECKPOINTS])
async def test_a_damaged_tree_says_so_and_sends_nothing_while_the_others_list_and_open(opened, record, damage):
    tree, other = await two_trees(opened, 2 if damage in ENTRIES else PAST_A_CHECKPOINT)
    (ENTRIES | CHECKPOINTS)[damage](record, tree, other)
    async with opened() as orch:
        assert {each.id: each.cost.reason for each in await orch.sessions()} == {tree: "unverified_record", other: None}
        result = await (await orch.resume(tree, AGENT)).run("More.")
        assert (result.outcome, result.reason, result.cost_usd) == ("cost_unknown", "unverified_record", None)
        assert (await orch.replay(tree)).cost.reason == "unverified_record"
        with pytest.raises(UnverifiedRecord):
            await orch.reconcile(tree, write_off=True)
        assert orch.provider.requests == []
        assert (await (await orch.resume(other)).run("More.")).cost_status == "known"


async def test_an_entry_behind_the_checkpoint_is_checked_by_replay_alone(opened, record):
    tree, _ = await two_trees(opened, PAST_A_CHECKPOINT)
    edit(record, "ledger", "tree = ? AND seq = 3", tree)
    async with opened() as orch:
        assert (await (await orch.resume(tree)).cost()).status == "known"
        assert (await orch.replay(tree)).problem == "ledger entry 3 doesn't match its seal"


async def test_with_its_checkpoint_deleted_a_tree_is_read_from_its_entries(opened, record):
    async with opened() as orch:
        tree = await talk(await orch.start(AGENT, max_usd=5), PAST_A_CHECKPOINT)
        invoice = orch.provider.invoice_usd
    record.sql("DELETE FROM checkpoints")
    async with opened() as orch:
        assert (await (await orch.resume(tree)).cost()).usd == invoice


async def test_removing_the_newest_entries_cannot_be_seen_after_a_restart(opened, record):
    async with opened() as orch:
        tree = await talk(await orch.start(AGENT, max_usd=5), 2)
        first_request = orch.provider.requests[0].microusd
    record.sql("DELETE FROM ledger WHERE seq > 3")
    async with opened() as orch:
        assert (await orch.replay(tree)).cost.microusd == first_request


@pytest.mark.slow
@pytest.mark.parametrize("restored", ["root", "child"])
async def test_an_older_part_is_caught_on_opening_for_the_root_and_by_replay_below_it(opened, record, restored):
    async with opened() as orch:
        root = await orch.start(AGENT, max_usd=5)
        child = await root.spawn()
        part = root.id if restored == "root" else child.id
        await talk(child, PAST_A_CHECKPOINT)
        (older,) = record.sql("SELECT seq, body, seal FROM checkpoints WHERE part = ?", part)
        await talk(child, PAST_A_CHECKPOINT)
        invoice = orch.provider.invoice_usd
    record.sql("UPDATE checkpoints SET seq = ?, body = ?, seal = ? WHERE part = ?", *older, part)
    async with opened() as orch:
        assert (await (await orch.resume(root.id)).cost()).usd == (None if restored == "root" else invoice)
        assert (await orch.replay(child.id)).cost.reason == "unverified_record"


async def test_removing_an_allowance_s_part_does_not_start_it_afresh(opened, record, midday):
    async with opened() as orch:
        allowance = await orch.allowance("acme", max_usd=5)
        await talk(await orch.start(AGENT, allowance=allowance), PAST_A_CHECKPOINT)
    record.sql("DELETE FROM checkpoints WHERE part = ?", allowance.id)
    record.sql("DELETE FROM ledger WHERE seq > (SELECT seq FROM checkpoints WHERE part = '')")
    async with opened() as orch:
        with pytest.raises(UnverifiedRecord):
            await orch.allowance("acme", max_usd=5)
