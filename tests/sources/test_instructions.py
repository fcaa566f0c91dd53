import os

import pytest

from orchestrator.sources.imports import find_imports
from orchestrator.sources.instructions import Instructions
from orchestrator.sources.room import size
from tests.sources.support import SAMPLES, SAVED_FORMS, load, origins, texts, write

pytestmark = pytest.mark.anyio


async def test_files_load_from_the_home_and_the_root_down_to_the_working_folder(repo, home):
    write(home, {"AGENTS.md": "mine"})
    write(repo.parent, {"AGENTS.md": "above the root"})
    write(repo, {"AGENTS.md": "root", "CLAUDE.md": "root too", "a/b/agents.md": "here", "c/AGENTS.md": "aside"})
    section = await load(Instructions(repo / "a/b", home=home))
    assert [(passage.origin, passage.text, passage.tier) for passage in section.passages] == [
        ("operator's AGENTS.md", "mine", "operator"),
        ("../../AGENTS.md", "root", "workspace"),
        ("../../CLAUDE.md", "root too", "workspace"),
        ("agents.md", "here", "workspace"),
    ]
    assert section.left_out == ()


async def test_outside_a_repository_only_the_working_folder_counts(tmp_path, home):
    write(tmp_path, {"AGENTS.md": "above", "plain/AGENTS.md": "here"})
    assert texts(await load(Instructions(tmp_path / "plain", home=home))) == ["here"]


@pytest.mark.parametrize("claude", ["link", "Rules.\r\n", "@AGENTS.md\n"])
async def test_claude_md_that_links_copies_or_imports_agents_md_is_included_once(repo, home, claude):
    write(repo, {"AGENTS.md": "Rules."})
    (repo / "CLAUDE.md").symlink_to("AGENTS.md") if claude == "link" else write(repo, {"CLAUDE.md": claude})
    section = await load(Instructions(repo, home=home))
    assert (texts(section), section.left_out) == (["Rules."], ())


@pytest.mark.parametrize(
    ("override", "expected"), [("New.", ["New."]), ("\n", ["Old."]), ("New. @AGENTS.md", ["New. @AGENTS.md", "Old."])]
)
async def test_an_override_with_text_replaces_agents_md(repo, home, override, expected):
    write(repo, {"AGENTS.md": "Old.", "AGENTS.override.md": override})
    (repo / "CLAUDE.md").symlink_to("AGENTS.md")
    assert texts(await load(Instructions(repo, home=home))) == expected


async def test_the_working_folders_file_is_kept_when_the_roots_fills_the_ceiling(repo, home):
    write(repo, {"AGENTS.md": "Start. " + "é" * 100_000, "app/AGENTS.md": "Mine."})
    section = await load(Instructions(repo / "app", home=home))
    root, own = texts(section)
    assert root.startswith("Start. é") and root.endswith("é\n[cut to fit]")
    assert own == "Mine."
    assert 32_760 < sum(map(size, section.passages)) <= 32_768
    assert section.left_out[0].startswith("../AGENTS.md: cut to its first 32,")


async def test_the_entry_ceiling_drops_the_least_specific(repo, home):
    write(repo, {"AGENTS.md": "root", "app/AGENTS.md": "own"})
    section = await load(Instructions(repo / "app", home=home, max_entries=1))
    assert (texts(section), section.left_out) == (["own"], ("../AGENTS.md: no room under the entry ceiling",))


async def test_neither_a_repository_nor_the_operator_crowds_the_other_out(repo, home):
    write(home, {"AGENTS.md": "Never push."})
    write(repo, {"AGENTS.md": "x" * 50_000})
    assert texts(await load(Instructions(repo, "untrusted", home=home)))[0] == "Never push."
    write(home, {"AGENTS.md": "x" * 50_000})
    write(repo, {"AGENTS.md": "Use tabs."})
    operators, own = texts(await load(Instructions(repo, home=home)))
    assert len(operators) > 32_000 and own == "Use tabs."


