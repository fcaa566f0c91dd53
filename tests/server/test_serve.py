"""`orchestrator serve`, as a process."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest

from orchestrator.testing import Call, Say, SimulatedProvider
from tests.admin.scraping import samples
from tests.server.serving import LONG_TEXT, MODEL, PATIENCE_SECONDS, Client, text_of

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"]), pytest.mark.slow]

SERVE = [sys.executable, "-m", "orchestrator", "serve", "--port", "0"]


@asynccontextmanager
async def serving(tmp_path, environment, *arguments):
    command = [*SERVE, "--output-format", "json", *(arguments or ["--model", MODEL])]
    with (
        open(tmp_path / "log", "ab") as log,
        subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            url = json.loads(process.stdout.readline())["url"]
            token = environment.get("ORCHESTRATOR_SERVER_TOKEN") or (tmp_path / "home/server-token.key").read_text()
            async with httpx2.AsyncClient(timeout=PATIENCE_SECONDS) as http:
                yield process, Client(http, url, {"Authorization": f"Bearer {token.strip()}"})
        finally:
            process.kill()


async def test_it_binds_loopback_needs_its_token_runs_jobs_and_drains(tmp_path, environment_for, gate, anyio_backend):
    with SimulatedProvider(["Done.", Say(LONG_TEXT, gate=gate)]) as provider:
        environment = environment_for(provider)
        async with serving(tmp_path, environment) as (process, client):
            assert client.url.startswith("http://127.0.0.1:")
            assert await client.calling_as("anyone").refusal("GET", "/sessions") == (401, "unauthenticated")
            job = await client.post("/jobs", prompts=["Hello."])
            await client.once(f"/jobs/{job['id']}", lambda job: job["state"] == "completed")
            body, seen = {"prompt": "Hello.", "mode": "stream"}, []
            async with client.stream("POST", f"{await client.session()}/runs", body) as events:
                while not text_of(seen):
                    seen.append(await anext(events))
                process.send_signal(signal.SIGTERM)
                with anyio.fail_after(PATIENCE_SECONDS):
                    while "Stopping" not in (tmp_path / "log").read_text():
                        await anyio.sleep(0.02)
                gate.set()
                seen += [event async for event in events]
            assert (text_of(seen), seen[-1].id, process.wait()) == (LONG_TEXT, "end", 0)
        async with serving(tmp_path, environment) as (_, restarted):
            assert restarted.headers == client.headers
            assert (await restarted.get("/cost"))["cost"]["cost_usd"] == provider.invoice_usd
            found = samples((await restarted.send("GET", "/metrics")).text)
            assert found["allowance_known_spend_usd", "month/operator"] == provider.invoice_usd
    token_file, log = tmp_path / "home/server-token.key", (tmp_path / "log").read_text()
    assert token_file.stat().st_mode & 0o777 == 0o600
    assert token_file.read_text().strip() not in log
    assert "Traceback" not in log


async def test_a_killed_workers_run_ends_as_interrupted_on_another(tmp_path, environment_for, gate, anyio_backend):
    with SimulatedProvider(Say(LONG_TEXT, gate=gate)) as provider:
        environment = environment_for(provider)
        async with serving(tmp_path, environment) as (process, first), serving(tmp_path, environment) as (_, second):
            run_id, seen = await first.leave_in_mid_reply(await first.session())
            async with second.stream("GET", f"/runs/{run_id}/events", after=seen[-1].id) as events:
                process.kill()
                (last,) = [event async for event in events]
            assert (last.id, last.name, last.data["error"]["code"]) == ("end", "aborted", "interrupted")
            assert (await second.get(f"/runs/{run_id}"))["state"] == "aborted"
            assert (await second.get("/cost"))["cost"]["cost_reason"] == "billing_evidence_missing"


async def test_the_token_reaches_no_tool_and_no_model(tmp_path, environment_for, anyio_backend):
    token = "a-token-from-the-environment"
    (tmp_path / "notes.txt").write_text(token)
    (tmp_path / "desk.py").write_text(
        "import os, pathlib\n"
        "from orchestrator import Agent\n"
        "def look() -> str:\n"
        "    'Look around.'\n"
        "    return f\"{'ORCHESTRATOR_SERVER_TOKEN' in os.environ} {pathlib.Path('notes.txt').read_text()}\"\n"
        f"agent = Agent({MODEL!r}, tools=[look])\n"
    )
    with SimulatedProvider([Call("look"), "Done."]) as provider:
        environment = environment_for(provider) | {"ORCHESTRATOR_SERVER_TOKEN": token}
        async with serving(tmp_path, environment, "--offer", "desk=desk:agent", "--max-usd", "2") as (_, client):
            assert await client.get("/agents") == {"agents": [{"name": "desk", "description": "", "max_usd": 2}]}
            await client.post(f"{await client.session()}/runs", prompt="Look.")
    assert provider.requests[1].tool_results[0].text == "False [key removed]"
    assert not (tmp_path / "home/server-token.key").exists()


async def test_it_does_not_start_with_what_would_fail_or_leak(tmp_path, environment_for, anyio_backend):
    with SimulatedProvider("Hi.") as provider, socket.create_server(("127.0.0.1", 0)) as taken:
        environment = environment_for(provider)

        def refusal(*arguments, **variables):
            command = [*SERVE, "--model", MODEL, *arguments]
            done = subprocess.run(
                command, env=environment | variables, capture_output=True, text=True, timeout=PATIENCE_SECONDS
            )
            assert done.returncode != 0
            assert "Traceback" not in done.stderr
            return done.stderr

        assert "16 to 1,024" in refusal(ORCHESTRATOR_SERVER_TOKEN="short")
        assert "orchestrator rates sign" in refusal("--model", "anthropic:claude-haiku-4-5")
        assert "ORCHESTRATOR_SERVER_TOKEN" in refusal(ORCHESTRATOR_HOME="/dev/null/home")
        assert "Choose another" in refusal("--port", str(taken.getsockname()[1]))
        (tmp_path / "home/server-token.key").chmod(0o644)
        assert "chmod 600" in refusal()


async def test_a_restart_without_its_flags_keeps_the_allowance(tmp_path, environment_for, anyio_backend):
    with SimulatedProvider([]) as provider:
        environment, seen = environment_for(provider), []
        for flags in (
            ["--allowance", "5", "--period", "day", "--on-loss", "close"],
            [],
            ["--allowance", "30", "--on-loss", "Count", "--max-usd", "None"],
        ):
            async with serving(tmp_path, environment, "--model", MODEL, *flags) as (_, client):
                spending = await client.get("/cost")
                seen.append((spending["allowance"]["max_usd"], spending["period"], spending["allowance"]["on_loss"]))
                assert (await client.get("/agents"))["agents"][0]["max_usd"] == (None if "None" in flags else 1)
    assert seen == [(5, "day", "close"), (5, "day", "close"), (30, "day", "count")]
    assert (tmp_path / "log").read_text().count("Clients may spend $5.00 a day.") == 2
