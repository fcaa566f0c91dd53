"""`exec`, through the real command: what its child gets, what it reports, and when it stops a child."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import pytest
import trio.testing

from orchestrator import Refusal
from orchestrator.cli.refusals import Refusals
from orchestrator.testing import Cut, Say
from tests.cli.children import ASKING, QUICK, has_ended, python, without_detours
from tests.cli.process import COMMAND, command, data, parsed, read_until, started
from tests.cli.simulated import simulate_fixture  # noqa: F401

EXEC = ("exec", "--max-usd", "1", "--result", "result.json", "--")
SPENT = ("exec", "--max-usd", "0", "--result", "result.json", "--")


@pytest.fixture(autouse=True)
def in_a_folder(simulate):
    """`simulate` changes to one."""


def result():
    return parsed(Path("result.json").read_text())


def test_the_result_file_may_be_named_from_the_home_folder():
    command("exec", "--max-usd", "1", "--result=~/result.json", "true", env={"HOME": str(Path.cwd())})
    assert result()["exit_code"] == 0


def test_an_unchanged_program_is_metered_and_keeps_its_output_and_its_exit_code(simulate):
    provider = simulate("Hello.")
    flags = ("--tag", "team=search", "--max-output-tokens", "77")
    program = python(ASKING, "print(ask(), ask(cap=None)); sys.exit(7)")
    done = command("exec", *flags, *EXEC[1:], *program, code=7, env=without_detours())

    written = result()
    assert done.stdout == "200 200\n"
    assert done.stderr.startswith(f"cost ${written['cost_usd']} · ceiling $1.00") and done.stderr.count("\n") == 1
    assert (written["outcome"], written["reason"], written["exit_code"]) == ("failed", "exit_code", 7)
    assert 0 < written["cost_usd"] == provider.invoice_usd
    assert [request.max_output_tokens for request in provider.requests] == [1_000, 77]
    [session] = data("sessions")["sessions"]
    assert (session["session_id"], session["title"]) == (written["session_id"], Path(sys.executable).name)


def test_the_ceiling_holds_and_its_refusal_outranks_the_childs_code(simulate):
    provider = simulate(Say("Long.", output_tokens=1_000))
    program = python(ASKING, "while ask() == 200: pass")
    done = command("exec", "--max-usd", "0.05", *EXEC[3:], *program, code=3)

    assert Decimal("0.04") < result()["cost_usd"] == provider.invoice_usd <= Decimal("0.05")
    assert (result()["outcome"], result()["exit_code"]) == ("budget_exhausted", 0)
    assert "budget_exhausted (max_usd)" in done.stderr and "higher --max-usd" in done.stderr


def test_an_allowance_binds_alone_or_beside_a_ceiling(simulate):
    provider = simulate(Say("Long.", output_tokens=1_000))
    command("allowances", "set", "ci", "--max-usd", "0.05")
    program = python(ASKING, "while ask() == 200: pass")
    command("exec", "--allowance", "ci", "--max-usd", "0.02", "--", *program, code=3)
    assert 0 < provider.invoice_usd <= Decimal("0.02")
    done = command("exec", "--allowance", "ci", "--", *program, code=3)
    assert Decimal("0.04") < provider.invoice_usd <= Decimal("0.05")
    assert "orchestrator allowances set ci --max-usd" in done.stderr


def test_a_cut_stream_gives_an_unknown_cost_and_a_command_that_finds_it(simulate):
    provider = simulate(Cut("Half", output_tokens=100))
    done = command(*EXEC, *python(ASKING, "ask(); print(ask())"), code=4)

    assert (done.stdout, len(provider.requests), result()["cost_usd"]) == ("402\n", 1, None)
    assert "cost unknown (billing_evidence_missing), at most $" in done.stderr
    assert "claude-sonnet-4-5" in command(*re.search(r"orchestrator (reconcile \S+)", done.stderr)[1].split()).stdout


@pytest.mark.slow
def test_the_command_for_missing_cards_signs_them_all(simulate):
    provider = simulate(lambda request: Say("Hello.", service_tier=request.json.get("service_tier")))
    asks = "ask('claude-opus-4-5'), ask('claude-opus-4-1'), ask('gpt-5', service_tier='flex'), ask('claude-opus-4-5')"
    program = python(ASKING, f"print({asks})")
    done = command(*EXEC, *program, code=4)
    assert done.stderr.count("Run: ") == 1 and not provider.requests

    for each in re.search("Run: (.*)", done.stderr)[1].split(" && "):
        command(*shlex.split(each)[1:], "--yes")
    assert command(*EXEC, *program).stdout == "200 200 200 200\n"


@pytest.mark.slow
def test_an_exec_under_another_is_told_that_signing_will_not_help(simulate):
    provider = simulate("Unsent")
    inner = ["env", f"ORCHESTRATOR_HOME={os.environ['ORCHESTRATOR_HOME']}", *COMMAND, "exec", "--max-usd", "1"]
    done = command(*EXEC, *inner, *python(ASKING, "ask()"), code=4)
    assert "leave out that exec" in done.stderr and not provider.requests


def test_it_says_when_nothing_came_through_and_what_it_turned_away(simulate):
    simulate("Unsent")
    assert "No request came through" in command(*EXEC, "true").stderr
    assert (result()["outcome"], result()["cost_usd"], len(result()["warnings"])) == ("completed", 0, 1)
    own_key = command(*EXEC, *python(ASKING, "os.environ['ANTHROPIC_API_KEY'] = 'its-own'; ask(); ask()")).stderr
    assert "export that key" in own_key
    assert own_key.count("doesn't carry this gateway's key") == 1 and "No request came through" not in own_key


def test_the_child_has_no_real_key_and_a_detour_is_reported(simulate, monkeypatch):
    simulate("Unsent")
    secret = "sk-ant-" + "real" * 8
    variables = {"ANTHROPIC_API_KEY": secret, "COPY": secret, "CLAUDE_CODE_USE_BEDROCK": "1", "KEPT": "as it was"}
    done = command(*EXEC, "env", env=os.environ | variables)
    assert "KEPT=as it was" in done.stdout
    assert not re.search(f"{secret}|ORCHESTRATOR_|USE_BEDROCK", done.stdout)
    assert "doesn't get CLAUDE_CODE_USE_BEDROCK" in done.stderr


@pytest.mark.parametrize("dashes", [["--"], []])
def test_the_childs_arguments_are_never_ours(dashes):
    words = ["--output-format", "json", "--help", "--", "--max-usd", "x", "-h", "", "--result", "a b", "\udcff"]
    done = command("exec", "--max-usd", "1", *dashes, *python("print(ascii(sys.argv[1:]))"), *words)
    assert done.stdout == ascii(words) + "\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--", "touch", "ran"], "Give --max-usd or --allowance"),
        (["--max-usd", "1", "--"], "Name the program"),
        (["--max-usd", "--", "touch", "ran"], "A shell drops an unquoted $5"),
        (["--max-usd", "touch", "ran"], "Got 'touch'. A shell drops an unquoted $5"),
        (["--max-usd", "1", "--result", "/dev/fd/77", "--", "touch", "ran"], "Can't write the result"),
        (["--max-usd", "1", "--bogus", "--", "touch", "ran"], "unrecognized arguments: --bogus"),
        (["--allowance", "nobody", "--", "touch", "ran"], "orchestrator allowances set nobody"),
        (["--max-usd", "1", "--wait-seconds", "nan", "--", "touch", "ran"], "wait_seconds must"),
        (["--max-usd", "1", "--max-output-tokens", "0", "--", "touch", "ran"], "max_output_tokens must"),
        (["--max-usd", "1", "--result", "no/such.json", "--", "touch", "ran"], "Can't write the result"),
        (["--max-usd", "1", "--result", ".", "--", "touch", "ran"], "Can't write the result"),
    ],
)
def test_bad_usage_starts_nothing(words, said):
    done = command("exec", *words, code=2)
    assert said in done.stderr and done.stdout == "" and not os.listdir()


@pytest.mark.parametrize(
    ("name", "mode", "code", "said"),
    [
        ("no-such-program", 0o644, 127, "Check its name"),
        ("", 0o644, 127, "Check its name"),
        ("python script", 0o644, 127, "separate words"),
        ("its-script", 0o755, 127, "Write ./its-script"),
        ("./its-script", 0o644, 126, "is executable"),
        ("./its-script", 0o755, 126, "#! line"),
    ],
)
def test_a_program_that_cannot_start_gives_a_shells_code(name, mode, code, said):
    Path("its-script").write_text("echo ran\n")
    Path("its-script").chmod(mode)
    assert said in command(*EXEC, name, code=code).stderr
    assert (result()["outcome"], result()["reason"], result()["exit_code"]) == ("failed", "not_started", code)


def test_the_result_file_is_neither_stale_nor_in_the_childs_way():
    assert command(*EXEC, "ls").stdout == ""
    assert command(*EXEC, "cat", "result.json").stdout == ""
    os.mkdir("gone")
    done = command("exec", "--max-usd", "1", "--result", "gone/result.json", "--", "rmdir", "gone", code=1)
    assert "cost $0.00" in done.stderr and "Can't write the result" in done.stderr


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/1"])
def test_a_result_on_stdout_comes_between_the_childs_output_and_what_follows(name):
    with open("log", "w") as log:
        command("exec", "--max-usd", "1", "--result", name, "--", "echo", "Its own.", stdout=log)
        log.write("The next step's.\n")
    own, written, later = Path("log").read_text().splitlines()
    assert (own, parsed(written)["outcome"], later) == ("Its own.", "completed", "The next step's.")
    assert os.listdir() == ["log"]


def test_a_result_in_shared_memory_replaces_the_last_one():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        Path(file.name).write_text("The last one.")
        command("exec", "--max-usd", "1", "--result", file.name, "--", "true")
        assert parsed(Path(file.name).read_text())["outcome"] == "completed"


@pytest.mark.slow
def test_bytes_pass_through_pipes_untouched():
    sent = bytes(range(256)) * 4_096
    assert subprocess.run([*COMMAND, *EXEC, "cat"], input=sent, capture_output=True, timeout=60).stdout == sent


@pytest.mark.slow
def test_a_child_dies_of_a_closed_pipe_as_it_would_alone():
    with started(*EXEC, "yes") as process:
        process.stdout.close()
        assert process.wait() == 128 + signal.SIGPIPE


@pytest.mark.slow
def test_the_child_inherits_the_callers_descriptors_and_none_of_ours():
    listing = "print([n for n in range(3, 200) if os.path.exists(f'/dev/fd/{n}')])"
    with open("extra", "w") as extra:
        done = command(*EXEC, *python(f"os.write({extra.fileno()}, b'Hi.')", listing), pass_fds=[extra.fileno()])
        assert done.stdout == f"[{extra.fileno()}]\n"
    assert Path("extra").read_text() == "Hi."


@pytest.mark.parametrize(("number", "outcome"), [(signal.SIGKILL, "failed"), (signal.SIGTERM, "cancelled")])
def test_a_child_that_a_signal_kills_gives_128_and_its_number(number, outcome):
    command(*EXEC, "sh", "-c", f"kill -{number:d} $$", code=128 + number)
    assert (result()["outcome"], result()["exit_code"]) == (outcome, 128 + number)


@pytest.mark.slow
def test_a_reply_that_outlives_the_child_is_still_metered(simulate):
    provider = simulate(lambda request: Say("One two.", gate=provider.gate))
    with started(*EXEC, *python(ASKING, "send().getresponse()"), program=QUICK) as process:
        read_until(process.stderr, "Waiting for the usage")
        provider.gate.set()
        assert process.wait() == 0
    assert 0 < result()["cost_usd"] == provider.invoice_usd


@pytest.mark.slow
def test_giving_up_on_that_reply_leaves_its_cost_unknown(simulate):
    provider = simulate(lambda request: Say("One two.", gate=provider.gate))
    with started(*EXEC, *python(ASKING, "send().getresponse()"), program=QUICK) as process:
        read_until(process.stderr, "Waiting for the usage")
        process.send_signal(signal.SIGINT)
        assert "cost unknown (billing_evidence_missing)" in process.stderr.read()
        assert process.wait() == 130
    assert result()["upper_bound_usd"] >= provider.invoice_usd > 0


@pytest.mark.slow
def test_a_grandchild_that_outlives_the_child_lives_on_and_can_spend_nothing(simulate):
    provider = simulate("Hello.")
    program = python(ASKING, "if os.fork(): sys.exit()", "sys.stdin.read(); print(ask())")
    with started(*EXEC, *program, stdin=subprocess.PIPE) as process:
        assert process.wait() == 0
        assert process.communicate()[0] == "ConnectionRefusedError\n"
    assert not provider.requests


@pytest.mark.slow
def test_a_child_that_keeps_retrying_is_stopped_with_all_that_it_started(simulate):
    """One descendant is an orphan in a session of its own, and ignores TERM. The bystander is the shell's."""
    simulate("Unsent")
    program = python(
        ASKING,
        "if not os.fork():",
        "    if os.fork(): os._exit(0)",
        "    os.setsid(); signal.signal(signal.SIGTERM, signal.SIG_IGN); print(os.getpid(), flush=True)",
        "    while True: ask()",
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('Saved.')))",
        "signal.pause()",
    )
    shell = ["sh", "-c", 'exec 9<&0; (cat <&9; echo Bystander.) & exec "$@"', "sh", *QUICK]
    with started(*SPENT, *program, program=shell, stdin=subprocess.PIPE) as process:
        assert process.wait() == 3
        out, errors = process.communicate()
    orphan, *rest = out.split()
    assert has_ended(int(orphan)) and rest == ["Saved.", "Bystander."]
    assert "went on retrying" in errors


