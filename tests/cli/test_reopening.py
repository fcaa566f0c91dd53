"""The questions about lost requests that a person at a terminal is asked, and that no one else is."""

import re
from decimal import Decimal

import anyio
import pytest

from orchestrator import Agent, Orchestrator
from orchestrator.home import find_home
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, Cut, Say
from orchestrator.testing.offline import sign_simulated_card
from tests.cli.process import command, data, on_terminal
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.cli.tmux import in_tmux

OFFER = "and go on? [y/N]"
RUN = ("run", "Hi.", *MODEL, "--max-usd", "1")
SIGN = ("rates", "sign", "groq:mine", "--input", "1", "--output", "2", "--context-window", "9000")


def states():
    return [lost["state"] for lost in data("reconcile", "--all")["lost"]]


@pytest.mark.slow
def test_run_and_resume_ask_at_each_loss_and_go_on_only_after_a_yes(simulate):
    provider = simulate([Cut("One"), Cut("Two"), "Whole."])
    with on_terminal(*RUN) as (process, screen):
        screen.type("y\n")  # Typed before the question, so it is no answer.
        screen.until(OFFER)
        assert len(provider.requests) == 1
        screen.type("Y\n")
        screen.until(OFFER, times=2)
        screen.type("\n")
        session_id = re.search(r"orchestrator reconcile (s_\w+)", screen.all())[1]
        assert (process.wait(), states()) == (4, ["written_off", "open"])
    with on_terminal("resume", session_id, "And then?") as (process, screen):
        screen.until(OFFER)
        screen.type("yes\n")
        assert (screen.all().count("Whole."), process.wait()) == (1, 0)
    assert provider.requests[-1].prompt.endswith("And then?")


@pytest.mark.slow
def test_the_offer_follows_the_cut_text_on_lines_of_its_own_and_says_what_would_be_left(simulate):
    simulate(Cut("Half"))
    with on_terminal(*RUN) as (_, screen):
        shown = screen.until(OFFER)
    left, bound = re.search(r"leaves \$([\d.]+\d).*Write off \$([\d.]+)", shown, re.S).groups()
    assert Decimal(left) + Decimal(bound) == 1
    assert re.search("^warning: request lost.*^1 request ended", shown, re.M | re.S)
    assert "\r\n\r\n" not in shown


def test_a_ceiling_that_late_usage_reopened_is_not_said_to_be_closed(simulate):
    provider, model = simulate([Cut("Half"), "Whole."]), "openrouter:acme/model"
    sign_simulated_card(find_home(), resolve_route(model), provider)
    stopped = data("run", "Hi.", "--model", model, "--max-usd", "1", code=4)
    assert stopped["cost_usd"] == provider.invoice_usd
    assert data(*stopped["message"].rpartition("run: orchestrator ")[2].split())["text"] == "Whole."


@pytest.mark.slow
@pytest.mark.parametrize("case", ["no key", "json", "unpriced", "no terminal"])
def test_nothing_is_asked_or_signed_otherwise(simulate, case):
    simulate(Say("Hi.", served_model="another-model") if case == "unpriced" else Cut("Half"))
    if case == "no key":
        (find_home() / "signing.key").unlink()
    if case == "no terminal":
        assert OFFER not in command(*RUN, input="y\n", code=4).stderr
    else:
        with on_terminal(*RUN, "--output-format", "json" if case == "json" else "text") as (process, screen):
            assert process.wait(60) == 4
            assert OFFER not in screen.all()
    assert states() == ["open"]


def test_run_from_goes_on_past_a_closed_ceiling_and_stays_under_the_allowance(simulate, midday):
    async def lose():
        async with Orchestrator() as orch:
            session = await orch.start(Agent(SONNET), max_usd=1, allowance=await orch.allowance("acme", max_usd=5))
            return (await session.run("Hi.")).stopped_by

    simulate([Cut("Half"), "Whole."])
    result = data("run", "--from", anyio.run(lose), "--max-usd", "9")
    assert (result["text"], result["cost_usd"]) == ("Whole.", data("replay", "allowance:acme", code=4)["known_usd"])


@pytest.mark.slow
def test_ctrl_c_at_the_question_signs_nothing_and_still_gives_the_result(simulate):
    simulate(Cut("Half"))
    with in_tmux(*RUN) as terminal:
        terminal.until(OFFER)
        terminal.press("C-c")
        assert "cost unknown" in terminal.until("exit 4")
    assert states() == ["open"]


@pytest.mark.slow
def test_fork_asks_once_and_runs_only_the_forks_that_the_loss_stopped(simulate):
    provider = simulate(["Begun.", "First.", Call("missing"), Cut("Half"), "Third.", "Fourth."])
    session_id = data(*RUN)["session_id"]
    with on_terminal("fork", session_id, *"abcd", "--concurrency", "1", "--max-turns", "1") as (process, screen):
        screen.until(OFFER)
        screen.type("y\n")
        shown = screen.all()
        assert (process.wait(), shown.count(OFFER)) == (3, 1)
    assert re.search(
        r"1\. a.*First\..*2\. b.*max_turns.*3\. c.*Third\..*4\. d.*Fourth\..*3 of 4 completed", shown, re.S
    )
    assert [request.prompt for request in provider.requests[1:]] == [*"abccd"]


@pytest.mark.slow
def test_chat_asks_and_takes_the_turn_up_again(simulate):
    simulate([Cut("Half"), "Whole."])
    with in_tmux("chat", *MODEL, "--max-usd", "1") as terminal:
        terminal.enter("Hi.")
        terminal.until(OFFER)
        terminal.type("y\r")
        assert "Whole." in terminal.until("at least $")


@pytest.mark.slow
@pytest.mark.parametrize(("typed", "written_off"), [("\n", False), ("y\nWrite-off\n", True)])
def test_sign_asks_what_a_loss_should_do_and_shows_that_in_the_draft(typed, written_off):
    with on_terminal(*SIGN) as (process, screen):
        screen.until("What should a lost request do?")
        screen.type(typed)
        assert ("is written off at its bound" in screen.until("Sign this?")) == written_off
        screen.type("y\n")
        assert process.wait() == 0
    assert data("rates", "list")["cards"][0]["write_off_lost"] == written_off


@pytest.mark.slow
def test_sign_does_not_ask_what_is_settled():
    for flags, written_off in ((["--write-off-lost"], True), (["--renew"], True), (["--yes"], False)):
        with on_terminal(*SIGN, *flags) as (process, screen):
            screen.type("y\n")
            assert process.wait(60) == 0
            assert "What should" not in screen.all()
        assert data("rates", "list")["cards"][0]["write_off_lost"] == written_off
