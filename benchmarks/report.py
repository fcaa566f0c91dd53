"""CPU time of a report on a large ledger, and of tracing a turn. Run: python -m benchmarks.report"""

import time
from itertools import pairwise

import anyio
from opentelemetry.sdk.trace import TracerProvider

from orchestrator import Agent, tool
from orchestrator.testing import Call, offline
from tests.report.ledgers import batch, write_ledger

REQUESTS = 50_000
TURNS = 50
ROUNDS = 12


@tool
async def step() -> str:
    """Take a step."""
    return "ok"


async def report() -> None:
    async with offline("unused") as orch:
        tree = await write_ledger(orch, batch(REQUESTS))
        marks = [time.process_time()]
        await orch.replay(tree)
        marks.append(time.process_time())
        found = await orch.report(tree)
        marks.append(time.process_time())
        page = found.html()
        marks.append(time.process_time())
    replay, figures, html = (end - start for start, end in pairwise(marks))
    print(f"{REQUESTS:,} requests: replay alone {replay:.1f} s, report {figures:.1f} s, page {html:.1f} s more")
    print(f"the page has {len(page.encode()) // 1000} kB")


async def tracing() -> None:
    """A turn is one request and one tool call. Only the event loop's thread is timed, and nothing is exported."""

    def script(request):
        return Call("step") if request.turn < TURNS - 1 else "Done."

    async with offline(script) as off, offline(script, tracer_provider=TracerProvider()) as on:
        best = {off: float("inf"), on: float("inf")}
        for orch in [off, on] * ROUNDS:
            session = await orch.start(Agent("anthropic:simulated", tools=[step]), max_usd=100)
            start = time.thread_time()
            (await session.run("Go")).raise_for_outcome()
            best[orch] = min(best[orch], (time.thread_time() - start) / TURNS)
    print(f"a turn over loopback: {best[off] * 1e3:.2f} ms untraced, {best[on] * 1e3:.2f} ms traced")


if __name__ == "__main__":
    anyio.run(report)
    anyio.run(tracing)
