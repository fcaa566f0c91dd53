"""Instruction files: the operator's own, then the repository's from its root down to the working folder."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar

from actors.context.briefing import Passage, Section
from actors.messages import Tier
from actors.ports import SourceQuery
from orchestrator.files.paths import existing_folder, is_secret
from orchestrator.sources.imports import find_imports, surely_a_file
from orchestrator.sources.repository import Repository, Unreadable, decoding_faults, named, read_text, real_path
from orchestrator.sources.room import Room, check_ceilings, size
from orchestrator.sources.source_files import KnownFolders
from orchestrator.threads import in_source_thread
from orchestrator.tools.function import check_tier

FILE_NAMES = ("AGENTS.override.md", "AGENTS.md", "CLAUDE.md", ".claude")
REPLACED = "replaced by AGENTS.override.md"
_HEADING = "Instructions (the most specific come last)"
_MAX_IMPORT_HOPS = 5
_MAX_IMPORTS = 2_000


@dataclass(frozen=True, slots=True)
class Instructions:
    """The source that reads instruction files.

    `AGENTS.md` (or `AGENTS.override.md` in its place) and `CLAUDE.md`, with their `@file` imports. The repository's
    have the tier `trust`. Those in `home` are the operator's.
    """

    name: ClassVar[str] = "instructions"

    folder: Path
    trust: Tier = "workspace"
    _: KW_ONLY
    home: Path | None = None
    max_bytes: int = 32 * 1024
    max_entries: int = 64
    known: KnownFolders | None = field(default=None, repr=False, compare=False)  # The orchestrator sets it.

    def __post_init__(self) -> None:
        check_tier(self.trust)
        object.__setattr__(self, "folder", existing_folder(self.folder, "The working folder"))
        check_ceilings(self.name, max_bytes=self.max_bytes, max_entries=self.max_entries)

    async def load(self, query: SourceQuery) -> Section:
        return await in_source_thread(self._load, query)

    def of_folder(self, folder: Path, room: Room) -> list[Passage]:
        """The instructions of a folder below the working folder, which `load` doesn't give."""
        repository = (self.known or KnownFolders()).repository(self.folder, self.home)
        return _Reader(room, self.trust, repository.resolve, repository.label).read_folder(folder)

    def _load(self, query: SourceQuery) -> Section:
        repository = (self.known or KnownFolders()).repository(self.folder, self.home)
        # The operator's files are the least specific, but no repository may crowd them out: up to half is kept back.
        reserved = _read_home(repository, self.trust, Room(query.max_bytes // 2, query.max_entries // 2))
        reserved_bytes = sum(map(size, reserved))
        room = Room(query.max_bytes - reserved_bytes, query.max_entries - len(reserved))
        reader = _Reader(room, self.trust, repository.resolve, repository.label)
        by_folder = [reader.read_folder(folder) for folder in repository.folders() if folder != repository.home]
        room.bytes += reserved_bytes
        room.entries += len(reserved)
        by_folder.append(_read_home(repository, self.trust, room))
        passages = tuple(passage for passages in reversed(by_folder) for passage in passages)
        return Section(self.name, _HEADING, passages, tuple(dict.fromkeys(room.left_out)))


def _read_home(repository: Repository, trust: Tier, room: Room) -> list[Passage]:
    """Read the operator's instructions. They may link to Markdown anywhere, such as in dotfiles, but a repository's
    text isn't theirs."""

    def resolve(path: Path) -> Path:
        real = real_path(path)
        if real.suffix.lower() != ".md" or is_secret(Path(real.name)):
            raise Unreadable("is not a Markdown file")
        in_repository = real.is_relative_to(repository.root) and not repository.home.is_relative_to(repository.root)
        if in_repository or (real.is_relative_to(repository.folder) and not real.is_relative_to(repository.home)):
            raise Unreadable("leads into the repository, so it can't have the operator's trust")
        return real

    # A stranger may have committed files to a home that lies inside their repository.
    tier: Tier = "untrusted" if trust == "untrusted" and repository.home.is_relative_to(repository.root) else "operator"
    return _Reader(room, tier, resolve, lambda path: f"operator's {path.name}").read_folder(repository.home)


@dataclass(slots=True)
class _Reader:
    """A reader of files into a room, which takes each file and each text once."""

    room: Room
    tier: Tier
    resolve: Callable[[Path], Path]
    label: Callable[[Path], str]
    seen: set[Path | str] = field(default_factory=set)
    imports_tried: int = 0

    def read_folder(self, folder: Path) -> list[Passage]:
        files = named(folder, *FILE_NAMES)
        passages = []
        override, agents = files.get("AGENTS.override.md"), files.get("AGENTS.md")
        if override:
            passages += self._read(override, self.label(override), 0)
        if agents and passages:
            if real_path(agents) not in self.seen:  # The override may have imported it.
                self.seen.add(real_path(agents))  # Nor may CLAUDE.md bring it back.
                self.room.left_out.append(f"{self.label(agents)}: {REPLACED}")
        elif agents:
            passages += self._read(agents, self.label(agents), 0)
        tucked_away = named(files[".claude"], "CLAUDE.md") if ".claude" in files else {}
        for claude in filter(None, (files.get("CLAUDE.md"), tucked_away.get("CLAUDE.md"))):
            passages += self._read(claude, self.label(claude), 0)
        return passages

    def _read(self, path: Path, label: str, hops: int) -> list[Passage]:
        try:
            real = self.resolve(path)
            if real in self.seen:
                return []
            if hops > _MAX_IMPORT_HOPS:
                raise Unreadable(f"is more than {_MAX_IMPORT_HOPS} imports deep")
            # Read past the ceiling, so that blank lines at the start don't hide a cut.
            text = read_text(real, self.room.bytes + 64 * 1024).strip()
        except Unreadable as reason:
            self.room.left_out.append(f"{label}: {reason}")
            return []
        self.seen.add(real)
        if not text:
            return []
        passages = []
        imports = find_imports(text)
        only_imports = text.split() == [f"@{name}" for name in imports]
        if not only_imports and text not in self.seen:
            self.seen.add(text)
            origin = self.label(real if hops else path)
            if not (kept := self.room.take(Passage(origin, text, self.tier))):
                return []
            self.room.left_out += decoding_faults(origin, kept.text)
            passages.append(kept)
        for name in imports:
            self.imports_tried += 1
            if self.imports_tried > _MAX_IMPORTS:
                self.room.left_out.append(f"imports after the first {_MAX_IMPORTS:,} were not followed")
                break
            target = real.parent / (os.path.expanduser(name) if name.startswith("~/") else name)
            if surely_a_file(name) or os.path.isfile(target):
                passages += self._read(target, f"@{name} in {self.label(real)}", hops + 1)
        return passages
