"""`run`, `resume`, `sessions` and `replay`, through the real command."""

import json
import os
import re
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from orchestrator.home import find_home
from orchestrator.testing import Call, Cut, RateLimit, Reject, Say
from tests.cli.process import command, data, on_terminal, parsed
from tests.cli.simulated import HAIKU, MODEL, SONNET, simulate_fixture  # noqa: F401

NOISY = f'''
import atexit, logging, os, subprocess
from orchestrator import Agent, tool

logging.basicConfig()
print("at import")
atexit.register(print, "at exit")

@tool
def shout() -> str:
    """Make noise."""
    print("from a tool")
    os.write(1, b"from a descriptor\\n")
    subprocess.run(["echo", "from a child"])
    return "done"

@tool(approval=True)
def refund() -> str:
    """Give money back."""
    return "refunded"

agent = Agent("{SONNET}", tools=[shout, refund])
'''


def test_text_puts_the_answer_on_stdout_and_the_rest_on_stderr(simulate):
    provider = simulate([Say("Let me look.", calls=[Call("read", path="a.txt")]), "It says hi."])
    Path("a.txt").write_text("hi")
    done = command("run", "What does it say?", *MODEL, "-C", ".", "--max-usd", "$1.50")
    assert done.stdout == "It says hi.\n"
    remark, call, cost = done.stderr.splitlines()
    assert (remark, call) == ("Let me look.", '→ read {"path":"a.txt"}')
    assert re.fullmatch(rf"cost \${provider.invoice_usd.normalize()} · ceiling \$1.50 · .* · session s_\w+", cost)


def test_json_has_the_documented_fields_and_the_invoiced_cost(simulate):
    provider = simulate("Hello.")
    result = data("run", *MODEL, "--max-usd", "1", input="\ufeffSay\r\nhello\r\n")
    assert provider.requests[0].prompt == "Say\nhello"
    assert provider.requests[0].tool_names == []
    assert (result["text"], result["outcome"], result["cost_usd"]) == ("Hello.", "completed", provider.invoice_usd)
    reference = (Path(__file__).parents[2] / "docs" / "results.md").read_text()
    assert [name for name in (*result, *result["usage"]) if f"`{name}`" not in reference] == []


def test_stream_json_ends_with_the_result(simulate):
    simulate([RateLimit(0), Say("One two three.")])
    lines = command("run", "Count", *MODEL, "--output-format", "stream-json").stdout.splitlines()
    events = list(map(parsed, lines))
    assert list(dict.fromkeys(event["type"] for event in events)) == [
        *("started", "retrying", "text_delta", "replied", "finished")
    ]
    assert "".join(event.get("text", "") for event in events) == events[-1]["result"]["text"] == "One two three."


def test_text_that_a_retry_voids_stays_out_of_a_pipe(simulate):
    simulate([Cut("Wrong start"), "Right."])
    done = command("run", "Hi", *MODEL)
    assert done.stdout == "Right.\n"
    assert "stream_cut: attempt 2" in done.stderr
    assert "cost unknown (billing_evidence_missing)" in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_text_as_it_comes_and_no_escape_code(simulate):
    provider = simulate(lambda request: Say("Early \x1b]0;title\x07 and then late.", chunks=2, gate=provider.gate))
    with on_terminal("run", "Hi", *MODEL) as (process, screen):
        assert "late" not in screen.until("Early")
        provider.gate.set()
        shown = screen.all()
        assert process.wait() == 0
    assert shown.count("late.\r\ncost $") == shown.count("Early") == 1
    assert "\x1b" not in shown


@pytest.mark.parametrize("output_format", ["json", "text"])
def test_what_a_users_code_prints_never_reaches_stdout(simulate, output_format):
    simulate([Call("shout"), "Quiet."])
    Path("noisy.py").write_text(NOISY)
    done = command("run", "Hi", "--agent", "noisy:agent", "--output-format", output_format)
    assert (parsed(done.stdout)["text"] + "\n" if output_format == "json" else done.stdout) == "Quiet.\n"
    for noise in ("at import", "at exit", "from a tool", "from a descriptor", "from a child"):
        assert noise in done.stderr


