"""Signals, crashes, full disks and odd streams, through the real command."""

import logging
import os
import resource
import signal
import subprocess
import threading
from datetime import UTC, datetime
from pathlib import Path

import pytest

from orchestrator import log
from orchestrator.cli.output import plain_warnings
from orchestrator.home import find_home
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, Say
from orchestrator.testing.offline import sign_simulated_card
from tests.cli.process import command, command_with, data, parsed, read_until, started
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.providers.loopback import STALL, Server, response

JSON = ("--output-format", "json")
# If it waited for what it should not, it would outlast the test.
PATIENT = command_with(DRAIN_SECONDS=3600)
# A time limit can pass before the request has left, so tests take the first of these that lets it.
LIMITS_SECONDS = ("1", "10", "60")
STUCK = f'''
import threading
from pathlib import Path
from orchestrator import Agent

def hang() -> str:
    """Never return."""
    Path("ran").touch()
    print("hanging", flush=True)
    threading.Event().wait()

agent = Agent("{SONNET}", tools=[hang])
'''


@pytest.fixture
def held(simulate):
    """A provider whose replies stop in mid-stream until its gate is set."""
    provider = simulate(lambda request: Say("The whole answer.", gate=provider.gate))
    return provider


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "ceiling"), [(signal.SIGINT, ["--max-usd", "1"]), (signal.SIGTERM, [])])
def test_a_signal_waits_for_usage_and_the_reply_is_not_paid_for_twice(held, sign, ceiling):
    with started("run", "Hi", *MODEL, *ceiling, *JSON) as process:
        held.wait_for_requests(1)
        process.send_signal(sign)
        read_until(process.stderr, "up to 30 s between bytes")
        held.gate.set()
        result = parsed(process.stdout.read())
        assert process.wait() == 130
    assert (result["outcome"], result["cost_usd"]) == ("cancelled", held.invoice_usd)
    assert data("resume", result["session_id"])["text"] == "The whole answer."
    assert len(held.requests) == 1


@pytest.mark.slow
def test_a_second_ctrl_c_stops_waiting_and_the_request_is_lost(held):
    with started("run", "Hi", *MODEL, "--max-usd", "1", *JSON, program=PATIENT) as process:
        held.wait_for_requests(1)
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "Ctrl-C again")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        result = parsed(process.stdout.read())
    assert (result["outcome"], result["cost_reason"]) == ("cancelled", "billing_evidence_missing")
    assert result["upper_bound_usd"] >= held.invoice_usd


@pytest.mark.slow
def test_a_reply_that_lands_after_ctrl_c_starts_no_tool(simulate):
    provider = simulate(lambda request: Say("Now.", calls=[Call("hang")], gate=provider.gate))
    Path("stuck.py").write_text(STUCK)
    with started("run", "Hi", "--agent", "stuck:agent", program=PATIENT) as process:
        provider.wait_for_requests(1)
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "Waiting")
        provider.gate.set()
        assert process.wait() == 130
    assert not Path("ran").exists()


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_tool(simulate):
    provider = simulate(Call("hang"))
    Path("stuck.py").write_text(STUCK)
    with started("run", "Hi", "--agent", "stuck:agent", *JSON, program=PATIENT) as process:
        read_until(process.stderr, "hanging")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert parsed(process.stdout.read())["cost_usd"] == provider.invoice_usd


@pytest.mark.slow
def test_a_time_limit_prints_the_cost_after_the_last_request_has_ended(held):
    for seconds in LIMITS_SECONDS:
        held.gate.clear()
        with started("run", "Hi", *MODEL, "--max-usd", "1", "--max-seconds", seconds, *JSON) as process:
            said = process.stderr.readline()
            held.gate.set()
            result = parsed(process.stdout.read())
            assert process.wait() == 3
        if held.requests:
            break
    assert "Waiting for the usage" in said and held.invoice_usd > 0
    assert (result["reason"], result["cost_usd"]) == ("max_seconds", held.invoice_usd)


@pytest.mark.slow
def test_kill_9_in_mid_request_leaves_a_closed_ceiling(held):
    with started("run", "Hi", *MODEL, "--max-usd", "1") as process:
        held.wait_for_requests(1)
        [session] = data("sessions")["sessions"]
        assert data("resume", session["session_id"], code=1)["reason"] == "session_busy"
        process.kill()
    assert data("sessions")["sessions"][0]["state"] == "interrupted"
    result = data("resume", session["session_id"], code=4)
    assert (result["reason"], result["cost_usd"]) == ("billing_evidence_missing", None)
    assert len(held.requests) == 1


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_keeps_what_was_recorded(simulate):
    provider = simulate(["First.", "word " * 200_000, "Room again."])
    session = data("run", "Hi", *MODEL, "--max-output-tokens", "190000")["session_id"]
    size = (find_home() / "record.db").stat().st_size + 200_000
    full = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}
    failure = data("resume", session, "More", code=1, **full)
    assert (failure["reason"], failure["session_id"]) == ("record_error", session)
    assert "disk has room" in failure["message"]
    result = data("resume", session)
    assert [message.text for message in provider.requests[-1].messages] == ["Hi", "First.", "More"]
    assert (result["text"], result["cost_reason"]) == ("Room again.", "billing_evidence_missing")


@pytest.mark.slow
def test_a_disk_that_is_full_from_the_start_sends_nothing(simulate):
    provider = simulate("Unsent")
    done = command("run", "Hi", *MODEL, code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert "disk has room" in done.stderr
    assert not provider.requests


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="This system has no /dev/full.")
def test_an_answer_that_stdout_has_no_room_for_is_not_lost(simulate):
    simulate(["The answer."])
    with open("/dev/full", "w") as full:
        errors = command("run", "Hi", *MODEL, stdout=full, code=1).stderr
    assert "No space left" in errors
    assert command("resume", errors.split()[-1].rstrip(".")).stdout == "The answer.\n"


