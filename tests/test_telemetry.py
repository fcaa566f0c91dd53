"""Spans, as the OpenTelemetry SDK exports them."""

import os
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from orchestrator import Agent, Orchestrator, Retry, TextDelta, UsageError, Waiting, delegate, tool
from orchestrator.cli.main import main
from orchestrator.testing import Call, Cut, Prices, Reject, Say, SimulatedProvider, offline

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-4-5"
CHAT = "chat claude-sonnet-4-5"


class Traces:
    def __init__(self):
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.own = self.provider.get_tracer("application")
        self._exporter = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def offline(self, script, **options):
        return offline(script, tracer_provider=self.provider, **options)

    def named(self, prefix=""):
        return [span for span in self._exporter.get_finished_spans() if span.name.startswith(prefix)]

    def paths(self):
        """Each span's name after those of its ancestors."""
        by_id = {span.context.span_id: span for span in self.named()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return Counter(map(path, by_id.values()))


@pytest.fixture
def traces():
    return Traces()


def cost_of(span, prefix="orchestrator.cost."):
    return {name.removeprefix(prefix): value for name, value in span.attributes.items() if name.startswith(prefix)}


async def test_a_run_has_the_names_kinds_and_attributes_of_the_conventions(traces):
    @tool
    def look_up() -> str:
        """Look."""
        with traces.own.start_as_current_span("query"):
            return "found"

    usage = {"input_tokens": 100, "cache_read_tokens": 2_000, "cache_write_tokens": 300, "output_tokens": 40}
    async with traces.offline([Call("look_up"), Say("Done.", **usage)]) as orch:
        session = await orch.start(Agent(MODEL, name="clerk", tools=[look_up], max_output_tokens=500), max_usd=1)
        await session.run("Go")

    assert traces.paths() == {
        "invoke_agent clerk": 1,
        f"invoke_agent clerk > {CHAT}": 2,
        "invoke_agent clerk > execute_tool look_up": 1,
        "invoke_agent clerk > execute_tool look_up > query": 1,
    }
    (agent,), (first, second), (call,) = map(traces.named, ("invoke_agent", "chat", "execute_tool"))
    assert (agent.kind, second.kind, call.kind) == (SpanKind.INTERNAL, SpanKind.CLIENT, SpanKind.INTERNAL)
    assert agent.start_time < first.start_time < first.end_time <= call.start_time < second.start_time < agent.end_time
    assert {name: value for name, value in second.attributes.items() if name.startswith("gen_ai.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.conversation.id": session.id,
        "gen_ai.request.model": "claude-sonnet-4-5",
        "gen_ai.request.max_tokens": 500,
        "gen_ai.request.stream": True,
        "gen_ai.response.model": "claude-sonnet-4-5",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 2_400,
        "gen_ai.usage.cache_read.input_tokens": 2_000,
        "gen_ai.usage.cache_write.input_tokens": 300,
        "gen_ai.usage.output_tokens": 40,
    }
    assert (call.attributes["gen_ai.operation.name"], call.attributes["gen_ai.tool.name"]) == (
        "execute_tool",
        "look_up",
    )
    assert (agent.attributes["gen_ai.provider.name"], agent.attributes["gen_ai.agent.name"]) == ("anthropic", "clerk")
    invoice = orch.provider.invoice_microusd
    assert cost_of(first)["microusd"] + cost_of(second)["microusd"] == invoice
    assert cost_of(agent, "orchestrator.session.cost.") == {"status": "known", "microusd": invoice}
    assert {span.status.status_code for span in traces.named()} == {StatusCode.UNSET}


@pytest.mark.parametrize(("model", "name"), [("openai-chat:gpt-5", "openai"), ("gemini:gemini-2.5-pro", "gcp.gemini")])
async def test_providers_go_by_their_conventional_names(traces, model, name):
    async with traces.offline(Say("Done.", input_tokens=10, cache_read_tokens=90)) as orch:
        await (await orch.start(Agent(model))).run("Go")
    assert {span.attributes["gen_ai.provider.name"] for span in traces.named()} == {name}
    assert traces.named("chat")[0].attributes["gen_ai.usage.input_tokens"] == 100


async def test_fan_outs_delegation_forks_and_streams_keep_their_parents(traces):
    def script(request):
        if request.prompt == "Delegate" and not request.tool_results:
            return Call("delegate", tasks=[{"prompt": "a"}, {"prompt": "b", "fork": True}])
        return "Done."

    async def stream(session):
        with traces.own.start_as_current_span("web"):
            async with (await session.fork()).stream("Stream") as events:
                async for _ in events:
                    assert trace.get_current_span().name == "web"

    async with traces.offline(script) as orch, anyio.create_task_group() as tasks:
        session = await orch.start(Agent(MODEL, tools=[delegate()]))
        tasks.start_soon(stream, session)
        await session.fan_out(["Delegate", "Plain", "Plain"], concurrency=2)
        assert trace.get_current_span() is trace.INVALID_SPAN

    child = "invoke_workflow fan_out > invoke_agent"
    assert traces.paths() == {
        "web": 1,
        "web > invoke_agent": 1,
        f"web > invoke_agent > {CHAT}": 1,
        "invoke_workflow fan_out": 1,
        child: 3,
        f"{child} > {CHAT}": 4,
        f"{child} > execute_tool delegate": 1,
        f"{child} > execute_tool delegate > invoke_agent": 2,
        f"{child} > execute_tool delegate > invoke_agent > {CHAT}": 2,
    }
    sessions = {span.context.span_id: span.attributes["gen_ai.conversation.id"] for span in traces.named("invoke_")}
    assert all(
        sessions[span.parent.span_id] == span.attributes["gen_ai.conversation.id"] for span in traces.named("ch")
    )


async def test_each_attempt_is_a_span_and_a_lost_one_has_a_bound_but_no_amount(traces):
    async with traces.offline([Reject(529), Cut("Half")]) as orch:
        session = await orch.start(Agent(MODEL, retry=Retry(first_delay_seconds=0.001)), max_usd=1)
        await session.run("Go")
        bound = (await session.cost()).upper_bound_microusd
        await session.run("Refused, so never sent")
    rejected, lost = traces.named("chat")
    assert (cost_of(rejected), rejected.attributes["http.response.status_code"]) == (
        {"status": "known", "microusd": 0},
        529,
    )
    unknown = {"status": "unknown", "reason": "billing_evidence_missing", "upper_bound_microusd": bound}
    assert cost_of(lost) == cost_of(traces.named("invoke_agent")[0], "orchestrator.session.cost.") == unknown
    assert lost.attributes["error.type"] == "stream_cut" and "gen_ai.usage.input_tokens" not in lost.attributes
    assert {span.status.status_code for span in traces.named()} == {StatusCode.ERROR}


async def test_a_wait_for_the_ceiling_is_not_counted_as_the_providers_time(traces):
    gate, waiting_at_ns = threading.Event(), []

    def on_event(event):
        if isinstance(event, Waiting):
            waiting_at_ns.append(time.time_ns())
            gate.set()

    async with traces.offline(Say("Done.", gate=gate), prices=Prices(input=0, output=10)) as orch:
        session = await orch.start(Agent(MODEL, max_output_tokens=1_000), max_usd="0.015")
        await session.fan_out(["a", "b"], on_event=on_event)
    second = max(traces.named("chat"), key=lambda span: span.start_time)
    waited_ns = round(second.attributes["orchestrator.request.waited_seconds"] * 1e9)
    assert second.start_time - waited_ns < waiting_at_ns[0] < second.start_time


async def test_a_stream_that_is_left_ends_its_spans_with_the_cost_pending(traces):
    gate = threading.Event()
    async with traces.offline(Say("A long reply", gate=gate)) as orch:
        async with (await orch.start(Agent(MODEL), max_usd=1)).stream("Go") as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    break
        gate.set()
    assert traces.paths() == {"invoke_agent": 1, f"invoke_agent > {CHAT}": 1}
    assert {span.attributes["orchestrator.outcome"] for span in traces.named()} == {"cancelled"}
    cost = cost_of(traces.named("chat")[0])
    assert cost["reason"] == "usage_pending" and cost["upper_bound_microusd"] >= orch.provider.invoice_microusd


async def test_no_message_argument_error_text_or_key_reaches_a_span(traces, monkeypatch):
    @tool
    async def fail(word: str) -> str:
        """PRIVATE description."""
        raise ValueError(f"PRIVATE {word}")

    calls = [Call("fail", word="PRIVATE"), Call("PRIVATE_tool"), Call.raw("fail", "{PRIVATE")]
    with SimulatedProvider([Say("PRIVATE", calls=calls), Reject(400, "PRIVATE")]) as provider:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "PRIVATE-key")
        agent = Agent(MODEL, base_url=provider.url, instructions="PRIVATE", tools=[fail])
        async with Orchestrator(tracer_provider=traces.provider) as orch:
            await (await orch.start(agent, key="PRIVATE")).run("PRIVATE")
    assert len(traces.named()) == 6
    assert not [span.name for span in traces.named() if "PRIVATE" in span.to_json()]
    errors = sorted(span.attributes["error.type"] for span in traces.named("execute_tool"))
    assert errors == ["ToolError", "ToolError", "ValueError"]
    assert cost_of(traces.named("chat")[0]) == {"status": "unknown", "reason": "no_verified_rate_card"}


async def test_waiting_for_approval_is_no_error(traces):
    @tool(approval=True)
    async def refund() -> str:
        """Refund."""
        return "done"

    async with traces.offline(Call("refund")) as orch:
        await (await orch.start(Agent(MODEL, tools=[refund]))).run("Go")
    assert traces.named("execute_tool")[0].attributes["orchestrator.outcome"] == "awaiting_approval"
    assert {span.status.status_code for span in traces.named()} == {StatusCode.UNSET}


@pytest.mark.parametrize("method", ["on_start", "on_end"])
async def test_a_failing_span_processor_ends_no_run(traces, method):
    traces.provider.add_span_processor(type("Broken", (SpanProcessor,), {method: lambda *_, **__: 1 / 0})())
    async with traces.offline("Done.") as orch:
        assert (await (await orch.start(Agent(MODEL))).run("Go")).text == "Done."


async def test_only_the_orchestrator_that_opts_in_is_traced(traces):
    async with traces.offline("Done.") as traced, offline("Done.") as plain:
        for orch in (traced, plain):
            await (await orch.start(Agent(MODEL))).run("Go")
    assert len(traces.named()) == 2
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    with pytest.raises(UsageError, match="TracerProvider"):
        Orchestrator(tracer_provider=True)


@pytest.fixture
def collector(monkeypatch):
    """What a loopback OTLP receiver has been sent, with the variables pointing at it and at a simulated provider."""
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers, ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Receiver) as server, SimulatedProvider("Done.") as provider:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name, value in provider.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "240")  # A batch that timed out would be sent twice.
        yield received
        server.shutdown()


