"""Outlines: the signatures in the source files that matter most to the prompt."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar

from actors.context.briefing import Passage, Section
from actors.messages import Tier
from actors.ports import SourceQuery
from orchestrator.files.paths import existing_folder, is_secret_name
from orchestrator.files.walk import Walk
from orchestrator.sources.definitions import Definition, grammar_for
from orchestrator.sources.ranking import Interest, centrality, rank
from orchestrator.sources.repository import Repository
from orchestrator.sources.room import Room, check_ceilings, size
from orchestrator.sources.source_files import KnownFolders, SourceFiles
from orchestrator.threads import in_source_thread
from orchestrator.tools.function import check_tier

_HEADING = "Outlines of some source files (line: signature)"
_DISCOVERY_SECONDS = 0.9  # For a slow disk. Elsewhere `max_files` ends the walk first, which is repeatable.
_SMALLEST_SHARE_BYTES = 400
_NOTICE_BYTES = 24


@dataclass(frozen=True, slots=True)
class Outlines:
    """The source that lists the signatures in source files.

    Source files under `folder` that git doesn't ignore. Discovery looks at `max_files`, the shallowest first.
    """

    name: ClassVar[str] = "outlines"

    folder: Path
    trust: Tier = "workspace"
    _: KW_ONLY
    home: Path | None = None
    max_bytes: int = 8 * 1024
    max_entries: int = 32
    max_files: int = 100_000
    known: KnownFolders | None = field(default=None, repr=False, compare=False)  # The orchestrator sets it.

    def __post_init__(self) -> None:
        check_tier(self.trust)
        object.__setattr__(self, "folder", existing_folder(self.folder, "The working folder"))
        check_ceilings(self.name, max_bytes=self.max_bytes, max_entries=self.max_entries, max_files=self.max_files)

    async def load(self, query: SourceQuery) -> Section:
        return await in_source_thread(self._load, query)

    def _load(self, query: SourceQuery) -> Section:
        room = Room(query.max_bytes, query.max_entries)
        if not room.bytes or not room.entries:
            return Section(self.name, _HEADING, (), (f"every file: no room under the {room.tightest} ceiling",))
        repository = Repository.around(self.folder, self.home)
        interest = Interest.of(query.prompt)
        try:
            with (self.known or KnownFolders()).using(repository.folder, repository.home) as known:
                stopped = _discover(repository, known, self.max_files)
                paths, files = known.paths, rank(known, interest, query.max_entries, room.left_out)
        except ImportError:
            advice = 'outlines need tree-sitter. In a clone of the project, run: pip install ".[outlines]"'
            return Section(self.name, _HEADING, (), (advice,))
        share = max(query.max_bytes // min(6, len(files) or 1), _SMALLEST_SHARE_BYTES)
        passages = []
        for file in files:
            text_bytes = min(share, room.bytes) - size(Passage(file.path, "", self.trust))
            text, omitted = _outline(file.definitions, interest, text_bytes)
            if not text or not room.take_whole(passage := Passage(file.path, text, self.trust)):
                break
            passages.append(passage)
            if not file.whole:
                room.left_out.append(f"{file.path}: too long, so only its beginning was read")
            if omitted:
                room.left_out.append(f"{file.path}: no room for {omitted:,} of {len(file.definitions):,} definitions")
        if rest := len(paths) - len(passages):
            stopped.append(f"{rest:,} of {len(paths):,} source files: no room, or no definitions")
        return Section(self.name, _HEADING, tuple(passages), (*stopped, *room.left_out))


def _discover(repository: Repository, known: SourceFiles, max_files: int) -> list[str]:
    """Bring the known paths up to date, and give a line if a limit ended the search."""
    home = repository.label(repository.home)

    def skip(path: str) -> bool:
        name = path.rpartition("/")[2]
        return path == home or name.startswith(".") or name in ("node_modules", "site-packages")

    if repository.folder.is_relative_to(repository.home):
        return ["the working folder is in the orchestrator's home"]
    files = Walk(repository.folder, max_files=max_files, max_seconds=_DISCOVERY_SECONDS, skip=skip, earlier=known.trail)
    walked, known.trail = list(files), files.trail
    if walked != known.walked:
        known.paths = {path: facts for path in walked if (facts := known.paths.get(path) or _source_path(path))}
        known.files = {path: file for path, file in known.files.items() if path in known.paths}
        known.walked = walked
    limit = f"{max_files:,} files" if files.stopped == "max_files" else f"{_DISCOVERY_SECONDS} seconds"
    return [f"discovery stopped after {limit}, so deeper files were not seen"] if files.stopped else []


def _source_path(path: str) -> tuple[str, float] | None:
    if grammar_for(path) and path.isprintable() and not is_secret_name(path.rpartition("/")[2]):
        return (lower := path.lower()), centrality(lower)
    return None


def _outline(definitions: list[Definition], interest: Interest, max_bytes: int) -> tuple[str, int]:
    """The lines that fit, and how many don't. Those that the prompt names go last, then public and outer ones."""
    lines = [f"{'  ' * each.depth}{each.line}: {each.signature}" for each in definitions]
    if len((whole := "\n".join(lines)).encode()) <= max_bytes:
        return whole, 0
    # A member comes with the scopes around it, or it would seem to belong to another.
    chains: list[tuple[int, ...]] = []
    for index, each in enumerate(definitions):
        chains.append((*(chains[-1][: each.depth] if chains else ()), index))
    order = [(-interest.in_name(each), each.name.startswith("_"), each.depth) for each in definitions]
    kept: set[int] = set()
    max_bytes -= _NOTICE_BYTES
    for index in sorted(range(len(lines)), key=order.__getitem__):
        needed = sum(len(lines[link].encode()) + 1 for link in chains[index] if link not in kept)
        if needed > max_bytes:
            break
        max_bytes -= needed
        kept.update(chains[index])
    omitted = len(lines) - len(kept)
    return "\n".join([*(lines[index] for index in sorted(kept)), f"[{omitted} more]"]) if kept else "", omitted
