import itertools
import json
import os
import resource
import socket

import anyio
import pytest

from actors.dispatch.endings import Lost, Metered, NeverSent, Rejected
from actors.errors import UsageError
from actors.usage import Usage
from orchestrator.providers import connections, exchange
from orchestrator.providers.routes import key_variables
from orchestrator.settings import ModelSettings
from tests.providers.loopback import HANG_UP, STALL, certificate, chunk, head, response
from tests.providers.wire import MODELS, Watcher, stream

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]
TEXT, END = stream("openai-chat", "Hel", "lo")
WHOLE = response(TEXT, END)


def error(status, message):
    return response(json.dumps({"error": {"message": message}}).encode(), status=status, retry_after=3)


@pytest.mark.parametrize(
    ("protocol", "path", "header", "value"),
    [
        ("anthropic", "/v1/messages", "x-api-key", "ANTHROPIC_API_KEY"),
        ("openai-responses", "/responses", "authorization", "Bearer OPENAI_API_KEY"),
        ("openai-chat", "/chat/completions", "authorization", "Bearer OPENAI_API_KEY"),
        ("gemini", "/v1beta/models/gemini-3-pro:streamGenerateContent?alt=sse", "x-goog-api-key", "GOOGLE_API_KEY"),
    ],
)
async def test_each_protocol_is_metered_and_gets_its_own_key_alone(
    server, ask, monkeypatch, protocol, path, header, value
):
    for variable in key_variables():
        monkeypatch.setenv(variable, f"{variable}\r\n")
    server.scripts, watcher = [response(*stream(protocol, "Hello"), x_request_id="req_1")], Watcher()
    ending = await ask(MODELS[protocol], watcher=watcher)
    assert (ending.usage, ending.reply.text, ending.provider_request_id) == (
        Usage(10, output_tokens=5),
        "Hello",
        "req_1",
    )
    assert watcher.seen == ["sending", "answering req_1", "Hello"]
    ((line, headers, _),) = server.requests
    assert line == f"POST {path}"
    assert {name: text for name, text in headers.items() if "_KEY" in text} == {header: value}


@pytest.mark.parametrize(
    ("headers", "keep_alive", "count"),
    [({}, None, 1), ({}, False, 3), ({"server": "llama.cpp"}, None, 3), ({"server": "llama.cpp"}, True, 1)],
)
async def test_connections_are_kept_except_to_llama_cpp(server, ask, headers, keep_alive, count):
    server.scripts = [response(TEXT, END, **headers)]
    for _ in range(3):
        assert isinstance(await ask(keep_alive=keep_alive), Metered)
    assert server.connections == count


async def test_a_connection_closed_while_idle_is_replaced(server, ask):
    server.scripts = [[*WHOLE, HANG_UP]]
    await ask()
    assert await server.disconnects()
    assert isinstance(await ask(), Metered)


async def test_idle_connections_expire_and_close_with_the_pool(server, providers, ask, monkeypatch):
    monkeypatch.setattr(connections, "monotonic", itertools.count(step=10).__next__)
    await ask()
    await ask()
    assert await server.disconnects()
    await providers.aclose()
    assert await server.disconnects()


async def test_idle_connections_take_at_most_a_quarter_of_the_descriptors(server, ask, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8, 8))
    for _ in range(2):
        async with anyio.create_task_group() as group:
            for _ in range(6):
                group.start_soon(ask)
    assert server.connections == 6 + 4


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([HANG_UP], "stream_cut"),
        ([head(), chunk(TEXT), HANG_UP], "stream_cut"),
        ([b"HTTP/1.1 200 X\r\n\r\n", TEXT, HANG_UP], "stream_cut"),
        ([b"nonsense\r\n\r\n"], "stream_cut"),
        ([head(), chunk(b"data: {no\n\n"), STALL], "malformed_reply"),
        (response(b"<html>Bad gateway</html>", status=502), "provider_error"),
    ],
)
async def test_a_sent_request_with_no_evidence_is_lost_and_not_retried(server, ask, script, kind):
    server.scripts = [script, WHOLE]
    ending = await ask()
    assert (type(ending), ending.failure.kind, len(server.requests)) == (Lost, kind, 1)
    assert isinstance(await ask(), Metered)


@pytest.mark.parametrize("status", [200, 503])
async def test_an_endless_body_is_lost(server, ask, status):
    server.scripts = [itertools.chain([head(status)], itertools.repeat(chunk(b":" * 2**16 + b"\n"), 1000), [STALL])]
    assert isinstance(await ask(), Lost)
    assert await server.disconnects()


