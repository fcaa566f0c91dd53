"""What crosses a gateway, byte for byte, in front of a scripted server."""

import gc
import gzip
import itertools
import json
import tracemalloc

import anyio
import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import Usage
from orchestrator.gateway import relay
from orchestrator.gateway.bodies.chat import ChatBody
from orchestrator.gateway.paid_call import PaidCall
from orchestrator.gateway.usage_chunk import WithoutUsageChunk
from orchestrator.providers import exchange
from tests.gateway.calling import (
    CHAT,
    PATHS,
    REAL_KEY,
    ask,
    body,
    client_of,
    connected,
    in_front_of,
    message_of,
    raw,
    rest_of,
    until,
)
from tests.providers.loopback import HANG_UP, STALL, chunk, head, response
from tests.providers.wire import DONE, chat_chunk, chat_usage, responses_end, sse, stream

pytestmark = pytest.mark.anyio
WITH_USAGE = {"stream_options": {"include_usage": True}}
USAGE = Usage(input_tokens=10, output_tokens=5)


@pytest.mark.parametrize("protocol", PATHS)
async def test_only_the_credentials_change(protocol, gateway, server):
    pieces = stream(protocol, "Hé", "llo")
    server.scripts = [response(*pieces, x_request_id="req_7", x_ratelimit_left="9", set_cookie="a=b")]
    sent = body(protocol, **(WITH_USAGE if protocol == "openai-chat" else {}), unknown_field=[1, {"a": None}])
    mine = {"anthropic-version": "2026-10-21", "anthropic-beta": "one,two", "x-session": "café".encode()}
    async with client_of(gateway, **{"x-api-key": gateway.api_key, "x-goog-api-key": gateway.api_key}) as client:
        got = await client.post(PATHS[protocol], json=sent, headers=mine)
    [(_, headers, received)] = server.requests
    assert got.content == b"".join(pieces)
    assert (got.headers["x-request-id"], got.headers["x-ratelimit-left"]) == ("req_7", "9")
    assert "set-cookie" not in got.headers
    assert {name: received[name] for name in sent} == sent
    assert [headers[name] for name in mine] == ["2026-10-21", "one,two", "café"]
    assert (gateway.api_key in str(headers), str(headers).count(REAL_KEY)) == (False, 1)
    assert (await gateway.result()).usage == USAGE


async def test_it_reaches_a_provider_over_tls_and_through_a_proxy(url, server, tmp_path, monkeypatch):
    async with in_front_of(url, tmp_path / "home", monkeypatch) as gateway:
        async with connected(gateway, raw(gateway, None, "connection: close", "x-name: café")) as (_, reader):
            assert b'"Hel"' in await rest_of(reader)
        assert ((await gateway.result()).usage, server.requests[-1][1]["x-name"]) == (USAGE, "café")


async def test_a_client_that_did_not_ask_for_usage_never_sees_its_chunk(gateway, server):
    seen = sse(chat_chunk(content='"prompt_tokens"'), chat_chunk("stop"))
    server.scripts = [response(seen, sse(chat_usage()), DONE)]
    assert (await ask(gateway)).content == seen + DONE
    assert server.requests[0][2]["stream_options"] == {"include_usage": True}
    assert (await gateway.result()).usage == USAGE


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 600)), st.sampled_from([b"\n", b"\r\n"]))
def test_the_usage_chunk_is_found_however_the_stream_is_cut(cuts, line_end):
    with_choice = sse(chat_chunk("stop") | {"usage": {"prompt_tokens": 1}})
    before, after = b": keep-alive\n\n" + sse(chat_chunk(content="a")) + with_choice, DONE + b"unfinished"
    whole = (before + b"event: chunk\n" + sse(chat_usage()) + after).replace(b"\n", line_end)
    places, hider = [0, *sorted(cuts), len(whole)], WithoutUsageChunk()
    passed = b"".join(hider.feed(whole[start:end]) for start, end in itertools.pairwise(places))
    assert passed + hider.held == (before + after).replace(b"\n", line_end)


