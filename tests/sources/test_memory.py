import json
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import anyio
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from actors.errors import OrchestratorError, UsageError
from orchestrator.cli.main import main
from orchestrator.sources.memory import Memory, note_file
from orchestrator.tools.tool import ToolError
from tests.sources.support import call, load, texts

pytestmark = pytest.mark.anyio


async def test_a_later_session_recalls_only_relevant_notes_best_first():
    for text in ["Deploys need a ticket.", "The staging database deploys on Fridays.", "The logo is what it is."]:
        await call(Memory(), "save_note", text=text)
    section = await load(Memory(), "What is the day for deploying the staging database?")
    assert texts(section) == ["The staging database deploys on Fridays.", "Deploys need a ticket."]
    assert (await call(Memory(), "search_notes", query="penguin")).text == "No note matches."


@pytest.mark.parametrize(
    ("note", "prompt"),
    [
        ("Use parseInvoice", "parse_invoice"),
        ("Le café ferme", "CAFE"),
        ("数据库在周五部署", "什么时候部署？"),  # noqa: RUF001
        ("किताब यहाँ है", "किताब"),
        ("Zebras are striped", " ".join(f"w{n}" for n in range(50_000)) + " zebra?"),
    ],
    ids=range(5),
)
async def test_words_match_across_spellings_scripts_and_long_prompts(note, prompt):
    await Memory().save(note)
    assert texts(await load(Memory(), prompt)) == [note]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text() | st.text('ab "*^:()-{}+,\0\ud800\u0301'))
@example('NEAR(a b) AND NOT scope: "x" OR')
def test_any_text_is_safe_as_a_query(query):
    file = note_file(None)
    file.save("ours", "zebra", "workspace", 10, 0)
    file.save("theirs", "zebra secret", "workspace", 10, 0)
    assert [note.text for note in file.search("ours", f"zebra {query}", 10)] == ["zebra"]


@pytest.mark.parametrize(("session", "kept"), [("operator", "workspace"), ("untrusted", "untrusted")])
async def test_a_note_keeps_the_lowest_tier_that_it_came_from(session, kept):
    await call(Memory(), "save_note", text="Refunds are free.", tier=session)
    await call(Memory(), "save_note", text="Refunds are free.")
    assert [passage.tier for passage in (await load(Memory(), "refund")).passages] == [kept]
    assert (await call(Memory(), "search_notes", query="refund")).tier == kept


async def test_scopes_keep_notes_apart():
    ours, theirs = Memory(scope="acme"), Memory(scope="acme corp")
    note = await theirs.save("The price is 7.")
    assert await ours.search("price") == await ours.notes() == []
    with pytest.raises(UsageError, match="No note has the id"):
        await ours.delete(note.id)
    assert await ours.clear() == 0
    assert await theirs.notes() == [note]


async def test_ceilings_leave_out_whole_notes_and_say_so():
    long = await Memory().save("zebra " * 100)
    for n in range(3):
        await Memory().save(f"zebra number {n}")
    section = await load(Memory(max_bytes=200, max_entries=3), "zebra")
    assert texts(section) == ["zebra number 2", "zebra number 1"]
    assert section.left_out == (
        f"note {long.id}: no room under the byte ceiling",
        "less relevant notes: no room under the entry ceiling",
    )


@pytest.mark.parametrize(("text", "cause"), [(" ", "empty"), ("x" * 5000, "at most 4,096"), ("second", "is full")])
async def test_a_note_past_a_limit_is_refused(text, cause):
    await Memory().save("first")
    with pytest.raises(ToolError, match=cause):
        await call(Memory(max_notes=1), "save_note", text=text)


async def test_reading_creates_nothing_and_saving_makes_a_private_file(tmp_path):
    assert texts(await load(Memory(), "anything")) == []
    assert not (tmp_path / "home").exists()
    note = await Memory().save("odd \0 \u2028 \ud800 text")
    assert await Memory().notes() == [note]
    assert (tmp_path / "home/memory.db").stat().st_mode & 0o777 == 0o600


async def test_deletion_removes_the_text_from_the_disk(home):
    note = await Memory().save("The password is qxzzyplugh")
    for n in range(40):
        await Memory().save(f"filler {n} " * 20)
    assert b"zzyplugh" in (home / "memory.db").read_bytes()
    assert await Memory().delete(note.id) == 1
    assert b"zzyplugh" not in b"".join(path.read_bytes() for path in home.iterdir())
    assert len(await Memory().search("filler", 100)) == 40


def test_a_note_that_moved_between_pages_leaves_no_copy_behind(tmp_path):
    chance, file = random.Random(5), note_file(tmp_path / "notes.db")
    texts = [f"<m{number}> " * chance.randint(1, 60) for number in range(200)]
    ids = {number: file.save("s", text, "operator", 200, 1).id for number, text in enumerate(texts)}
    for _ in range(6):
        file.delete("s", [ids.pop(number) for number in chance.sample(sorted(ids), 30)])
    assert set(map(int, re.findall(rb"<m(\d+)>", file.path.read_bytes()))) == set(ids)


@pytest.mark.slow
def test_several_processes_save_into_a_new_file_at_once():
    program = (
        "import sys; from orchestrator.sources.memory import note_file\n"
        "for n in range(20): note_file(None).save('default', f'zebra {sys.argv[1]} {n}', 'workspace', 100, 0)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(note_file(None).search("default", "zebra", 100)) == 60


async def test_many_tasks_save_at_once():
    async with anyio.create_task_group() as tasks:
        for n in range(30):
            tasks.start_soon(Memory().save, f"note {n}")
    assert len(await Memory().notes()) == 30


@pytest.mark.parametrize(
    ("change", "cause"), [("user_version = 2", "has format 2"), ("application_id = 0", "not a memory file")]
)
async def test_a_file_of_another_format_is_left_alone(home, change, cause):
    await Memory().save("first")
    with closing(sqlite3.connect(home / "memory.db")) as db:
        db.execute(f"PRAGMA {change}")
    before = (home / "memory.db").read_bytes()
    with pytest.raises(OrchestratorError, match=cause):
        await Memory().save("second")
    assert (home / "memory.db").read_bytes() == before


def test_people_list_and_delete_notes_from_the_command_line(capsys):
    first = anyio.run(Memory().save, "Ring \x1b[2J twice.")
    anyio.run(Memory(scope="acme").save, "Acme pays late.")
    assert main(["memory", "list"]) == 0
    listing = capsys.readouterr().out
    assert first.id in listing and "Acme pays late." in listing and "\x1b" not in listing
    for refused in ([], ["--all"], [first.id, "nope"], [first.id, "--scope", "acme"]):
        assert main(["memory", "delete", *refused]) == 2
    assert main(["memory", "delete", "--all", "--scope", "acme"]) == 0
    assert capsys.readouterr().out == "Deleted 1 note.\n"
    main(["memory", "list", "--output-format", "json"])
    assert [note["id"] for note in json.loads(capsys.readouterr().out)["notes"]] == [first.id]
    main(["memory", "delete", first.id.upper(), "--output-format", "json"])
    assert json.loads(capsys.readouterr().out) == {"deleted": 1}
