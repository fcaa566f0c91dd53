"""The files from which git takes its settings and programs. Whoever can change one can run code as git's user."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAX_BYTES = 1024 * 1024
_MAX_INCLUDED = 100
_ENTRY = re.compile(
    r'\s*(?:\[(?P<section>[\w-]+)(?:"(?:\\.|[^"\\\n])*"|[^\]"\n])*\]'
    r'|(?P<name>[\w-]+)[ \t]*=(?P<value>(?:\\[\s\S]|"(?:\\[\s\S]|[^"\\\n])*"|[^"\\#;\n])*)'
    r"|.*)"
)
# Settings whose value is a command that git runs without being told to, as an alias is.
_COMMAND = re.compile(
    r"core\.(fsmonitor|pager|editor|sshcommand|askpass|gitproxy)|(pager|filter|hook)\..*"
    r"|.*\.(textconv|command|cmd|driver|external|program|helper|editor|difffilter)"
)
# What `git init` and `git clone` write, and what scripts and tests commonly add that can't name a program.
_PLAIN_SETTINGS = {
    "core": "repositoryformatversion filemode bare logallrefupdates ignorecase symlinks precomposeunicode autocrlf",
    "extensions": "objectformat refstorage",
    "user": "name email",
    "remote": "url fetch tagopt",
    "branch": "remote merge",
    "init": "defaultbranch",
    "commit": "gpgsign",
    "tag": "gpgsign",
    "gc": "auto autodetach",
    "maintenance": "auto",
    "pull": "rebase ff",
    "push": "default autosetupremote",
}
_PLAIN_LINE = re.compile(r'\[(?P<section>[a-z]+)(?: "[\w./-]+")?\]|\t(?P<name>[A-Za-z]+) = [^\\"\r\0]*|')
# These lead to other settings, or hold commands for `--continue`.
_NOT_PLAIN = frozenset({"commondir", "config.worktree", "rebase-merge", "rebase-apply", "sequencer"})


def is_git_folder(names: Iterable[str]) -> bool:
    """Whether git would take a folder with these entries for a repository's own, whatever the folder is called."""
    names = {name.casefold() for name in names}
    return "head" in names and ("commondir" in names or {"objects", "refs"} <= names)


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def is_plain(folder: Path) -> bool:
    """Whether a git folder has no hook, and only settings that run nothing. What is in doubt is not plain."""
    if os.path.islink(folder) or not os.path.isdir(folder) or not os.access(folder, os.R_OK | os.X_OK):
        return False
    for name in names_in(folder):
        path, name = folder / name, name.casefold()
        if name in _NOT_PLAIN or os.path.islink(path):
            return False
        if name == "hooks" and not (os.access(path, os.R_OK) and all(n.endswith(".sample") for n in names_in(path))):
            return False
        if name == "config" and not _is_plain_config(path):
            return False
    return True


def _is_plain_config(path: Path) -> bool:
    try:
        status, text = path.stat(), _text(path)
    except OSError:
        return False
    if status.st_nlink != 1 or len(os.fsencode(text)) != status.st_size:
        return False
    allowed: list[str] = []
    for line in text.split("\n"):
        if not (match := _PLAIN_LINE.fullmatch(line)) or (match["name"] and match["name"].lower() not in allowed):
            return False
        if match["section"]:
            allowed = _PLAIN_SETTINGS.get(match["section"], "").split()
    return True


def git_folders(repository: Path) -> tuple[Path, Path]:
    """The folder that a `.git` stands for, and the one that it shares with other worktrees. Often both are itself."""
    own = repository
    if (text := _text(repository)).startswith("gitdir:"):
        own = repository.parent / text.removeprefix("gitdir:").strip()
    return own, own / _text(own / "commondir").strip()


def linked_folders(worktree: Path) -> list[Path]:
    """The git folders of a linked worktree or a submodule, if they name it too. A `.git` file alone could name any."""
    own, shared = git_folders(worktree / ".git")
    claimed = [own / value / ".git" for key, value in _settings(own / "config") if key == "core.worktree"]
    claimed.append(own / _text(own / "gitdir").strip())
    if not os.path.isfile(worktree / ".git") or str(worktree / ".git") not in map(os.path.realpath, claimed):
        return []
    real, real_shared = Path(os.path.realpath(own)), Path(os.path.realpath(shared))
    if real.is_relative_to(worktree) or real_shared not in (real, real.parent.parent):
        return []
    return [shared, own] if is_git_folder(names_in(shared)) else []


def repositories_over(folder: Path) -> Iterator[Path]:
    return (each / ".git" for each in (folder, *folder.parents) if os.path.lexists(each / ".git"))


def used_by_git(repository: Path) -> Iterator[Path]:
    """The settings, hooks and programs of a `.git` or a bare repository. Some may not exist yet."""
    own, shared = git_folders(repository)
    yield from (repository, own, shared)
    start = repository.parent if repository.name.casefold() == ".git" else repository
    hooks = [shared / "hooks"]
    files = [*user_settings(), shared / "config", own / "config.worktree"]
    for file in files:
        yield file
        for key, value in _settings(file):
            if key in ("include.path", "includeif.path") and len(files) < _MAX_INCLUDED:
                files.append(file.parent / os.path.expanduser(value))
            elif key == "core.hookspath":
                hooks.append(start / os.path.expanduser(value))
            elif _COMMAND.fullmatch(key):
                words = [value, *value.lstrip("!").replace("'", " ").split()]
                yield from (start / word for word in words if os.path.isfile(start / word))
                if "/" in words[-1] and len(words) == 2:
                    yield start / os.path.expanduser(words[-1])
    for folder in hooks:
        yield folder.parent if folder.name == "_" else folder  # Husky's `_` runs the scripts beside it.
        yield from (folder / name for name in names_in(folder) if os.path.islink(folder / name))


def user_settings() -> list[Path]:
    home = Path(os.path.expanduser("~"))
    named = filter(None, map(os.environ.get, ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")))
    xdg = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    return [Path("/etc/gitconfig"), home / ".gitconfig", xdg / "git" / "config", *map(Path, named)]


def _settings(file: Path) -> Iterator[tuple[str, str]]:
    """Each `section.name` that has a value, in lower case and without its subsection."""
    section = ""
    for match in _ENTRY.finditer(_text(file).removeprefix("\ufeff").replace("\r\n", "\n")):
        if match["section"]:
            section = match["section"]
        elif value := re.sub(r'\\\n|\\(.)|"', r"\1", (match["value"] or "").strip()):
            yield f"{section}.{match['name']}".lower(), value


def _text(file: Path) -> str:
    try:
        if not os.path.isfile(file):  # Opening a pipe would block.
            return ""
        with open(file, "rb") as opened:
            return os.fsdecode(opened.read(_MAX_BYTES)).replace("\0", "")
    except OSError:
        return ""
