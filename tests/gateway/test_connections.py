"""A gateway as an HTTP server: keys, paths, framing and limits."""

import json
import sys
import threading
from contextlib import AsyncExitStack
from types import SimpleNamespace

import anyio
import pytest

from orchestrator.gateway import client, proxy
from orchestrator.gateway.bodies.reading import read_body
from orchestrator.testing import offline
from tests.gateway.calling import CHAT, PATHS, ask, body, client_of, connected, message_of, raw, rest_of
from tests.providers.loopback import chunk, response
from tests.providers.wire import stream

pytestmark = pytest.mark.anyio


async def exchange(gateway, data):
    async with connected(gateway, data) as (_, reader):
        return await rest_of(reader)


@pytest.mark.parametrize("key", ["", "Bearer sk-a-key-of-its-own", "Basic KEY", "Bearer é".encode()])
@pytest.mark.parametrize("path", [CHAT, "/openai/v1/models", "/nowhere"])
async def test_nobody_is_served_without_the_key(key, path, gateway, server):
    async with client_of(gateway, authorization=key) as stranger:
        got = await stranger.request("POST" if path == CHAT else "GET", path, json=body())
    assert (got.status_code, server.requests) == (401, [])


@pytest.mark.parametrize("where", ["x-api-key", "x-goog-api-key", "api-key", "query"])
async def test_the_key_is_taken_from_wherever_a_client_puts_it(where, gateway, server):
    server.scripts = [response(*stream("gemini", "Hi"))]
    headers = {"authorization": ""} if where == "query" else {"authorization": "Bearer other", where: gateway.api_key}
    async with client_of(gateway, **headers) as known:
        got = await known.post(PATHS["gemini"] + f"&key={gateway.api_key}" * (where == "query"), json=body("gemini"))
    assert (got.status_code, gateway.api_key in str(server.requests)) == (200, False)


@pytest.mark.parametrize(
    ("method", "path", "field", "value"),
    [
        ("POST", "/anthropic/v1/messages/batches", "type", "not_found_error"),
        ("POST", "/openai/v1/images/generations", "code", "unknown_path"),
        ("GET", "/openai/v1/responses/resp_1", "code", "unknown_path"),
        ("DELETE", "/openai/v1/models/served", "code", "unknown_path"),
        ("GET", "/openai/v1/models/%2e%2e%2ffiles", "code", "unknown_path"),
        ("GET", CHAT, "code", "unknown_path"),
        ("POST", "/groq/openai/v1/responses", "code", "unknown_path"),
        ("POST", "/gemini/v1beta/cachedContents", "status", "NOT_FOUND"),
        ("POST", "/v1/messages", "type", "not_found_error"),
    ],
)
async def test_any_other_call_is_refused_in_its_protocols_shape(method, path, field, value, gateway, server):
    async with client_of(gateway) as known:
        got = await known.request(method, path, json=body())
    assert (got.status_code, got.json()["error"][field], server.requests) == (404, value, [])


@pytest.mark.parametrize(
    ("path", "upstream"),
    [
        ("/anthropic/messages", "/v1/messages"),
        ("/anthropic/v1/messages?beta=true", "/v1/messages?beta=true"),
        ("/openai-chat/v1/chat/completions/", "/chat/completions"),
        ("/openai/chat/completions", "/chat/completions"),
        ("/gemini/v1/models/served%3AgenerateContent", "/v1/models/served:generateContent"),
    ],
)
async def test_each_spelling_of_a_base_url_leads_to_the_same_call(path, upstream, gateway, server):
    async with client_of(gateway) as known:
        await known.post(path, json=body("gemini" if "gemini" in path else "anthropic", stream=False))
    assert server.requests[0][0] == f"POST {upstream}"


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        (f"{CHAT}?fields=choices", {}, 400),
        (CHAT, {"content-encoding": "gzip"}, 415),
        (CHAT, {"x-orchestrator-tags": "no value"}, 400),
        (CHAT, {"x-vertex-ai-llm-shared-request-type": "priority"}, 400),
        ("/openai/v1/responses", {"connection": "Upgrade", "upgrade": "WebSocket"}, 426),
    ],
)
async def test_what_could_hide_a_cost_is_refused(path, headers, status, gateway, server):
    async with client_of(gateway) as known:
        got = await (
            known.get(path, headers=headers) if status == 426 else known.post(path, json=body(), headers=headers)
        )
    assert (got.status_code, server.requests) == (status, [])


