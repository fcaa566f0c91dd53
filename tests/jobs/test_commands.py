import os
import signal
import subprocess
from pathlib import Path

import pytest

from orchestrator.testing import Call, Reject, Say
from tests.cli.process import COMMAND, command, data, on_terminal, read_until, started
from tests.cli.simulated import MODEL, SONNET
from tests.jobs.batches import echo, results, submit_file, tickets

AGENTS = f"""
import os, anyio
from orchestrator import Agent, tool

@tool(idempotent=True)
async def explode() -> str:
    "Take the process down."
    os.kill(os.getpid(), 9)

@tool
async def hang() -> str:
    "Wait for ever."
    print("hanging", flush=True)
    try:
        await anyio.sleep_forever()
    finally:
        print("stopped", flush=True)

clerk = Agent("{SONNET}", tools=[explode, hang], instructions=open(__file__).name)
"""
CLERK = ("--agent", "crew:clerk")


@pytest.mark.slow
def test_one_prompt_is_submitted_run_and_watched(simulate):
    provider = simulate(echo)
    job_id = data("jobs", "submit", *MODEL, "hello", "--max-usd", "1")["job_id"]
    command("worker", "--exit-when-idle")
    job = data("jobs", "watch", job_id[:10])
    assert (job["state"], job["cost_usd"], job["result"]["text"]) == ("completed", provider.invoice_usd, "done: hello")
    assert job_id in command("jobs", "list").stdout
    assert "no unfinished item" in command("jobs", "submit", "--from", job_id, "--max-usd", "1", code=2).stderr
    assert "jobs list" in command("jobs", "show", "j_missing", code=2).stderr


@pytest.mark.slow
def test_a_list_that_is_cut_short_says_so_and_a_cancelled_job_says_how_it_goes_on(simulate):
    simulate(echo)
    named, unnamed = (data("jobs", "submit", *MODEL, "hi", *name)["job_id"] for name in (("--name", "n"), ()))
    listed = command("jobs", "list", "--limit", "1")
    assert unnamed in listed.stdout and named not in listed.stdout and "Raise --limit" in listed.stderr
    assert f"retry {named}" in data("jobs", "cancel", named)["message"]
    assert f"retry {unnamed}" in data("jobs", "cancel", unnamed)["message"]
    assert data("jobs", "submit", "--from", unnamed, "--max-usd", "1")["added"] == 1
    assert "--name takes" in command("jobs", "submit", *MODEL, "hi", "--name", "", code=2).stderr


def test_a_batch_prints_its_results_in_order_and_a_failed_item_gives_exit_code_1(simulate):
    simulate(lambda request: Reject(400) if request.prompt == "ticket 1" else echo(request))
    job_id = submit_file(3)
    command("worker", "--exit-when-idle")
    assert "1 item failed" in command("jobs", "watch", job_id, code=1).stdout
    assert [(line["key"], line["outcome"], line["text"]) for line in results(job_id)] == [
        ("k0", "completed", "done: ticket 0"), ("k1", "failed", ""), ("k2", "completed", "done: ticket 2"),
    ]  # fmt: skip
    again = command("jobs", "submit", *MODEL, "--each", "./tickets.jsonl", "--key", "id")
    assert again.stdout.strip() == job_id and "2 finished and skipped, 1 to be tried again" in again.stderr


def test_lines_with_no_prompt_go_whole_to_an_agent_that_has_instructions(simulate):
    simulate(echo)
    words, line = ("jobs", "submit", *MODEL, "--each", "-", "--name", "n"), '{"body": "It broke.", "id": 1}'
    assert "one PROMPT for all lines" in command(*words, input=line, code=2).stderr
    words += ("--instructions", "Triage.")
    assert "line 2: It has a prompt" in command(*words, input=line + '\n{"prompt": "x"}', code=2).stderr
    job_id = data(*words, input=line)["job_id"]
    command("worker", "--exit-when-idle")
    assert results(job_id)[0]["text"] == f"done: {line}"


def test_a_file_that_has_moved_gets_no_second_ceiling_unasked(simulate):
    simulate(echo)
    job_id, old_name = submit_file(3, "--max-usd", "1"), os.path.abspath("tickets.jsonl")
    os.rename("tickets.jsonl", "moved.jsonl")
    words = ("jobs", "submit", *MODEL, "--each", "moved.jsonl", "--key", "id", "--max-usd", "1")
    assert f"--name {old_name!r}" in command(*words, code=2).stderr
    assert data(*words, "--name", old_name)["job_id"] == job_id


def test_a_bad_line_or_a_ceiling_with_no_card_is_refused_at_once(simulate):
    simulate(echo)
    lines = '"fine"\n' * 700 + "oops\n"
    assert "line 701" in command("jobs", "submit", *MODEL, "--each", "-", "--name", "n", input=lines, code=2).stderr
    refused = command("jobs", "submit", "hi", "--model", "openai:gpt-5", "--max-usd", "1", code=4)
    assert "orchestrator rates sign openai:gpt-5" in refused.stderr
    assert data("jobs", "list")["jobs"] == data("sessions")["sessions"] == []


