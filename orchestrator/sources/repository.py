"""Reading a repository's files without being led out of it, or to a secret."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from actors.errors import OrchestratorError, UsageError
from actors.messages import clean_text
from orchestrator.files.paths import is_secret, raise_if_passing, repository_root
from orchestrator.files.secret_links import Linked, SecretLinks
from orchestrator.home import find_home


class Unreadable(OrchestratorError):
    """A file can't be used. The message says why, and follows the file's name."""


@dataclass(frozen=True)
class Repository:
    """A working folder and the repository around it. Real paths, with no link in them."""

    root: Path
    folder: Path
    home: Path
    secret_links: Callable[[Path], SecretLinks] = SecretLinks

    @classmethod
    def around(cls, folder: Path, home: Path | None) -> "Repository":
        folder = real_path(folder)
        if not os.path.isdir(folder):
            raise UsageError(f"The working folder {folder} is not a folder. Name one that exists.")
        return cls(repository_root(folder), folder, real_path(find_home(home)))

    def folders(self) -> list[Path]:
        """The folders from the working folder up to the root."""
        return [folder for folder in (self.folder, *self.folder.parents) if folder.is_relative_to(self.root)]

    def label(self, path: Path) -> str:
        """A path as the file tools take it, which says nothing of where the repository lies."""
        return clean_text(Path(os.path.relpath(path, self.folder)).as_posix())

    def resolve(self, path: Path) -> Path:
        """Where `path` really leads, if that may be read."""
        real = real_path(path)
        if not real.is_relative_to(self.root):
            raise Unreadable("leads outside the repository")
        if real.is_relative_to(self.home):
            raise Unreadable("leads into the orchestrator's home")
        inside = real.relative_to(self.root)
        if is_secret(inside) or ".git" in map(str.lower, inside.parts):
            raise Unreadable("may hold secrets")
        # Looking for links takes a walk, which Markdown, the usual case, is spared.
        if real.suffix.lower() != ".md" and os.path.isfile(real) and self._linked.covers(self.root, inside):
            raise Unreadable("may hold secrets")
        return real

    @cached_property
    def _linked(self) -> Linked:
        return self.secret_links(self.root).find()


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links before Python 3.13.


def named(folder: Path, *names: str) -> dict[str, Path]:
    """Find `names` in a folder, in any letter case, so that every file system gives the same result."""
    try:
        entries = sorted(os.listdir(folder))
    except OSError as error:
        raise_if_passing(error)
        return {}
    wanted = {name.lower(): name for name in names}
    found: dict[str, Path] = {}
    for entry in entries:
        if (name := wanted.get(entry.lower())) and (entry == name or name not in found):
            found[name] = folder / entry
    return found


def read_text(path: Path | str, max_characters: int) -> str:
    """The beginning of a text file, with no BOM and with plain newlines."""
    if not os.path.isfile(path):  # Opening a pipe would block.
        raise Unreadable("is not a file" if os.path.exists(path) else "does not exist")
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(max_characters)
    except OSError as error:
        raise_if_passing(error)
        raise Unreadable(f"can't be read ({error.strerror})") from None
    if "\0" in text:
        raise Unreadable("is not UTF-8 text; if it is text, save it as UTF-8")
    return text


def decoding_faults(label: str, text: str) -> list[str]:
    return [f"{label}: characters that aren't UTF-8 were replaced; save it as UTF-8"] if "\ufffd" in text else []
