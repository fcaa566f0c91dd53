"""The terminal and the signals under `exec` are its child's."""

import fcntl
import os
import pty
import shlex
import signal
import struct
import subprocess
import termios
from contextlib import contextmanager
from pathlib import Path

import pytest

from orchestrator.cli import descendants
from orchestrator.testing import Say
from tests.cli.children import ASKING, QUICK, python, without_detours
from tests.cli.process import COMMAND, Screen, data, parsed, started
from tests.cli.simulated import simulate_fixture  # noqa: F401

EXEC = ("exec", "--max-usd", "1", "--")
# It names each signal that it gets, and ends at USR2. Since we pass signals on in order, a double would come first.
LISTENING = python(
    ASKING,
    "wanted = [signal.Signals['SIG' + name] for name in 'HUP INT QUIT TERM USR1 USR2 WINCH'.split()]",
    "for number in wanted: signal.signal(number, lambda *_: None)",
    "heard, told = os.pipe(); os.set_blocking(told, False); signal.set_wakeup_fd(told)",
    "if 'alone' in sys.argv: os.setpgid(0, 0)",
    "print('ready', ask(), flush=True)",
    "while (number := os.read(heard, 1)[0]) != signal.SIGUSR2:",
    "    print(signal.Signals(number).name, *(os.get_terminal_size() if os.isatty(1) else ()), ask(), flush=True)",
)


@pytest.fixture(autouse=True)
def provider(simulate):
    return simulate("Hello.")


@contextmanager
def in_a_terminal(*program):
    """As the leader of a session whose terminal this is."""
    ours, theirs = pty.openpty()
    taking = python(
        "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)",
        "for name in 'INT QUIT TSTP HUP'.split(): signal.signal(signal.Signals['SIG' + name], signal.SIG_DFL)",
        "os.execvp(sys.argv[1], sys.argv[1:])",
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    try:
        with started(*program, program=taking, start_new_session=True, **streams) as process:
            os.close(theirs)
            yield process, Screen(ours), ours
    finally:
        os.close(ours)


@contextmanager
def detached(*words):
    """In a group of its own, whatever signals the test run ignores."""
    plain = python(
        "for name in 'INT QUIT HUP'.split(): signal.signal(signal.Signals['SIG' + name], signal.SIG_DFL)",
        "os.execvp(sys.argv[1], sys.argv[1:])",
    )
    with started(*words, program=plain, start_new_session=True) as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(("send", "words"), [(os.kill, ()), (os.killpg, ()), (os.killpg, ("alone",))])
def test_a_signal_reaches_the_child_once_whoever_it_was_sent_to(send, words):
    with detached(*COMMAND, *EXEC, *LISTENING, *words) as process:
        assert process.stdout.readline() == "ready 200\n"
        for name in ("SIGTERM", "SIGHUP", "SIGINT", "SIGINT", "SIGQUIT", "SIGUSR1"):
            send(process.pid, signal.Signals[name])
            assert process.stdout.readline() == f"{name} 200\n"
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait()) == ("", 0)


@pytest.mark.slow
def test_a_child_that_term_ends_still_has_its_reply_metered(simulate):
    provider = simulate(lambda request: Say("One two.", gate=provider.gate))
    with started(*EXEC, *python(ASKING, "ask()"), program=QUICK, env=without_detours()) as process:
        provider.wait_for_requests(1)
        process.terminate()
        assert "Waiting for the usage" in process.stderr.readline()
        provider.gate.set()
        assert process.stderr.read().startswith(f"cost ${provider.invoice_usd} ")
        assert process.wait() == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_signal_that_we_were_started_ignoring_is_ignored_by_the_child_too():
    shown = python("print(signal.getsignal(signal.SIGHUP).name, signal.pthread_sigmask(signal.SIG_BLOCK, []))")
    with started(*EXEC, *shown, program=["nohup", *COMMAND]) as process:
        assert process.stdout.read() == "SIG_IGN set()\n"


@pytest.mark.slow
def test_if_exec_is_killed_its_child_is_told_and_what_was_in_flight_is_unknown(simulate):
    provider = simulate(lambda request: Say("One two.", gate=provider.gate))
    program = python(
        ASKING,
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])",
        "ask(); print(signal.sigwait([signal.SIGTERM]).name, ask() != 200)",
    )
    with started(*EXEC, *program) as process:
        provider.wait_for_requests(1)
        process.kill()
        assert process.stdout.read() == "SIGTERM True\n"
    [session] = data("sessions")["sessions"]
    assert (session["cost_status"], len(provider.requests)) == ("unknown", 1)


