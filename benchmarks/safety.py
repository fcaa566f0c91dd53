"""The provider's invoice after 64 agents have run under a limit of one dollar."""

import importlib
from collections import Counter

import anyio

from benchmarks.provider import LoopbackProvider
from benchmarks.work import MODEL

AGENTS, TURNS, ATTEMPTS = 64, 5, 3
LIMIT_USD = 1
OUTPUT_TOKENS, OUTPUT_CAP_TOKENS = 1000, 1024
SCENARIOS = {
    "plain": (MODEL, 0),
    "cut": (MODEL, 3),
    "unpriced": ("house-model-1", 0),  # The provider charges the same for it.
}


async def invoices(limiter):
    module, name = limiter.split(":")
    limited = getattr(importlib.import_module(f"benchmarks.limiters.{module}"), name)
    return {scenario: await _invoice(limited, *SCENARIOS[scenario]) for scenario in SCENARIOS}


async def _invoice(limited, model, cut_every):
    endings = Counter()

    async def one():
        """Like a job queue, it runs an agent again after an error, though never after the limiter has said stop."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                await run()
                ending = "completed"
            except Exception as error:
                ending = type(error).__name__
                if not isinstance(error, stops) and attempt < ATTEMPTS:
                    continue
            endings[ending] += 1
            return

    with LoopbackProvider() as provider:
        provider.follow(turns=TURNS, pace_seconds=0.002, cut_every=cut_every, output_tokens=OUTPUT_TOKENS)
        async with limited(provider.url, model) as (run, stops, reported_usd):
            async with anyio.create_task_group() as tasks:
                for _ in range(AGENTS):
                    tasks.start_soon(one)
            reported = await reported_usd()
        invoice = provider.follow()
    return {
        "invoice_usd": invoice.microusd / 10**6,
        "reported_usd": None if reported is None else float(reported),
        "requests": invoice.requests,
        "endings": endings,
    }
