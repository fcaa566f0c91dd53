"""The page, in Chromium. Set REPORT_REQUESTS=50000 for the large one at full size, and SCREENSHOTS to keep pictures."""

import os
import time
from decimal import Decimal
from itertools import count
from types import SimpleNamespace

import anyio
import pytest

from actors.budget.entries import Opened
from orchestrator import Agent
from orchestrator.testing import offline
from tests.report import ledgers
from tests.report.browsing import MARKUP, check_fit
from tests.report.ledgers import HOUR_MS, NEW_YEAR_MS, request, write_ledger

REQUESTS = int(os.environ.get("REPORT_REQUESTS", 3_000))
NAMES = ["eventful", "resumed", "large", "deep", "empty", "company", "unverified"]


async def make_reports(home):
    chat, chain = "s_0c", [f"s_d{number:03x}" for number in range(1_000)]
    async with offline([*ledgers.EVENTFUL, "Planned.", "Hello."], home=home) as orch:
        ids = {
            "eventful": (await ledgers.eventful(orch, MARKUP)).id,
            "resumed": await write_ledger(
                orch,
                [
                    Opened(NEW_YEAR_MS, chat, None, 200_000_000),
                    *request(chat, NEW_YEAR_MS + 50, 4_000, 9_000),
                    *request(chat, NEW_YEAR_MS + 5_000, 3_000, 4_000),
                    *request(chat, NEW_YEAR_MS + 72 * HOUR_MS, 5_000, 12_000),
                ],
            ),
            "large": await write_ledger(orch, ledgers.batch(REQUESTS)),
            "deep": await write_ledger(
                orch,
                [Opened(NEW_YEAR_MS, name, parent, None) for name, parent in zip(chain, [None, *chain], strict=False)]
                + request(chain[-1], NEW_YEAR_MS, 1_000, 5_000),
            ),
            "empty": (await orch.start(Agent(ledgers.SONNET), max_usd=0)).id,
            "company": "allowance:org",
        }
        await ledgers.company(orch)
        reports = {name: await orch.report(session_id) for name, session_id in ids.items()}
        ledgers.tamper(home)
        return reports | {"unverified": await orch.report(ids["eventful"])}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The clock takes a step each time it is read, so the charts are the same on a machine of any speed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.clock.time", SimpleNamespace(time_ns=count(time.time_ns(), 20 * 10**6).__next__))
        return anyio.run(make_reports, tmp_path_factory.mktemp("home"))


@pytest.mark.parametrize("name", NAMES)
def test_a_page_fits_a_desk_and_a_phone_in_light_and_dark(show, name):
    check_fit(show(name), name)


def test_names_stay_text_and_no_message_is_on_the_page(show):
    page = show("eventful")
    assert page.locator(".name b").first.text_content() == MARKUP
    assert page.locator("img, script").count() == 0
    assert not [text for text in ("secret", "Planned", "The first") if text in page.content()]


def test_allowances_gateways_and_api_keys_have_their_names(show):
    names = [" ".join(name.split()) for name in show("company").locator(".name").all_inner_texts()]
    assert [name.partition(" s_")[0] for name in names] == [
        "org $0.50 a month",
        "acme $5.00 a day",
        "gateway",
        "ci API key",
        "laptop API key revoked",
        "lead",
    ]


def test_the_policy_refuses_a_script(browser, reports, tmp_path):
    file = tmp_path / "edited.html"
    edited = reports["empty"].html().replace("<body>", "<body><script>document.title = 'ran'</script>")
    file.write_text(edited, encoding="utf-8")
    with browser.new_page() as page:
        page.goto(file.as_uri(), timeout=240_000)
        assert page.title().startswith("Cost of s_")


def test_losses_tightening_closure_and_write_offs_are_drawn(show, reports):
    page = show("eventful")
    tile = page.locator(".tiles .card").first
    assert tile.locator("strong").inner_text() == "unknown"
    assert f"at most ${reports['eventful'].cost.upper_bound_usd}" in tile.inner_text()
    for shape in ("path.lost", "path.written_off", "path.held", "path.ceiling", ".closed", ".on-tightened"):
        box = page.locator(f".plot {shape}").first.evaluate("shape => shape.getBoundingClientRect().toJSON()")
        assert box["width"] > 0 and box["height"] > 5, shape
    bars = [page.locator(f".strip rect.{kind}").count() for kind in ("lost", "written_off", "released")]
    assert bars == [1, 1, 1]
    assert "$0.000000" not in page.locator(".tree").inner_text()


def test_the_chart_is_to_scale(show, reports):
    page, levels = show("large"), reports["large"].levels
    spent, ceiling = (
        page.locator(f".plot path.{kind}").evaluate("e => e.getBBox().y") for kind in ("spent", "ceiling")
    )
    assert (1000 - spent) / (1000 - ceiling) == pytest.approx(
        levels[-1].spent_microusd / levels[-1].max_microusd, abs=0.005
    )


def test_a_pause_of_days_leaves_requests_wide_enough_to_see(show):
    page = show("resumed")
    widths = [bar.bounding_box()["width"] for bar in page.locator(".strip rect").all()]
    assert len(widths) == 3 and min(widths) > 100
    assert page.locator(".plot .cut").text_content() == "A pause of 3.0 d"
    assert "A ceiling of $200.00 is far above the chart." in page.inner_text(".key")


def test_a_large_tree_makes_a_small_page_whose_rows_add_up(show, reports):
    page, report = show("large"), reports["large"]
    assert len(report.requests) == REQUESTS
    assert len(report.html()) < 250_000 and page.locator("*").count() < 2_000
    drawn = page.locator(".strip").evaluate_all("strips => strips.map(strip => strip.ariaLabel)")
    assert sum(int(label.split()[0].replace(",", "")) for label in drawn) == REQUESTS
    costs = page.locator(".depth1 .cost").all_inner_texts()
    assert sum(Decimal(cost.split("$")[1].split()[0]) for cost in costs) == report.cost.known_usd
    dearest = max(account.total.cost.usd or 0 for account in report.accounts[1:])
    assert f"${dearest:.6f}" in costs and any(cost.startswith("unknown") for cost in costs[:-1])
