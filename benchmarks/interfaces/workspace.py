"""What a workspace costs a later session beside the first, and what its tools cost in a small and a large folder."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import pydantic

from benchmarks.interfaces import Reading
from benchmarks.launch import ROOT
from orchestrator import Agent, Workspace
from orchestrator.testing import offline
from orchestrator.tools.tool import ToolContext

MODEL = "anthropic:claude-sonnet-4-5"
FOLDERS = {"this repository": ROOT, "pydantic's package": Path(pydantic.__file__).parent}
# They have few words in common, since a word that was looked for once is remembered.
PROMPTS = """Why is a streamed reply dropped after a retry?
Fix the rounding of amounts.
Add a timeout option to the worker.
Explain how load_config handles errors.
Where are cached schemas invalidated?
Rename the date parser.
Who validates an email address?
Document every public decorator.
Make JSON encoding faster.
Remove deprecated aliases.
Which function builds the request's headers?
Support nested unions.
List what reads environment variables.
Sort the table's columns.
Is the lock released on cancellation?
Warn about unknown fields.
Simplify recursive references.
Trace a secret through logging.
Check limits on image size.
Compare both migration scripts.""".splitlines()
SMALL_FILES, LARGE_FILES = 1_000, 20_000
CALLS = {
    "read": {"path": "package0/module0/file0.py"},
    "edit": {"path": "package0/module0/file1.py", "old": "order", "new": "order "},
    "list": {},
    "search": {"pattern": "absent"},
    "shell": {"command": "true"},
}


def readings(launcher):
    for name, folder in FOLDERS.items():
        first, later = launcher.measure("interfaces.workspace:sessions", folder=str(folder))
        targets = (0.1, 0.03) if folder == ROOT else ()
        for which, cost in later.items():
            yield Reading(f"In {name}, {which} / the first", "ms", cost, first, *targets)
    small, large = (launcher.measure("interfaces.workspace:tools", files=each) for each in (SMALL_FILES, LARGE_FILES))
    for name in large:
        yield Reading(f"{name}, in {LARGE_FILES:,} files / {SMALL_FILES:,}", "ms", large[name], small[name])


async def sessions(folder):
    """Whole sessions of one turn, the simulated provider's work included. One with no workspace comes before them."""
    async with offline("Done.") as orch:
        await (await orch.start(Agent(MODEL))).run("Hello.")
        agent = Agent(MODEL, workspace=Workspace(folder))
        first = await _session_ms(orch, agent, PROMPTS[0])
        same = [await _session_ms(orch, agent, PROMPTS[0]) for _ in range(5)]
        anew = [await _session_ms(orch, Agent(MODEL, workspace=Workspace(folder)), PROMPTS[0]) for _ in range(5)]
        others = [await _session_ms(orch, agent, prompt) for prompt in PROMPTS[1:]]
    return first, {
        "a later session with the same prompt": median(same),
        "the same with a new `Workspace`": median(anew),
        "the next four, each with another prompt": median(others[:4]),
        "the last five of twenty prompts": median(others[-5:]),
    }


async def _session_ms(orch, agent, prompt):
    began = time.process_time()
    result = await (await orch.start(agent)).run(prompt)
    cost_ms = 1000 * (time.process_time() - began)
    assert result.outcome == "completed"
    assert "Outlines of some source files" in orch.provider.requests[-1].system
    return cost_ms


async def tools(files):
    """The least of three calls, in a generated folder with 200 ignore patterns. A command's own CPU is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        workspace, costs = Workspace(_build(Path(scratch, "tree"), files), ["edit", "shell"]), {}
        by_name = {tool.spec.name: tool for tool in workspace.tools(Path(scratch, "home"))}
        for name, arguments in list(CALLS.items()) * 3:
            tool, began = by_name[name], time.process_time()
            output = await tool.run(ToolContext(None, None, "call"), tool.parse(json.dumps(arguments)))
            costs.setdefault(f"The tool `{name}`", []).append(1000 * (time.process_time() - began))
            assert not output.is_error, output.text
        async with offline("Done.") as orch:
            agent = Agent(MODEL, workspace=workspace)
            costs["The first session"] = [await _session_ms(orch, agent, "Fix handle_7_3 in module7/file3.py.")]
            costs["A later session"] = [await _session_ms(orch, agent, f"Fix handle_{each}_3.") for each in range(3)]
    return {name: min(each) for name, each in costs.items()}


def _build(root, files):
    for number in range(files // 50):
        folder = root / f"package{number // 50}" / f"module{number}"
        folder.mkdir(parents=True)
        for name in range(50):
            (folder / f"file{name}.py").write_text(f"def handle_{number}_{name}(order): ...\n")
    (root / ".gitignore").write_text("".join(f"*.ext{number}\nbuild{number}/\n" for number in range(100)))
    return root
