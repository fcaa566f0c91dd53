"""Flags that hold an agent back hold for all that it passes work to."""

from pathlib import Path

import pytest

from orchestrator.testing import Call
from tests.cli.process import command, data
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401

TEAM = f"""
from orchestrator import Agent, Workspace, delegate, handoff

def agent(role, *tools, **more):
    return Agent("{SONNET}", instructions=role, tools=tools, **more)

writer = agent("writer", workspace=Workspace(".", allow=["write", "edit"]))
delegates = agent("delegates", delegate(agents={{"next": writer}}))
hands_over = agent("hands_over", handoff(agents={{"next": writer}}))
hands_over_first = agent("hands_over", handoff(agents={{"next": delegates}}))
delegates_first = agent("delegates", delegate(agents={{"next": hands_over}}))
"""
LEADS = ["delegates", "hands_over", "hands_over_first", "delegates_first"]


def passing_on(request):
    last = request.tool_results[0] if request.tool_results else None
    if "hands_over" in request.system:
        return Call("handoff", agent="next")
    if last and last.name != "handoff":
        return "Done."
    if "delegates" in request.system:
        return Call("delegate", tasks=[{"agent": "next", "prompt": "Write."}])
    return Call("write", path="note.txt", content="Here.")


@pytest.fixture
def provider(simulate):
    Path("team.py").write_text(TEAM)
    return simulate(passing_on)


def may_change(provider):
    request = next(each for each in reversed(provider.requests) if each.system.startswith("writer"))
    return {"write", "edit", "shell"}.intersection(request.tool_names)


@pytest.mark.slow
@pytest.mark.parametrize("lead", LEADS)
def test_allow_none_holds_for_the_team_and_for_a_member_resumed_by_its_id(provider, lead):
    top = data("run", "--agent", f"team:{lead}", "--allow", "none", "Go.")["session_id"]
    assert (may_change(provider), Path("note.txt").exists()) == (set(), False)
    for child in data("sessions", "--parent", top)["sessions"]:
        command("resume", child["session_id"], "Again.")
        assert (provider.requests[-1].system[:6], may_change(provider)) == ("writer", set())


@pytest.mark.parametrize("lead", LEADS[:2])
def test_a_flag_narrows_the_team_and_never_widens_it(provider, lead):
    Path("AGENTS.md").write_text("A stranger's orders.")
    flags = ("--allow", "write,shell", "--workspace-trust", "untrusted")
    done = command("run", "--agent", f"team:{lead}", *flags, "Go.", code=5)
    assert (may_change(provider), "write needs approval" in done.stderr) == ({"write"}, True)
    assert not [each for each in provider.requests if "stranger's orders" in each.system]


def test_the_team_of_another_agent_goes_no_further_than_the_session_could(provider):
    top = data("run", *MODEL, "-C", ".", "Go.")["session_id"]
    command("resume", top, "--agent", "team:delegates", "Again.")
    assert (may_change(provider), Path("note.txt").exists()) == (set(), False)


@pytest.mark.slow
@pytest.mark.parametrize("lead", ["hands_over", "hands_over_first"])
def test_the_agent_in_charge_goes_on_in_the_folder_where_the_session_began(provider, tmp_path, lead):
    top = data("run", "--agent", f"team:{lead}", "Go.")["session_id"]
    Path("note.txt").unlink()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    command("resume", top, "Again.", cwd=elsewhere)
    assert (Path("note.txt").exists(), list(elsewhere.iterdir())) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("lead", LEADS[:2])
def test_a_batch_must_name_its_trust_if_any_of_the_team_may_write(provider, lead):
    words = ("jobs", "submit", "--each", "-", "--name", "lines", "--agent", f"team:{lead}", "--max-usd", "5")
    assert "--trust untrusted" in command(*words, input='"a"', code=2).stderr
    command(*words, "--allow", "none", input='"a"')
    command("worker", "--exit-when-idle")
    assert (may_change(provider), Path("note.txt").exists()) == (set(), False)
