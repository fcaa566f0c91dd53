"""Reading a report off a replay, entry by entry."""

from dataclasses import replace
from functools import partial

import anyio.to_thread

from actors.budget.accounts import UNVERIFIED
from actors.budget.entries import (
    Booked,
    CeilingSet,
    Entry,
    ExcessAccepted,
    Held,
    Opened,
    Released,
    Unpriced,
    WentMissing,
    WrittenOff,
)
from actors.budget.ledger import Ledger
from actors.cost import KnownCost, UnknownCost
from actors.money import to_usd
from orchestrator.admin.excerpt import Branch, is_excerpted
from orchestrator.admin.replay import replay
from orchestrator.ids import api_key_name
from orchestrator.record import sessions
from orchestrator.record.sessions import Listed
from orchestrator.report.figures import NOTHING, AccountLine, RequestLine, Share, dearest_first, grouped
from orchestrator.report.gauge import Gauge
from orchestrator.report.report import Report
from orchestrator.result import Ceiling
from orchestrator.running.engine import Engine

_NO_CARD = UnknownCost("no_verified_rate_card")


async def gather(engine: Engine, tree: str, account: str) -> Report:
    ceilings = (await engine.budget.statement(tree, account)).ceilings
    gauged = ceilings[0].account if ceilings else account
    branch = None
    if is_excerpted(tree, account):  # An allowance's past levels would take all its entries.
        reader = _Reader(account, Gauge(gauged if is_excerpted(tree, gauged) else account))
        replayed = await (branch := Branch(engine, tree, account, reader.visit)).replay()
    else:
        reader = _Reader(account, Gauge(gauged))
        replayed = await replay(engine, tree, account, engine.adapters.trust, reader.visit)
    if replayed.problem:
        return Report(account, replayed.problem, Share(UNVERIFIED.cost))
    listed = await engine.record.read(partial(sessions.with_ids, ids=reader.accounts))
    return await anyio.to_thread.run_sync(reader.report, listed, replayed.entries, engine.clock.now_ms(), branch)


