"""Slow work in one session's threads holds up no other's."""

import sqlite3
import threading
from contextlib import closing
from functools import partial

import anyio
import pytest

from orchestrator import Agent, Instructions, Memory, ToolContext, tool
from orchestrator.testing import Call, Say, offline

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(50)]

MODEL = "anthropic:claude-sonnet-4-5"


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


async def test_a_fan_outs_slow_sync_tools_leave_threads_for_another_session_of_the_same_tenant(gate):
    waiting = []

    @tool
    def look(is_slow: bool) -> str:
        """Look something up."""
        if is_slow:
            waiting.append(1)
            gate.wait()
        return "Found."

    def script(request):
        if request.tool_results:
            return request.tool_results[0].text
        is_slow = request.prompt == "Slow."
        return Say(calls=[Call("look", is_slow=is_slow)] * (32 if is_slow else 1))

    async with offline(script) as orch, anyio.create_task_group() as tasks:
        start = partial(orch.start, Agent(MODEL, tools=[look]), allowance=await orch.allowance("acme", max_usd=50))
        tasks.start_soon((await start()).fan_out, ["Slow."] * 9)
        while len(waiting) < 256:
            await anyio.sleep(0.01)
        assert (await (await start()).run("Quick.")).text == "Found."
        assert len(waiting) == 256
        gate.set()
    assert len(waiting) == 9 * 32


async def test_threads_that_cancelled_runs_left_behind_count_against_their_session(gate):
    waiting = []

    @tool
    def hang() -> None:
        """Wait for the test's end."""
        waiting.append(1)
        gate.wait()

    @tool
    async def mark() -> None:
        """Show that the call before this one has begun."""
        has_begun.set()

    steps = [Say(calls=[Call("hang")] * 32)] * 8 + [Say(calls=[Call("hang"), Call("mark")])]
    async with offline(steps) as orch:
        session, has_begun = await orch.start(Agent(MODEL, tools=[hang, mark])), anyio.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.fan_out, ["Hang."] * 8)
            while len(waiting) < 256:
                await anyio.sleep(0.01)
            await session.cancel()
        async with session.stream("Hang."):
            await has_begun.wait()
            await anyio.wait_all_tasks_blocked()
            await session.cost()
            assert len(waiting) == 256


async def test_sync_tools_that_fill_the_share_can_wait_for_a_child_that_has_sync_tools(gate):
    all_are_inside = threading.Barrier(256, timeout=40)

    @tool
    def release() -> None:
        """Let the others end."""
        gate.set()

    @tool
    def wait(ctx: ToolContext) -> str:
        """One of these calls runs a child, and the others wait for it."""
        if all_are_inside.wait() == 0:
            anyio.from_thread.run(anyio.from_thread.run(ctx.session.spawn).run, "Release.")
        gate.wait()
        return "Released."

    def script(request):
        if request.tool_results:
            return request.tool_results[0].text or "Done."
        return Call("release") if request.prompt == "Release." else Say(calls=[Call("wait")] * 32)

    async with offline(script) as orch:
        results = await (await orch.start(Agent(MODEL, tools=[wait, release]))).fan_out(["Wait."] * 8)
        assert {each.text for each in results} == {"Released."}


async def test_a_locked_file_of_notes_holds_up_no_other_source(tmp_path):
    (tmp_path / "AGENTS.md").write_text("Be brief.")
    notes = Memory(path=tmp_path / "notes.db")
    await notes.save("A note.")
    async with offline("Done.") as orch:
        with closing(sqlite3.connect(tmp_path / "notes.db", isolation_level=None)) as db:
            db.execute("BEGIN EXCLUSIVE")
            async with anyio.create_task_group() as tasks:
                for _ in range(4):
                    tasks.start_soon(notes.clear)
                await anyio.wait_all_tasks_blocked()
                with anyio.fail_after(20):  # The deletions give up after 30 s.
                    await (await orch.start(Agent(MODEL, sources=[Instructions(tmp_path)]))).run("Hi.")
                db.rollback()
        assert "Be brief." in orch.provider.requests[-1].system