async def test_a_provider_with_no_key_is_named(gateway):
    async with client_of(gateway) as known:
        got = await known.get("/mistral/v1/models")
    assert (got.status_code, "MISTRAL_API_KEY" in message_of(got)) == (403, True)


async def test_a_probe_needs_no_key(gateway):
    assert (await exchange(gateway, b"HEAD /anthropic HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")


async def test_one_connection_takes_many_requests_even_all_at_once(gateway, server):
    refused = raw(gateway, body(), path="/nowhere")
    got = await exchange(gateway, raw(gateway) + refused + raw(gateway) + raw(gateway, None, "connection: close"))
    assert (got.count(b"HTTP/1.1 200"), got.count(b"HTTP/1.1 404"), got.count(b"[DONE]")) == (3, 1, 3)
    assert server.connections == 1


async def test_a_body_may_come_in_chunks_after_a_continue(gateway, server):
    head, _, data = raw(gateway, None, "expect: 100-continue", "connection: close").partition(b"\r\n\r\n")
    head = head.replace(b"content-length: %d" % len(data), b"transfer-encoding: chunked")
    async with connected(gateway, head + b"\r\n\r\n") as (stream, reader):
        assert await reader.receive_until(b"\r\n\r\n", 100) == b"HTTP/1.1 100 Continue"
        await stream.send(chunk(data[:9]) + chunk(data[9:]) + b"0\r\nx-trailer: 1\r\n\r\n")
        assert b"[DONE]" in await rest_of(reader)
    assert "x-trailer" not in server.requests[0][1]


async def test_an_offer_of_http_2_is_declined_and_the_request_is_served(gateway):
    offer = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAA")
    assert b"[DONE]" in await exchange(gateway, raw(gateway, None, *offer))


async def test_an_http_1_0_client_such_as_a_default_nginx_gets_no_chunks(gateway):
    head, _, data = (await exchange(gateway, raw(gateway, version="1.0"))).partition(b"\r\n\r\n")
    assert (b"chunked" in head, data[:6], data[-14:]) == (False, b"data: ", b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("extra", "status"),
    [("content-length: 5", 400), ("transfer-encoding: chunked", 400), ("bad header", 400), (f"x: {'a' * 2**20}", 431)],
    ids=["two lengths", "two framings", "no colon", "huge"],
)
async def test_a_request_whose_framing_is_in_doubt_is_refused(extra, status, gateway, server):
    assert (await exchange(gateway, raw(gateway, None, extra))).startswith(b"HTTP/1.1 %d" % status)
    assert server.requests == []


@pytest.mark.parametrize(("more_bytes", "status"), [(-1024, 200), (1, 431)])
async def test_the_limit_on_headers_counts_their_last_read(more_bytes, status, gateway):
    large = f"cookie: {'a' * (client.MAX_HEAD_BYTES + more_bytes)}"
    assert (await exchange(gateway, raw(gateway, None, large, version="1.0"))).startswith(b"HTTP/1.1 %d" % status)


async def test_a_body_past_the_limit_is_refused_before_it_is_read(gateway):
    head = raw(gateway).partition(b"content-length")[0] + b"content-length: %d\r\n\r\n" % (client.MAX_BODY_BYTES + 1)
    got = await exchange(gateway, head)
    assert (got[:12], "128 MiB" in json.loads(got.partition(b"\r\n\r\n")[2])["error"]["message"]) == (
        b"HTTP/1.1 413",
        True,
    )


async def test_a_client_that_is_still_sending_gets_its_refusal(gateway, monkeypatch):
    monkeypatch.setattr(client, "MAX_BODY_BYTES", 2**20)

    async def endless():
        for _ in range(16):
            yield b" " * 2**20

    async with client_of(gateway) as known:
        assert (await known.post(CHAT, content=endless())).status_code == 413


async def test_the_bodies_under_way_are_bounded_together(gateway, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_BYTES_OF_ALL_BODIES", 3_000)
    whole = raw(gateway, body(prompt="a" * 2_000), "expect: 100-continue", "connection: close")
    async with connected(gateway, whole[:-1]) as (stream, reader):
        await reader.receive_until(b"\r\n\r\n", 100)
        assert (await ask(gateway, prompt="b" * 2_000)).status_code == 503
        await stream.send(whole[-1:])
        await rest_of(reader)
    assert (await ask(gateway, prompt="b" * 2_000)).status_code == 200


@pytest.mark.parametrize("sent_bytes", [0, 20, -1])
async def test_a_client_that_stalls_is_dropped(sent_bytes, gateway, server, monkeypatch):
    monkeypatch.setattr(client, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(client, "STALL_SECONDS", 0.05)
    assert (await exchange(gateway, raw(gateway)[:sent_bytes]), server.requests) == (b"", [])


@pytest.mark.parametrize("framing", ["transfer-encoding: chunked", f"content-length: {client.MAX_BODY_BYTES}"])
async def test_a_body_that_has_yet_to_come_takes_no_room(framing, gateway, server):
    server.scripts = [response(*stream("openai-chat", "Hi"))]
    fields = [f"POST {CHAT} HTTP/1.1", f"authorization: Bearer {gateway.api_key}", "expect: 100-continue", framing]
    async with AsyncExitStack() as stack:
        for _ in range(10):
            _, reader = await stack.enter_async_context(connected(gateway, "\r\n".join([*fields, "", ""]).encode()))
            assert await reader.receive_until(b"\r\n\r\n", 1_000) == b"HTTP/1.1 100 Continue"
        assert (await ask(gateway)).status_code == 200


async def test_others_are_served_while_a_large_body_is_read(gateway, server, monkeypatch):
    server.scripts, has_begun, may_end = [response(*stream("openai-chat", "Hi"))], threading.Event(), threading.Event()

    def read_slowly(call, data):
        if len(data) > 2**20:
            has_begun.set()
            assert may_end.wait(5)
        return read_body(call, data)

    async def ask_at_length():
        assert (await ask(gateway, prompt="a" * 2**20)).status_code == 200

    monkeypatch.setattr(proxy, "read_body", read_slowly)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask_at_length)
        await anyio.to_thread.run_sync(has_begun.wait)
        assert (await ask(gateway)).status_code == 200
        may_end.set()


CROWDED = """
import anyio, resource, sys
from orchestrator import Orchestrator

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
    async with Orchestrator(home=sys.argv[1]) as orch, orch.gateway(max_usd=100) as gateway:
        print(f"{gateway.url} {gateway.api_key}", end="", flush=True)
        await anyio.to_thread.run_sync(sys.stdin.read)

anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.usefixtures("gateway")  # For its cards and its variables.
async def test_more_clients_than_descriptors_take_turns(server, tmp_path, anyio_backend_name):
    server.scripts = [response(*stream("openai-chat", "Hi"))]
    command = [sys.executable, "-c", CROWDED, tmp_path / "home", anyio_backend_name]
    async with await anyio.open_process(command) as process, AsyncExitStack() as stack:
        url, api_key = (await process.stdout.receive()).decode().split()
        gateway = SimpleNamespace(url=url, api_key=api_key)
        connections = [await stack.enter_async_context(connected(gateway)) for _ in range(100)]
        for connection, _ in connections:
            await connection.send(raw(gateway))
        assert {await reader.receive_exactly(12) for _, reader in connections} == {b"HTTP/1.1 200"}


async def test_a_long_pipeline_lets_other_tasks_run():
    refusals, seen = [], set()
    async with offline("Hi.") as orch, orch.gateway(on_refusal=refusals.append) as gateway:
        async with connected(gateway, b"GET / HTTP/1.1\r\n\r\n" * 50):
            while len(refusals) < 50:
                seen.add(len(refusals))
                await anyio.lowlevel.checkpoint()
        assert seen - {0}
