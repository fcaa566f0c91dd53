"""Each message about a job that names a command: the command is taken out of it and run, and the job must go on."""

import io
import re
import shlex
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator import Suspend, tool
from orchestrator.cli.main import main
from orchestrator.home import find_home
from orchestrator.pricing.rates_file import RATES_FILE
from orchestrator.testing import Call, Cut, Reject, Say
from tests.cli.process import parsed, started
from tests.cli.simulated import MODEL
from tests.jobs.batches import AGENT, echo, submit_and_stop

_NAMES = "jobs (?:top-up|retry|submit --from)|reconcile|allowances set|approvals|waits|deliver"
_COMMAND = re.compile(rf"orchestrator ((?:{_NAMES}) .*?)(?:\. |\.?$)", re.MULTILINE)
SMALL = ("--max-output-tokens", "256")


@tool(approval=True)
async def pay() -> str:
    """Pay, and wait for the receipt."""
    raise Suspend(key="-the receipt")


PAYER = replace(AGENT, tools=[pay])


def command(*words, code=0):
    """In this process, since a test runs a dozen."""
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        ended_with = main(words)
    said = SimpleNamespace(stdout=stdout.buffer.getvalue().decode(), stderr=stderr.buffer.getvalue().decode())
    assert ended_with == code, said
    return said


def data(*words):
    return parsed(command(*words, "--output-format", "json").stdout)


def submit_file(count, *words):
    Path("tickets.jsonl").write_text("".join(f'"ticket {number}"\n' for number in range(count)))
    return data("jobs", "submit", "--each", "tickets.jsonl", *MODEL, *SMALL, *words)["job_id"]


def follow(message, *more, usd="5", which=0):
    words = shlex.split(_COMMAND.findall(message)[which])
    return command(*(usd if word == "USD" else word for word in words), *more)


def work(job_id):
    command("worker", "--exit-when-idle")
    return data("jobs", "show", job_id)


def under_allowance(usd="9"):
    command("allowances", "set", "acme corp", "--max-usd", usd)
    return ("--allowance", "acme corp")


def submit(*words):
    """A job of one prompt, with no name."""
    return command("jobs", "submit", *MODEL, *SMALL, "Go.", *words).stdout.strip()


def dear(request):
    return Say(echo(request), output_tokens=250)


@pytest.mark.parametrize("has_allowance", [False, True])
def test_a_job_goes_through_every_stop_on_its_own_advice(simulate, has_allowance):
    faults = {"ticket 1": Reject(400), "ticket 8": Cut("par")}
    simulate(lambda request: faults.pop(request.prompt, None) or dear(request))
    job_id = submit_file(10, "--max-usd", "0.02", "--concurrency", "1", *(under_allowance() if has_allowance else ()))
    job = work(job_id)
    assert job["reason"] == "max_usd"
    assert "From now on the job may spend $5" in follow(job["message"]).stderr
    repeat = follow(job["message"]).stderr
    assert "nothing was changed" in repeat
    follow(repeat, usd="6")
    job = work(job_id)
    refusal = command("jobs", "top-up", job_id, "--max-usd", "7", code=2).stderr
    assert _COMMAND.findall(refusal) == _COMMAND.findall(job["message"])
    follow(refusal, "--write-off", "--yes")
    follow(work(job_id)["message"])
    job = work(job_id)
    assert (job["counts"], job["top_ups"]) == ({"completed": 10}, 2)


@pytest.mark.parametrize("refused", ["--from", "a higher --max-usd", "a lower top-up"])
def test_other_ways_to_more_money_lead_to_a_top_up(simulate, refused):
    simulate(echo)
    job_id = submit(*under_allowance(), "--max-usd", "0.001", "--name", "n")
    words, code = {
        "--from": (("submit", "--from", job_id, "--max-usd", "1"), 2),
        "a higher --max-usd": (("submit", "Go.", "--name", "n", "--max-usd", "1"), 0),
        "a lower top-up": (("top-up", job_id, "--max-usd", "0.0005"), 2),
    }[refused]
    said = command("jobs", *words, code=code).stderr
    assert "run --from" not in said
    follow(said)
    assert work(job_id)["state"] == "completed"


@pytest.mark.parametrize("ceiling", [(), ("--max-usd", "1")])
def test_a_job_whose_allowance_is_used_up_is_told_to_raise_that(simulate, ceiling):
    simulate(echo)
    job_id = submit(*under_allowance("0.001"), *ceiling)
    advice = work(job_id)["message"]
    topped = command("jobs", "top-up", job_id, "--max-usd", "2", code=0 if ceiling else 2)
    assert _COMMAND.findall(work(job_id)["message"] if ceiling else topped.stderr) == _COMMAND.findall(advice)
    follow(advice)
    assert work(job_id)["state"] == "completed"


