"""Slow work in one session's threads holds up no other's."""

import sqlite3
import threading
from contextlib import closing
from functools import partial

import anyio
import pytest

from orchestrator import Agent, Instructions, Memory, tool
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
