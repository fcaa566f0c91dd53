"""`orchestrator gateway`, as real processes."""

import json
import os
import signal
import socket
import subprocess
import threading
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import anyio
import httpx2
import pytest

from orchestrator import Orchestrator
from orchestrator.home import find_home
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Say, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card
from tests.admin.scraping import samples
from tests.cli.process import COMMAND, command, data, read_until, started
from tests.gateway.calling import BY_OUTPUT, CHAT, body, client_of, until
from tests.parts import postgres_server

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("midday")]

MODEL, TOKEN = "openai-chat:served", "the-token-of-the-operator"
HOLD = Decimal("0.05")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@dataclass
class Service:
    process: subprocess.Popen
    url: str
    api_key: str

    @property
    def workers(self):
        return set(map(int, Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()))

    async def ask(self, **fields):
        """Its status, on a connection of its own. None if that broke."""
        with suppress(httpx2.TransportError):
            async with client_of(self) as client:
                return (await client.post(CHAT, json=body(**fields))).status_code

    async def metrics(self):
        async with client_of(SimpleNamespace(url=self.url, api_key=TOKEN)) as client:
            return samples((await client.get("/metrics")).text)

    async def ended(self):
        return await anyio.to_thread.run_sync(self.process.wait)

    async def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", urlsplit(self.url).port)) != 0


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.fixture
async def world(monkeypatch, tmp_path):
    """A provider whose replies to the prompt "Wait." wait for `gate`, and which bills 3,000 of 5,000 tokens."""
    gate = threading.Event()

    def script(request):
        return Say("Hello there.", output_tokens=3_000, gate=gate if request.prompt == "Wait." else None)

    @asynccontextmanager
    async def operating(location, max_usd="1"):
        monkeypatch.setenv("ORCHESTRATOR_RECORD", location)
        async with Orchestrator() as orch:
            acme = await orch.allowance("acme", max_usd=9, parent=await orch.allowance("org", max_usd=max_usd))
            world.api_key = (await orch.api_keys.create("app", allowance=acme)).api_key
            yield orch, await orch.allowance("org")

    @asynccontextmanager
    async def gateway(*words):
        with (
            open(tmp_path / "log", "a") as log,
            started("gateway", "--port", "0", "--output-format", "json", *words, stderr=log) as process,
        ):
            service = Service(process, json.loads(process.stdout.readline())["url"], world.api_key)
            try:
                yield service
            finally:
                gate.set()
                process.terminate()
                await service.ended()

    with SimulatedProvider(script, prices=BY_OUTPUT) as provider:
        for name, value in (provider.environment() | {"ORCHESTRATOR_SERVER_TOKEN": TOKEN}).items():
            monkeypatch.setenv(name, value)
        sign_simulated_card(find_home(), resolve_route(MODEL), provider)
        world = SimpleNamespace(provider=provider, gate=gate, operating=operating, gateway=gateway)
        yield world
    said = (tmp_path / "log").read_text()
    assert not any(text in said for text in ("Traceback", "crashed", TOKEN, world.api_key)), said


@asynccontextmanager
async def in_flight(world, service, count):
    """Gives the list that will have their statuses."""
    statuses, before = [], len(world.provider.requests)

    async def ask():
        statuses.append(await service.ask(prompt="Wait."))

    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(ask)
        try:
            await world.provider.await_requests(before + count)
            yield statuses
        finally:
            world.gate.set()


@pytest.mark.slow
async def test_many_clients_of_several_workers_and_gateways_spend_an_allowance_exactly(world, record):
    statuses = Counter()

    async def use(service):
        while (status := await service.ask()) == 200:
            statuses[status] += 1
        statuses[status] += 1

    async with (
        world.operating(record.location, "2") as (_, org),
        world.gateway("--workers", "2") as first,
        world.gateway() as second,
    ):
        assert first.url.startswith("http://127.0.0.1:")
        async with anyio.create_task_group() as tasks:
            for service in (first, first, second) * 16:
                tasks.start_soon(use, service)
        invoice = world.provider.invoice_usd
        assert statuses == {200: len(world.provider.requests), 402: 48}
        assert Decimal("1.99") < (await org.cost()).usd == invoice <= 2

        others = await second.metrics()
        for worker in first.workers:  # With one stopped, it is the other that answers.
            os.kill(worker, signal.SIGSTOP)
            try:
                found = await first.metrics()
            finally:
                os.kill(worker, signal.SIGCONT)
            for series, total in [(("known_spend_usd_total", MODEL), invoice), (("refusals_total", "max_usd"), 48)]:
                assert found[series] + others.get(series, 0) == total
            assert found["allowance_known_spend_usd", "org"] == invoice


@pytest.mark.slow
async def test_killed_workers_are_replaced_and_their_requests_count_at_their_bounds(world, record):
    async with world.operating(record.location) as (_, org), world.gateway("--workers", "2") as service:
        assert await service.ask() == 200
        spent, killed = world.provider.invoice_usd, service.workers

        async def all_show():
            return (await service.metrics())["requests_in_flight",] == 6

        async with in_flight(world, service, 6) as statuses:
            await until(all_show)
            for worker in killed:
                os.kill(worker, signal.SIGKILL)

            async def are_replaced():
                return len(service.workers - killed) == 2

            await until(are_replaced)
        assert statuses == [None] * 6
        found = await service.metrics()
        assert (found["requests_total", "lost", MODEL], found["requests_total", "metered", MODEL]) == (6, 1)
        assert (found["unknown_spend_bound_usd_total", MODEL], found["known_spend_usd_total", MODEL]) == (
            6 * HOLD,
            spent,
        )
        assert (found["worker_restarts_total",], found["requests_in_flight",]) == (2, 0)
        cost = await org.cost()
        assert (cost.reason, cost.upper_bound_usd) == ("billing_evidence_missing", spent + 6 * HOLD)
        assert await service.ask() == 200


