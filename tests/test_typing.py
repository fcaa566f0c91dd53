"""What a user imports and type-checks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PROGRAM = Path(__file__).with_name("typed_program.py")


@pytest.mark.slow
def test_a_users_program_and_the_examples_pass_strict_mypy():
    ran = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", PROGRAM, *EXAMPLES], cwd=ROOT, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_docs_and_examples_import_only_the_public_modules():
    """But for the page that explains the inside."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *EXAMPLES, PROGRAM]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    modules = set(re.findall(r"^ *(?:from|import) ((?:actors|orchestrator)[\w.]*)", text, re.M))
    assert modules == {"orchestrator", "orchestrator.server", "orchestrator.testing"}


def test_every_public_name_exists():
    assert [name for name in orchestrator.__all__ if not hasattr(orchestrator, name)] == []
    assert not hasattr(orchestrator, "Agnet")
