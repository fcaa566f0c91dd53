"""The warnings that come in the two weeks before a route's cards run out."""

import json
import shlex
from datetime import UTC, datetime, timedelta

import httpx2
import pytest

from orchestrator import Agent, Orchestrator, sign_card
from orchestrator.cli.main import main
from orchestrator.home import find_home
from orchestrator.pricing.cards import load_pricing
from orchestrator.pricing.keys import load_trust
from orchestrator.pricing.signing import revoke_cards
from orchestrator.server import Service

MODEL, URL = "groq:private-model", "https://models.internal.example/v1"
RENEW = f"orchestrator rates sign {MODEL} --base-url {URL} --renew"
DAY = timedelta(days=1)


def sign(from_day, until_day, model=MODEL):
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    dates = {"valid_from": today + from_day * DAY, "valid_until": today + until_day * DAY}
    return sign_card(find_home(), model, base_url=URL, input=1, output=2, context_window=9_000, **dates)


def warnings(capsys):
    capsys.readouterr()
    assert main(["rates", "list", "--output-format", "json"]) == 0
    shown = capsys.readouterr()
    found = [card["warning"] for card in json.loads(shown.out)["cards"] if card["warning"]]
    assert shown.err == "".join(f"warning: {each}\n" for each in found)
    return found


@pytest.mark.parametrize(
    ("cards", "warns"),
    [
        ([(0, 16)], False),
        ([(0, 13)], True),
        ([(-9, -1)], False),
        ([(0, 5), (5, 90)], False),
        ([(0, 5), (6, 90)], True),
        ([(0, 5), (5, 9)], True),
        ([(0, 90), (5, 9)], True),
    ],
    ids=["far off", "near", "past", "taken over", "gap", "taken over briefly", "cut short by a later card"],
)
def test_the_list_warns_unless_a_later_card_takes_over(capsys, cards, warns):
    for days in cards:
        sign(*days)
    assert [each.endswith(RENEW) for each in warnings(capsys)] == [True] * warns


def test_a_revoked_successor_does_not_count_and_the_named_command_ends_the_warning(capsys):
    sign(0, 5)
    later = sign(5, 90)
    revoke_cards(find_home(), lambda card: card.digest == later.digest)
    assert len(warnings(capsys)) == 1
    sign(0, 6)
    assert len(warnings(capsys)) == 1
    assert main([*shlex.split(RENEW)[1:], "--yes"]) == 0
    assert warnings(capsys) == []


def test_a_process_that_has_been_up_for_months_logs_once_a_day(caplog):
    card = sign(0, 90)
    pricing, logged_at_days = load_pricing(find_home(), load_trust(find_home())), []
    for hour in range(90 * 24):
        caplog.clear()
        pricing.terms(card.route, card.valid_from_ms + hour * 3_600_000)
        logged_at_days += [hour / 24 for line in caplog.messages if "rate_card_ending" in line and RENEW in line]
        if hour == 80 * 24:
            sign(0, 90, "groq:another")  # The file is read again.
    assert logged_at_days == list(range(76, 90))


@pytest.mark.anyio
async def test_health_warns_stays_healthy_and_names_no_model_or_endpoint():
    card, now = sign(0, 90), datetime.now(UTC)
    sign(0, 3, "groq:not-on-offer")
    orch = Orchestrator(clock=lambda: now.timestamp())
    service = Service({"chat": Agent(MODEL, base_url=URL)}, authenticate=lambda _: None, orchestrator=orch)
    async with service.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(service)) as http:

        async def health():
            response = await http.get("http://service/health")
            assert (response.status_code, response.json()["status"]) == (200, "ok")
            assert not any(private in response.text for private in ("groq", "private", "internal", str(find_home())))
            return response.json()["warnings"]

        assert await health() == []
        now += 80 * DAY
        (warning,) = await health()
        assert f"{datetime.fromtimestamp(card.valid_until_ms / 1000, UTC):%Y-%m-%d}" in warning and "--renew" in warning
        now += 11 * DAY
        assert "no valid rate card" in (await health())[0]
        sign(0, 200)
        assert await health() == []
