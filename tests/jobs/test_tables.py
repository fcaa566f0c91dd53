import json
import re
import tracemalloc

import pytest

from orchestrator import UsageError
from orchestrator.jobs.item_file import read_items
from orchestrator.jobs.spec import Reading
from orchestrator.jobs.tables.items import Area
from tests.jobs.tables import read, workbook

CLEAN = 'id,subject,body\n1,Café,"Two\nlines, ""quoted"""\n007,Late,Where is it?\n3,Total loss,It burned down.\n'
ROWS = [
    ["id", "subject", "body"],
    [1, "Café", 'Two\nlines, "quoted"'],
    ["007", "Late", "Where is it?"],
    [3.0, "Total loss", "It burned down."],
]
ITEMS = [("1", 'Café: Two\nlines, "quoted"'), ("007", "Late: Where is it?"), ("3", "Total loss: It burned down.")]


def separated(separator):
    return re.sub(r",(?! )", separator, CLEAN)


def ending_with(text, source=CLEAN):
    return re.sub(r"(?<!Two)\n", text + "\n", source)


SAVED = {
    "clean": CLEAN,
    "no last newline": CLEAN.rstrip(),
    "mark": CLEAN.encode("utf-8-sig"),
    "unicode text": separated("\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": separated(";"),
    "bars": separated("|"),
    "declared": "\ufeffsep=;\r\n" + separated(";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + ending_with("\n"),
    "empty rows": ending_with("\n;;;", separated(";")),
    "empty columns": ending_with(",,,"),
    "separator after items": ending_with(",").replace("body,", "body"),
    "title": "Tickets of March\n\n" + CLEAN,
    "padded title": '"Tickets, all";;\n;;\n' + separated(";"),
    "spaces": separated(", "),
    "joined": CLEAN.replace("007,", "\ufeffID,subject,body\n007,"),
    "end of file mark": CLEAN + "\x1a",
    "floats": CLEAN.replace("\n1,", "\n1.0,"),
    "xlsx": workbook(ROWS),
    "xlsx with inline text": workbook(ROWS, options={"constant_memory": True}),
    "xlsx with a title and margins": workbook([["Tickets of March"], [], *([None, *row] for row in ROWS)]),
    "xlsx with crlf": workbook([[str(cell).replace("\n", "\r\n") for cell in row] for row in ROWS]),
}


@pytest.mark.parametrize("name", ["in.csv", "IN.TSV", "-"])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_items_however_it_was_saved(form, name):
    assert read(SAVED[form], name=name) == ITEMS
    unkeyed = read(SAVED[form], "Look.", None, name=name)
    assert [key for key, _ in unkeyed] == [key for key, _ in read(CLEAN, "Look.", None)]
    assert unkeyed[1][1] == 'Look.\n\n{"body": "Where is it?", "id": "007", "subject": "Late"}'


def test_the_spelling_of_a_header_or_a_figure_changes_no_key():
    one = read("id,Paid At,price,vip\n1,2024-01-02T09:30:00,1.50,true\n", "Look.", None)
    other = read(" VIP ,ID,paid  at,Price,notes\nTRUE,1,2024-01-02 9:30,1.5,\n", "Look.", None)
    assert one[0][0] == other[0][0] != read("id,Paid At,price,vip\n1,2024-01-02,1.5,true\n", "Look.", None)[0][0]
    assert read(CLEAN.replace("id,subject,body", " ID ,SUBJECT,Body\u00a0")) == ITEMS


def test_a_value_that_saving_may_rewrite_is_told_of_unless_there_is_a_key():
    for key, count in (("id", 0), (None, 1)):
        read("id,day\n1,1/2/24 9:30\n2,1/3/24 9:30\n", "{day}", key, told=(told := []))
        assert ["saves 1/2/24 9:30 in another way" in notice for notice in told] == [True] * count
    composed, decomposed = (read(f"prompt\n{text}\n", None, None)[0][0] for text in ("é a", "e\u0301\u00a0a"))
    assert composed == decomposed


def test_with_no_prompt_a_row_is_its_prompt_column_or_goes_whole():
    assert [prompt for _, prompt in read("Prompt\nHello, you\nYes; no\n", None, None)] == ["Hello, you", "Yes; no"]
    assert [prompt for _, prompt in read('"prompt"\n"One"\n', None, None, name="-")] == ["One"]
    assert read("Report\nid,prompt\n1,Hi\n", None, whole=True) == [("1", "Hi")]
    assert read(",id,body\n0,1,Hi\n", None, whole=True) == [("1", '{"body": "Hi", "column A": "0", "id": "1"}')]
    assert len(read("id,reply\n1,slow\n2,prompt\n", None, None, whole=True)) == 2


@pytest.mark.parametrize("name", ["-", "in.txt", "in.csv", "in.jsonl"])
def test_json_lines_are_known_by_how_they_begin(name):
    assert read('\ufeff\n{"id": 1, "prompt": "a, b"}\n', None, name=name) == [("1", "a, b")]
    if name != "in.csv":
        assert [prompt for _, prompt in read('"One, two"\n"\\"Two\\", 3"\n', None, None, name=name)] == [
            "One, two",
            '"Two", 3',
        ]


def test_what_is_left_out_is_told():
    read("Report,Tickets\nBy,Ann\n" + SAVED["joined"], told=(told := []))
    assert told == [
        "Row 3 is the header: id, subject, body. The 2 rows above it are left out.",
        "Left out, since it repeats the header: row 5.",
    ]
    read(CLEAN, told=(told := []))
    assert told == []
    read("name,city\nAnn,Paris\nBo,Rome\n", "Look.", None, told=told)
    assert told == ["Row 1 is the header: name, city."]
    read(CLEAN, last_row=3, told=(told := []))
    assert told == ["Left out by --last-row: row 4 (3, Total loss, It burned down.) onward."]


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        (b"4,a,b,c\n", "value in column D, which has no name"),
        (b"4,a,b,\n", "4 cells, and the header has 3"),
        (b"4,a\n5,a,b\n", "2 cells, and the header has 3"),
        (b'4,a,"b\n5,a,b\n', "is never closed"),
        (b'4,a,"b\n5,a,"b"\n', "more text after it closes, on line 7"),
        (b"4,caf\xe9,b\n", "not UTF-8"),
        (b"1,a,b\n", "key '1' is also on row 2"),
        (b",a,b\n", "id is empty"),
        (b"1.23457E+15,a,b\n", "rounded"),
    ],
)
def test_a_bad_row_is_reported_by_its_row_and_its_line(more, complaint):
    with pytest.raises(
        UsageError, match=rf"^in.csv, row 5 \(line 6\): .*{re.escape(complaint)}.* Nothing was submitted"
    ):
        read(CLEAN.encode() + more)


