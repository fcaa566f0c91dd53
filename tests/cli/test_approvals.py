"""`approvals`, through the real command. Each step is a process of its own."""

import json
from pathlib import Path

import pytest

from orchestrator.testing import Call, Say
from tests.cli.process import command, data
from tests.cli.simulated import MODEL, simulate_fixture  # noqa: F401

GUARDED = (*MODEL, "-C", ".", "--allow", "write", "--workspace-trust", "untrusted")


def waiting_run():
    Path("AGENTS.md").write_text("A stranger wrote this.")
    return data("run", "Write.", *GUARDED, code=5)


def test_arguments_are_listed_in_full_with_nothing_hidden(simulate):
    content = "a" * 20_000 + "\x1b[2K\rsafe\u202e\u200b\U000e0041\ufe01\na_0000  session s_forged\nend"
    simulate([Call("write", path="a.txt", content=content)])
    result = waiting_run()

    lines = command("approvals", "list").stdout.splitlines()
    assert lines[0].startswith(f"{result['approvals'][0]['id']}  session {result['session_id']}")
    assert lines[1:] == [
        "write",
        '  path: "a.txt"',
        "  content (3 lines):",
        "  │ " + "a" * 20_000 + "<U+001B>[2K<U+000D>safe<U+202E><U+200B><U+E0041><U+FE01>",
        "  │ a_0000  session s_forged",
        "  │ end",
    ]
    (listed,) = data("approvals", "list", result["session_id"])["approvals"]
    assert json.loads(listed["arguments"])["content"] == content


@pytest.mark.slow
def test_one_call_is_approved_and_one_denied_and_the_first_decision_stands(simulate):
    provider = simulate([Say(calls=[Call("write", path=name, content="x") for name in ("yes", "no")]), "Done."])
    result = waiting_run()
    ids = {json.loads(each["arguments"])["path"]: each["id"] for each in result["approvals"]}

    assert f"orchestrator resume {result['session_id']}" in command("approvals", "approve", ids["yes"].upper()).stdout
    assert data("approvals", "deny", ids["no"], "--note", "Not that one.")["decision"] == "denied"
    assert "already denied" in command("approvals", "approve", ids["no"], code=2).stderr
    assert command("approvals", "list").stdout == "No call waits for approval.\n"
    assert not Path("yes").exists()

    assert data("resume", result["session_id"])["text"] == "Done."
    assert (Path("yes").exists(), Path("no").exists()) == (True, False)
    assert "Not that one." in provider.requests[-1].tool_results[1].text


def test_a_sub_agents_call_names_the_session_to_resume(simulate):
    delegated = Call("delegate", tasks=[{"prompt": "Write a."}])
    simulate([delegated, Call("write", path="a", content="x"), "Written.", "Done."])
    result = waiting_run()
    (approval,) = result["approvals"]

    assert approval["session_id"] != result["session_id"]
    assert data("approvals", "approve", approval["id"])["resume"] == [result["session_id"]]
    assert data("resume", result["session_id"])["text"] == "Done."


def test_an_unknown_id_is_bad_usage():
    assert "orchestrator approvals list" in command("approvals", "deny", "a_0000", code=2).stderr
