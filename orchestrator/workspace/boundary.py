"""Which files a workspace's tools may touch, and opening them so that no link leads elsewhere."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from orchestrator.files.git_files import is_git_folder, names_in, repositories_over, used_by_git
from orchestrator.files.paths import is_secret
from orchestrator.files.secret_links import Linked, SecretLinks
from orchestrator.tools.media import media_type_of
from orchestrator.tools.tool import ToolError


@dataclass(frozen=True)
class Boundary:
    """A record owns the files beside it whose names extend its own, such as its journal.

    `protected` paths may be read and not changed; each comes with words for what it is. All others are resolved.
    """

    root: Path
    home: Path
    records: tuple[Path, ...]
    hide_secrets: bool
    max_file_bytes: int
    protected: Mapping[Path, str]
    secret_links: SecretLinks

    def is_private(self, path: str) -> bool:
        """Whether an absolute path is the orchestrator's own. Case is ignored, as some file systems ignore it."""
        return f"{path}/".casefold().startswith(self._private_beginnings)

    @cached_property
    def _private_beginnings(self) -> tuple[str, ...]:
        beginnings = [f"{self.home}/", *(f"{record}{mark}" for record in self.records for mark in "/-")]
        return tuple(map(str.casefold, beginnings))

    def is_hidden(self, path: PurePath | str) -> bool:
        """Whether a file, named from the root, is a secret to keep from the model."""
        return self.hide_secrets and is_secret(f"{self.root.name}/{path}".removesuffix("/."))

    def linked_secrets(self) -> Linked:
        return self.secret_links.find() if self.hide_secrets else Linked()

    def resolve(self, path: str, *, writing: bool = False) -> PurePath:
        """The real place of a path that the model gave, from the root. Raises `ToolError`."""
        if "\0" in path or len(path) > 4096:
            raise ToolError("That is not a valid path.")
        real = Path(os.path.realpath(self.root / path))
        if not real.is_relative_to(self.root):
            raise ToolError(f"{path} is outside the workspace. Give a path relative to the workspace.")
        if self.is_private(str(real)):
            raise ToolError(f"{path} belongs to the orchestrator, and tools can't use it.")
        relative = real.relative_to(self.root)
        is_hidden = self.is_hidden(relative) or self.is_hidden(PurePath(PurePath(path).name))
        if not os.path.isdir(real) and (is_hidden or self.linked_secrets().covers(self.root, relative)):
            raise ToolError(f"{path} may hold secrets, so tools can't use it.")
        if writing and (what := self._protected_as(real)):
            raise ToolError(f"{path} is {what}, which tools can't change.")
        return relative

    def _protected_as(self, real: Path) -> str | None:
        """What a file is, if it would later run or be obeyed outside any sandbox."""
        for step in (real, *real.parents):
            if self.root not in step.parents:
                break
            if step.name.casefold() == ".git":
                return "inside .git"
            if is_git_folder([step.name, *names_in(step.parent)]):
                return "in a folder that git would take for a repository's own"
        of_git = [path for repository in repositories_over(real.parent) for path in used_by_git(repository)]
        for path, what in (dict.fromkeys(of_git, "among git's settings and hooks") | dict(self.protected)).items():
            place = os.path.realpath(path)
            if self.root in Path(place).parents and f"{real}/".casefold().startswith(f"{place}/".casefold()):
                return what
        return None

    @contextlib.contextmanager
    def folder(self, path: PurePath, *, create: bool = False) -> Iterator[int]:
        """Open a resolved folder one step at a time, since a command may have swapped a link in meanwhile."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        descriptor = os.open(self.root, flags)
        try:
            for part in path.parts:
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(part, dir_fd=descriptor)
                descriptor, parent = os.open(part, flags, dir_fd=descriptor), descriptor
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, path: PurePath, *, or_media: bool = False) -> bytes:
        """The content of a resolved text file or, if asked, of an image or a PDF. Raises `ToolError` or `OSError`."""
        with self.folder(path.parent) as folder:
            return self.read_in(folder, str(path), or_media=or_media)

    def read_in(self, folder: int, path: str, *, or_media: bool = False) -> bytes:
        """The same, where the file's folder is open already."""
        status, flags = regular_file(path, folder), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        if status.st_size > self.max_file_bytes:
            raise ToolError(f"{path} has {status.st_size:,} bytes, past the limit of {self.max_file_bytes:,}.")
        with open(os.open(path.rpartition("/")[2], flags, dir_fd=folder), "rb", buffering=8192) as file:
            content = file.read(8192) or b""
            if b"\0" in content and not (or_media and media_type_of(content)):
                raise NotText(f"{path} is not UTF-8 text: it is binary, or UTF-16.")
            return content if len(content) < 8192 else content + (file.read(status.st_size) or b"")


class NotText(ToolError):
    """The error for a file that is binary."""


def regular_file(path: PurePath | str, folder: int) -> os.stat_result:
    status = os.stat(str(path).rpartition("/")[2], dir_fd=folder, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f"{path} is a folder. Use list to see its files.")
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{path} is not a regular file.")
    return status


@contextlib.contextmanager
def reporting(path: str) -> Iterator[None]:
    """Tell the model of a file system error, under the name that it used."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None