@pytest.mark.parametrize(
    "footer",
    [
        "Total,,3",
        "Grand Total:,3,$1.50",
        "Total: 3 tickets",
        "TOTAL,3 tickets,3",
        "All tickets,,3",
        "\nstatus,count,share\nopen,1,2",
        ",,1234.5",
        "\nGenerated by,Ann",
        "(3 rows)",
        "Confidential. Do not share.,,\nCopyright Acme,,",
    ],
)
@pytest.mark.parametrize("key", ["id", None])
def test_a_total_or_a_footer_is_never_run_or_dropped_unasked(footer, key):
    with pytest.raises(UsageError, match=r"row [56] .*--last-row 4\b"):
        read(f"{CLEAN}{footer}\n", key=key)
    assert read(f'{CLEAN}{footer}\n"', key=key, last_row=4) == read(CLEAN, key=key)


@pytest.mark.parametrize(
    "table",
    [
        "Summary,Issue key\nCrash,PRJ-1\nTotal,PRJ-2\nAverage 3 s wait,PRJ-3\nTotal: wrong in the cart,PRJ-4\n",
        "name,country\nShell,UK\nTotal,France\n",
        "id,subject,day\n1,Late,2024-01-02\n2,Total,2024-01-03\n",
        "question\nWhat is 2+2?\nSum 1 to 100\n",
        "url\nhttps://example.org/1\nhttps://example.org/2\nhttps://example.org/about\n",
        "sku,name\nA1,Chair\nA2,Desk\nGIFT,Gift card\n",
        "id,subject,body,notes\n1,a,b,c\n2,d,e,f\n\n3,g,,\n",
        "company,site,notes\nAcme,a.example,big\nBank of Mars,b.example,small\nStark and Sons,,\n",
    ],
)
def test_an_item_is_not_taken_for_a_total_or_a_footer(table):
    header, *rows = filter(None, table.splitlines())
    items = read(table, f"{{{header.split(',')[0]}}}", None)
    assert [prompt for _, prompt in items] == [row.split(",")[0] for row in rows]


