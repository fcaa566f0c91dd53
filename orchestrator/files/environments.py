"""Python environments on disk: the one that runs this process, and the one that is active in the user's shell."""

import os
import site
import sys
from pathlib import Path

import anyio

import actors
from orchestrator.files.paths import route

# Not the whole folder, which may be a project's or a user's too.
_PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
ACTIVE_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")


def parts_of(environment: Path) -> list[Path]:
    return [environment / part for part in _PARTS]


def own_installation() -> list[Path]:
    """Where this process's interpreter, its libraries and the orchestrator itself are."""
    packages = [Path(__file__).parents[1], Path(actors.__file__).parent]
    libraries = [Path(anyio.__file__).parents[1]]  # After `pip install --target`, they can be anywhere.
    libraries += [Path(site.getusersitepackages())] if site.ENABLE_USER_SITE else []
    return [*parts_of(Path(sys.prefix)), *parts_of(Path(sys.base_prefix)), *libraries, *packages]


def active_environment(workspace: Path) -> list[Path]:
    """What a command needs from outside the workspace in order to run the active environment's Python."""
    needed = []
    for environment in (Path(value) for name in ACTIVE_VARIABLES if os.path.isabs(value := os.environ.get(name, ""))):
        # A model may have made any link in the workspace, so where one leads must prove to be a Python installation.
        python = environment / "bin" / "python"
        real = Path(os.path.realpath(python))
        base = real.parent.parent
        if real.parent.name == "bin" and not real.is_relative_to(workspace) and any(base.glob("lib*/python3*/os.py")):
            needed += [*parts_of(base), python]
        if os.path.exists(environment / "pyvenv.cfg"):
            parts = parts_of(environment)
            needed += [part for part in parts if not any(link.is_relative_to(workspace) for link in route(part)[1])]
    return needed
