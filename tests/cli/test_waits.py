"""`waits` and `deliver`, through the real command. Each step is a process of its own."""

import shlex
from pathlib import Path

import pytest

from orchestrator.testing import Call
from tests.cli.process import command, data
from tests.cli.simulated import SONNET, simulate_fixture  # noqa: F401

AGENT = ("--agent", "waiter:agent")


@pytest.fixture
def waiter():
    Path("waiter.py").write_text(f'''
from orchestrator import Agent, Suspend, tool

@tool
def wait(key: str) -> str:
    """Wait."""
    raise Suspend(key=key, seconds=3600)

@tool(approval=True, approval_seconds=3600)
def pay() -> str:
    """Pay."""
    return "Paid."

agent = Agent({SONNET!r}, tools=[wait, pay])
''')


@pytest.mark.slow
def test_a_session_waits_and_the_command_that_it_names_delivers(simulate, waiter):
    provider = simulate([Call("wait", key="-it's $7"), "Done."])
    result = data("run", "Go.", *AGENT, code=6)
    session_id, [wait] = result["session_id"], result["waits"]
    assert "suspended (wait): wait waits for the delivery of" in command("resume", session_id, code=6).stderr
    assert command("waits").stdout.startswith(f"{wait['id']}  waiting    session {session_id}")
    assert command("waits", "--due").stdout == "No call is due.\n"
    assert "(waits)" in command("show", session_id).stdout

    named = shlex.split(result["message"].partition("Run: orchestrator ")[2].partition(" TEXT")[0])
    said = command(*named, "-", input="\ufeffPaid\nin full.").stdout
    assert said.endswith(f"to 1 call.\nTo go on, run: orchestrator resume {session_id}\n")
    assert "has come before" in command(*named, "Paid\nin full.").stdout
    assert [each["state"] for each in data("waits", session_id, "--due")["waits"]] == ["delivered"]
    assert data("resume", session_id)["text"] == "Done."
    assert [each.text for request in provider.requests for each in request.tool_results] == ["Paid\nin full."]


def test_a_delivery_that_is_too_long_is_refused(simulate):
    simulate([])
    assert "up to 1 MiB" in command("deliver", "k", "-", input="x" * (2**20 + 1), code=2).stderr
    assert data("deliver", "k", "-", input="x" * 2**20)["status"] == "kept"


def test_a_chat_says_what_it_waits_for_and_takes_a_note_with_a_yes(simulate, waiter):
    provider = simulate([Call("wait", key="paid-7"), Call("pay"), "Done."])
    said = command("chat", *AGENT, input="Go.\n/continue\nPay.\ny: Once.", code=6).stderr
    assert said.count("orchestrator deliver paid-7 TEXT\n/continue looks again") == 2
    assert provider.requests[-1].tool_results[-1].text.endswith("with a note: Once.]")


def test_an_approval_lists_its_time_limit_and_takes_a_note(simulate, waiter):
    provider = simulate([Call("pay"), "Done."])
    result = data("run", "Go.", *AGENT, code=5)
    assert "  decide by 20" in command("approvals", "list").stdout
    command("approvals", "approve", result["approvals"][0]["id"], "--note", "Once.")
    command("resume", result["session_id"])
    assert provider.requests[-1].tool_results[0].text.endswith("with a note: Once.]")
