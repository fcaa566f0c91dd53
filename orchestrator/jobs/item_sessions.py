"""The sessions of one item. A session stays under one ceiling, so an item gets a new one to go on after a top-up.

It also gets one for each generation. Each session follows the one before it in the ledger, so the item's cost is found
there. An item moves when it is next claimed, so a top-up itself touches no item.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from actors.budget.accounts import UNVERIFIED, Statement
from actors.cost import add_costs, most_microusd
from orchestrator.errors import SessionBusy
from orchestrator.ids import new_id
from orchestrator.jobs.spec import Spec
from orchestrator.record import sessions
from orchestrator.record.jobs import intake
from orchestrator.record.jobs.claims import Claim
from orchestrator.record.jobs.intake import session_key
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running import opening
from orchestrator.running.engine import Engine
from orchestrator.running.journal import load_journal
from orchestrator.running.opening import Base
from orchestrator.running.state import SessionState


def is_closed(statement: Statement) -> bool:
    return statement is UNVERIFIED or any(ceiling.closed for ceiling in statement.ceilings)


def is_of_item(session_id: str, ceilings: Sequence[str], position: int, generation: int) -> bool:
    """Whether a session is this item's. A row could name any, but an item's ids derive from the job's ceilings."""
    keys = (session_key(position, each) for each in range(generation, -1, -1))
    return any(new_id("s_", ceiling, key) == session_id for key in keys for ceiling in reversed(ceilings))


async def open_session(job: SessionState, spec: Spec, claim: Claim, *, is_topped_up: bool) -> tuple[SessionState, bool]:
    """The item's session under the job's newest ceiling, and whether its prompt is in the history that it has."""
    engine, ceilings, key = job.engine, [job.row.id], session_key(claim.position, claim.generation)
    session_id, last = new_id("s_", job.row.id, key), None
    if is_topped_up or claim.session != session_id:
        statement = await job.statement()
        # A request that is lost under the old ceiling must close the job before anything is sent under the new one.
        if statement.replaced_holds or is_closed(statement):
            raise SessionBusy("The job's earlier requests have yet to be settled.")
        ceilings += statement.top_ups
        session_id = new_id("s_", ceilings[-1], key)
    if claim.session != session_id and is_of_item(claim.session, ceilings, claim.position, claim.generation):
        last = await engine.record.read(partial(_idle_session, session_id=claim.session))
    earlier = [each for each in (last.id if last and last.key == key else None, claim.base) if each]
    begun = await opening.begun(engine, earlier) if earlier else None
    each_microusd = spec.each_microusd
    if begun and last:
        begun = await engine.record.read(partial(_to_go_on_from, base=begun, job=job.row, key=key))
        if each_microusd is not None:
            each_microusd = max(0, each_microusd - await _spent_since_its_prompt(engine, last))

    def move(sql: Sql) -> None:
        intake.go_on_in(sql, claim.job_id, claim.position, claim.generation, session_id, begun.id if begun else None)
        if begun:
            intake.hand_over_reply(sql, begun.id, begun.journal.length, session_id)

    session = await opening.child(
        job,
        job.agent,
        base=begun or (Base(job.row.id, await job.journal()) if spec.forked else None),
        account=ceilings[-1],
        max_microusd=each_microusd,
        key=key,
        follows=last.id if last else None,
        work=move if begun or claim.session != session_id else None,
    )
    return session, begun is not None


def _idle_session(sql: Sql, session_id: str) -> SessionRow | None:
    if sessions.is_running(sql, session_id):
        raise SessionBusy("The item's last run has yet to stop.")
    return sessions.find(sql, session_id) if sessions.exists(sql, session_id) else None


def _to_go_on_from(sql: Sql, base: Base, job: SessionRow, key: str) -> Base:
    """An item that is tried again goes back to before the answer that it failed with, or it would only fail again."""
    row, journal = sessions.find(sql, base.id), base.journal
    reply, is_new_generation = journal.transcript.reply, row.parent == job.id and row.key != key
    if not (is_new_generation and reply and reply.stop in ("end", "refusal")) or journal.transcript.is_wrapped_up:
        return base
    while journal.reply_position < 0 and row.base:  # The answer came with its history.
        length, row = row.base_length, sessions.find(sql, row.base)
        journal = load_journal(sql, row, length)
    return Base(row.id, load_journal(sql, row, journal.reply_position))


async def _spent_since_its_prompt(engine: Engine, row: SessionRow) -> int:
    """What counts against the item's own ceiling. Only starting over resets that."""
    spent = 0
    while True:
        statement = await engine.budget.statement(row.tree, row.id)
        spent += most_microusd(statement.cost)
        if statement.follows is None or row.base in (None, row.parent):
            return spent
        row = await opening.find_row(engine, statement.follows)


async def whole_statements(engine: Engine, tree: str, session_ids: Sequence[str]) -> list[Statement]:
    """A statement for each session, with the sessions that it follows added in. Its ceiling limits them all."""
    found = await engine.budget.statements([(tree, each) for each in session_ids])
    while unfinished := {place: each.follows for place, each in enumerate(found) if each.follows}:
        earlier = await engine.budget.statements([(tree, each) for each in unfinished.values()])
        for place, before in zip(unfinished, earlier, strict=True):
            found[place] = _added(found[place], before, session_ids[place])
    return found


def _added(later: Statement, earlier: Statement, session_id: str) -> Statement:
    if earlier is UNVERIFIED:
        return UNVERIFIED
    spent = most_microusd(earlier.cost)
    ceilings = tuple(
        replace(each, max_microusd=each.max_microusd + spent, charged_microusd=each.charged_microusd + spent)
        if each.account == session_id
        else each
        for each in later.ceilings
    )
    return Statement(
        add_costs(later.cost, earlier.cost), later.usage + earlier.usage, ceilings, follows=earlier.follows
    )