RUN = ["run", "Hello", "--model", MODEL]


@pytest.mark.slow
@pytest.mark.parametrize("as_job", [False, True])
def test_a_command_sends_its_spans_before_it_exits(collector, as_job):
    if as_job:
        assert main(["jobs", "submit", *RUN[1:]]) == 0
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=money"} | ({} if as_job else {"OTEL_SERVICE_NAME": "desk"})
    command = [sys.executable, "-m", "orchestrator", *(["worker", "--exit-when-idle"] if as_job else RUN)]
    subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)

    assert {(path, headers["x-team"]) for path, headers, _ in collector} == {("/v1/traces", "money")}
    batches = [batch for _, _, request in collector for batch in request.resource_spans]
    service = {each.key: each.value.string_value for each in batches[0].resource.attributes}["service.name"]
    assert service == ("orchestrator" if as_job else "desk")
    chat, agent = (span for batch in batches for span in batch.scope_spans[0].spans)
    assert (chat.name, agent.name, chat.parent_span_id) == (CHAT, "invoke_agent", agent.span_id)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("OTEL_SDK_DISABLED", "True", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "http/protobuf"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "Check the OTEL_ variables"),
    ],
)
def test_a_command_runs_untraced_where_the_variables_rule_traces_out(
    collector, monkeypatch, capsys, name, value, advice
):
    monkeypatch.setenv(name, value)
    assert (main(RUN), collector) == (0, [])
    said = capsys.readouterr().err
    assert advice in said if advice else "traces" not in said


def test_a_missing_extra_is_named(collector, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    assert main(RUN) == 0
    assert 'pip install ".[telemetry]"' in capsys.readouterr().err


@pytest.mark.slow
def test_with_no_endpoint_nothing_of_opentelemetry_is_imported(collector, monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    program = f"import sys, orchestrator.cli.main as cli; sys.exit(cli.main({RUN}) or 'opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], stdin=subprocess.DEVNULL).returncode == 0
