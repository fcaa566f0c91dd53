"""examples/research.py, with cards signed by the commands in its docstring."""

import json
import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import anyio
import pytest

from orchestrator.cli.main import main
from orchestrator.testing import Call, Page, Prices, Say, SimulatedProvider, pdf

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "research.py"
PRICES = {
    "claude-sonnet-5-6": Prices("2", "10", "0.10", "2.50"),
    "claude-haiku-5-5": Prices("1", "5", "0.10", "1.25"),
}
RATES = ("input", "output", "cache-read", "cache-write")
TRIAL = Page("https://example.com/trial", "A trial", "They work at -25 C. " * 2_000)
TASKS = [{"agent": "searcher", "prompt": prompt} for prompt in ("costs", "cold\x1b[2J")]
TASKS += [{"agent": "reader", "prompt": name} for name in ("a.pdf", "b.pdf")]
FINDINGS = [("They work in the cold.", TRIAL.url), ("Bills fall.", "b.pdf"), ("All agree.", "https://made.up")]


def answer(request):
    if "sonnet" in request.model:
        findings = [{"claim": claim, "source": source} for claim, source in FINDINGS]
        return json.dumps({"answer": "Yes.", "findings": findings}) if request.turn else Call("delegate", tasks=TASKS)
    if request.web_search:
        return Say("They work in the cold.", searches={request.prompt: [TRIAL]})
    name = request.first_prompt[:5]
    return json.dumps([{"claim": "Bills fall.", "source": name}]) if request.turn else Call("read_pdf", name=name)


@pytest.fixture
def research(tmp_path):
    """Gives a function that runs the example against a script, and returns the process and the provider."""
    for name, pages in (("a.pdf", 3), ("b.pdf", 40)):
        (tmp_path / name).write_bytes(pdf(*["Bills fall."] * pages))

    def run(script, *arguments):
        with SimulatedProvider(script, prices=PRICES, window_tokens=1_000_000) as provider:
            for command in re.findall(r"orchestrator (rates sign .*)", EXAMPLE.read_text()):
                prices = PRICES[command.split()[2].partition(":")[2]]
                flags = [f"--{name}={getattr(prices, name.replace('-', '_'))}" for name in RATES]
                assert main([*command.split(), *flags, "--search-fee=10", f"--base-url={provider.url}", "--yes"]) == 0
            command = [sys.executable, EXAMPLE, "Do heat pumps pay?", "a.pdf", "b.pdf", *arguments]
            environment = os.environ | provider.environment()
            return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True), provider

    return run


def cost_in(ran):
    return Decimal(re.search(r"Cost: \$(\d+\.\d+)", ran.stderr)[1])


def test_specialists_search_and_read_at_once_and_the_cost_is_the_invoice(research):
    begun, all_begun = [], anyio.Event()

    async def script(request):
        if "haiku" in request.model and not request.turn:
            begun.append(request)
            if len(begun) == len(TASKS):
                all_begun.set()
            await all_begun.wait()
        return answer(request)

    ran, provider = research(script)

    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.splitlines()[2:] == [
        "Yes.",
        "",
        "- They work in the cold. (https://example.com/trial)",
        "- Bills fall. (b.pdf)",
        "- All agree. (no source found)",
    ]
    progress = ran.stderr.splitlines()[:-1]
    assert {"searcher searched for 'costs'", """reader opens '{"name":"b.pdf"}'"""} < set(progress)
    assert (progress.count("searcher: done"), progress.count("reader: done"), "\x1b" in ran.stderr) == (2, 2, False)
    assert cost_in(ran) == provider.invoice_usd
    assert sum(request.usage.web_searches for request in provider.requests) == 2
    assert sorted(one.pages for request in provider.requests for one in request.documents) == [3, 40]
    last = provider.requests[-1]
    assert (TRIAL.url in last.tool_results[0].text, list(last.output_schema["properties"])) == (
        True,
        ["answer", "findings"],
    )


def test_a_folder_of_papers_is_read_in_one_call(research, tmp_path):
    names = [f"{letter}.pdf" for letter in "cdefghijklmn"]
    for name in names:
        (tmp_path / name).write_bytes(pdf(name))
    tasks = TASKS + [{"agent": "reader", "prompt": name} for name in names]

    def script(request):
        return Call("delegate", tasks=tasks) if "sonnet" in request.model and not request.turn else answer(request)

    ran, provider = research(script, *names)
    assert (ran.returncode, ran.stderr.count("reader: done"), cost_in(ran)) == (0, 14, provider.invoice_usd)


def test_a_small_ceiling_holds_and_the_lead_still_answers(research):
    ran, provider = research(answer, "--max-usd", "0.12")
    assert ran.returncode == 0, ran.stderr
    assert cost_in(ran) == provider.invoice_usd <= Decimal("0.12")
    assert "searcher: done" not in ran.stderr
    assert "- They work in the cold. (no source found)" in ran.stdout


def test_a_missing_pdf_is_named_before_anything_is_sent(research):
    ran, provider = research(answer, "absent.pdf")
    assert (ran.returncode, provider.requests, "Traceback" in ran.stderr) == (2, [], False)
    assert "absent.pdf" in ran.stderr
