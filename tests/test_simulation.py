import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from actors.budget.ledger import Ledger
from actors.metering.projection import Terms
from simulation.__main__ import main
from simulation.checks import CEILING
from simulation.episode import simulate, simulate_many
from simulation.planted import PLANTS
from simulation.world import FAULTS, World

STATES = (
    "waited at the root",
    "waited at a lower ceiling",
    "output cap lowered",
    "invoice reached 99% of a ceiling",
    "last slot taken",
    "caller left in flight",
    "hold not yet sent had to be withdrawn",
    "dead owner's hold lost",
    "loss replaced by late usage",
    "loss replaced by usage that was looked up",
    "admitted after a counted loss",
    "request counted",
    "request with searches",
    "waiter passed over",
    "waited for a silent process's turn to lapse",
    "loss replaced by attested usage",
    "loss written off by its card",
    "loss written off by the operator",
    "excess accepted by the operator",
    "ceiling set below what is committed",
    "topped up with requests in flight",
    "admitted under a top-up",
    "admitted in an allowance's second period",
    "admitted under a daily and a monthly allowance",
    "account or loss read from a checkpoint",
    "refused: billing_evidence_missing",
    "refused: bound_exceeded",
    "refused: max_usd",
    "refused: shutting_down",
    "caller got CallerFault",
)


@pytest.mark.slow
def test_the_quick_set_is_clean_and_reaches_every_fault_and_the_states_that_matter():
    reached = Counter()
    for outcome in simulate_many(0, 8_000):
        assert outcome.violation is None, f"python -m simulation --seed {outcome.seed} --requests 1"
        reached += outcome.faults + outcome.states
    assert [name for name in (*FAULTS, *STATES) if not reached[name]] == []


@pytest.mark.slow
def test_a_seed_gives_the_same_ledgers_in_another_interpreter():
    command = [sys.executable, "-m", "simulation", "--seed", "3", "--requests", "1"]
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=environment, text=True)
    assert f"the digest {simulate(3).digest}." in printed


@pytest.mark.slow
def test_a_failure_names_a_seed_that_replays_it_exactly(monkeypatch, capsys):
    monkeypatch.setattr(Ledger, "_lose", lambda ledger, loss: None)
    assert main(["--seed", "7"]) == 1
    first = capsys.readouterr().out
    assert main(re.search(r"python -m simulation (.*)", first)[1].split()) == 1
    assert capsys.readouterr().out == first


@pytest.mark.slow
@pytest.mark.parametrize("plant", PLANTS, ids=lambda plant: plant.name)
def test_a_planted_fault_is_caught_by_the_check_that_is_meant_for_it(plant):
    assert plant.hunt(0)


@pytest.mark.slow
def test_the_invoice_alone_shows_a_passed_ceiling(monkeypatch):
    """Other checks see an unsound worst case sooner, so they are switched off here."""
    fail = World.fail
    monkeypatch.setattr(World, "fail", lambda world, check, detail: check == CEILING and fail(world, check, detail))
    monkeypatch.setattr(Terms, "worst_case_microusd", lambda terms, input_tokens, output_tokens: 1)
    *_, last = simulate_many(0, 4_000)
    assert "the invoice under" in last.violation


@pytest.mark.slow
def test_drains_among_stalled_requests_are_clean_and_cut_some(monkeypatch):
    for fault, chance in FAULTS.items():
        monkeypatch.setitem(FAULTS, fault, 8 * chance * (fault in ("drain", "endpoint stalls", "slow reply")))
    outcomes = list(simulate_many(0, 2_000))
    assert [each.violation for each in outcomes if each.violation] == []
    assert any(each.states["silent request cut by a drain"] for each in outcomes)
