"""What an orchestrator keeps of the conversations that it has resumed lately."""

import gc
import secrets

import anyio
import pytest

from actors.messages import Prompt
from orchestrator import Agent, NotFound
from orchestrator.running import journal, recent_journals
from orchestrator.testing import offline
from tests.test_search import FOUND, searcher

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5")


def heard(request):
    """The reply is the first letter of each prompt that was sent."""
    return "".join(message.text[0] for message in request.messages[::2])


async def turn(orch, session_id, prompt, agent=AGENT):
    return (await (await orch.resume(session_id, agent)).run(prompt)).text


async def chat(orch, prompts, **options):
    session_id = (await orch.start(AGENT, max_usd=5, **options)).id
    for prompt in prompts:
        await turn(orch, session_id, prompt)
    return session_id


def is_in_memory(text):
    gc.collect()
    return any(type(each) is Prompt and each.text == text for each in gc.get_objects())


async def until_forgotten(orch, session_id):
    while orch.engine.journals.known(session_id):
        await anyio.lowlevel.checkpoint()


@pytest.fixture
def decoded(monkeypatch):
    bodies, decode = [], journal.decode_item
    monkeypatch.setattr(journal, "decode_item", lambda body: bodies.append(body) or decode(body))
    return bodies


async def test_a_late_turn_decodes_only_the_turn_before_it(record, decoded):
    async with offline(heard, record=record.location) as orch:
        session_id = await chat(orch, "abcde")
        decoded.clear()
        assert await turn(orch, session_id, "f") == "abcdef"
        assert len(decoded) == 2


async def test_turns_see_another_orchestrator_s_and_suit_another_model(record, tmp_path):
    options = {"record": record.location, "home": tmp_path}
    async with offline(heard, **options) as orch, offline(heard, **options) as other:
        session_id = await chat(orch, "ab")
        await turn(other, session_id, "c")
        assert await turn(orch, session_id, "d", Agent("openai-chat:gpt-4.1")) == "abcd"
        assert await turn(other, session_id, "e") == "abcde"
        session = await orch.resume(session_id, AGENT)
        assert (await (await session.fork(at=2)).run("x")).text == "ax"
        assert (await (await session.fork()).run("y")).text == "abcdey"
        assert (await (await orch.start(AGENT, max_usd=1, history=session_id)).run("z")).text == "abcdez"
        assert await turn(orch, session_id, "f") == "abcdef"
        assert (await session.run("g")).text == "abcdefg"


async def test_another_orchestrator_s_erasure_is_seen_at_once(record, tmp_path):
    options = {"record": record.location, "home": tmp_path}
    async with offline(heard, **options) as orch, offline(heard, **options) as other:
        first = await chat(orch, "ab")
        heir = await chat(orch, "cd", history=first)
        await other.erase(first, purge=False)
        assert await turn(orch, heir, "e") == "cde"
        with pytest.raises(NotFound):
            await turn(orch, first, "f")


async def test_a_run_that_ends_before_it_has_asked_the_record_shows_nothing_that_was_erased(record, tmp_path):
    options = {"record": record.location, "home": tmp_path}
    async with offline([FOUND], **options) as orch, offline("Done.", **options) as other:
        session_id = (await orch.start(searcher(), max_usd=5)).id
        await turn(orch, session_id, "Tides?", searcher())
        assert (await (await orch.resume(session_id, searcher())).run()).citations
        session = await orch.resume(session_id, searcher())
        await other.erase(session_id, purge=False)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.cancel)
            result = await session.run("More?")
        assert (result.outcome, result.citations) == ("cancelled", ())


async def test_after_a_lost_lock_the_record_may_be_an_older_copy(record):
    async with offline(heard, record=record.location) as orch:
        session_id = await chat(orch, "abc")
        record.sql("DELETE FROM transcripts WHERE position >= 2")
        record.break_locks()
        assert await turn(orch, session_id, "d") == "ad"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["by id", "by age", "elsewhere", "idle"])
async def test_erased_and_idle_text_leaves_memory(how, tmp_path, monkeypatch):
    secret, now = secrets.token_hex(8), [1_800_000_000]
    options = {"home": tmp_path, "clock": lambda: now[0]}
    if how in ("elsewhere", "idle"):
        monkeypatch.setattr(recent_journals, "TIDY_SECONDS", 0.01)
    async with offline(heard, **options) as orch, offline(heard, **options) as other:
        session_id = await chat(orch, [secret, "b"])
        await chat(orch, "c")  # The actors still refer to their last messages.
        assert is_in_memory(secret)
        if how == "by id":
            await orch.erase(session_id)
        elif how == "by age":
            now[0] += 7_200
            await orch.erase_older_than("1h")
        else:
            if how == "elsewhere":
                await other.erase(session_id)
            else:
                monkeypatch.setattr(recent_journals, "IDLE_SECONDS", 0)
            await until_forgotten(orch, session_id)
        assert not is_in_memory(secret)


@pytest.mark.parametrize(("limit", "value"), [("MAX_SESSIONS", 2), ("MAX_STORED_BYTES", 25_000)])
async def test_past_a_limit_the_least_recently_used_goes(limit, value, monkeypatch):
    monkeypatch.setattr(recent_journals, limit, value)
    async with offline(heard) as orch:
        first, second = [await chat(orch, [letter * 10_000, "x"]) for letter in "ab"]
        await turn(orch, first, "y")
        third = await chat(orch, ["c" * 10_000, "x"])
        assert [bool(orch.engine.journals.known(each)) for each in (first, second, third)] == [True, False, True]
        assert await turn(orch, second, "z") == "bxz"


async def test_a_session_that_is_only_started_and_run_is_not_kept():
    async with offline(heard) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await session.run("a")
        await session.run("b")
        assert orch.engine.journals.known(session.id) is None
