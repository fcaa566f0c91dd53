"""A helpdesk's export, from a sample to a CSV of results, through the command alone.

EXPORT_ROWS=2000 runs it at a real size.
"""

import csv
import io
import json
import os
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

from orchestrator.testing import Reject
from tests.cli.process import command, data
from tests.cli.simulated import SONNET
from tests.parts import temporal_server

ROWS = int(os.environ.get("EXPORT_ROWS", "100"))
NUMBERS = range(1, ROWS + 1)
REFUSED = set(NUMBERS[24::25])
AGENT = f"""
from pydantic import BaseModel
from orchestrator import Agent

class Triage(BaseModel):
    label: str
    reply: str

triage = Agent("{SONNET}", output=Triage, max_output_tokens=256)
"""


@pytest.fixture(params=["embedded", "temporal"])
def worker(request):
    words = ("worker", "--exit-when-idle")
    if request.param == "embedded":
        yield words
    else:
        with temporal_server() as server:
            yield (*words, "--temporal", server.address)


def write_export():
    with open("tickets.csv", "w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, delimiter=";")
        table.writerows([["Open tickets, January", "", ""], [], ["Ticket ID", "Subject", "Ticket Body"]])
        for number in NUMBERS:
            body = 'Hello;\nthe "café" order is late. ' * (1 + number * 9 // ROWS)
            table.writerows([[f"T-{number}", f"Order {number}", body], *[["", "", ""]] * (number % 40 == 0)])


def number_of(request):
    return int(request.first_prompt.split()[1].rstrip(":"))


@pytest.mark.slow
def test_an_export_is_sampled_run_topped_up_retried_and_exported_as_one_job(simulate, record, worker, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    refused = set(REFUSED)

    def triage(request):
        number = number_of(request)
        return Reject(400) if number in refused else json.dumps({"label": f"étiquette {number}", "reply": "=1+1"})

    provider = simulate(triage)
    Path("desk.py").write_text(AGENT)
    write_export()
    ceiling = Decimal("0.0003") * ROWS + Decimal("0.01")
    settings = ("--agent", "desk:triage", "--key", "ticket id", "--max-usd", str(ceiling), "--sample", "10")
    job_id = data("jobs", "submit", "{Subject}: {Ticket Body}", "--each", "tickets.csv", *settings)["job_id"]

    def run(code):
        command(*worker)
        job = data("jobs", "watch", job_id, code=code)
        assert (job["total"], job["cost_usd"]) == (ROWS, provider.invoice_usd)
        return job

    sampled = run(7)
    assert (sampled["state"], sampled["finished"], len(set(map(number_of, provider.requests)))) == ("paused", 10, 10)
    assert data("jobs", "submit", "--each", "tickets.csv")["job_id"] == job_id
    assert run(3)["cost_usd"] <= ceiling
    command("jobs", "top-up", job_id, "--max-usd", "20")
    assert run(1)["counts"] == {"completed": ROWS - len(REFUSED), "failed": len(REFUSED)}
    refused.clear()
    command("jobs", "retry", job_id)
    total = run(0)["cost_usd"]

    exported = command("jobs", "results", job_id, "--output-format", "csv").stdout
    rows = list(csv.DictReader(io.StringIO(exported.removeprefix("\ufeff"))))
    expected = [(f"T-{number}", f"étiquette {number}", "'=1+1") for number in NUMBERS]
    assert [(row["key"], row["label"], row["reply"]) for row in rows] == expected
    assert sum(Decimal(row["cost_usd"]) for row in rows) == total
    assert sampled["estimate"]["estimated_low_usd"] <= total <= sampled["estimate"]["estimated_high_usd"]
    answers = Counter(map(number_of, provider.requests))
    assert {number for number in NUMBERS if answers[number] != 1} == REFUSED
    assert [job["job_id"] for job in data("jobs", "list")["jobs"]] == [job_id]
