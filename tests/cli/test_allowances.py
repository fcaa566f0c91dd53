"""`orchestrator allowances`, and the flags that put work under an allowance and tag it."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from orchestrator.cli.main import main
from orchestrator.testing import Cut
from tests.cli.process import command, parsed
from tests.cli.simulated import MODEL, simulate_fixture  # noqa: F401

pytestmark = pytest.mark.usefixtures("midday")


@pytest.fixture
def cli(capsys):
    """Gives stdout and stderr together or, for JSON, the parsed stdout."""

    def cli(line, *more, code=0, json=False):
        try:
            ended = main([*line.split(), *more, *["--output-format", "json"] * json])
        except SystemExit as stop:
            ended = stop.code
        out, err = capsys.readouterr()
        assert ended == code, (out, err)
        return parsed(out) if json else out + err

    return cli


def test_set_keeps_what_is_left_out_and_list_shows_the_tree(cli):
    assert "allowances set KEY" in cli("allowances")
    cli("allowances set org --max-usd 20")
    cli("allowances set acme --max-usd 25 --parent allowance:org --period Daily --on-loss close")
    acme = cli("allowances set --max-usd 30", "acme ", json=True)
    assert [acme[name] for name in ("parent", "period", "on_loss", "max_usd", "available_usd", "cost_usd")] == [
        *("org", "day", "close"),
        *(30, 20, 0),
    ]
    assert cli("allowances list acme", json=True) == {"allowances": [acme]}
    _, org_line, acme_line = cli("allowances list").splitlines()
    assert org_line.split()[:3] == ["org", "-", "month"]
    assert acme_line.startswith("  acme")
    assert "those above leave it $20.00" in acme_line
    assert "Raise --limit" in cli("allowances list --limit 1")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("allowances set new", "Give the limit with --max-usd"),
        ("allowances set new --on-loss close", "allowances set new --max-usd USD"),
        ("allowances set new --max-usd 1 --parent Org", "Letter case counts"),
        ("allowances set org --max-usd 1 --period none", "can't change"),
        ("allowances set new --max-usd 1 --period week", "month"),
        ("allowances list nobody", "No allowance has the key"),
        ("run Hi --tag feature", "NAME=VALUE"),
        ("run Hi --tag a=1 --tag a=2", "two values"),
        ("run Hi --tag a=1,b=2", "Give each its own --tag"),
        ("chat s_0 --tag a=1", "--from ID"),
        ("jobs submit --from j_0 --max-usd 1 --allowance org", "nothing else"),
    ],
)
def test_a_mistake_says_what_to_do(cli, line, complaint):
    cli("allowances set org --max-usd 20")
    assert complaint in cli(line, code=2)


@pytest.mark.slow
def test_run_chat_and_jobs_spend_under_an_allowance_with_tags(cli, simulate):
    provider = simulate("Fine.")
    cli("allowances set org --max-usd 20")
    cli("allowances set acme --max-usd 5 --parent org")
    command("chat", "--allowance", "acme", "--tag", "way=chat", *MODEL, input="Hi\n")
    cli("run Hi --allowance acme --tag way=run --tag team=a=b", *MODEL)
    cli("jobs submit Hi --allowance acme --tag way=job", *MODEL)
    cli("worker --exit-when-idle")
    assert [each["spent_usd"] for each in cli("allowances", json=True)["allowances"]] == [provider.invoice_usd] * 2
    cli("allowances set org --max-usd 0")
    assert "run: orchestrator allowances set allowance:org --max-usd USD" in cli(
        "run Hi --allowance acme", *MODEL, code=3
    )
    rows = cli("spend --by tag:way,tag:team", json=True)["rows"]
    assert {(row["tag:way"], row["tag:team"]) for row in rows} == {("run", "a=b"), ("job", None), ("chat", None)}


def test_an_unknown_cost_a_closing_and_damage_are_marked(cli, simulate, tmp_path):
    simulate(Cut("Half"))
    cli("allowances set org --max-usd 20")
    cli("allowances set acme --max-usd 5 --parent org --on-loss close")
    cli("allowances set broken --max-usd 5")
    cli("jobs submit Hi --allowance acme", *MODEL)
    assert "ceiling closed: " in cli("worker --exit-when-idle")
    with closing(sqlite3.connect(tmp_path / "home/record.db", isolation_level=None)) as db:
        db.execute("UPDATE ledger SET seal = '' WHERE tree = 'allowance:broken'")
    _, broken, org, acme, *notes = cli("allowances list", code=4).splitlines()
    assert "$" not in broken
    assert ("*" in org, org.split()[-1]) == (True, "open")
    assert "closed (billing_evidence_missing)" in acme
    assert notes[-1].endswith("orchestrator reconcile allowance:acme")
    org = cli("allowances list org", json=True)["allowances"][0]
    assert (org["cost_usd"], org["known_usd"], org["spent_usd"]) == (None, Decimal(0), org["upper_bound_usd"])


def test_a_gateway_is_listed_and_reported_and_refused_where_a_conversation_is_needed(cli, simulate):
    simulate([])
    cli("allowances set acme --max-usd 5")
    command("exec", "--allowance", "acme", "--", "true")
    [gateway] = cli("sessions", json=True)["sessions"]
    assert (gateway["agent"], gateway["state"]) == ("gateway", "completed")
    for line in ("resume {}", "fork {} Hi", "context {}", "compact {}", "chat {}", "run --from {} --max-usd 1"):
        assert "is a gateway" in cli(line.format(gateway["session_id"]), code=2)
    for line in ("report {}", "replay {}", "reconcile {}", "erase {} --yes"):
        cli(line.format(gateway["session_id"]))