@pytest.mark.slow
def test_ctrl_c_and_a_new_window_size_reach_the_child_once_and_it_may_go_on():
    with in_a_terminal(*COMMAND, *EXEC, *LISTENING) as (process, screen, terminal):
        screen.until("ready 200")
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 132, 0, 0))
        screen.until("SIGWINCH 132 40 200")
        screen.type("\x03")
        screen.until("SIGINT 132 40 200")
        process.send_signal(signal.SIGINT)  # From elsewhere, while it is in the terminal's foreground.
        screen.until("SIGINT 132 40 200", times=2)
        process.send_signal(signal.SIGUSR2)
        shown = screen.all()
        assert (shown.count("SIGINT"), shown.count("SIGWINCH"), process.wait()) == (2, 1, 0)


@pytest.mark.slow
def test_ctrl_c_that_ends_the_child_still_gives_the_cost():
    program = python(ASKING, "signal.signal(signal.SIGINT, signal.SIG_DFL); print(ask()); sys.stdin.read()")
    with in_a_terminal(*COMMAND, *EXEC, *program) as (process, screen, _):
        screen.until("200")
        screen.type("\x03")
        assert "cost $0.0" in screen.all() and process.wait() == 130


@pytest.mark.slow
def test_a_terminal_that_hangs_up_ends_the_child_and_the_result_is_still_written():
    program = python(ASKING, "print(ask()); signal.pause()")
    with in_a_terminal(*COMMAND, "exec", "--result", "result", *EXEC[1:], *program) as (process, screen, terminal):
        screen.until("200")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), terminal)
        assert process.wait() == 128 + signal.SIGHUP
    assert parsed(Path("result").read_text())["cost_usd"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("pause", ["pass", "os.kill(os.getpid(), signal.SIGSTOP)"], ids=["ctrl-z", "by itself"])
def test_a_shell_can_suspend_the_job_and_bring_it_back(pause):
    program = python(ASKING, "print('first', ask(), flush=True)", pause, "print('then', input(), ask())")
    with open("job", "w") as job:
        job.write("exec " + shlex.join([*COMMAND, *EXEC, *program]))
    with in_a_terminal("env", "PS1=ready>", "bash", "--norc", "--noediting", "-i") as (_, screen, _):
        screen.type("sh job\n")
        screen.until("first 200")
        screen.type("\x1a" if pause == "pass" else "")
        screen.until("Stopped")
        screen.type('fg; echo "code $?"\n')
        screen.until("sh job", times=3)
        screen.type("more\n")
        assert "then more 200" in screen.until("code 0")


@pytest.mark.slow
def test_a_child_that_ignores_ctrl_z_keeps_its_gateway():
    program = python(
        ASKING,
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP]); print('first', ask(), flush=True)",
        "signal.sigwait([signal.SIGTSTP]); print('then', ask())",
    )
    with open("job", "w") as job:
        job.write("exec " + shlex.join([*COMMAND, *EXEC, *program]))
    with in_a_terminal("bash", "--norc", "--noediting", "-i") as (_, screen, _):
        screen.type('sh job; echo "code $?"\n')
        screen.until("first 200")
        screen.type("\x1a")
        assert "then 200" in screen.until("code 0")


@pytest.mark.slow
def test_a_child_in_raw_mode_gets_every_key():
    program = python("import tty; tty.setraw(0); print('ready'); print(sys.stdin.buffer.read(4))")
    with in_a_terminal(*COMMAND, *EXEC, *program) as (process, screen, _):
        screen.until("ready")
        screen.type("\x03\x1a\x1c\r")
        assert r"b'\x03\x1a\x1c\r'" in screen.all() and process.wait() == 0


@pytest.mark.slow
def test_a_full_screen_child_is_not_written_over_and_the_terminal_is_restored_once_it_is_stopped():
    program = python(ASKING, r"import tty; tty.setraw(0); os.write(1, b'\x1b[?1049hDrawn')", "while True: ask()")
    with in_a_terminal(*QUICK, "exec", "--max-usd", "0", "--", *program) as (process, screen, terminal):
        shown = screen.until("cost $0.00")
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
        assert "Drawn\x1b[?1047l" in shown and "went on retrying" in shown and process.wait() == 3


def test_ps_finds_the_same_descendants_as_proc(monkeypatch):
    """It is what macOS has."""
    with started(program=["sh", "-c", "exec 9<&0; cat <&9 & echo $!; wait"], stdin=subprocess.PIPE) as process:
        family = [process.pid, int(process.stdout.readline())]
        found = [pid for pid in descendants.descendants() if pid in family]
        monkeypatch.setattr(descendants.sys, "platform", "darwin")
        assert found == [pid for pid in descendants.descendants() if pid in family] == family
        assert not set(descendants.descendants(leaving_out=[process.pid])) & set(family)
