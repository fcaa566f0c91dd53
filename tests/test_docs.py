"""The docs' examples run, their links lead somewhere, and they name all that is public.

Each `python` block is a whole program, and each `bash` block a whole script. An `sh` block is not run, since it has a
placeholder or needs something from outside.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_origin

import pytest

import orchestrator
from orchestrator import server, testing
from orchestrator.cli.running import EXIT_CODES
from orchestrator.providers.models import CURRENT, CURRENT_CHEAP
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = [*CURRENT.values(), CURRENT_CHEAP]
BLOCKS = [
    pytest.param(*block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(), re.M | re.S), 1)
]


def instance_of(schema, root=None):
    root = root or schema
    if "$ref" in schema:
        return instance_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: instance_of(schema["properties"][name], root) for name in schema.get("required", ())}
    if schema.get("type") == "array":
        return [instance_of(schema["items"], root)]
    return {"string": "text", "integer": 700, "number": 700, "boolean": True}.get(schema.get("type"))


def obliging_model(request):
    """Calls a tool whose name shares a word with the prompt, and fills in any schema that it is given."""
    words = set(re.findall(r"[a-z]+", request.prompt.lower()))
    for tool in request.tools if request.messages[-1].role == "user" else ():
        if "_" in tool.name and words & set(tool.name.split("_")):
            return Call(tool.name, **instance_of(tool.parameters))
    if "JSON Schema" in request.prompt:
        return json.dumps(instance_of(json.loads(request.prompt.rpartition("\n")[2])))
    return "Here is the answer."


def command_for(language, code, folder):
    if language == "bash":
        return ["bash", "-euo", "pipefail", "-c", code]
    is_a_test = "\nasync def test_" in code
    (program := folder / ("test_example.py" if is_a_test else "example.py")).write_text(code)
    return [sys.executable, *(["-m", "pytest", "-q"] if is_a_test else []), program]


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_the_example_runs(language, code, tmp_path):
    (folder := tmp_path / "project").mkdir()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with SimulatedProvider(obliging_model) as provider:
        for model in MODELS:
            sign_simulated_card(tmp_path / "home", resolve_route(model, provider.base_url(model)), provider)
        ran = subprocess.run(
            command_for(language, code, folder),
            cwd=folder,
            env=os.environ | provider.environment() | {"PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert [request.error for request in provider.requests if request.error] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"]({page.name})" not in index] == ["README.md"]


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert [name for module in (orchestrator, server, testing) for name in module.__all__ if name not in words] == []


def test_one_page_has_every_event_outcome_and_field_of_a_result():
    page = (ROOT / "docs/results.md").read_text()
    for event in get_args(orchestrator.Event):
        kind = get_origin(event) or event
        (row,) = re.findall(rf"^\| `{kind.__name__}` \| `(\w+)` \|(.*?)\|", page, re.M)
        named = {field.name: field.default for field in fields(kind)}
        assert row[0] == named["type"]
        assert {*re.findall(r"`(\w+)`", row[1]), "type", "session_id"} == named.keys()
    for outcome in get_args(orchestrator.Outcome):
        assert re.search(rf"^\| `{outcome}` \| [^|]+ \| {EXIT_CODES[outcome]} \|", page, re.M), outcome
    assert [field.name for field in fields(orchestrator.Result) if f"`{field.name}`" not in page] == []


def test_docs_examples_and_messages_name_only_current_models():
    """Tables of facts about particular models give them without a provider."""
    files = [*PAGES, *(ROOT / "examples").glob("*.py"), *(ROOT / "orchestrator").rglob("*.py")]
    named = {
        name for file in files for name in re.findall(r"\b(?:anthropic|openai|gemini):[a-z][\w.-]*\w", file.read_text())
    }
    assert named - {"anthropic:simulated"} == {*MODELS, "openai:text-embedding-3-small"}
