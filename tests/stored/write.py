"""Write a small home folder that holds a little of all that is stored: `python -m tests.stored.write FOLDER`.

Its keys are public, and protect nothing. Each reply bills 1,000 tokens in and 100 out: $0.0045.
"""

import os
import shutil
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio

from orchestrator import Agent, Memory, Orchestrator, Usage, sign_card, tool
from orchestrator.testing import Call, Cut, Say, SimulatedProvider
from tests.stored import since_format_2
from tests.stored.since_format_2 import BILLED, MODEL

CARD_SECONDS = 60  # So that the card has expired whenever the folder is read.
FORKS = 40  # Enough entries for a checkpoint.


@tool(approval=True)
def give_refund(dollars: int) -> str:
    """Pay a customer back."""
    return f"Refunded ${dollars}."


plain = Agent(MODEL, instructions="Be brief.", max_output_tokens=1_000)
support = Agent(MODEL, name="support", tools=[give_refund], sources=[Memory(scope="acme")], max_output_tokens=1_000)


def model(request):
    if step := since_format_2.step_for(request):
        return step
    if request.tool_results:
        return Say(request.tool_results[0].text, **BILLED)
    if request.prompt.startswith("Refund"):
        return Say("", calls=[Call("give_refund", dollars=700)], **BILLED)
    if request.prompt == "Get cut.":
        return Cut("Half a rep", **BILLED)
    return Say(f"Noted: {request.prompt}" if len(request.prompt) < 30 else "The story so far.", **BILLED)


async def fill(home):
    await Memory(home / "memory.db", "acme").save("Refunds to Acme go by cheque.")
    await Memory(home / "memory.db", "other").save("Größe zählt.", "untrusted")
    async with Orchestrator(home=home) as orch:
        talk = await orch.start(plain, max_usd="2.00", key="talk")
        await talk.run("First: 日本語.")
        await (await talk.fork(max_usd="0.50", key="fork")).run("Aside.")
        await talk.fan_out([f"Part {number}." for number in range(FORKS)], max_usd="1.00")
        await talk.run("A long story. " * 200)
        await talk.run("Last.")
        (await talk.compact()).raise_for_outcome()
        await orch.resume(talk.id, max_usd="1.50")

    (home / "hmac.key").write_text(f"hmac1-{'2' * 64}\nhmac1-{'1' * 64}\n")  # As a rotation leaves it.
    async with Orchestrator(home=home) as orch:
        for key, verdict in (
            ("lost", {}),
            ("written-off", {"write_off": True}),
            ("attested", {"usage": Usage(**BILLED)}),
        ):
            session = await orch.start(plain, max_usd="1.00", key=key)
            await session.run("Hello.")
            await session.run("Get cut.")
            if verdict:
                await orch.reconcile(session.id, **verdict)

        allowance = await orch.allowance("acme", max_usd="25.00", period="month")
        refunded = await orch.start(support, max_usd="0.50", allowance=allowance, key="refunded")
        await orch.decide((await refunded.run("Refund me.", trust="untrusted")).approvals[0], approve=True)
        await refunded.run()
        await (await orch.start(support, max_usd="0.50", allowance=allowance, key="waiting")).run("Refund me.")

        job = {"agent": support, "key": "night", "max_usd": "5.00"}
        await orch.jobs.submit(items={"done": "Thanks.", "waiting": "Refund it."}, **job)
        await orch.jobs.work(agents={"support": support}, until_idle=True)
        await orch.jobs.submit(items={"queued": "Later."}, **job)


def write(home):
    home.mkdir()
    (home / "hmac.key").write_text(f"hmac1-{'1' * 64}\n")
    (home / "signing.key").write_text(f"signing1-{'0' * 64}\n")
    with SimulatedProvider(model) as provider:
        os.environ.clear()
        os.environ.update(provider.environment())
        sign_card(
            home,
            MODEL,
            input=3,
            output=15,
            context_window=200_000,
            search_fee=10,
            valid_from=datetime(2026, 1, 1, tzinfo=UTC),
            valid_until=datetime.now(UTC) + timedelta(seconds=CARD_SECONDS),
        )
        anyio.run(since_format_2.fill, home)
        anyio.run(fill, home)
    (home / "rates.lock").unlink()
    shutil.rmtree(home / "record.db-owners")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
