"""The endpoints for runs. A function's docstring is its OpenAPI description."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from starlette.responses import Response

from actors.budget.messages import AccountReport
from actors.context.history import history_file_bytes
from actors.errors import UnverifiedRecord, UsageError
from actors.messages import Part, file_bytes, files_of
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.clock import moment
from orchestrator.events import OnEvent
from orchestrator.ids import new_id
from orchestrator.record import ownership, run_rows
from orchestrator.record.ownership import Owned
from orchestrator.record.run_rows import RunRow
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.result import Result
from orchestrator.running.deps import checked_deps
from orchestrator.running.session import Session
from orchestrator.server import copies
from orchestrator.server.bodies import NewRun, Page
from orchestrator.server.feed import Follower
from orchestrator.server.following import EventsResponse, last_event_id, wait_for_ending
from orchestrator.server.refusals import Refusal, invalid
from orchestrator.server.relay import PlannedRun
from orchestrator.server.request_context import RequestContext, json_response
from orchestrator.server.uploads import uploaded
from orchestrator.server.views import Runs, RunView


async def start_run(context: RequestContext, body: NewRun) -> Response:
    """Run the session's agent. The run goes on if the connection drops, unless `cancel_on_disconnect` is set."""
    if body.prompt is None and (body.documents or body.images):
        raise invalid("prompt: Files go with a prompt. Give one.")
    if body.key is None:  # A run that a key finds needs no room.
        context.engine.runs.check_room()
    after = last_event_id(context.request.headers.get("last-event-id", ""))
    run_id = new_id("run_", context.id, ownership.private_key(context.caller.id, "run", body.key))
    (owned, row), is_repeat = await context.read(
        lambda sql: (context.runnable(sql), body.key is not None and run_rows.exists(sql, run_id))
    )
    files = await uploaded(body)
    prompt: str | list[Part] | None = [*files, body.prompt] if files and body.prompt else body.prompt
    run = RunRow(run_id, row.id, context.engine.clock.unique_us())
    create = partial(run_rows.create, row=run, caller=context.caller.id)
    if not is_repeat and (follower := await begin_run(context, owned, row, prompt, run, create)):
        after = 0
    else:
        follower = context.relay.follow(run := await _find(context, run_id))

    location = context.location(f"/runs/{run.id}")
    if body.mode == "background":
        return json_response(_view(run), 202, location)
    if body.mode == "stream":
        return _events(context, follower, after, location, cancel_if_left=body.cancel_on_disconnect)
    ended = run if run.ending else None
    try:
        ended = ended or await wait_for_ending(follower, context.request.receive)
    finally:
        if body.cancel_on_disconnect and not ended:
            await context.relay.abandon(run.id)
    return json_response(_view(ended or run), 200, location)


async def begin_run(
    context: RequestContext,
    owned: Owned,
    row: SessionRow,
    prompt: str | list[Part] | None,
    run: RunRow,
    create: Callable[[Sql], bool],
) -> Follower | None:
    """Begin a run of the session `row`, which is the owned one or a fork of it. None if `create` stored no row."""
    offer, files = context.offer_of(owned), files_of(prompt) if isinstance(prompt, list) else ()
    agent = offer.agent_for(context.caller)

    async def perform(report: AccountReport, on_event: OnEvent) -> Result[Any]:
        session = await context.resume(owned, row, agent, report)
        await context.update_allowance(report.statement)
        if prompt is None and (await session.journal()).transcript.history is None:
            raise Refusal(409, "nothing_to_continue", "The session has nothing to continue. Give a prompt.")
        try:
            with context.file_memory.share(context.caller.id, context.policy.limits) as take:
                with suppress(UnverifiedRecord):  # The run reports it.
                    take(file_bytes(files) + history_file_bytes((await session.known_journal()).transcript.history))
                return await Session(session).run(
                    prompt, deps=context.caller.deps, trust=offer.trust, on_event=on_event
                )
        except UsageError:
            await _refuse_without_deps(context, session.agent)
            raise

    return await context.relay.start(PlannedRun(run, row.tree, context.caller.id, create, perform, agent.max_seconds))


async def list_runs(context: RequestContext, page: Page) -> Response:
    """A session's runs, newest first."""
    await context.owned()
    rows = await context.read(lambda sql: run_rows.newest(sql, context.id, context.caller.id, page.after, page.limit))
    return json_response(Runs([_view(row) for row in await copies.checked_runs(context.engine, rows)]))


async def get_run(context: RequestContext) -> Response:
    """A run, with its result once it has ended."""
    return json_response(_view(await _find(context, context.id)))


async def follow_run(context: RequestContext) -> Response:
    """A run's events, from the first or after `Last-Event-ID`. The last has the id `end`; after that comes a 204."""
    follower = context.relay.follow(await _find(context, context.id))
    after = last_event_id(context.request.headers.get("last-event-id", ""))
    return _events(context, follower, after, {}, cancel_if_left=False)


async def cancel_run(context: RequestContext) -> Response:
    """Ask for a run to stop. A request already sent to the model is still paid for. An ended run stays as it is."""
    run = await _find(context, context.id)
    if run.ending is None:
        await context.relay.cancel(run.id)
    return json_response(_view(run), 202)


async def _refuse_without_deps(context: RequestContext, agent: Agent[Any, Any]) -> None:
    resolved = await context.engine.toolbox.resolve(agent)
    try:
        checked_deps(agent, resolved, context.caller.deps)
    except UsageError as error:
        log.warn("request_failed", error=str(error), fix="Give the Caller deps=.")
        message = "This agent's tools need deps, and the server has none for you. Tell its operator."
        raise Refusal(409, "no_deps", message) from None


async def _find(context: RequestContext, run_id: str) -> RunRow:
    run = await context.read(partial(run_rows.find, run_id=run_id, caller=context.caller.id))
    return (await copies.checked_runs(context.engine, [run]))[0]


def _events(
    context: RequestContext, follower: Follower, after: int | None, headers: Mapping[str, str], *, cancel_if_left: bool
) -> Response:
    if after is None:
        return Response(status_code=204, headers=headers)  # What stops a browser's EventSource from asking again.
    cancels = context.relay if cancel_if_left else None
    return EventsResponse(follower, after, context.policy.limits.stall_seconds, headers, cancels)


def _view(run: RunRow) -> RunView:
    created_at = moment(run.created_at_us // 1000)
    if run.ending is None:
        return RunView(run.id, run.session_id, created_at, "running", None, None)
    ending = json.loads(run.ending, parse_float=Decimal)  # orjson would make floats of the dollars.
    result = ending["result"] if ending["type"] == "finished" else None
    return RunView(run.id, run.session_id, created_at, ending["type"], result, ending.get("error"))
