"""Importing the object that the user names as MODULE:NAME, and nothing else from the folder that it is in.

That folder is often a workspace, so it is not put on `sys.path`, where any library's import would search it.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from actors.errors import OrchestratorError, UsageError
from orchestrator import log
from orchestrator.workspace.import_guard import importing_file, is_installed, named_folders


def import_named(flag: str, reference: str, folder: str | None) -> object:
    """Import MODULE:NAME. A module's name means the installed module, if there is one. A path always means the file."""
    given, _, name = reference.rpartition(":")
    if not given or not name:
        raise UsageError(f"{flag} takes MODULE:NAME, such as app.agents:support. Got {reference!r}.")
    module_name = os.path.normpath(os.path.expanduser(given)).removesuffix(".py")
    if os.path.isabs(module_name) or module_name.startswith(os.pardir + os.sep):
        # A file outside the folder is in none of its packages, so it is imported as a script would be.
        folder, module_name = os.path.split(os.path.normpath(os.path.join(folder or "", module_name)))
    module_name = module_name.replace(os.sep, ".")
    try:
        if folder:
            _prepare(module_name, folder, name, is_path=os.sep in given or given.endswith(".py"))
        return getattr(importlib.import_module(module_name), name)
    except OrchestratorError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"Can't load {reference}: {type(error).__name__}: {error}. Check MODULE:NAME.") from error


def open_to_libraries(workspaces: Sequence[str | Path]) -> None:
    """Named folders outside the workspaces go last on `sys.path`, for pickles, child processes and frameworks."""
    for folder in named_folders:
        if folder not in sys.path and not any(map(Path(os.path.realpath(folder)).is_relative_to, workspaces)):
            sys.path.append(folder)


def imported_files() -> list[str]:
    """The files of all the modules in this process that aren't a library's."""
    specs = [vars(module).get("__spec__") for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [spec.origin for spec in specs if spec and spec.has_location and not is_installed(spec.origin)]


def _prepare(module_name: str, folder: str, name: str, *, is_path: bool) -> None:
    """Import the module's top-level package from the folder, if that is where it is meant to come from."""
    top = module_name.partition(".")[0]
    here = PathFinder.find_spec(top, [folder])
    if here is None:
        return
    other = importlib.util.find_spec(top)
    is_on_path = other is not None and not _places(other).isdisjoint(_places(here))
    if other and not is_on_path and not is_path:
        if here.origin:
            path = module_name.replace(".", os.sep)
            log.warn("installed_module_used", module=top, to_use_the_one_here=f"./{path}:{name}")
        return
    if top in sys.modules and not is_on_path:
        raise UsageError(f"Another module named {top} is already imported, so the one in {folder} can't be. Rename it.")
    named_folders.add(folder)
    if _Neighbours not in sys.meta_path:
        sys.meta_path.append(_Neighbours)
    if not is_on_path:
        _load(here)


def _places(spec: ModuleSpec) -> set[str]:
    return {os.path.realpath(place) for place in spec.submodule_search_locations or [spec.origin or ""]}


def _load(spec: ModuleSpec) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        if spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(spec.name, None)
        raise


class _Neighbours:
    """The last finder. It lets the user's own modules in a named folder import the others there."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        importer = importing_file()
        if path is not None or not importer or is_installed(importer):
            return None
        folders = [folder for folder in named_folders if Path(importer).is_relative_to(folder)]
        return PathFinder.find_spec(name, sorted(folders, key=len, reverse=True))
