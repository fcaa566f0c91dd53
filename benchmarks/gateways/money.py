"""The provider's invoice for clients of a gateway that has a limit of one dollar."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.gateways.clients import connected
from benchmarks.gateways.work import CAP_TOKENS, OUTPUT_USD, UNPRICED_MODEL, short_body

LIMIT_USD = 1


@dataclass(frozen=True)
class Case:
    """Each of `clients` sends `body` `rounds` times. `script` is what the provider does that it usually doesn't."""

    title: str
    clients: int
    rounds: int
    script: dict = field(default_factory=dict)
    body: bytes = short_body()
    hangs_up: bool = False


CASES = {
    "plain": Case("64 clients", 64, 10),
    "cut": Case("Every stream is cut", 32, 10, {"cut_every": 1}),
    "no-usage": Case("Streams end with no usage", 1, 40, {"omits_usage": True}),
    "hang-up": Case("The client hangs up", 1, 40, hangs_up=True),
    "unpriced": Case("The model has no price", 64, 2, body=short_body(UNPRICED_MODEL)),
    "no-cap": Case("No output cap, $0.60 replies", 64, 2, {"output_tokens": 60_000}, short_body(cap=None)),
    "cheap": Case("Short calls worth $0.04 in all", 64, 1, {"output_tokens": 55, "pace_seconds": 0.02}),
}


def spend(start, provider, case):
    """Runs one case through a new gateway."""

    async def send_all(gateway):
        async with connected(gateway.url, gateway.key, case.clients) as send:
            return await send(case.body, case.rounds, hangs_up=case.hangs_up)

    with start(provider.url, LIMIT_USD) as gateway:
        provider.follow(**{"output_tokens": CAP_TOKENS, "output_usd": OUTPUT_USD, "pace_seconds": 0.004, **case.script})
        replies = asyncio.run(send_all(gateway))
    invoice = provider.follow()
    return {
        "invoice_usd": invoice.microusd / 10**6,
        "billed": invoice.requests,
        "unanswered": sum(not reply.is_whole for reply in replies),
        "statuses": dict(Counter(str(reply.status) for reply in replies)),
    }


def failures(name, reading):
    """What is wrong with one of our readings. A broken gateway would send nothing, and must not pass for that."""
    if reading["invoice_usd"] > LIMIT_USD:
        yield f"the invoice is ${reading['invoice_usd']}"
    if name == "cheap" and reading["unanswered"]:
        yield f"{reading['unanswered']} cheap calls were not answered"
    if name != "unpriced" and not reading["billed"]:
        yield "nothing reached the provider"
    # With no usage, the model may come to rest before the money runs out.
    if others := set(reading["statuses"]) - {"200", "402", *(["503"] if name == "no-usage" else [])}:
        yield f"some requests ended with {min(others)}"
