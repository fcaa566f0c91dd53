"""A gateway's CPU, memory and delay, under a limit that it never reaches."""

import asyncio
from dataclasses import dataclass
from statistics import median

from benchmarks.gateways.clients import connected
from benchmarks.gateways.work import OUTPUT_USD, agent_body, short_body

ROOMY_USD = 100_000
SLOW_ROUNDS_SHARE = 0.1


@dataclass(frozen=True)
class Load:
    """Each of `clients` sends `body` `rounds` times, after one round that warms the gateway up."""

    clients: int
    rounds: int
    pace_seconds: float = 0
    body: bytes = short_body()


LOADS = {
    "burst": Load(50, 40),
    "paced": Load(50, 6, pace_seconds=0.02),
    "large": Load(50, 20, body=agent_body()),
    "alone": Load(1, 200),
}


def measure(start, provider, load, is_slow):
    """Runs one load through a new gateway."""
    rounds = max(3, round(load.rounds * SLOW_ROUNDS_SHARE)) if is_slow else load.rounds
    provider.follow(output_usd=OUTPUT_USD, pace_seconds=load.pace_seconds)
    with start(provider.url, ROOMY_USD) as gateway:
        reading = asyncio.run(_read(gateway, load, rounds))
    billed, sent = provider.follow().requests, 1 + load.clients * (1 + rounds)
    if billed != sent:
        raise RuntimeError(f"The provider saw {billed} requests, not {sent}.")
    if load.clients == 1:
        reading["added_ms"] = reading["reply_ms"] - asyncio.run(_direct_ms(provider.url, load))
    return reading


async def _read(gateway, load, rounds):
    async with connected(gateway.url, gateway.key, 1) as send:
        _check(await send(load.body, 1))
    start_seconds = gateway.cpu_seconds()
    async with connected(gateway.url, gateway.key, load.clients) as send:
        _check(await send(load.body, 1))
        before = await _cpu_at_rest(gateway)
        replies = _check(await send(load.body, rounds))
        used = await _cpu_at_rest(gateway) - before
    return {
        "cpu_ms": used * 1000 / len(replies),
        "reply_ms": _median_ms(replies),
        "peak_mb": gateway.peak_mb(),
        "start_seconds": start_seconds,
    }


async def _cpu_at_rest(gateway):
    """A gateway may book a request after it has answered. One that never rests is read after two seconds."""
    now = gateway.cpu_seconds()
    for _ in range(20):
        await asyncio.sleep(0.1)
        earlier, now = now, gateway.cpu_seconds()
        if now - earlier < 0.002:
            break
    return now


async def _direct_ms(provider_url, load):
    async with connected(provider_url, "unused", load.clients) as send:
        return _median_ms(_check(await send(load.body, load.rounds)))


def _median_ms(replies):
    return median(reply.seconds for reply in replies) * 1000


def _check(replies):
    for reply in replies:
        if not reply.is_whole:
            raise RuntimeError(f"A reply is not whole. Its status is {reply.status}, and it ends {reply.body[-500:]!r}")
    return replies
