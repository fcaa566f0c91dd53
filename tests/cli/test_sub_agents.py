"""Sub-agents, searches and reasoning as commands show them, and specialists in sessions that commands resume."""

from decimal import Decimal
from pathlib import Path

import pytest

from orchestrator import Replied, Started, SubAgentEvent, ToolCalled, Usage
from orchestrator.cli.board import Board
from orchestrator.testing import Call, Page, Reject, Say
from tests.cli.process import command, data, parsed, started
from tests.cli.simulated import HAIKU, MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.cli.tmux import in_tmux

TEAM = f"""
import os
from orchestrator import Agent, WebSearch, Workspace, delegate

def delete(path: str) -> None:
    os.remove(path)

def launch() -> None: ...

cleaner = Agent("{HAIKU}", tools=[delete, WebSearch(max_uses=1)])
writer = Agent("{HAIKU}", workspace=Workspace(".", allow=["write"]))
lead = Agent("{SONNET}", tools=[launch, delegate(agents={{"cleaner": cleaner, "writer": writer}})])
"""
LEAD = ("--agent", "team:lead", "--max-usd", "50")
PAGE = Page("https://example.org/logs", "Old \x1b]0;retitled\x07logs", "Remove them.")


def hand_to(name):
    return Call("delegate", tasks=[{"agent": name, "prompt": "Tidy"}])


def tidying(request):
    if request.prompt != "Tidy":
        return "All good." if request.turn else hand_to("cleaner")
    return Say("The child's words.", searches={"old logs": [PAGE]}) if request.turn else Call("delete", path="old.log")


@pytest.fixture
def team(simulate):
    Path("team.py").write_text(TEAM)
    Path("old.log").touch()
    return simulate


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "chat"])
def test_a_sub_agent_that_deletes_a_file_is_seen_doing_so(team, name):
    team(tidying)
    with in_tmux(name, *LEAD, *(["Clean up."] if name == "run" else [])) as terminal:
        if name == "chat":
            terminal.enter("Clean up.")
        screen = terminal.until("\ncost $")
        assert b"\x1b]0;" not in terminal.written(b"source: ")

    lines = [line for line in screen.splitlines() if line]
    start = lines.index("  [cleaner 1] started: Tidy")
    assert [line.partition("$")[0].replace('": "', '":"') for line in lines[start + 1 : start + 6]] == [
        '  [cleaner 1] → delete {"path":"old.log"}',
        "  [cleaner 1] ⌕ searched the web: old logs (1 page)",
        "  [cleaner 1] completed, cost ",
        "All good.",
        "source: https://example.org/logs (Old \ufffd]0;retitled\ufffdlogs)",
    ]
    assert ("child's words" in screen, Path("old.log").exists()) == (False, False)


def test_a_pipe_gets_only_the_leads_answer_and_json_lines_end_with_its_result_alone(team):
    team(tidying)
    done = command("run", *LEAD, "Clean up.")
    assert (done.stdout, "[cleaner 1] → delete" in done.stderr) == ("All good.\n", True)

    events = list(map(parsed, command("run", *LEAD, "Again.", "--output-format", "stream-json").stdout.splitlines()))
    assert [each for each in events if each["type"] == "finished"] == events[-1:]
    wrapped = [each for each in events if each["type"] == "sub_agent"]
    assert {(each["agent"], each["parent_id"], each["depth"]) for each in wrapped} == {
        ("cleaner", events[-1]["session_id"], 1)
    }
    assert wrapped[-1]["event"]["result"]["text"] == "The child's words."


@pytest.mark.slow
def test_reasoning_shows_while_it_lasts_and_is_no_part_of_the_answer(simulate):
    simulate(lambda request: Say("Yes.", reasoning="Weighing it up. " * 20, chunks=20, chunk_seconds=0.05))
    with in_tmux("run", *MODEL, "Well?") as terminal:
        assert terminal.until("exit 0").startswith("… reasoning\nYes.\ncost ")
    with in_tmux("chat", *MODEL) as terminal:
        terminal.enter("Well?")
        assert "Weighing" not in terminal.until("\ncost $")
        assert b"reasoning: " in terminal.written(b"Yes.")