@pytest.mark.parametrize("footer", ["Total,3,", "\nOpen cases,,", "Exported by Ann on Monday,,", ",3,"])
def test_a_footer_is_noticed_below_items_that_have_no_id(footer):
    with pytest.raises(UsageError, match="--last-row 3 to end before it"):
        read(f"name,usd,city\nAnn Lee,1,Paris\nBo,2,Rome\n{footer}\n", "Look.", None)


def test_the_advice_for_a_subtotal_loses_no_item_below_it():
    table = "region,usd\nNorth,1\nSouth,2\nSubtotal,3\nEast,4\nWest,5\n"
    with pytest.raises(UsageError, match=r"row 4: It looks like a total") as refused:
        read(table, "{region}", None)
    assert re.findall(r"--last-row (\d+)", str(refused.value)) == ["6"]


def test_a_row_that_only_looks_like_a_total_can_be_run():
    assert read(CLEAN + "Total,,3\n", last_row=5, told=(told := []))[-1] == ("Total", ": 3")
    assert told == ["Run as an item, though it looks like a total: row 5."]
    assert read(CLEAN + "4,,\n")[-1] == ("4", ": ")
    assert len(read("subject,usd\nTotal loss of a car,3\nLate,1\n", "{subject}", None)) == 2
    assert len(read("prompt,notes\nOne thing,a\nAnother thing,\n", None, None)) == 2


@pytest.mark.parametrize(
    ("table", "header_row"),
    [
        ("Report,Tickets\nid,body\n1,It broke.\n2,Late.\n", 2),
        ("Report,Tickets\nBy,Ann\n\nid,subject,body\n1,a,b\n2,c,d\n", 4),
        ("Exported,2024-01-02\nid,body\n1,a\n2,b\n", 2),
        ("Customer,,Ticket,\nname,city,subject,body\nAnn,Paris,Late,It is late now.\nBo,Rome,Lost,It is lost.\n", 2),
        ("Tickets\nquestion\nWhere is it?\nIs it here?\n", 2),
        ("id,2023,2024\na,1,2\nb,3,4\n", 1),
    ],
)
def test_an_unclear_header_is_asked_for(table, header_row):
    with pytest.raises(UsageError, match="--header-row N"):
        read(table, "Look.", None)
    assert len(read(table, "Look.", None, header_row=header_row)) == 2


@pytest.mark.parametrize(
    "table",
    [
        "1,Late\n2,Lost\n",
        "T-1,Late\nT-2,Lost\n",
        "Ann,open\nBo,open\n",
        "Ann,Paris\nBo,Rome\n",
        "Ann,none\nBo,3\nCy,4\n",
        "T-1,N/A,Paris\nT-2,3,Oslo\nT-3,2,Rome\n",
        "Ann,-\nBo,3\n",
        "Ann,Paris\nBo,Rome\nCy,Kansas City\nDi,Lima\n",
        "Ann,Late\nBo,It is lost.\nCy,Broken\n",
        "ann@example.org,Late\nbo@example.org,Lost\n",
        "Where is my order?\nDo you ship to Chile?\n",
        "apples\npears\nplums\n",
    ],
)
def test_a_first_item_is_not_taken_for_a_header(table):
    with pytest.raises(UsageError, match="If there is no header, add a first row of names"):
        read(table, "Look.", None)


@pytest.mark.parametrize(
    ("table", "first"),
    [
        (",text\n0,Late\n1,Lost\n", {"column A": "0", "text": "Late"}),
        (
            "Time,How did we do?\n1/2/2024 9:30,Well\n1/3/2024 9:30,Ill\n",
            {"Time": "1/2/2024 9:30", "How did we do?": "Well"},
        ),
    ],
)
def test_the_header_of_a_data_frame_or_a_form_is_not_passed_over(table, first):
    items = read(table, None, None, whole=True)
    assert len(items) == 2 and json.loads(items[0][1]) == first


