"""The bound on a request's input holds on a tokenizer that normalises its text first."""

import unicodedata
from decimal import Decimal

import pytest

from orchestrator import Agent
from orchestrator.testing import Call, Prices, Quirks, offline

pytestmark = pytest.mark.anyio

MODEL = "openai-chat:normalising"
LIGATURE = "\ufdfa"  # 3 bytes, and 18 characters once normalised.
NORMALISING = Quirks(tokenizer=lambda text: len(unicodedata.normalize("NFKC", text)))


def opened(script):
    return offline(script, prices=Prices(input=1, output=1), window_tokens=1_000_000, quirks=NORMALISING)


def agent(**options):
    return Agent(MODEL, max_output_tokens=256, **options)


async def held_and_billed(orch, session):
    requests = (await orch.report(session.id)).requests
    return [(each.bound_microusd, sent.microusd) for each, sent in zip(requests, orch.provider.requests, strict=True)]


async def test_prompts_that_grow_when_normalised_stay_under_the_ceiling():
    async with opened("Fine.") as orch:
        session = await orch.start(agent(), max_usd=1)
        results = await session.fan_out([LIGATURE * 10_000] * 20)
        assert Decimal("0.5") < (await session.cost()).usd == orch.provider.invoice_usd <= 1
        assert {result.outcome for result in results} == {"completed", "budget_exhausted"}


@pytest.mark.parametrize("place", ["instructions", "tool description", "later prompt", "tool result"])
async def test_the_hold_covers_such_text_wherever_it_is(place):
    text = LIGATURE * 2_000

    def look() -> str:
        return text if place == "tool result" else "Nothing."

    look.__doc__ = text if place == "tool description" else "Look."
    instructions = text if place == "instructions" else ""
    async with opened([Call("look"), "Seen.", "Again."]) as orch:
        session = await orch.start(agent(instructions=instructions, tools=[look]), max_usd=1)
        await session.run("Look.")
        await session.run(text if place == "later prompt" else "More.")
        amounts = await held_and_billed(orch, session)
        assert all(held >= billed for held, billed in amounts), amounts
        assert len(amounts) == 3 and amounts[-1][1] > 36_000


async def test_text_that_does_not_grow_is_held_at_its_bytes():
    holds = set()
    for prompt in ("a" * 3_000, "語" * 1_000, "é" * 1_500, "\uff21" * 1_000):  # The last shrinks, to "A".
        async with opened("Fine.") as orch:
            session = await orch.start(agent(), max_usd=1)
            await session.run(prompt)
            holds.add((await held_and_billed(orch, session))[0][0])
    assert len(holds) == 1


async def test_a_long_run_of_combining_marks_is_bounded_without_sorting_it_whole():
    """Normalised in one piece, this prompt would keep the event loop for many minutes."""
    async with offline("Fine.", window_tokens=10_000_000) as orch:
        session = await orch.start(agent(), max_usd=100)
        assert (await session.run("a" + "\u0301\u0323" * 500_000)).outcome == "completed"