@pytest.mark.parametrize(
    ("step", "flags", "code", "outcome", "reason"),
    [
        (Reject(401), [], 1, "failed", "authentication"),
        ("Unsent", ["--max-usd", "0"], 3, "budget_exhausted", "max_usd"),
        (Call("shout"), ["--max-turns", "2"], 3, "budget_exhausted", "max_turns"),
        (Call("shout"), ["--max-tokens", "1"], 3, "budget_exhausted", "max_tokens"),
        ("Long " * 50, ["--max-output-tokens", "5"], 3, "budget_exhausted", "max_output_tokens"),
        (Cut("Par"), ["--max-usd", "1"], 4, "cost_unknown", "billing_evidence_missing"),
        ("Unsent", ["--max-usd", "1", "--model", "openai:gpt-5"], 4, "cost_unknown", "no_verified_rate_card"),
        (Call("refund"), [], 5, "awaiting_approval", "refund"),
    ],
)
def test_each_outcome_has_its_exit_code(simulate, step, flags, code, outcome, reason):
    provider = simulate(step)
    Path("noisy.py").write_text(NOISY)
    result = data("run", "Hi", "--agent", "noisy:agent", *flags, code=code)
    assert (result["outcome"], result["reason"]) == (outcome, reason)
    assert bool(provider.requests) == (step != "Unsent")


def test_resume_reuses_settings_keeps_the_ceiling_and_says_so_once(simulate, tmp_path):
    provider = simulate("Fine.")
    Path("noisy.py").write_text(NOISY)
    flags = ["--agent", "noisy:agent", "--instructions", "Be brief.", "--temperature", "0.5", "--max-usd", "1"]
    session = data("run", "One", *flags)["session_id"]
    os.chdir(tmp_path)
    done = command("resume", session[:7].upper(), "--max-usd", "5", "Two", "--top-p", "0.9")
    assert done.stderr.count("The recorded ceiling of $1.00 stays.") == 1
    request = provider.requests[-1]
    assert [message.text for message in request.messages] == ["One", "Fine.", "Two"]
    assert (request.system, request.json["temperature"], request.json["top_p"]) == ("Be brief.", 0.5, 0.9)

    again = data("resume", session, "--max-usd", "0.5")
    assert (again["text"], again["max_usd"], len(provider.requests)) == ("Fine.", Decimal("0.5"), 2)


@pytest.mark.parametrize("path", ["{}/noisy.py", "../noisy.py", "../noisy"])
def test_an_agent_can_be_a_file_outside_the_folder(simulate, tmp_path, path):
    provider = simulate("Fine.")
    (tmp_path / "noisy.py").write_text(NOISY)
    session = data("run", "One", "--agent", f"{path.format(tmp_path)}:agent")["session_id"]
    command("resume", session, "Two", cwd="/")
    assert [request.tool_names for request in provider.requests] == [["shout", "refund"]] * 2


def test_a_resting_route_gives_one_next_step(simulate):
    simulate(lambda request: RateLimit(3600) if request.turn else "Fine.")
    session = data("run", "One", *MODEL)["session_id"]
    _, rested = data("fork", session, "a", "b", "--concurrency", "1", code=1)["results"]
    assert re.fullmatch(
        rf"{SONNET} asked for a pause, so nothing goes to it for [\d,]+ seconds\. "
        rf"To try again, run: orchestrator resume {rested['session_id']}",
        rested["message"],
    )


@pytest.mark.parametrize(("model", "path", "rule"), [(SONNET, "/v1", "leaves out"), ("openai:gpt-5", "", "ends in")])
def test_a_base_url_with_or_without_its_version_by_mistake_is_named(simulate, model, path, rule):
    url = simulate("Unsent").url + path
    message = data("run", "Hi", "--model", model, "--base-url", url, code=1)["message"]
    assert "base URL" in message and rule in message


def test_a_refused_resume_leaves_the_recorded_settings(simulate):
    provider = simulate("Fine.")
    session = data("run", "One", *MODEL)["session_id"]
    command("resume", session, "Two", "--model", "antropic:claude", code=2)
    command("resume", session, "-", input="Three")
    assert (provider.requests[-1].model, provider.requests[-1].prompt) == ("claude-sonnet-4-5", "Three")


def test_the_advice_of_a_stopped_run_goes_on_under_a_new_ceiling(simulate):
    provider = simulate("At last.")
    stopped = data("run", "The task", *MODEL, "--instructions", "Kept.", "--max-usd", "0.001", code=3)
    assert "needs a new one" in command("run", "--from", stopped["session_id"], code=2).stderr
    result = data(*stopped["message"].partition("run: orchestrator ")[2].replace("USD", "2").split())
    assert (result["text"], result["max_usd"]) == ("At last.", 2)
    assert result["session_id"] != stopped["session_id"]
    assert [(request.system, request.prompt) for request in provider.requests] == [("Kept.", "The task")]


