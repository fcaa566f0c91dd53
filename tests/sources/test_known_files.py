"""What an orchestrator remembers of a workspace saves work, and never changes what a session is told."""

import os
import random
from types import SimpleNamespace

import anyio
import pytest

from orchestrator import Agent, Workspace
from orchestrator.files import secret_links
from orchestrator.sources import ranking, source_files
from orchestrator.sources.outlines import Outlines
from orchestrator.sources.source_files import KnownFolders
from orchestrator.testing import offline
from tests.sources.support import load, origins, texts, write

pytestmark = pytest.mark.anyio

FILES = {"pay.py": "def charge(): ...\n", "lib/tax.py": "def levy(): ...\n"}


@pytest.fixture
def settled(monkeypatch):
    """As if the files were old enough for their times to be believed."""
    monkeypatch.setattr(source_files, "SETTLING_NS", -(10**10))


@pytest.fixture
def work(monkeypatch):
    done = []

    def note(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: done.append(name) or real(*given))

    note(source_files, "read_text")
    note(ranking, "find_definitions")
    return done


async def test_later_sessions_read_and_parse_nothing_but_another_orchestrator_does(repo, settled, work):
    write(repo, FILES)

    async def session(orch, prompt):
        await (await orch.start(Agent("anthropic:claude-sonnet-4-5", workspace=Workspace(repo)))).run(prompt)
        assert "def levy()" in orch.provider.requests[-1].system

    async with offline("Done.") as orch, offline("Done.") as other:
        async with anyio.create_task_group() as tasks:
            for prompt in ("charge", "levy", "tax"):
                tasks.start_soon(session, orch, prompt)
        await session(orch, "pay")
        assert sorted(work) == ["find_definitions"] * 2 + ["read_text"] * 2
        await session(other, "pay")
        assert len(work) == 8


async def test_an_edit_that_leaves_the_size_and_every_time_as_they_were_is_seen(repo, home, monkeypatch, work):
    write(repo, FILES)
    status, source = os.lstat(repo / "pay.py"), Outlines(repo, home=home, known=KnownFolders())
    monkeypatch.setattr(source_files, "os", SimpleNamespace(lstat=lambda _: status))
    monkeypatch.setattr(source_files, "time", SimpleNamespace(time_ns=lambda: status.st_ctime_ns + 2 * 10**9))
    await load(source)
    write(repo, {"pay.py": "def Charge(): ...\n"})
    assert "1: def Charge()" in texts(await load(source))
    assert work.count("find_definitions") == 3


async def test_an_edit_of_an_old_file_is_seen_though_its_modification_time_is_put_back(repo, home, settled):
    write(repo, FILES)
    status, source = os.lstat(repo / "pay.py"), Outlines(repo, home=home, known=KnownFolders())
    await load(source)
    while os.lstat(repo / "pay.py").st_ctime_ns == status.st_ctime_ns:
        write(repo, {"pay.py": "def refund(): ...\n"})
        os.utime(repo / "pay.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "1: def refund()" in texts(await load(source))


@pytest.mark.parametrize("rules", [".gitignore", "lib/.gitignore", ".git/info/exclude"])
async def test_a_file_that_is_newly_ignored_goes_and_comes_back(repo, home, settled, rules):
    write(repo, FILES)
    source = Outlines(repo / "lib", home=home, known=KnownFolders())
    for pattern, found in (("tap.py", ["tax.py"]), ("tax.py", []), ("#ax.py", ["tax.py"])):
        write(repo, {rules: pattern})
        assert origins(await load(source)) == found


@pytest.mark.parametrize("swapped", ["lib", "lib/tax.py"])
async def test_what_is_swapped_for_a_link_is_not_followed(repo, home, tmp_path, settled, swapped):
    write(repo, FILES)
    source = Outlines(repo, home=home, known=KnownFolders())
    assert origins(await load(source)) == ["pay.py", "lib/tax.py"]
    (repo / swapped).rename(tmp_path / "outside")
    (repo / swapped).symlink_to(tmp_path / "outside")
    assert origins(await load(source)) == ["pay.py"]


async def test_after_any_changes_the_outlines_are_those_of_a_first_session(repo, home):
    chance, known = random.Random(1), KnownFolders()
    names = [f"{folder}{name}" for folder in ("", "a/", "a/b/") for name in ("pay.py", "tax.go", "id_rsa.py", "x.txt")]
    for _ in range(60):
        name, word = chance.choice(names), chance.choice(["pay", "tax", "Tax"])
        contents = [f"def {word}(): ...\n", f"package p\nfunc {word}() {{}}\n", "\0", "x" * 6000]
        match chance.randrange(5):
            case 0:
                (repo / name).unlink(missing_ok=True)
            case 1:
                write(
                    repo, {chance.choice([".gitignore", "a/.gitignore"]): chance.choice(["b/", "*.go", "/pay.py", ""])}
                )
            case _:
                write(repo, {name: chance.choice(contents)})
        limits = {"home": home, "max_files": chance.choice([3, 100])}
        assert await load(Outlines(repo, known=known, **limits), word) == await load(Outlines(repo, **limits), word)


async def test_past_the_bound_the_folder_that_was_used_longest_ago_is_forgotten(tmp_path, home, monkeypatch, work):
    monkeypatch.setattr(source_files, "MAX_BYTES", 600_000)
    known, parsed = KnownFolders(), []
    for name in "abacab":
        write(tmp_path / name, {"pay.py": "def charge(): ...\n"})
        work.clear()
        await load(Outlines(tmp_path / name, home=home, known=known))
        parsed.append("find_definitions" in work)
    assert parsed == [True, True, False, True, False, True]


async def test_each_orchestrator_looks_for_linked_secrets_itself_and_its_agents_share_that(repo, monkeypatch):
    monkeypatch.setattr(secret_links, "_CHEAP_SECONDS", -1)  # As in a large tree, which is searched seldom.
    monkeypatch.setattr(secret_links, "_REUSE_FACTOR", 10**9)
    searched, find = [], vars(secret_links)["_find_linked"]
    monkeypatch.setattr(secret_links, "_find_linked", lambda root: searched.append(root) or find(root))
    write(repo, {"AGENTS.md": "@settings.txt\n", "settings.txt": "hunter2"})

    async def is_told(orch):
        await (await orch.start(Agent("anthropic:claude-sonnet-4-5", workspace=Workspace(repo)))).run("Hi.")
        return "hunter2" in orch.provider.requests[-1].system

    async with offline("Done.") as first, offline("Done.") as second:
        assert await is_told(first)
        (repo / ".env").symlink_to("settings.txt")
        assert [await is_told(second), await is_told(second), len(searched)] == [False, False, 2]
