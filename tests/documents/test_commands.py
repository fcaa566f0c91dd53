"""PDFs and images on the command line, and through a crash."""

import json
from pathlib import Path

import pytest

from orchestrator.home import find_home
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call
from orchestrator.testing.offline import sign_simulated_card
from tests.cli.process import command, data
from tests.cli.simulated import MODEL, simulate_fixture  # noqa: F401
from tests.documents.samples import INVOICE, LEASE, MODELS, PNG, pages
from tests.jobs.batches import results

CLERK = """
import os
from orchestrator import Agent, read_document, tool

@tool
def fetch():
    "Fetch the invoice."
    return read_document("invoice.pdf")

@tool
def explode():
    "Take the process down."
    os.kill(os.getpid(), 9)

clerk = Agent({model!r}, tools=[fetch, explode])
"""


@pytest.mark.parametrize("model", MODELS)
def test_a_killed_run_resumes_with_its_files_and_within_less_than_the_window(simulate, model):
    provider = simulate([Call("fetch"), Call("explode"), "Read."])
    sign_simulated_card(find_home(), resolve_route(model), provider)
    Path("crew.py").write_text(CLERK.format(model=model))
    files = {"lease.pdf": LEASE, "invoice.pdf": INVOICE, "a.png": PNG}
    for name, content in files.items():
        Path(name).write_bytes(content)
    sent = ("--document", "lease.pdf", "--image", "a.png")
    command("run", "--agent", "crew:clerk", "Read.", *sent, "--max-usd", "2", code=-9)
    for name in files:
        Path(name).unlink()
    [listed] = data("sessions")["sessions"]
    result = data("resume", listed["session_id"], "--max-usd", "0.30")
    assert (result["text"], result["cost_usd"]) == ("Read.", provider.invoice_usd)
    assert pages(provider.requests[-1]) == "[3, 1] and 1 images"
    assert (len(provider.requests), provider.count_requests) == (3, [])


@pytest.mark.slow
def test_each_line_names_its_own_files_from_the_folder_of_the_list(simulate):
    simulate(pages)
    (folder := Path("batch")).mkdir()
    for path, content in {folder / "a.pdf": INVOICE, folder / "b.png": PNG, Path("rules.pdf"): LEASE}.items():
        path.write_bytes(content)

    def submit(*files, flags=(), code=0):
        lines = (json.dumps({"id": number, "scan": each}) for number, each in enumerate(files))
        (folder / "in.jsonl").write_text("\n".join(lines))
        return command("jobs", "submit", *MODEL, "Check {id}.", "--each", "batch/in.jsonl", *flags, code=code)

    job_id = submit("a.pdf", None, flags=("--files", "scan", "--document", "rules.pdf")).stdout.strip()
    assert "line 3: Can't read the file batch/c.pdf" in submit("a.pdf", None, "c.pdf", code=2).stderr
    assert "not fetched" in submit("https://example.com/a.pdf", code=2).stderr
    submit("a.pdf", None, ["a.pdf", "b.png"])
    (folder / "a.pdf").unlink()
    command("worker", "--exit-when-idle")
    texts = [line["text"] for line in results(job_id)]
    assert texts == ["[3, 1] and 0 images", "[3] and 0 images", "[3, 1] and 1 images"]
