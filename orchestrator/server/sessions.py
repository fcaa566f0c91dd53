"""The endpoints for sessions and forks. A function's docstring is its OpenAPI description."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from starlette.responses import Response

from actors.money import parse_usd
from orchestrator.clock import moment
from orchestrator.record import ownership, sessions
from orchestrator.record.ownership import Kind, Owned
from orchestrator.result import Ceiling
from orchestrator.running import opening
from orchestrator.running.journal import load_messages
from orchestrator.running.state import SessionState
from orchestrator.server.bodies import NewFork, NewSession, Page
from orchestrator.server.refusals import key_in_use
from orchestrator.server.views import CostView, Messages, Sessions, SessionView, shown_messages
from orchestrator.server.visit import Visit, ceiling, json_response


async def create_session(visit: Visit, body: NewSession) -> Response:
    """Start a session under your allowance. A key that you have used gives that session, unchanged."""
    name, offer = visit.offer(body.agent)
    max_usd, key = ceiling(offer, body.max_usd), ownership.private_key(visit.caller.id, "session", body.key)

    async def start() -> SessionState:
        agent, allowance = offer.agent_for(visit.caller), await visit.allowance()
        return await opening.start(
            visit.engine, agent, max_microusd=parse_usd(max_usd), key=key, allowance_id=allowance.id
        )

    return await _get_or_create(visit, "session", name, key, start)


async def fork_session(visit: Visit, body: NewFork) -> Response:
    """Start a session with this one's history. It spends from this one's ceiling too."""
    owned = await visit.owned()
    parent, _ = await visit.resume(owned)
    name, offer = visit.offer(owned.agent if body.agent is None else body.agent)
    max_usd, key = ceiling(offer, body.max_usd), ownership.private_key(visit.caller.id, parent.row.id, body.key)
    agent = offer.agent_for(visit.caller)

    async def fork() -> SessionState:
        base = opening.Base(parent.row.id, await parent.current_journal())
        return await opening.child(parent, agent, base=base, max_microusd=parse_usd(max_usd), key=key)

    return await _get_or_create(visit, "fork", name, key, fork)


async def list_sessions(visit: Visit, page: Page) -> Response:
    """Your sessions, newest first, without their forks."""
    owned = await visit.read(lambda sql: ownership.newest(sql, visit.caller.id, "session", page.after, page.limit))
    return json_response(Sessions(await _views(visit, [(each.id, each.agent) for each in owned])))


async def list_children(visit: Visit, page: Page) -> Response:
    """A session's forks and sub-agents, oldest first."""
    found = await visit.read(lambda sql: ownership.children(sql, visit.caller.id, visit.id, page.after, page.limit))
    return json_response(Sessions(await _views(visit, found)))


async def get_session(visit: Visit) -> Response:
    """A session, what it and its descendants have cost, and every ceiling over it."""
    owned = await visit.owned()
    return json_response((await _views(visit, [(visit.id, owned.agent if owned.id == visit.id else None)]))[0])


async def list_messages(visit: Visit) -> Response:
    """The whole conversation."""
    await visit.owned()
    messages = await visit.read(lambda sql: load_messages(sql, sessions.find(sql, visit.id)))
    return json_response(Messages([view for message in messages for view in shown_messages(message)]))


async def erase_session(visit: Visit) -> Response:
    """Remove the transcripts, runs and events of a session and its descendants. What they cost stays."""
    await visit.owned()
    await visit.orchestrator.erase(visit.id, purge=False)
    visit.purger.ask()
    return Response(status_code=204)


async def _find_keyed(visit: Visit, key: str | None, agent: str) -> Owned | None:
    owned = await visit.read(partial(ownership.by_key, key=key)) if key else None
    if owned and owned.agent != agent:
        raise key_in_use(owned.agent)
    return owned


async def _get_or_create(
    visit: Visit, kind: Kind, agent: str, key: str | None, create: Callable[[], Awaitable[SessionState]]
) -> Response:
    status = 200
    if (owned := await _find_keyed(visit, key, agent)) is None:
        session = await create()
        row, status = session.row, 201 if session.created else 200
        owned = Owned(row.id, visit.caller.id, kind, agent, key, row.created_at_us)
        await visit.engine.budget.commit([row.tree], partial(ownership.add, owned=owned))
        owned = await _find_keyed(visit, key, agent) or owned  # Another request with this key may have come first.
    (view,) = await _views(visit, [(owned.id, owned.agent)])
    return json_response(view, status, visit.location(f"/sessions/{owned.id}"))


async def _views(visit: Visit, named: Sequence[tuple[str, str | None]]) -> list[SessionView]:
    listed = await visit.read(lambda sql: [sessions.described(sql, session_id) for session_id, _ in named])
    statements = await visit.engine.budget.statements([(each.row.tree, each.row.id) for each in listed])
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
            [Ceiling.of(state) for state in statement.ceilings],
        )
        for each, statement, (_, agent) in zip(listed, statements, named, strict=True)
    ]
