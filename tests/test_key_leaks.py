"""Every secret is a canary here. None may reach a log, the record, an error, a trace, a report, a prompt or a tool."""

import base64
import json
import logging
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from orchestrator import Agent, McpServer, Orchestrator, OrchestratorError, Retry, TextDelta, Workspace, tool
from orchestrator.home import find_home
from orchestrator.pricing.keys import load_trust
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, Cut, Reject, Say, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card
from tests.cli.process import command
from tests.parts import free_port
from tests.providers import wire
from tests.providers.loopback import Server, response

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

MODEL = wire.MODELS["anthropic"]
KEY = "sk-CANARY-provider-0123456789abcdef"
MCP_SERVER = str(Path(__file__).parent / "mcp" / "mcp_server.py")
PROXY_LOGIN = base64.b64encode(b"me:CANARY-proxy/1").decode()


class Outlets:
    """Gathers all that leaves the product, but for the headers of its requests."""

    def __init__(self, caplog):
        self.seen, self.canaries, self.home = [], ["CANARY", PROXY_LOGIN], find_home()
        self._caplog, self._spans, self._tracing = (
            caplog,
            InMemorySpanExporter(),
            TracerProvider(shutdown_on_exit=False),
        )
        self._tracing.add_span_processor(SimpleSpanProcessor(self._spans))

    async def run(self, agent):
        try:
            async with Orchestrator(tracer_provider=self._tracing) as orch:
                session = await orch.start(agent)
                async with session.stream("Go.") as stream:
                    events = [event async for event in stream]
                result = events[-1].result
                self.streamed = "".join(event.text for event in events if isinstance(event, TextDelta))
                self.seen += [self.streamed, events, orch, session, agent, await session.messages()]
                self.seen += [await session.context(), await session.cost()]
            result.raise_for_outcome()
        except OrchestratorError as error:
            self.seen.append(traceback.format_exception(error))
            return error
        return result

    def check(self, *more):
        self.seen += [*more, self._caplog.text, *(span.to_json() for span in self._spans.get_finished_spans())]
        self.seen += [path.read_bytes() for path in self.home.rglob("*") if path.is_file() and path.suffix != ".key"]
        for text in map(repr, self.seen):
            for canary in self.canaries:
                assert (at := text.find(canary)) < 0, text[max(0, at - 300) : at + 100]