@pytest.mark.slow
def test_a_child_that_keeps_sending_what_has_no_bound_is_stopped(simulate):
    provider = simulate("Unsent")
    program = python(ASKING, "while ask(tools=[{'type': 'web_search_20250305', 'name': 'web_search'}]) == 400: pass")
    with started(*EXEC, *program, program=QUICK) as process:
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == 4 and "went on retrying" in errors and not provider.requests


@pytest.mark.slow
def test_a_child_that_handles_its_refusals_is_left_to_finish(simulate):
    """Its work takes longer than this command's patience and grace."""
    simulate("Unsent")
    program = python(ASKING, "print(ask(), ask(), flush=True)", "time.sleep(0.6); print('Saved.')")
    with started(*SPENT, *program, program=QUICK) as process:
        out, errors = process.communicate()
    assert (process.returncode, out) == (3, "402 402\nSaved.\n") and "stopped" not in errors


@pytest.mark.parametrize(
    ("seconds", "passes_between", "is_stopped"),
    [
        ([0] * 500, False, False),  # A batch.
        ([0] * 500 + [60], False, False),  # And then its summary.
        ([0, 0.2, 0.6, 1.4, 3, 6.2], False, False),  # A client that gives up by itself.
        (range(100), True, False),  # Cheaper requests still fit.
        (range(11), False, True),
        (range(0, 300, 60), False, True),
    ],
)
def test_what_counts_as_going_on_retrying(seconds, passes_between, is_stopped):
    async def refuse():
        refusals, start = Refusals(), trio.current_time()
        for number, moment in enumerate(seconds):
            await trio.sleep_until(start + moment)
            refusals.add(Refusal(402, "max_usd", "Spent.", ceiling="s_1"), passed=number * passes_between)
        return refusals.keeps_retrying.is_set()

    assert trio.run(refuse, clock=trio.testing.MockClock(autojump_threshold=0)) == is_stopped


def test_our_warnings_wait_until_the_child_has_ended(simulate):
    simulate(Cut("Half"))
    program = python(ASKING, "ask(); ask(); print('Its last line.', file=sys.stderr)")
    done = command(*EXEC, *program, code=4, env=without_detours())
    assert done.stderr.startswith("Its last line.\nwarning: ")


def test_the_help_says_what_it_cannot_do():
    shown = " ".join(command("exec", "--help").stdout.split())
    assert "can't bind a program that has a key" in shown and "no sandbox" in shown


@pytest.mark.slow
def test_it_imports_no_extra_and_nothing_slow(simulate):
    simulate("Hello.")
    timed = [sys.executable, "-X", "importtime", *COMMAND[1:]]
    with started(*EXEC, *python(ASKING, "ask()"), program=timed) as process:
        imported = set(re.findall(r"\| +(\w+)", process.communicate()[1]))
    assert process.returncode == 0 and "httptools" in imported
    assert not imported & {"starlette", "uvicorn", "prometheus_client", "psycopg", "pydantic", "rich", "genai_prices"}
