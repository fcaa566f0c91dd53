"""llama.cpp, whose model here takes no files."""

import pytest

from orchestrator import Agent, Orchestrator, ToolResult, read_image, sign_card
from tests.documents.samples import PNG
from tests.parts import llama_server

ROUTES = [("anthropic", ""), ("openai", "/v1"), ("openai-chat", "/v1")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.timeout(300)
async def test_a_tools_image_neither_fails_a_run_nor_closes_its_ceiling(tmp_path):
    call = {"id": "1", "function": {"name": "read", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "tool_calls": [call]},
        ToolResult("1", "read", [read_image(PNG)]),
    ]
    with llama_server(parallel=1, context=2048) as server:
        for provider, path in ROUTES:
            model, url = f"{provider}:smollm2", server.url + path
            sign_card(tmp_path, model, base_url=url, input="1", output="2", context_window=2048, image_tokens=100)
            async with Orchestrator(home=tmp_path) as orch:
                session = await orch.start(Agent(model, base_url=url, max_output_tokens=8), history=history, max_usd=1)
                result = await session.run()
            assert result.cost_usd and "takes no images" in result.warnings[0], result
