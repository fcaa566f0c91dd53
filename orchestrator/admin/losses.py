"""The requests that were lost, unpriced or billed above their bound, in one tree or in the whole record."""

from dataclasses import dataclass, replace
from functools import partial

from actors.budget.accounts import Excess, Loss
from actors.budget.entries import Entry, Unpriced
from actors.budget.ledger import Ledger
from actors.errors import UnverifiedRecord, UsageError
from actors.money import to_usd
from orchestrator import log
from orchestrator.admin.excerpt import Excerpt, is_excerpted
from orchestrator.admin.reconciling import LostRequest
from orchestrator.admin.replay import MISMATCH, replay
from orchestrator.admin.selection import Selection
from orchestrator.clock import moment
from orchestrator.ids import api_key_name, nearest_allowance
from orchestrator.record.losses import checkpointed, suspects
from orchestrator.record.reading import unrecorded_losses
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine
from orchestrator.running.opening import find_account


@dataclass(frozen=True, slots=True)
class Losses:
    """The lost requests of some trees, oldest first. `damaged` says, of each tree that was passed over, why."""

    requests: list[LostRequest]
    damaged: dict[str, str]


async def find_losses(
    engine: Engine, tree: str | None, selection: Selection, account: str | None = None, *, to_sign: bool = False
) -> Losses:
    """Find the lost requests of a tree or, with no `tree`, of every tree that verifies.

    An `account` narrows that to its nearest allowance, so that one tenant's command signs for no other's requests.
    A session also gets those that keep a ceiling over it closed, since it can't go on until they are settled.
    Those of a session under an allowance come from the checkpoint, unless they are `to_sign`: a signature can reopen
    the allowance, so all its entries are verified first. For any other account, too, the tree is replayed.
    """
    found: list[tuple[int, LostRequest]] = []
    damaged: dict[str, str] = {}
    for each in await _suspects(engine, selection) if tree is None else [tree]:
        reader = _Reader(engine, each, account or each, selection)
        try:
            found += await (reader.replay() if to_sign or not is_excerpted(each, account or each) else reader.look_up())
        except UnverifiedRecord as error:
            damaged[each] = str(error)
    if tree in damaged:
        raise UnverifiedRecord(
            f"The record of {tree} can't be verified: {damaged[tree]}. Check the HMAC key, or restore the record."
        )
    return Losses([lost for _, lost in sorted(found, key=lambda pair: pair[0])], damaged)


async def list_lost(
    engine: Engine, name: str | None, whole_record: bool, selection: Selection, *, to_sign: bool = False
) -> list[LostRequest]:
    """The lost requests of the session or allowance that is named, or of the whole record. A damaged tree is logged."""
    if whole_record is not (name is None):
        raise UsageError("Give either the id of a session or an allowance, or all=True for the whole record.")
    tree, account = (None, None) if name is None else await find_account(engine, name)
    losses = await find_losses(engine, tree, selection, account, to_sign=to_sign)
    for damaged, problem in losses.damaged.items():
        log.warn("record_unverified", tree=damaged, error=problem, effect="its lost requests are left out")
    return losses.requests


async def _suspects(engine: Engine, selection: Selection) -> list[str]:
    trees: list[str] = []
    after: str | None = ""
    while after is not None:
        page, after = await engine.record.read(partial(suspects, after=after, is_wanted=selection.takes_hold))
        trees += page
    return trees