class _Reader:
    """A collector of what happened at and below one account."""

    _ledger: Ledger

    def __init__(self, account: str, gauge: Gauge) -> None:
        self._account = account
        self._gauge = gauge
        self._opened: dict[str, Opened] = {}
        self._requests: dict[str, RequestLine] = {}
        self._held_at_ms: dict[str, int] = {}  # By the admitting process's own clock, which chose the period.
        self._at_ms = self._until_ms = 0

    @property
    def accounts(self) -> list[str]:
        return list(self._opened)

    def visit(self, entry: Entry, ledger: Ledger) -> None:
        self._ledger = ledger
        self._at_ms = max(self._at_ms, entry.at_ms)  # The processes that share a tree have clocks of their own.
        if self._take(entry):
            self._until_ms = self._at_ms
        if self._opened:
            self._gauge.read(ledger, self._at_ms)

    def report(self, listed: list[Listed], entries: int, at_ms: int, branch: Branch | None) -> Report:
        requests = tuple(self._requests.values())
        accounts = self._accounts({each.row.id: each for each in listed})
        top = self._ledger.whole(self._account)
        periods = [(top.period_name(self._held_at_ms[each.id]), each.share) for each in requests] if top.period else []
        ceilings = branch.ceilings if branch else self._ledger.statement(self._account, at_ms).ceilings
        until_ms = max(self._until_ms, at_ms if top.totals.holds else 0)
        return Report(
            id=self._account,
            problem=None,
            total=accounts[0].total,
            entries=entries,
            until_ms=until_ms,
            ceiling=Ceiling.of(ceilings[0]) if ceilings else None,
            by_agent=dearest_first((_spender(each), each.own) for each in accounts if each.own.requests),
            by_model=dearest_first((each.model, each.share) for each in requests),
            by_period=tuple(sorted(grouped(periods).items())),
            accounts=accounts,
            requests=requests,
            levels=tuple(level for level in self._gauge.levels if level.at_ms <= until_ms),
            events=tuple(event for event in self._gauge.events if event.at_ms <= until_ms),
            ceilings_above=tuple(map(Ceiling.of, ceilings[1:])),
            is_excerpt=branch is not None,
        )

    def _take(self, entry: Entry) -> bool:
        """Whether the entry is this report's concern."""
        if isinstance(entry, Opened):
            if replaced := self._opened.get(entry.replaces or ""):  # A top-up is shown under its job.
                entry = replace(entry, parent=replaced.parent if replaced.replaces else replaced.account)
            if ours := entry.account == self._account or entry.parent in self._opened:
                self._opened[entry.account] = replace(entry, at_ms=self._at_ms)
            return ours
        if isinstance(entry, CeilingSet):
            return entry.account in self._opened or entry.account == self._gauge.account
        if isinstance(entry, Held):
            if ours := entry.account in self._opened:
                cost = UnknownCost("usage_pending", 0, entry.bound_microusd) if entry.card_digest else _NO_CARD
                share = Share(cost, requests=1, unknown_requests=1)
                self._held_at_ms[entry.request] = entry.at_ms
                self._requests[entry.request] = RequestLine(
                    entry.request, entry.account, entry.model, self._at_ms, entry.bound_microusd, share
                )
            return ours
        if isinstance(entry, ExcessAccepted):
            return entry.request in self._requests
        if request := self._requests.get(entry.request):
            self._end(request, entry)
        return request is not None

    def _end(self, request: RequestLine, entry: Booked | Unpriced | Released | WentMissing | WrittenOff) -> None:
        has_card = request.share.cost is not _NO_CARD
        match entry:
            case Booked(projection=priced):
                # As in the ledger, the provider's own count stands when the operator attests a price for it.
                usage = request.share.usage if request.state == "unpriced" else priced.usage
                request.share = Share(
                    KnownCost(priced.microusd), usage, 1, 1, 0, priced.uncached_microusd - priced.microusd
                )
                request.state, request.why = "booked", "attested" if entry.attestation else ""
            case Released():
                request.share = Share(KnownCost(0), requests=1)
                request.state, request.why = "released", f"http_{entry.status}" if entry.status else "not billed"
            case WentMissing():
                cost = UnknownCost("billing_evidence_missing", 0, request.bound_microusd) if has_card else _NO_CARD
                request.share = Share(cost, requests=1, unknown_requests=1)
                request.state, request.why = "lost", entry.why
            case Unpriced():
                cost = UnknownCost("unpriced_usage") if has_card else _NO_CARD
                request.share = Share(cost, entry.usage, requests=1, unknown_requests=1)
                request.state, request.why = "unpriced", entry.why
        loss = self._ledger.loss(request.id)
        request.written_off = loss is not None and loss.state == "written_off"
        request.ended_at_ms = request.ended_at_ms or self._at_ms

    def _accounts(self, listed: dict[str, Listed]) -> tuple[AccountLine, ...]:
        own = grouped((each.account, each.share) for each in self._requests.values())
        totals = dict(own)
        lines = []
        for opened in reversed(self._opened.values()):
            name, session = opened.account, listed.get(opened.account)
            total = totals.get(name, NOTHING)
            parent = opened.parent if opened.parent in self._opened else None
            if parent:
                totals[parent] = totals.get(parent, NOTHING) + total
            ceiling = (self._ledger.account if opened.replaces else self._ledger.whole)(name).max_microusd
            agent, state = (session.row.agent, session.state) if session else (None, None)
            if ceiling == 0 and api_key_name(name) is not None:  # That is how the ledger revokes one.
                ceiling, state = None, "revoked"
            facts = (agent, state, opened.at_ms, None if ceiling is None else to_usd(ceiling))
            is_gateway = session is not None and session.row.is_gateway
            lines.append(AccountLine(name, parent, *facts, own.get(name, NOTHING), total, opened.period, is_gateway))
        return tuple(reversed(lines))


def _spender(account: AccountLine) -> str:
    return f"API key {account.name}" if account.kind == "api_key" else account.agent or account.id
