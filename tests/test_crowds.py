"""What keeps a crowd of agents cheap: few objects for the collector, and no work done twice."""

import gc
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import CoroutineType

import anyio
import pytest

from actors.context.assembly import Assembler, Preamble
from actors.context.history import History, extend
from actors.messages import Image, Prompt, Reply
from orchestrator import Agent, ModelSettings, Retry, Started, Suspend, TextDelta, ToolContext, Veto, delegate, tool
from orchestrator.events import EventBuffer
from orchestrator.providers.pool import Providers
from orchestrator.running.output import output_type
from orchestrator.testing import Call, Cut, RateLimit, Reject, Say, Stall, offline

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-4-5"


async def works() -> str:
    return "Found."


def blocks() -> str:
    return "Found."


async def raises() -> str:
    raise ValueError("Not there.")


@tool(approval=True)
async def asks() -> str:
    return "Found."


async def hangs() -> str:
    await anyio.sleep_forever()


async def cancels(ctx: ToolContext) -> str:
    await ctx.session.cancel()
    await anyio.sleep_forever()


@dataclass
class Order:
    number: int


class Guard:
    def before_request(self, ctx, request): ...

    def before_tool(self, ctx, use):
        raise Veto("No.")


class Refuser:
    def before_request(self, ctx, request):
        raise Veto("No.")


class Broken:
    def before_tool(self, ctx, use):
        raise KeyError("mode")


async def suspends() -> str:
    raise Suspend(key="paid")


async def unreadable() -> object:
    return object()


# Making a schema leaves cycles, once.
TOOLS = [*map(tool, (works, blocks, raises, hangs, cancels, suspends, unreadable)), asks, delegate()]
output_type(Order)
ENDINGS = {
    "a vetoed request": ([], {"hooks": [Refuser()]}, "failed"),
    "a broken hook": ([Call("works")], {"hooks": [Broken()]}, "failed"),
    "a broken tool": ([Call("unreadable")], {}, "failed"),
    "a suspension": ([Call("suspends")], {}, "suspended"),
    "tools": ([Say(calls=[Call("works"), Call("blocks")]), "Done."], {}, "completed"),
    "a tool's error": ([Call("raises"), Call("absent"), Call("works", wrong=1), "Done."], {}, "completed"),
    "a veto": ([Call("works"), "Done."], {"hooks": [Guard()]}, "completed"),
    "an approval": ([Call("asks")], {}, "awaiting_approval"),
    "a cancel": ([Call("cancels")], {}, "cancelled"),
    "a time limit": ([Call("hangs")], {"max_seconds": 0.3}, "budget_exhausted"),
    "a turn limit": ([Call("works")], {"max_turns": 1}, "budget_exhausted"),
    "a retry": ([RateLimit(0), "Done."], {"retry": Retry(first_delay_seconds=0.001)}, "completed"),
    "a refusal": ([Reject(400)], {}, "failed"),
    "a loss": ([Cut("Do")], {}, "cost_unknown"),
    "a corrected output": (["{}", '{"number": 7}'], {"output": Order}, "completed"),
    "a sub-agent": ([Call("delegate", tasks=[{"prompt": "Look."}]), "Seen.", "Done."], {}, "completed"),
}


def ours_among(objects):
    """The names of the library's own objects and coroutines."""
    for each in objects:
        is_running = type(each) is CoroutineType and each.cr_frame
        module = each.cr_frame.f_globals["__name__"] if is_running else str(type(each).__module__)
        if module.startswith(("actors.", "orchestrator.")) and ".testing." not in module:
            yield (each if is_running else type(each)).__qualname__


