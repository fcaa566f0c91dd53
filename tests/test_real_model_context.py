"""With a real model, a session compacts and goes on, and the estimate stays near the server's usage."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from actors.context.estimate import calibrate
from orchestrator import Agent, Compacted, Compaction, Model, ModelSettings, Orchestrator, Reply
from orchestrator.pricing.signing import sign_card
from orchestrator.sources.instructions import Instructions
from tests.parts import llama_server

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"]), pytest.mark.timeout(900)]
ROOT = Path(__file__).parent.parent
# Fixed text, since a small change in it can make so small a model run on in its summary, which is then refused.
EXCERPTS = json.loads((ROOT / "tests/sources/samples/excerpts.json").read_text())
MODEL = "llamacpp:smollm2"
WINDOW_TOKENS = 1_280


@pytest.mark.slow
async def test_a_session_compacts_and_goes_on_with_the_estimate_within_a_tenth(tmp_path):
    home, folder, events = tmp_path / "home", tmp_path / "repo", []
    folder.mkdir()
    (folder / "AGENTS.md").write_bytes((ROOT / "tests/sources/samples/instructions.md").read_bytes())
    with llama_server(parallel=1, context=WINDOW_TOKENS) as llama:
        sign_card(home, MODEL, base_url=llama.url, input="1", output="2", cache_read="1", context_window=WINDOW_TOKENS)
        # So small a model often runs on to its cap, so it is stopped after a sentence.
        settings = ModelSettings(temperature=0, stop=(". ", ".\n"))
        compaction = Compaction(model=Model(MODEL, base_url=llama.url, settings=settings))
        sources = [Instructions(folder, home=home)]
        agent = Agent(MODEL, base_url=llama.url, sources=sources, settings=settings, compaction=compaction)
        async with Orchestrator(home=home) as orch:
            session = await orch.start(agent, max_usd="1")
            for name, text in EXCERPTS.items():
                prompt = f"Here is {name}:\n\n{text}\n\nIn one short sentence, what is it?"
                result = await session.run(prompt, on_event=events.append)
                assert result.reason in (None, "max_output_tokens"), result.message
            replies = [message for message in await session.messages() if isinstance(message, Reply)]

    assert any(isinstance(event, Compacted) for event in events)
    assert result.cost_status == "known"
    for earlier, reply in pairwise(replies):
        assert calibrate(reply.request_guess, earlier).tokens == pytest.approx(reply.usage.all_input_tokens, rel=0.1)
