"""A flag changes only what it names, and leaving one out widens nothing."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import orjson
import pytest

from actors.codec import Decoder
from orchestrator import Agent, Memory, UsageError, Workspace, WorkspaceLimits
from orchestrator.recipes.recipe import Recipe, recipe_of
from orchestrator.running.building import build_agent
from orchestrator.testing import Call
from tests.cli.process import command, data
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.cli.test_arguments import recipe
from tests.parts import program_path
from tests.sources.support import write

CAREFUL, BOLD = ("--agent", "ours:careful"), ("--agent", "ours:bold")
decode_recipe = Decoder(Recipe, "recipe")


@pytest.fixture
def ours(tmp_path, monkeypatch):
    for name in ("pull", "other", "tools"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ours", ours := ModuleType("ours"))
    careful = Workspace("pull", ["edit"], "untrusted", limits=WorkspaceLimits(max_files=7), shell_env={"CI": "1"})
    bold = Workspace(".", ["edit", "shell"], "operator", hide_secrets=False, shell_network=True, shell_readable="tools")
    ours.careful, ours.bold = Agent(SONNET, workspace=careful, max_turns=5), Agent(SONNET, workspace=bold)
    ours.plain = Agent(SONNET)
    return ours


def built(*commands, recorded=None):
    """The agent after each command has taken the last one's settings from the record."""
    for words in commands:
        agent = build_agent(recipe(*words, recorded=recorded))
        recorded = decode_recipe(orjson.dumps(recipe_of(agent)))
    return agent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        (["--allow", "write"], {"allow": ["write"]}),
        (["--allow", "none"], {"allow": []}),
        (["-C", "other"], {"folder": "other"}),
        (["--workspace-trust", "workspace"], {"trust": "workspace"}),
        (["--no-hide-secrets", "--shell-network"], {"hide_secrets": False, "shell_network": True}),
        (["--shell-readable", "tools"], {"shell_readable": ["tools"]}),
        (["--shell-env", "A=b=c"], {"shell_env": {"CI": "1", "A": "b=c"}}),
        (["--shell-seconds", "9"], {"limits": WorkspaceLimits(max_files=7, shell_seconds=9)}),
    ],
)
def test_a_flag_beside_an_agent_changes_only_what_it_names(ours, flags, changes):
    for commands in ([[*CAREFUL, *flags]], [CAREFUL, flags], [[*CAREFUL, *flags], [], CAREFUL]):
        agent = built(*commands)
        assert agent.workspace == replace(ours.careful.workspace, **changes)
        assert not agent.tools and not agent.sources


def test_a_workspace_is_not_made_or_furnished_by_what_was_turned_off(ours):
    assert built(MODEL, ["--allow", "none"]).workspace is None
    for later in (["-C", "."], ["--agent", "ours:plain", "-C", "."]):
        agent = built([*MODEL, "--no-delegate", "--no-memory"], later)
        assert not agent.tools and not agent.sources


def test_the_commands_notes_belong_to_its_folder_and_stay_within_an_allowance(ours):
    assert built([*MODEL, "-C", "pull"]).sources == (Memory(scope=str(Path("pull").resolve()), per_allowance=True),)


@pytest.mark.parametrize(("before", "after"), [("100", 100), ("20000", None)])
def test_another_agent_keeps_a_cap_on_replies_only_if_it_is_lower(ours, before, after):
    assert built([*MODEL, "--max-output-tokens", before], BOLD).max_output_tokens == after


@pytest.mark.slow
@pytest.mark.parametrize(
    "before",
    [
        [CAREFUL],
        [CAREFUL, ["--agent", "ours:plain"]],
        [[*MODEL, "-C", "pull", "--allow", "edit", "--workspace-trust", "untrusted", "--max-turns", "5"]],
        "built in Python",
    ],
)
def test_another_agent_goes_no_further_than_the_last_unless_a_flag_says_so(ours, caplog, before):
    recorded = recipe_of(ours.careful if before == "built in Python" else built(*before))
    agent = built(BOLD, [], recorded=recorded)
    assert (agent.workspace, agent.max_turns) == (Workspace("pull", ["edit"], "untrusted"), 5)
    assert "trust" in caplog.text
    agent = built(BOLD, ["--allow", "shell", "--max-turns", "9"], [], recorded=recorded)
    assert (agent.workspace, agent.max_turns) == (Workspace("pull", ["shell"], "untrusted"), 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "stored", "expected"),
    [
        ("bold", {"folder": "other"}, ("other",)),
        ("careful", {"folder": "other", "allow": ["write"]}, ("other", ["write"], "untrusted")),
        ("careful", {}, None),
    ],
)
def test_settings_in_the_first_format_widen_nothing(ours, agent, stored, expected):
    body = {"agent": f"ours:{agent}", "folder": None, "allow": [], "workspace_trust": "workspace"} | stored
    workspace = built([], [], recorded=decode_recipe(json.dumps(body).encode())).workspace
    assert workspace == (Workspace(*expected) if expected else ours.careful.workspace)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shell-network"], "need a workspace"),
        (["-C", ".", "--shell-env", "NO_SUCH_VARIABLE"], "not set"),
        (["-C", ".", "--shell-env", "=1"], "NAME=VALUE"),
        (["-C", ".", "--shell-env", "NPM_TOKEN=hunter2"], "may be a key"),
        (["-C", ".", "--shell-seconds", "0"], "above 0"),
        (["-C", ".", "--shell-readable", "missing"], "not a folder"),
    ],
)
def test_a_bad_shell_flag_names_its_cause(ours, flags, cause):
    with pytest.raises(UsageError, match=cause):
        built([*MODEL, *flags])


@pytest.mark.parametrize("then", [["resume", "{}"], ["fork", "{}"], ["run", "--from", "{}"]])
def test_a_session_keeps_its_folder_and_tier_from_any_other_folder(simulate, tmp_path, then):
    provider = simulate(lambda request: "Done." if request.tool_results else Call("list"))
    agent = f"from orchestrator import *\nagent = Agent('{SONNET}', workspace=Workspace('.', trust='untrusted'))"
    write(tmp_path, {"agents.py": agent, "work/AGENTS.md": "A stranger's rule.", "elsewhere/private.txt": ""})
    session = data("run", "Go.", "--agent", "../agents.py:agent")["session_id"]
    for flags in ([], ["--allow", "edit"]):
        command(*(word.format(session) for word in then), "More.", *flags, cwd=tmp_path / "elsewhere")
        assert provider.requests[-1].tool_results[0].text == "AGENTS.md"
        assert "stranger" not in provider.requests[-1].system


@pytest.mark.slow
def test_the_shells_flags_reach_commands_and_a_variables_value_is_not_recorded(simulate, monkeypatch, tmp_path):
    program_path("bwrap")
    look = Call("shell", command="cat ../tools/version; test $COLOUR = ultra'marine' && echo $CI")
    provider = simulate(lambda request: "Done." if request.tool_results else look)
    write(tmp_path, {"tools/version": "7\n"})
    monkeypatch.setenv("COLOUR", "ultramarine")
    flags = ["--allow", "shell", "--shell-readable", "../tools", "--shell-env", "COLOUR", "--shell-env", "CI=yes"]
    command("resume", data("run", "Go.", *MODEL, *flags)["session_id"], "More.", cwd="/")
    assert provider.requests[-1].tool_results[0].text == "7\nyes\n[Exit code 0.]"
    assert not any(b"ultramarine" in file.read_bytes() for file in Path("../home").glob("record.db*") if file.is_file())