async def test_the_deadline_covers_the_whole_reply(server, ask):
    server.scripts = [[head(), chunk(TEXT), STALL]]
    for seconds in (0.2, 2, 20, 100):  # The first that lets the reply begin.
        ending = await ask(timeout_seconds=seconds, watcher=(watcher := Watcher()))
        if "Hello" in watcher.seen:
            break
    assert (type(ending), ending.failure.kind, watcher.seen[-1]) == (Lost, "timeout", "Hello")


@pytest.mark.parametrize("then", [HANG_UP, STALL])
async def test_final_usage_stands_whatever_the_connection_does_next(server, ask, monkeypatch, then):
    monkeypatch.setattr(exchange, "LINGER_SECONDS", 0.01)
    server.scripts = [[head(), chunk(TEXT + END), then]]
    assert isinstance(await ask(), Metered)


async def test_a_redirect_is_not_followed(server, ask):
    server.scripts = [response(status=307, location=f"{server.url}/elsewhere"), WHOLE]
    ending = await ask()
    assert (type(ending), ending.failure.transient, len(server.requests)) == (Lost, False, 1)


async def test_a_rejection_has_its_wait_and_no_key(server, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")
    server.scripts, watcher = [error(429, "Slow down, sk-secret-key")], Watcher()
    ending = await ask(watcher=watcher)
    assert (type(ending), ending.status, ending.failure.retry_after_seconds) == (Rejected, 429, 3)
    assert "Slow down, [key]" in ending.failure.message
    assert watcher.seen == ["sending"]


@pytest.mark.parametrize(
    ("complaint", "kept"),
    [
        (
            "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported.",
            "max_completion_tokens",
        ),
        ("max_completion_tokens: Extra inputs are not permitted", "max_tokens"),
    ],
)
async def test_a_server_that_refuses_one_cap_field_gets_the_other_next_time(server, ask, complaint, kept):
    server.scripts = [error(400, complaint)]
    assert [(await ask()).failure.transient for _ in range(2)] == [True, False]
    assert [name for name in server.requests[1][2] if name.startswith("max_")] == [kept]


async def test_a_refused_connection_was_never_sent(ask):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        ending = await ask(url=f"http://127.0.0.1:{unused.getsockname()[1]}", watcher=(watcher := Watcher()))
    assert (type(ending), ending.failure.kind, ending.failure.transient) == (NeverSent, "connection_failed", True)
    assert watcher.seen == []


async def test_a_stalled_handshake_was_never_sent(ask, monkeypatch):
    monkeypatch.setattr(exchange, "CONNECT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ending = await ask(url=f"https://127.0.0.1:{silent.getsockname()[1]}")
    assert (type(ending), ending.failure.kind) == (NeverSent, "timeout")


async def test_running_out_of_descriptors_was_never_sent_and_frees_the_idle_ones(server, ask):
    await ask()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(first_free := os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(first_free, 3), limits[1]))
    try:
        ending = await ask(keep_alive=False)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (type(ending), ending.failure.kind) == (NeverSent, "no_file_descriptors")
    assert await server.disconnects()


async def test_what_sending_raises_passes_through_with_nothing_written(server, ask):
    def refuse():
        raise OSError("closed")

    watcher = Watcher()
    watcher.sending = refuse
    with pytest.raises(OSError, match="closed"):
        await ask(watcher=watcher)
    assert await server.disconnects()
    assert server.requests == []


async def test_cancelling_passes_through_and_closes_the_connection(server, ask):
    server.scripts, watcher = [[head(), chunk(TEXT), STALL]], Watcher()
    with anyio.CancelScope() as scope:
        watcher.text = lambda delta: scope.cancel()
        await ask(watcher=watcher)
    assert scope.cancelled_caught
    assert await server.disconnects()


async def test_a_private_certificate_needs_the_ca_variable(server, providers, ask, monkeypatch, tmp_path):
    server.tls, trusted = certificate(tmp_path, "localhost")
    url = f"https://localhost:{server.port}"
    ending = await ask(url=url)
    assert (type(ending), ending.failure.transient) == (NeverSent, False)
    assert "SSL_CERT_FILE" in ending.failure.message
    await providers.aclose()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(UsageError, match="SSL_CERT_FILE"):
        await ask(url=url)
    monkeypatch.setenv("SSL_CERT_FILE", trusted)
    assert isinstance(await ask(url=url), Metered)


async def test_through_a_proxy_sending_comes_after_the_tunnel_and_the_key_stays_inside(server, proxy, ask):
    watcher, before_sending = Watcher(), []
    watcher.sending = lambda: before_sending.append([line for line, _, _ in server.requests])
    assert isinstance(await ask(url="https://provider.test/v1", watcher=watcher), Metered)
    assert before_sending == [["CONNECT provider.test:443"]]
    outer, inner = (headers.keys() & {"authorization", "proxy-authorization"} for _, headers, _ in server.requests)
    assert (outer, inner) == ({"proxy-authorization"}, {"authorization"})


async def test_a_refused_tunnel_was_never_sent(server, proxy, ask):
    server.tunnel, watcher = 407, Watcher()
    ending = await ask(url="https://provider.test/v1", watcher=watcher)
    assert (type(ending), ending.failure.transient, watcher.seen) == (NeverSent, False, [])


async def test_plain_http_uses_the_proxy_but_loopback_does_not(server, proxy, ask):
    await ask(url="http://provider.test")
    await ask()
    assert [line for line, _, _ in server.requests] == [
        "POST http://provider.test/chat/completions",
        "POST /chat/completions",
    ]


async def test_no_proxy_is_honoured_and_a_bad_proxy_is_named(providers, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "ftp://user:password@proxy.test")
    monkeypatch.setenv("NO_PROXY", ".inside.test")
    providers.connect("ollama:m", "http://box.inside.test", ModelSettings())
    with pytest.raises(UsageError, match="HTTP_PROXY") as caught:
        providers.connect("ollama:m", "http://outside.test", ModelSettings())
    assert "password" not in str(caught.value)


BODY = TEXT + END
SIZED = b"HTTP/1.1 200 X\r\ncontent-length: %d\r\n\r\n" % len(BODY)


@pytest.mark.parametrize(
    ("script", "connections"),
    [
        pytest.param([SIZED, BODY], 1, id="sized"),
        pytest.param([bytes([byte]) for byte in b"".join(WHOLE)], 1, id="a byte at a time"),
        pytest.param([b"HTTP/1.1 103 X\r\nserver: llama.cpp\r\n\r\n", *WHOLE], 1, id="provisional first"),
        pytest.param([head(), b"%x;a=b\r\n%b\r\n0\r\nx: y\r\n\r\n" % (len(BODY), BODY)], 1, id="extension, trailer"),
        pytest.param([SIZED.replace(b"\r", b""), BODY], 1, id="bare line feeds"),
        pytest.param(response(BODY, content_length=3), 1, id="chunked outranks a length"),
        pytest.param([b"HTTP/1.0 200 X\r\n\r\n", BODY, HANG_UP], 2, id="ended by closing"),
        pytest.param(response(BODY, connection="close"), 2, id="about to close"),
    ],
)
async def test_each_framing_is_read_and_only_a_clean_connection_is_reused(server, url, ask, script, connections):
    server.scripts = [script]
    assert [(await ask(url=url)).reply.text for _ in range(2)] == ["Hello", "Hello"]
    assert server.connections == connections


@pytest.mark.parametrize("extra", [b"junk", head(), b"".join(error(408, "Idle"))])
async def test_bytes_after_a_response_never_answer_the_next_request(server, ask, extra):
    server.scripts = [[b"".join(WHOLE) + extra]]
    assert [type(await ask()) for _ in range(2)] == [Metered, Metered]
    assert server.connections == 2


@pytest.mark.parametrize(
    "script",
    [
        [HANG_UP],
        [SIZED, TEXT, HANG_UP],
        [head(), chunk(TEXT), HANG_UP],
        [head(), chunk(TEXT) + b"zz\r\n", STALL],
        [b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n", HANG_UP],
        [b"HTTP/1.1 200 X\r\nx: ", b"y" * 2**19, STALL],
    ],
)
async def test_a_broken_response_is_lost_however_the_server_is_reached(server, url, ask, script):
    server.scripts = [script, WHOLE]
    assert isinstance(await ask(url=url), Lost)
    assert isinstance(await ask(url=url), Metered)
    assert sum(line.startswith("POST") for line, _, _ in server.requests) == 2


async def test_a_stale_connection_is_replaced_however_the_server_is_reached(server, url, ask):
    server.scripts = [[*WHOLE, HANG_UP]]
    await ask(url=url)
    assert await server.disconnects()
    assert isinstance(await ask(url=url), Metered)


async def test_a_withdrawn_request_writes_nothing_however_the_server_is_reached(server, url, ask):
    await ask(url=url)
    watcher = Watcher()
    watcher.sending = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await ask(url=url, watcher=watcher)
    assert await server.disconnects()
    assert sum(line.startswith("POST") for line, _, _ in server.requests) == 1


async def test_a_certificate_for_another_host_was_never_sent(server, ask, monkeypatch, tmp_path):
    server.tls, trusted = certificate(tmp_path, "other.test")
    monkeypatch.setenv("SSL_CERT_FILE", trusted)
    ending = await ask(url=f"https://localhost:{server.port}")
    assert (type(ending), ending.failure.transient, server.requests) == (NeverSent, False, [])
