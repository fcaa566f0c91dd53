"""`orchestrator spend`."""

import csv
import io
import json
from dataclasses import replace
from decimal import Decimal

import anyio
import pytest

from actors.budget.entries import Opened
from orchestrator import Orchestrator
from orchestrator.cli.main import main
from orchestrator.cli.output import say_csv
from tests.report.ledgers import HAIKU, HOUR_MS, NEW_YEAR_MS, SONNET, month, request, tamper, write_ledger

FORMULA = '=HYPERLINK("http://example.invalid","é")'
ESCAPES = "req_\x1b]0;title\x07\x1b[2J\nnext\u202e"


def record(*trees):
    async def write():
        async with Orchestrator() as orch:
            for entries in trees:
                await write_ledger(orch, entries)

    anyio.run(write)


@pytest.fixture
def recorded():
    """Two requests under `Acme Ltd`, of which the second is lost, and on the next day one under no allowance."""
    acme = "allowance:Acme Ltd"
    held, booked = request(acme, NEW_YEAR_MS, 5, 1_500_000)
    under_acme = [Opened(NEW_YEAR_MS, acme, None, None), replace(held, tags=(("feature", FORMULA),))]
    under_acme += [replace(booked, provider_request_id=ESCAPES), *request(acme, NEW_YEAR_MS + 9, 5, None)]
    alone = [Opened(NEW_YEAR_MS, "s_01", None, None), *request("s_01", NEW_YEAR_MS + 30 * HOUR_MS, 5, 1, SONNET)]
    record(under_acme, alone)


def spend(capsys, *words, code=0):
    assert main(["spend", *words]) == code
    return capsys.readouterr()


def as_json(capsys, *words, code=0):
    return json.loads(spend(capsys, *words, "--output-format", "json", code=code).out, parse_float=Decimal)


def as_csv(capsys, *words, code=0):
    return list(csv.DictReader(io.StringIO(spend(capsys, *words, "--output-format", "CSV", code=code).out)))


def test_text_has_a_line_for_each_group_and_marks_what_is_unknown(recorded, capsys):
    lines = [" ".join(line.split()) for line in spend(capsys).out.splitlines()]
    assert lines[:6] == [
        "All time",
        "",
        "ALLOWANCE MODEL REQUESTS INPUT CACHE READ CACHE WRITE OUTPUT CACHING SAVED COST",
        f"Acme Ltd {HAIKU} 2 300 4,000 0 500 $0.003600 unknown: at least $1.50, at most $1.52",
        f"(none) {SONNET} 1 300 4,000 0 500 $0.003600 $0.000001",
        "total 3 600 8,000 0 1,000 $0.007200 unknown: at least $1.500001, at most $1.520001",
    ]
    assert lines[7] == "1 request of unknown cost: a request ended with no usage."
    assert lines[-1].endswith("orchestrator reconcile --all")


def test_text_sends_nobody_to_reconcile_what_has_no_card(capsys):
    held, lost = request("s_01", NEW_YEAR_MS, 5, None)
    record([Opened(NEW_YEAR_MS, "s_01", None, None), replace(held, card_digest=None), lost])
    text = spend(capsys).out
    assert "sent with no rate card" in text and "reconcile" not in text


def test_names_may_have_spaces_between_them(recorded, capsys):
    assert as_json(capsys, "--by", "allowance,", "model", "day")["by"] == ["allowance", "model", "day"]


def test_a_tag_that_no_request_has_is_pointed_out(recorded, capsys):
    said = spend(capsys, "--by", "tag:feature,tag:Feature").err
    assert said == "None of these requests has the tag Feature. Check its spelling; letter case counts.\n"


