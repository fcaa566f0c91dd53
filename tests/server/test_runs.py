import asyncio
import sqlite3
from contextlib import closing

import anyio
import httpx2
import pytest

from orchestrator import Agent, ToolContext
from orchestrator.server import Limits
from orchestrator.testing import Call, Say
from tests.server.serving import LONG_TEXT, MODEL, PATIENCE_SECONDS, events_of, exact, text_of, workers

pytestmark = pytest.mark.anyio


async def test_a_run_answers_with_its_result_and_exact_dollars(tmp_path):
    async with workers(tmp_path, Say("Hi.", input_tokens=1, output_tokens=1)) as (provider, client):
        session = await client.session()
        response = await client.send("POST", f"{session}/runs", {"prompt": "Hello."})
        run = exact(response.text)
        assert (run["state"], run["result"]["text"]) == ("finished", "Hi.")
        assert f'"cost_usd":{provider.invoice_usd:f},' in response.text
        assert response.headers["location"] == f"/agents/runs/{run['id']}"
        assert await client.get(f"/runs/{run['id']}") == run
        assert (await client.get(f"{session}/runs"))["runs"] == [run]
        messages = (await client.get(f"{session}/messages"))["messages"]
        assert [(each["role"], each["text"]) for each in messages] == [("user", "Hello."), ("assistant", "Hi.")]


async def test_a_result_warns_the_client_and_gives_the_cause_to_the_log_alone(tmp_path, caplog):
    class Glossary:
        name, max_bytes, max_entries = "glossary", 4_096, 20

        async def load(self, query):
            raise OSError("/srv/private/glossary.txt is gone")

    async with workers(tmp_path, "Hi.", agents={"chat": Agent(MODEL, sources=[Glossary()])}) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        assert run["result"]["warnings"] == ["Not all of the glossary source loaded."]
        assert await client.get(f"/runs/{run['id']}") == run
        job = await client.post("/jobs", prompts=["Hello."])
        await client.once(f"/jobs/{job['id']}", lambda job: job["state"] == "completed")
        (item,) = (await client.get(f"/jobs/{job['id']}/items"))["items"]
        assert item["result"]["warnings"] == run["result"]["warnings"]
        schemas = (await client.get("/openapi.json"))["components"]["schemas"]
    (result,) = [schema for name, schema in schemas.items() if name.startswith("Result")]
    assert "warnings" in result["required"] and result["properties"]["warnings"]["items"] == {"type": "string"}
    assert any("run_warned" in line and "OSError" in line for line in caplog.messages)


@pytest.mark.parametrize("mode", ["wait", "stream", "background"])
async def test_a_run_whose_tools_lack_their_deps_is_refused_before_it_pays(tmp_path, mode):
    def whose(context: ToolContext[dict]) -> str:
        """Name the tenant."""
        return context.deps["tenant"]

    async with workers(tmp_path, [], agents={"chat": Agent(MODEL, tools=[whose])}) as (provider, client):
        session = await client.session()
        assert await client.refusal("POST", f"{session}/runs", {"prompt": "Hello.", "mode": mode}) == (409, "no_deps")
        assert ((await client.get(f"{session}/runs"))["runs"], provider.requests) == ([], [])


async def test_text_cannot_forge_an_event(tmp_path):
    text = "a\n\nid: end\r\nevent: finished\ndata: {}\n\n\0b"
    async with workers(tmp_path, Say(text, chunks=1)) as (_, client):
        body = {"prompt": "Hello.", "mode": "stream"}
        async with client.stream("POST", f"{await client.session()}/runs", body) as stream:
            events = [event async for event in stream]
        assert [event.name for event in events] == ["accepted", "started", "text_delta", "replied", "finished"]
        assert [event.id for event in events] == ["1", "2", "3", "4", "end"]
        assert text_of(events) == text
        assert await client.events(events[0].data["run_id"]) == events


