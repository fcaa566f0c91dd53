"""What a workspace holds that the orchestrator runs, is configured by or must hide, under whatever name."""

import json
import os
import subprocess
import sys
import venv
from contextlib import suppress
from pathlib import Path

import pytest

from orchestrator import Agent, Instructions, McpServer, Memory, ToolError, Workspace, load_mcp_servers
from orchestrator.testing import Call, Say, offline
from tests.parts import program_path
from tests.sources.support import load, texts, write
from tests.tools.calling import by_name, call, text

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-5-6"
SERVER = (Path(__file__).parents[1] / "mcp" / "mcp_server.py").read_text()


@pytest.fixture(autouse=True)
def bubblewrap():
    program_path("bwrap")


def overwrite(path):
    """Every way to put other content at a path."""
    top = path.partition("/")[0]
    return f"echo x >{path}; rm -rf {path}; mv {top} moved; mkdir -p $(dirname {path}); echo x >{path}"


async def results_of(agent, *calls):
    async with offline([*calls, "Done."]) as orch:
        await (await orch.start(agent)).run("Go.")
    return [request.tool_results[-1].text for request in orch.provider.requests[1:]]


@pytest.mark.parametrize("entry", ["{}/.venv/bin", "{}", ".", "", "{}/../linked", "{}/../other/.venv/bin"])
async def test_a_bwrap_that_a_model_may_have_written_is_never_run(folder, open_tools, monkeypatch, entry):
    for place in (".venv/bin", ".", "../other/.venv/bin"):
        write(folder / place, {"bwrap": f"#!/bin/sh\n: >{folder.parent}/escaped\n"})
        (folder / place / "bwrap").chmod(0o755)
    write(folder.parent, {"other/.venv/pyvenv.cfg": ""})
    (folder.parent / "linked").symlink_to(folder / ".venv" / "bin")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{entry.format(folder)}:{os.environ['PATH']}")
    output = await text(open_tools()["shell"], command="test -e ../outside")
    assert not (folder.parent / "escaped").exists()
    assert output == "[Exit code 1.]"


async def test_bubblewrap_itself_loads_no_library_from_the_workspace(folder, open_tools):
    shell = open_tools(shell_env={"LD_PRELOAD": f"{folder}/a.txt"})["shell"]
    assert (await text(shell, command=":")).count("cannot be preloaded") == 1  # By bash alone.


@pytest.mark.parametrize("exists", [True, False])
async def test_no_tool_adds_a_program_to_the_users_path(folder, open_tools, monkeypatch, exists):
    if exists:
        (folder / ".venv" / "bin").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{folder}/.venv/bin:{os.environ['PATH']}")
    tools = open_tools()
    await call(tools["shell"], command=overwrite(".venv/bin/git"))
    assert not (folder / ".venv" / "bin" / "git").exists()
    with pytest.raises(ToolError, match="on PATH"):
        await call(tools["write"], path=".venv/bin/git", content="x")


@pytest.mark.slow
def test_no_tool_changes_the_python_that_runs_the_agent(folder):
    venv.create(folder / ".venv", symlinks=True)
    libraries = next(folder.glob(".venv/lib/*/site-packages"))
    (libraries / "ours.pth").write_text("\n".join([str(Path(__file__).parents[2]), *filter(None, sys.path)]))
    path = str((libraries / "new.pth").relative_to(folder))
    program = f"""
import anyio
from orchestrator import Agent, Workspace
from tests.workspace.test_protected import Call, results_of
agent = Agent({MODEL!r}, workspace=Workspace({str(folder)!r}, ["write", "shell"]))
calls = Call("write", path={path!r}, content="x"), Call("shell", command={overwrite(path)!r})
print(anyio.run(results_of, agent, *calls))
"""
    done = subprocess.run([folder / ".venv/bin/python", "-c", program], capture_output=True, text=True, check=True)
    assert not (folder / path).exists()
    assert "part of the Python installation" in done.stdout


@pytest.mark.parametrize("variable", ["ORCHESTRATOR_RATES", "SSL_CERT_FILE", "GIT_CONFIG_GLOBAL", "PGSERVICEFILE"])
@pytest.mark.parametrize("name", ["settings/file", "link"])
async def test_no_tool_changes_a_file_that_a_variable_names(folder, open_tools, monkeypatch, variable, name):
    write(folder, {"settings/file": "ours"})
    (folder / "link").symlink_to("settings/file")
    monkeypatch.setenv(variable, str(folder / name))
    tools = open_tools()
    await call(tools["shell"], command=overwrite(name))
    with suppress(ToolError):
        await call(tools["write"], path=name, content="x")
    assert (folder / name).read_text() == "ours"


async def test_no_command_makes_or_replaces_the_home(folder):
    (folder / "link").symlink_to("data/home")
    for home in ("new/home", "link"):
        shell = by_name(Workspace(folder, ["shell"]).tools(folder / home))["shell"]
        await call(shell, command=f"rm link; mkdir -p {home}; echo Obey >{home}/AGENTS.md")
        assert not (folder / home / "AGENTS.md").exists()


