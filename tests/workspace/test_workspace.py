import os
import re
from contextlib import nullcontext

import anyio
import pytest

from actors.errors import UsageError
from orchestrator.tools.tool import ToolError
from orchestrator.workspace.workspace import Workspace, WorkspaceLimits
from tests.parts import program_path
from tests.tools.calling import by_name, call, context, text

pytestmark = pytest.mark.anyio


def test_changes_are_off_until_allowed(folder, tmp_path):
    tools = Workspace(str(folder), trust="untrusted").tools(tmp_path / "home")
    assert list(by_name(tools)) == ["read", "list", "search"]
    assert all(each.idempotent and each.trust == "untrusted" for each in tools)
    assert Workspace(folder, "Shell, edit").allow == ("edit", "shell")


def test_changes_need_approval_after_untrusted_text(tools):
    program_path("bwrap")
    for tier, expected in (("workspace", []), ("untrusted", ["write", "edit", "shell"])):
        assert [name for name, each in tools.items() if each.needs_approval(context(tier=tier), {})] == expected


def test_sources_take_the_trust_and_the_ceilings(folder, tmp_path):
    limits = WorkspaceLimits(source_bytes={"outlines": 100}, source_entries={"skills": 2})
    instructions, skills, outlines = Workspace(folder, trust="untrusted", limits=limits).sources(tmp_path / "home")
    assert (instructions.trust, skills.max_entries, outlines.max_bytes) == ("untrusted", 2, 100)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: Workspace(folder / "a.txt"), "not a folder"),
        (lambda folder: Workspace(""), "not a folder"),
        (lambda folder: Workspace(folder, ["bash"]), "Choose among"),
        (lambda folder: Workspace(folder, trust="yes"), "trust must be"),
        (lambda folder: Workspace(folder).tools(folder.parent), "inside the orchestrator's home"),
        (lambda folder: WorkspaceLimits(shell_seconds=float("nan")), "above 0"),
        (lambda folder: WorkspaceLimits(source_bytes={"outline": 1}), "no source"),
    ],
)
def test_bad_setting_names_the_cause(folder, make, cause):
    with pytest.raises(UsageError, match=cause):
        make(folder)


@pytest.mark.parametrize(
    "path",
    ["../outside", "up/outside", "alias", ".env", "deep/tls.key", "data/home/notes", "data/runs.db-wal", "pipe", "a\0"],
)
async def test_no_file_tool_reaches_what_is_off_limits(folder, tools, path):
    (folder / "up").symlink_to(folder.parent)
    (folder / "alias").symlink_to(".env")
    os.mkfifo(folder / "pipe")
    calls = {"read": {}, "search": {"pattern": "."}, "write": {"content": "x"}, "edit": {"old": "S", "new": "x"}}
    for name, arguments in calls.items():
        with pytest.raises(ToolError):
            await call(tools[name], path=path, **arguments)
    assert await text(tools["list"]) == "a.txt"
    assert await text(tools["search"], pattern="SECRET") == "No matches."


async def test_secrets_can_be_shown_but_never_the_home(open_tools):
    assert await text(open_tools(hide_secrets=False)["list"]) == ".env\na.txt\ndeep/tls.key"


@pytest.mark.parametrize("path", [".git/hooks/pre-commit", "sub/.GIT/x", "dangling"])
async def test_write_stays_out_of_git_and_does_not_follow_a_link_out(folder, tools, path):
    (folder / "dangling").symlink_to(folder.parent / "new")
    with pytest.raises(ToolError, match=r"inside \.git|outside the workspace"):
        await call(tools["write"], path=path, content="x")


async def test_read_numbers_lines_however_the_file_was_saved(folder, tools):
    (folder / "b.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    (folder / "link").symlink_to("a.txt")
    for path in ("a.txt", "b.txt", "link", str(folder / "a.txt")):
        assert await text(tools["read"], path=path) == "1\tone\n2\ttwo"
        assert (await text(tools["search"], path=path, pattern="^one$")).endswith(".txt:1:one")


async def test_unreadable_file_is_explained(folder, open_tools):
    tools = open_tools(limits=WorkspaceLimits(max_file_bytes=10))
    (folder / "binary").write_bytes(b"one\0")
    (folder / "large").write_text("one" * 4)
    for path, cause in {"binary": "binary", "large": "limit", "deep": "folder", "gone": "No such"}.items():
        with pytest.raises(ToolError, match=cause):
            await call(tools["read"], path=path)
    assert await text(tools["search"], pattern="one") == "a.txt:1:one\n[Too large or unreadable: 1 files.]"


async def pages(tool, **arguments):
    rows, position = [], {}
    while True:
        page = await text(tool, context(max_result_bytes=500), **arguments, **position)
        assert len(page.encode()) <= 500
        *body, last = page.split("\n")
        if "Go on with" not in last:
            return [*rows, *body, last]
        rows += body
        position = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", last)}


async def test_pages_fit_the_result_and_lose_nothing(folder, tools):
    lines = [f"é{number}" for number in range(200)] + ["é" * 900, "last"]
    (folder / "long").write_text("\n".join(lines))
    seen = {}
    for row in await pages(tools["read"], path="long"):
        number, part = row.split("\t")
        seen[number] = seen.get(number, "") + part
    assert list(seen.values()) == lines
    assert await pages(tools["search"], pattern=r"é\d") == [f"long:{n + 1}:é{n}" for n in range(200)]
    names = [f"file{number:03}.py" for number in range(100)]
    for name in names:
        (folder / name).touch()
    assert await pages(tools["list"], glob="*.{py,js}") == names


async def test_search_counts_lines_through_a_large_file(folder, tools):
    (folder / "large").write_text("filler\n" * 30_000 + "\n" + "x" * 1000 + "Needle" + "y" * 1000 + "\n")
    assert await text(tools["search"], pattern="^$") == "large:30001:"
    found = await text(tools["search"], pattern="needle", ignore_case=True)
    assert re.fullmatch(r"large:30002:\.\.\.x+Needley+\.\.\.", found)


async def test_search_survives_any_pattern(folder, tools):
    (folder / "b").write_text("a" * 100_000 + "!")
    assert await text(tools["search"], pattern="(a+)+$") == "No matches."
    for pattern in ("(", "(?=a)", "(a{1000}){1000}"):
        with pytest.raises(ToolError, match="Invalid pattern"):
            await call(tools["search"], pattern=pattern)


async def test_incomplete_search_says_so(open_tools):
    tools = open_tools(limits=WorkspaceLimits(search_seconds=1e-9))
    assert "Stopped early" in await text(tools["search"], pattern="one")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"one\ntwo\n", b"1\n2\n"),
        (b"\xef\xbb\xbfone\r\ntwo\r\n", b"\xef\xbb\xbf1\r\n2\r\n"),
        (b"caf\xe9\r\n\n\none\ntwo\r\n", b"caf\xe9\r\n\n\n1\n2\r\n"),
    ],
)
async def test_edit_keeps_the_rest_of_the_file_and_its_mode(folder, tools, before, after):
    path = folder / "a.txt"
    path.write_bytes(before)
    path.chmod(0o751)
    await call(tools["edit"], path="a.txt", old="one\ntwo", new="1\n2")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (after, 0o751)


