"""A little of each thing that the record has stored since format 2. `write.py` runs it."""

import socket
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import httpx2

from orchestrator import Agent, Orchestrator, Suspend, WebSearch, delegate, tool
from orchestrator.admin.gateway_service import GatewayService
from orchestrator.server import Service
from orchestrator.testing import Call, Cut, Page, Say, pdf
from tests.server.serving import by_header, hosted
from tests.test_cancellation import cancel_in_mid_stream, settled_cost

MODEL = "anthropic:claude-sonnet-4-5"
BILLED = {"input_tokens": 1_000, "output_tokens": 100, "cache_read_tokens": 0, "cache_write_tokens": 0}
CONTRACT = pdf("Pay within 30 days.")
_gate = threading.Event()


@tool(idempotent=True)
def wait_for_payment(order: int) -> str:
    """Wait for an order's payment."""
    raise Suspend(key=f"paid-{order}")


@dataclass
class Label:
    label: str


def _agent(name, **options):
    return Agent(MODEL, name=name, max_output_tokens=1_000, **options)


simple = _agent("simple")
clerk = _agent("clerk", tools=[wait_for_payment])
lead = _agent("lead", tools=[delegate(agents={"clerk": clerk})])
searcher = _agent("searcher", tools=[WebSearch(max_uses=1)])
labeller = _agent("labeller", output=Label)
WORKING = {"clerk": clerk, "labeller": labeller}


def step_for(request):
    """None for a request that is not one of these."""
    verb, _, rest = request.prompt.partition(" ")
    if request.tool_results:
        return None
    if verb == "Collect":
        return Say("", calls=[Call("wait_for_payment", order=int(rest))], **BILLED)
    if verb == "Delegate":
        return Say("", calls=[Call("delegate", tasks=[{"agent": "clerk", "prompt": f"Collect {rest}"}])], **BILLED)
    if verb == "Search":
        return Say("Twice a day.", searches={rest: [Page("https://example.com/tides", "Tides", "Twice.")]}, **BILLED)
    if verb == "Label":
        return Say('{"label": "late"}', **BILLED)
    if verb == "Ramble":
        return Say("A long answer.", gate=_gate, **BILLED)
    return Cut("Half", **BILLED) if verb == "Drop" else None


def chat_post(text, message_id):
    return {"id": "help", "messages": [{"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}]}]}


@asynccontextmanager
async def served(orch):
    """A client of the HTTP service, as the caller ada."""
    service = Service({"simple": simple}, authenticate=by_header, orchestrator=orch, run_jobs=False)
    options = {"headers": {"x-caller": "ada"}, "trust_env": False, "timeout": 240}
    async with hosted(service) as (url, _), httpx2.AsyncClient(base_url=url, **options) as client:
        yield client


async def ask_gateway(orch, api_key):
    body = {"model": MODEL.partition(":")[2], "max_tokens": 1_000, "messages": [{"role": "user", "content": "Hi."}]}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/anthropic/v1/messages"
        async with anyio.create_task_group() as tasks, httpx2.AsyncClient(trust_env=False, timeout=240) as client:
            tasks.start_soon(GatewayService(orch.engine, None).serve, listener)
            response = await client.post(url, json=body, headers={"x-api-key": api_key})
            tasks.cancel_scope.cancel()
    return response


async def fill(home):
    async with Orchestrator(home=home) as orch:
        org = await orch.allowance("org", max_usd="100", period=None)
        team = await orch.allowance("team", max_usd="50", period=None, parent=org)
        await _sessions(orch, team)
        await _jobs(orch)
        api_key = (await orch.api_keys.create("app", allowance=team, models=["anthropic"])).api_key
        (home / "api-key.txt").write_text(api_key)
        (await ask_gateway(orch, api_key)).raise_for_status()
        await orch.api_keys.create("old", allowance=team)
        await orch.api_keys.revoke("old")
    async with served(Orchestrator(home=home)) as client:
        (await client.post("/chat", json=chat_post("Hello.", "m1"))).raise_for_status()


async def _sessions(orch, team):
    history = [{"role": "user", "content": "Earlier."}, {"role": "assistant", "content": "Indeed."}]
    reader = await orch.start(simple, allowance=team, tags={"feature": "größe"}, history=history, key="reader")
    await reader.run("Read it.", documents=[CONTRACT])
    await (await orch.start(simple, allowance=team, key="counted")).run("Drop it.")
    await (await orch.start(searcher, max_usd="5", key="searched")).run("Search tides")
    await (await orch.start(lead, max_usd="1", key="delegated")).run("Delegate 1")
    await orch.deliver("paid-2", "Paid early.")

    left = await orch.start(simple, max_usd="1", key="set-aside")
    await cancel_in_mid_stream(left, "Ramble on.")
    _gate.set()
    await settled_cost(left)

    erased = await orch.start(simple, max_usd="1", key="erased")
    await erased.run("A secret.")
    await orch.erase(erased.id)


async def _jobs(orch):
    items = {f"row-{number}": f"Label {number}" for number in range(4)}
    await orch.jobs.submit(labeller, items=items, key="sampled", max_usd="1", sample=2, priority=5)
    short = await orch.jobs.submit(clerk, items={"order": "Collect 3"}, key="topped-up", max_usd="0.001")
    await orch.jobs.work(agents=WORKING, until_idle=True, on_stop=lambda job: None)
    await orch.jobs.top_up(short.job_id, max_usd="1")
    await orch.jobs.work(agents=WORKING, until_idle=True)
