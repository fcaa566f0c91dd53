"""`fork` and `demo`, through the real command."""

import io
import os
import re
import signal
import tracemalloc
from collections import Counter
from decimal import Decimal

import pytest

from orchestrator.cli import demo
from orchestrator.cli.main import main
from orchestrator.home import find_home
from orchestrator.testing import Reject, Say
from tests.cli.process import command, command_with, data, on_terminal, parsed, read_until, started
from tests.cli.simulated import HAIKU, MODEL, simulate_fixture  # noqa: F401


def parent(*flags):
    return data("run", "Base", *MODEL, *flags)["session_id"]


@pytest.mark.slow
def test_forks_share_the_history_and_stop_at_the_groups_ceiling(simulate):
    provider = simulate(lambda request: Say(f"On {request.prompt}", output_tokens=1000, delay_seconds=0.05))
    session = parent("--max-usd", "5", "--max-output-tokens", "1000")
    before = provider.invoice_usd
    lines = "".join(f"task {number}" + ("\r\n\r\n", "\r", "\n")[number % 3] for number in range(20))
    results = data("fork", session, "--max-usd", "0.10", input=lines, code=3)["results"]
    done = {number: result["text"] for number, result in enumerate(results) if result["reason"] is None}
    assert done == {number: f"On task {number}" for number in done}
    assert Counter(result["reason"] for result in results) == {None: 6, "max_usd": 14}
    assert sum(result["cost_usd"] for result in results) == provider.invoice_usd - before <= Decimal("0.10")
    assert {request.first_prompt for request in provider.requests} == {"Base"}
    assert len(data("sessions", "--parent", session)["sessions"]) == 20


@pytest.mark.slow
def test_flags_apply_to_the_forks_and_leave_the_parent_alone(simulate):
    provider = simulate(Say("Fine.", delay_seconds=0.02))
    session = parent()
    flags = ["--model", HAIKU, "--concurrency", "1", "--max-usd-each", "0.25", "--fresh"]
    results = data("fork", session, *flags, "a", "b", "c")["results"]
    assert {result["max_usd"] for result in results} == {Decimal("0.25")}
    command("resume", session, "More")
    assert [(request.model.split("-")[1], request.first_prompt) for request in provider.requests[1:]] == [
        *(("haiku", "a"), ("haiku", "b"), ("haiku", "c"), ("sonnet", "Base"))
    ]
    assert provider.peak_in_flight == 1


def test_text_gives_each_answer_and_exits_with_the_first_failure(simulate):
    simulate(lambda request: {"bad": Reject(400), "long": "word " * 99}.get(request.prompt, "Fine."))
    session = parent("--max-output-tokens", "20")
    done = command("fork", session, "good", "bad", "long", code=1)
    assert re.findall(r"── \d\. (\w+)\n +(\w+)", done.stdout) == [
        *(("good", "completed"), ("bad", "failed"), ("long", "budget_exhausted"))
    ]
    assert done.stderr.splitlines()[-1].startswith("1 of 3 completed · cost $")
    lines = command("fork", session, "a", "b", "--output-format", "stream-json").stdout.splitlines()
    assert [parsed(line)["type"] for line in lines].count("finished") == len(parsed(lines[-1])["results"]) == 2


@pytest.mark.slow
def test_a_terminal_shows_each_agent_and_what_is_spent_held_and_left(simulate):
    provider = simulate(lambda request: Say("Some text.", gate=provider.gate if request.turn else None))
    with on_terminal("fork", parent(), "alpha", "[red]beta", "gamma", "--max-usd", "0.30") as (process, screen):
        for shown in ("alpha", "[red]beta", "gamma", "writing", "waiting for room", "spent $0.0000 · held $0.2"):
            screen.until(shown)
        screen.until("left $0.0")
        provider.gate.set()
        assert "3 of 3 completed" in screen.all()
        assert process.wait() == 0


@pytest.mark.slow
def test_ctrl_c_books_the_forks_in_flight_and_starts_no_more(simulate):
    provider = simulate(lambda request: Say("Some text.", gate=provider.gate if request.turn else None))
    session = parent("--max-usd", "1")
    before = provider.invoice_usd
    with started("fork", session, *"abcde", "--concurrency", "2", "--output-format", "json") as process:
        provider.wait_for_requests(3)
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "Waiting")
        provider.gate.set()
        results = parsed(process.stdout.read())["results"]
        assert process.wait() == 130
    assert [result["outcome"] for result in results] == ["cancelled"] * 5
    assert sum(result["cost_usd"] for result in results) == provider.invoice_usd - before
    assert len(provider.requests) == 3


@pytest.mark.slow
def test_results_are_printed_however_long_the_forks_take_to_stop(simulate):
    provider = simulate(lambda request: Say("Some text.", gate=provider.gate if request.turn else None))
    hasty = command_with(DRAIN_SECONDS=0, _LAST_WORD_SECONDS=0)
    with started("fork", parent(), *"abcde", "--concurrency", "1", "--output-format", "json", program=hasty) as process:
        provider.wait_for_requests(2)
        process.send_signal(signal.SIGINT)
        assert [result["outcome"] for result in parsed(process.stdout.read())["results"]] == ["cancelled"] * 5
        assert process.wait() == 130


@pytest.mark.slow
def test_a_third_ctrl_c_does_not_wait_for_the_results(simulate):
    provider = simulate(lambda request: Say("Some text.", gate=provider.gate if request.turn else None))
    with started("fork", parent(), *["a"] * 200, "--concurrency", "1", "--output-format", "json") as process:
        provider.wait_for_requests(2)
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "Waiting")
        # Held until both are pending, and of two kinds, since two of one kind would arrive as one.
        for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT):
            process.send_signal(number)
        assert "results" not in parsed(process.stdout.read())
        assert process.wait() == 130


def test_too_many_prompts_are_refused_without_splitting_them_all(monkeypatch, capsys):
    lines = b"ab\n" * 2_000_000
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines)))
    tracemalloc.start()
    try:
        assert main(["fork", "s_0"]) == 2
        assert tracemalloc.get_traced_memory()[1] < 10 * len(lines)
    finally:
        tracemalloc.stop()
    assert "at most 100,000 prompts" in capsys.readouterr().err


def test_the_demo_checks_its_claims_and_ignores_the_users_set_up(simulate):
    usual = simulate("Unsent")
    before = sorted(find_home().iterdir())
    variables = dict.fromkeys(("HTTP_PROXY", "ALL_PROXY", "ANTHROPIC_BASE_URL", "ORCHESTRATOR_RATES"), usual.url)
    shown = command("demo", env=os.environ | variables | {"ORCHESTRATOR_HMAC_KEY": "bad"}).stdout
    ours, invoice = (Decimal(re.search(rf"{name} +\$([\d.]+)", shown)[1]) for name in ("our cost", "invoice"))
    assert Decimal("0.90") < ours == invoice <= 1
    assert "simulated" in shown
    assert shown.count("✓") == 4
    assert sorted(find_home().iterdir()) == before
    assert not usual.requests


@pytest.mark.slow
def test_the_demo_fails_if_a_claim_does_not_hold(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_script", lambda request: Say("Too much.", output_tokens=90_000, ignore_cap=True))
    assert main(["demo", "--output-format", "json"]) == 1
    assert not parsed(capsys.readouterr().out)["scenes"][0]["holds"]
