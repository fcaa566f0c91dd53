"""`context` and `compact`, through the real command."""

import re
from pathlib import Path

import anyio

from orchestrator import Agent, Orchestrator
from orchestrator.testing import Say
from tests.cli.process import command, data
from tests.cli.simulated import HAIKU, MODEL, SONNET, simulate_fixture  # noqa: F401

LONG = "Words and more words. " * 400


def test_a_folder_needs_no_model_key_or_card(tmp_path):
    folder = tmp_path / "repo"
    (folder / ".agents/skills/broken").mkdir(parents=True)
    (folder / ".agents/skills/broken/SKILL.md").write_text("No front matter.")
    (folder / "AGENTS.md").write_text(LONG * 5)
    (folder / "evil\x1b]0;x\x07.py").write_text("def f():\n    pass\n")

    shown = command("context", "-C", folder).stdout
    assert re.match(r"\[█+▓+[▒█]*·+\] \d+%\nEstimate .* not yet calibrated", shown)
    assert re.search(r"instructions +workspace +1 +32,7\d\d", shown)
    assert re.search(r"Left out\n  instructions: AGENTS.md: cut.*\n  skills: .*broken", shown)
    assert "Cache     unknown" in shown
    assert "\x1b" not in shown

    report = data("context", "--workspace-trust", "untrusted", "--context-window", "8000", cwd=folder)
    assert (report["tier"], report["window_tokens"], report["cache_read_tokens"]) == ("untrusted", 8000, None)
    assert report["estimated_tokens"] < 4000


def test_a_session_is_shown_with_no_key_and_flags_change_nothing_recorded(simulate, monkeypatch):
    provider = simulate(Say("Yes.", input_tokens=10, cache_read_tokens=2_000, cache_write_tokens=500))
    session_id = data("run", LONG, *MODEL)["session_id"]
    monkeypatch.delenv("ANTHROPIC_API_KEY")

    assert data("context", session_id, "--model", HAIKU)["model"] == HAIKU
    shown = command("context", session_id[:10]).stdout
    assert "of 200,000 tokens, calibrated by the last usage" in shown
    assert "2,000 tokens read, 500 written" in shown
    assert SONNET in shown
    assert len(provider.requests) == 1


def test_a_session_made_in_python_is_shown_without_its_agent(simulate):
    def look() -> str:
        """Look."""

    async def run():
        async with Orchestrator() as orch:
            session = await orch.start(Agent(SONNET, instructions=LONG, tools=[look]))
            await session.run("Hello.")
            return session.id, await session.context()

    simulate("Yes.")
    session_id, whole = anyio.run(run)
    report = data("context", session_id)
    assert report["estimated_tokens"] == whole.estimated_tokens
    assert "--agent" in report["sources"][0]["left_out"][0]


def test_compact_is_metered_and_the_next_turn_uses_the_summary(simulate):
    provider = simulate([LONG, "", "A summary.", "Fine."])
    session_id = data("run", "Talk.", *MODEL, "--max-usd", "1")["session_id"]

    assert data("compact", session_id, code=1)["reason"] == "compaction_failed"
    done = command("compact", session_id, "--compaction-model", HAIKU)
    assert "A summary." in done.stdout
    assert "history compacted, with loss" in done.stderr
    assert provider.requests[-1].model == "claude-haiku-4-5"
    assert data("resume", session_id, "More.")["cost_usd"] == provider.invoice_usd
    assert "A summary." in provider.requests[-1].first_prompt
    assert LONG.encode() not in provider.requests[-1].body


def test_what_does_not_exist_is_bad_usage(simulate):
    assert "s_0000" in command("context", "s_0000", code=2).stderr
    assert data("compact", "s_0000", code=2)["reason"] == "not_found"
    assert "not a folder" in command("context", "-C", Path("missing"), code=2).stderr