def test_json_has_exact_amounts_and_null_for_the_unknown(recorded, capsys):
    found = as_json(capsys, "--by", "day", "--by", "Allowance", "--since", "2025-01-01", "--until", "2025/1/2")
    assert (found["by"], found["until"], found["unverified_trees"]) == (["day", "allowance"], "2025-01-02T23:59:59Z", 0)
    fields = ("day", "allowance", "cost_usd", "cost_status", "cost_reason", "known_usd", "upper_bound_usd", "requests")
    assert [[row[name] for name in fields] for row in found["rows"]] == [
        ["2025-01-01", "Acme Ltd", None, "unknown", "billing_evidence_missing", Decimal("1.5"), Decimal("1.52"), 2],
        ["2025-01-02", None, Decimal("0.000001"), "known", None, Decimal("0.000001"), Decimal("0.000001"), 1],
    ]
    assert (found["total"]["known_usd"], found["total"]["usage"]["output_tokens"]) == (Decimal("1.500001"), 1_000)
    assert as_json(capsys, "--allowance", "Acme Ltd")["total"]["requests"] == 2
    assert as_json(capsys, "--since", "yesterday")["rows"] == []


def test_what_a_user_or_a_provider_wrote_stays_text(recorded, capsys):
    by = ("--by", "request,tag:feature")
    booked, lost, _ = as_csv(capsys, *by)
    assert (booked["tag:feature"], booked["cost_usd"], booked["input_tokens"]) == (f"'{FORMULA}", "1.50", "300")
    assert (lost["tag:feature"], lost["cost_usd"], lost["upper_bound_usd"]) == ("", "", "0.02")
    text = spend(capsys, *by).out
    assert not set("\x1b\x07\u202e") & set(text + booked["provider_request_id"])
    assert len([line for line in text.splitlines() if "req_" in line and "next" in line]) == 1
    assert as_json(capsys, *by)["rows"][0]["provider_request_id"] == ESCAPES


def test_csv_guards_every_beginning_of_a_formula_and_no_number(capsys):
    formulas = ["=1", "+1", "-1", "@SUM(1)", "  =1", "\t1", "\n=1", "\uff1d1"]
    say_csv(["=name"], [[cell] for cell in [*formulas, "\r=1", 'a,"b"', "a=b", -1, Decimal("-0.000001"), None]])
    cells = [cell for (cell,) in csv.reader(io.StringIO(capsys.readouterr().out))]
    assert cells == ["'=name", *(f"'{each}" for each in formulas), "\ufffd=1", 'a,"b"', "a=b", "-1", "-0.000001", ""]


def test_no_format_leaves_out_a_row_of_thousands(capsys):
    record(month(2_100, ["acme"]))
    requests = [row["request"] for row in as_json(capsys, "--by", "request")["rows"]]
    assert len(set(requests)) == 2_100
    assert [row["request"] for row in as_csv(capsys, "--by", "request")] == requests
    assert [line.split()[1] for line in spend(capsys, "--by", "request").out.splitlines()[3:2_103]] == requests


def test_a_damaged_tree_is_named_in_every_format_and_the_exit_code_says_so(recorded, capsys, tmp_path):
    tamper(tmp_path / "home")
    said = spend(capsys, code=4)
    assert "s_01: ledger entry 3 doesn't match its seal" in said.err and "HMAC key" in said.err
    assert "(not verified)" in said.out and "$" not in said.out
    found = as_json(capsys, code=4)
    assert (found["total"]["cost_reason"], found["unverified_trees"], len(found["problems"])) == (
        "unverified_record",
        2,
        2,
    )
    assert [(row["cost_usd"], row["cost_reason"]) for row in as_csv(capsys, code=4)] == [("", "unverified_record")]


def test_the_page_has_days_unless_other_groups_are_named(recorded, capsys, tmp_path):
    page = tmp_path / "spend.html"
    assert f"Wrote {page}" in spend(capsys, "--html", str(page)).err
    assert "By day and allowance" in page.read_text(encoding="utf-8")
    spend(capsys, "--html", str(page), "--by", "model")
    assert "By day" not in page.read_text(encoding="utf-8")


def test_an_empty_record_and_mistakes_are_explained(capsys, tmp_path):
    assert "No request has been admitted yet." in spend(capsys).out
    assert spend(capsys, "--output-format", "csv").out.startswith('"allowance","model","cost_usd",')
    for words, said in [
        (["--by", "user"], "The choices are"),
        (["--since", "last month"], "since must be a date"),
        (["--allowance", "nobody"], "No allowance has the key"),
        (["--html", str(tmp_path / "absent" / "page.html")], "Give --html another file"),
    ]:
        assert said in spend(capsys, *words, code=2).err