class _Reader:
    """A reader of the losses and excesses that concern one account, each as its tree's ledger last had it."""

    _ledger: Ledger

    def __init__(self, engine: Engine, tree: str, account: str, selection: Selection) -> None:
        self._engine = engine
        self._tree = tree
        self._account = account
        self._selection = selection
        self._unpriced: dict[str, Unpriced] = {}
        self._found: list[tuple[int, LostRequest]] = []

    async def replay(self) -> list[tuple[int, LostRequest]]:
        """Replay the tree, and list its lost requests with the time each was admitted. Raises `UnverifiedRecord`."""
        engine, tree = self._engine, self._tree
        if problem := (await replay(engine, tree, tree, engine.adapters.trust, self._visit)).problem:
            raise UnverifiedRecord(problem)
        return self._selected()

    async def look_up(self) -> list[tuple[int, LostRequest]]:
        """The same, from the checkpoint."""
        engine, tree = self._engine, self._tree
        await engine.budget.statement(tree, tree)  # Records the holds of dead processes as lost.
        step = partial(self._step, Excerpt(tree, engine.adapters.trust))
        while not await engine.record.read(step):
            pass
        return self._found

    def _visit(self, entry: Entry, ledger: Ledger) -> None:
        self._ledger = ledger
        if isinstance(entry, Unpriced):
            self._unpriced[entry.request] = entry

    def _step(self, excerpt: Excerpt, sql: Sql) -> bool:
        """Read the losses from the checkpoint. Only an unpriced request's usage must be looked for among the
        entries."""
        ledger = self._ledger = excerpt.open(sql)
        excerpt.book.read_ahead(keys := checkpointed(sql, self._tree))
        for key in keys:
            kind, _, request = key.rpartition(":")
            (ledger.excess if kind else ledger.loss)(request)
        parts = self._parts()
        excerpt.book.read_ahead({each.hold.account for each in parts})
        unpriced = [ledger.account(each.hold.account) for each in parts if isinstance(each, Loss) and each.unpriced]
        if unpriced and not excerpt.step(sql, unpriced, lambda entry: self._visit(entry, ledger)):
            return False
        self._check_all_are_there(parts)
        for entry in unrecorded_losses(sql, ledger):
            ledger.apply(entry)
        self._found = self._selected()
        return True

    def _check_all_are_there(self, parts: list[Loss | Excess]) -> None:
        """Check the parts against the root's sealed totals, which show one that was removed or put back."""
        root, now_ms = self._ledger.account(self._tree), self._engine.clock.now_ms()
        losses, totals = [each for each in parts if isinstance(each, Loss)], root.totals
        found = (
            len(losses),
            sum(each.state == "open" for each in losses),
            sum(root.id in self._closes(each, now_ms) for each in parts if isinstance(each, Excess)),
        )
        open_excesses = root.under_ceiling(now_ms).open_excesses
        if found != (totals.lost + totals.unpriced, totals.open_lost + totals.open_unpriced, open_excesses):
            raise UnverifiedRecord(MISMATCH)

    def _parts(self) -> list[Loss | Excess]:
        parts = self._ledger.parts.values()
        return [
            each for each in parts if isinstance(each, Excess) or (isinstance(each, Loss) and each.state != "replaced")
        ]

    def _selected(self) -> list[tuple[int, LostRequest]]:
        account, selection, now_ms = self._account, self._selection, self._engine.clock.now_ms()
        lineage = self._lineage(account)
        scope = nearest_allowance(lineage) or self._tree
        above = set() if account == scope else {*lineage, *(each.id for each in self._ledger.with_top_ups(account))}
        found = []
        for part in self._parts():
            if selection.takes_hold(part.hold) and selection.takes_cause(_cause(part)):
                closes = self._closes(part, now_ms)
                # With no allowance, a job's top-up is in its tree, though not below its first account.
                if scope in (self._tree, *self._lineage(part.hold.account)) or above.intersection(closes):
                    found.append((part.hold.at_ms, replace(self._described(part), closes=closes)))
        return found

    def _lineage(self, account: str) -> list[str]:
        return [each.id for each in self._ledger.path(account)]

    def _closes(self, part: Loss | Excess, now_ms: int) -> tuple[str, ...]:
        hold = part.hold
        # A revoked API key has a ceiling of 0, which nothing reopens.
        ceilings = [each for each in self._ledger.ceilings(hold.account) if api_key_name(each.id) is None]
        if isinstance(part, Excess):
            ceilings = [each for each in ceilings if each.id in part.ceilings and not part.is_accepted]
        else:
            can_count = not part.unpriced and hold.bound_microusd is not None
            ceilings = [
                each for each in ceilings if part.state == "open" and not (can_count and each.on_loss == "count")
            ]
        return tuple(
            each.id for each in ceilings if not each.period or each.period_name(hold.at_ms) == each.period_name(now_ms)
        )

    def _described(self, part: Loss | Excess) -> LostRequest:
        if isinstance(part, Excess):
            lost = self._described(Loss(part.hold, _cause(part), "", False, "open"))
            return replace(lost, state="accepted" if part.is_accepted else "open", billed_usd=to_usd(part.microusd))
        hold, unpriced = part.hold, self._unpriced.get(part.hold.request) if part.unpriced else None
        reported = unpriced.reported_microusd if unpriced else None
        assert hold.card_digest is not None  # A request with no card leaves no loss.
        return LostRequest(
            request_id=hold.request,
            provider_request_id=part.provider_request_id or None,
            session_id=hold.account,
            admitted_at=moment(hold.at_ms),
            model=hold.model,
            card_digest=hold.card_digest,
            bound_usd=None if hold.bound_microusd is None else to_usd(hold.bound_microusd),
            why=part.why,
            reported_usage=unpriced.usage if unpriced else None,
            state="open" if part.state == "open" else "written_off",
            reported_usd=None if reported is None else to_usd(reported),
            tree=self._tree,
        )


def _cause(part: Loss | Excess) -> str:
    """The cause as one word. The `why` of unpriced usage is a sentence, so it isn't used."""
    return "bound_exceeded" if isinstance(part, Excess) else "unpriced_usage" if part.unpriced else part.why
