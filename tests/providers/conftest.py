import threading

import pytest

from actors.messages import Prompt
from actors.ports import Request
from orchestrator.providers import connections, exchange
from orchestrator.providers.pool import Providers
from orchestrator.settings import ModelSettings
from tests.providers.loopback import Server, certificate, response
from tests.providers.wire import Watcher, stream


@pytest.fixture
def patient(monkeypatch):
    """A stall neither ages an idle connection nor ends a wait. Tests of those limits set their own."""
    monkeypatch.setattr(connections, "monotonic", lambda: 0.0)
    for name in ("CONNECT_SECONDS", "LINGER_SECONDS", "MAX_ERROR_SECONDS"):
        monkeypatch.setattr(exchange, name, 3600)


@pytest.fixture
def server():
    with Server() as server:
        server.scripts = [response(*stream("openai-chat", "Hel", "lo"))]
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
async def providers(patient):
    providers = Providers()
    yield providers
    await providers.aclose()


@pytest.fixture
def ask(server, providers):
    async def ask(model="openai-chat:m", url=server.url, watcher=None, **settings):
        provider = providers.connect(model, url, ModelSettings(**settings))
        request = Request("1", provider.encode_head("", (), cache=True), [provider.encode_message(Prompt("Hi"))], 100)
        return await provider.send(request, watcher or Watcher())

    return ask


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    """The server is the proxy, and answers for provider.test inside its own tunnel."""
    server.tls, trusted = certificate(tmp_path, "provider.test")
    server.tunnel = 200
    monkeypatch.setenv("SSL_CERT_FILE", trusted)
    monkeypatch.setenv("ALL_PROXY", f"http://user:password@127.0.0.1:{server.port}")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")


@pytest.fixture(params=["plain", "tls", "tunnel"])
def url(request, server, monkeypatch, tmp_path):
    """The server, reached in each of the three ways."""
    if request.param == "tunnel":
        request.getfixturevalue("proxy")
        return "https://provider.test"
    if request.param == "plain":
        return server.url
    server.tls, trusted = certificate(tmp_path, "localhost")
    monkeypatch.setenv("SSL_CERT_FILE", trusted)
    return f"https://localhost:{server.port}"
