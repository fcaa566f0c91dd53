"""Records for reports: eventful ones from real runs, and sealed ledgers written directly where time or size matters."""

import random
import sqlite3
from contextlib import closing
from dataclasses import replace
from itertools import count

from actors.budget.entries import Booked, Held, Opened, WentMissing
from actors.budget.stored_ledger import StoredLedger
from actors.metering.projection import Projection
from actors.usage import Usage
from orchestrator import Agent, Retry
from orchestrator.record import allowances, sessions
from orchestrator.testing import Cut, RateLimit, Say
from tests.gateway.calling import ask

SONNET = "anthropic:claude-sonnet-4-5"
HAIKU = "anthropic:claude-haiku-4-5"
NEW_YEAR_MS = 1_735_689_600_000  # 2025-01-01 UTC
HOUR_MS = 3_600_000
EVENTFUL = ["Planned.", RateLimit(), Say("Done.", delay_seconds=0.02), Cut("The first"), "Next.", Cut("The second")]

_serials = count()


async def eventful(orch, name="lead"):
    """On the script `EVENTFUL`: a 429, a tightening, a loss that is written off, and a loss that is not."""
    session = await orch.start(Agent(SONNET, name=name, max_output_tokens=2_000), max_usd="0.20")
    worker = Agent(HAIKU, name="worker", max_output_tokens=2_000, retry=Retry(first_delay_seconds=0.001))
    await session.run("A secret plan")
    await (await session.spawn(agent=worker)).run("A secret task")
    await orch.resume(session.id, session.agent, max_usd="0.10")
    await (await session.spawn(agent=worker)).run("Cut")
    await orch.reconcile(session.id, write_off=True)
    await (await session.spawn(agent=worker)).run("Again")
    await (await session.spawn(agent=worker)).run("Cut again")
    return session


async def company(orch):
    """Nested allowances with a session, a gateway and two API keys, one of them revoked."""
    org = await orch.allowance("org", max_usd="0.50")
    acme = await orch.allowance("acme", max_usd=5, period="day", parent=org)
    await (await orch.start(Agent(SONNET, name="lead"), allowance=org)).run("Plan")
    async with orch.gateway(allowance=acme) as gateway:
        await ask(gateway)
    for name in ("ci", "laptop"):
        await orch.api_keys.create(name, allowance=acme)
    await orch.api_keys.revoke("laptop")
    return gateway.id


def tamper(home):
    with closing(sqlite3.connect(home / "record.db")) as record, record:
        record.execute("UPDATE ledger SET seal = 'x' || substr(seal, 2) WHERE seq = 3")


def request(account, at_ms, took_ms, microusd, model=HAIKU):
    """The two entries of a request. With no `microusd` it is lost, and written off at once."""
    name = f"r_{next(_serials):020x}"
    held = Held(at_ms, name, account, "owner", model, "card", 20_000, True)
    if microusd is None:
        return [held, WentMissing(at_ms + took_ms, name, "stream_cut")]
    usage = Usage(input_tokens=300, cache_read_tokens=4_000, output_tokens=500)
    return [held, Booked(at_ms + took_ms, name, Projection("card", at_ms, usage, microusd, microusd + 3_600, "", ""))]


async def write_ledger(orch, entries):
    """The first entry opens the tree, whose id is returned."""
    adapters, tree = orch.engine.adapters, entries[0].account

    def write(sql):
        book = StoredLedger(tree, adapters.trust)
        book.begin(sql, 0)
        for entry in sorted(entries, key=lambda entry: entry.at_ms):
            book.write(entry)
            if isinstance(entry, Opened) and entry.account.startswith("s_"):
                sessions.create(sql, sessions.SessionRow(entry.account, tree, None, None, 0, None, 0, "triage", ""))
            elif isinstance(entry, Opened) and entry.account.startswith("allowance:"):
                allowances.claim(sql, allowances.AllowanceRow(entry.account, tree, entry.parent))
        book.end(())

    await adapters.record.transact(write)
    return tree


def batch(requests):
    """A night's work: sessions of five requests each, of which one in a thousand is lost."""
    chance, root = random.Random(1), "s_00000000000000ff"
    entries = [Opened(NEW_YEAR_MS, root, None, requests * 4_000)]
    for number in range(requests // 5):
        at_ms = NEW_YEAR_MS + 8 * HOUR_MS * number * 5 // requests + chance.randrange(90_000)
        entries.append(Opened(at_ms, session := f"s_{chance.getrandbits(64):016x}", root, None))
        for turn in range(5):
            microusd = None if (5 * number + turn) % 1_000 == 500 else chance.randrange(1_000, 6_000)
            entries += request(session, at_ms + turn * 20_000, 15_000, microusd, HAIKU if turn else SONNET)
    return entries


def month(requests, tenants, days=31, lose_every=300):
    """An organisation's tenants, each with an API key."""
    chance, root = random.Random(1), "allowance:example-corp"
    entries, keys = [Opened(NEW_YEAR_MS, root, None, None)], []
    for tenant in tenants:
        keys.append(f"api_key:{len(keys):016x}:{tenant}-prod")
        entries += [Opened(NEW_YEAR_MS, f"allowance:{tenant}", root, None)]
        entries += [Opened(NEW_YEAR_MS, keys[-1], f"allowance:{tenant}", None)]
    for number in range(requests):
        day = chance.choices(range(days), [(20 + day) * (1 if day % 7 in (3, 4) else 3) for day in range(days)])[0]
        key = keys[int(len(keys) * chance.random() ** 2)]
        model, microusd = chance.choice([(HAIKU, 2_000), (SONNET, 12_000), ("openai:gpt-5", 7_000)])
        microusd = None if number % lose_every == lose_every - 1 else chance.randrange(microusd, 2 * microusd)
        held, ending = request(key, NEW_YEAR_MS + 24 * HOUR_MS * day + number, 900, microusd, model)
        entries += [replace(held, tags=(("feature", chance.choice(["search", "chat", "chat"])),)), ending]
    return entries