def test_a_cancelled_job_with_no_name_goes_on_under_its_allowance(simulate):
    simulate(echo)
    job_id = submit(*under_allowance())
    follow(data("jobs", "cancel", job_id)["message"])
    assert work(job_id)["state"] == "completed"


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        ((), Reject(400)),
        (("--max-turns", "1"), Call("missing")),
        ((), Say("word " * 2_000)),
        (("--max-usd-each", "0.001"), "Fine."),
    ],
)
def test_an_items_own_message_names_a_step_for_its_job(simulate, flags, first):
    simulate([first, "Fine."])
    job_id = submit(*flags)
    assert work(job_id)["state"] != "completed"
    shown = command("jobs", "show", job_id).stdout
    assert not re.search("orchestrator (resume|run)", shown + data("jobs", "show", job_id)["result"]["message"])
    follow(shown)
    assert work(job_id)["state"] == "completed"


def test_a_retry_that_leaves_items_at_their_ceiling_says_what_they_need(simulate):
    simulate(echo)
    job_id = submit_file(2, "--max-usd-each", "0.001")
    advice = work(job_id)["message"]
    said = follow(advice).stderr
    assert _COMMAND.findall(said) == _COMMAND.findall(advice)[1:]
    follow(said)
    assert work(job_id)["state"] == "completed"


def test_a_job_that_has_only_failures_or_has_moved_says_where_to_go(simulate):
    simulate([Reject(400), "Fine."])
    old = submit("--max-usd", "0")
    new = data("jobs", "submit", "--from", old, "--max-usd", "1")["job_id"]
    assert f"orchestrator jobs watch {new}" in work(old)["message"]
    follow(command("jobs", "submit", "--from", new, "--max-usd", "1", code=2).stderr)
    assert work(new)["state"] == "completed"


@pytest.mark.parametrize("ceiling", [(), ("--max-usd", "1")])
def test_a_top_up_that_would_not_help_names_the_step_that_does(simulate, ceiling):
    simulate([Reject(400), "Fine."])
    job_id = submit(*under_allowance(), *ceiling)
    work(job_id)
    follow(command("jobs", "top-up", job_id, "--max-usd", "0.5", code=2).stderr)
    assert work(job_id)["state"] == "completed"


def test_a_job_that_waits_leads_to_its_approval_and_its_delivery(simulate):
    simulate([Call("pay"), "Fine."])
    job_id = data("jobs", "submit", "--agent", f"{__name__}:PAYER", "Go.")["job_id"]
    for state in ("awaiting_approval", "suspended"):
        job = work(job_id)
        assert job["state"] == state and "pay" in follow(job["message"]).stdout
        follow(job["result"]["message"])
    assert work(job_id)["state"] == "completed"


@pytest.mark.slow
def test_a_partial_job_still_says_what_it_lacks_after_a_top_up_or_a_retry(simulate):
    simulate(echo)
    job_id = submit_and_stop(12, signal.SIGKILL)
    assert "Repeat that submission" in command("jobs", "top-up", job_id, "--max-usd", "1", code=2).stderr
    assert "Repeat that submission" in data("jobs", "retry", job_id)["message"]


def test_a_job_that_ran_with_no_card_goes_on_as_a_new_job(simulate):
    simulate(echo)
    cards = find_home() / RATES_FILE
    hidden = cards.rename(cards.with_name("hidden"))
    job_id = submit_file(1)
    work(job_id)
    hidden.rename(cards)
    submit_file(2, "--max-usd", "1")
    job = work(job_id)
    assert job["reason"] == "no_verified_rate_card"
    refusal = command("jobs", "top-up", job_id, "--max-usd", "2", code=2).stderr
    assert _COMMAND.findall(refusal) == _COMMAND.findall(job["message"])
    assert work(follow(refusal).stdout.strip())["state"] == "completed"


_DYING = """
import os, runpy
from orchestrator.record.jobs import intake
wake = intake.wake
intake.wake = lambda *args, **options: (wake(*args, **options), os.kill(os.getpid(), 9))
runpy.run_module("orchestrator", run_name="__main__")
"""


@pytest.mark.slow
def test_a_top_up_that_is_killed_in_its_commit_grants_nothing(simulate):
    simulate(echo)
    job_id = submit("--max-usd", "0.001")
    dry = work(job_id)
    with started("jobs", "top-up", job_id, "--max-usd", "1", program=[sys.executable, "-c", _DYING]) as killed:
        assert killed.wait() == -9
    assert data("jobs", "show", job_id) == dry
    assert data("jobs", "top-up", job_id, "--max-usd", "1")["max_usd"] == 1
