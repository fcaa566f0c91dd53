"""Whose notes a session sees, and what erasing it does to those that it saved."""

import pytest

from orchestrator import Agent, Memory
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import Call, offline

pytestmark = pytest.mark.anyio

NOTE = "The door code is zebra7731."


def noting(request):
    if request.messages[-1].role != "user":
        return request.tool_results[0].text
    verb, _, text = request.prompt.partition(" ")
    return Call("save_note", text=text) if verb == "Save" else Call("search_notes", query=text)


async def finds_the_note(orch, session):
    """In its briefing, by searching, and in a fan-out's child, which must all agree."""
    [child] = await session.fan_out(["Find door code"])
    seen = [NOTE in orch.provider.requests[-1].system, NOTE in child.text]
    result = await session.run("Find door code")
    seen += [NOTE in orch.provider.requests[-1].system, NOTE in result.text]
    assert len(set(seen)) == 1
    return seen[0]


@pytest.mark.parametrize(
    ("options", "is_shared"),
    [
        ({}, False),
        ({"scope": "docs", "per_allowance": True}, False),
        ({"scope": "all"}, True),
        ({"scope": "default"}, True),
    ],
)
async def test_notes_stay_within_an_allowance_unless_a_scope_is_named(options, is_shared):
    agent = Agent(EXAMPLE, sources=[Memory(**options)])
    async with offline(noting) as orch:
        acme, other = [await orch.allowance(key, max_usd=5) for key in ("acme", "other")]
        await (await (await orch.start(agent, allowance=acme)).spawn()).run(f"Save {NOTE}")
        found = [await finds_the_note(orch, await orch.start(agent, allowance=each)) for each in (acme, other, None)]
    assert found == [True, is_shared, is_shared]


@pytest.mark.parametrize("file", ["memory.db", "elsewhere.db"])
@pytest.mark.parametrize("whole_allowance", [False, True])
async def test_erasing_a_session_erases_the_notes_that_it_saved(record, tmp_path, file, whole_allowance):
    memory = Memory(tmp_path / file)
    agent = Agent(EXAMPLE, sources=[memory])
    async with offline(noting, home=tmp_path, record=record.location) as orch:
        acme, other = [await orch.allowance(key, max_usd=5) for key in ("acme", "other")]
        await (await orch.start(agent, allowance=other)).run("Save Another's note.")
        session = await orch.start(agent, allowance=acme)
        await session.run("Find nothing")
        await (await session.fork()).run(f"Save {NOTE}")
        assert b"zebra7731" in memory.path.read_bytes()
    async with offline([], home=tmp_path, record=record.location) as orch:
        await orch.erase(acme.id if whole_allowance else session.id)
    assert b"zebra7731" not in memory.path.read_bytes() and b"Another's note." in memory.path.read_bytes()


async def test_erasing_finds_a_note_whose_call_has_no_result_and_spares_one_that_was_only_repeated(record, tmp_path):
    memory = Memory(tmp_path / "notes.db")
    async with offline(noting, record=record.location) as orch:
        older = await memory.save("The operator's note.")
        await (await orch.start(Agent(EXAMPLE))).run("Find nothing")
        session = await orch.start(Agent(EXAMPLE, sources=[memory]))
        await session.run(f"Save {older.text}")
        await session.run(f"Save {NOTE}")
        [(last,)] = record.sql("SELECT max(position) FROM transcripts WHERE session = ?", session.id)
        record.sql("DELETE FROM transcripts WHERE session = ? AND position >= ?", session.id, last - 1)
        await orch.erase(session.id)
    assert await memory.notes() == [older]


async def test_erasing_finds_the_notes_of_a_session_whose_history_was_erased_before(record, tmp_path):
    memory = Memory(tmp_path / "notes.db")
    agent = Agent(EXAMPLE, sources=[memory])
    async with offline(noting, record=record.location) as orch:
        chain = [await orch.start(agent)]
        for prompt in ("Find nothing", "Find nothing", f"Save {NOTE}"):
            await chain[-1].run(prompt)
            chain.append(await orch.start(agent, history=chain[-1].id))
        for session, notes_left in zip(chain, (1, 1, 0), strict=False):
            await orch.erase(session.id)
            assert len(await memory.notes()) == notes_left
