"""How many round trips to PostgreSQL each way of making a request takes, on an orchestrator that is open."""

import httpx2

from benchmarks.interfaces import Reading
from benchmarks.interfaces._round_trips import CountingRelay
from orchestrator import Agent
from orchestrator.testing import Call, offline
from tests.parts import postgres_server

FIRST = "A new session's one-turn run"
TARGETS = {FIRST: ((8, 4), (14, 8))}


def readings(launcher):
    with postgres_server() as server:
        counts = launcher.measure("interfaces.postgres:round_trips", url=server.url)
    for name, both in counts.items():
        targets = TARGETS.get(name, [(None, None)] * 2)
        for until, count, target in zip(("to the first byte", "in all"), both, targets, strict=True):
            yield Reading(f"{name}, {until}", "round trips", count, None, *target)


def look() -> str:
    """Look around."""
    return "Nothing."


async def round_trips(url):
    """For each way, those before the provider has the request, and those before the caller has the result."""
    agent, arrivals, counts = Agent("openai-chat:gpt-4.1", tools=[look]), [], {}

    def script(request):
        arrivals.append(relay.round_trips)
        return Call("look") if request.prompt == "Look." and not request.tool_results else "Done."

    async def count(name, work):
        before, first = relay.round_trips, len(arrivals)
        await work
        counts[name] = [arrivals[first] - before, relay.round_trips - before]

    async def run(opening, prompt="Hi."):
        session = await opening
        result = await session.run(prompt)
        assert (result.text, result.cost_usd > 0) == ("Done.", True)
        return session

    async def post(client, gateway):
        body = {"model": "gpt-4.1", "messages": [{"role": "user", "content": "Hi."}]}
        headers = {"authorization": f"Bearer {gateway.api_key}"}
        reply = await client.post(f"{gateway.base_url('openai')}/chat/completions", json=body, headers=headers)
        assert reply.json()["choices"][0]["message"]["content"] == "Done."

    with CountingRelay(url) as relay:
        async with offline(script, record=relay.url) as orch:
            await count(FIRST, run(orch.start(agent, max_usd=1)))
            await count("A run of two turns", run(orch.start(agent, max_usd=1), "Look."))

            session = await run(orch.start(agent, max_usd=1))
            await count("A later run of an open session", session.run("Again."))
            await count("Resuming a session that is new to the process, and a run", run(orch.resume(session.id, agent)))
            await count("Resuming it again, and a run", run(orch.resume(session.id, agent)))

            tenant = await orch.allowance("tenant", max_usd=5)
            await count("A new session under an allowance, and a run", run(orch.start(agent, allowance=tenant)))

            async with orch.gateway(max_usd=1) as gateway, httpx2.AsyncClient(trust_env=False) as client:
                await post(client, gateway)
                await gateway.cost()
                await count("A request through the gateway", post(client, gateway))
    return counts
