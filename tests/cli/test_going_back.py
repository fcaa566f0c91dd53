"""`/rewind` and `/model` in a real terminal and from a pipe, and `fork --at`."""

import re
from base64 import b64decode
from pathlib import Path

import pytest

from orchestrator.testing import Call
from tests.cli.process import command, data
from tests.cli.simulated import HAIKU, MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.cli.tmux import in_tmux


def prompts_of(request):
    return [message.text for message in request.messages if message.role == "user"]


def to_resume(screen):
    return re.search(r"orchestrator chat (s_\w+)", screen)[1]


@pytest.mark.slow
def test_rewind_takes_back_prompts_but_neither_files_nor_spend(simulate):
    def script(request):
        is_to_write = request.messages[-1].text == "Write."
        return Call("write", path="a", content="x") if is_to_write else f"Reply to {request.prompt}"

    provider = simulate(script)
    with in_tmux("chat", *MODEL, "--allow", "write", "--max-usd", "1") as terminal:
        for line, shown in [
            ("/rewind", "no prompt to take back"),
            ("One.", "Reply to One."),
            ("Write.", "Reply to Write."),
            ("/rewind 3", "type: /rewind 2"),
            ("/rewind x", "Write it as: /rewind"),
        ]:
            terminal.enter(line)
            terminal.until(shown)
        terminal.enter("/rewind")
        screen = terminal.until("/back returns")
        assert "Rewound to before: Write.\nFiles that were changed and money that was spent are not undone." in screen
        for line, shown in [("Two.", "Reply to Two."), ("/rewind 2", "before: One."), ("Anew.", "Reply to Anew.")]:
            terminal.enter(line)
            terminal.until(shown)
        terminal.enter("/cost")
        terminal.until(f"In all   ${provider.invoice_usd.normalize()}")
        terminal.enter("/back")
        terminal.until("Back in session")
        terminal.enter("/exit")
        screen = terminal.until("exit 0")

    assert f"cost ${provider.invoice_usd.normalize()} · to go on" in screen
    assert Path("a").read_text() == "x"
    command("resume", to_resume(screen), "Three.")
    assert list(map(prompts_of, provider.requests[-3:])) == [["One.", "Two."], ["Anew."], ["One.", "Two.", "Three."]]


@pytest.mark.slow
def test_the_model_is_checked_then_switched_and_a_resume_keeps_it(simulate, monkeypatch):
    provider = simulate(lambda request: f"Reply to {request.prompt}")
    # A server on loopback needs no key. This route has no card either, so nothing can be sent to it.
    for name in ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.delenv(name)
    with in_tmux("chat", *MODEL, "--max-usd", "1", "--instructions", "Be brief.") as terminal:
        for line, shown in [
            ("/model nonsense", "error:"),
            ("/model two words", "Write it as: /model PROVIDER:NAME"),
            ("/model gemini:gemini-2.5-flash", "GEMINI_API_KEY"),
            ("/model anthropic:claude-opus-4-5", "No verified rate card"),
            ("/model", f"\n{SONNET}\n"),
            ("One.", "Reply to One."),
            (f"/model {HAIKU}", f"Now using {HAIKU}."),
            ("/exit", "exit 0"),
        ]:
            terminal.enter(line)
            screen = terminal.until(shown)

    command("resume", to_resume(screen), "Two.")
    asked = [(f"anthropic:{request.model}", request.system, prompts_of(request)) for request in provider.requests]
    assert asked == [(SONNET, "Be brief.", ["One."]), (HAIKU, "Be brief.", ["One.", "Two."])]


def test_with_no_ceiling_a_model_needs_no_card_and_back_returns_to_the_old_one(simulate):
    provider = simulate("Fine.")
    lines = ["One.", "/fork", "/model openai:gpt-5", "Two.", "/back", "Three."]
    done = command("chat", *MODEL, input="\n".join(lines))
    assert "openai:gpt-5 has no verified rate card, so the session's cost will be unknown" in done.stderr
    assert f"whose model is {SONNET}" in done.stderr
    assert [request.protocol for request in provider.requests] == ["anthropic", "openai-responses", "anthropic"]


def test_a_cloud_with_no_credentials_is_refused(simulate, monkeypatch):
    provider = simulate("Fine.")
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    done = command("chat", *MODEL, input="/model bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0", code=2)
    assert "Can't get credentials for bedrock" in done.stderr
    command("resume", re.search(r"session (s_\w+)", done.stderr)[1], "Hi.")
    assert [f"anthropic:{request.model}" for request in provider.requests] == [SONNET]


def test_model_names_the_agent_that_the_conversation_was_handed_to(simulate):
    simulate([Call("handoff", agent="billing"), "Billing here."])
    Path("app.py").write_text(
        "from orchestrator import Agent, handoff\n"
        f"desk = Agent('{SONNET}', tools=[handoff(agents={{'billing': Agent('{HAIKU}')}})])"
    )
    shown = command("chat", "--agent", "app:desk", input="A bill.\n/model").stdout
    assert f"{SONNET}. The conversation has been handed to billing, which answers with {HAIKU}" in shown


@pytest.mark.slow
def test_fork_at_begins_each_fork_there(simulate):
    provider = simulate([Call("read", path="a"), "Read.", "Fine.", "Fine."])
    session = data("run", "One.", *MODEL, "-C", ".", "--max-usd", "1")["session_id"]
    done = command("fork", session, "--at", "2", "A.", "B.")
    assert "the forks keep the first 1" in done.stderr
    assert sorted(map(prompts_of, provider.requests[2:])) == [["One.", "A."], ["One.", "B."]]
    assert "has 4 messages" in command("fork", session, "--at", "5", "A.", code=2).stderr
    assert "not allowed with" in command("fork", session, "--at", "1", "--fresh", "A.", code=2).stderr


@pytest.mark.slow
def test_a_document_goes_with_the_next_prompt_only(simulate):
    provider = simulate(lambda request: f"Reply to {request.prompt}")
    Path("a b.pdf").write_bytes(pdf := b"%PDF-1.4\n1 0 obj << /Type /Page >> endobj\n%%EOF")
    Path("c.png").write_bytes(b"\x89PNG" + bytes(20))
    with in_tmux("chat", *MODEL) as terminal:
        for line, shown in [
            ("/document", "Write it as: /document FILE"),
            ("/document gone.pdf", "Can't read the document gone.pdf"),
            ("/document c.png", "is an image, not a PDF"),
            ("/document a\\ b.pdf", "The document goes with the next prompt."),
            ("/image c.png", "The image goes with the next prompt."),
            ("Read.", "Reply to Read."),
            ("Thanks.", "Reply to Thanks."),
        ]:
            terminal.enter(line)
            terminal.until(shown)

    first, _, last = provider.requests[-1].json["messages"]
    assert [[part["type"] for part in each["content"]] for each in (first, last)] == [
        ["document", "image", "text"],
        ["text"],
    ]
    assert b64decode(first["content"][0]["source"]["data"]) == pdf
