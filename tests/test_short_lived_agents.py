"""A server may make an agent for each request. What was worked out or started for one goes when it does."""

import gc
import os
import pickle
import sys
import weakref
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, McpServer, delegate
from orchestrator.testing import Call, offline

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-4-5"
SERVER = str(Path(__file__).parent / "mcp" / "mcp_server.py")
SHARED = delegate(model="anthropic:claude-haiku-4-5")


class Handler:
    """Its tool leads back to its agent."""

    def __init__(self):
        self.agent = Agent(MODEL, tools=[self.look_up, SHARED])

    async def look_up(self) -> None:
        """Look something up."""


async def test_an_agent_whose_tools_refer_to_it_is_freed():
    def script(request):
        return Call("delegate", tasks=[{"prompt": "Sub"}]) if request.prompt == "Go" and not request.turn else "Done."

    async with offline(script) as orch:
        handlers = weakref.WeakSet()
        for _ in range(5):
            handlers.add(handler := Handler())
            await (await orch.start(handler.agent)).run("Go")
        await (await orch.start(Agent(MODEL))).run("Hi")
        with anyio.move_on_after(20):
            while len(handlers) > 1:  # asyncio keeps a cancelled timer, and its context, until earlier ones have rung.
                await anyio.lowlevel.checkpoint()
                gc.collect()
        assert set(handlers) == {handler}


async def test_an_agent_that_has_run_can_still_go_to_another_process():
    async with offline("Done.") as orch:
        await (await orch.start(agent := Agent(MODEL, instructions="Help."))).run("Go")
        assert pickle.loads(pickle.dumps(agent)).instructions == "Help."


@pytest.mark.slow
async def test_an_mcp_server_lasts_as_long_as_anything_refers_to_it():
    async with offline(lambda request: request.tool_results[0].text if request.turn else Call("pid")) as orch:

        async def pid(server):
            return int((await (await orch.start(Agent(MODEL, tools=[server]))).run("Go")).text)

        dropped = await pid(McpServer(sys.executable, [SERVER]))
        await (await orch.start(Agent(MODEL))).run("Go")
        gc.collect()
        kept = await pid(server := McpServer(sys.executable, [SERVER]))
        gc.collect()
        assert await pid(server) == kept
        with pytest.raises(ProcessLookupError), anyio.fail_after(20):
            while True:
                os.kill(dropped, 0)
                await orch.sessions()
