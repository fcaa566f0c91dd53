"""What the commands say of a run that went on without something, or that couldn't start."""

from pathlib import Path

import pytest

from orchestrator.testing import Call
from tests.cli.process import command, data
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401

APP = f'''
from pathlib import Path
from orchestrator import Agent, ToolContext, tool

@tool(approval=True)
def pay(ctx: ToolContext[dict], amount: int) -> str:
    """Pay."""
    with open(ctx.deps["book"], "a") as book:
        print(amount, file=book)
    return "Paid."

agent = Agent("{SONNET}", tools=[pay])
shop = {{"book": "paid.txt"}}
'''


@pytest.mark.slow
def test_a_broken_skill_is_named_by_run_fork_and_chat(simulate):
    simulate("Done.")
    (folder := Path(".agents/skills/deploy")).mkdir(parents=True)
    (folder / "SKILL.md").write_text("No front matter.")
    result = data("run", "Hi", *MODEL, "-C", ".")
    [warning] = result["warnings"]
    assert "deploy/SKILL.md" in warning
    assert command("resume", result["session_id"], "More").stderr.count(warning) == 1
    assert command("fork", result["session_id"], "One", "Two").stderr.count(warning) == 1
    chat = command("chat", *MODEL, "-C", ".", input="One\nTwo\n")
    assert (chat.stdout + chat.stderr).count("deploy/SKILL.md") == 1


@pytest.mark.slow
def test_deps_are_named_once_and_an_approved_call_runs_once_after_from(simulate):
    provider = simulate(lambda request: "Done." if request.turn else Call("pay", amount=700))
    Path("app.py").write_text(APP)
    assert "--deps" in command("run", "Pay.", "--agent", "app:agent", code=2).stderr
    assert (provider.requests, data("sessions")["sessions"]) == ([], [])

    waiting = data("run", "Pay.", "--agent", "app:agent", "--deps", "app:shop", "--max-usd", "1", code=5)
    command("approvals", "approve", waiting["approvals"][0]["id"])
    for _ in range(2):
        assert data("run", "--from", waiting["session_id"], "--max-usd", "1")["text"] == "Done."
    assert Path("paid.txt").read_text() == "700\n"


@pytest.mark.parametrize("words", [("run", "Hi"), ("fork", "Hi")])
def test_a_ceiling_with_no_card_sends_nothing_and_the_cost_is_unknown(simulate, words):
    provider = simulate("Done.")
    flags = ("--model", "anthropic:unsigned", "--max-usd", "1")
    if words[0] == "fork":
        [result] = data("fork", data("run", "Hi", *MODEL)["session_id"], "More", *flags, code=4)["results"]
    else:
        result = data(*words, *flags, code=4)
    assert [result[name] for name in ("cost_usd", "cost_status", "cost_reason")] == [
        None,
        "unknown",
        "no_verified_rate_card",
    ]
    assert "unsigned" not in [request.model for request in provider.requests]


def test_wrap_up_under_a_shared_ceiling_alone_is_said_to_do_nothing(simulate):
    simulate("Done.")
    for words in (("fork", data("run", "Hi.", *MODEL)["session_id"], "Go."), ("jobs", "submit", "Go.", *MODEL)):
        assert "only under --max-usd-each" in command(*words, "--wrap-up", "--max-usd", "1").stderr
        assert "warning" not in command(*words, "--wrap-up", "--max-usd-each", "1").stderr
