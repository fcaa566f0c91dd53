"""The endpoints for jobs. A function's docstring is its OpenAPI description."""

from dataclasses import replace
from decimal import Decimal
from functools import partial

from starlette.responses import Response

from actors.budget.top_ups import TopUpRefused
from actors.errors import UsageError
from actors.messages import Prompt
from actors.money import parse_usd, to_usd
from orchestrator.agent import Agent
from orchestrator.errors import NotFound
from orchestrator.ids import new_id
from orchestrator.jobs import going_on
from orchestrator.jobs.job import Item
from orchestrator.jobs.status import describe, items_with_costs
from orchestrator.record import ownership
from orchestrator.record.jobs import rows
from orchestrator.record.jobs.rows import JobRow
from orchestrator.server.advice import top_up_refusal
from orchestrator.server.bodies import ItemPage, NewJob, NewTopUp, Page
from orchestrator.server.policy import Offer
from orchestrator.server.refusals import RETRY_SOON, Refusal, key_in_use, not_found
from orchestrator.server.request_context import RequestContext, ceiling, json_response
from orchestrator.server.uploads import job_prompts, uploaded
from orchestrator.server.views import Items, Jobs, JobView, shown_result


async def submit_job(context: RequestContext, body: NewJob) -> Response:
    """Queue prompts, each for a session of its own, under one ceiling. A key that you have used gives that job."""
    caller, policy = context.caller, context.policy
    name, offer = context.offer(body.agent)
    max_usd = _first_ceiling(offer, body.max_usd)
    each = None if body.max_usd_each is None else ceiling(offer.max_microusd, body.max_usd_each)
    if not isinstance(offer.agent, Agent):
        raise Refusal(409, "no_jobs", "This agent takes no jobs. Use a session.")
    if caller.deps is not None and policy.jobs_lack_deps:
        raise UsageError("A job outlives its request, and so its caller's deps. Give the service `job_deps=`.")
    key = ownership.private_key(caller.id, "job", body.key)
    if key and (old := await context.read(partial(rows.look_up, job_id=new_id("j_", caller.id, key)))):
        if old.agent != name:
            raise key_in_use(old.agent)
        return await _shown(context, old.id, 200)
    await _check_room(context)
    shared = Prompt(await uploaded(body))
    prompts = await job_prompts(body, shared.files)
    submission = await context.orchestrator.jobs.submit(
        offer.agent,
        items={str(position): prompt for position, prompt in enumerate(prompts, 1)},
        images=shared.images,
        documents=shared.documents,
        key=key,
        agent_name=name,
        max_usd=max_usd,
        max_usd_each=each,
        allowance=await context.allowance(),
        owner=caller.id,
        trust=offer.trust,
        tags=context.tags(body.tags),
    )
    return await _shown(context, submission.job_id, 201 if submission.created else 200)


async def list_jobs(context: RequestContext, page: Page) -> Response:
    """Your jobs, newest first."""
    ids = await context.read(
        partial(ownership.newest_jobs, caller=context.caller.id, after=page.after, limit=page.limit)
    )
    return json_response(Jobs([JobView.of(job, context.policy.offers) for job in await describe(context.engine, ids)]))


async def get_job(context: RequestContext) -> Response:
    """Where a job stands, and what it has cost."""
    return await _shown(context, (await _find(context)).id, 200)


async def list_job_items(context: RequestContext, page: ItemPage) -> Response:
    """A job's items with their results, in the order of its prompts. Positions begin at 1."""
    job = await _find(context)
    after, columns = min(page.after, 2**30), "key, state, result, generation"
    found = await context.read(lambda sql: rows.page(sql, job.id, after, page.limit, columns))
    items = [_shown_item(item, job.id) for item in await items_with_costs(context.engine, job, found)]
    return json_response(Items(items))


async def cancel_job(context: RequestContext) -> Response:
    """Start no more items, and stop those that run. Finished items keep their results."""
    job = await context.orchestrator.jobs.cancel((await _find(context)).id)
    return json_response(JobView.of(job, context.policy.offers))


async def top_up_job(context: RequestContext, body: NewTopUp) -> Response:
    """Give the rest of a job a new ceiling, in place of what it has left. A repeat changes nothing, and gives 200."""
    job = await _find(context)
    offer = _offer_of(context, job)
    cap, microusd = offer.job_max_microusd, parse_usd(ceiling(None, body.max_usd) or 0)
    key = ownership.private_key(context.caller.id, "job", body.key)
    await context.allowance()
    try:
        is_new = await going_on.top_up(context.engine, job, microusd, key, cap, warns=False)
    except TopUpRefused as refused:
        raise top_up_refusal(refused, cap) from None
    except NotFound:
        raise not_found("job") from None
    return await _shown(context, job.id, 201 if is_new else 200)


async def retry_job(context: RequestContext) -> Response:
    """Queue the items that failed, were cancelled, or reached a limit other than their own `max_usd_each`."""
    job = await _find(context)
    _offer_of(context, job)
    if not (await context.read(partial(rows.counts, job_id=job.id))).keys() & rows.UNFINISHED:
        await _check_room(context)
    await context.allowance()
    try:
        await going_on.retry(context.engine, job)
    except NotFound:
        raise not_found("job") from None
    return await _shown(context, job.id, 200)


def _shown_item(item: Item, job_id: str) -> Item:
    if (result := item.result and shown_result(item.result, in_job=True)) and result.message:
        result = replace(result, message=result.message.replace("{id}", job_id))
    return replace(item, result=result)


def _first_ceiling(offer: Offer, asked: float | str | None) -> Decimal | None:
    """A new job's ceiling. It may ask at once for all that top-ups could give; by default it gets no more than a
    session."""
    if asked is None:
        limits = [each for each in (offer.max_microusd, offer.job_max_microusd) if each is not None]
        return to_usd(min(limits)) if limits else None
    return ceiling(offer.job_max_microusd, asked)


def _offer_of(context: RequestContext, job: JobRow) -> Offer:
    if (offer := context.policy.offers.get(job.agent)) is None:
        raise Refusal(409, "agent_withdrawn", "This job's agent is no longer on offer. Submit a new job.")
    return offer


async def _check_room(context: RequestContext) -> None:
    most = context.policy.limits.jobs_per_caller
    if await context.read(partial(ownership.open_jobs, caller=context.caller.id)) >= most:
        raise Refusal(
            429, "too_many_jobs", f"You have {most:,} unfinished jobs. Wait for one, or cancel one.", RETRY_SOON
        )


async def _find(context: RequestContext) -> JobRow:
    return await context.read(partial(ownership.find_job, caller=context.caller.id, job_id=context.id))


async def _shown(context: RequestContext, job_id: str, status: int) -> Response:
    job = await context.orchestrator.jobs.get(job_id)
    return json_response(JobView.of(job, context.policy.offers), status, context.location(f"/jobs/{job_id}"))
