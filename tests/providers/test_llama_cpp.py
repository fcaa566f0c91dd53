"""Each protocol that llama.cpp speaks, against the real server and a real model."""

import pytest

from actors.dispatch.endings import Metered, Rejected
from actors.messages import Prompt, ToolResult, ToolResults, ToolSpec
from actors.ports import Request
from orchestrator.providers.pool import Providers
from orchestrator.settings import ModelSettings
from tests.parts import llama_server
from tests.providers.wire import Watcher

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
WEATHER = ToolSpec(
    "weather",
    "Get the weather for a city",
    {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris"]}}, "required": ["city"]},
)


@pytest.fixture(scope="module")
def llama():
    with llama_server(parallel=1, context=1024) as server:
        yield server


@pytest.fixture(params=[("anthropic", ""), ("openai", "/v1"), ("openai-chat", "/v1")], ids=lambda route: route[0])
async def ask(request, llama):
    name, path = request.param
    providers = Providers()

    async def ask(*messages, cap, tools=(), **settings):
        provider = providers.connect(f"{name}:smollm2", llama.url + path, ModelSettings(temperature=0, **settings))
        encoded = [provider.encode_message(message, breakpoint=True) for message in messages]
        return await provider.send(Request("1", provider.encode_head("", tools, cache=True), encoded, cap), Watcher())

    yield ask
    await providers.aclose()


async def test_a_call_and_its_result_go_round(ask):
    prompt = Prompt("Call the weather tool for Paris.")
    first = await ask(prompt, cap=64, tools=[WEATHER], tool_choice="required")
    assert first.reply.calls, first
    results = ToolResults(tuple(ToolResult(call.id, call.name, "Sunny") for call in first.reply.calls))
    second = await ask(prompt, first.reply, results, Prompt("So?"), cap=4, tools=[WEATHER])
    assert second.usage.all_input_tokens > first.usage.all_input_tokens


async def test_the_cap_holds_and_back_to_back_requests_are_all_metered(ask):
    for _ in range(8):
        ending = await ask(Prompt("Tell a long story."), cap=2)
        assert isinstance(ending, Metered), ending
        assert (ending.usage.output_tokens, ending.reply.stop) == (2, "length")


async def test_overflow_is_a_rejection(ask):
    ending = await ask(Prompt("word " * 2000), cap=2)
    assert (type(ending), ending.failure.kind) == (Rejected, "context_overflow")
