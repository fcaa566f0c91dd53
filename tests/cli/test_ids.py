"""Every command reads an id, and the words before it, in the same way."""

import json

import anyio
import pytest

from orchestrator import Agent, tool
from orchestrator.cli.main import main
from orchestrator.testing import Call, offline
from tests.cli.simulated import SONNET


@tool(approval=True)
def refund() -> str:
    """Refund the order."""
    return "refunded"


@pytest.fixture
def job(tmp_path):
    """Its first item has completed, and its second waits for approval."""

    async def record():
        clerk = Agent(SONNET, tools=[refund], name="clerk")
        async with offline(["Hello.", Call("refund")], home=tmp_path / "home") as orch:
            submitted = await orch.jobs.submit(clerk, items=["greet", "refund"], max_usd=1, concurrency=1)
            await orch.jobs.work(agents={"clerk": clerk}, until_idle=True)
            return await orch.jobs.get(submitted.job_id)

    return anyio.run(record)


@pytest.fixture
def ask(capsys):
    def ask(*words, code=0):
        try:
            ended = main(["--output-format", "json", *words])
        except SystemExit as stop:
            ended = stop.code
        captured = capsys.readouterr()
        assert ended == code, captured
        return json.loads(captured.out)

    return ask


def test_a_job_stands_for_its_session_and_the_reverse(job, ask):
    for given in (job.job_id, job.job_id[:8].upper(), job.session_id[:8]):
        assert ask("report", given)["id"] == ask("reconcile", given)["id"] == job.session_id
        assert ask("replay", given)["cost_usd"] == float(job.cost_usd)
        assert len(ask("sessions", "--parent", given)["sessions"]) == 2
        assert len(ask("approvals", "list", given)["approvals"]) == 1
        assert ask("jobs", "show", given)["job_id"] == job.job_id
    [listed] = ask("sessions")["sessions"]
    assert (listed["job_id"], listed["state"]) == (job.job_id, "awaiting_approval")


def test_an_id_of_the_wrong_kind_is_named_as_such(job, ask):
    for words in (["resume", job.job_id], ["resume", job.session_id, "Hi"], ["fork", job.job_id, "Hi"]):
        assert f"jobs watch {job.job_id}" in ask(*words, code=2)["message"]
    assert ask("approvals", "list", "", code=2)["reason"] == "not_found"
    item = ask("jobs", "results", job.job_id)["results"][0]["session_id"]
    assert f"part of job {job.job_id}" in ask("jobs", "cancel", item, code=2)["message"]
    assert f"approvals list {item}" in ask("approvals", "approve", item, code=2)["message"]


def test_a_change_that_is_not_confirmed_needs_the_whole_id(job, ask):
    for words in (["erase"], ["reconcile", "--write-off"]):
        assert job.job_id in ask(*words, job.job_id[:8], "--yes", code=2)["message"]
    assert len(ask("erase", job.job_id, "--yes")["session_ids"]) == 3
    assert ask("jobs", "show", job.job_id)["counts"] == {"erased": 2}


def test_one_wrong_id_decides_no_approval_and_a_job_needs_no_resume(job, ask):
    [waiting] = ask("approvals")["approvals"]
    assert ask("approvals", "approve", waiting["id"], "a_0", code=2)["reason"] == "not_found"
    assert ask("approvals")["approvals"] == [waiting]
    decided = ask("approvals", "approve", waiting["id"])
    assert (decided["resume"], decided["jobs"]) == ([], [job.job_id])


def test_a_command_with_no_action_lists(job, ask):
    assert ask("jobs") == ask("jobs", "--limit", "1") == ask("jobs", "list")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["rum"], "the nearest is run"),
        (["run", "say", "hello"], "in quotes"),
        (["jobs", "submit", "say", "hello"], "in quotes"),
        (["jobs", "frob"], "'submit'"),
    ],
)
def test_a_slip_in_the_words_is_explained(ask, words, advice):
    assert advice in ask(*words, code=2)["message"]


@pytest.mark.parametrize("words", [["jobs", "submit", "Hi"], ["serve", "--port", "0"]])
def test_a_missing_card_exits_4_in_every_command(ask, words):
    failure = ask(*words, "--model", SONNET, "--max-usd", "1", code=4)
    assert (failure["outcome"], failure["reason"]) == ("cost_unknown", "no_verified_rate_card")
