"""Every Python block in the docs is a whole program, and runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.providers.models import CURRENT, CURRENT_CHEAP
from orchestrator.providers.routes import resolve_route
from orchestrator.testing import Call, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = [*CURRENT.values(), CURRENT_CHEAP]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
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


@pytest.mark.parametrize("code", BLOCKS)
def test_the_example_runs(code, tmp_path):
    (folder := tmp_path / "project").mkdir()
    is_a_test = "\nasync def test_" in code
    (program := folder / ("test_example.py" if is_a_test else "example.py")).write_text(code)
    with SimulatedProvider(obliging_model) as provider:
        for model in MODELS:
            sign_simulated_card(tmp_path / "home", resolve_route(model, provider.base_url(model)), provider)
        ran = subprocess.run(
            [sys.executable, *(["-m", "pytest", "-q"] if is_a_test else []), program],
            cwd=folder,
            env=os.environ | provider.environment(),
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


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_docs_examples_and_messages_name_only_current_models():
    """Tables of facts about particular models give them without a provider."""
    files = [*PAGES, *(ROOT / "examples").glob("*.py"), *(ROOT / "orchestrator").rglob("*.py")]
    named = {
        name for file in files for name in re.findall(r"\b(?:anthropic|openai|gemini):[a-z][\w.-]*\w", file.read_text())
    }
    assert named - {"anthropic:simulated"} == {*MODELS, "openai:text-embedding-3-small"}