@pytest.mark.slow
@pytest.mark.parametrize("how", ["alone", "supervisor", "every process", "killed supervisor"])
async def test_stopping_frees_the_port_finishes_replies_and_leaves_no_process(world, tmp_path, how):
    async with (
        world.operating(str(tmp_path / "record.db")) as (_, org),
        world.gateway("--workers", "1" if how == "alone" else "2") as service,
    ):
        workers = service.workers
        async with in_flight(world, service, 4) as statuses:
            service.process.send_signal(signal.SIGKILL if how == "killed supervisor" else signal.SIGTERM)
            await until(service.refuses_connections)
            for worker in workers if how == "every process" else ():  # As systemd does.
                with suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGTERM)

        async def none_is_left():
            return not any(map(is_running, workers))

        assert await service.ended() == (-signal.SIGKILL if how == "killed supervisor" else 0)
        await until(none_is_left)
        assert (statuses, (await org.cost()).usd) == ([200] * 4, world.provider.invoice_usd)


@pytest.mark.slow
@pytest.mark.parametrize("words", [(), ("--drain-seconds", "0")])
async def test_a_second_signal_or_the_drain_time_cuts_what_is_in_flight(world, tmp_path, words):
    async with (
        world.operating(str(tmp_path / "record.db")) as (_, org),
        world.gateway("--workers", "2", *words) as service,
    ):
        async with in_flight(world, service, 2) as statuses:
            service.process.terminate()
            if not words:
                await until(service.refuses_connections)
                service.process.send_signal(signal.SIGINT)
            assert await service.ended() == 0
        assert set(statuses) <= {None, 502}  # By whether the provider's reply had begun.
        assert (await org.cost()).upper_bound_usd == 2 * HOLD


@pytest.mark.slow
async def test_a_revocation_reaches_kept_connections_and_flags_reach_workers(world, record):
    async with (
        world.operating(record.location) as _,
        world.gateway("--workers", "2", "--max-output-tokens", "4321") as service,
        client_of(service) as client,
    ):
        statuses = []

        async def ask():
            statuses.append((await client.post(CHAT, json=body(cap=None))).status_code)

        for _ in range(2):
            async with anyio.create_task_group() as tasks:
                for _ in range(8):
                    tasks.start_soon(ask)
            assert data("api-keys", "revoke", "app")["state"] == "revoked"
        assert statuses == [200] * 8 + [401] * 8
        assert [request.max_output_tokens for request in world.provider.requests] == [4_321] * 8


@pytest.mark.slow
async def test_it_recovers_after_its_database_was_down(world):
    async def all_are_served():
        return [await service.ask(cap=300) for _ in range(4)] == [200] * 4

    async def is_unhealthy():
        async with client_of(service) as client:
            return (await client.get("/health")).status_code == 503

    async def is_booked():
        return (await org.cost()).usd == world.provider.invoice_usd

    with postgres_server() as server:
        async with world.operating(server.url) as (_, org), world.gateway("--workers", "2") as service:
            workers = service.workers
            async with in_flight(world, service, 2) as statuses:
                server.stop()
                await until(is_unhealthy)
                assert await service.ask() == 503
                assert (await service.metrics())["record_up",] == 0
            assert statuses == [200] * 2
            server.start()
            await until(all_are_served)
            await until(is_booked)
            assert service.workers == workers


async def test_mistakes_are_reported_once_before_anything_is_served(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, said in [
            (["--workers", "0"], "from 1 to 64"),
            (["--workers", "2", "--port", str(taken.getsockname()[1])], "Choose another --host or --port"),
            (["--workers", "2", "--port", "0", "--wait-seconds", "0"], "must be above zero"),
        ]:
            assert command("gateway", *words, code=2).stderr.count(said) == 1
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://localhost:{(port := taken.getsockname()[1])}/openai/v1")
        assert "OPENAI_BASE_URL leads to this gateway" in command("gateway", "--port", str(port), code=2).stderr


@pytest.mark.slow
async def test_a_worker_serves_its_metrics_to_the_operator(world, tmp_path):
    async with world.operating(str(tmp_path / "record.db")):
        command("jobs", "submit", "--model", MODEL, "--max-usd", "1", "Hello.")
    (tmp_path / "log").touch()
    with started("worker", "--metrics-port", "0", program=COMMAND) as process:
        url = read_until(process.stderr, "Metrics are at")[-1].split()[3].removesuffix("/metrics,")
        worker = Service(process, url, world.api_key)

        async def is_done():
            found = await worker.metrics()
            return found.get(("requests_total", "metered", MODEL)) == 1 and found["job_items", "running"] == 0

        await until(is_done)
        async with client_of(worker) as client:
            assert (await client.get("/metrics")).status_code == 401
        assert await worker.ask() == 404
        process.terminate()
        assert await worker.ended() == 0
