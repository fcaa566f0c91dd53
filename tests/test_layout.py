"""What the linters can't check of the source's layout."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for package in ("actors", "orchestrator")
    for path in (ROOT / package).rglob("*.py")
}


def files_with(pattern):
    return sorted(name for name, text in SOURCES.items() if re.search(pattern, text))


def test_only_the_record_and_the_notes_file_have_sql():
    found = files_with(r"\b(SELECT .* FROM|INSERT INTO|DELETE FROM|UPDATE \w+ SET)\b")
    assert [name for name in found if not name.startswith("orchestrator/record/")] == ["orchestrator/sources/notes.py"]


def test_sessions_have_one_maker_and_the_supervisor_one_sender():
    assert files_with(r"\bSessionState\(") == ["orchestrator/running/opening.py"]
    the_client = [f"actors/budget/{name}.py" for name in ("client", "door", "run")]
    assert sorted(files_with(r"post\((Admit|Abandon|Consult|Write|RunEnded|Drain|Stop)\(")) == the_client


@pytest.mark.slow
def test_every_class_first_says_what_it_is():
    """Each is a thing, so its docstring begins as a noun does."""
    begins = r"(An?|The|One|Some|Something|What|Whoever|How|Where|Why|Word|All|Any) "
    classes = [(name, node) for name, text in SOURCES.items() for node in ast.walk(ast.parse(text))]
    assert [
        f"{name}: {node.name}"
        for name, node in classes
        if isinstance(node, ast.ClassDef) and not re.match(begins, ast.get_docstring(node) or "")
    ] == []