@pytest.mark.slow
@pytest.mark.parametrize("worker", [0, 1], ids=["same worker", "another worker"])
async def test_a_dropped_stream_resumes_with_no_text_lost_or_repeated(tmp_path, gate, worker):
    async with workers(tmp_path, Say(LONG_TEXT, chunks=30, chunk_seconds=0.01, gate=gate), 2) as (provider, *clients):
        run_id, seen = await clients[0].leave_in_mid_reply(await clients[0].session())
        client = clients[worker]
        assert (await client.get(f"/runs/{run_id}"))["state"] == "running"
        async with client.stream("GET", f"/runs/{run_id}/events", after=seen[-1].id) as rest:
            gate.set()
            seen += [event async for event in rest]
        assert text_of(seen) == LONG_TEXT
        assert [event.id for event in seen] == [*map(str, range(1, len(seen))), "end"]
        assert seen[-1].data["result"]["cost_usd"] == provider.invoice_usd
        again = await client.send("GET", f"/runs/{run_id}/events", headers={"Last-Event-ID": "end"})
        assert again.status_code == 204


@pytest.mark.slow
async def test_another_worker_sees_the_session_busy_and_cancels_its_run(tmp_path, gate):
    async with workers(tmp_path, Say(LONG_TEXT, gate=gate), 2) as (provider, first, second):
        session = await first.session()
        run_id, _ = await first.leave_in_mid_reply(session)
        for client in (first, second):
            assert await client.refusal("POST", f"{session}/runs", {"prompt": "Too."}) == (409, "session_busy")
        assert await second.refusal("DELETE", session) == (409, "session_busy")
        assert [run["id"] for run in (await second.get(f"{session}/runs"))["runs"]] == [run_id]
        await second.post(f"/runs/{run_id}/cancel")
        assert (await second.events(run_id))[-1].data["result"]["outcome"] == "cancelled"
        gate.set()
        spending = await second.settled_cost()
        assert (spending["cost"]["cost_usd"], spending["allowance"]["closed"]) == (provider.invoice_usd, None)


async def test_cancelling_a_run_leaves_its_forks_and_later_runs_alone(tmp_path, gate):
    async with workers(tmp_path, Say(LONG_TEXT, gate=gate)) as (_, client):
        session = await client.session()
        fork = "/sessions/" + (await client.post(f"{session}/forks"))["id"]
        first, _ = await client.leave_in_mid_reply(session)
        forked, _ = await client.leave_in_mid_reply(fork)
        await client.post(f"/runs/{first}/cancel")
        await client.events(first)
        later, _ = await client.leave_in_mid_reply(session)
        await client.post(f"/runs/{first}/cancel")
        gate.set()
        outcomes = [(await client.events(run))[-1].data["result"]["outcome"] for run in (first, forked, later)]
        assert outcomes == ["cancelled", "completed", "completed"]


@pytest.mark.parametrize("mode", ["stream", "wait"])
async def test_a_client_may_ask_that_its_leaving_cancels_and_the_cost_is_still_booked(tmp_path, gate, mode):
    async with workers(tmp_path, Say(LONG_TEXT, gate=gate)) as (provider, client):
        session = await client.session()
        body = {"prompt": "Hello.", "mode": mode, "cancel_on_disconnect": True}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.send, "POST", f"{session}/runs", body)
            await provider.await_requests(1)
            tasks.cancel_scope.cancel()
        (run,) = (await client.get(f"{session}/runs"))["runs"]
        assert (await client.events(run["id"]))[-1].data["result"]["outcome"] == "cancelled"
        gate.set()
        assert (await client.settled_cost())["cost"]["cost_usd"] == provider.invoice_usd > 0


async def test_a_run_repeated_with_its_key_is_paid_for_once(tmp_path):
    async with workers(tmp_path, Say("Hi.", delay_seconds=0.1), 2) as (provider, *clients):
        session, runs = await clients[0].session(), []

        async def run(client):
            runs.append(await client.post(f"{session}/runs", prompt="Hello.", key="message-1"))

        async with anyio.create_task_group() as tasks:
            for client in clients * 3:
                tasks.start_soon(run, client)
        await run(clients[1])
        assert len(provider.requests) == 1
        assert runs == [runs[0]] * 7
        assert runs[0]["result"]["text"] == "Hi."


