"""`orchestrator report`."""

import json
from decimal import Decimal

import anyio
import pytest

from orchestrator import Agent
from orchestrator.cli.main import main
from orchestrator.testing import Say, offline
from tests.report.ledgers import EVENTFUL, SONNET, eventful, tamper


@pytest.fixture
def recorded(midday, tmp_path):
    """An eventful session's id and its cost. The record also has the allowance `Acme Ltd`."""

    async def record():
        cached = Say("Done.", input_tokens=1_000, cache_write_tokens=10_000, output_tokens=100)
        async with offline([*EVENTFUL, cached], home=tmp_path / "home") as orch:
            session = await eventful(orch)
            chat = await orch.start(Agent(SONNET), allowance=await orch.allowance("Acme Ltd", max_usd=5))
            await chat.run("Hello")
            return session.id, await session.cost()

    return anyio.run(record)


def as_json(capsys, *words):
    code = main(["report", *words, "--output-format", "json"])
    return code, json.loads(capsys.readouterr().out, parse_float=Decimal)


def test_text_shows_an_unknown_cost_with_its_bounds(recorded, capsys):
    session_id, cost = recorded
    assert main(["report", session_id[:8].upper()]) == 0
    text = capsys.readouterr().out
    assert f"unknown (billing_evidence_missing): at least ${cost.known_usd}, at most ${cost.upper_bound_usd}" in text
    assert "2 requests of unknown cost" in text and "lost (stream_cut), written off" in text
    (worker,) = (line for line in text.splitlines() if line.startswith("worker"))
    assert worker.split()[1] == "5" and "unknown: at least" in worker
    assert "secret" not in text


def test_json_has_exact_amounts_and_null_for_the_unknown(recorded, capsys, tmp_path):
    session_id, cost = recorded
    code, report = as_json(capsys, session_id, "--html", str(tmp_path / "page.html"))
    assert (code, report["cost_usd"], report["upper_bound_usd"]) == (0, None, cost.upper_bound_usd)
    for part in ("by_agent", "by_model"):
        assert sum(line["known_usd"] for line in report[part]) == report["known_usd"] == cost.known_usd
    assert [line["written_off"] for line in report["unknown"]] == [False, True]
    assert (report["ceiling_events"][0]["kind"], report["ceiling_events"][0]["usd"]) == ("tightened", Decimal("0.1"))
    assert session_id in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_an_allowance_is_reported_by_its_key(recorded, capsys):
    _, report = as_json(capsys, "allowance:Acme Ltd")
    assert (report["cost_usd"], report["cache_saved_usd"]) == (Decimal("0.042"), Decimal("-0.0075"))
    assert [line["cost_usd"] for line in report["by_period"]] == [Decimal("0.042")]
    assert main(["report", "Allowance:Acme Ltd"]) == 0
    assert "-$0.0075 (writes cost more than reads saved)" in capsys.readouterr().out


def test_an_unverified_record_exits_4_with_no_figure(recorded, capsys, tmp_path):
    tamper(tmp_path / "home")
    assert main(["report", recorded[0]]) == 4
    assert "$" not in capsys.readouterr().out
    code, report = as_json(capsys, recorded[0])
    assert (code, report["verified"], report["cost_reason"]) == (4, False, "unverified_record")
    stated = {name for name, value in report.items() if value not in (None, [])}
    assert stated == {"id", "verified", "problem", "cost_status", "cost_reason"}


def test_a_wrong_id_or_file_is_explained(recorded, capsys, tmp_path):
    for words, advice in (
        (["s_nothing"], "orchestrator sessions"),
        (["allowance:nobody"], "No allowance has the key"),
        ([recorded[0], "--html", str(tmp_path / "missing" / "page.html")], "Give --html another file"),
        ([recorded[0], "--html", str(tmp_path)], "Is a directory"),
    ):
        assert main(["report", *words]) == 2
        assert advice in capsys.readouterr().err
