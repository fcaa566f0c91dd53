"""The README's quick start, word for word, with cards drafted from list prices and a provider that bills its own."""

import re
import shlex
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from orchestrator.providers.models import CURRENT, CURRENT_CHEAP, EXAMPLE
from orchestrator.testing import Call, Prices, Say, SimulatedProvider
from tests.cli.children import ASKING, without_detours
from tests.cli.process import command, data

README = (Path(__file__).parent.parent / "README.md").read_text()
EXEC_PAGE = (Path(__file__).parent.parent / "docs/exec.md").read_text()
# What each provider publishes: prices, the window and the output limit, and the tokens of its largest image.
PUBLISHED = {
    "anthropic:claude-sonnet-5-6": (Prices(2, 10, "0.10", "2.50", 4), 1_000_000, 128_000, 4_784),
    "anthropic:claude-haiku-5-5": (
        Prices("0.10", "0.50", "0.01", "0.125", "0.20", {100_000: Prices("0.50", "2.50", "0.05", "0.625", 1)}),
        1_000_000,
        128_000,
        4_784,
    ),
    "openai:gpt-6.2-sol": (
        Prices(2, 10, "0.10", "2.50", above={272_000: Prices(4, 15, "0.20", 5)}),
        1_050_000,
        128_000,
        36_000,
    ),
    "gemini:gemini-3.8-flash": (Prices("1.50", "7.50", "0.15"), 1_000_000, 65_536, 2_240),
}
RATES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")

every_current_model = pytest.mark.parametrize("model", [*CURRENT.values(), CURRENT_CHEAP])


def readme_command(start, model):
    """The words after `orchestrator` of the README's first command that starts so, for `model`."""
    line = re.search(rf"\borchestrator ({start} [^`\n]*)", README)[1]
    assert EXAMPLE in line
    return shlex.split(line.replace(EXAMPLE, model), comments=True)


def answer(request):
    if request.tools and request.messages[-1].role == "user":
        return Call("read", path="test_slow.py")
    return Say("It is even. " * 40)


@pytest.fixture
def provider(model, monkeypatch, tmp_path):
    """It has only the variables that the README's reader sets, and the base URL."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project/test_slow.py").write_text("def test_slow():\n" + "    sleep(1)\n" * 600)
    monkeypatch.chdir(tmp_path / "project")
    prices, window, *_ = PUBLISHED[model]
    with SimulatedProvider(answer, prices={model: prices}, window_tokens=window) as provider:
        for name, value in provider.environment().items():
            monkeypatch.setenv(name, value)
        command(*readme_command("rates sign", model), "--yes")
        yield provider


@every_current_model
def test_the_draft_has_what_the_provider_publishes(model):
    prices, window, output_limit, largest_image = PUBLISHED[model]

    card = data(*readme_command("rates sign", model), "--yes")["cards"][0]

    assert (card["state"], card["context_window"], card["output_limit"]) == ("active", window, output_limit)
    assert card["image_tokens"] >= largest_image
    assert card["rates"] == [
        {"above_input_tokens": start} | {name: (rate := getattr(tier, name)) and Decimal(rate) for name in RATES}
        for start, tier in ({0: prices} | prices.above).items()
    ]


@pytest.mark.slow
@every_current_model
def test_the_program_answers_every_prompt_at_the_cost_of_its_invoice(model, provider):
    program = re.search(r"^```python\n(.*?)^```", README, re.M | re.S)[1]
    assert EXAMPLE in program

    ran = subprocess.run(
        [sys.executable, "-c", program.replace(EXAMPLE, model)], capture_output=True, text=True, timeout=240
    )

    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.startswith("It is even.")
    assert Decimal(ran.stdout.rpartition("$")[2]) == provider.invoice_usd
    (session,) = data("sessions")["sessions"]
    report = data("report", session["session_id"])
    assert 0 < provider.invoice_usd <= report["ceiling"]["max_usd"]
    children = [account["state"] for account in report["accounts"][1:] if account["kind"] == "session"]
    assert children == ["completed"] * len(provider.requests) and len(children) > 1


@every_current_model
def test_the_command_reads_the_repository_and_answers_at_the_cost_of_its_invoice(model, provider):
    result = data(*readme_command("run", model))

    assert (result["outcome"], result["warnings"]) == ("completed", [])
    assert 0 < result["cost_usd"] == provider.invoice_usd <= result["max_usd"]
    assert "sleep(1)" in provider.requests[-1].tool_results[0].text


@pytest.mark.parametrize("model", [EXAMPLE])
def test_exec_runs_an_existing_program_at_the_cost_of_its_invoice(model, provider):
    words = shlex.split(re.search(r"\borchestrator (exec --max-usd .* python \w+\.py)", README + EXEC_PAGE)[1])
    Path(words[-1]).write_text(f"import os\n{ASKING}\nprint(ask({model.partition(':')[2]!r}))")

    done = command(*words[:-2], sys.executable, words[-1], env=without_detours())

    assert done.stdout == "200\n"
    assert 0 < Decimal(re.match(r"cost \$([\d.]+) ", done.stderr)[1]) == provider.invoice_usd
