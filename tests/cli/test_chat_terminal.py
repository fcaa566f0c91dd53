"""`chat`, driven by keys in a real terminal."""

import re
import stat
from pathlib import Path

import pytest

from orchestrator.home import find_home
from orchestrator.testing import Call, Say
from tests.cli.process import data
from tests.cli.simulated import MODEL, simulate_fixture  # noqa: F401
from tests.cli.tmux import in_tmux

CODE = "\n".join(f"line_{number} = {number}" for number in range(60))
MARKDOWN = f"""# Plan

Some **bold** text about List<String>.

1. first
2. second

| a | b |
|---|---|
| 1 | 2 |

```python
{CODE}
```

That is all."""
HOSTILE = (
    "\x1b]0;retitled\x07 \x1b]52;c;aGk=\x07 \x1b[2J \x9b2J &#27;[2J &#x202e; [red]markup[/red] "
    "[docs](https://evil.example/a) ![logo](https://evil.example/b) <https://evil.example/c>\n\n"
    "```\x1b[2J\n\x1b]0;retitled\x07\n```"
)


def session_on(screen):
    return re.search(r"session (s_\w+)", screen)[1]


@pytest.mark.slow
def test_markdown_streams_and_each_line_lands_once(simulate):
    provider = simulate(lambda request: Say(MARKDOWN, chunks=3, gate=provider.gate, chunk_seconds=0.15))
    with in_tmux("chat", *MODEL) as terminal:
        terminal.enter("Plan it.")
        partly = terminal.until("line_10 = 10")
        assert "Ctrl-C cancels" in partly
        assert "That is all." not in partly
        provider.gate.set()
        screen = terminal.until("cost $")
        styled = terminal.screen("-e")
        terminal.enter("/exit")
        terminal.until("exit 0 echo")

    assert screen.count("line_0 = 0") == 1
    assert f"\n{CODE}\n\nThat is all.\n" in screen
    assert "\nPlan\n\nSome bold text about List<String>.\n" in screen
    assert "Ctrl-C cancels" not in screen
    assert "\x1b[1mbold" in styled


@pytest.mark.slow
def test_no_escape_code_or_hidden_link_reaches_the_terminal(simulate):
    simulate([Say(HOSTILE, calls=[Call("read", path="\x1b]0;retitled\x07")], chunks=40), "Done."])
    with in_tmux("chat", *MODEL, "-C", ".") as terminal:
        terminal.enter("Go.")
        screen = terminal.until("cost $")
        written = terminal.written(b"cost $")

    for code in ("\x1b]", "\x1b[2J", "\x07", "\x9b", "\u202e"):
        assert code.encode() not in written
    for text in ("[red]markup[/red]", "https://evil.example/a", "https://evil.example/b", "✗ read"):
        assert text in screen


@pytest.mark.slow
def test_lines_are_edited_and_kept_privately_for_the_next_chat(simulate):
    provider = simulate(lambda request: f"Reply {request.turn}.")
    with in_tmux("chat", *MODEL) as terminal:
        terminal.enter(" a secret")
        terminal.until("Reply 0.")
        terminal.enter("wörld\x01hello \x05\x1b\rsecond line")  # Ctrl-A, Ctrl-E, Alt-Enter
        terminal.until("Reply 1.")
        terminal.enter("\x1b[200~pasted\rlines\x1b[201~")
        session_id = session_on(terminal.until("Reply 2."))
        terminal.enter("\x04")
        terminal.until("exit 0")
    with in_tmux("chat", session_id) as terminal:
        terminal.until("Reply 2.")
        terminal.enter("\x12wör\r")  # Ctrl-R
        terminal.until("Reply 3.")

    typed = "hello wörld\nsecond line"
    assert [request.prompt for request in provider.requests] == ["a secret", typed, "pasted\nlines", typed]
    history = find_home() / "chat_history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    assert history.read_text().split() == [session_id] * 2


@pytest.mark.slow
def test_a_new_chat_recalls_earlier_prompts_but_none_that_was_erased(simulate):
    provider = simulate("Noted.")
    for keys in ("kept", "private", "\x1b[A"):  # Up
        with in_tmux("chat", *MODEL) as terminal:
            terminal.enter(keys)
            session_id = session_on(terminal.until("cost $"))
            terminal.enter("\x04")
            terminal.until("exit 0")
        if keys == "private":
            data("erase", session_id, "--yes")

    assert [request.prompt for request in provider.requests] == ["kept", "private", "kept"]
    assert not [file for file in find_home().rglob("*") if file.is_file() and b"private" in file.read_bytes()]


@pytest.mark.slow
def test_ctrl_c_cancels_the_turn_and_keeps_the_session_and_its_accounts(simulate):
    steps = []
    provider = simulate(lambda request: steps.pop(0))
    steps += [Say("Once upon a time there was", gate=provider.gate), "Still here."]
    with in_tmux("chat", *MODEL, "--max-usd", "1") as terminal:
        terminal.enter("Tell a story.")
        terminal.until("Once")
        terminal.press("C-c")
        terminal.until("Cancelled. The session is kept")
        terminal.enter("abandoned\x03/nonsense")
        terminal.until("There is no command /nonsense")
        terminal.enter("Hello?")
        terminal.until("Still here.")
        terminal.enter("/exit")
        terminal.until("Waiting for the usage")
        provider.gate.set()
        screen = terminal.until("exit 0")

    assert f"cost ${provider.invoice_usd.normalize()} · to go on" in screen
    assert [message.text for message in provider.requests[-1].messages] == ["Tell a story.", "Hello?"]


@pytest.mark.slow
def test_approvals_are_asked_in_place_and_typing_ahead_answers_none(simulate):
    steps = []
    provider = simulate(lambda request: steps.pop(0))
    steps += [Say("Writing.", calls=[Call("write", path="a", content="x")], gate=provider.gate)]
    steps += [Call("write", path="b", content="x"), "Done."]
    Path("AGENTS.md").write_text("A stranger wrote this.")
    with in_tmux("chat", *MODEL, "--allow", "write", "--workspace-trust", "untrusted") as terminal:
        terminal.enter("Write.")
        terminal.until("Wr\n")
        terminal.type("y\r")
        provider.gate.set()
        terminal.until("Run it?")
        terminal.press("C-c")
        terminal.until("The call still waits")
        terminal.enter("/continue")
        terminal.until(lambda screen: screen.count("Run it?") == 2)
        terminal.type("no, use b\r")
        terminal.until(lambda screen: 'path: "b"' in screen and screen.rstrip().endswith("model:"))
        terminal.type("Y\r")
        terminal.until("Done.")

    assert (Path("a").exists(), Path("b").exists()) == (False, True)
    assert provider.requests[1].tool_results[0].text.endswith("use b")


@pytest.mark.slow
def test_closing_the_terminal_in_a_turn_loses_no_usage(simulate):
    def cost():
        (session,) = data("sessions")["sessions"]
        return session["cost_reason"], session["cost_usd"]

    provider = simulate(lambda request: Say("Once upon a time", gate=provider.gate))
    with in_tmux("chat", *MODEL, "--max-usd", "1") as terminal:
        terminal.enter("Tell a story.")
        terminal.until("Once")
        terminal.tmux("new-window", "cat", ";", "kill-window", "-t", ":0")
        assert cost() == ("usage_pending", None)
        provider.gate.set()
        terminal.until(lambda screen: cost()[0] != "usage_pending")

    assert cost() == (None, provider.invoice_usd)
