"""Tenants send messages through two workers, of which one is killed and restarted."""

import ssl
import time
from contextlib import ExitStack
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path

import anyio
import httpx2

from benchmarks.faults.clients import Client, TenantLog
from benchmarks.faults.provider import IDLE_SECONDS, MODELS, QUIRKS, FaultyScript, prompt_of
from benchmarks.faults.workers import CONVERSATION_USD, Worker, offer_name
from benchmarks.records import empty_record
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

WORKERS = ("worker-1", "worker-2", "worker-1_again")
CLIENTS_EACH, CONVERSATION_MESSAGES = 4, 10
LULL_EVERY = 2_000
SMALL_CONVERSATION_USD = "0.025"
# For each of a tenant's messages. A reply costs about $0.003, and a loss up to $0.13.
TIGHT_USD, ROOMY_USD, ROOMY_LEAST_USD = Decimal("0.002"), Decimal("0.025"), 25


@dataclass(frozen=True)
class Plan:
    """The size and settings of one run. Every fourth tenant has too little money for its messages."""

    tenants: int = 20
    messages: int = 20_000
    fault_share: float = 0.005
    silence_seconds: float | None = 10
    on_loss: str | None = None
    seed: int = 1

    @property
    def messages_each(self):
        return self.messages // self.tenants


class _Pace:
    """Counts the messages, and from that times the kill and the lulls in which connections go idle."""

    def __init__(self, messages):
        self.halfway, self.nearly_over, self.restarted = anyio.Event(), anyio.Event(), anyio.Event()
        self._messages, self._sent, self._quiet_until = messages, 0, 0

    async def before_message(self):
        self._sent += 1
        if self._sent >= self._messages // 2:
            self.halfway.set()
        if self._sent % LULL_EVERY == 0:
            self._quiet_until = time.monotonic() + 2 * IDLE_SECONDS
        if self._sent > self._messages * 0.8:  # A short run must leave some work for the restarted worker.
            self.nearly_over.set()
            await self.restarted.wait()
        await anyio.sleep(max(0, self._quiet_until - time.monotonic()))


async def run_tenants(plan, postgres_url=None):
    """Gives each tenant's log, and the provider's script with its own."""
    tenants = [_tenant(number, plan.messages_each) for number in range(plan.tenants)]
    script = FaultyScript(plan.seed, plan.fault_share, plan.silence_seconds)
    pace, tls = _Pace(plan.messages_each * plan.tenants), ssl.create_default_context()
    connect = partial(httpx2.AsyncClient, verify=tls, trust_env=False)

    async def converse(tenant, starts):
        async with connect() as http:
            client = Client(http, workers, tenant, script)
            for start in starts:
                await client.begin(*_terms(tenant.number + start // CONVERSATION_MESSAGES))
                for number in range(start, min(start + CONVERSATION_MESSAGES, plan.messages_each)):
                    await pace.before_message()
                    await client.say(prompt_of(tenant.number, number))

    async def kill_and_restart():
        await pace.halfway.wait()
        script.victim = workers[0].name
        while not (script.has_caught_victim.is_set() or pace.nearly_over.is_set()):
            await anyio.sleep(0.005)
        workers[0].kill()
        script.killed.set()
        await workers[0].start(WORKERS[2], http)
        pace.restarted.set()

    with ExitStack() as stack:
        home, record = stack.enter_context(empty_record(postgres_url))
        provider = stack.enter_context(SimulatedProvider(script, quirks=QUIRKS, keep_bodies=False))
        for model in MODELS:
            sign_simulated_card(Path(home), resolve_route(model, provider.base_url(model)), provider)
        settings = {"record": record, "on_loss": plan.on_loss, "silence_seconds": plan.silence_seconds}
        settings["limits_usd"] = [str(tenant.limit_usd) for tenant in tenants]
        workers = [stack.enter_context(Worker(home, provider, **settings)) for _ in range(2)]
        async with connect() as http:
            async with anyio.create_task_group() as tasks:
                for worker, name in zip(workers, WORKERS, strict=False):
                    tasks.start_soon(worker.start, name, http)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(kill_and_restart)
                for tenant in tenants:
                    starts = iter(range(0, plan.messages_each, CONVERSATION_MESSAGES))
                    for _ in range(CLIENTS_EACH):
                        tasks.start_soon(converse, tenant, starts)
            for tenant in tenants:
                tenant.spending = await Client(http, workers, tenant, script).call("GET", "/cost")
    return tenants, script


def _tenant(number, messages):
    is_tight = number % 4 == 3
    return TenantLog(number, TIGHT_USD * messages if is_tight else max(ROOMY_LEAST_USD, ROOMY_USD * messages), is_tight)


def _terms(number):
    """A conversation's offer and own ceiling. Half have none, and one in ten has less than it needs."""
    max_usd = None if number % 2 else CONVERSATION_USD if number % 10 else SMALL_CONVERSATION_USD
    return offer_name(MODELS[number // 2 % len(MODELS)], max_usd), max_usd
