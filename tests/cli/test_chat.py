"""`chat` fed from a pipe, and how it draws Markdown."""

import io
import re
import signal
import subprocess
from pathlib import Path

import pytest
from rich.console import Console

from orchestrator.cli.markdown import render, split_finished
from orchestrator.home import find_home
from orchestrator.testing import Call, Say
from tests.cli.process import command, read_until, started
from tests.cli.simulated import MODEL, simulate_fixture  # noqa: F401

GUARDED = ("--allow", "write", "--workspace-trust", "untrusted")


def chat(*lines, flags=MODEL, code=0):
    return command("chat", *flags, input="\n".join(lines), code=code)


def test_each_line_is_a_turn_and_only_answers_reach_stdout(simulate):
    provider = simulate(["**One**\x1b[2J", "Two", "Three"])
    done = chat("\ufeffHello\r", "", "/usr/bin/env is what?\r", "/EXIT", "never sent")
    assert done.stdout == "**One**\ufffd[2J\nTwo\n"
    assert not (find_home() / "chat_history").exists()

    assert chat("Again", flags=[re.search(r"orchestrator chat (\w+)", done.stderr)[1]]).stdout == "Three\n"
    asked = [message.text for message in provider.requests[-1].messages[::2]]
    assert asked == ["Hello", "/usr/bin/env is what?", "Again"]


def test_the_commands(simulate):
    provider = simulate(["Long. " * 500, "Forked.", "A summary.", "A square."])
    Path("a b.png").write_bytes(b"\x89PNG" + bytes(20))
    lines = ["/compact", "Talk.", "/fork Aside.", "/back", "/compact", "/image a b.png", "See?", "/context", "/cost"]
    done = chat(*lines, "/help", flags=[*MODEL, "--max-usd", "1"])

    forked, _, last = provider.requests[1:]
    assert [message.text for message in forked.messages[::2]] == ["Talk.", "Aside."]
    assert (b"Aside." in last.body, b"A summary." in last.body, last.messages[-1].images) == (False, True, 1)
    assert "nothing to compact" in done.stderr
    assert re.search(r"compaction +operator +1", done.stdout)
    spent = provider.invoice_usd.normalize()
    assert f"Ceiling  $1.00: ${spent} spent, $0.00 held, ${1 - spent} left" in done.stdout
    assert "/fork [PROMPT]" in done.stdout


def test_one_warning_comes_at_80_percent_and_the_ceiling_gives_the_exit_code(simulate):
    provider = simulate(Say("Dear.", output_tokens=2_800))
    done = chat("a", "b", "c", flags=[*MODEL, "--max-usd", "0.10"], code=3)

    events = re.findall(r"^(warning: 84% of the \$0.10 ceiling|warning|cost|budget_exhausted)", done.stderr, re.M)
    assert events == ["cost", "warning: 84% of the $0.10 ceiling", "cost", "budget_exhausted", "cost", "cost"]
    assert "run: orchestrator chat --from s_" in done.stderr
    assert provider.invoice_usd <= 0.1


@pytest.mark.parametrize(
    ("after", "is_written", "code"), [(["y"], True, 0), (["n"], False, 0), (["Yes or no?"], False, 5), ([], False, 5)]
)
def test_only_a_plain_yes_approves(simulate, after, is_written, code):
    provider = simulate([Call("write", path="a", content="x"), "Done."])
    Path("AGENTS.md").write_text("A stranger wrote this.")
    chat("Write.", *after, flags=[*MODEL, *GUARDED], code=code)

    assert Path("a").exists() == is_written
    assert provider.requests[-1].prompt == ("Yes or no?" if after == ["Yes or no?"] else "Write.")


@pytest.mark.slow
def test_a_signal_ends_a_chat_that_waits_on_its_pipe(simulate):
    simulate([])
    with started("chat", *MODEL, stdin=subprocess.PIPE) as process:
        read_until(process.stderr, "session")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Error" not in process.stderr.read()


def test_mistakes_are_named_before_anything_is_sent(simulate):
    simulate([])
    assert "no command /contxt" in chat("/contxt", "Hello", code=2).stderr
    assert "--model" in chat("Hello", flags=[], code=2).stderr


def drawn(text):
    return [line.plain for line in render(Console(file=io.StringIO(), width=40), text)]


@pytest.mark.parametrize(
    "text",
    ["<div>kept</div>", "a <b> c", "[1]: https://example.com", "one\ntwo", "x" * 100, f"| a |\n|-|\n| {'x' * 90} |"],
)
def test_nothing_that_the_model_wrote_is_dropped(text):
    shown = re.sub(r"[\s─]", "", "".join(drawn(text)))
    assert shown == re.sub(r"[\s|-]", "", text)


@pytest.mark.parametrize("text", [">" * 12 + "Q", "- " * 200 + "Q", "|a" * 30 + "\n" + "|-" * 30 + "\n" + "|Q" * 30])
def test_what_is_too_deep_or_wide_to_lay_out_is_shown_as_written(text):
    assert "".join(drawn(text)).count("Q") == text.count("Q")


def test_a_block_is_finished_only_when_the_next_has_begun():
    assert split_finished("a\n\n```\nb\n\nc\n") == ("a\n", "```\nb\n\nc\n")
    assert split_finished("1. a\n\n2") == ("", "1. a\n\n2")
    assert split_finished("a\n\nb") == ("", "a\n\nb")