async def test_events_past_the_size_limit_are_announced_as_a_gap(tmp_path, gate):
    script = Say(LONG_TEXT, chunks=30, gate=gate)
    async with workers(tmp_path, script, 2, limits=Limits(event_bytes=300)) as (_, first, second):
        run_id, _ = await first.leave_in_mid_reply(await first.session())
        gate.set()
        await second.once(f"/runs/{run_id}", lambda run: run["state"] == "finished")
        for client in (first, second):
            gap, following, *rest = await client.events(run_id)
            assert (gap.name, gap.data["first_missing"]) == ("gap", 1)
            assert gap.data["last_missing"] == int(gap.id) == int(following.id) - 1
            assert rest[-1].data["result"]["text"] == LONG_TEXT


async def test_events_expire_and_the_result_stays(tmp_path):
    async with workers(tmp_path, "Hi.", limits=Limits(event_seconds=0.1)) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        with closing(sqlite3.connect(tmp_path / "record.db")) as record, anyio.fail_after(PATIENCE_SECONDS):
            while record.execute("SELECT 1 FROM run_events").fetchall():
                await anyio.sleep(0.02)
        gap, finished = await client.events(run["id"])
        assert (gap.name, finished.data["result"]) == ("gap", run["result"])


async def test_shutting_down_books_what_is_in_flight_and_another_worker_has_the_result(tmp_path, gate):
    async with workers(tmp_path, Say(LONG_TEXT, gate=gate), 2) as (provider, first, second):
        run_id, seen = await first.leave_in_mid_reply(await first.session())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(first.stop)
            await first.service.orchestrator.engine.draining.wait()
            gate.set()
        assert text_of(seen + await second.events(run_id, seen[-1].id)) == LONG_TEXT
        assert (await second.get("/cost"))["cost"]["cost_usd"] == provider.invoice_usd


async def test_a_draining_worker_takes_no_work_and_still_answers_questions(tmp_path):
    async with workers(tmp_path, "Hi.") as (_, client):
        session = await client.session()
        assert (await client.send("HEAD", "/health")).status_code == 200
        await client.service.orchestrator.drain()
        assert await client.refusal("GET", "/health") == (503, "shutting_down")
        assert await client.refusal("POST", f"{session}/runs", {"prompt": "Hello."}) == (503, "shutting_down")
        assert (await client.get(session))["state"] == "new"


@pytest.mark.slow
@pytest.mark.parametrize("reads_on", [True, False], ids=["slow reader", "stalled reader"])
async def test_a_run_never_waits_for_its_reader(tmp_path, gate, reads_on):
    async with workers(tmp_path, Say(LONG_TEXT, chunks=30, gate=gate)) as (_, client):
        run_id, _ = await client.leave_in_mid_reply(await client.session())
        client.set_limits(stall_seconds=PATIENCE_SECONDS if reads_on else 1)
        stuck, unstuck, bodies = anyio.Event(), anyio.Event(), []

        async def send(message):
            if message.get("body"):
                stuck.set()
                await unstuck.wait()
                bodies.append(message["body"])

        scope = {"type": "http", "method": "GET", "path": f"/runs/{run_id}/events", "headers": [(b"x-caller", b"ada")]}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.service, scope, anyio.sleep_forever, send)
            await stuck.wait()
            gate.set()
            await client.once(f"/runs/{run_id}", lambda run: run["state"] == "finished")
            if reads_on:
                unstuck.set()
        read = [event async for event in events_of(httpx2.Response(200, content=b"".join(bodies)))]
        assert text_of(read) == (LONG_TEXT if reads_on else "")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_tool_that_cancels_its_own_task_ends_only_its_run(tmp_path, anyio_backend):
    async def step() -> str:
        """Take a step."""
        asyncio.current_task().cancel()
        await anyio.sleep_forever()

    script = [Say(calls=[Call("step")]), Say("Done.")]
    async with workers(tmp_path, script, agents={"chat": Agent(MODEL, tools=[step])}) as (_, client):
        body = {"prompt": "Hello.", "mode": "stream"}
        async with client.stream("POST", f"{await client.session()}/runs", body) as stream:
            assert [event.name async for event in stream][-1] == "aborted"
        assert (await client.post(f"{await client.session()}/runs", prompt="Hello."))["result"]["text"] == "Done."
