"""`orchestrator demo`: the real stack against a simulated provider. Every figure is measured, every claim checked."""

import argparse
import json
import logging
import os
import signal
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
from rich.console import Console
from rich.text import Text

from actors.errors import OrchestratorError
from actors.money import format_usd, parse_usd
from orchestrator.agent import Agent
from orchestrator.cli.board import bar
from orchestrator.cli.output import add_output_format, note, say, say_json
from orchestrator.cli.progress import with_progress
from orchestrator.providers.models import EXAMPLE
from orchestrator.providers.routes import resolve_route
from orchestrator.running.session import Session
from orchestrator.testing import Call, Cut, OfflineOrchestrator, ReceivedRequest, Say, SimulatedProvider, Step, offline
from orchestrator.testing.offline import sign_simulated_card
from orchestrator.tools.function import tool

AGENTS = 64
MAX_USD = Decimal("1.00")
EXEC_MAX_USD = Decimal("0.25")
# It knows nothing of us, sets no output cap, and asks until it gets an error.
RUNAWAY = """
import json, os, urllib.request
url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", os.environ["OPENAI_API_KEY"]
body = json.dumps({"model": "simulated", "messages": [{"role": "user", "content": "Try again."}]})
for _ in range(100):
    urllib.request.urlopen(urllib.request.Request(url, body.encode(), {"Authorization": "Bearer " + key})).read()
"""
_FOR_PYTHON = ("PYTHON", "LD_", "DYLD_", "PATH", "HOME", "LANG", "LC_")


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
    logger = logging.getLogger("orchestrator")
    logger.addFilter(_is_for_the_viewer)
    try:
        scenes = anyio.run(_play, as_text)
    finally:
        logger.removeFilter(_is_for_the_viewer)
        signal.signal(signal.SIGTERM, before)
    if not as_text:
        say_json({"simulated": True, "scenes": scenes})
    if all(scene.holds for scene in scenes):
        return 0
    note("error: A claim of the demo did not hold. That is a fault in orchestrator; please report it.")
    return 1


def _is_for_the_viewer(record: logging.LogRecord) -> bool:
    """A log filter that drops the warning about waits: the agents are meant to wait, and the viewer has no cap to
    lower."""
    return not record.getMessage().startswith("event=group_waited")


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
    show(await _exec())
    if as_text:
        _print(
            Text(),
            Text("Next, with a real model and its key:", "bold"),
            Text(f"   orchestrator rates sign {EXAMPLE}"),
            Text("   orchestrator exec --max-usd 5 -- python your_app.py"),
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


async def _exec() -> Scene:
    with (
        TemporaryDirectory(prefix="orchestrator-") as home,
        SimulatedProvider(Say("Still failing.", output_tokens=2_400)) as provider,
    ):
        model, result_file = "openai-chat:simulated", Path(home, "result.json")
        sign_simulated_card(Path(home), resolve_route(model, provider.base_url(model)), provider)
        # Only what Python itself needs: no proxy, key or record of the user's.
        environment = {name: value for name, value in os.environ.items() if name.startswith(_FOR_PYTHON)}
        environment |= provider.environment() | {"ORCHESTRATOR_HOME": home, "no_proxy": "*"}
        words = ["exec", "--max-usd", str(EXEC_MAX_USD), "--result", str(result_file), "--", sys.executable, "-c"]
        done = await anyio.run_process(
            [sys.executable, "-m", "orchestrator", *words, RUNAWAY], env=environment, check=False
        )
        if not result_file.exists():
            raise OrchestratorError(f"The demo couldn't run `exec`: {done.stderr.decode(errors='replace').strip()}")
        result = json.loads(result_file.read_bytes(), parse_float=Decimal)
    return Scene(
        f"`orchestrator exec --max-usd {EXEC_MAX_USD}` runs another program, which is stuck in a loop",
        {
            "the program": f"{len(provider.requests)} requests answered, then {result['outcome']}",
            "exit code": str(done.returncode),
            "our cost": f"${result['cost_usd']}",
            "provider's invoice": _dollars(provider.invoice_usd),
        },
        "The ceiling held for code that knows nothing of it.",
        done.returncode == 3 and 0 < provider.invoice_usd == result["cost_usd"] <= EXEC_MAX_USD,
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