@pytest.mark.parametrize("status", [200, 401])
async def test_the_real_key_never_reaches_the_client(status, gateway, server):
    text, end = stream("openai-chat", f"It is {REAL_KEY}.")
    whole = text + end if status == 200 else json.dumps({"error": {"message": f"Bad key {REAL_KEY}"}}).encode()
    middle = whole.index(REAL_KEY.encode()) + 9
    server.scripts = [[head(status, x_echo=REAL_KEY), chunk(whole[:middle]), 0.01, chunk(whole[middle:]), chunk()]]
    got = await ask(gateway, **WITH_USAGE)
    assert (got.status_code, got.content) == (status, whole.replace(REAL_KEY.encode(), b"[key removed]"))
    assert got.headers["x-echo"] == "[key removed]"


async def test_a_stream_that_is_cut_is_cut_for_the_client_too(gateway, server):
    text, _ = stream("openai-chat", "Hel")
    server.scripts = [[head(), chunk(text), HANG_UP]]
    got = []
    with pytest.raises(httpx2.RemoteProtocolError):
        async with client_of(gateway) as client, client.stream("POST", CHAT, json=body()) as streamed:
            async for piece in streamed.aiter_bytes():
                got.append(piece)
    assert (b"".join(got), len(server.requests)) == (text, 1)
    assert (await gateway.cost()).reason == "billing_evidence_missing"


async def test_a_compressed_reply_arrives_plain(gateway, server):
    whole = b"".join(stream("anthropic", "Hello"))
    server.scripts = [response(gzip.compress(whole), content_encoding="gzip")]
    got = await ask(gateway, "anthropic")
    assert (got.content, "content-encoding" in got.headers, (await gateway.result()).usage) == (whole, False, USAGE)


async def test_a_redirect_is_not_passed_on(server, tmp_path, monkeypatch):
    server.scripts = [response(status=307, location=f"{server.url}/elsewhere")]
    async with in_front_of(server.url, tmp_path / "home", monkeypatch, max_usd=None) as gateway:
        got = await ask(gateway)
    assert (got.status_code, "location" in got.headers) == (502, False)


async def test_a_provider_that_cannot_be_reached_costs_nothing(reserved_port, tmp_path, monkeypatch):
    async with in_front_of(f"http://127.0.0.1:{reserved_port}", tmp_path / "home", monkeypatch) as gateway:
        got = await ask(gateway)
        assert (got.status_code, got.headers["x-should-retry"]) == (502, "true")
        assert ("Can't connect" in message_of(got), (await gateway.cost()).usd, gateway.requests) == (True, 0, 0)


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ({"type": "custom_tool_call", "name": "patch", "input": "x"}, None),
        ({"type": "local_shell_call"}, None),
        ({"type": "apply_patch_call"}, None),
        ({"type": "shell_call", "environment": {"type": "local"}}, None),
        ({"type": "tool_search_call", "execution": "client"}, None),
        ({"type": "shell_call", "environment": {"type": "container_reference"}}, "unpriced_usage"),
        ({"type": "web_search_call"}, "unpriced_usage"),
    ],
)
async def test_a_call_that_the_client_runs_itself_is_plain_output(item, reason, gateway, server):
    server.scripts = [response(sse({"type": "response.output_item.done", "item": item}, responses_end(output=[item])))]
    assert (await ask(gateway, "openai-responses")).status_code == 200
    assert (await gateway.cost()).reason == reason


