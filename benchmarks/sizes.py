"""Operations whose cost must not grow with the size of what they touch. Each gives CPU ms for one operation."""

import time
from functools import partial
from statistics import median

import anyio

from actors.budget.entries import Booked, Held, Opened
from actors.budget.stored_ledger import StoredLedger
from actors.metering.projection import Sample
from benchmarks.contenders import ours
from benchmarks.instant import URL, USAGE, InstantProviders
from benchmarks.provider import LoopbackProvider
from benchmarks.turns import memory_mb
from benchmarks.work import CHARACTERS_PER_TURN, PROMPT
from orchestrator import Orchestrator, Waiting
from orchestrator.clock import Clock

_REQUESTS_PER_SESSION = 10
_ENTRIES_PER_SESSION = 1 + 2 * _REQUESTS_PER_SESSION


async def fork(sizes, forks=200):
    """Of an open session with that many turns, the commit included."""

    async def goes_on(turn):
        return turn < turns

    ours.sign(URL)
    async with Orchestrator(providers=InstantProviders(goes_on)) as orch:
        sessions = []
        for turns in sizes:
            sessions.append(await orch.start(ours.make_agent(URL, max_turns=turns), max_usd=ours.ROOMY_USD))
            (await sessions[-1].run(PROMPT)).raise_for_outcome()
            assert len(await (await sessions[-1].fork()).messages()) == 2 * turns
        laps = [[await _cpu_ms(session.fork) for session in sessions] for _ in range(forks)]
    return [median(column) for column in zip(*laps, strict=True)]


async def build_trees(sizes):
    """Writes sealed trees of at least that many entries, straight into the ledger. Gives their ids and spend."""
    ours.sign(URL)
    agent, trees = ours.make_agent(URL), []
    async with Orchestrator() as orch:
        adapters = orch.engine.adapters
        route = adapters.providers.route(agent.model, URL, agent.settings)
        card = adapters.pricing.terms(route, Clock().now_ms()).card_digest

        def add_sessions(book, numbers, sql):
            book.begin(sql, sql.lock_trees([book.tree])[book.tree])
            at_ms = Clock().now_ms()
            for number in numbers:
                book.write(Opened(at_ms, account := f"s_{number:016x}", book.tree, None))
                for request in (f"r_{number:016x}{turn:04x}" for turn in range(_REQUESTS_PER_SESSION)):
                    book.write(Held(at_ms, request, account, sql.process, route.name, card, 1_000))
                    book.write(Booked(at_ms, request, adapters.pricing.project(Sample(request, card, at_ms, USAGE))))
            book.end([book.tree])
            return book.ledger.account(book.tree).totals.spent_microusd

        for entries in sizes:
            book = StoredLedger((await orch.start(agent, max_usd=ours.ROOMY_USD)).id, adapters.trust)
            numbers = range(-(-entries // _ENTRIES_PER_SESSION))
            # The last two sessions come after the checkpoint, so each tree has as long a tail to verify.
            batches = [numbers[:-2][start : start + 500] for start in range(0, len(numbers), 500)]
            for batch in (*batches, numbers[-2:]):
                spent = await adapters.record.transact(partial(add_sessions, book, batch))
            assert book.chain.seq >= entries
            trees.append((book.tree, spent))
    return trees


async def open_tree(trees, times=30):
    """Resuming the root in a new orchestrator, and reading its verified cost."""

    async def read(orch, tree, spent_microusd):
        assert (await (await orch.resume(tree, agent)).cost()).usd * 10**6 == spent_microusd

    async def once(tree, spent_microusd):
        async with Orchestrator() as orch:
            return await _cpu_ms(partial(read, orch, tree, spent_microusd))

    agent = ours.make_agent(URL)
    laps = [[await once(*tree) for tree in trees] for _ in range(times)]
    return [median(column) for column in zip(*laps, strict=True)]


async def release(sizes, releases=500):
    ours.sign(URL)
    return [await _release(waiters, releases) for waiters in sizes]


async def _release(waiters, releases):
    """The ceiling has room for one hold. A run that ends is replaced, so the line stays as long."""
    waiting, all_wait, done, marks = set(), anyio.Event(), anyio.Event(), []

    def note(event):
        if isinstance(event, Waiting):
            waiting.add(event.session_id)
            if len(waiting) == waiters:
                all_wait.set()

    async def goes_on(turn):
        await all_wait.wait()
        marks.append(time.process_time())
        if len(marks) > releases:
            done.set()
        return False

    async def keep_asking():
        while True:
            (await (await root.spawn()).run(PROMPT, on_event=note)).raise_for_outcome()

    async with Orchestrator(providers=InstantProviders(goes_on)) as orch, anyio.create_task_group() as tasks:
        root = await orch.start(ours.make_agent(URL), max_usd="0.12")
        for _ in range(waiters + 1):
            tasks.start_soon(keep_asking)
        await done.wait()
        tasks.cancel_scope.cancel()
    return (marks[releases] - marks[0]) * 1000 / releases


async def short_sessions(sessions, at_once=100, readings=10):
    """Resident MB as one-turn sessions come and go, over HTTP. Half share a ceiling, and half have their own."""

    async def work(numbers):
        for number in numbers:
            session = await (root.spawn() if number % 2 else orch.start(agent, max_usd="1"))
            assert len((await session.run(PROMPT)).text) == CHARACTERS_PER_TURN

    with LoopbackProvider() as provider:
        ours.sign(provider.url)
        agent, resident_mb = ours.make_agent(provider.url), []
        async with Orchestrator() as orch:
            root = await orch.start(agent, max_usd=ours.ROOMY_USD)
            for _ in range(readings):
                numbers = iter(range(sessions // readings))
                async with anyio.create_task_group() as tasks:
                    for _ in range(at_once):
                        tasks.start_soon(work, numbers)
                resident_mb.append(memory_mb("VmRSS"))
        assert provider.follow().requests == sessions
    return resident_mb


async def _cpu_ms(operation):
    started = time.process_time()
    await operation()
    return (time.process_time() - started) * 1000
