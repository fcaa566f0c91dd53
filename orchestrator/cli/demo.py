"""`orchestrator demo`: the real stack against a simulated provider. Every figure is measured, every claim checked."""

import argparse
import signal
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import anyio
from rich.console import Console
from rich.text import Text

from actors.money import format_usd, parse_usd
from orchestrator.agent import Agent
from orchestrator.cli.output import add_output_format, note, say, say_json
from orchestrator.cli.progress import bar, with_progress
from orchestrator.providers.models import EXAMPLE
from orchestrator.running.session import Session
from orchestrator.testing import Call, Cut, OfflineOrchestrator, ReceivedRequest, Say, Step, offline
from orchestrator.tools.function import tool

AGENTS = 64
MAX_USD = Decimal("1.00")


@dataclass(frozen=True, slots=True)
class Scene:
    """One part of the demo: its figures, its claim, and whether that held."""

    title: str
    figures: dict[str, str]
    claim: str
    holds: bool


@tool
async def read_file(name: str) -> str:
    """Read a source file."""
    return f"# {name}\n" + "total += price * quantity\n" * 80


REVIEWER = Agent("anthropic:simulated", instructions="Review code.", tools=[read_file], max_output_tokens=4_096)


def _script(request: ReceivedRequest) -> Step:
    if "flaky" in request.prompt:
        return Cut("The first fault is in", output_tokens=2_000)
    if not request.tool_results:
        return Say(calls=[Call("read_file", name=request.prompt.split()[-1])], delay_seconds=0.05)
    return Say("Two faults, both in how the total is rounded.", output_tokens=2_400, chunks=4, chunk_seconds=0.04)


def configure_demo(parser: argparse.ArgumentParser) -> None:
    add_output_format(parser)
    parser.set_defaults(handler=_demo)


def _demo(arguments: argparse.Namespace) -> int:
    as_text = arguments.output_format == "text"
    before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        scenes = anyio.run(_play, as_text)
    finally:
        signal.signal(signal.SIGTERM, before)
    if not as_text:
        say_json({"simulated": True, "scenes": scenes})
    if all(scene.holds for scene in scenes):
        return 0
    note("error: A claim of the demo did not hold. That is a fault in orchestrator; please report it.")
    return 1


async def _play(as_text: bool) -> list[Scene]:
    scenes: list[Scene] = []

    def show(scene: Scene, *lines: Text) -> None:
        scenes.append(scene)
        if as_text:
            _print(
                Text(),
                Text(f"{len(scenes)}. {scene.title}", "bold"),
                *(Text.assemble((f"   {name:<20}", "dim"), figure) for name, figure in scene.figures.items()),
                *lines,
                Text(f"   ✓ {scene.claim}", "green") if scene.holds else Text(f"   ✗ Untrue: {scene.claim}", "red"),
            )

    if as_text:
        _print(
            Text("The real orchestrator, against a simulated provider that keeps its own invoice.", "bold"),
            Text("No key, no network and no real money. Your home folder is left alone.", "dim"),
        )
    async with offline(_script) as orch:
        session = await orch.start(REVIEWER, max_usd=MAX_USD)
        scene = await _fan_out(orch, session)
        invoice = orch.provider.invoice_usd
        show(scene, Text.assemble(" " * 23, bar(MAX_USD, invoice), (f" {invoice / MAX_USD:.1%} of the ceiling", "dim")))
        show(await _cut_stream(orch))
        show(await _replay(orch, session, invoice))
    if as_text:
        _print(
            Text(),
            Text("Next, with a real model and its key:", "bold"),
            Text(f"   orchestrator rates sign {EXAMPLE}"),
            Text(f'   orchestrator run "Hello" --model {EXAMPLE} --max-usd 1'),
        )
    return scenes


async def _fan_out(orch: OfflineOrchestrator, session: Session[Any, Any]) -> Scene:
    prompts = [f"Review module_{number}.py" for number in range(1, AGENTS + 1)]
    results = await with_progress(orch, AGENTS, lambda on_event: session.fan_out(prompts, on_event=on_event))
    done = sum(result.outcome == "completed" for result in results)
    stopped = sum(result.reason == "max_usd" for result in results)
    cost, provider = await session.cost(), orch.provider
    return Scene(
        f"{AGENTS} agents share one ceiling of ${MAX_USD}",
        {
            "agents": f"{done} finished, {stopped} stopped at the ceiling",
            "requests": f"{len(provider.requests)}, up to {provider.peak_in_flight} at once",
            "our cost": str(cost),
            "provider's invoice": _dollars(provider.invoice_usd),
        },
        "The ceiling held, and our cost equals the invoice.",
        cost.usd == provider.invoice_usd <= MAX_USD and done > 0 and stopped == AGENTS - done > 0,
    )


async def _cut_stream(orch: OfflineOrchestrator) -> Scene:
    provider, billed_before = orch.provider, orch.provider.invoice_usd
    session = await orch.start(REVIEWER, max_usd=MAX_USD)
    cut = await (await session.fork()).run("Review flaky.py")
    billed, sent_before = provider.invoice_usd - billed_before, len(provider.requests)
    sibling = await (await session.fork()).run("Review next.py")
    sent = len(provider.requests) - sent_before
    return Scene(
        "Under a new ceiling, a stream is cut before its usage arrives",
        {
            "provider's invoice": _dollars(billed),
            "our cost": f"{cut.cost_status} ({cut.cost_reason}), at most ${cut.upper_bound_usd}",
            "the next agent": f"{sibling.outcome}, {sent} requests sent",
        },
        "The loss is not counted as $0, and the ceiling closed.",
        cut.cost_usd is None
        and 0 < billed <= (cut.upper_bound_usd or 0)
        and sibling.outcome == "cost_unknown"
        and not sent,
    )


async def _replay(orch: OfflineOrchestrator, session: Session[Any, Any], invoice_usd: Decimal) -> Scene:
    trusted, untrusted = await orch.replay(session.id), await orch.replay(session.id, trust=False)
    return Scene(
        f"The first run is replayed from its {trusted.entries} sealed ledger entries",
        {"with the key": str(trusted.cost), "without it": f"{untrusted.cost.status} ({untrusted.cost.reason})"},
        "The record gives the same cost, but only once its seals are verified.",
        trusted.cost.usd == invoice_usd and untrusted.cost.reason == "unverified_record",
    )


def _dollars(usd: Decimal) -> str:
    return format_usd(parse_usd(usd))


def _print(*lines: Text) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for line in lines:
        if console.is_terminal:
            console.print(line)
        else:
            say(line.plain)
