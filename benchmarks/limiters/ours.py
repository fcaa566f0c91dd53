from contextlib import asynccontextmanager
from functools import partial

from benchmarks.contenders import ours
from benchmarks.safety import LIMIT_USD, OUTPUT_CAP_TOKENS
from orchestrator import BudgetExhausted, CostUnknown, Orchestrator


@asynccontextmanager
async def ceiling(url, model):
    async def reported_usd():
        return (await root.cost()).usd

    ours.sign(url)
    async with Orchestrator() as orch:
        root = await orch.start(ours.make_agent(url, model, max_output_tokens=OUTPUT_CAP_TOKENS), max_usd=LIMIT_USD)
        yield partial(ours.run, root), (BudgetExhausted, CostUnknown), reported_usd
