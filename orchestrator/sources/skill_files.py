"""Finding and reading the skills of a repository, in the Agent Skills format."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.files.paths import raise_if_passing
from orchestrator.sources.front_matter import split_front_matter
from orchestrator.sources.repository import Repository, Unreadable, decoding_faults, named, read_text
from orchestrator.sources.room import one_line

MAX_FILE_CHARACTERS = 1024 * 1024
# A line of `left_out` that has one of these is about a skill that loaded, or that a nearer one replaces.
HARMLESS = ("description cut to", "descriptions cut to", "is hidden by")

_PLACES = (".agents/skills", ".claude/skills")
_MAX_DEPTH = 4
_MAX_FOLDERS = 5_000
_MAX_NAME_CHARACTERS = 64
_MAX_DESCRIPTION_CHARACTERS = 1024
_MAX_BUNDLED_FILES = 50


@dataclass(frozen=True, slots=True)
class Skill:
    """One skill, as its `SKILL.md` describes it."""

    name: str
    description: str
    file: Path

    def body(self, repository: Repository) -> str:
        return split_front_matter(read_whole(repository, self.file))[1]

    def bundled_files(self, repository: Repository) -> list[str]:
        """The first of the files beside `SKILL.md`, shallowest first."""
        found = []
        folders = deque([self.file.parent])
        for _ in range(_MAX_BUNDLED_FILES):
            for path in _visible(folders.popleft()) if folders else ():
                try:
                    real = repository.resolve(path)
                except Unreadable:
                    continue
                if os.path.isdir(real):
                    folders.append(path)
                elif path != self.file:
                    found.append(path.relative_to(self.file.parent).as_posix())
                if len(found) == _MAX_BUNDLED_FILES:
                    return found
        return found


@dataclass(slots=True)
class FoundSkills:
    """The result of a search for skills.

    Skills by lower-case name, the most specific first, and a line for each that can't be used.
    """

    skills: dict[str, Skill] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)


def find_skills(repository: Repository) -> FoundSkills:
    found = FoundSkills()
    for file in _skill_files(repository, found.left_out):
        label = repository.label(file)
        try:
            skill = _read_skill(repository, file, found.left_out)
        except Unreadable as reason:
            found.left_out.append(f"{file.parent.name}: {label} {reason}")
            continue
        first = found.skills.setdefault(skill.name.lower(), skill)
        if first is not skill:
            found.left_out.append(f"{skill.name}: {label} is hidden by {repository.label(first.file)}")
    return found


def read_whole(repository: Repository, path: Path) -> str:
    text = read_text(repository.resolve(path), MAX_FILE_CHARACTERS + 1)
    if len(text) > MAX_FILE_CHARACTERS:
        raise Unreadable(f"is longer than {MAX_FILE_CHARACTERS:,} characters")
    return text


def _read_skill(repository: Repository, file: Path, left_out: list[str]) -> Skill:
    text = read_whole(repository, file)
    fields, _ = split_front_matter(text)
    name = one_line(fields.get("name", "")) or one_line(file.parent.name)
    description = one_line(fields.get("description", ""))
    if not description:
        raise Unreadable("has no description; add one to its front matter")
    if len(name) > _MAX_NAME_CHARACTERS:
        raise Unreadable(f"has a name longer than {_MAX_NAME_CHARACTERS} characters")
    if fields.get("disable-model-invocation", "").lower() in ("true", "yes", "on"):
        raise Unreadable("is not for models (disable-model-invocation)")
    if len(description) > _MAX_DESCRIPTION_CHARACTERS:
        left_out.append(f"{name}: description cut to {_MAX_DESCRIPTION_CHARACTERS:,} characters")
    left_out += decoding_faults(name, text)
    return Skill(name, description[:_MAX_DESCRIPTION_CHARACTERS], file)


def _skill_files(repository: Repository, left_out: list[str]) -> Iterator[Path]:
    """Each `SKILL.md` once, however many links lead to it. Skills may be grouped in folders."""
    seen: set[Path] = set()
    pending = [(folder / place, 0) for folder in repository.folders() for place in _PLACES][::-1]
    for _ in range(_MAX_FOLDERS):
        if not pending:
            return
        folder, depth = pending.pop()
        try:
            if not os.path.lexists(folder) or (real := repository.resolve(folder)) in seen:
                continue
            if not os.path.exists(real):
                raise Unreadable("is a broken link")
            seen.add(real)
            if file := named(real, "SKILL.md").get("SKILL.md"):
                if (real_file := repository.resolve(file)) not in seen:
                    seen.add(real_file)
                    yield folder / file.name
            elif depth < _MAX_DEPTH:
                files = {child: os.path.isfile(child) for child in _visible(folder)}
                children = [child for child, is_file in files.items() if not is_file]
                left_out += [
                    f"{child.stem}: {repository.label(child)} is not in a folder; move it to {child.stem}/SKILL.md"
                    for child, is_file in files.items()
                    if is_file and not depth and _looks_like_a_skill(child.name.lower())
                ]
                pending += [(child, depth + 1) for child in reversed(children)]
                if depth == 1 and not children:
                    raise Unreadable("has no SKILL.md")
        except Unreadable as reason:
            left_out.append(f"{folder.name}: {repository.label(folder)} {reason}")
    if pending:
        left_out.append(f"the search for skills stopped after {_MAX_FOLDERS:,} folders")


def _looks_like_a_skill(name: str) -> bool:
    return name.endswith(".md") and not name.startswith(("readme", "agents.", "claude.", "license"))


def _visible(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise_if_passing(error)
        return []
    return [folder / name for name in names if not name.startswith((".", "__")) and name != "node_modules"]
