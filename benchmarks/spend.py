"""CPU time and memory of `orch.spend()` over a month of requests. Run: python -m benchmarks.spend"""

import argparse
import random
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import anyio

from actors.budget.entries import Booked, Held, Opened, WentMissing
from actors.budget.stored_ledger import DAY_MS, StoredLedger
from actors.metering.projection import Projection
from actors.usage import Usage
from benchmarks.launch import Launcher
from benchmarks.records import add_postgres_option, empty_record, servers
from benchmarks.turns import memory_mb
from orchestrator import Orchestrator

START = datetime(2027, 1, 1, tzinfo=UTC)
DAYS = 30
MODELS = ["anthropic:claude-sonnet-4-5", "anthropic:claude-haiku-4-5", "openai:gpt-5", "gemini:gemini-2.5-pro"]
AT_ONCE = 100
TURNS = 5
QUERIES = {
    "By allowance, model and day": {"by": "allowance,model,day"},
    "By API key and tag": {"by": "api_key,tag:feature"},
    "A twelfth of the time, from the middle": {
        "by": "allowance,model,day",
        "since": str(START + timedelta(days=14)),
        "until": str(START + timedelta(days=14 + DAYS / 12)),
    },
    "By request": {"by": "request"},
}


class Month:
    """Sealed ledgers, written in the order and at the sizes of real ones. One request in 10,000 is lost."""

    def __init__(self, trust, requests):
        self.trust, self.requests = trust, requests
        self.written = self.microusd = 0
        self.chance = random.Random(1)

    @property
    def at_ms(self):
        return int(START.timestamp()) * 1000 + DAYS * DAY_MS * self.written // self.requests

    def hex(self, digits):
        return self.chance.randbytes(digits // 2).hex()

    def tags(self):
        return (("feature", f"feature-{self.chance.randrange(10)}"),)

    def open(self, sql, tree, tags=()):
        book = StoredLedger(tree, self.trust)
        book.begin(sql, 0)
        book.write(Opened(self.at_ms, tree, None, 10**15, tags=tags))
        return book

    def ask(self, sql, askers):
        """Each asker is a ledger, an account, a model and tags. All their holds are written before any ending."""
        at_ms, card, names = self.at_ms, self.hex(64), [f"r_{self.hex(20)}" for _ in askers]
        books = dict.fromkeys(book for book, *_ in askers)
        for book in books:
            book.begin(sql, book.chain.seq)
        for name, (book, account, model, tags) in zip(names, askers, strict=True):
            book.write(Held(at_ms, name, account, sql.process, model, card, 200_000, tags=tags))
        for book in books:
            book.end(())
        for name, (book, *_) in zip(names, askers, strict=True):
            self.written += 1
            if self.written % 10_000 == 0:
                book.write(WentMissing(at_ms, name, "stream_cut", f"req_{self.hex(24)}"))
                continue
            self.microusd += (microusd := self.chance.randrange(1_000, 60_000))
            usage = Usage(300, 4_000, 0, 0, microusd // 15)
            priced = Projection(card, at_ms, usage, microusd, microusd + 3_600, self.hex(64), self.hex(64))
            book.write(Booked(at_ms, name, priced, provider_request_id=f"req_{self.hex(24)}"))
        for book in books:
            book.end(())


def gateway(month):
    """Four organisations, each with 25 tenants that have an API key. Every request has a tag."""
    keys = []

    def write(sql):
        for book in [] if keys else [month.open(sql, f"allowance:org-{number}") for number in range(4)]:
            for tenant in (f"{book.tree[-5:]}-tenant-{number}" for number in range(AT_ONCE // 4)):
                book.write(Opened(month.at_ms, f"allowance:{tenant}", book.tree, 10**15, "month", "count"))
                book.write(Opened(month.at_ms, key := f"api_key:{month.hex(16)}:{tenant}", f"allowance:{tenant}", None))
                keys.append((book, key))
        for _ in range(TURNS):
            month.ask(sql, [(book, key, month.chance.choice(MODELS), month.tags()) for book, key in keys])

    return write


def sessions(month):
    """Plain sessions of five requests, each a tree of its own with a tag, a hundred at a time."""

    def write(sql):
        books = [month.open(sql, f"s_{month.hex(16)}", month.tags()) for _ in range(AT_ONCE)]
        askers = [(book, book.tree, month.chance.choice(MODELS), ()) for book in books]
        for _ in range(TURNS):
            month.ask(sql, askers)

    return write


SHAPES = {"4 trees": gateway, "trees of 5 requests": sessions}


async def build(home, record, shape, requests):
    """Gives the micro-USD that were booked."""
    async with Orchestrator(home=home, record=record) as orch:
        month = Month(orch.engine.adapters.trust, requests)
        write = SHAPES[shape](month)

        def write_some(sql):
            for _ in range(20):
                if month.written < requests:
                    write(sql)

        while month.written < requests:
            await orch.engine.record.transact(write_some)
    return month.microusd


async def query(record, **asked):
    """The first call of a fresh process."""
    async with Orchestrator(record=record) as orch:
        before_mb, cpu, wall = memory_mb("VmRSS"), time.process_time(), time.perf_counter()
        rows = await orch.spend(**asked)
        return {
            "cpu": time.process_time() - cpu,
            "wall": time.perf_counter() - wall,
            "mb": memory_mb("VmHWM") - before_mb,
            "rows": len(rows),
            "requests": rows.total.requests,
            "microusd": int(rows.total.known_usd * 10**6),
        }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spend", description=__doc__)
    parser.add_argument(
        "--requests", type=int, default=1_000_000, help="default: 1,000,000, which takes 1.5 GB of disk"
    )
    add_postgres_option(parser)
    arguments = parser.parse_args()
    print("| Record | Query | Requests | Rows | CPU seconds | Wall seconds | Added MB |\n|---|---|---|---|---|---|---|")
    for kind, server in servers(arguments.postgres).items():
        for shape in SHAPES:
            with empty_record(server) as (home, record):
                microusd = anyio.run(build, home, record, shape, max(1, arguments.requests))
                measure = partial(Launcher().measure, "spend:query", home=home, record=record)
                for name, asked in QUERIES.items():
                    found = measure(**asked)
                    if "since" not in asked and found["microusd"] != microusd:
                        raise SystemExit(f"{name} gave {found['microusd']} micro-USD, and {microusd} were booked.")
                    figures = "{requests:,} | {rows:,} | {cpu:.1f} | {wall:.1f} | {mb:.0f}".format(**found)
                    print(f"| {kind}, {shape} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
