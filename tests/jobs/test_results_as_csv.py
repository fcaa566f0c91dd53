import csv
import io
import json
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest

from orchestrator.cli.output_columns import MAX_COLUMNS, OutputColumns
from orchestrator.testing import Cut, Reject
from tests.cli.process import COMMAND, command, data
from tests.cli.simulated import MODEL
from tests.jobs.batches import echo
from tests.jobs.tables import workbook

OWN = ["text", "reason", "message", "warnings", "cost_usd", "cost_status", "cost_reason", "known_usd"]


def exported(job_id):
    done = subprocess.run(
        [*COMMAND, "jobs", "results", job_id, "--output-format", "CSV"], capture_output=True, check=True
    )
    assert done.stdout.startswith(b"\xef\xbb\xbf")
    return (
        list(csv.DictReader(io.StringIO(done.stdout.decode("utf-8-sig")))),
        done.stdout.decode(),
        done.stderr.decode(),
    )


def spread(*outputs):
    columns = OutputColumns()
    for output in outputs:
        columns.add(output)
    return [columns.name(taken=["key"]), *(list(columns.values(output)) for output in outputs)]


@pytest.mark.slow
def test_an_export_goes_in_and_comes_out_with_a_column_for_each_field(simulate):
    answers = {
        "a": {"label": "=cmd()", "State": "Zürich 東京", "who": None, "delta": -1.5, "usd": "-2.50", "ok": True},
        "c": {"label": "-2+3", "who": {"name": "Ann"}, "tags": ["x", "é"], "late": 'a\n"b", c'},
    }
    provider = simulate(
        lambda request: (
            json.dumps(answers[request.first_prompt[0]]) if request.first_prompt[0] in answers else Reject(400)
        )
    )
    Path("schema.json").write_text('{"type": "object"}')
    Path("IN.XLSX").write_bytes(workbook([["March"], ["ID", "Body"], [1, "a"], [2, "b"], [3, "c"]]))
    submit = ("jobs", "submit", "{body}", *MODEL, "--key", "id", "--output-schema", "schema.json")
    first = command(*submit, "--each", "IN.XLSX")
    assert "Row 2 is the header: ID, Body" in first.stderr
    job_id = first.stdout.strip()
    assert [(row["state"], row["cost_usd"], row["cost_status"]) for row in exported(job_id)[0]] == [
        ("queued", "", "")
    ] * 3
    command("worker", "--exit-when-idle")
    (one, failed, three), text, _ = exported(job_id)
    fields = ["label", "output.State", "who.name", "delta", "usd", "ok", "tags", "late"]
    assert list(one) == ["position", "key", "state", *fields, *OWN, "upper_bound_usd", "session_id"]
    assert [one[name] for name in fields] == ["'=cmd()", "Zürich 東京", "", "-1.5", "-2.50", "true", "", ""]
    assert [three[name] for name in fields] == ["'-2+3", "", "Ann", "", "", "", '["x","é"]', 'a\n"b", c']
    assert ",-1.5,-2.50," in text
    assert (failed["state"], failed["reason"], failed["label"]) == ("failed", "provider_error", "")
    assert sum(Decimal(row["cost_usd"]) for row in (one, failed, three)) == provider.invoice_usd
    assert [line["output"] for line in data("jobs", "results", job_id)["results"]] == [answers["a"], None, answers["c"]]

    Path("in.csv").write_text("id;body\n1;a\n2;b\n3;c\n")
    assert job_id in command(*submit, "--each", "in.csv", code=2).stderr
    name = data("jobs", "show", job_id)["key"]
    again = subprocess.run(
        [*COMMAND, *submit, "--each", "-", "--name", name], input=Path("IN.XLSX").read_bytes(), capture_output=True
    )
    assert b"2 finished and skipped, 1 to be tried again" in again.stderr


@pytest.mark.slow
def test_an_unknown_cost_is_an_empty_cell_and_a_long_answer_fits_its_cell(simulate):
    simulate(lambda request: Cut("Half") if request.prompt == "cut" else "😀" * 17_000)
    Path("in.csv").write_text("prompt\nlong\ncut\n")
    words = ("--each", "in.csv", "--max-usd", "5", "--concurrency", "1", "--max-output-tokens", "60000")
    job_id = data("jobs", "submit", *MODEL, *words)["job_id"]
    command("worker", "--exit-when-idle")
    (long, _), _, warning = exported(job_id)
    assert long["text"] == "😀" * 16_380 + " [cut]" and "1 of these end in [cut]" in warning
    alone = data("jobs", "submit", *MODEL, "cut", "--max-usd-each", "5")["job_id"]
    command("worker", "--exit-when-idle")
    [lost], _, _ = exported(alone)
    assert (lost["cost_usd"], lost["cost_status"], lost["cost_reason"]) == ("", "unknown", "billing_evidence_missing")


@pytest.mark.slow
def test_a_job_keeps_its_sheet_and_another_sheet_must_name_its_job(simulate):
    simulate(echo)
    Path("in.xlsx").write_bytes(workbook(May=[["id", "prompt"], [1, "a"]], June=[["id", "prompt"], [1, "b"]]))
    submit = ("jobs", "submit", *MODEL, "--each", "in.xlsx", "--key", "id")
    assert "May, June. Name one with --sheet" in command(*submit, code=2).stderr
    assert data(*submit, "--sheet", "May")["added"] == data(*submit)["pending"] == 1
    assert "give another --name" in command(*submit, "--sheet", "June", code=2).stderr
    assert data(*submit, "--sheet", "June", "--name", "june")["created"]


def test_outputs_of_any_shape_lose_nothing():
    assert spread(None) == [[], []]
    assert spread(3, [1], None) == [["output"], [3], [[1]], [None]]
    assert spread({"a": {"b": 1}, "a.b": 2, "KEY": 3, "e": {}}, {"a": "no"}, "text") == [
        ["output", "a", "a.b", "output.a.b", "output.KEY", "e"],
        [None, None, 1, 2, 3, {}],
        [None, "no", None, None, None, None],
        ["text", None, None, None, None, None],
    ]


def test_an_object_whose_keys_are_data_stays_in_one_cell():
    outputs = [{"n": number, "words": {f"w{number}": 1}} for number in range(MAX_COLUMNS)]
    assert spread(*outputs)[:2] == [["n", "words"], [0, {"w0": 1}]]
    assert spread(*({f"w{number}": 1} for number in range(MAX_COLUMNS + 1)))[:2] == [["output"], [{"w0": 1}]]
