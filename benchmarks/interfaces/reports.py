"""What it costs to read one session, in an allowance of 50,000 sessions beside one of 5,000."""

import time
from statistics import median

import anyio

from actors.budget.entries import Opened
from actors.budget.stored_ledger import StoredLedger
from benchmarks.interfaces import Reading
from benchmarks.interfaces._command import command_ms
from benchmarks.launch import scratch_folder
from benchmarks.spend import AT_ONCE, MODELS, Month
from orchestrator import Agent, Orchestrator
from orchestrator.record import sessions, trees

SMALL, LARGE = 5_000, 50_000
READ_SESSIONS = 10
RETURNS = 5


def readings(launcher):
    large, small = (_costs(launcher, size) for size in (LARGE, SMALL))
    for name in large:
        yield Reading(f"`{name}` for one session, among 50,000 / 5,000", "ms", large[name], small[name], 2, 1.2)


def _costs(launcher, size):
    with scratch_folder() as home:
        ids, losses = anyio.run(build, home, size)
        costs = launcher.measure("interfaces.reports:read", home=home, ids=ids, losses=losses)
        for command in ("report", "reconcile", "show"):
            costs[f"orchestrator {command}"], printed = command_ms(launcher, home, command, ids[0])
            assert ids[0] in printed
        return costs


async def build(home, size):
    """Sessions of one request each, a hundred at a time. The oldest ten come back five times, lastly at the end."""
    async with Orchestrator(home=home) as orch:
        acme, month = await orch.allowance("acme", max_usd=100_000), Month(orch.engine.adapters.trust, size)
        oldest = [(await orch.start(Agent(MODELS[0]), allowance=acme)).id for _ in range(READ_SESSIONS)]

        def write(sql):
            book = StoredLedger(acme.id, month.trust)
            book.begin(sql, trees.last_seq(sql, acme.id))
            for made in range(AT_ONCE, size + 1, AT_ONCE):
                ids = [f"s_{month.hex(16)}" for _ in range(AT_ONCE)]
                for name in ids:
                    book.write(Opened(month.at_ms, name, acme.id, None))
                    place = (name, acme.id, None, None, month.at_ms * 1000, None, 0)
                    sessions.create(sql, sessions.SessionRow(*place, "clerk", "", acme.id))
                ids += oldest if made % (size // RETURNS) == 0 else []
                month.ask(sql, [(book, name, MODELS[0], ()) for name in ids])
                sql.flush()

        await orch.engine.record.transact(write)
    return oldest, month.written // 10_000


async def read(ids, losses):
    """Each session is read once. The first warms the process up, and the figure is the median of the others."""
    async with Orchestrator() as orch:

        async def report(name):
            found = await orch.report(name)
            assert (found.problem, found.total.requests) == (None, RETURNS)

        async def lost(name):
            assert len(await orch.lost(name)) == losses

        async def cost(name):
            assert (await (await orch.resume(name)).cost()).known_usd > 0

        async def context(name):
            assert await (await orch.resume(name)).context()

        async def listed(_):
            assert len(await orch.sessions(allowance="acme")) == 100

        works = {"report()": report, "lost()": lost, "cost()": cost, "context()": context, "sessions()": listed}
        return {name: await _median_ms(work, ids) for name, work in works.items()}


async def _median_ms(work, ids):
    costs = []
    for name in ids:
        began = time.process_time()
        await work(name)
        costs.append(1000 * (time.process_time() - began))
    return median(costs[1:])