def test_a_schema_and_an_image_go_with_the_prompt(simulate):
    provider = simulate(["Not JSON", 'Here:\n```json\n{"legs": 4}\n```'])
    Path("schema.json").write_text('\ufeff{"type": "object", "required": ["legs"]}')
    Path("cat.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    done = command("run", "Count", *MODEL, "--output-schema", "schema.json", "--image", "cat.png", "--max-usd", "1")
    assert done.stdout == '{"legs":4}\n'
    assert provider.requests[0].messages[0].images == 1


def test_a_fallback_answers_once_retries_are_spent(simulate):
    simulate(lambda request: RateLimit(3600) if "sonnet" in request.model else "From the fallback.")
    done = command("run", "Hi", *MODEL, "--fallback", HAIKU, "--max-usd", "1")
    assert done.stdout == "From the fallback.\n"
    assert f"with {HAIKU}" in done.stderr


@pytest.mark.slow
def test_an_mcp_file_gives_tools(simulate):
    provider = simulate([Call("sample_add", a=2, b=3), "Five."])
    server = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "mcp" / "mcp_server.py")]}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"sample": server}}))
    assert data("run", "Add", *MODEL, "--mcp-config", "mcp.json")["text"] == "Five."
    [result] = provider.requests[-1].tool_results
    assert not result.is_error and "5" in result.text


def test_it_runs_from_variables_with_no_home(simulate, monkeypatch, tmp_path):
    provider = simulate("Hello.")
    monkeypatch.setenv("ORCHESTRATOR_RATES", command("rates", "export").stdout)
    monkeypatch.setenv("ORCHESTRATOR_PUBLIC_KEY", command("rates", "export", "--public-key").stdout)
    monkeypatch.setenv("ORCHESTRATOR_HMAC_KEY", "5f" * 32)
    monkeypatch.setenv("ORCHESTRATOR_RECORD", str(tmp_path / "record.db"))
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / "nowhere"))
    assert data("run", "Hi", *MODEL, "--max-usd", "1")["cost_usd"] == provider.invoice_usd
    assert not (tmp_path / "nowhere").exists()


@pytest.mark.slow
def test_sessions_lists_the_newest_first_and_a_prefix_must_be_unique(simulate):
    simulate("Hi.")
    first, second = (data("run", prompt, *MODEL) for prompt in ("First", "Second\n\x1b[2Jline"))
    listed = data("sessions")["sessions"]
    assert [(each["session_id"], each["cost_usd"], each["state"]) for each in listed] == [
        (each["session_id"], each["cost_usd"], "completed") for each in (second, first)
    ]
    done = command("sessions", "--limit", "1")
    assert done.stdout.splitlines()[1].endswith("Second \ufffd[2Jline")
    assert "Raise --limit" in done.stderr

    children = data("fork", first["session_id"], *"abcdefghijklmnopq")["results"]
    digits = [child["session_id"][2] for child in children]
    assert "several sessions" in command("replay", max(digits, key=digits.count), code=2).stderr


def test_replay_exits_4_unless_the_cost_is_verified_and_known(simulate):
    provider = simulate(["Hi.", Cut("Par")])
    session = data("run", "Hi", *MODEL, "--max-usd", "1")["session_id"]
    assert data("replay", session)["cost_usd"] == provider.invoice_usd
    untrusted = data("replay", session, "--no-trust", code=4)
    assert (untrusted["cost_usd"], untrusted["cost_reason"]) == (None, "unverified_record")
    command("resume", session, "Again", code=4)
    assert "all verified\n" in command("replay", session, code=4).stdout


@pytest.mark.parametrize("table", ["ledger", "recipes"])
def test_an_edited_record_exits_4_and_sends_nothing(simulate, table):
    provider = simulate("Hi.")
    session = data("run", "Hi", *MODEL, "--max-usd", "1")["session_id"]
    with closing(sqlite3.connect(find_home() / "record.db")) as record, record:
        record.execute(f"UPDATE {table} SET body = CAST(CAST(body AS TEXT) || ' ' AS BLOB)")
    for verb in ("resume", "fork"):
        result = data(verb, session, "Again", code=4)
        assert (result["outcome"], result["reason"]) == ("cost_unknown", "unverified_record")
        assert "HMAC key" in result["message"]
    assert len(provider.requests) == 1
