"""One process among several on a record. It says `ready`, waits for a line, and prints its answer as JSON."""

import json
import os
import sys

import anyio

from orchestrator import Agent, Orchestrator, SessionBusy

AGENT = Agent("anthropic:claude-sonnet-4-5", max_output_tokens=400)


async def spend(orch, session_id):
    results = await (await orch.resume(session_id, AGENT)).fan_out([f"Spend, {os.getpid()}."] * 40, concurrency=8)
    return [result.outcome for result in results]


async def run(orch, session_id):
    try:
        return (await (await orch.resume(session_id, AGENT)).run("From another process.")).outcome
    except SessionBusy:
        return "busy"


async def use_keys(orch, count):
    found = []
    for number in range(int(count)):
        root = await orch.start(AGENT, max_usd=1, key=f"batch-{number}")
        child = await root.fork(max_usd="0.5", key="item")
        found += [(root.id, root.created), (child.id, child.created)]
    return found


async def main(action, argument):
    async with Orchestrator() as orch:
        print("ready", flush=True)
        sys.stdin.readline()
        answer = await {"spend": spend, "run": run, "use_keys": use_keys}[action](orch, argument)
    print(json.dumps(answer))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
