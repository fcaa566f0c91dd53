"""Skills: names and descriptions go in the briefing, and a body loads when the model asks for it."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from actors.context.briefing import Passage, Section
from actors.errors import UsageError
from actors.messages import Tier, clean_text
from actors.ports import SourceQuery
from orchestrator.files.paths import existing_folder
from orchestrator.sources.repository import Repository, Unreadable
from orchestrator.sources.room import Room, beginning, check_ceilings, size
from orchestrator.sources.skill_files import Skill, find_skills, read_whole
from orchestrator.sources.source_files import KnownFolders
from orchestrator.threads import in_source_thread
from orchestrator.tools.function import check_tier, tool
from orchestrator.tools.tool import Tool, ToolContext, ToolOutput

_HEADING = "Skills (when one fits the task, call load_skill with its name first)"
_DESCRIPTION_BYTES = (4096, 512, 256, 128, 64)
_NOTICE_BYTES = 80


@dataclass(frozen=True, slots=True)
class Skills:
    """The source that lists a repository's skills.

    Each `SKILL.md` under `.agents/skills` and `.claude/skills`, from the working folder up to the root.
    """

    name: ClassVar[str] = "skills"

    folder: Path
    trust: Tier = "workspace"
    _: KW_ONLY
    home: Path | None = None
    max_bytes: int = 16 * 1024
    max_entries: int = 128
    known: KnownFolders | None = field(default=None, repr=False, compare=False)  # The orchestrator sets it.

    def __post_init__(self) -> None:
        check_tier(self.trust)
        object.__setattr__(self, "folder", existing_folder(self.folder, "The working folder"))
        check_ceilings(self.name, max_bytes=self.max_bytes, max_entries=self.max_entries)

    async def load(self, query: SourceQuery) -> Section:
        return await in_source_thread(self._list, query)

    def tools(self) -> Sequence[Tool]:
        @tool(idempotent=True, trust=self.trust)
        async def load_skill(ctx: ToolContext, name: str, file: str = "", offset: int = 0) -> ToolOutput:
            """Load a listed skill's instructions or, given `file`, one of the files bundled with it."""
            return await in_source_thread(self._open, name, file, offset, ctx.max_result_bytes)

        return [load_skill]

    def _list(self, query: SourceQuery) -> Section:
        found = find_skills((self.known or KnownFolders()).repository(self.folder, self.home))
        whole = [Passage(clean_text(skill.name), skill.description, self.trust) for skill in found.skills.values()]
        # A model can't ask for a skill that it never saw, so descriptions shrink before any skill goes.
        for limit in _DESCRIPTION_BYTES:
            short = [_shortened(passage, limit) for passage in whole]
            if sum(map(size, short[: query.max_entries])) <= query.max_bytes:
                break
        room = Room(query.max_bytes, query.max_entries)
        passages = []
        for passage in short:
            if room.take_whole(passage):
                passages.append(passage)
            else:
                room.left_out.append(f"{passage.origin}: no room under the {room.tightest} ceiling")
        if shortened := len(set(passages) - set(whole)):
            room.left_out.insert(0, f"descriptions cut to {limit} bytes by the byte ceiling: {shortened}")
        return Section(self.name, _HEADING, tuple(passages), (*found.left_out, *room.left_out))

    def _open(self, name: str, file: str, offset: int, max_bytes: int) -> ToolOutput:
        # Errors quote the repository's text too, so they are results with its tier.
        try:
            repository = (self.known or KnownFolders()).repository(self.folder, self.home)
            skills = find_skills(repository).skills
            if not (skill := skills.get(name.strip().lower())):
                names = ", ".join(skill.name for skill in skills.values()) or "none"
                raise UsageError(f"There is no skill named {name!r}. The skills are: {names}.")
            text = _bundled_file(repository, skill, file) if file else _instructions(repository, skill)
            page = _page(text, offset, max_bytes)
        except Unreadable as reason:
            return ToolOutput(f"{file or name} {reason}.", self.trust, is_error=True)
        except UsageError as error:
            return ToolOutput(str(error), self.trust, is_error=True)
        return ToolOutput(page, self.trust, pinned=not file)


def _shortened(passage: Passage, max_bytes: int) -> Passage:
    if len(passage.text.encode()) <= max_bytes:
        return passage
    return replace(passage, text=beginning(passage.text, max_bytes - 3) + "...")


def _instructions(repository: Repository, skill: Skill) -> str:
    text = f"Skill {skill.name}, in {repository.label(skill.file.parent)}\n\n{skill.body(repository)}"
    if files := skill.bundled_files(repository):
        text += f"\n\nBundled files, which load_skill reads when given `file`, include: {', '.join(files)}"
    return clean_text(text)


def _bundled_file(repository: Repository, skill: Skill, file: str) -> str:
    path = Path(os.path.normpath(skill.file.parent / file))
    if "\0" in file or not path.is_relative_to(skill.file.parent):
        raise Unreadable("is outside the skill's folder")
    return read_whole(repository, path)


def _page(text: str, offset: int, max_bytes: int) -> str:
    if not 0 <= offset <= len(text):
        raise UsageError(f"offset must be from 0 to {len(text)}.")
    rest = text[offset:]
    if len(rest.encode()) <= max_bytes:
        return rest
    page = beginning(rest, max(max_bytes - _NOTICE_BYTES, 4))
    return f"{page}\n[For the rest, call load_skill again with offset={offset + len(page)}.]"
