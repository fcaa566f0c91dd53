"""The home folder, which holds the record, the catalog, cards and keys."""

import os
from pathlib import Path

PathArg = str | os.PathLike[str]


def find_home(home: PathArg | None = None) -> Path:
    """Where the home folder is, or would be. Nothing is created."""
    path = os.path.expanduser(home or os.environ.get("ORCHESTRATOR_HOME") or "~/.orchestrator")
    if path.startswith("~/"):  # This user has no home, as in a container. A folder named ~ could be a repository's.
        path = os.devnull + path[1:]
    return Path(path).absolute()
