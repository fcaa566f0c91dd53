"""The gateway's service in this process: whom it lets in, and what a record's trouble does."""

import gc
import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import anyio
import anyio.to_thread
import pytest

from orchestrator import Orchestrator
from orchestrator.admin.gateway_service import GatewayService
from orchestrator.admin.tokens import Token
from orchestrator.gateway import key_check
from orchestrator.gateway.paid_call import PaidCall
from orchestrator.record import api_keys
from orchestrator.redaction import new_gateway_key
from orchestrator.testing import Say, offline
from tests.admin.scraping import samples
from tests.gateway.calling import BY_OUTPUT, CHAT, PATHS, body, client_of, message_of, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("midday")]

TOKEN = "the-token-of-the-operator"
REVOKED = (401, "revoked_api_key")


@dataclass
class Served:
    orch: Orchestrator

    client: object

    async def key(self, name="app", allowance="acme", **options):
        return (await self.orch.api_keys.create(name, allowance=allowance, **options)).api_key

    async def ask(self, key, protocol="openai-chat", **fields):
        headers = {"authorization": f"Bearer {key}".strip()}
        return await self.client.post(PATHS[protocol], json=body(protocol, **fields), headers=headers)

    async def outcome(self, key, protocol="openai-chat", **fields):
        return outcome_of(await self.ask(key, protocol, **fields))

    async def get(self, path, key=""):
        return await self.client.get(path, headers={"authorization": f"Bearer {key}".strip()})


def outcome_of(response):
    return response.status_code, response.headers.get("x-orchestrator-reason")


@asynccontextmanager
async def served(script="Hello.", max_usd="1", **options):
    async with offline(script, prices=BY_OUTPUT, **options) as orch, anyio.create_task_group() as tasks:
        await orch.allowance("acme", max_usd=max_usd, parent=await orch.allowance("org", max_usd=5))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            tasks.start_soon(GatewayService(orch.engine, Token(TOKEN)).serve, listener)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with client_of(SimpleNamespace(url=url, api_key="none")) as client:
                yield Served(orch, client)
            await orch.drain()


@pytest.fixture
def forgetful(monkeypatch):
    """Each request reads its key, so that no test waits for one to go stale."""
    monkeypatch.setattr(key_check, "FRESH_SECONDS", -1)


@pytest.fixture
def reads(monkeypatch):
    """The digests of each read of the keys."""
    made, read = [], api_keys.with_digests

    def noting(sql, trust, digests):
        made.append(digests)
        return read(sql, trust, digests)

    monkeypatch.setattr(api_keys, "with_digests", noting)
    return made


async def test_only_a_key_is_served_and_it_works_at_once(record):
    async with served(record=record.location) as service:
        for wrong in ("", "sk-something", new_gateway_key(), TOKEN):
            response = await service.ask(wrong)
            assert outcome_of(response) == (401, "bad_api_key")
            assert "api-keys create" in message_of(response) and not (wrong and wrong in response.text)
            assert (await service.get("/openai/v1/models", wrong)).status_code == 401
        assert await service.outcome(await service.key()) == (200, None)
        orch = service.orch
        assert len(orch.provider.requests) == 1
        for key in ("acme", "org"):
            assert (await (await orch.allowance(key)).cost()).usd == orch.provider.invoice_usd


async def test_a_key_is_held_to_its_models_and_its_date():
    now = [1_900_000_000]
    async with served(clock=lambda: now[0]) as service:
        key = await service.key(models="openai:ser*", until="1h")
        outcomes = [await service.outcome(key, protocol) for protocol in PATHS]
        assert outcomes == [(403, "model_not_allowed"), (200, None), (200, None), (403, "model_not_allowed")]
        now[0] += 3_600
        assert await service.outcome(key) == (200, None)
        now[0] += 1
        assert await service.outcome(key) == (401, "expired_api_key")
        assert [each.state for each in await service.orch.api_keys.list()] == ["expired"]


@pytest.mark.slow
async def test_revoking_stops_spending_at_once_even_for_a_request_that_waits(record):
    gate, outcomes = threading.Event(), []

    async def ask():
        outcomes.append(await service.outcome(key))

    async def is_waiting():
        return service.orch.engine.requests_waiting == 1 and service.orch.provider.in_flight == 1

    async def one_has_ended():
        return bool(outcomes)

    async def listing_is_refused():
        return outcome_of(await service.get("/openai/v1/models", key)) == (401, "revoked_api_key")

    async with served(Say("Hello.", gate=gate), "0.06", record=record.location) as service:
        key = await service.key()
        async with anyio.create_task_group() as tasks:
            try:
                tasks.start_soon(ask)
                tasks.start_soon(ask)
                await until(is_waiting)
                await service.orch.api_keys.revoke("app")
                await until(one_has_ended)
            finally:
                gate.set()
        assert [*outcomes, await service.outcome(key)] == [REVOKED, (200, None), REVOKED]
        await until(listing_is_refused)
        assert len(service.orch.provider.requests) == 1


