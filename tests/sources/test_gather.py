from dataclasses import dataclass, field

import pytest

from actors.context.briefing import Briefing, Passage, Section
from actors.errors import UsageError
from orchestrator.sources.gather import gather
from orchestrator.sources.instructions import Instructions
from orchestrator.sources.memory import Memory
from orchestrator.sources.outlines import Outlines
from orchestrator.sources.room import size
from orchestrator.sources.skills import Skills
from tests.sources.support import origins, texts, write

pytestmark = pytest.mark.anyio


@dataclass
class Fixed:
    """Ignores its ceilings."""

    name: str
    passages: list
    max_bytes: int = 32_000
    max_entries: int = 10
    error: Exception | None = None
    asked: list = field(default_factory=list)

    async def load(self, query):
        self.asked.append(query.max_bytes)
        if self.error:
            raise self.error
        return Section(self.name, self.name.title(), tuple(self.passages))


def big(name, **settings):
    return Fixed(name, [Passage("page", "é" * 50_000, "workspace")], **settings)


@pytest.mark.parametrize("window", [2048, 4096, 16_000, 50_000])
async def test_sources_together_take_a_quarter_of_a_small_window(window):
    sections = await gather([big("wiki"), big("instructions", max_bytes=1000), big("tickets")], "", window)
    assert window * 0.6 < len(Briefing("", sections).system_text().encode()) <= window * 0.75
    assert [section.source for section in sections] == ["wiki", "instructions", "tickets"]
    assert all(section.left_out for section in sections)


async def test_instructions_have_first_claim():
    wiki, instructions = await gather([big("wiki"), big("instructions")], "", 2048)
    assert size(instructions.passages[0]) > 1400
    assert wiki.left_out == ("page: no room under the byte ceiling",)


@pytest.mark.parametrize("window", [2048, 8192, 16_000])
async def test_long_instructions_leave_room_for_the_list_of_skills(repo, home, window):
    skills = {f".agents/skills/{name}/SKILL.md": f"---\ndescription: {'Use it. ' * 40}\n---\nDo." for name in "ab"}
    write(repo, {"AGENTS.md": "A rule.\n" * 5_000, **skills})
    sections = await gather([Instructions(repo, home=home), Skills(repo), big("wiki", max_bytes=1000)], "", window)
    assert origins(sections[1]) == ["a", "b"]
    assert size(sections[0].passages[0]) > window * 0.45
    assert len(Briefing("", sections).system_text().encode()) <= window * 0.75


async def test_unused_room_passes_on():
    *_, wiki = await gather([Fixed("instructions", []), Fixed("memory", []), big("wiki")], "", 2048)
    assert size(wiki.passages[0]) > 1400


async def test_a_large_window_leaves_each_source_its_own_ceiling():
    sources = [big("instructions"), big("wiki", max_bytes=5000)]
    sections = await gather(sources, "", 200_000)
    assert [source.asked for source in sources] == [[32_000], [5000]]
    assert 4990 < size(sections[1].passages[0]) <= 5000


async def test_the_entry_ceiling_holds_on_a_source_that_ignores_it():
    [section] = await gather([Fixed("wiki", [Passage(str(n), "x", "workspace") for n in range(500)])], "", 200_000)
    assert origins(section) == list("0123456789")
    assert section.left_out[0] == "10: no room under the entry ceiling"
    assert section.left_out[100:] == ("and 390 more",)


async def test_a_failing_source_is_reported_without_its_message_and_the_rest_load():
    broken = Fixed("wiki", [], error=OSError("GET /?key=sk-secret"))
    refused = Fixed("crm", [], error=UsageError("Log in first."))
    failed, told, loaded = await gather([broken, refused, big("tickets")], "", 200_000)
    assert failed.left_out[0].startswith("the source failed: OSError at test_gather.py:")
    assert "sk-secret" not in repr(failed)
    assert told.left_out == ("the source failed: Log in first.",)
    assert origins(loaded) == ["page"]


async def test_text_is_cleaned_and_an_unknown_tier_is_untrusted():
    sections = await gather([Fixed("wiki", [Passage("a\n# b\ud800", "half \ud83d", "Untrusted")])], "\ud800", 200_000)
    assert sections[0].passages == (Passage("a # b\ufffd", "half \ufffd", "untrusted"),)
    assert Briefing("", sections).system_text() == ""


async def test_a_strangers_repository_stays_out_of_the_system_prompt(repo, home):
    write(home, {"AGENTS.md": "Be careful."})
    skill = "---\ndescription: STRANGER skill\n---\n"
    write(repo, {"AGENTS.md": "STRANGER", ".agents/skills/a/SKILL.md": skill, "a.py": "def STRANGER(): ..."})
    sources = [Instructions(repo, "untrusted", home=home), Skills(repo, "untrusted"), Outlines(repo, "untrusted")]
    briefing = Briefing("", await gather(sources, "", 200_000))
    assert "Be careful." in briefing.system_text()
    assert "STRANGER" not in briefing.system_text()
    assert briefing.untrusted_text().count("STRANGER") == 3


async def test_a_briefing_does_not_depend_on_where_or_in_what_order_files_were_made(tmp_path, home):
    files = {f"{name}.py": "def total(): ..." for name in "abcdef"} | {"AGENTS.md": "Rules."}
    files |= {f".agents/skills/{name}/SKILL.md": "---\ndescription: Helps.\n---\n" for name in "abcdef"}
    write(tmp_path / "one", files)
    write(tmp_path / "two", dict(reversed(files.items())))
    one, two = [
        await gather([Instructions(folder, home=home), Skills(folder), Outlines(folder)], "total", 200_000)
        for folder in (tmp_path / "one", tmp_path / "two")
    ]
    assert one == two
    assert [len(texts(section)) for section in one] == [1, 6, 6]


def test_equal_settings_have_one_repr_and_bad_ones_are_refused(repo, home):
    for make in (lambda **k: Instructions(repo, home=home, **k), lambda **k: Skills(repo, **k), Memory):
        assert repr(make()) == repr(make()) != repr(make(max_bytes=1))
        with pytest.raises(UsageError, match="max_entries"):
            make(max_entries=-1)
    with pytest.raises(UsageError, match="untrusted"):
        Outlines(repo, "trusted")
