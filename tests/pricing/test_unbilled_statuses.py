from dataclasses import replace

import pytest

from orchestrator import Agent, Retry, sign_card
from orchestrator.pricing.drafting import draft_cards
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import ServerError, offline

GIVEN = {"input": 1_000_000, "output": 1_000_000, "context_window": 1_000}
EVERYWHERE = {400, 401, 402, 403, 404, 413, 422, 429, 503, 529}


@pytest.mark.parametrize(
    ("model", "url", "is_free"),
    [
        *((f"{name}:m", None, True) for name in ("anthropic", "gemini", "openrouter")),
        *((f"{name}:m", None, False) for name in ("openai", "openai-chat", "groq", "ollama")),
        ("anthropic:m", "https://api.deepseek.com/anthropic", False),
        ("openrouter:m", "https://notopenrouter.ai/api/v1", False),
        ("openai-chat:m", "https://openrouter.ai/api/v1", True),
        ("anthropic:m", "http://127.0.0.1:9", True),
        ("openai:m", "http://127.0.0.1:9", False),
    ],
)
def test_500_is_unbilled_only_where_the_provider_says_so(tmp_path, model, url, is_free):
    route = resolve_route(model, url)
    (drafted,) = draft_cards(route, GIVEN, 10**12).cards
    signed = sign_card(tmp_path, route, input=1, output=1, context_window=1_000)
    assert set(drafted.unbilled_statuses) == set(signed.unbilled_statuses) == EVERYWHERE | ({500} if is_free else set())


def test_a_card_without_500_gains_it_only_when_asked_and_the_draft_says_how():
    route = resolve_route("anthropic:m")
    in_use = replace(draft_cards(route, GIVEN, 10**12).cards[0], unbilled_statuses=tuple(sorted(EVERYWHERE)))
    draft = draft_cards(route, GIVEN, 10**12, in_use)
    assert set(draft.cards[0].unbilled_statuses) == EVERYWHERE
    assert "429,500,503" in draft.notes[-1]


@pytest.mark.anyio
@pytest.mark.parametrize("after", ["nothing", "opening"])
@pytest.mark.parametrize("provider", ["anthropic", "gemini", "openrouter", "openai", "openai-chat"])
async def test_a_500_closes_a_ceiling_exactly_where_it_is_billed(provider, after):
    async with offline([ServerError(after=after), "Fine."]) as orch:
        session = await orch.start(Agent(f"{provider}:m", retry=Retry(first_delay_seconds=0.001)), max_usd="1")
        result = await session.run("Hi")
    assert (orch.provider.requests[0].microusd > 0) == provider.startswith("openai")
    assert result.cost_usd == (None if provider.startswith("openai") else orch.provider.invoice_usd)