@pytest.mark.parametrize(
    ("method", "path", "upstream"),
    [
        ("POST", "/anthropic/v1/messages/count_tokens?beta=true", "/v1/messages/count_tokens?beta=true"),
        ("POST", "/openai/v1/responses/input_tokens", "/responses/input_tokens"),
        ("POST", "/gemini/v1beta/models/served:countTokens?key=mine", "/v1beta/models/served:countTokens"),
        ("GET", "/anthropic/v1/models?limit=5", "/v1/models?limit=5"),
        ("GET", "/openai/v1/models/served", "/models/served"),
        ("GET", "/gemini/v1/models", "/v1/models"),
    ],
)
async def test_a_free_call_passes_under_a_spent_ceiling(method, path, upstream, server, tmp_path, monkeypatch):
    server.scripts = [response(b'{"answer": 1}')]
    async with in_front_of(server.url, tmp_path / "home", monkeypatch, max_usd=0) as gateway:
        async with client_of(gateway) as client:
            got = await client.request(method, path, json={"a": 1} if method == "POST" else None)
        assert (got.json(), server.requests[0][0]) == ({"answer": 1}, f"{method} {upstream}")
        assert ((await gateway.result()).outcome, gateway.requests) == ("completed", 0)


def long_reply(megabytes):
    filler = chunk(b": " + b"x" * (2**20 - 4) + b"\n\n")
    return [head(), *[filler] * megabytes, *map(chunk, stream("openai-chat", "Hi")), chunk()]


async def test_a_client_that_stops_reading_is_cut_and_still_metered_in_bounded_memory(gateway, server, monkeypatch):
    monkeypatch.setattr(relay, "MAX_PAUSED_SECONDS", 0.05)
    server.scripts = [long_reply(64)]

    async def is_booked():
        return (await gateway.result()).usage == USAGE

    tracemalloc.start()
    try:
        async with connected(gateway, raw(gateway, body(cap=100_000))) as (_, reader):
            await until(is_booked)
            peak = tracemalloc.get_traced_memory()[1]
            assert b"[DONE]" not in await rest_of(reader)
    finally:
        tracemalloc.stop()
    assert peak < 24 * 2**20


async def test_a_slow_client_gets_the_whole_of_a_long_reply(gateway, server, monkeypatch):
    monkeypatch.setattr(relay, "MAX_BACKLOG_BYTES", 1)
    server.scripts, size = [long_reply(24)], 0
    async with client_of(gateway) as client, client.stream("POST", CHAT, json=body(cap=100_000)) as streamed:
        await anyio.wait_all_tasks_blocked()
        async for piece in streamed.aiter_bytes():
            size += len(piece)
    assert (size // 2**20, piece.endswith(DONE), (await gateway.result()).usage) == (24, True, USAGE)


@pytest.mark.parametrize(
    ("script", "model"),
    [
        (response(*stream("openai-chat", "Hi")), "served"),
        (response(b'{"error": {"message": "No."}}', status=400), "served"),
        (response(b"data: {\n\n"), "served"),
        ([], "unpriced"),
        ([HANG_UP], "served"),
        (None, "served"),
    ],
    ids=["metered", "rejected", "unreadable", "refused", "lost", "unreachable"],
)
async def test_a_request_leaves_memory_with_no_help_from_the_garbage_collector(
    script, model, server, reserved_port, tmp_path, monkeypatch
):
    server.scripts, url = [script], f"http://127.0.0.1:{reserved_port if script is None else server.port}"
    async with in_front_of(url, tmp_path / "home", monkeypatch) as gateway:
        gc.collect()
        gc.disable()
        try:
            await ask(gateway, model=model)
            await gateway.cost()
            assert not any(type(each) in (PaidCall, ChatBody) for each in gc.get_objects())
        finally:
            gc.enable()


async def test_a_silent_provider_is_a_504_that_names_no_setting_of_an_agent(server, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "SILENCE_SECONDS", 0.5)
    server.scripts = [[STALL]]
    async with in_front_of(server.url, tmp_path / "home", monkeypatch, max_usd=None) as gateway:
        got = await ask(gateway)
    assert (got.status_code, "silence_seconds" in message_of(got)) == (504, False)
