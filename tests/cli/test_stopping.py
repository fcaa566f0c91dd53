"""Signals and time limits in the commands, with long replies, forking tools and a record that doesn't answer."""

import os
import re
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest

from orchestrator.testing import Call, Say
from tests.cli.process import command, data, parsed, read_until, started
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.record.freezing import Locked, Relayed, freezable  # noqa: F401
from tests.record.records import Stored

pytestmark = pytest.mark.timeout(100)

SHORT_PATIENCE = [
    sys.executable,
    "-c",
    "from orchestrator.running import engine; engine.PATIENCE_SECONDS = 1.5; "
    "import runpy; runpy.run_module('orchestrator', run_name='__main__')",
]
TOKEN = "a-token-for-this-test"
AGENTS = f'''
import multiprocessing, os, sys, time
from orchestrator import Agent

def wait() -> str:
    """Wait for a line."""
    print("waiting", flush=True)
    return sys.stdin.readline()

def compute() -> int:
    """Use a pool, which ends its workers with SIGTERM."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(time.sleep, (3600,))
        return pool.apply(abs, (-7,))

def linger() -> None:
    """Leave a forked process behind."""
    if not os.fork():
        os.write(1, b"forked %d\\n" % os.getpid())  # Until it first runs, it still has the port.
        time.sleep(120)
        os._exit(0)

agent = Agent("{SONNET}", tools=[wait, compute, linger])
'''
PROGRAM = f"""
import sys, threading, time, anyio
from orchestrator import Agent, Orchestrator
from orchestrator.running import engine

engine.PATIENCE_SECONDS = 3600

def say_draining(draining):  # Not in a task, where trio could raise the next KeyboardInterrupt.
    while not draining.is_set():
        time.sleep(0.02)
    print("draining", flush=True)

async def main():
    async with Orchestrator() as orch:
        threading.Thread(target=say_draining, args=(orch.engine.draining,), daemon=True).start()
        await (await orch.start(Agent("{SONNET}"), max_usd=1)).run("Hi.")

try:
    anyio.run(main, backend=sys.argv[1])
except* KeyboardInterrupt:
    sys.exit(130)
"""


def service(name, *words, **options):
    return started(name, *(("--port", "0", *MODEL) if name == "serve" else ()), *words, **options)


@pytest.mark.slow
def test_sigterm_lets_a_served_reply_finish_while_its_bytes_come(simulate, monkeypatch):
    provider = simulate(Say("word " * 100, chunks=100, chunk_seconds=0.03))
    monkeypatch.setenv("ORCHESTRATOR_SERVER_TOKEN", TOKEN)
    with service("serve", program=SHORT_PATIENCE) as server:
        url, headers = server.stdout.readline().split()[-1], {"Authorization": f"Bearer {TOKEN}"}
        with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
            session_id = client.post("/sessions", json={}).json()["id"]
            with client.stream(
                "POST", f"/sessions/{session_id}/runs", json={"prompt": "Hi", "mode": "stream"}
            ) as reply:
                provider.wait_for_requests(1)
                server.terminate()
                assert '"outcome":"completed"' in reply.read().decode()
        assert server.wait() == 0
        assert "between bytes" in (said := server.stderr.read()) and "a second signal cuts" in said
    assert data("resume", session_id)["cost_usd"] == provider.invoice_usd


@pytest.mark.slow
def test_sigterm_lets_a_workers_reply_finish_while_its_bytes_come(simulate):
    provider = simulate(Say("word " * 100, chunks=100, chunk_seconds=0.03))
    job_id = data("jobs", "submit", *MODEL, "Hi", "--max-usd", "1")["job_id"]
    with service("worker", program=SHORT_PATIENCE) as worker:
        provider.wait_for_requests(1)
        worker.terminate()
        assert worker.wait() == 0
    job = data("jobs", "show", job_id)
    assert (job["state"], job["cost_usd"]) == ("completed", provider.invoice_usd)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "words"), [("worker", ()), ("serve", ("--drain-seconds", "0.2"))])
def test_a_second_signal_or_a_drain_time_cuts_a_reply_whose_bytes_still_come(simulate, name, words):
    provider = simulate(Say("word " * 2000, chunks=2000, chunk_seconds=0.1))
    job_id = data("jobs", "submit", *MODEL, "Hi", "--max-usd", "1")["job_id"]
    with service(name, *words) as process:
        provider.wait_for_requests(1)
        process.terminate()
        if not words:
            read_until(process.stderr, "a second signal cuts")
            process.terminate()
        assert process.wait() == 0
    assert data("jobs", "show", job_id)["cost_reason"] == "billing_evidence_missing"


@pytest.mark.slow
def test_sigterm_lets_a_servers_tool_finish(simulate):
    provider = simulate([Call("wait"), "Done."])
    Path("crew.py").write_text(AGENTS)
    command("jobs", "submit", "--agent", "crew:agent", "Hi")
    with service("serve", stdin=-1) as server:
        read_until(server.stdout, "waiting")
        server.terminate()
        read_until(server.stderr, "Stopping")
        server.communicate("finished")
        assert server.returncode == 0
    command("worker", "--exit-when-idle")
    assert provider.requests[1].tool_results[0].text == "finished"


