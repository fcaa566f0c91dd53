import pytest

from orchestrator.workspace.workspace import Workspace
from tests.tools.calling import by_name


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A workspace with secrets, a home and a record inside it, and a file beside it."""
    folder = tmp_path / "work"
    for name in (".env", "deep/tls.key", "data/home/notes", "data/runs.db", "data/runs.db-wal", "../outside"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("SECRET\n")
    (folder / ".git").mkdir()
    (folder / ".git" / "HEAD").write_text("ref: refs/heads/main\n")
    (folder / "a.txt").write_text("one\ntwo\n")
    monkeypatch.setenv("ORCHESTRATOR_RECORD", str(folder / "data" / "runs.db"))
    return folder


@pytest.fixture
def open_tools(folder):
    def open_tools(**options):
        return by_name(Workspace(folder, ["write", "edit", "shell"], **options).tools(folder / "data" / "home"))

    return open_tools


@pytest.fixture
def tools(open_tools):
    return open_tools()
