"""A model may take less input than its window holds."""

import json

import pytest

from orchestrator import Agent, Orchestrator, UsageError, sign_card
from orchestrator.testing import Reject, Say, offline
from tests.cli.process import command

RATES = {"input": 1, "output": 10}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("model", "card", "room"),
    [
        ("openai:gpt-5", {"context_window": 400_000}, 272_000),
        ("openrouter:openai/gpt-5.2", {"context_window": 400_000}, 272_000),
        ("openai:gpt-6.2-sol", {"context_window": 1_050_000}, 922_000),
        ("openai:gpt-5.5", {"context_window": 1_000_000}, 922_000),
        ("openai:gpt-5", {"context_window": 399_999}, 272_000),
        ("openai:gpt-5", {"context_window": 200_000}, 200_000 - 8_192),
        ("openai:gpt-5", {"context_window": 400_000, "input_limit": 400_000}, 400_000 - 8_192),
        ("groq:mine", {"context_window": 400_000}, 400_000 - 8_192),
        ("groq:mine", {"context_window": 400_000, "input_limit": 100_000}, 100_000),
    ],
)
async def test_a_session_compacts_below_the_input_limit(tmp_path, model, card, room):
    sign_card(tmp_path, model, **RATES, **card)
    async with Orchestrator(home=tmp_path) as orch:
        assert (await orch.context(Agent(model))).compacts_above_tokens == int(room * 0.8)


@pytest.mark.anyio
async def test_a_long_session_on_a_400_000_window_never_sends_more_than_272_000():
    def model(request):
        words = sum(len(message.text.split()) for message in request.messages)
        return Reject(400) if words > 272_000 else Say("Noted.", input_tokens=words)

    async with offline(model, window_tokens=400_000) as orch:
        session = await orch.start(Agent("openai:gpt-5"), max_usd=100)
        assert [(await session.run("word " * 40_000)).outcome for _ in range(9)] == ["completed"] * 9


def test_the_limit_is_signed_shown_and_kept_by_a_renewal(tmp_path):
    sign = ["rates", "sign", "groq:mine", "--yes"]
    command(*sign, "--input", "1", "--output", "2", "--context-window", "100000", "--input-limit", "60,000")
    assert "window 100,000; input 60,000; output 100,000" in command(*sign, "--renew").stderr

    path = tmp_path / "home" / "rates.json"
    assert json.loads(path.read_text())["version"] == 2
    path.write_text(path.read_text().replace('"input_limit": 60000', '"input_limit": 90000'))
    assert "active" not in command("rates", "list").stdout


def test_a_limit_above_the_window_is_refused(tmp_path):
    with pytest.raises(UsageError, match="input limit"):
        sign_card(tmp_path, "groq:mine", **RATES, context_window=1_000, input_limit=1_001)
