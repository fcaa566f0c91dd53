import io
import subprocess
import sys
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import xlsxwriter

from orchestrator import UsageError
from tests.jobs.tables import read, workbook

TICKETS = [["id", "subject", "body"], [1, "Late", "Where is it?"]]
ITEMS = [("1", "Late: Where is it?")]
SHEET = "xl/worksheets/sheet1.xml"


def edited(data, part, edit, packing=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(made := io.BytesIO(), "w", packing) as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name == part else old.read(name))
    return made.getvalue()


def test_a_cell_reads_as_the_sheet_shows_it_with_dates_in_iso_8601():
    shown = [
        (12.0, "12"),
        (123456789012345, "123456789012345"),
        (0.1 + 0.2, "0.3"),
        (1e-7, "0.0000001"),
        (True, "TRUE"),
        ((501, "00000"), "00501"),
        ((12345678, r"00000\-0000"), "01234-5678"),
        ((5551234567, r"\(###\)\ ###\-####"), "(555) 123-4567"),
        ((7, '"T-"000'), "T-007"),
        ((1.5, "0.00"), "1.50"),
        ((1.5, "0.0##"), "1.5"),
        ((0.155, "0.0%"), "15.5%"),
        ((-1234.5, '"$"#,##0.00_);[Red]("$"#,##0.00)'), "-$1,234.50"),
        ((1234.5, r"#,##0.00\ [$€-407]"), "1,234.50 €"),
        ((1234.5, '_("$"* #,##0.00_)'), "$1,234.50"),
        ((1234567, "0.00E+00"), "1234567"),
        ((1234567, '#,##0,"k"'), "1234567"),
        ((date(2024, 1, 2), "dd/mm/yyyy"), "2024-01-02"),
        ((datetime(2024, 1, 2, 9, 30), "m/d/yy h:mm"), "2024-01-02 09:30"),
        ((datetime(2024, 1, 2, 9, 30, 5), "m/d/yy h:mm"), "2024-01-02 09:30:05"),
        ((time(9, 30), "h:mm:ss"), "09:30:00"),
        ((timedelta(hours=30, seconds=5), "[h]:mm:ss"), "30:00:05"),
        (("=1+1", 2), "2"),
        (('="a"&"b"', "ab"), "ab"),
        (("=1/0", "#DIV/0!"), "#DIV/0!"),
        ("_x000D_ and \x07 😀", "_x000D_ and \x07 😀"),
    ]
    rows = [["id", "value"], *([number, cell] for number, (cell, _) in enumerate(shown))]
    assert [prompt for _, prompt in read(workbook(rows), "{value}")] == [text for _, text in shown]


def test_dates_of_the_1904_system_are_the_same_days():
    rows = [["id", "day"], [1, (date(2024, 1, 2), "d-mmm-yy")]]
    assert read(workbook(rows, options={"date_1904": True}), "{day}") == [("1", "2024-01-02")]


def test_a_formula_that_was_never_calculated_is_not_taken_for_nothing_or_zero():
    book = openpyxl.Workbook()
    for row in [*TICKETS, [2, "Sum", "=1+1"]]:
        book.active.append(row)
    book.save(unsaved := io.BytesIO())
    zero = workbook([*TICKETS, [2, "Sum", "=1-1"]])
    for data in (unsaved.getvalue(), zero):
        with pytest.raises(UsageError, match="row 3: The formula in C3 has no saved value"):
            read(data)
        assert read(data, last_row=2) == ITEMS
    calculated = edited(zero, "xl/workbook.xml", lambda xml: xml.replace(b' fullCalcOnLoad="1"', b""))
    assert read(calculated)[1] == ("2", "Sum: 0")


def test_the_sheet_is_the_only_shown_one_that_has_the_columns():
    data = workbook(Old=[TICKETS[0], [9, "a", "b"]], Notes=[["Read me"]], Empty=[], Open=TICKETS, hidden=["Old"])
    assert read(data, told=(told := [])) == ITEMS
    assert told == ["The items are from the sheet 'Open'. Left out: Notes, Old (hidden)."]
    assert read(data, sheet=" old") == [("9", "a: b")]
    with pytest.raises(UsageError, match=r"these sheets: Notes, Open\. Name one with --sheet"):
        read(data, "Look.", None)
    with pytest.raises(UsageError, match=r"no sheet 'New' \(it has: Old \(hidden\), Notes, Empty, Open\)"):
        read(data, sheet="New")
    with pytest.raises(UsageError, match="these sheets: May, June"):
        read(workbook(May=TICKETS, June=TICKETS))
    with pytest.raises(UsageError, match="sheet 'June', row 3: Its key"):
        read(workbook(May=TICKETS, June=[*TICKETS, TICKETS[1]]), sheet="June")


def test_hidden_rows_are_read_and_told_of_and_a_wrong_size_loses_none():
    data = edited(
        workbook([*TICKETS, [2, "a", "b"]]),
        SHEET,
        lambda xml: xml.replace(b'<row r="3"', b'<row r="3" hidden="1"').replace(b'ref="A1:C3"', b'ref="A1"'),
    )
    assert len(read(data, told=(told := []))) == 2
    assert told == ["Rows that are hidden or filtered out are read too: 1 here."]


def test_a_far_away_cell_is_named():
    with xlsxwriter.Workbook(data := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(TICKETS):
            sheet.write_row(number, 0, row)
        sheet.write("XFD1048576", "x")
    with pytest.raises(UsageError, match=r"row 1048576: It has a value in column XFD.*--last-row 2"):
        read(data.getvalue())
    assert read(data.getvalue(), last_row=2) == ITEMS


@pytest.mark.parametrize(
    ("part", "edit", "complaint"),
    [
        (SHEET, lambda xml: xml.replace(b"<sheetData>", b"<sheetData>" + b" " * 20_000_000), "unpacks to 19 MiB"),
        (SHEET, lambda xml: xml[: xml.index(b"</sheetData>")], "damaged"),
        (SHEET, lambda xml: xml.replace(b"<v>3</v>", b"<v>99</v>"), "damaged"),
        ("xl/workbook.xml", lambda xml: b"", "damaged"),
        ("xl/styles.xml", lambda xml: xml.replace(b"</cellXfs>", b"<xf/>" * 500_000 + b"</cellXfs>"), "500,000 elem"),
    ],
)
def test_a_damaged_or_swollen_workbook_is_refused(part, edit, complaint):
    with pytest.raises(UsageError, match=f"{complaint}.*CSV UTF-8"):
        read(edited(workbook(TICKETS), part, edit))


@pytest.mark.parametrize(("part", "tag"), [(SHEET, b"</row>"), ("xl/styles.xml", b"</fonts>")])
def test_no_piece_of_a_workbook_may_fill_the_memory(part, tag):
    data = edited(workbook(TICKETS), part, lambda xml: xml.replace(tag, b" " * 2**24 + tag, 1), zipfile.ZIP_STORED)
    with pytest.raises(UsageError, match="over 16 MiB"):
        read(data)


@pytest.mark.slow
def test_only_a_workbook_imports_openpyxl():
    code = "import sys, orchestrator.cli.jobs; assert 'openpyxl' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
