"""Whatever one caller's code raises, the other sessions go on and no ceiling closes."""

import asyncio
import gc
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import anyio
import pytest

from actors.dispatch.endings import Metered
from actors.messages import Reply
from orchestrator import Agent, Orchestrator, TextDelta, Usage, UsageError, sign_card, tool
from orchestrator.events import EventBuffer
from orchestrator.providers.pool import Providers
from orchestrator.running.attempt import Attempt
from orchestrator.testing import Call, RateLimit, Say, offline

pytestmark = pytest.mark.anyio

MODEL = "openai-chat:model"
URL = "http://127.0.0.1:9/v1"  # Names the card. Nothing connects to it.
AGENT = Agent(MODEL, base_url=URL)
REPLY_MICROUSD = 1_100


class Unusual(BaseException):
    pass


@pytest.fixture(params=[asyncio.CancelledError, SystemExit, Unusual, KeyError])
def error(request):
    return request.param


class Scripted(Providers):
    """`act(stage, prompt)` may raise, or give the reply's text."""

    def __init__(self, act):
        super().__init__()
        self._act = act

    def connect(self, model, base_url, settings):
        return Adapter(super().connect(model, base_url, settings), self._act)


class Adapter:
    unbounded = None

    def __init__(self, real, act):
        self.route, self.encode_head, self._act = real.route, real.encode_head, act

    def encode_message(self, message, *, breakpoint=False):
        self._act("encoding", message.text)
        return message.text.encode()

    async def send(self, request, progress):
        prompt = request.messages[-1].decode()
        self._act("connecting", prompt)
        progress.sending()
        await anyio.lowlevel.checkpoint()
        progress.text("Done.")
        return Metered(Usage(input_tokens=100, output_tokens=100), Reply(self._act("replying", prompt) or "Done."))


@asynccontextmanager
async def scripted(home, record, act):
    sign_card(home, MODEL, base_url=URL, input=1, output=10, context_window=100_000)
    async with Orchestrator(home=home, record=record, providers=Scripted(act)) as orch:
        yield orch, await orch.start(AGENT, max_usd=5)


def endings(results):
    return [(result.outcome, result.reason) for result in results]


ONE_OF_THREE_FAILS = [("completed", None), ("failed", "crashed"), ("completed", None)]


async def test_a_listener_runs_on_its_runs_task_and_its_fault_is_only_logged(error, caplog):
    heard_on, heard = set(), []

    def listen(event):
        heard_on.add(anyio.get_current_task().id)
        heard.append(event)
        raise error

    async with offline(Say("One two three.")) as orch:
        root = await orch.start(Agent(MODEL), max_usd=5)
        async with anyio.create_task_group() as tasks:
            others = tasks.start_soon(root.fan_out, ["Go"] * 5)
            result = await (await root.fork()).run("Go", on_event=listen)

        assert endings([result, *others.return_value]) == [("completed", None)] * 6
        assert (await root.cost()).usd == orch.provider.invoice_usd
    assert heard_on == {anyio.get_current_task().id}
    assert "".join(event.text for event in heard if isinstance(event, TextDelta)) == "One two three."
    assert "on_event_failed" in caplog.text


async def test_a_reply_that_cannot_be_stored_is_paid_for_and_fails_its_own_run(tmp_path, record):
    def act(stage, prompt):
        return "Half a pair: \ud800" if prompt == "Odd" else None

    async with scripted(tmp_path, record.location, act) as (orch, root):
        results = await root.fan_out(["First", "Odd", "Last"])

        assert endings(results) == ONE_OF_THREE_FAILS
        assert (await root.cost()).microusd == 3 * REPLY_MICROUSD
        assert (await (await orch.resume(results[1].session_id)).run("Again")).outcome == "completed"
        assert (await orch.replay(root.id)).cost.microusd == 4 * REPLY_MICROUSD


@pytest.mark.parametrize("failing_stage", ["encoding", "connecting"])
async def test_an_adapter_that_raises_before_it_sends_fails_its_own_run_at_no_cost(tmp_path, error, failing_stage):
    def act(stage, prompt):
        if (stage, prompt) == (failing_stage, "Odd"):
            raise error("sk-secret")

    async with scripted(tmp_path, None, act) as (_, root):
        results = await root.fan_out(["First", "Odd", "Last"])

        assert endings(results) == ONE_OF_THREE_FAILS
        assert error.__name__ in results[1].message and "sk-secret" not in results[1].message
        assert (await root.cost()).microusd == 2 * REPLY_MICROUSD


async def test_an_adapter_that_raises_after_it_sends_closes_only_the_ceilings_above_it(tmp_path, error):
    def act(stage, prompt):
        if (stage, prompt) == ("replying", "Odd"):
            raise error

    async with scripted(tmp_path, None, act) as (orch, root):
        other = await orch.start(AGENT, max_usd=5)
        async with anyio.create_task_group() as tasks:
            others = tasks.start_soon(other.fan_out, ["Go"] * 5)
            assert (await root.run("Odd")).reason == "billing_evidence_missing"
        assert endings(others.return_value) == [("completed", None)] * 5


