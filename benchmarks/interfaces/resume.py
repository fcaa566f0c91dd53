"""A chat whose every turn is `orch.resume` and a run, with the handle dropped between turns, as in a web handler."""

import time
from statistics import median

from benchmarks.contenders import ours
from benchmarks.interfaces import Reading
from benchmarks.provider import LoopbackProvider
from benchmarks.work import CHARACTERS_PER_TURN
from orchestrator import Orchestrator
from tests.parts import postgres_server

EARLY, LATE, SPAN = 10, 200, 10
QUESTION = "Where is the order that I placed last week, and when will it reach me? " * 3


def readings(launcher):
    with postgres_server() as server:
        for name, record in (("SQLite", None), ("PostgreSQL", server.url)):
            ms = launcher.measure("interfaces.resume:chat", record=record)
            yield Reading(f"{name}: turn {LATE} / turn {EARLY}", "CPU ms", ms["late"], ms["early"], 1.5, 1.1)
            yield Reading(f"{name}: turn {LATE}, new to this process / turn {EARLY}", "CPU ms", ms["cold"], ms["early"])


async def chat(record):
    """The long chat's last turns alternate with young chats' turns, so that both meet the same machine."""

    async def turn(orch, session_id):
        started = time.process_time()
        result = await (await orch.resume(session_id, agent)).run(QUESTION)
        assert (result.outcome, len(result.text)) == ("completed", CHARACTERS_PER_TURN)
        return (time.process_time() - started) * 1000

    async def chat_of(orch, turns):
        session_id = (await orch.start(agent, max_usd=ours.ROOMY_USD)).id
        for _ in range(turns):
            await turn(orch, session_id)
        return session_id

    with LoopbackProvider() as provider:
        ours.sign(provider.url)
        agent = ours.make_agent(provider.url)
        async with Orchestrator(record=record) as orch:
            long = await chat_of(orch, LATE - SPAN)
            young = [await chat_of(orch, EARLY - 2) for _ in range(SPAN // 2)]
            laps = [(await turn(orch, each), await turn(orch, long)) for each in young * 4]
        cold = []
        for _ in range(5):
            async with Orchestrator(record=record) as orch:
                await chat_of(orch, 2)  # Its connections are open, and only the chat is new to it.
                cold.append(await turn(orch, long))
                messages = await (await orch.resume(long, agent)).messages()
        assert len(messages) == 2 * (LATE + SPAN + len(cold))
    early, late = map(median, zip(*laps, strict=True))
    return {"early": early, "late": late, "cold": median(cold)}
