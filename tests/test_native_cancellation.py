"""Cancellation that doesn't come from anyio: asyncio's own, and Ctrl-C under `asyncio.run` and `trio.run`."""

import asyncio
import itertools
import subprocess
import sys
from collections import Counter

import pytest

from orchestrator import Agent, ToolContext, delegate, tool
from orchestrator.testing import Call, Say, offline

pytestmark = pytest.mark.slow

MODEL = "anthropic:claude-sonnet-4-5"

PROGRAM = """
import asyncio, signal, sys, trio
from orchestrator import Agent, tool
from orchestrator.testing import Call, Say, offline

loop, how, event_type, home = sys.argv[1:]
pressed = []

@tool
async def nothing() -> None:
    "Do nothing."

def press(event):
    if event.type == event_type and not pressed:
        pressed.append(event)
        signal.raise_signal(signal.SIGINT)

def script(request):
    return Say("One two three.", calls=[Call("nothing")] * 2, chunk_seconds=0.01)

async def work():
    global orch, session
    async with offline(script, home=home) as orch:
        session = await orch.start(Agent("anthropic:claude-sonnet-4-5", tools=[nothing]), max_usd=5)
        await (session.run("Hi", on_event=press) if how == "run" else session.fan_out(["a", "b"], on_event=press))

async def check():
    async with offline([], home=home) as later:
        print((await later.replay(session.id)).cost.usd == orch.provider.invoice_usd)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    trio.run(work) if loop == "trio" else asyncio.run(work())
except KeyboardInterrupt:
    trio.run(check)
"""


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
@pytest.mark.parametrize(("how", "event_type"), [("run", "text_delta"), ("fan_out", "tool_called")])
def test_ctrl_c_comes_out_as_itself_and_loses_no_usage(tmp_path, loop, how, event_type):
    command = [sys.executable, "-c", PROGRAM, loop, how, event_type, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("True\n", "")


class CancelAtAwait:
    """Runs a coroutine, and cancels its task the `count`th time that it waits."""

    def __init__(self, coroutine, count):
        self.coroutine, self.count, self.reached = coroutine, count, False

    def __await__(self):
        error = None
        for waits in itertools.count():
            try:
                waiting_for = self.coroutine.throw(error) if error else self.coroutine.send(None)
            except StopIteration as stop:
                return stop.value
            if waits == self.count:
                self.reached = asyncio.current_task().cancel()
            try:
                error = yield waiting_for
            except asyncio.CancelledError as cancelled:
                error = cancelled


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("how", ["run", "stream", "fan_out"])
async def test_a_task_cancelled_at_any_await_can_go_on_and_repeats_no_call(anyio_backend, how):
    ran = Counter()

    @tool
    async def pay(ctx: ToolContext) -> None:
        """Not to be repeated."""
        ran[ctx.session.id, ctx.call_id] += 1
        await asyncio.sleep(0)

    steps = [Call("pay"), Say(calls=[Call("pay"), Call("pay")]), Call("delegate", tasks=[{"prompt": "Sub"}]), "Done."]
    agent = Agent(MODEL, tools=[pay, delegate()])

    async def work(root, key):
        session = await root.spawn(key=key)
        if how == "fan_out":
            return (await session.fan_out(["a", "b"], key=key))[1]
        if how == "run":
            return await session.run("Go", once=True)
        async with session.stream("Go", once=True) as events:
            return [event async for event in events][-1].result

    async def wait_for(awaitable):
        return await awaitable

    async with offline(lambda request: "Done." if request.prompt == "Sub" else steps[request.turn]) as orch:
        root = await orch.start(agent, max_usd=1_000)
        for count in itertools.count():
            cut = CancelAtAwait(work(root, str(count)), count)
            await asyncio.wait([task := asyncio.create_task(wait_for(cut))])
            if not cut.reached:
                break
            assert task.cancelled()
            assert (await work(root, str(count))).text == "Done."
        await orch.drain()
        assert count > 3 and set(ran.values()) == {1}
        assert (await root.cost()).usd == orch.provider.invoice_usd
