"""The one maker of sessions: new ones, children, and those that an id or a key finds in the record."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from actors.budget.accounts import UNVERIFIED, Statement
from actors.budget.entries import Tags
from actors.budget.messages import AccountReport, Work
from actors.errors import UnverifiedRecord, UsageError
from actors.messages import Tier
from actors.money import format_usd
from orchestrator import log
from orchestrator.agent import Agent, check_agent, label
from orchestrator.errors import NotFound, naming_damage
from orchestrator.ids import ALLOWANCE_PREFIX, allowance_key, nearest_allowance, new_id
from orchestrator.recipes.recipe import Recipe, unseal_recipe
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running import allowance as allowances
from orchestrator.running import specialists
from orchestrator.running.allowance import Allowance
from orchestrator.running.engine import Engine
from orchestrator.running.journal import Journal, load_journal
from orchestrator.running.rewinding import find_point
from orchestrator.running.state import SessionState

if TYPE_CHECKING:
    from orchestrator.running.given_history import Given


@dataclass(frozen=True, slots=True)
class Base:
    """The history that a new session begins with: that of session `id`, as far as `journal` has it."""

    id: str
    journal: Journal


class _Place(NamedTuple):
    """Where a new session goes. With no `tree`, it starts one. `account` is what it is charged under."""

    tree: str | None
    account: str | None
    parent: str | None
    allowance_id: str | None


async def start(
    engine: Engine,
    agent: Agent[Any, Any],
    *,
    max_microusd: int | None = None,
    key: str | None = None,
    allowance: Allowance | None = None,
    history: str | None = None,
    given: "Given | None" = None,
    tags: Tags | None = None,
    inherits_allowance: bool = False,
    is_job: bool = False,
    work: Callable[[Sql, SessionRow], object] | None = None,
) -> SessionState:
    """A session with no parent. It begins with the `given` messages, or goes on from the session whose id is `history`.

    That session's `tags` are the default, and with `inherits_allowance` so is its allowance. `work` commits with a
    session that is new.
    """
    base = None
    if history is not None:
        old = await find_conversation(engine, history)
        statement, old_tags = await _account_of(engine, old)
        if allowance is None and max_microusd is None and (statement.ceilings or statement is UNVERIFIED):
            raise UsageError(f"Session {old.id} had a ceiling, so going on from it needs a new one: give --max-usd.")
        if allowance is None and max_microusd is not None and inherits_allowance:
            allowance = await _allowance_over(engine, old, statement)
        tags = old_tags if tags is None else tags
        base = Base(old.id, Journal())
        with suppress(NotFound):  # An erased history is refused below, unless the key finds a session.
            base = Base(old.id, await engine.journals.load(old))
    tree, above = (allowance.tree, allowance.id) if allowance else (None, None)
    place = _Place(tree, above, None, above)
    state = await _get_or_create(engine, agent, place, base, max_microusd, key, tags or (), given, work=work)
    return state if is_job else _with_notice_logged(state, max_microusd)  # A submission has notices of its own.


async def given_history(
    history: str | Iterable[object] | None, trust: Tier | None, agent: Agent[Any, Any]
) -> "Given | None":
    """What a caller gave as `history=` and `trust=`, checked. None unless that is messages."""
    if history is None or isinstance(history, str):
        if trust is not None:
            raise UsageError("trust= is the tier of messages given as history=. For a prompt's, use run(trust=).")
        if history and history.lstrip().startswith(("[", "{")):
            raise UsageError("history= takes a session's id or a list of messages. This is JSON: pass json.loads(it).")
        return None
    from orchestrator.running.given_history import read_history

    check_agent(agent)
    instructions = agent.instructions if isinstance(agent.instructions, str) else ""
    return await read_history(history, "untrusted" if trust is None else trust, instructions)


async def fork_base(parent: SessionState, at: int | None) -> Base | None:
    """The history for a fork: all of the session's, or its first `at` messages."""
    journal = await parent.current_journal()  # What this orchestrator has posted is durable after this.
    if at is None:
        return Base(parent.row.id, journal)

    def find(sql: Sql) -> Base | None:
        if (point := find_point(sql, parent.row, at)) is None:
            return None
        return Base(point.session_id, load_journal(sql, sessions.find(sql, point.session_id), point.length))

    with parent.engine.limiting_stalls(parent.agent.max_seconds):
        return await parent.engine.record.read(find)


