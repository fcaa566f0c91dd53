"""How flags become an agent, and how bad ones are refused."""

import argparse
import json
from pathlib import Path

import pytest

from orchestrator import Agent
from orchestrator.cli.arguments import add_agent_arguments, recipe_from
from orchestrator.cli.main import COMMANDS, main
from orchestrator.running.building import build_agent
from tests.cli.process import command
from tests.cli.simulated import HAIKU, MODEL, SONNET, simulate_fixture  # noqa: F401

BEHIND_A_GATEWAY = Agent(SONNET, base_url="https://gateway.example")


def recipe(*words, recorded=None):
    add_agent_arguments(parser := argparse.ArgumentParser())
    return recipe_from(parser.parse_args(words), recorded)


def in_process(capsys, *words):
    try:
        code = main([*words, "--output-format=JSON"])
    except SystemExit as stop:
        code = stop.code
    captured = capsys.readouterr()
    return code, json.loads(captured.out), captured.err


@pytest.mark.parametrize(
    ("flags", "has", "lacks"),
    [
        ([], set(), {"read", "delegate", "save_note"}),
        (["-C", "."], {"read", "delegate", "save_note"}, {"write", "edit", "shell"}),
        (["-C", ".", "--no-delegate", "--no-memory"], {"read"}, {"delegate", "save_note"}),
        (["--allow", "Write, edit"], {"read", "write", "edit"}, {"shell"}),
        (["--workspace-trust", "untrusted"], {"read"}, {"write"}),
    ],
)
def test_workspace_flags_choose_the_tools(simulate, capsys, flags, has, lacks):
    provider = simulate("Hi.")
    assert in_process(capsys, "run", "Hi", *MODEL, *flags)[0] == 0
    assert set(provider.requests[0].tool_names) & (has | lacks) == has


def test_flags_override_only_what_they_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = recipe(*MODEL, "-C", ".", "--allow", "shell", "--no-memory", "--workspace-trust", "untrusted")
    monkeypatch.chdir("/")
    assert recipe(recorded=first) == first
    flags = ["--allow", "none", "--compaction-model", HAIKU, "--context-window", "9000", "--reasoning-effort", "HIGH"]
    agent = build_agent(recipe(*flags, recorded=first))
    assert (agent.workspace.folder, agent.workspace.allow, agent.workspace.trust) == (tmp_path, (), "untrusted")
    assert (agent.compaction.model, agent.context_window, agent.settings.reasoning_effort) == (HAIKU, 9000, "high")
    assert not agent.sources


@pytest.mark.parametrize(
    "first",
    [[*MODEL, "--base-url", "https://gateway.example"], ["--agent", "tests.cli.test_arguments:BEHIND_A_GATEWAY"]],
)
def test_another_providers_model_does_not_inherit_the_endpoint(first):
    recorded = recipe(*first)
    assert build_agent(recipe("--model", HAIKU, recorded=recorded)).base_url == "https://gateway.example"
    assert build_agent(recipe("--model", "openai:gpt-5", recorded=recorded)).base_url is None


def test_deps_are_the_named_object_and_are_kept():
    first = recipe(*MODEL, "--deps", "json:loads")
    assert recipe("--max-turns", "3", recorded=first).load_deps() is json.loads
    assert recipe(*MODEL).load_deps() is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "Hi"], "Name a model"),
        (["run", "Hi", "--model", "acme:one"], "acme"),
        (["run", "Hi", "--model", "gemini:gemini-2.5-pro", "--base-url", "https://provider.invalid"], "GEMINI_API_KEY"),
        (["run", "Hi", "--model", "openai:\udcff"], "UTF-8"),
        (["run", " ", *MODEL], "empty"),
        (["run", "Hi", *MODEL, "--max-usd", "nan"], "amount of dollars"),
        (["run", "Hi", *MODEL, "--max-usd", "1,500"], "ambiguous"),
        (["run", "Hi", *MODEL, "--max-usd", ""], "amount of dollars"),
        (["run", "Hi", *MODEL, "--max-turns", "0"], "above zero"),
        (["run", "Hi", *MODEL, "--max-seconds", "inf"], "seconds"),
        (["run", "Hi", *MODEL, "--temperature", "nan"], "from 0 to 2"),
        (["run", "Hi", *MODEL, "--fallback", "acme:one"], "acme"),
        (["run", "Hi", *MODEL, "-C", "missing"], "missing"),
        (["run", "Hi", *MODEL, "-C", "caf\udce9"], "not UTF-8"),
        (["run", "Hi", *MODEL, "--allow", "everything"], "everything"),
        (["run", "Hi", *MODEL, "--image", "\udcff.png"], "Can't read the image"),
        (["run", "Hi", *MODEL, "--output-schema", "."], "Can't read the output schema"),
        (["run", "Hi", *MODEL, "--mcp-config", "missing.json"], "Can't read the MCP file"),
        (["run", "Hi", "there", *MODEL], "unrecognized arguments: there"),
        (["run", "Hi", "--agent", "missing:agent"], "Can't load"),
        (["run", "Hi", "--agent", "os:sep"], "must name an Agent"),
        (["run", "Hi", *MODEL, "--deps", "missing:deps"], "Can't load"),
        (["run", "Hi", *MODEL, "--deps", "os"], "--deps takes MODULE:NAME"),
        (["run", "Hi", "--from", "", *MODEL], "No session"),
        (["resume", "s_\udcff"], "No session"),
        (["replay", "%"], "No session"),
        (["fork", "s_0", "One", ""], "Prompt 2 is empty"),
        (["fork", "s_0", "One", "--concurrency", "0"], "above zero"),
        (["rnu"], "the nearest is run"),
    ],
)
def test_bad_input_names_its_cause_and_starts_nothing(simulate, monkeypatch, capsys, words, cause):
    provider = simulate("Unsent")
    monkeypatch.setenv("HTTPS_PROXY", provider.url)  # Whatever went wrong, nothing would leave this test.
    monkeypatch.delenv("GEMINI_API_KEY")
    monkeypatch.delenv("GOOGLE_API_KEY")
    code, failure, errors = in_process(capsys, *words)
    assert (code, failure["outcome"]) == (2, "failed")
    assert cause in failure["message"]
    assert cause in errors
    assert not provider.requests
    assert in_process(capsys, "sessions")[1] == {"sessions": []}


def test_a_flag_before_the_command_is_told_where_to_go(capsys):
    with pytest.raises(SystemExit):
        main(["--max-usd", "5", "exec", "--", "true"])
    assert "Put --max-usd after the command's name" in capsys.readouterr().err


def test_the_version_is_shown():
    assert command("--version").stdout.startswith("orchestrator 0.")


def test_the_reference_lists_every_command():
    reference = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    assert [name for name in COMMANDS if f"| `{name}" not in reference] == []