@pytest.mark.slow
def test_a_reader_that_leaves_stops_the_spending(simulate):
    def script(request):
        # Each turn is slower than the last, so the command has time to notice however slow it is.
        delay_seconds = 0.05 * 3**request.turn
        return Say("More.", calls=[Call("list")], gate=provider.gate, delay_seconds=delay_seconds)

    provider = simulate(script)
    with started("run", "Hi", *MODEL, "-C", ".", "--max-usd", "9", "--output-format", "stream-json") as process:
        session = parsed(process.stdout.readline())["session_id"]
        provider.wait_for_requests(1)
        process.stdout.close()
        provider.gate.set()
        assert (process.wait(), process.stderr.read()) == (1, "")
    assert len(provider.requests) < 10
    assert data("replay", session)["cost_usd"] == provider.invoice_usd


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["text", "stream-json"])
def test_a_signal_ends_a_command_whose_reader_has_stalled(simulate, output_format):
    provider = simulate(Say("word " * 100_000, output_tokens=100))
    with started("run", "Hi", *MODEL, "--max-usd", "1", "--output-format", output_format, program=PATIENT) as process:
        while "word" not in process.stdout.read(100):
            pass
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert data("sessions")["sessions"][0]["cost_usd"] == provider.invoice_usd


@pytest.mark.slow
def test_a_closed_or_endless_stdin_is_refused(simulate):
    provider = simulate("Unsent")
    assert "Nothing came" in command("run", *MODEL, code=2, preexec_fn=lambda: os.close(0)).stderr
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        assert "more than 16,000,000" in command("run", *MODEL, code=2, stdin=endless.stdout).stderr
    assert "UTF-8" in command("run", *MODEL, code=2, input="H\0i\0").stderr
    assert not provider.requests


def test_stdin_beside_a_prompt_is_read_only_on_request(simulate):
    provider = simulate("Fine.")
    reader, writer = os.pipe()
    with open(reader) as never_closed, open(writer, "wb", buffering=0) as pipe:
        pipe.write(b"the diff")
        assert "pass --stdin" in command("run", "Review", *MODEL, stdin=never_closed).stderr
    command("run", "Review", "--stdin", *MODEL, input="the diff")
    assert [request.prompt for request in provider.requests] == ["Review", "Review\n\nthe diff"]


@pytest.mark.slow
def test_bytes_that_are_not_utf8_and_closed_streams_break_nothing(simulate):
    provider = simulate("Café ✓")
    words = ["run", b"caf\xe9 \xed\xa0\x80", *MODEL, "--instructions", b"\xff"]
    assert command(*words, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout == "Caf? ?\n"
    assert (provider.requests[0].prompt[:5], provider.requests[0].system) == ("caf\ufffd ", "\ufffd")
    assert command(*words, preexec_fn=lambda: os.close(2)).stdout == "Café ✓\n"
    command(*words, preexec_fn=lambda: os.close(1))
    assert [session["state"] for session in data("sessions")["sessions"]] == ["completed"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("endless", "cause"), [(False, "protocol's format"), (True, "didn't finish in {} s")])
def test_a_malformed_or_endless_stream_ends_with_its_cause(endless, cause):
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stream = response(b": alive\n\n" if endless else b"data: {oops\n\n", content_type="text/event-stream")
        server.scripts = [[*stream[:-1], STALL] if endless else stream]
        route = ["llamacpp:local", "--base-url", server.url]
        command("rates", "sign", *route, "--input", "1", "--output", "1", "--context-window", "4096", "--yes")
        for seconds in LIMITS_SECONDS if endless else ["600"]:
            flags = ["--model", *route, "--max-usd", "1", "--timeout-seconds", seconds, *JSON]
            with started("run", seconds, *flags) as run:
                output, errors = run.communicate()
            # This process may read an earlier run's request late.
            if sent := [body["messages"][-1]["content"] for _, _, body in server.requests].count(seconds):
                break
        server.shutdown()
    result = parsed(output)
    assert (run.returncode, errors.count("\n")) == (4, 1) and errors.startswith("warning: request lost")
    assert cause.format(seconds) in result["message"]
    assert (result["reason"], sent) == ("billing_evidence_missing", 1)


def test_a_tampered_or_expired_card_refuses_before_any_request(simulate):
    provider = simulate("Unsent")
    rates = find_home() / "rates.json"
    rates.write_text(rates.read_text().replace("15000000", "1"))
    tampered = data("run", "Hi", *MODEL, "--max-usd", "1", code=4)["message"]
    sign_simulated_card(
        find_home(), resolve_route("openai:gpt-5"), provider, valid_from=datetime(2020, 1, 1, tzinfo=UTC)
    )
    expired = data("run", "Hi", "--model", "openai:gpt-5", "--max-usd", "1", code=4)["message"]
    assert "was tampered with" in tampered and "expired on" in expired
    assert "orchestrator rates sign" in tampered and "orchestrator rates sign" in expired
    assert not provider.requests


def test_a_warning_is_one_plain_line(capsys, caplog):
    with caplog.at_level(logging.WARNING), plain_warnings():
        log.warn("toolset_failed", error="EndOfStream")
        log.warn("toolset_failed", error="EndOfStream")
    assert capsys.readouterr().err == "warning: toolset failed: error=EndOfStream\n"
    assert not caplog.records
