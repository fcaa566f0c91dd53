"""Each kind of proxy, as a server of its own between the client and the provider."""

import select
import socket
import socketserver
import threading
from base64 import b64encode
from contextlib import suppress

import pytest

from actors.dispatch.endings import Metered, NeverSent
from actors.errors import UsageError
from orchestrator.providers.proxies import proxy_for
from tests.providers.loopback import certificate, response
from tests.providers.wire import Watcher, stream

pytestmark = pytest.mark.anyio

KINDS = ("http", "https", "socks5", "socks5h")
WRITTEN_LOGIN, LOGIN = "me:p%2F[a]@%C3%A9", "me:p/[a]@é".encode()
OPENED = b"HTTP/1.1 200 Connection established\r\n\r\n"
NO_LOGIN, CONNECTED = b"\5\0", b"\5\0\0\1" + bytes(6)


class Middle(socketserver.BaseRequestHandler):
    """Gives each of its `answers`, a byte at a time, to what it has `heard`. Then it copies both ways."""

    def handle(self):
        middle = self.server
        with suppress(OSError):
            client = middle.tls.wrap_socket(self.request, server_side=True) if middle.tls else self.request
            with client:
                for answer in middle.answers:
                    middle.heard.append(client.recv(2**16))
                    if answer is None:
                        return
                    for byte in answer:
                        client.sendall(bytes([byte]))
                self._copy(client)

    def _copy(self, client):
        with socket.create_connection(("127.0.0.1", self.server.target)) as provider:
            while True:
                source = select.select([client, provider], [], [])[0][0]
                if not (data := source.recv(2**16)):
                    return
                (provider if source is client else client).sendall(data)


@pytest.fixture
def through(server, monkeypatch, tmp_path):
    def through(kind, *answers, login="", scheme="https"):
        (tmp_path / "proxy").mkdir()
        provider_tls, provider_file = certificate(tmp_path, "provider.test")
        proxy_tls, proxy_file = certificate(tmp_path / "proxy", "localhost")
        with open(provider_file, "a") as trusted, open(proxy_file) as more:
            trusted.write(more.read())
        server.tls = provider_tls if scheme == "https" else None
        middle.tls, middle.answers = proxy_tls if kind == "https" else None, answers
        monkeypatch.setenv("SSL_CERT_FILE", provider_file)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")
        monkeypatch.setenv("ALL_PROXY", f"{kind}://{login and login + '@'}localhost:{middle.server_address[1]}")
        return middle

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Middle) as middle:
        middle.daemon_threads, middle.block_on_close, middle.target, middle.heard = True, False, server.port, []
        threading.Thread(target=middle.serve_forever, args=(0.005,), daemon=True).start()
        yield through
        middle.shutdown()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_tunnel_takes_the_login_and_carries_large_replies_on_one_connection(through, server, ask, kind):
    if kind.startswith("socks"):
        middle = through(kind, b"\5\2", b"\1\0", CONNECTED, login=WRITTEN_LOGIN)
        expected = [b"\5\2\0\2", b"\1\2me\x08" + LOGIN[3:], b"\5\1\0\3\x0dprovider.test\1\xbb"]
    else:
        middle = through(kind, OPENED, login=WRITTEN_LOGIN)
        head = b"CONNECT provider.test:443 HTTP/1.1\r\nhost: provider.test:443\r\n"
        expected = [head + b"proxy-authorization: Basic %b\r\n\r\n" % b64encode(LOGIN)]
    server.scripts = [response(*stream("openai-chat", "word " * 100_000, "end"))]
    for _ in range(2):
        assert (await ask(url="https://provider.test")).reply.text == "word " * 100_000 + "end"
    assert (middle.heard, server.connections) == (expected, 1)
    assert not any("proxy-authorization" in headers for _, headers, _ in server.requests)


@pytest.mark.parametrize(
    ("kind", "answers", "line"),
    [
        ("https", [], "POST http://provider.test/chat/completions"),
        ("socks5", [NO_LOGIN, CONNECTED], "POST /chat/completions"),
    ],
)
async def test_plain_http_is_tunnelled_only_by_socks(through, server, ask, kind, answers, line):
    through(kind, *answers, login="me:secret", scheme="http")
    assert isinstance(await ask(url="http://provider.test"), Metered)
    [(seen, headers, _)] = server.requests
    assert (seen, "proxy-authorization" in headers) == (line, kind == "https")


