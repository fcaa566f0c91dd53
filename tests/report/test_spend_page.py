"""The page of spend, in Chromium."""

from dataclasses import replace
from decimal import Decimal

import anyio
import pytest

from actors.budget.entries import Opened, Unpriced
from orchestrator import Usage
from orchestrator.testing import offline
from tests.report import ledgers
from tests.report.browsing import MARKUP, check_fit
from tests.report.ledgers import HOUR_MS, NEW_YEAR_MS, request, write_ledger

TENANTS = ["acme", "globex", "initech", "umbrella", "hooli", "wonka"]
NAMES = ["month", "one", "thousands", "requests", "years", "marked up", "empty", "unverified"]


async def make_pages(home):
    pages = {}
    async with offline("unused") as orch:
        pages["empty"] = await orch.spend("day")
        await write_ledger(orch, ledgers.month(4_000, [f"tenant-{number}" for number in range(1_500)], days=100))
        pages["thousands"] = await orch.spend("allowance,day,model")
        pages["requests"] = await orch.spend("request", since="2025-04-01")
    async with offline("unused", home=home) as orch:
        await write_ledger(orch, ledgers.month(1_000, TENANTS))
        pages["month"] = await orch.spend("allowance,model,day,tag:feature", since="2025-01-01", until="2025-01-31")
        pages["one"] = await orch.spend("day,allowance", since="2025-01-30", until="2025-01-30", allowance="wonka")
        odd, late_ms = f"allowance:{MARKUP}", NEW_YEAR_MS + 500 * 24 * HOUR_MS
        held, _ = request(odd, late_ms, 5, None, MARKUP)
        entries = [Opened(NEW_YEAR_MS, odd, None, None), *request(odd, late_ms, 5, 90_000)]
        entries += [replace(held, tags=(("a", MARKUP),)), Unpriced(late_ms + 9, held.request, Usage(5), "No rate.")]
        await write_ledger(orch, entries)
        pages["marked up"] = await orch.spend("tag:a,allowance,model,day", allowance=MARKUP)
        pages["years"] = await orch.spend("day")
        await write_ledger(orch, [Opened(NEW_YEAR_MS, "s_01", None, None), *request("s_01", NEW_YEAR_MS, 5, 3_000)])
        await orch.engine.record.transact(lambda sql: sql.execute("UPDATE ledger SET seal = '' WHERE tree = ?", (odd,)))
        pages["unverified"] = await orch.spend()
    return pages


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return anyio.run(make_pages, tmp_path_factory.mktemp("home"))


def known_usd(cells):
    """The first amount of a cost is the whole or, after "at least", the part that is known."""
    said = [text for text in cells.all_inner_texts() if text.startswith("$") or "at least" in text]
    return sum(Decimal(text.split("$")[1].split()[0]) for text in said)


@pytest.mark.parametrize("name", NAMES)
def test_a_page_fits_a_desk_and_a_phone_in_light_and_dark(show, name):
    check_fit(show(name), f"spend-{name}")


def test_names_stay_text(show):
    page = show("marked up")
    assert page.locator(".label").all_text_contents().count(MARKUP) == 3
    assert MARKUP in page.inner_text("header") and MARKUP in page.text_content(".legend")
    assert page.locator("img, script").count() == 0
    assert MARKUP in show("unverified").inner_text(".alarm")


def test_the_columns_and_bars_are_to_scale(show, reports):
    page, rows = show("month"), reports["month"]
    days = {day: sum(row.known_usd for row in rows if row.day == day) for day in {row.day for row in rows}}
    drawn = page.locator(".plot g").evaluate_all(
        """columns => columns.map(column => [
            column.querySelector("title").textContent.slice(0, 10),
            column.getBBox().x,
            [...column.querySelectorAll("rect:not(.lost)")].reduce((sum, part) => sum + part.getBBox().height, 0),
        ])"""
    )
    assert [day for day, _, _ in sorted(drawn, key=lambda column: column[1])] == sorted(days)
    # The scale is read off the chart's own labels.
    label = page.locator(".plot .value").first
    pixels_per_usd = (page.locator(".plot").bounding_box()["height"] - 1) * (
        (1 - float(label.get_attribute("y").rstrip("%")) / 100) / float(label.text_content().lstrip("$"))
    )
    assert {day: height for day, _, height in drawn} == pytest.approx(
        {day: float(usd) * pixels_per_usd for day, usd in days.items()}, abs=0.5
    )
    models = page.locator("section", has_text="By model").locator("li").all()
    ratios = [
        each.locator(".spent").bounding_box()["width"] / float(known_usd(each.locator(".cost"))) for each in models
    ]
    assert ratios == pytest.approx([ratios[0]] * 3, rel=0.01)


def test_unknown_costs_are_marked_wherever_they_count(show, reports):
    page = show("month")
    assert page.locator(".tiles strong").first.inner_text() == "unknown"
    assert page.locator(".plot rect.lost").count() == len({row.day for row in reports["month"] if row.cost_reason}) > 0
    assert page.locator(".strip .lost").count() == page.locator(".cost .unknown").count() > 0
    strip, known, lost = (page.locator(f".strip{part}").first.bounding_box() for part in ("", " .model0", " .lost"))
    assert known["width"] + 3 < lost["width"] <= strip["width"] + 2
    page = show("marked up")
    assert page.locator(".plot circle.lost").count() == 1 and "no upper bound" in page.inner_text(".key")
    page = show("unverified")
    assert (page.inner_text(".badge"), page.locator(".tiles strong").first.inner_text()) == (
        "1 tree not verified",
        "unknown",
    )


def test_thousands_of_rows_make_a_small_page_whose_parts_each_add_up(show, reports):
    page, rows = show("thousands"), reports["thousands"]
    assert len(rows) > 3_000 and len(rows.html()) < 200_000
    for part in (page.locator(".tree").first.locator(".cost"), page.locator("td:last-child")):
        assert known_usd(part) == rows.total.known_usd


def test_a_long_time_is_drawn_by_month(show):
    page = show("years")
    assert page.locator("h2", has_text="By month").count() == 1 and page.locator(".plot g").count() == 2