def test_a_tools_pool_can_end_its_workers_without_stopping_the_command(simulate):
    simulate(lambda request: request.tool_results[0].text if request.turn else Call("compute"))
    Path("crew.py").write_text(AGENTS)
    assert data("run", "Hi", "--agent", "crew:agent")["text"] == "7"


@pytest.mark.slow
def test_a_killed_servers_port_is_free_though_a_tools_fork_lives(simulate):
    simulate([Call("linger"), "Done."])
    Path("crew.py").write_text(AGENTS)
    command("jobs", "submit", "--agent", "crew:agent", "Hi")
    with service("serve") as server:
        lines = read_until(server.stdout, "Serving on")
        lines += [] if any("forked" in line for line in lines) else read_until(server.stdout, "forked")
    port, pid = (int(re.search(rf"{start}(\d+)", "".join(lines))[1]) for start in ("127.0.0.1:", "forked "))
    try:
        socket.create_server(("127.0.0.1", port)).close()
    finally:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_worker_exits_at_its_drain_time_though_the_record_is_frozen(simulate, freezable, monkeypatch):  # noqa: F811
    provider = simulate(lambda request: Say("Whole.", gate=provider.gate))
    monkeypatch.setenv("ORCHESTRATOR_RECORD", freezable.location)
    job_id = data("jobs", "submit", *MODEL, "Hi", "--max-usd", "1")["job_id"]
    with service("worker", "--drain-seconds", "1") as worker:
        provider.wait_for_requests(1)
        with freezable.frozen():
            provider.gate.set()
            worker.terminate()
            assert worker.wait(25) == 0
        assert "open holds will count as lost" in (said := worker.stderr.read()) and "Traceback" not in said
    assert data("jobs", "watch", job_id, code=4)["cost_reason"] == "billing_evidence_missing"


@pytest.mark.slow
def test_a_server_exits_at_its_drain_time_though_the_record_is_frozen(simulate, postgres, monkeypatch):
    provider = simulate(lambda request: Say("Whole.", gate=provider.gate))
    with ExitStack() as stack:
        monkeypatch.setenv("ORCHESTRATOR_RECORD", (relayed := Relayed(postgres, stack)).location)
        monkeypatch.setenv("ORCHESTRATOR_SERVER_TOKEN", TOKEN)
        server = stack.enter_context(service("serve", "--drain-seconds", "1"))
        url, headers = server.stdout.readline().split()[-1], {"Authorization": f"Bearer {TOKEN}"}
        client = stack.enter_context(httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60))
        runs = f"/sessions/{client.post('/sessions', json={}).json()['id']}/runs"
        reply = stack.enter_context(client.stream("POST", runs, json={"prompt": "Hi", "mode": "stream"}))
        provider.wait_for_requests(1)
        with relayed.frozen():
            provider.gate.set()
            server.terminate()
            assert server.wait(25) == 0
        assert '"cost_status":"known"' not in reply.read().decode() and "Traceback" not in server.stderr.read()


@pytest.mark.slow
def test_ctrl_c_ends_a_command_that_waits_for_the_record_to_open(postgres, monkeypatch):
    with ExitStack() as stack:
        relayed = Relayed(postgres, stack)
        monkeypatch.setenv("ORCHESTRATOR_RECORD", relayed.location + "?connect_timeout=3600")
        with relayed.frozen(), started("sessions", "--output-format", "json") as process:
            relayed.has_held_bytes.wait()
            process.send_signal(signal.SIGINT)
            assert process.wait(25) == 130
            assert parsed(process.stdout.read())["outcome"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_second_ctrl_c_ends_a_program_though_the_record_is_frozen(simulate, tmp_path, monkeypatch, backend):
    provider = simulate(lambda request: Say("Slow.", gate=provider.gate))
    monkeypatch.setenv("ORCHESTRATOR_RECORD", (locked := Locked(Stored(tmp_path / "record.db"))).location)
    with started(backend, program=[sys.executable, "-c", PROGRAM]) as process:
        provider.wait_for_requests(1)
        with locked.frozen():
            process.send_signal(signal.SIGINT)
            read_until(process.stdout, "draining")
            process.send_signal(signal.SIGINT)
            assert process.wait(25) == 130


@pytest.mark.slow
def test_a_run_keeps_both_time_limits_though_the_record_is_frozen(simulate, freezable, monkeypatch):  # noqa: F811
    provider = simulate(lambda request: Say("Whole.", gate=provider.gate))
    monkeypatch.setenv("ORCHESTRATOR_RECORD", freezable.location)
    limits = ("--max-usd", "1", "--max-seconds", "3", "--drain-seconds", "1")
    with started("run", "Hi", *MODEL, *limits, "--output-format", "json") as process:
        provider.wait_for_requests(1)
        with freezable.frozen():
            provider.gate.set()
            assert process.wait(25) == 3
        result = parsed(process.stdout.read())
        assert "Traceback" not in process.stderr.read()
    assert (result["reason"], result["cost_status"], result["text"]) == ("max_seconds", "unknown", "Whole.")