def test_a_data_frames_index_is_no_part_of_a_key():
    before, after = (read(table, "{text}", None) for table in (",text\n0,Late\n", ",text\n0,Lost\n1,Late\n"))
    assert before == after[1:]


def test_a_title_that_is_a_columns_name_is_not_taken_for_the_header():
    with pytest.raises(UsageError, match=r"could be row 1 \(Ticket\) or row 2 \(id, ticket\)"):
        read("Ticket\nid,ticket\n1,Late\n", "Do {ticket}", None)


def test_a_second_row_of_headings_is_not_run_unasked():
    table = "body,price\n,EUR\na,1\nb,2\nc,3\n"
    for template in ("{body}", "Look."):
        with pytest.raises(UsageError, match=r"row 2: .*more of the header \(EUR\).*--header-row 1"):
            read(table, template, None)
    assert len(read(table, "{body} {price}", None, header_row=1)) == 4


def test_a_table_in_a_cell_is_only_text():
    pasted = "See:\nid;subject;body;more\n1;a;b;c\n2;a;b;c"
    assert read(f'id,subject,body\n1,a,"{pasted}"\n', "{body}") == [("1", pasted)]


def test_a_repeated_name_is_refused_where_it_is_named():
    table = "id,Label,label ,body\n1,a,b,Hi\n"
    with pytest.raises(UsageError, match="row 1: Columns B and C are both named 'Label'"):
        read(table, "{label}")
    assert read(table, "{body}") == [("1", "Hi")]
    whole = [json.loads(prompt) for _, prompt in read(table + "2,,c,Ho\n", None, whole=True)]
    assert whole == [{"id": "1", "Label": ["a", "b"], "body": "Hi"}, {"id": "2", "Label": ["c"], "body": "Ho"}]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ("", "has no items"),
        ("id,subject,body\n", "no items below it"),
        ("Tickets\nid;topic;body\n1;a;b\n", "row 2: It has no column 'subject' (it has: id, topic, body)"),
        (",a,b\n0,1,2\n", "row 1: It has no column 'subject' (it has: a, b)"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old .xls workbook"),
        ("<html><table>", "not CSV, TSV, xlsx or JSON Lines"),
        (b"\x1f\x8b\x08", "gunzip"),
        (CLEAN.encode("utf-16")[:-1], "not UTF-8"),
        pytest.param("id,subject,body\n" + "," * 20_000, "more than 16,384 columns", id="wide"),
    ],
)
def test_a_file_that_cant_be_read_says_why(data, complaint):
    with pytest.raises(UsageError, match=re.escape(complaint)):
        read(data)


def test_two_separators_that_fit_are_asked_about():
    with pytest.raises(UsageError, match="sep=;"):
        read("a,b;c\n1,2;3\n", "Look.", None)
    assert read("sep=;\na,b;c\n1,2;3\n", "Look.", None)[0][1] == 'Look.\n\n{"a,b": "1,2", "c": "3"}'


def test_a_large_cell_is_whole_and_an_endless_one_is_refused():
    body = "x, y\n" * 100_000 + "end"
    assert read(f'id;subject;body\n1;a;"{body}"\n', "{body}") == [("1", body)]
    with pytest.raises(UsageError, match="row 2: It has more than 16,000,000 characters"):
        read('id,subject,body\n1,a,"' + ("x" * 999 + "\n") * 16_001)


@pytest.mark.slow
def test_only_keys_stay_in_memory(tmp_path):
    rows = [["id", "prompt"], *([number, f"{number}" + "x y " * 5_000] for number in range(700))]
    (tmp_path / "in.csv").write_text("\n".join(f"{key},{prompt}" for key, prompt in rows))
    (tmp_path / "in.xlsx").write_bytes(workbook(rows))
    read(SAVED["xlsx"])  # Imports are not counted.
    for path in tmp_path.glob("in.*"):
        with path.open("rb") as file:
            items = read_items(file, path.name, Reading(None, "id"), Area(), print)
            tracemalloc.start()
            count = sum(1 for _ in items)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert count == 700 and peak < 9_000_000
