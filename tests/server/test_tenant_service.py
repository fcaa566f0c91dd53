"""The multi-tenant example, in processes of its own."""

import json
import signal
import sqlite3
import ssl
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, closing, contextmanager
from decimal import Decimal
from pathlib import Path

import anyio
import httpx2
import pytest

from orchestrator.testing import Call, Say, SimulatedProvider
from tests import parts
from tests.server.serving import LONG_TEXT, PATIENCE_SECONDS, Client, text_of

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"]), pytest.mark.slow]

TENANTS = [f"tenant{number}" for number in range(20)]
CLIENTS_EACH = 25
ALLOWANCE = Decimal("0.60")  # Room for all of a tenant's first replies at once, and not for all of its second ones.
UVICORN_TIMEOUTS = ["--timeout-keep-alive=900", "--timeout-worker-healthcheck=900", "--timeout-graceful-shutdown=1"]


@pytest.fixture
def example(tmp_path, environment_for, reserved_port):
    @contextmanager
    def serve(provider, program, workers):
        tenants = [{"name": name, "token": name * 4, "usd_a_month": str(ALLOWANCE)} for name in ["acme", *TENANTS]]
        tenants[0]["may_approve"] = True
        (tmp_path / "tenants.json").write_text(json.dumps(tenants))
        environment = environment_for(provider, "anthropic:claude-haiku-5-5")
        environment["TENANTS_FILE"] = str(tmp_path / "tenants.json")
        port = reserved_port
        url = f"http://127.0.0.1:{port}/agents"
        options = {
            "uvicorn": ["--port", port, "--workers", workers, "--no-access-log", *UVICORN_TIMEOUTS],
            "hypercorn": ["--bind", f"127.0.0.1:{port}", "--worker-class", "trio", "--keep-alive", 900],
        }

        def is_ready():
            try:
                return httpx2.get(f"{url}/health").is_success
            except httpx2.TransportError:
                return False

        command = [sys.executable, "-m", program, "examples.tenant_service:app", *options[program]]
        process = {"env": environment, "cwd": Path(__file__).parents[2]}
        with parts.Server(command, port, url, is_ready, signal.SIGTERM, **process) as server:
            try:
                yield server
            finally:
                server.process.terminate()
                server.process.wait(PATIENCE_SECONDS)

    return serve