@pytest.mark.slow
def test_an_exhausted_job_exits_3_and_is_taken_over_under_a_new_ceiling(simulate):
    provider = simulate(lambda request: Say("ok", output_tokens=250))
    job_id = submit_file(12, "--max-usd", "0.02")
    command("worker", "--exit-when-idle")
    command("jobs", "watch", job_id, code=3)
    rest = data("jobs", "submit", "--from", job_id, "--max-usd", "1")["job_id"]
    command("worker", "--exit-when-idle")
    command("jobs", "watch", rest)
    assert sorted(request.prompt for request in provider.requests) == sorted(tickets(12).values())


@pytest.mark.slow
def test_sigterm_drains_and_exits_0(simulate):
    provider = simulate(lambda request: Say("ok", gate=provider.gate))
    job_id = submit_file(5, "--max-usd", "1", "--concurrency", "2")
    with started("worker") as worker:
        provider.wait_for_requests(2)
        worker.send_signal(signal.SIGTERM)
        read_until(worker.stderr, "Stopping")
        provider.gate.set()
        assert worker.wait() == 0
    job = data("jobs", "show", job_id)
    assert (job["counts"], job["cost_usd"]) == ({"queued": 3, "completed": 2}, provider.invoice_usd)


@pytest.mark.slow
def test_cancel_stops_a_tool_in_another_process(simulate):
    provider = simulate(Call("hang"))
    Path("crew.py").write_text(AGENTS)
    job_id = submit_file(5, "--concurrency", "1", agent=CLERK)
    with started("worker", cwd="/") as worker:
        read_until(worker.stdout, "hanging")
        assert data("jobs", "cancel", job_id)["counts"] == {"cancelled": 5}
        read_until(worker.stdout, "stopped")
    command("jobs", "watch", job_id, code=130)
    assert len(provider.requests) == 1


@pytest.mark.slow
def test_a_worker_that_cannot_load_the_agent_fails_no_item(simulate):
    simulate(echo)
    Path("crew.py").write_text(AGENTS)
    job_id = submit_file(2, agent=CLERK)
    Path("crew.py").write_text("import a_missing_package")
    assert "a_missing_package" in command("worker", "--exit-when-idle", code=1).stderr
    job = data("jobs", "show", job_id)
    assert job["counts"] == {"queued": 2} and "a_missing_package" in job["message"]
    Path("crew.py").write_text(AGENTS)
    command("worker", "--exit-when-idle")
    assert data("jobs", "show", job_id)["state"] == "completed"


def test_a_worker_with_an_unusable_key_fails_no_item(simulate):
    simulate(echo)
    job_id = submit_file(2)
    environment = os.environ | {"ANTHROPIC_API_KEY": "two words"}
    assert "ANTHROPIC_API_KEY" in command("worker", "--exit-when-idle", env=environment, code=1).stderr
    assert data("jobs", "show", job_id)["counts"] == {"queued": 2}


def test_a_module_of_one_project_never_stands_in_for_anothers(simulate):
    provider = simulate(echo)
    for project in ("first", "second"):
        Path(project).mkdir()
        Path(project, "crew.py").write_text(AGENTS)
        command("jobs", "submit", project, *CLERK, cwd=project)
    assert "already imported" in command("worker", "--exit-when-idle", code=1).stderr
    command("worker", "--exit-when-idle")
    assert [(r.prompt, f"/{r.prompt}/crew.py" in r.system) for r in provider.requests] == [
        ("first", True), ("second", True),
    ]  # fmt: skip


@pytest.mark.slow
def test_an_item_that_kills_workers_fails_alone(simulate):
    def script(request):
        if request.prompt == "ticket 0":
            return Call("explode")
        return Say("ok", gate=provider.gate)

    provider = simulate(script, write_off_lost=True)
    Path("crew.py").write_text(AGENTS)
    job_id = submit_file(3, "--max-usd", "5", agent=CLERK)
    for _ in range(5):
        assert subprocess.run([*COMMAND, "worker"], capture_output=True).returncode == -signal.SIGKILL
    provider.gate.set()
    command("worker", "--exit-when-idle")
    assert [(line["state"], line["reason"]) for line in results(job_id)] == [
        ("failed", "worker_crashed"), ("completed", None), ("completed", None),
    ]  # fmt: skip


@pytest.mark.slow
def test_watch_draws_a_bar_on_a_terminal(simulate):
    simulate(echo)
    job_id = submit_file(4)
    with on_terminal("jobs", "watch", job_id) as (watch, screen):
        assert "━" in screen.until("waiting for a worker") and "0/4" in screen.until("0/4")
        command("worker", "--exit-when-idle")
        assert "4 completed" in screen.all()
        assert watch.wait() == 0
