"""The home folder, which holds the record, the catalog, cards and keys."""

import os
from pathlib import Path

PathArg = str | os.PathLike[str]


def find_home(home: PathArg | None = None) -> Path:
    """Where the home folder is, or would be. Nothing is created."""
    return Path(os.path.expanduser(home or os.environ.get("ORCHESTRATOR_HOME") or "~/.orchestrator")).absolute()