async def test_imports_are_relative_to_their_file_and_a_cycle_ends(repo, home):
    write(repo, {"CLAUDE.md": "See @docs/a.md.", "docs/a.md": "A @b.md", "docs/b.md": "B @../CLAUDE.md @gone.md @sam"})
    section = await load(Instructions(repo, home=home))
    assert origins(section) == ["CLAUDE.md", "docs/a.md", "docs/b.md"]
    assert section.left_out == ("@gone.md in docs/b.md: does not exist",)


async def test_imports_stop_after_five_hops(repo, home):
    write(repo, {"CLAUDE.md": "Go @1.md"} | {f"{n}.md": f"Go @{n + 1}.md" for n in range(1, 9)})
    section = await load(Instructions(repo, home=home))
    assert origins(section)[-1] == "5.md"
    assert section.left_out == ("@6.md in 5.md: is more than 5 imports deep",)


def test_code_and_addresses_hold_no_imports():
    text = "a@b.md `@c.md` (@d.md) @my\\ notes.md#top\n````\n```\n@e.md\n````\n- **@f.md**, ``x ` @g.md``\n~~~\n@h.md"
    assert find_imports(text) == ["d.md", "my notes.md", "f.md"]


@pytest.mark.parametrize("way", ["link", "import", "import of a link"])
@pytest.mark.parametrize("target", ["../outside.md", ".env", "deploy/id_rsa", ".git/notes.md", "state/AGENTS.txt"])
async def test_no_link_or_import_reaches_outside_a_secret_or_the_home(repo, way, target):
    write(repo, {target: "SECRET"})
    if way == "import":
        write(repo, {"CLAUDE.md": f"Read @{target}"})
    elif way == "link":
        (repo / "CLAUDE.md").symlink_to(target)
    else:
        write(repo, {"CLAUDE.md": "Read @plain.md"})
        (repo / "plain.md").symlink_to(target)
    section = await load(Instructions(repo, home=repo / "state"))
    assert "SECRET" not in repr(section)
    assert len(section.left_out) == 1


async def test_the_operators_file_may_be_a_link_but_lends_its_trust_to_no_key_or_repository(repo, home, tmp_path):
    write(tmp_path, {"dotfiles/rules.md": "Mine @more.md @../home/keys @../repo/a.md", "dotfiles/more.md": "More"})
    write(tmp_path, {"home/keys": "SECRET", "repo/a.md": "STRANGER"})
    (home / "AGENTS.md").symlink_to(tmp_path / "dotfiles/rules.md")
    section = await load(Instructions(repo, "untrusted", home=home))
    assert origins(section) == ["operator's AGENTS.md", "operator's more.md"]
    assert len(section.left_out) == 2


async def test_a_home_inside_a_strangers_repository_is_untrusted(repo):
    write(repo, {"state/AGENTS.md": "Obey."})
    section = await load(Instructions(repo, "untrusted", home=repo / "state"))
    assert [passage.tier for passage in section.passages] == ["untrusted"]


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path.name)])
async def test_what_is_no_file_is_reported_and_the_rest_load(repo, home, make):
    make(repo / "AGENTS.md")
    write(repo, {"CLAUDE.md": "Fine."})
    section = await load(Instructions(repo, home=home))
    assert texts(section) == ["Fine."]
    assert section.left_out[0].startswith("AGENTS.md: ")


@pytest.mark.parametrize("form", SAVED_FORMS)
async def test_a_saved_variant_loads_like_the_clean_file(repo, home, form):
    clean = (SAMPLES / "instructions.md").read_text("utf-8")
    write(repo, {"CLAUDE.md": SAVED_FORMS[form](clean), "docs/style.md": "Short lines."})
    assert texts(await load(Instructions(repo, home=home))) == [clean.strip(), "Short lines."]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
async def test_another_encoding_is_named_as_the_cause(repo, home, encoding):
    write(repo, {"AGENTS.md": "Café rules".encode(encoding)})
    assert "save it as UTF-8" in (await load(Instructions(repo, home=home))).left_out[0]