async def test_whoever_can_only_write_the_record_can_make_no_key_spend(record, forgetful):
    async with served(record=record.location) as service:
        mine, theirs = await service.key(models="anthropic"), await service.key("other", "org")
        [row], [other] = (record.sql("SELECT * FROM api_keys WHERE name = ?", name) for name in ("app", "other"))
        digest, name, content, seal = row
        minted = new_gateway_key()
        for key, forged in [
            (mine, (digest, name, content.replace(b'"anthropic:*"', b""), seal)),
            (mine, (digest, *other[1:])),
            (mine, (digest, "hidden-from-revoke", content, seal)),
            (minted, (api_keys.digest_of(minted), *other[1:])),
        ]:
            record.sql("DELETE FROM api_keys")
            record.sql("INSERT INTO api_keys VALUES (?, ?, ?, ?)", *forged)
            assert await service.outcome(key) == (401, "unverified_api_key")
            assert [each.state for each in await service.orch.api_keys.list()] == ["unverified"]
        await service.orch.api_keys.revoke("other")
        assert await service.orch.api_keys.list() == []

        record.sql("INSERT INTO api_keys VALUES (?, ?, ?, ?)", *other)
        await service.orch.api_keys.revoke("other")
        record.sql("UPDATE api_keys SET body = ?, seal = ?", *other[2:])
        assert await service.outcome(theirs) == REVOKED
        assert service.orch.provider.requests == []


async def test_a_good_key_is_read_once_and_wrong_ones_share_reads_and_are_forgotten(reads, monkeypatch):
    monkeypatch.setattr(key_check, "FRESH_SECONDS", 3_600)
    async with served() as service:
        engine, key, refused = service.orch.engine, await service.key(), []
        assert [await service.outcome(key) for _ in range(5)] == [(200, None)] * 5
        assert len(reads) == 1

        async def guess():
            with pytest.raises(key_check.Refusal):
                await check.authenticate(new_gateway_key())
            refused.append(True)

        check = key_check.KeyCheck(engine.record, engine.adapters.trust, engine.clock.now_ms)
        async with anyio.create_task_group() as running:
            async with anyio.create_task_group() as flood:
                for _ in range(1_000):
                    flood.start_soon(guess)
                await anyio.wait_all_tasks_blocked()
                running.start_soon(check.run)
                assert (await check.authenticate(key)).tree == "allowance:org"
            running.cancel_scope.cancel()
        assert (len(refused), len(vars(check)["_known"])) == (1_000, 1)
        assert len(reads) <= 3


@contextmanager
def failing(record):
    record.sql("ALTER TABLE api_keys RENAME TO away")
    yield
    record.sql("ALTER TABLE away RENAME TO api_keys")


async def test_nobody_is_let_in_while_the_record_fails_or_stalls(record, forgetful, monkeypatch):
    async def assert_closed():
        for response in (await service.ask(key), await service.get("/health")):
            assert (*outcome_of(response), response.headers["retry-after"]) == (503, "record_failed", "2")
            assert "record.db" not in response.text and "postgres" not in response.text

    async def assert_open():
        assert await service.outcome(key) == (200, None)
        assert (await service.get("/health")).json() == {"status": "ok"}

    async with served(record=record.location) as service:
        key = await service.key()
        await assert_open()
        with failing(record):
            await assert_closed()
        await assert_open()

        began, answers = threading.Event(), threading.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(service.orch.engine.record.read, lambda sql: (began.set(), answers.wait(50)))
            await anyio.to_thread.run_sync(began.wait)
            with monkeypatch.context() as patch:
                patch.setattr(key_check, "READ_SECONDS", 0.01)
                await assert_closed()
            answers.set()
        await assert_open()

        record.break_locks()
        await assert_open()
        assert (await (await service.orch.allowance("org")).cost()).usd == service.orch.provider.invoice_usd


async def test_only_the_operator_sees_metrics_and_no_label_is_a_clients_text():
    async with served(max_usd="0") as service:
        key = await service.key()
        assert await service.outcome(key) == (402, "max_usd")
        await service.client.post(f"{CHAT}/clients-own-words", headers={"authorization": f"Bearer {key}"})
        assert [(await service.get("/metrics", given)).status_code for given in ("", key)] == [401, 401]
        page = (await service.get("/metrics", TOKEN)).text
    refusals = {key[1]: count for key, count in samples(page).items() if key[0] == "refusals_total"}
    assert refusals == {"max_usd": 1, "unknown_path": 1, "unauthenticated": 2}
    assert "clients-own-words" not in page


async def test_a_refused_request_leaves_memory_with_no_help_from_the_garbage_collector():
    async with served(max_usd="0") as service:
        key = await service.key()
        gc.collect()
        gc.disable()
        try:
            assert await service.outcome(key) == (402, "max_usd")
            await service.get("/health")
            assert not any(type(each) is PaidCall for each in gc.get_objects())
        finally:
            gc.enable()
