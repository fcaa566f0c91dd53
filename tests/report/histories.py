"""Seeded records with every kind of ending, written by processes whose clocks disagree, and what each should sum to."""

import random
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from actors.budget.entries import (
    Booked,
    CeilingSet,
    Demanded,
    Held,
    Opened,
    Released,
    Unpriced,
    WentMissing,
    WrittenOff,
)
from actors.budget.ledger import Ledger
from actors.budget.stored_ledger import DAY_MS, StoredLedger
from actors.metering.projection import Projection
from actors.usage import Usage
from orchestrator.record import allowances
from tests.report.ledgers import HAIKU, NEW_YEAR_MS, SONNET

DAYS = 12
_SKEWS_MS = [0] * 30 + [-3_600_000, 3_600_000, -5 * DAY_MS, 5 * DAY_MS]


@dataclass
class Request:
    """`values` has its group under each name, and `above` the keys of all allowances over it."""

    values: dict
    above: list
    entries: list
    state: str = "held"


@dataclass
class History:
    seed: int
    requests: list = field(default_factory=list)
    trees: list = field(default_factory=list)
    keys: list = field(default_factory=list)

    def __post_init__(self):
        self.chance = random.Random(self.seed)

    async def write(self, orch, sizes):
        trust = orch.engine.adapters.trust

        def work(sql):
            for steps in sizes:
                _Tree(self, sql, trust).write(steps)

        await orch.engine.record.transact(work)
        return self

    def expected(self, by, since_ms=None, until_ms=None, allowance=None):
        """For each group: its requests, and the cost and usage that a ledger of just those requests folds to."""
        groups = defaultdict(list)
        for request in self.requests:
            at_ms = request.entries[0].at_ms
            if (since_ms or at_ms) <= at_ms <= (until_ms or at_ms) and allowance in (None, *request.above):
                groups[tuple(request.values.get(name) for name in by)].append(request)
        return {group: (len(requests), *folded(requests)) for group, requests in groups.items()}


def folded(requests):
    ledger = Ledger()
    ledger.apply(Opened(0, "all", None, None))
    for request in requests:
        for entry in (replace(request.entries[0], account="all"), *request.entries[1:]):
            ledger.apply(entry)
    return ledger.account("all").totals.cost, ledger.account("all").totals.usage


class _Tree:
    def __init__(self, history, sql, trust):
        self.history, self.chance, self.sql = history, history.chance, sql
        self.name = self.chance.choice(["s_", "allowance:"]) + self.hex()
        self.books = [StoredLedger(self.name, trust) for _ in range(2)]
        self.accounts, self.unsettled, self.seq = {}, [], 0
        history.trees.append(self.name)

    def hex(self):
        return self.chance.randbytes(8).hex()

    def tags(self):
        return tuple((name, self.chance.choice("xyz")) for name in ("a", "B") if self.chance.random() < 0.25)

    def write(self, steps):
        chance = self.chance
        first_ms = NEW_YEAR_MS + chance.randrange(DAYS * DAY_MS) * (steps < 50)
        self.append([self.open(first_ms, self.name, None)])
        for step in range(steps):
            at_ms = first_ms + DAYS * DAY_MS * step // max(steps, 200) + chance.choice(_SKEWS_MS)
            self.append([self.next_entry(at_ms) for _ in range(chance.choice([1, 1, 4]))])

    def append(self, entries):
        book = self.chance.choice(self.books)
        book.begin(self.sql, self.seq)
        for entry in entries:
            book.write(entry)
        book.end(())
        self.sql.flush()
        self.seq = book.chain.seq

    def next_entry(self, at_ms):
        roll, account = self.chance.random(), self.chance.choice(list(self.accounts))
        held = [each for each in self.unsettled if each.state == "held"]
        if roll < 0.07:
            kinds = ["s_", *["allowance:", "api_key:0:key-"] * account.startswith("allowance:")]
            return self.open(at_ms, self.chance.choice(kinds) + self.hex(), account)
        if roll < 0.09:
            return self.chance.choice([CeilingSet(at_ms, account, 5), Demanded(at_ms, "other", self.seq, ())])
        if roll < 0.12 and self.unsettled:
            return self.end(at_ms, self.chance.choice(self.unsettled))
        if held and (roll < 0.8 or len(held) > 3):
            return self.end(at_ms, self.chance.choice(held))
        return self.hold(at_ms, account)

    def open(self, at_ms, account, parent):
        values, above = self.accounts.get(parent, ({}, []))
        tags = self.tags()
        values = values | {f"tag:{name}": value for name, value in tags}
        kind, _, name = account.partition(":")
        if kind == "allowance":
            values, above = values | {"allowance": name}, [*above, name]
            allowances.claim(self.sql, allowances.AllowanceRow(account, self.name, parent))
            self.history.keys.append(name)
        self.accounts[account] = (values | ({"api_key": name[2:]} if kind == "api_key" else {}), above)
        return Opened(at_ms, account, parent, None, "day" if kind == "allowance" else None, tags=tags)

    def hold(self, at_ms, account):
        chance, (values, above) = self.chance, self.accounts[account]
        card = None if chance.random() < 0.01 else "card"
        bound = None if card is None or chance.random() < 0.01 else chance.randrange(9_000)
        model, name, at_once = chance.choice([HAIKU, SONNET]), f"r_{self.hex()}", chance.random() < 0.2
        held = Held(at_ms, name, account, self.sql.process, model, card, bound, at_once, self.tags())
        day = datetime.fromtimestamp(at_ms // 1000, UTC).date().isoformat()
        values = values | {f"tag:{tag}": value for tag, value in held.tags}
        request = Request(values | {"model": model, "day": day, "request": name}, above, [held])
        self.history.requests.append(request)
        self.unsettled.append(request)
        return held

    def end(self, at_ms, request):
        chance, hold = self.chance, request.entries[0]
        ways = {
            "held": ["booked"] * 25 * bool(hold.card_digest) + ["released", "lost", "unpriced"],
            "lost": ["booked", "released", "unpriced", *["written_off"] * (hold.bound_microusd is not None)],
            "written_off": ["booked", "unpriced"],
            "unpriced": ["booked"],
        }
        request.state = chance.choice(ways[request.state])
        usage, theirs = Usage(*(chance.randrange(999) for _ in range(6))), chance.choice(["", f"req_{self.hex()}"])
        microusd, name = chance.randrange(9_000), hold.request
        entry = {
            "booked": Booked(at_ms, name, Projection("card", at_ms, usage, microusd, 9_000, "", ""), "", theirs),
            "released": Released(at_ms, name, 429),
            "lost": WentMissing(at_ms, name, "stream_cut", theirs),
            "unpriced": Unpriced(at_ms, name, usage, "No rate.", theirs, chance.choice([None, microusd])),
            "written_off": WrittenOff(at_ms, name, "signed"),
        }[request.state]
        request.entries.append(entry)
        if getattr(entry, "provider_request_id", ""):
            request.values["provider_request_id"] = theirs
        if request.state in ("booked", "released") or hold.card_digest is None:
            self.unsettled.remove(request)
        return entry
