"""A process that has children while it runs a session. It prints the session's id and the child's, and stays."""

import multiprocessing
import os
import subprocess
import sys
import time

import anyio

from orchestrator import Agent, Orchestrator


def start_child(kind):
    if kind == "pool":
        pool = start_child.pool = multiprocessing.get_context("fork").Pool(1)
        pid = pool.apply(os.getpid)
        pool.apply_async(time.sleep, (120,))
        return pid
    if kind == "subprocess":
        child = start_child.child = subprocess.Popen(["sleep", "120"], close_fds=False)
        return child.pid
    if not (pid := os.fork()):
        time.sleep(120)
        os._exit(0)
    return pid


async def main():
    async with Orchestrator() as orch:
        session = await orch.start(Agent("anthropic:claude-sonnet-4-5", max_output_tokens=400), max_usd=1)
        print(session.id, *map(start_child, ("pool", "fork", "subprocess")), flush=True)
        await session.run("Hi.")


if __name__ == "__main__":
    anyio.run(main, backend=sys.argv[1])