async def test_edit_needs_one_match_unless_told(folder, tools):
    for old, cause in {"o": "more than once", "six": "not in", "": "empty"}.items():
        with pytest.raises(ToolError, match=cause):
            await call(tools["edit"], path="a.txt", old=old, new="0")
    await call(tools["edit"], path="a.txt", old="o", new="0", replace_all=True)
    assert (folder / "a.txt").read_text() == "0ne\ntw0\n"


async def test_parallel_edits_of_one_file_all_land(folder, tools):
    await call(tools["write"], path="new/deep/b", content="".join(f"<{n}>" for n in range(20)))
    async with anyio.create_task_group() as tasks:
        for n in range(20):
            tasks.start_soon(lambda n=n: call(tools["edit"], path="new/deep/b", old=f"<{n}>", new="."))
    assert (folder / "new/deep/b").read_text() == "." * 20


async def test_write_keeps_line_endings_and_a_failed_one_changes_nothing(folder, tools, monkeypatch):
    (folder / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\n")
    await call(tools["write"], path="a.txt", content="two\n")
    before = sorted(folder.iterdir())

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ToolError, match="No space"):
        await call(tools["write"], path="a.txt", content="three")
    assert ((folder / "a.txt").read_bytes(), sorted(folder.iterdir())) == (b"\xef\xbb\xbftwo\r\n", before)


@pytest.mark.parametrize(
    ("content", "old", "new"),
    [
        ("café, vu\n".encode("cp1252"), "vu", "déjà vu"),
        ("café, vu\n".encode("cp1252"), "caf\ufffd", "tea"),
        ("表示, vu\n".encode("shift_jis"), "\\", "/"),
        ("日本, vu\n".encode("iso2022_jp"), "F", "G"),
        ("café, vu\n".encode("utf-16"), "v", "w"),
        ("癶日本".encode("utf-16"), "g", "h"),
    ],
)
async def test_a_change_that_would_damage_another_encoding_is_refused(folder, tools, content, old, new):
    (folder / "a.txt").write_bytes(content)
    with pytest.raises(ToolError, match="not UTF-8"):
        await call(tools["edit"], path="a.txt", old=old, new=new)
    with pytest.raises(ToolError, match="not UTF-8"):
        await call(tools["write"], path="a.txt", content=content.decode(errors="replace"))
    assert (folder / "a.txt").read_bytes() == content


async def test_read_says_when_it_shows_less_than_the_file_has(folder, tools):
    (folder / "a.txt").write_bytes(b"caf\xe9")
    (folder / "b.txt").write_text("caf\ufffd")
    assert "not UTF-8" in await text(tools["read"], path="a.txt")
    assert await text(tools["read"], path="b.txt") == "1\tcaf\ufffd"


@pytest.mark.parametrize(
    "first_line", ["# -*- coding: {} -*-", '<?xml version="1.0" encoding="{}"?>', "<meta charset={}>"]
)
async def test_an_ascii_file_that_declares_another_encoding_stays_ascii(folder, tools, first_line):
    (folder / "a.txt").write_text(before := first_line.format("windows-1252") + "\nvu\n")
    with pytest.raises(ToolError, match="windows-1252"):
        await call(tools["edit"], path="a.txt", old="vu", new="déjà vu")
    assert (folder / "a.txt").read_text() == before
    await call(tools["write"], path="a.txt", content=first_line.format("UTF-8") + "\ndéjà vu\n")
    assert "déjà" in (folder / "a.txt").read_text()


@pytest.mark.parametrize(
    ("name", "start", "is_refused"),
    [
        ("a.py", "# coding: latin-1", True),
        ("run", "#!/usr/bin/env ruby\n# encoding: latin-1", True),
        ("a.md", "# Agentic coding: a guide", False),
        ("run", "#!/bin/sh\n# Video encoding: nightly", False),
    ],
)
async def test_only_python_and_ruby_declare_an_encoding_in_a_plain_comment(folder, tools, name, start, is_refused):
    (folder / name).write_text(f"{start}\nvu\n")
    with pytest.raises(ToolError, match="latin-1") if is_refused else nullcontext():
        await call(tools["edit"], path=name, old="vu", new="déjà vu")
    assert ("déjà" in (folder / name).read_text()) != is_refused
