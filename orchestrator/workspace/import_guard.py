"""Keeping a workspace's files from being imported in this process, where the workspace is on Python's path.

Libraries import late, and try modules that may not be there, so a `re2.py` in a script's folder would run with the
process's keys. A folder that no import can reach is not guarded, and then nothing in the process changes.
"""

import inspect
import opcode
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import machinery
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from orchestrator.files.environments import own_installation
from orchestrator.files.file_check import FileCheck

_MACHINERY = (
    "importlib",
    "_frozen_importlib",
    "orchestrator.workspace.import_guard",
    "orchestrator.recipes.named_code",
)
_IMPORT_STATEMENT = opcode.opmap["IMPORT_NAME"]


@dataclass(slots=True)
class _Guard:
    """The rules for imports from one folder.

    Libraries get no top-level module from a `closed` folder, and none that fails `check`. Other code gets what it asks
    for, unless there is a `refusal` to raise for a file that fails.
    """

    closed: bool = False
    check: FileCheck | None = None
    refusal: Callable[[str], Exception] | None = None


_guards: dict[Path, _Guard] = {}
# Folders that are not on `sys.path`, from which the user's own modules may import.
named_folders: set[str] = set()


def guard_imports(
    folder: Path, *, closed: bool, check: FileCheck | None, refusal: Callable[[str], Exception] | None = None
) -> None:
    """Guard imports from a folder for good. Only a check with a `refusal`, for code the user named, replaces
    another."""
    entries = [Path(os.path.realpath(entry)) for entry in (*sys.path, *named_folders) if isinstance(entry, str)]
    overlaps = any(entry.is_relative_to(folder) or folder.is_relative_to(entry) for entry in entries)
    if not (closed or check) or not (overlaps or refusal):
        return
    is_new = folder not in _guards
    guard = _guards.setdefault(folder, _Guard())
    guard.closed |= closed
    if refusal or not guard.check:
        guard.check, guard.refusal = check, refusal
    if _path_hook not in sys.path_hooks:
        sys.path_hooks.insert(0, _path_hook)
    for entry in list(sys.path_importer_cache) if is_new else ():
        if isinstance(entry, str) and _guards_over(entry):
            sys.path_importer_cache.pop(entry, None)


def importing_file() -> str:
    """The file whose code asked for the module that a finder is looking for. Empty if the user named the module.

    While named code loads, a library that it calls may import a module by a name that it was given, such as that of
    Django's settings. Then the caller asked. What a library imports by a statement, or as it loads, is its own wish.
    """
    callers = list(_callers())
    if not callers or _is_loading(callers[0]):
        return ""
    for frame in callers if any(map(_is_loading, callers)) else ():
        if not _file_of(frame) or _is_loading(frame):
            break
        if not is_installed(_file_of(frame)):
            return _file_of(frame)
        if frame.f_code.co_name == "<module>" or frame.f_code.co_code[frame.f_lasti] == _IMPORT_STATEMENT:
            break
    return _file_of(callers[0])


def _callers() -> Iterator[FrameType]:
    """The innermost first, without those of the import system."""
    frame = inspect.currentframe()
    while frame:
        if _is_loading(frame) or not str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
            yield frame
        frame = frame.f_back


def _is_loading(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") == "orchestrator.recipes.named_code" and frame.f_code.co_name == "import_named"
    )


def _file_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__file__") or "")


def is_installed(path: str) -> bool:
    """Whether a file is a library's or the orchestrator's own. No tool can change those."""
    return (os.path.realpath(path) + os.sep).startswith(_installed_prefixes())


@cache
def _installed_prefixes() -> tuple[str, ...]:
    return tuple(os.path.realpath(path) + os.sep for path in own_installation())


def _guards_over(path: str) -> list[_Guard]:
    places = (Path(os.path.abspath(path)), Path(os.path.realpath(path)))
    folders = {folder for place in places for folder in (place, *place.parents)}
    found = [_guards[folder] for folder in sorted(folders) if folder in _guards]
    return [] if found and is_installed(path) else found


def _path_hook(path: str) -> "_Finder":
    if not os.path.isdir(path) or not _guards_over(path):
        raise ImportError("not a guarded folder")
    return _Finder(
        path,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceOnly, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


class _Finder(machinery.FileFinder):
    """The import hook that applies the guards."""

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        if (spec := super().find_spec(fullname, target)) is None:
            return None
        importer = importing_file()
        by_library = bool(importer) and is_installed(importer)
        for guard in _guards_over(self.path):
            if by_library and guard.closed and "." not in fullname:
                return None
            if spec.origin and guard.check and guard.check.has_changed(spec.origin):
                if by_library:
                    return None
                if guard.refusal:
                    raise guard.refusal(spec.origin)
        return spec


class _SourceOnly(machinery.SourceFileLoader):
    """A loader of source files alone.

    Passes over `__pycache__`, which could hold other code than the source that was checked.
    """

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)