def only_child():
    lead = data("sessions")["sessions"][-1]["session_id"]
    [child] = data("sessions", "--parent", lead)["sessions"]
    return lead, child["session_id"]


@pytest.mark.slow
def test_a_specialist_resumed_by_its_id_has_its_own_tools_and_none_of_its_leads_flags(team):
    provider = team(tidying)
    command("run", *LEAD, "-C", ".", "--allow", "write", "Clean up.")
    _, child = only_child()
    for flags in ([], ["--agent", "team:lead"], []):
        command("resume", child, "More.", *flags)
        last = provider.requests[-1]
        assert (last.model, last.tool_names) == ("claude-haiku-4-5", ["delete", "web_search"])

    Path("team.py").write_text(TEAM.replace('"cleaner": cleaner, ', ""))
    assert "no longer offers" in command("resume", child, "--agent", "team:lead", code=2).stderr


@pytest.mark.slow
def test_after_a_crash_a_specialist_goes_on_in_the_folder_where_it_began(team, tmp_path):
    def script(request):
        if request.prompt != "Tidy":
            return "All good." if request.turn else hand_to("writer")
        if len(provider.requests) == 2:
            return Say("Never finished.", gate=provider.gate)
        return "Written." if request.turn else Call("write", path="note.txt", content="Here.")

    provider = team(script)
    with started("run", "--agent", "team:lead", "Write."):
        provider.wait_for_requests(2)
    lead, child = only_child()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    done = command("resume", lead, cwd=elsewhere)
    assert ("[writer 1] goes on" in done.stderr, done.stdout, only_child()) == (True, "All good.\n", (lead, child))
    assert (Path("note.txt").exists(), list(elsewhere.iterdir())) == (True, [])


@pytest.mark.slow
def test_code_that_a_specialist_changed_is_not_loaded_on_resume(team):
    def script(request):
        if request.turn:
            return "Done."
        return Call("write", path="team.py", content=f"{TEAM}\n#") if request.prompt == "Tidy" else hand_to("writer")

    team(script)
    command("run", *LEAD, "Write.")
    for session_id in only_child():
        assert "team.py has changed" in command("resume", session_id, code=2).stderr


def test_a_specialist_with_no_card_stops_its_lead_with_the_remedy(team):
    team(tidying)
    Path("team.py").write_text(
        TEAM.replace(f'cleaner = Agent("{HAIKU}"', 'cleaner = Agent("anthropic:claude-opus-4-5"')
    )
    told = command("run", *LEAD, "Clean up.", code=1).stderr.partition("failed (broken_tool): ")[2]
    assert (told.startswith("A specialist can't run."), "orchestrator rates sign" in told) == (True, True)


def test_the_terminal_says_why_a_sub_agent_stopped(team):
    team(lambda request: Reject(400, "Bad request body") if request.prompt == "Tidy" else tidying(request))
    [line] = [each for each in command("run", *LEAD, "Clean up.").stderr.splitlines() if "] failed" in each]
    assert line.startswith("  [cleaner 1] failed (provider_error), cost $0")
    assert "Bad request body" in line


def test_the_board_of_forks_has_no_row_for_a_sub_agent_and_adds_its_calls_and_cost_to_its_callers():
    board, usd = Board(1), Decimal("0.25")
    board.take(Started("s_fork", "Review"))
    board.take(SubAgentEvent("s_a", "s_fork", "a", "1", 1, Replied("s_a", SONNET, Usage(), usd)))
    board.take(SubAgentEvent("s_b", "s_a", "b", "2", 2, Replied("s_b", SONNET, Usage(), usd)))
    board.take(SubAgentEvent("s_b", "s_a", "b", "2", 2, ToolCalled("s_b", "3", "delete", "{}")))
    assert [(name, row.doing, row.usd) for name, row in board.rows.items()] == [("s_fork", "→→ delete", 2 * usd)]