@pytest.fixture
def outlets(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    for name, value in {
        "ANTHROPIC_API_KEY": KEY,
        "OPENAI_API_KEY": f"\ufeff{KEY}\r\n",
        "GEMINI_API_KEY": KEY,
        "GROQ_API_KEY": "\ufeffgsk_CANARY_unused_0123456789",
        "ORCHESTRATOR_HMAC_KEY": f"CANARY-current-{'1' * 32},\nCANARY-retired-{'2' * 32}\n",
        "ORCHESTRATOR_SERVER_TOKEN": 'CANARY-token-"0123456789',
        "PGPASSWORD": "CANARY-postgres",
        "https_proxy": "http://me:CANARY-proxy%2F1@127.0.0.1:1",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20CANARY-telemetry,x-team=blue",
    }.items():
        monkeypatch.setenv(name, value)
    return Outlets(caplog)


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def simulated(provider, model=MODEL, **options):
    base_url = provider.base_url(model)
    sign_simulated_card(find_home(), resolve_route(model, base_url), provider)
    return Agent(model, base_url=base_url, retry=Retry(attempts=1), **options)


def bodies(provider):
    return [request.body for request in provider.requests]


@pytest.mark.parametrize("model", wire.MODELS.values())
async def test_a_key_that_the_provider_echoes_in_its_reply_goes_no_further(outlets, model):
    given = []

    @tool
    def note(text: str) -> str:
        given.append(text)
        return "Noted."

    first = Say(f"Got {KEY}.", calls=[Call("note", text=KEY), Call(KEY)], reasoning=f"It is {KEY}.", chunks=9)
    with SimulatedProvider([first, Say(f"{KEY} again, sk-", chunks=50, chunk_seconds=0.001)]) as provider:
        result = await outlets.run(simulated(provider, model, tools=[note]))
    assert (result.text, given) == ("[key removed] again, sk-", ["[key removed]"])
    assert outlets.streamed == f"Got [key removed].{result.text}"
    outlets.check(bodies(provider))


@pytest.mark.parametrize(
    "step",
    [
        Reject(401, f"Incorrect key: {KEY}"),
        Reject(500, "x" * 1_750 + KEY * 50),
        Cut(f"Got {KEY} and"),
        Say(KEY, omit_usage=True),
        Say("Hello.", served_model=f"model-for-{KEY}"),
        Say("Hello.", service_tier=KEY),
    ],
)
async def test_a_key_that_the_provider_echoes_as_it_fails_goes_no_further(outlets, step):
    outlets.canaries.append("canary")  # A tier is stored in lower case.
    with SimulatedProvider(step) as provider:
        await outlets.run(simulated(provider))
    assert provider.requests[0].headers["x-api-key"] == KEY
    outlets.check()


async def test_a_stand_in_key_is_left_in_replies(outlets, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-needed")
    with SimulatedProvider("That is not-needed.") as provider:
        assert (await outlets.run(simulated(provider))).text == "That is not-needed."


@pytest.mark.parametrize("status", [200, 401, 407, 502])
async def test_a_proxy_that_echoes_the_request_shows_neither_its_password_nor_the_key(
    outlets, server, monkeypatch, status
):
    monkeypatch.setenv("http_proxy", f"http://me:CANARY-proxy%2F1@127.0.0.1:{server.port}")
    error = json.dumps({"error": {"message": f"{KEY} Basic {PROXY_LOGIN} CANARY-proxy/1"}}).encode()
    server.scripts = [response(error, status=status, request_id=KEY, x_echo=KEY)]
    failure = await outlets.run(Agent(MODEL, base_url="http://provider.test", retry=Retry(attempts=1)))
    assert "Basic [key" in failure.result.message
    assert server.requests[0][1]["proxy-authorization"] == f"Basic {PROXY_LOGIN}"
    outlets.check()


@pytest.mark.parametrize("hmac_key_in_a_file", [False, True])
async def test_a_tool_that_prints_or_raises_its_environment_shows_no_secret(outlets, monkeypatch, hmac_key_in_a_file):
    if hmac_key_in_a_file:
        monkeypatch.delenv("ORCHESTRATOR_HMAC_KEY")

    @tool
    def show(how: str) -> object:
        found = {**os.environ, **{path.name: path.read_text() for path in outlets.home.glob("*.key")}}
        if how == "error":
            raise RuntimeError(found)
        return found if how == "json" else "\n".join(f"{name}={value}" for name, value in found.items())

    with SimulatedProvider(
        [Say(calls=[Call("show", how=how) for how in ("text", "json", "error")]), "Done."]
    ) as provider:
        agent = simulated(provider, tools=[show])
        outlets.canaries += [(outlets.home / name).read_text()[-60:-1] for name in ("hmac.key", "signing.key")]
        assert (await outlets.run(agent)).text == "Done."
    assert all("x-team=blue" in result.text for result in provider.requests[1].tool_results)
    outlets.check(bodies(provider), load_trust(outlets.home))


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
async def test_the_shell_is_given_no_secret(outlets, tmp_path):
    script = [Call("shell", command="(env; cat /proc/*/environ home/*.key) > seen.txt"), "Done."]
    with SimulatedProvider(script) as provider:
        agent = simulated(provider, workspace=Workspace(tmp_path, allow=["shell"]))
        outlets.canaries.append((outlets.home / "signing.key").read_text()[-60:-1])
        await outlets.run(agent)
    seen = (tmp_path / "seen.txt").read_text()
    assert "PATH=" in seen
    outlets.check(seen, bodies(provider))


@pytest.mark.slow
async def test_an_mcp_server_gets_only_its_own_secrets_and_they_stay_with_it(outlets):
    secrets = {"SERVICE_TOKEN": "CANARY-mcp-token", "DATABASE_URL": "postgresql://me:CANARY-mcp-url@db/app"}
    mcp = McpServer(sys.executable, [MCP_SERVER], env=secrets)
    calls = [Call("variable", name=name) for name in ("ANTHROPIC_API_KEY", "ORCHESTRATOR_HMAC_KEY", *secrets)]
    with SimulatedProvider([Say(calls=calls), "Done."]) as provider:
        await outlets.run(simulated(provider, tools=[mcp]))
    texts = [result.text for result in provider.requests[1].tool_results]
    assert texts == ["unset", "unset", "[hidden]", "postgresql://me:[hidden]@db/app"]
    outlets.check(bodies(provider))


async def test_an_mcp_server_that_fails_with_its_secrets_shows_none(outlets, server):
    dying = "import os, sys; print(os.environ, flush=True); sys.exit(str(os.environ))"
    server.scripts = [response(b"Bearer CANARY-mcp-header", status=401, x_echo="CANARY-mcp-header")]
    for mcp in (
        McpServer(sys.executable, ["-c", dying], env={"ANYTHING": "CANARY-mcp-env"}),
        McpServer(url=f"{server.url}/mcp?key=CANARY-mcp-query", headers={"Authorization": "Bearer CANARY-mcp-header"}),
    ):
        with SimulatedProvider("Done.") as provider:
            assert "Can't connect to the MCP server" in str(await outlets.run(simulated(provider, tools=[mcp])))
    outlets.check()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:CANARY-url@127.0.0.1:{port}/db",
        "postgresql://me:a@CANARY@127.0.0.1:{port}/db?hostaddr=127.0.0.1",
        "postgresql://me:CANARY%zz@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port}/db?password=CANARY=x",
        "host=127.0.0.1 password=CANARY",
    ],
)
async def test_a_record_that_cannot_be_opened_shows_no_password(outlets, monkeypatch, url):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", url.format(port=free_port()))
    assert isinstance(await outlets.run(Agent(MODEL)), OrchestratorError)
    outlets.check()


async def test_no_command_prints_a_secret(outlets, tmp_path):
    with SimulatedProvider([Say(f"Got {KEY}."), Reject(401, f"Not {KEY}.")]) as provider:
        url = simulated(provider).base_url
        outlets.canaries.append((outlets.home / "signing.key").read_text()[-60:-1])
        ran = command("run", "Go.", "--model", MODEL, "--base-url", url, "--output-format", "stream-json")
        session = json.loads(ran.stdout.splitlines()[-1])["session_id"]
        done = [ran, command("resume", session, "Again.", code=1), command("rates", "export")]
    done += [command("replay", session), command("report", session, "--html", str(tmp_path / "report.html"))]
    outlets.check([(each.stdout, each.stderr) for each in done], (tmp_path / "report.html").read_text())