async def child(
    parent: SessionState,
    agent: Agent[Any, Any],
    *,
    base: Base | None = None,
    account: str | None = None,
    max_microusd: int | None = None,
    key: str | None = None,
    follows: str | None = None,
    work: Work | None = None,
) -> SessionState:
    """A fork of `base` or, with none, a fresh child. It is charged under `account`, or else under its parent.

    It takes over the work of the session that it `follows`. `work` commits with it, if it is new.
    """
    row = parent.row
    place = _Place(row.tree, account or row.id, row.id, row.allowance_id)
    with_row = (lambda sql, _: work(sql)) if work else None
    return await _get_or_create(parent.engine, agent, place, base, max_microusd, key, follows=follows, work=with_row)


async def open_gateway(
    engine: Engine,
    *,
    tree: str | None,
    account: str | None,
    parent: str | None,
    max_microusd: int | None,
    tags: Tags = (),
    title: str = "",
) -> SessionRow:
    """An account and a row for a gateway, which is listed as running until `close_gateway`.

    With no `tree`, it starts one. `account` is what it is charged under, and `parent` the session that opened it.
    """
    above = (await find_row(engine, parent)).allowance_id if parent else nearest_allowance([account or ""])
    gateway_id, now_us = new_id("s_", account, None), engine.clock.unique_us()
    row = SessionRow(gateway_id, tree or gateway_id, parent, None, now_us, None, 0, sessions.GATEWAY_LABEL, "", above)

    def create(sql: Sql) -> None:
        sessions.create(sql, row, tags)
        sessions.claim(sql, row.id, now_us // 1_000)
        sessions.set_title(sql, row.id, title)

    await _open_account(engine, row, account, max_microusd, tags, create)
    return row


async def close_gateway(engine: Engine, row: SessionRow, outcome: str, reason: str | None) -> None:
    now_ms = engine.clock.now_ms()
    release = partial(sessions.release, session_id=row.id, process=None, outcome=outcome, reason=reason, now_ms=now_ms)
    await engine.budget.commit([row.tree], release)


async def resume(
    engine: Engine,
    session_id: str,
    agent: Agent[Any, Any] | None,
    build: Callable[[Recipe], Agent[Any, Any]],
    max_microusd: int | None = None,
) -> SessionState:
    """A recorded session, with `agent` recorded as its own. With none, `build` makes one from the recorded settings."""
    return await resume_row(engine, await find_row(engine, session_id), agent, build, max_microusd)


async def resume_row(
    engine: Engine,
    row: SessionRow,
    agent: Agent[Any, Any] | None,
    build: Callable[[Recipe], Agent[Any, Any]],
    max_microusd: int | None = None,
    *,
    report: AccountReport | None = None,
) -> SessionState:
    """As `resume`, for a caller that has just read the row, and perhaps had a `report` on the session."""
    _refuse_gateway(row)
    try:
        with engine.limiting_stalls(agent.max_seconds if isinstance(agent, Agent) else None):
            if max_microusd is not None:
                report = await engine.budget.tighten(row.tree, row.id, max_microusd)
            elif report is None:
                report = await engine.budget.report(row.tree, row.id)
        if agent is None:
            agent = build(await recorded_recipe(engine, row))
        else:
            check_agent(agent)
            if row.parent and specialists.next_to(agent):
                agent = specialists.agent_for(agent, await recorded_recipe(engine, row))
            await _record_agent(engine, row, agent)
    except UnverifiedRecord as error:
        return SessionState(engine, row, agent or Agent(row.agent), (row.id,), damage=str(error))
    return _with_notice_logged(_state(engine, row, agent, report, max_microusd), max_microusd)


async def borrow(engine: Engine, session_id: str, agent: Agent[Any, Any]) -> SessionState:
    """A recorded session, to read or to have children of. Unlike `resume`, this changes nothing in the record."""
    row = await find_conversation(engine, session_id)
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
    if isinstance(session_id, list | tuple):
        raise UsageError(
            "Expected a session's id. For messages, give the id of `await orch.start(agent, history=messages)`."
        )
    if not isinstance(session_id, str):
        raise UsageError(f"Expected a session's id, such as session.id. Got a {type(session_id).__name__}.")
    return await engine.record.read(partial(sessions.find, session_id=session_id.strip().lower()))


async def find_conversation(engine: Engine, session_id: str) -> SessionRow:
    """As `find_row`, but a gateway is refused."""
    _refuse_gateway(row := await find_row(engine, session_id))
    return row


async def find_allowance_over(engine: Engine, session_id: str) -> Allowance | None:
    """The nearest, as the sealed ledger has it."""
    row = await find_conversation(engine, session_id)
    return await _allowance_over(engine, row, await engine.budget.statement(row.tree, row.id))


async def tags_of(engine: Engine, row: SessionRow) -> Tags:
    return (await _account_of(engine, row))[1]


async def find_account(engine: Engine, name: str) -> tuple[str, str]:
    """The tree and the account of a session or an allowance."""
    if not (isinstance(name, str) and name.lstrip().lower().startswith(ALLOWANCE_PREFIX)):
        row = await find_row(engine, name)
        return row.tree, row.id
    found = await allowances.find_row(engine, name.lstrip()[len(ALLOWANCE_PREFIX) :])
    return found.tree, found.id


async def recorded_recipe(engine: Engine, row: SessionRow) -> Recipe:
    _refuse_gateway(row)
    body = await engine.record.read(partial(sessions.recipe, seal=row.recipe))
    return unseal_recipe(row.recipe, body, engine.adapters.trust)


async def _account_of(engine: Engine, row: SessionRow) -> tuple[Statement, Tags]:
    """A session whose ledger is damaged has no tags."""
    try:
        report = await engine.budget.report(row.tree, row.id)
    except UnverifiedRecord:
        return UNVERIFIED, ()
    return report.statement, report.tags


async def _allowance_over(engine: Engine, row: SessionRow, statement: Statement) -> Allowance | None:
    nearest = nearest_allowance([*(each.account for each in statement.ceilings), row.allowance_id or row.tree])
    return None if nearest is None else await allowances.get_or_set(engine, allowance_key(nearest))


def _refuse_gateway(row: SessionRow) -> None:
    if row.is_gateway:
        raise UsageError(
            f"{row.id} is a gateway, which stores no conversation and has no agent. "
            f"For what it spent, run: orchestrator report {row.id}"
        )


async def _get_or_create(
    engine: Engine,
    agent: Agent[Any, Any],
    place: _Place,
    base: Base | None,
    max_microusd: int | None,
    key: str | None,
    tags: Tags = (),
    given: "Given | None" = None,
    *,
    follows: str | None = None,
    work: Callable[[Sql, SessionRow], object] | None = None,
) -> SessionState:
    tree, account, parent, allowance_id = place
    check_agent(agent)
    session_id, (seal, recipe) = new_id("s_", account, key), engine.sealed_recipe(agent)
    # Forked now, since a base that is running goes on growing.
    journal = base.journal.fork() if base else given.journal if given else Journal()
    base_id, length = (base.id, base.journal.length) if base else (None, 0)
    now_us, name = engine.clock.unique_us(), label(agent)
    tree, given_length = tree or session_id, len(given.bodies) if given else 0
    row = SessionRow(session_id, tree, parent, key, now_us, base_id, length, name, seal, allowance_id, given_length)

    def create(sql: Sql) -> None:
        sessions.create(sql, row, tags)
        sessions.save_recipe(sql, seal, recipe)
        if given:
            sessions.add_given(sql, session_id, given.bodies)
            sessions.set_title(sql, session_id, given.title)
        if work:
            work(sql, row)

    with engine.limiting_stalls(agent.max_seconds):
        report = await _open_account(engine, row, account, max_microusd, tags, create, follows)
    if report.created:
        return _state(engine, row, agent, report, max_microusd, journal)
    found = await find_row(engine, row.id)
    await _record_agent(engine, found, agent)
    return _state(engine, found, agent, report, max_microusd)


async def _open_account(
    engine: Engine,
    row: SessionRow,
    under: str | None,
    max_microusd: int | None,
    tags: Tags,
    create: Work,
    follows: str | None = None,
) -> AccountReport:
    with naming_damage(row.tree):
        return await engine.budget.open_account(
            row.tree, row.id, parent=under, max_microusd=max_microusd, tags=tags, follows=follows, work=create
        )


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
    if (allowance_id := nearest_allowance(report.lineage)) != row.allowance_id:
        row = replace(row, allowance_id=allowance_id)  # It picks the session's notes, and a row has no seal.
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
        with suppress(UnverifiedRecord):  # Passing an agent is how damaged settings are replaced.
            (await recorded_recipe(engine, row)).check_key(agent)
        await engine.budget.commit([row.tree], update)