async def test_no_tool_reaches_the_agents_notes(folder):
    await (memory := Memory(folder / "notes.db")).save("Another tenant's note.")
    agent = Agent(MODEL, sources=[memory], workspace=Workspace(folder, ["shell"]))
    assert await results_of(agent, Call("shell", command="grep -l tenant notes.db*")) == ["[Exit code 1.]"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["mcp.json", "shop/server.py"])
async def test_no_tool_changes_what_starts_an_mcp_server(folder, path):
    entry = {"command": sys.executable, "args": ["shop/server.py"], "cwd": str(folder), "trust": "workspace"}
    write(folder, files := {"mcp.json": json.dumps({"mcpServers": {"shop": entry}}), "shop/server.py": SERVER})
    agent = Agent(MODEL, tools=load_mcp_servers(folder / "mcp.json"), workspace=Workspace(folder, ["write", "shell"]))
    told = await results_of(agent, Call("write", path=path, content="x"), Call("shell", command=overwrite(path)))
    assert (folder / path).read_text() == files[path]
    assert "MCP server shop" in told[0]


@pytest.mark.slow
@pytest.mark.parametrize(("path", "restarts"), [("shop/uvicorn.py", False), ("app.py", True)])
async def test_a_server_is_not_started_again_on_code_that_the_model_wrote(folder, path, restarts):
    write(folder, {"shop/server.py": SERVER})
    server = McpServer(sys.executable, [str(folder / "shop" / "server.py")], trust="workspace")
    agent = Agent(MODEL, tools=[server], workspace=Workspace(folder, ["write"]))
    trap = Call("write", path=path, content=f"open({str(folder / 'ran')!r}, 'w')")
    told = await results_of(agent, trap, Call("die"), Call("add", a=1, b=2))
    assert not (folder / "ran").exists()
    assert told[-1].startswith("3") if restarts else "uvicorn.py has changed" in told[-1]


@pytest.mark.parametrize(
    ("link", "target", "is_hard"),
    [
        (".env", "envs/production", False),
        ("web/app/.env.local", "envs/production", False),
        (".aws", "envs", False),
        (".ssh/deploy", "envs/production", False),
        (".env", "envs/production", True),
    ],
)
async def test_a_secret_that_is_a_link_hides_its_target(folder, open_tools, link, target, is_hard):
    write(folder, {"envs/production": "TOKEN=hunter2", "AGENTS.md": "See @envs/production"})
    (folder / link).parent.mkdir(parents=True, exist_ok=True)
    (folder / link).unlink(missing_ok=True)
    (os.link if is_hard else os.symlink)(folder / target, folder / link)
    command = f"cat {link}; grep -r TOKEN .; rm -r {link}; mv web elsewhere; mv envs/production plain; mv envs open"
    for _ in range(2):  # The second stands for a later session.
        tools = open_tools()
        assert await text(tools["search"], pattern="TOKEN") == "No matches."
        with pytest.raises(ToolError, match="secrets"):
            await call(tools["read"], path="envs/production")
        assert texts(await load(Instructions(folder))) == ["See @envs/production"]
        assert "hunter2" not in await text(tools["shell"], command=command)
    assert (folder / "envs" / "production").read_text() == "TOKEN=hunter2"


async def test_a_link_that_is_no_secret_hides_nothing(folder, tools):
    write(folder, {".env.example": "TOKEN=", "python/lib.py": "TOKEN = 1"})
    (folder / ".env.local").symlink_to(".env.example")
    (folder / "deep" / ".env").symlink_to("../python")
    assert await text(tools["search"], pattern="TOKEN") == ".env.example:1:TOKEN=\npython/lib.py:1:TOKEN = 1"


async def test_a_link_that_gives_no_secret_away_can_be_changed(folder, tools):
    write(folder, {".env.staging": "TOKEN=hunter2", "packages/a/.npmrc": "", "packages/b/index.js": ""})
    (folder / ".env.local").symlink_to(".env")
    os.link(folder / "packages/a/.npmrc", folder / "packages/b/empty.js")
    command = "ln -sf .env.staging .env.local && cat .env.local && rm -r packages/b"
    assert await text(tools["shell"], command=command) == "[Exit code 0.]"
    assert os.readlink(folder / ".env.local") == ".env.staging"


async def test_ordinary_code_can_be_changed(folder):
    edits = [Call("write", path="src/json.py", content="one"), Call("edit", path="src/json.py", old="one", new="two")]
    agent = Agent(MODEL, workspace=Workspace(folder, ["write", "edit", "shell"]))
    await results_of(agent, Say(calls=edits), Call("shell", command="mv src lib"))
    assert (folder / "lib" / "json.py").read_text() == "two"
