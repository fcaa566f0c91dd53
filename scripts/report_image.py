"""Make docs/images/report.png from a real run: agents with tools share a ceiling, on the simulated provider.
And docs/images/spend.png, from a made-up month.

Run from the repository's root: python -m scripts.report_image
"""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
from playwright.sync_api import sync_playwright

from orchestrator import Agent, Waiting, tool
from orchestrator.providers.models import CURRENT_CHEAP, EXAMPLE
from orchestrator.testing import Call, Prices, Say, offline
from tests.parts import chromium_path
from tests.report.ledgers import month, write_ledger

IMAGES = Path(__file__).parent.parent / "docs" / "images"
WIDTH = 1180
MAX_USD = "0.026"
FILES = ["cart", "checkout", "coupons", "invoice", "ledger", "orders", "refunds", "search", "stock", "tax"]
PRICES = {
    EXAMPLE: Prices(input="2", output="10", cache_read="0.10", cache_write="2.50"),
    CURRENT_CHEAP: Prices(input="0.10", output="0.50", cache_read="0.01", cache_write="0.125"),
}
GUIDE = "Check rounding, currency and error handling in every function that touches money. " * 200


@tool
async def read_file(name: str) -> str:
    """Read a source file."""
    await anyio.sleep(0.08)
    return f"# {name}\n" + "total += price * quantity\n" * 120


def script(request):
    chance = random.Random(f"{request.prompt} {request.turn}")
    seconds = chance.uniform(0.25, 0.6)
    if EXAMPLE.endswith(request.model):
        return Say("Review each module." if request.turn == 0 else "Ten faults.", output_tokens=300, delay_seconds=0.5)
    if request.turn < 2:
        call = Call("read_file", name=request.prompt.split()[-1])
        return Say(calls=[call], output_tokens=chance.randint(200, 600), delay_seconds=seconds)
    return Say(
        "One fault, in how the total is rounded.", output_tokens=chance.randint(900, 1800), delay_seconds=seconds
    )


async def run() -> str:
    lead = Agent(EXAMPLE, name="lead", instructions="Lead a review.", max_output_tokens=512)
    reviewer = Agent(CURRENT_CHEAP, name="reviewer", instructions=GUIDE, tools=[read_file], max_output_tokens=4_096)
    events = []
    async with offline(script, prices=PRICES) as orch:
        session = await orch.start(lead, max_usd=MAX_USD)
        await session.run("Plan the review.")
        prompts = [f"Review {name}.py" for name in FILES]
        await session.fan_out(prompts, agent=reviewer, fresh=True, on_event=events.append)
        await session.run("Sum up.")
        report = await orch.report(session.id)
        assert report.cost.usd == orch.provider.invoice_usd
        assert any(isinstance(event, Waiting) for event in events)
        return report.html()


async def spend() -> str:
    async with offline("unused") as orch:
        await write_ledger(orch, month(20_000, ["acme", "globex", "initech", "umbrella", "hooli"], lose_every=15_000))
        return (await orch.spend("allowance,model,day", since="2025-01", until="2025-01")).html()


def picture(name: str, html: str, cards: int) -> None:
    """Of the page down to the end of that many cards."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "page.html")
        file.write_text(html, encoding="utf-8")
        with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium_path()) as browser:
            page = browser.new_page(viewport={"width": WIDTH, "height": 1200}, device_scale_factor=1.25)
            page.goto(file.as_uri())
            card = page.locator("section.card").nth(cards - 1).bounding_box()
            clip = {"x": 0, "y": 0, "width": WIDTH, "height": card["y"] + card["height"] + 13}
            page.screenshot(path=IMAGES / f"{name}.png", clip=clip)


def main() -> None:
    picture("report", anyio.run(run), 1)
    picture("spend", anyio.run(spend), 2)


if __name__ == "__main__":
    main()
