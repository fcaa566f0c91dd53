"""Workers on real sockets, under hypercorn on the test's own event loop, and a client that speaks to them."""

import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

import anyio
import httpx2
import hypercorn.asyncio
import hypercorn.trio
import trio
from hypercorn.config import Config
from starlette.applications import Starlette
from starlette.routing import Mount

from orchestrator import Agent
from orchestrator.server import Caller, Service
from orchestrator.testing import OfflineOrchestrator, SimulatedProvider

MODEL = "anthropic:claude-sonnet-4-5"
AGENT = Agent(MODEL, max_output_tokens=1_000)
LONG_TEXT = " ".join(f"word{number}" for number in range(60))
# For every wait that a passing test never reaches the end of.
PATIENCE_SECONDS = 240


def by_header(request):
    name = request.headers.get("x-caller")
    return name and Caller(name, may_approve=name != "guest")


def exact(text):
    return json.loads(text, parse_float=Decimal)


@dataclass(frozen=True)
class Sse:
    id: str
    name: str
    data: dict


async def events_of(response):
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield Sse(fields["id"], fields["event"], exact(fields["data"]))
            fields = {}


def text_of(events):
    return "".join(event.data["text"] for event in events if event.name == "text_delta")


class Client:
    def __init__(self, http, url, headers, service=None, stop=None):
        self.http, self.url, self.headers, self.service, self.stop = http, url, headers, service, stop

    def calling_as(self, name):
        return Client(self.http, self.url, {"x-caller": name}, self.service, self.stop)

    async def send(self, method, path, body=None, headers=None, **options):
        headers = self.headers | (headers or {})
        return await self.http.request(method, self.url + path, json=body, headers=headers, **options)

    async def get(self, path):
        response = await self.send("GET", path)
        assert response.status_code == 200, response.text
        return exact(response.text)

    async def post(self, path, **body):
        response = await self.send("POST", path, body)
        assert response.is_success, response.text
        return exact(response.text)

    async def refusal(self, method, path, body=None, **options):
        response = await self.send(method, path, body, **options)
        return response.status_code, response.json()["error"]["code"]

    async def session(self, **body):
        """The path of a new session."""
        return "/sessions/" + (await self.post("/sessions", **body))["id"]

    @asynccontextmanager
    async def stream(self, method, path, body=None, after=None):
        headers = self.headers | ({"Last-Event-ID": after} if after else {})
        async with self.http.stream(method, self.url + path, json=body, headers=headers) as response:
            assert response.status_code == 200, await response.aread()
            events = events_of(response)
            try:
                yield events
            finally:
                await events.aclose()

    async def events(self, run_id, after=None):
        async with self.stream("GET", f"/runs/{run_id}/events", after=after) as events:
            return [event async for event in events]

    async def leave_in_mid_reply(self, session, prompt="Hello.", **body):
        """The run's id, and the events up to its first text."""
        seen = []
        async with self.stream("POST", f"{session}/runs", {"prompt": prompt, "mode": "stream", **body}) as events:
            while not text_of(seen):
                seen.append(await anext(events))
        return seen[0].data["run_id"], seen

    async def once(self, path, is_wanted):
        """For what no event announces."""
        with anyio.fail_after(PATIENCE_SECONDS):
            while not is_wanted(found := await self.get(path)):
                await anyio.sleep(0.02)
        return found

    def set_limits(self, **limits):
        """From now on, for a limit too tight to set the test up under."""
        policy = self.service.policy
        self.service.policy = replace(policy, limits=replace(policy.limits, **limits))

    async def settled_cost(self):
        return await self.once("/cost", lambda spending: spending["cost"]["cost_reason"] != "usage_pending")


@asynccontextmanager
async def hosted(app):
    """The app's URL, and a function that shuts its server down."""
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config = Config.from_mapping(bind=[f"fd://{listener.detach()}"], errorlog=None, graceful_timeout=0.2)
    config.keep_alive_timeout = config.startup_timeout = config.shutdown_timeout = PATIENCE_SECONDS
    serve = hypercorn.trio.serve if trio.lowlevel.in_trio_run() else hypercorn.asyncio.serve
    stopping, stopped, failure = anyio.Event(), anyio.Event(), None

    async def run():
        await serve(app, config, shutdown_trigger=stopping.wait)
        stopped.set()

    async def stop():
        stopping.set()
        await stopped.wait()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        try:
            yield url, stop
        except Exception as error:  # Reported unwrapped, once the server has stopped.
            failure = error
        stopping.set()
    if failure:
        raise failure


@asynccontextmanager
async def workers(home, script, count=1, agents=None, orchestrator=None, authenticate=by_header, **options):
    """The provider, then a client of each worker. They share one record, and each is mounted at /agents."""
    async with AsyncExitStack() as stack:
        provider = stack.enter_context(SimulatedProvider(script))
        make = partial(OfflineOrchestrator, provider, home, **{"drain_seconds": 60} | (orchestrator or {}))
        hosts = []
        for _ in range(count):
            service = Service(agents or {"chat": AGENT}, authenticate=authenticate, orchestrator=make(), **options)
            host = Starlette(routes=[Mount("/agents", service)], lifespan=service.lifespan)
            hosts.append((service, *await stack.enter_async_context(hosted(host))))
        http = await stack.enter_async_context(httpx2.AsyncClient(timeout=PATIENCE_SECONDS))
        clients = [Client(http, f"{url}/agents", {"x-caller": "ada"}, service, stop) for service, url, stop in hosts]
        for client in clients:
            await client.get("/health")
        yield provider, *clients
