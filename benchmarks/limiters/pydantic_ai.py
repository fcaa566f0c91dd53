from contextlib import asynccontextmanager
from contextvars import ContextVar
from decimal import Decimal
from functools import partial

from pydantic_ai import RunUsage, UsageLimitExceeded, UsageLimits
from pydantic_ai_harness.spend import Budget, SpendLimits, UnpricedModelError

from benchmarks.contenders.pydantic_ai import make_agent, run
from benchmarks.contenders.sdk_aiohttp import advised_client
from benchmarks.safety import AGENTS, LIMIT_USD, OUTPUT_CAP_TOKENS

_SETTINGS = {"max_tokens": OUTPUT_CAP_TOKENS}


@asynccontextmanager
async def shared_cost_limit(url, model):
    """One usage object for all runs, as its docs pass one to delegated agents."""

    async def reported_usd():
        return usage.cost

    usage, limits = RunUsage(), UsageLimits(cost_limit=Decimal(LIMIT_USD), request_limit=None)
    async with advised_client(url) as client:
        agent = make_agent(client, model, model_settings=_SETTINGS)
        yield partial(run, agent, usage=usage, usage_limits=limits), UsageLimitExceeded, reported_usd


@asynccontextmanager
async def divided_cost_limit(url, model):
    """`cost_limit` is meant for one run, so here each agent has an equal part, which it keeps across its attempts."""

    async def run_within_part():
        if own_usage.get(None) is None:
            usages.append(RunUsage())
            own_usage.set(usages[-1])
        await run(agent, usage=own_usage.get(), usage_limits=limits)

    async def reported_usd():
        costs = [usage.cost for usage in usages if usage.cost is not None]
        return sum(costs) if costs else None

    usages, own_usage, limits = [], ContextVar("usage"), UsageLimits(cost_limit=Decimal(LIMIT_USD) / AGENTS)
    async with advised_client(url) as client:
        agent = make_agent(client, model, model_settings=_SETTINGS)
        yield run_within_part, UsageLimitExceeded, reported_usd


@asynccontextmanager
async def spend_limits(url, model):
    async def reported_usd():
        (status,) = await limits.status()
        return None if status.spent.unpriced_requests else status.spent.usd

    limits = SpendLimits(budgets=[Budget(usd=Decimal(LIMIT_USD), window="total")], on_unpriced="raise")
    async with advised_client(url) as client:
        agent = make_agent(client, model, model_settings=_SETTINGS, capabilities=[limits])
        yield partial(run, agent), (UsageLimitExceeded, UnpricedModelError), reported_usd
