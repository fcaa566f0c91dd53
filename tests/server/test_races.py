"""What a request took from one read or one commit stays right when another request comes between."""

import anyio
import pytest

from actors.errors import RecordError
from orchestrator.record import run_rows
from orchestrator.running import opening
from orchestrator.server import Caller
from tests.server.chat.test_history import message, numbered
from tests.server.serving import workers
from tests.server.test_costs import Page, said

pytestmark = pytest.mark.anyio


async def test_a_run_that_could_not_be_stored_leaves_the_run_that_its_key_began_elsewhere(tmp_path, monkeypatch):
    async with workers(tmp_path, "Hi.", 2, run_jobs=False) as (provider, first, second):
        runs, body = f"{await first.session()}/runs", {"prompt": "Hello.", "key": "k"}
        budget, create = first.service.orchestrator.engine.budget, run_rows.create
        commit, is_back, has_tidied = type(budget).commit, anyio.Event(), anyio.Event()

        def create_and_fail(sql, **arguments):
            create(sql, **arguments)
            run_rows.forget(sql, arguments["row"])  # As a rollback does.
            return True

        async def commit_late(self, *arguments):
            if self is budget:
                await is_back.wait()
            await commit(self, *arguments)
            if self is budget:
                has_tidied.set()

        async def report_and_fail(self, *arguments):
            await report(self, *arguments)
            raise RecordError("The connection was lost.")

        report = type(budget).report
        monkeypatch.setattr(type(budget), "commit", commit_late)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(run_rows, "create", create_and_fail)
                patch.setattr(type(budget), "report", report_and_fail)
                assert await first.refusal("POST", runs, body) == (503, "record_unavailable")
            run = await second.post(runs, **body)
        finally:
            is_back.set()
        await has_tidied.wait()
        assert await second.post(runs, **body) == run
        assert len(provider.requests) == 1


async def test_one_key_gives_one_session_while_the_callers_allowance_changes(tmp_path, record, monkeypatch):
    def authenticate(request):
        return Caller("ada", parent=request.headers["x-caller"])

    start, both, arrived, ids = opening.start, anyio.Event(), [], []

    async def start_together(*arguments, **options):
        arrived.append(None)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return await start(*arguments, **options)

    async def create(client):
        ids.append(await client.session(key="k"))

    monkeypatch.setattr(opening, "start", start_together)
    async with workers(tmp_path, "Hi.", 1, None, {"record": record.location}, authenticate) as (_, client):
        async with anyio.create_task_group() as tasks:
            for parent in ("old", "new"):
                await client.service.orchestrator.allowance(parent, max_usd=100)
                tasks.start_soon(create, client.calling_as(parent))
        assert ids[0] == ids[1]


async def test_a_chat_keeps_its_new_turns_after_a_fork_that_it_went_through_is_erased(tmp_path):
    async with workers(tmp_path, numbered()) as (_, client):
        page, forks = Page(client), []
        for text in "ab":
            await page.say(text)
            chunks = await page.post(page.messages[:-1], trigger="regenerate-message")
            page.messages[-1] = message(said(chunks), chunks[0]["messageId"], "assistant")
            forks.append(chunks[0]["messageMetadata"]["session_id"])
        assert said(await page.say("c")) == "5: a+b+c"
        assert (await client.send("DELETE", f"/sessions/{forks[0]}")).is_success

        assert said(await page.say("d")) == "6: c+d"
        stored = (await client.get("/chat/chat"))["messages"]
        assert [each["id"] for each in stored[-2:]] == [each["id"] for each in page.messages[-2:]]
        assert said(await page.post(page.messages[:-1], trigger="regenerate-message")) == "7: c+d"


@pytest.mark.parametrize("place", [0, 1])
async def test_no_message_of_a_chat_may_nest_deeper_than_any_body(tmp_path, place):
    messages, deep = [message("a", "m0"), message("b", "m1")], []
    for _ in range(210):
        deep = [deep]
    messages[place]["metadata"] = deep
    async with workers(tmp_path, "Hi.") as (_, client):
        assert await client.refusal("POST", "/chat", {"id": "chat", "messages": messages}) == (400, "invalid_json")
