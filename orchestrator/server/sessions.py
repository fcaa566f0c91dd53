"""The endpoints for sessions and forks. A function's docstring is its OpenAPI description."""

from collections.abc import Sequence
from functools import partial

from starlette.responses import Response

from actors.budget.accounts import Statement
from actors.money import optional_usd
from orchestrator.clock import moment
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.record import ownership, sessions
from orchestrator.record.ownership import Kind, Owned
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.result import Ceiling
from orchestrator.running import opening
from orchestrator.running.journal import load_messages
from orchestrator.running.state import SessionState
from orchestrator.server.bodies import NewFork, NewSession, Page
from orchestrator.server.refusals import key_in_use
from orchestrator.server.request_context import RequestContext, ceiling, check_runnable, json_response
from orchestrator.server.views import CostView, Messages, Sessions, SessionView, shown_messages
from orchestrator.tags import check_tags

# A session, and its state if it is new.
Opened = tuple[Owned, SessionState | None]


async def create_session(context: RequestContext, body: NewSession) -> Response:
    """Start a session under your allowance. A key that you have used gives that session, unchanged.

    With `history`, it goes on from a session of yours, such as one whose own ceiling is spent or closed.
    """
    return await _shown(context, *await open_session(context, body))


async def open_session(context: RequestContext, body: NewSession, own_key: str | None = None) -> Opened:
    """Open the session that a body asks for. `own_key` is a private key, unused a moment ago, to use instead of the
    body's."""
    name, scope, asked_tags = body.agent, "session", body.tags
    if body.history is not None:
        old = await context.read(partial(ownership.find, caller=context.caller.id, session_id=body.history))
        check_runnable(old, body.history)
        name, scope = old.agent if name is None else name, f"history:{old.id}"
        if asked_tags is None:
            asked_tags = dict(await opening.tags_of(context.engine, await opening.find_row(context.engine, old.id)))
    name, offer = context.offer(name)
    tags = check_tags(context.tags(asked_tags))
    max_usd = ceiling(offer.max_microusd, body.max_usd)
    key = own_key or ownership.private_key(context.caller.id, scope, body.key)

    if not own_key and (owned := await _find_keyed(context, key, name)):
        return owned, None
    owned_as, is_first = partial(_owned, context, "session", name, key), False

    def own(sql: Sql, row: SessionRow) -> None:
        nonlocal is_first
        is_first = ownership.add(sql, owned_as(row))

    session = await opening.start(
        context.engine,
        offer.agent_for(context.caller),
        max_microusd=optional_usd(max_usd),
        key=key,
        allowance=await context.allowance(),
        history=body.history,
        tags=tags,
        work=own,
    )
    if session.created and is_first:
        return owned_as(session.row), session
    return await _own(context, session, owned_as(session.row))


async def fork_session(context: RequestContext, body: NewFork) -> Response:
    """Start a session with this one's history. It spends from this one's ceiling too."""
    owned, row = await context.read(context.runnable)
    parent = await context.resume(owned, row)
    name, offer = context.offer(owned.agent if body.agent is None else body.agent)
    max_usd = ceiling(offer.max_microusd, body.max_usd)
    key = ownership.private_key(context.caller.id, parent.row.id, body.key)
    agent = offer.agent_for(context.caller)
    if found := await _find_keyed(context, key, name):
        return await _shown(context, found, None)
    base = opening.Base(parent.row.id, await parent.current_journal())
    fork = await opening.child(parent, agent, base=base, max_microusd=optional_usd(max_usd), key=key)
    return await _shown(context, *await _own(context, fork, _owned(context, "fork", name, key, fork.row)))


async def rewind(context: RequestContext, owned: Owned, row: SessionRow, kept: int) -> SessionRow:
    """A fork of the owned session with the first `kept` messages of `row`, which is that or another of its forks."""
    root = session = await context.resume(owned, await opening.find_row(context.engine, owned.id))
    if row.id != owned.id:
        session = await context.resume(owned, row)
    fork = await opening.child(root, root.agent, base=await opening.fork_base(session, kept))
    await _own(context, fork, _owned(context, "fork", owned.agent, None, fork.row))
    return fork.row


async def list_sessions(context: RequestContext, page: Page) -> Response:
    """Your sessions, newest first, without their forks."""
    owned = await context.read(lambda sql: ownership.newest(sql, context.caller.id, "session", page.after, page.limit))
    return json_response(Sessions(await _views(context, [(each.id, each.agent) for each in owned])))


async def list_children(context: RequestContext, page: Page) -> Response:
    """A session's forks and sub-agents, oldest first."""
    found = await context.read(
        lambda sql: ownership.children(sql, context.caller.id, context.id, page.after, page.limit)
    )
    return json_response(Sessions(await _views(context, found)))


async def get_session(context: RequestContext) -> Response:
    """A session, what it and its descendants have cost, and the ceilings over it, up to your allowance."""
    owned = await context.owned()
    return json_response((await _views(context, [(context.id, owned.agent if owned.id == context.id else None)]))[0])


async def list_messages(context: RequestContext) -> Response:
    """The whole conversation."""
    await context.owned()
    messages = await context.read(lambda sql: load_messages(sql, sessions.find(sql, context.id), with_files=False))
    return json_response(Messages([view for message in messages for view in shown_messages(message)]))


async def erase_session(context: RequestContext) -> Response:
    """Remove the transcripts, runs and events of a session and its descendants. What they cost stays."""
    await context.owned()
    return await erase(context, context.id)


async def erase(context: RequestContext, session_id: str) -> Response:
    await context.orchestrator.erase(session_id, purge=False)
    context.purger.ask()
    return Response(status_code=204)


async def _find_keyed(context: RequestContext, key: str | None, agent: str) -> Owned | None:
    owned = await context.read(partial(ownership.by_key, key=key)) if key else None
    if owned and owned.agent != agent:
        raise key_in_use(owned.agent)
    return owned


def _owned(context: RequestContext, kind: Kind, agent: str, key: str | None, row: SessionRow) -> Owned:
    return Owned(row.id, context.caller.id, kind, agent, key, row.created_at_us)


async def _own(context: RequestContext, session: SessionState, owned: Owned) -> Opened:
    await context.engine.budget.commit([session.row.tree], partial(ownership.add, owned=owned))
    first = await _find_keyed(context, owned.key, owned.agent) or owned  # Another request may have had this key.
    return first, session if session.created and first.id == owned.id else None


async def _shown(context: RequestContext, owned: Owned, new: SessionState | None) -> Response:
    (view,) = await _views(context, [(owned.id, owned.agent)])
    return json_response(view, 201 if new else 200, context.location(f"/sessions/{owned.id}"))


def _own_ceilings(statement: Statement) -> list[Ceiling]:
    """The ceilings up to the caller's allowance. Those above it count what other callers spend."""
    shown = []
    for state in statement.ceilings:
        shown.append(Ceiling.of(state))
        if state.account.startswith(ALLOWANCE_PREFIX):
            break
    return shown


async def _views(context: RequestContext, named: Sequence[tuple[str, str | None]]) -> list[SessionView]:
    listed = await context.read(lambda sql: [sessions.with_id(sql, session_id) for session_id, _ in named])
    statements = await context.engine.budget.statements([(each.row.tree, each.row.id) for each in listed])
    return [
        SessionView(
            each.row.id,
            each.row.parent,
            agent,
            moment(each.row.created_at_us // 1000),
            each.title,
            each.state,
            each.reason,
            CostView.of(statement.cost),
            statement.usage,
            _own_ceilings(statement),
        )
        for each, statement, (_, agent) in zip(listed, statements, named, strict=True)
    ]