def raising_parts(error):
    """Each is an agent whose run calls code that raises."""

    def fail(*_):
        raise error

    class Source:
        name, max_bytes, max_entries = "mine", 1_000, 1

        async def load(self, query):
            fail()

    class Toolset:
        connect = fail

    @tool
    async def step() -> str:
        """Take a step."""
        fail()

    return {
        "source": Agent(MODEL, sources=[Source()]),
        "toolset": Agent(MODEL, tools=[Toolset()]),
        "tool": Agent(MODEL, tools=[step]),
        "approval rule": Agent(MODEL, tools=[replace(step, needs_approval=fail)]),
    }


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, Unusual])
@pytest.mark.parametrize(
    ("part", "outcome"),
    [("source", "completed"), ("toolset", "failed"), ("tool", "completed"), ("approval rule", "completed")],
)
async def test_a_stray_cancellation_or_exit_in_a_streamed_run_ends_no_other(part, outcome, error):
    def model(request):
        return Say(calls=[Call("step")]) if request.tools and not request.tool_results else Say("Done.")

    async with offline(model) as orch:
        root = await orch.start(Agent(MODEL), max_usd=5)
        async with (await root.fork(agent=raising_parts(error)[part])).stream("Go") as events:
            assert (await events.result()).outcome == outcome
        assert (await root.run("Go")).cost_usd == orch.provider.invoice_usd


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_streamed_tool_that_cancels_its_own_task_ends_no_other_run(anyio_backend):
    @tool
    async def step() -> str:
        """Take a step."""
        asyncio.current_task().cancel()
        await anyio.sleep_forever()

    async with offline(lambda request: Say(calls=[Call("step")]) if request.tools else Say("Done.")) as orch:
        root = await orch.start(Agent(MODEL), max_usd=5)
        async with (await root.fork(agent=Agent(MODEL, tools=[step]))).stream("Go") as events:
            with pytest.raises(UsageError, match="cancelled"):
                await events.result()
        assert (await root.run("Go")).cost_usd == orch.provider.invoice_usd


async def test_an_error_in_one_child_is_raised_once_its_running_siblings_have_finished(monkeypatch):
    async with offline(Say("Done.")) as orch:
        root = await orch.start(Agent(MODEL), max_usd=5)
        pricing, started = orch.engine.adapters.pricing, []
        terms = pricing.terms

        def hear(event):
            if event.type == "started":
                started.append(anyio.get_current_task().id)

        def terms_but_for_the_last(*arguments):
            if started[2:] == [anyio.get_current_task().id]:
                started.append(None)  # Once only: a later task may have the same id.
                raise ConnectionError
            return terms(*arguments)

        monkeypatch.setattr(pricing, "terms", terms_but_for_the_last)
        with pytest.raises(ConnectionError):
            await root.fan_out(["First", "Second", "Odd"], on_event=hear)
        states = [each.state for each in await orch.sessions(parent=root.id)]
        assert (states.count("completed"), (await root.cost()).usd) == (2, orch.provider.invoice_usd)


async def test_a_price_that_only_looks_like_a_projection_leaves_its_usage_unpriced(monkeypatch):
    async with offline(Say("Done.")) as orch:
        pricing = orch.engine.adapters.pricing
        project = pricing.project

        def look_alike(sample):
            real = project(sample)
            return SimpleNamespace(**{name: getattr(real, name) for name in real.__dataclass_fields__})

        with monkeypatch.context() as patch:
            patch.setattr(pricing, "project", look_alike)
            assert (await (await orch.start(Agent(MODEL), max_usd=5)).run("Go")).outcome == "cost_unknown"
        assert (await (await orch.start(Agent(MODEL), max_usd=5)).run("Go")).outcome == "completed"


async def test_a_routes_rest_ends_though_the_clock_stands_still():
    async with offline([RateLimit(0.05), Say("Done.")], clock=lambda: 1_800_000_000) as orch:
        assert (await (await orch.start(Agent(MODEL), max_usd=5)).run("Go")).outcome == "completed"


async def test_a_worker_outlives_whatever_the_function_for_its_deps_raises(error):
    async def deps_for(owner):
        if owner == "odd":
            raise error

    async with offline(Say("Done.")) as orch:
        odd, sound = [await orch.jobs.submit(Agent(MODEL), "Go", owner=owner) for owner in ("odd", "sound")]
        troubles = await orch.jobs.work(deps_for=deps_for, until_idle=True)

        assert list(troubles) == [odd.job_id]
        assert (await orch.jobs.get(sound.job_id)).state == "completed"


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_finished_run_is_freed_without_the_collector(streamed):
    async with offline(Say("Done.")) as orch:
        session = await orch.start(Agent(MODEL), max_usd=5)
        gc.collect()
        gc.disable()
        try:
            if streamed:
                async with session.stream("Go") as events:
                    await events.result()
                del events
            else:
                await session.run("Go", on_event=[].append)
            await session.cost()
            left = [each for each in gc.get_objects() if isinstance(each, Attempt | EventBuffer)]
        finally:
            gc.enable()
    assert left == []
