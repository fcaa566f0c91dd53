"""A model too small to follow a schema in its prompt gives valid answers when its server holds it to one.

`pytest -s` prints what it does without.
"""

from dataclasses import dataclass
from typing import Literal

import pytest

from orchestrator import Agent, ModelSettings, Orchestrator, PartialOutput, Replied
from orchestrator.pricing.signing import sign_card
from tests.parts import llama_server

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.timeout(900),
    pytest.mark.slow,
]
COUNTRIES = ["France", "Japan", "Egypt", "Italy", "Peru"]


@dataclass
class Capital:
    city: str
    continent: Literal["Africa", "America", "Asia", "Europe"]
    is_on_a_coast: bool


@pytest.fixture(scope="module")
def llama():
    with llama_server(parallel=1, context=2048) as server:
        yield server


async def answers(home, model, base_url, **settings):
    sign_card(home, model, base_url=base_url, input="1", output="2", cache_read="1", context_window=2048)
    settings = ModelSettings(temperature=0, **settings)
    agent = Agent(model, base_url=base_url, output=Capital, max_output_tokens=100, settings=settings)
    results, events = [], []
    async with Orchestrator(home=home) as orch:
        for country in COUNTRIES:
            session = await orch.start(agent, max_usd="1")
            results.append(await session.run(f"What is the capital of {country}?", on_event=events.append))
    return results, events


@pytest.mark.parametrize(("provider", "path"), [("llamacpp", ""), ("openai-chat", "/v1")])
async def test_five_answers_of_five_are_valid_at_the_first_request(llama, tmp_path, provider, path):
    results, events = await answers(tmp_path, f"{provider}:smollm2", llama.url + path)
    assert [type(result.output) for result in results] == [Capital] * 5, results
    assert sum(isinstance(event, Replied) for event in events) == 5
    assert {result.cost_status for result in results} == {"known"}
    for result in results:
        values = [it.value for it in events if isinstance(it, PartialOutput) and it.session_id == result.session_id]
        assert len(values) > 1 and Capital(**values[-1]) == result.output


async def test_the_prompt_alone_is_not_enough_for_this_model(llama, tmp_path):
    results, events = await answers(tmp_path, "llamacpp:smollm2", llama.url, native_output=False)
    valid = sum(result.output is not None for result in results)
    print(f"{valid} valid, {sum(isinstance(it, Replied) for it in events)} requests:", [it.reason for it in results])
    assert valid < 5