@pytest.mark.parametrize(
    ("kind", "answers"),
    [
        ("http", [b"HTTP/1.0 200 OK\n\n"]),
        ("http", [b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"]),
        ("http", [b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\nconnection: close\r\n\r\n"]),
        ("http", [b"HTTP/1.1 200\r\ncontent-length: 0\r\ncontent-length: 0, 0\r\n\r\n"]),
        ("http", [b"HTTP/1.1 200 OK\r\nvia: one,\r\n two\1\r\n\r\n"]),
        ("http", [b"HTTP/1.1 100 Continue\r\n\r\n" + OPENED]),
        ("socks5", [NO_LOGIN, b"\5\0\0\4" + bytes(18)]),
        ("socks5", [NO_LOGIN, b"\5\0\0\3\4name\0\0"]),
    ],
)
async def test_every_form_of_consent_opens_the_tunnel(through, ask, kind, answers):
    through(kind, *answers)
    assert isinstance(await ask(url="https://provider.test"), Metered)


@pytest.mark.parametrize(
    ("kind", "answers", "words", "is_transient"),
    [
        ("http", [b"HTTP/1.1 407 secret\r\ncontent-length: 99\r\n\r\n"], "407 Proxy Authentication Required", False),
        ("https", [b"HTTP/1.1 503 X\r\n\r\n"], "503 Service Unavailable", True),
        ("http", [None], "the proxy hung up", True),
        ("http", [b"SSH-2.0\r\n"], "not valid HTTP", True),
        ("http", [b"HTTP/1.1 200 OK\r\n" + b"via: one\r\n" * 200], "too long", True),
        ("http", [OPENED, None], "hung up during the TLS handshake", True),
        ("https", [OPENED, None], "hung up during the TLS handshake", True),
        ("socks5", [b"\5\xff"], "another kind of login", False),
        ("socks5", [b"\5\2", b"\1\1"], "password is wrong", False),
        ("socks5", [NO_LOGIN, b"\5\2"], "rules forbid", False),
        ("socks5", [NO_LOGIN, b"\5\5"], "server refused", True),
        ("socks5", [b"HTTP/1.1 400 X\r\n\r\n"], "another protocol", False),
        ("socks5", [NO_LOGIN, None], "the proxy hung up", True),
    ],
)
async def test_with_no_tunnel_nothing_was_sent(through, server, ask, monkeypatch, kind, answers, words, is_transient):
    monkeypatch.setattr("orchestrator.providers.proxies.MAX_FRAMING_BYTES", 1000)
    through(kind, *answers, login="me:secret")
    ending = await ask(url="https://provider.test", watcher=(watcher := Watcher()))
    assert (type(ending), ending.failure.transient, watcher.seen, server.requests) == (NeverSent, is_transient, [], [])
    assert words in ending.failure.message and "secret" not in ending.failure.message


async def test_a_silent_proxy_runs_out_of_time_with_nothing_sent(through, ask):
    through("http", b"", b"")
    ending = await ask(url="https://provider.test", timeout_seconds=0.05)
    assert (type(ending), ending.failure.kind) == (NeverSent, "timeout")


@pytest.mark.parametrize("impostor", ["proxy", "provider"])
async def test_the_proxy_and_the_provider_each_prove_their_own_name(through, server, ask, impostor):
    middle = through("https", OPENED)
    middle.tls = server.tls = server.tls if impostor == "proxy" else middle.tls
    ending = await ask(url="https://provider.test")
    assert (type(ending), len(middle.heard)) == (NeverSent, impostor == "provider")
    assert "mismatch" in ending.failure.message


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("proxy.test:3128", ("proxy.test", 3128)),
        ("HTTP://Proxy.test/", ("proxy.test", 80)),
        ("https://proxy.test", ("proxy.test", 443)),
        ("https://proxy.test:80", ("proxy.test", 80)),
        ("socks5://[::1]", ("::1", 1080)),
        ("http://me@bücher.test", ("xn--bcher-kva.test", 80)),
    ],
)
def test_a_proxy_s_address_is_read(monkeypatch, url, address):
    monkeypatch.setenv("HTTPS_PROXY", url)
    proxy = proxy_for("https://provider.test", lambda: None)
    assert (proxy.host, proxy.port) == address


@pytest.mark.parametrize(
    "url",
    ["socks4://p.test", "http://", "p.test:x", "p.test:0", f"socks5://{'x' * 256}@p.test"]
    + [f"{login}@p.test" for login in ("me:se/cret", "me:12/34", "me:#secret", "to?ken")],
)
def test_a_proxy_that_can_t_be_used_is_named_by_its_variable(monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url)
    with pytest.raises(UsageError, match="HTTPS_PROXY or ALL_PROXY is not a valid URL"):
        proxy_for("https://provider.test", lambda: None)