@contextmanager
def cycles_of_ours():
    """Gives a count, by type, of our objects that the block has left for the collector to free."""
    found = Counter()
    gc.collect()
    gc.disable()
    try:
        yield found
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        found.update(ours_among(gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_run_leaves_nothing_for_the_collector(ending):
    script, options, outcome = ENDINGS[ending]
    agent = Agent(MODEL, tools=TOOLS, **options)
    async with offline(script) as orch:
        session = await orch.start(agent, max_usd=5)
        with cycles_of_ours() as found:
            async with session.stream("Go") as events:
                assert (await events.result()).outcome == outcome
            del events
            await session.cost()
    assert not found


async def test_a_run_that_waits_for_its_reply_keeps_few_objects():
    agent, runs = Agent(MODEL, tools=TOOLS), 20
    async with offline(["Done.", *[Stall(after="nothing")] * runs]) as orch, anyio.create_task_group() as tasks:
        await (await orch.start(agent)).run("Go")
        gc.collect()
        before = Counter(ours_among(gc.get_objects()))
        root = await orch.start(agent)
        for _ in range(runs):
            tasks.start_soon((await root.spawn()).run, "Go")
        await anyio.to_thread.run_sync(orch.provider.wait_for_requests, runs + 1)
        added = Counter(ours_among(gc.get_objects())) - before
        await root.cancel()
    assert 20 < added.total() / runs < 80, added


async def test_each_of_a_buffers_readers_is_woken_and_a_cancelled_one_takes_nothing():
    buffer, got = EventBuffer(), []

    async def read():
        while event := await buffer.next():
            got.append(event)

    async with anyio.create_task_group() as readers:
        leaving, *_ = (readers.start_soon(read) for _ in range(3))
        await anyio.wait_all_tasks_blocked()
        leaving.cancel()
        await anyio.wait_all_tasks_blocked()
        for event in (Started("s", None), TextDelta("s", "a"), TextDelta("s", "b")):
            buffer.add(event)
        buffer.close()
    assert got == [Started("s", None), TextDelta("s", "ab")]


class Counting:
    """A real provider, and the text of each message that it has encoded."""

    def __init__(self, model=MODEL):
        self._real = Providers({"ANTHROPIC_API_KEY": "k", "OPENAI_API_KEY": "k"}).connect(model, None, ModelSettings())
        self.encoded = []

    def __getattr__(self, name):
        return getattr(self._real, name)

    def encode_message(self, message, *, breakpoint=False):
        self.encoded.append(message.text)
        return self._real.encode_message(message, breakpoint=breakpoint)


@pytest.mark.parametrize("model", [MODEL, "openai-chat:gpt-4.1"])
def test_a_message_is_encoded_once_plain_and_once_with_a_breakpoint_however_many_forks_share_it(model):
    provider, preamble = Counting(model), Preamble("Help.")
    assembler, shared = Assembler(provider), extend(None, [Prompt("Read this."), Reply("Read.")])
    for fork in range(3):
        history = shared
        for turn in range(3):
            history = History(history, Prompt(f"{fork}.{turn}"))
            assembler.assemble(preamble, history, shared, cache=True)
            history = History(history, Reply("Yes."))
    counts = Counter(provider.encoded)
    assert (counts["Read."], counts["0.1"], counts["2.2"]) == (2, 2, 2)


def test_a_history_keeps_its_bytes_for_the_last_four_providers():
    history, preamble = History(None, Prompt("Go")), Preamble("")
    providers = [Counting() for _ in range(5)]
    assemblers = [*map(Assembler, providers)]
    for assembler in (*assemblers, *reversed(assemblers)):
        assembler.assemble(preamble, history, None, cache=False)
    assert [len(provider.encoded) for provider in providers] == [2, 1, 1, 1, 1]


def test_forks_share_their_parents_bytes_however_many_providers_they_use_in_turn():
    shared, preamble = History(None, Prompt("Read this.")), Preamble("")
    providers = [Counting() for _ in range(6)]
    forks = [(assembler, History(shared, Prompt("Go"))) for assembler in [*map(Assembler, providers)] * 3]
    requests = [assembler.assemble(preamble, fork, shared, cache=True).messages() for assembler, fork in forks * 2]
    assert [provider.encoded.count("Read this.") for provider in providers] == [2] * 6
    assert all(each == requests[0] for each in requests) and b"cache_control" in requests[0][0]


def test_a_history_knows_the_bytes_of_all_its_files():
    with_image = Prompt(["Look.", Image("image/png", "AAAA")])
    assert extend(None, [with_image, Reply("Seen."), with_image]).file_bytes == 8
