"""The one maker of sessions: new ones, children, and those that an id or a key finds in the record."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from actors.budget.accounts import UNVERIFIED
from actors.budget.messages import AccountReport
from actors.errors import UnverifiedRecord, UsageError
from actors.money import format_usd
from orchestrator import log
from orchestrator.agent import Agent, check_agent, label
from orchestrator.errors import NotFound
from orchestrator.ids import ALLOWANCE_PREFIX, new_id
from orchestrator.recipes.recipe import Recipe, unseal_recipe
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine
from orchestrator.running.journal import Journal, load_journal
from orchestrator.running.state import SessionState


@dataclass(frozen=True, slots=True)
class Base:
    """The history that a new session begins with: that of session `id`, as far as `journal` has it."""

    id: str
    journal: Journal


async def start(
    engine: Engine,
    agent: Agent[Any, Any],
    *,
    max_microusd: int | None = None,
    key: str | None = None,
    allowance_id: str | None = None,
    history: str | None = None,
) -> SessionState:
    """A session with no parent. `history` is the id of a session to go on from."""
    base = None
    if history is not None:
        old = await find_row(engine, history)
        statement = await engine.budget.statement(old.tree, old.id)
        if max_microusd is None and allowance_id is None and (statement.ceilings or statement is UNVERIFIED):
            raise UsageError(f"Session {old.id} had a ceiling, so going on from it needs a new one: give --max-usd.")
        base = Base(old.id, Journal())
        with suppress(NotFound):  # An erased history is refused below, unless the key finds a session.
            base = Base(old.id, await engine.record.read(partial(load_journal, row=old)))
    state = await _get_or_create(engine, agent, allowance_id, allowance_id, None, base, max_microusd, key)
    return _with_notice_logged(state, max_microusd)


async def child(
    parent: SessionState,
    agent: Agent[Any, Any],
    *,
    base: Base | None = None,
    account: str | None = None,
    max_microusd: int | None = None,
    key: str | None = None,
) -> SessionState:
    """A fork of `base` or, with none, a fresh child. It is charged under `account`, or else under its parent."""
    row = parent.row
    return await _get_or_create(parent.engine, agent, row.tree, account or row.id, row.id, base, max_microusd, key)


async def resume(
    engine: Engine,
    session_id: str,
    agent: Agent[Any, Any] | None,
    build: Callable[[Recipe], Agent[Any, Any]],
    max_microusd: int | None = None,
) -> SessionState:
    """A recorded session, with `agent` recorded as its own. With none, `build` makes one from the recorded settings."""
    row, budget = await find_row(engine, session_id), engine.budget
    try:
        with engine.limiting_stalls(agent.max_seconds if isinstance(agent, Agent) else None):
            if max_microusd is None:
                report = await budget.report(row.tree, row.id)
            else:
                report = await budget.tighten(row.tree, row.id, max_microusd)
        if agent is None:
            agent = build(await recorded_recipe(engine, row))
        else:
            check_agent(agent)
            await _record_agent(engine, row, agent)
    except UnverifiedRecord as error:
        return SessionState(engine, row, agent or Agent(row.agent), (row.id,), damage=str(error))
    return _with_notice_logged(_state(engine, row, agent, report, max_microusd), max_microusd)


async def borrow(engine: Engine, session_id: str, agent: Agent[Any, Any]) -> SessionState:
    """A recorded session, to read or to have children of. Unlike `resume`, this changes nothing in the record."""
    row = await find_row(engine, session_id)
    return _state(engine, row, agent, await engine.budget.report(row.tree, row.id), None)


async def begun(engine: Engine, session_ids: Sequence[str]) -> Base | None:
    """The first of these sessions that has had its prompt, itself or in a session that it went on from.

    Work that goes on from it repeats nothing. A fork that has only its parent's history has not begun.
    """

    def find(sql: Sql) -> Base | None:
        usable = [each for each in session_ids if sessions.exists(sql, each) and not sessions.is_erased(sql, each)]
        for row in (sessions.find(sql, each) for each in usable):
            journal = load_journal(sql, row)
            if journal.prompted or (journal.transcript.history and not sessions.is_fork(sql, row)):
                return Base(row.id, journal)
        return None

    return await engine.record.read(find)


async def find_row(engine: Engine, session_id: str) -> SessionRow:
    if not isinstance(session_id, str):
        raise UsageError(f"Expected a session's id, such as session.id. Got a {type(session_id).__name__}.")
    return await engine.record.read(partial(sessions.find, session_id=session_id.strip().lower()))


async def find_account(engine: Engine, name: str) -> tuple[str, str]:
    """The tree and the account of a session or an allowance."""
    if not (isinstance(name, str) and name.lstrip().lower().startswith(ALLOWANCE_PREFIX)):
        row = await find_row(engine, name)
        return row.tree, row.id
    key = name.lstrip()[len(ALLOWANCE_PREFIX) :]
    tree = ALLOWANCE_PREFIX + key
    if not await engine.record.read(partial(sessions.has_ledger, tree=tree)):
        raise NotFound(f"No allowance has the key {key[:80]!r}. Check its spelling; letter case counts.")
    return tree, tree


async def recorded_recipe(engine: Engine, row: SessionRow) -> Recipe:
    body = await engine.record.read(partial(sessions.recipe, seal=row.recipe))
    return unseal_recipe(row.recipe, body, engine.adapters.trust)


async def _get_or_create(
    engine: Engine,
    agent: Agent[Any, Any],
    tree: str | None,
    account: str | None,
    parent: str | None,
    base: Base | None,
    max_microusd: int | None,
    key: str | None,
) -> SessionState:
    """With no `tree`, the session starts one. `account` is what it is charged under."""
    check_agent(agent)
    session_id, (seal, recipe) = new_id("s_", account, key), engine.sealed_recipe(agent)
    journal = base.journal.fork() if base else Journal()  # Now, since a base that is running goes on growing.
    base_id, length = (base.id, base.journal.length) if base else (None, 0)
    row = SessionRow(
        session_id, tree or session_id, parent, key, engine.clock.unique_us(), base_id, length, label(agent), seal
    )

    def create(sql: Sql) -> None:
        sessions.create(sql, row)
        sessions.save_recipe(sql, seal, recipe)

    try:
        with engine.limiting_stalls(agent.max_seconds):
            report = await engine.budget.open_account(
                row.tree, row.id, parent=account, max_microusd=max_microusd, work=create
            )
    except UnverifiedRecord as error:
        raise UnverifiedRecord(
            f"The record of {row.tree} can't be verified: {error}. Check the HMAC key, or restore the record."
        ) from None
    if report.created:
        return _state(engine, row, agent, report, max_microusd, journal)
    found = await find_row(engine, row.id)
    await _record_agent(engine, found, agent)
    return _state(engine, found, agent, report, max_microusd)


def _state(
    engine: Engine,
    row: SessionRow,
    agent: Agent[Any, Any],
    report: AccountReport,
    asked_microusd: int | None,
    journal: Journal | None = None,
) -> SessionState:
    own = next((each.max_microusd for each in report.statement.ceilings if each.account == row.id), None)
    notice = None if own is None or own == asked_microusd else f"The recorded ceiling of {format_usd(own)} stays."
    if notice and asked_microusd is not None:
        notice += f" It can't be raised; for a new one, run: orchestrator run --from {row.id} --max-usd USD"
    return SessionState(engine, row, agent, report.lineage, report.created, own, notice, journal)


def _with_notice_logged(state: SessionState, asked_microusd: int | None) -> SessionState:
    if state.notice and asked_microusd is not None:
        log.warn("ceiling_kept", session=state.row.id, notice=state.notice)
    return state


async def _record_agent(engine: Engine, row: SessionRow, agent: Agent[Any, Any]) -> None:
    """An agent that has changed, as in a deploy, applies from the next request. History and ceiling stay."""
    seal, recipe = engine.sealed_recipe(agent)

    def update(sql: Sql) -> None:
        sessions.save_recipe(sql, seal, recipe)
        sessions.set_agent(sql, row.id, label(agent), seal)

    if (row.agent, row.recipe) != (label(agent), seal):
        await engine.budget.commit([row.tree], update)