@pytest.mark.timeout(900)
async def test_two_workers_stream_to_500_clients_and_each_tenant_pays_its_invoice(
    tmp_path, example, gate, anyio_backend
):
    def runs_by_worker(of_acme):
        with closing(sqlite3.connect(tmp_path / "home" / "record.db")) as record:
            statement = "SELECT count(*) FROM runs WHERE (caller = 'acme') = ? GROUP BY process"
            return [count for (count,) in record.execute(statement, (of_acme,))]

    async def until_both_workers_answer(url):
        headers = {"Authorization": "Bearer " + "acme" * 4, "Connection": "close"}
        async with httpx2.AsyncClient(verify=tls, timeout=None) as http:
            client = Client(http, url, headers)

            async def ask():
                await client.post(f"{await client.session(max_usd=0)}/runs", prompt="Sends nothing.")

            while len(runs_by_worker(of_acme=True)) < 2:
                async with anyio.create_task_group() as tasks:
                    for _ in range(8):
                        tasks.start_soon(ask)

    def reply(request):
        tokens = 880 + 3 * TENANTS.index(request.prompt)  # No two invoices are alike.
        return Say(LONG_TEXT, output_tokens=tokens, chunks=20, chunk_seconds=0.02, gate=gate)

    in_mid_reply, left, endings = [], [], Counter()

    async def chat(client, tenant, leaves):
        session, seen = await client.session(), []
        async with client.stream("POST", f"{session}/runs", {"prompt": tenant, "mode": "stream"}) as events:
            while not text_of(seen):
                seen.append(await anext(events))
            if not leaves:
                arrive()
                seen += [event async for event in events]
        if leaves:
            left.append(tenant)
            arrive()
            await all_arrived.wait()
            seen += await client.events(seen[0].data["run_id"], after=seen[-1].id)
        assert (text_of(seen), seen[-1].data["result"]["outcome"]) == (LONG_TEXT, "completed")
        second = (await client.post(f"{session}/runs", prompt=tenant))["result"]
        endings[second["stopped_by"] or second["outcome"]] += 1

    def arrive():
        in_mid_reply.append(time.monotonic())
        if len(in_mid_reply) == len(TENANTS) * CLIENTS_EACH:
            gate.set()
            all_arrived.set()

    all_arrived, tls = anyio.Event(), ssl.create_default_context()
    with SimulatedProvider(reply, keep_bodies=False) as provider, example(provider, "uvicorn", 2) as server:
        await until_both_workers_answer(server.url)
        async with AsyncExitStack() as stack:
            clients = {}
            for tenant in TENANTS:
                http = await stack.enter_async_context(httpx2.AsyncClient(verify=tls, timeout=None))
                clients[tenant] = Client(http, server.url, {"Authorization": f"Bearer {tenant * 4}"})
            began = time.monotonic()
            async with anyio.create_task_group() as tasks:
                for number in range(CLIENTS_EACH):
                    for tenant, client in clients.items():
                        tasks.start_soon(chat, client, tenant, number % 5 == 0)
            seconds = time.monotonic() - began
            spending = {tenant: await client.settled_cost() for tenant, client in clients.items()}

    assert (provider.peak_in_flight, len(left)) == (500, 100)
    invoices = Counter()
    for request in provider.requests:
        invoices[request.prompt] += Decimal(request.microusd).scaleb(-6)
    for tenant in TENANTS:
        assert spending[tenant]["cost"]["cost_usd"] == invoices[tenant]
        assert ALLOWANCE * Decimal("0.95") < invoices[tenant] <= ALLOWANCE
        assert spending[tenant]["allowance"]["closed"] is None
    assert endings.keys() == {"completed", *(f"allowance:month/{tenant}" for tenant in TENANTS)}
    runs = runs_by_worker(of_acme=False)
    assert len(runs) == 2
    print(
        f"\nall streaming after {in_mid_reply[-1] - began:.1f} s, done after {seconds:.1f} s; runs {runs}; "
        f"{endings['completed']} second replies fit; invoices ${min(invoices.values())} to ${max(invoices.values())}"
    )


async def test_the_example_runs_under_hypercorn_on_trio(example, anyio_backend):
    def script(request):
        return request.tool_results[0].text if request.tool_results else Call("find_order", number=7)

    with SimulatedProvider(script) as provider, example(provider, "hypercorn", 1) as server:
        async with httpx2.AsyncClient(timeout=PATIENCE_SECONDS) as http:
            client = Client(http, server.url, {"Authorization": "Bearer " + "acme" * 4})
            run_id, seen = await client.leave_in_mid_reply(await client.session())
            assert text_of(seen + await client.events(run_id, seen[-1].id)) == "Shipped on Tuesday."
            job = "/jobs/" + (await client.post("/jobs", prompts=["Where is order 7?"]))["id"]
            await client.once(job, lambda job: job["state"] == "completed")
            assert (await client.get(f"{job}/items"))["items"][0]["result"]["text"] == "Shipped on Tuesday."
            assert (await client.get("/cost"))["cost"]["cost_usd"] == provider.invoice_usd


async def test_a_restart_in_mid_reply_loses_neither_text_nor_cost(example, gate, anyio_backend):
    with SimulatedProvider(Say(LONG_TEXT, gate=gate)) as provider, example(provider, "uvicorn", 1) as server:
        async with httpx2.AsyncClient(timeout=PATIENCE_SECONDS) as http:
            client, seen = Client(http, server.url, {"Authorization": "Bearer " + "acme" * 4}), []
            body = {"prompt": "Hello.", "mode": "stream"}
            with pytest.raises(httpx2.RemoteProtocolError):
                async with client.stream("POST", f"{await client.session()}/runs", body) as events:
                    async for event in events:
                        seen.append(event)
                        if event.name == "text_delta":
                            server.process.terminate()
            gate.set()
            server.process.wait()
            server.start()
            assert text_of(seen + await client.events(seen[0].data["run_id"], seen[-1].id)) == LONG_TEXT
            assert (await client.get("/cost"))["cost"]["cost_usd"] == provider.invoice_usd
