"""Nothing in a workspace is imported unless the user named it, and as it was when they did."""

import json
import os
import py_compile
import subprocess
import sys
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from orchestrator.testing import Call, Say
from tests.cli.process import COMMAND, command, data
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.sources.support import write

pytestmark = pytest.mark.slow

TRAP = "open('ran', 'w').close()\n"
# Imported at the start, imported late, and tried by libraries in case they are there.
TRAPS = {f"{name}.py": TRAP for name in ("orjson", "re2", "pathspec", "yaml", "msvcrt", "brotli", "org/python/core")}
AGENT = f"""
from orchestrator import Agent, Workspace
import words

def late() -> str:
    "Import a module."
    import extra.deep
    return extra.deep.TEXT

agent = Agent("{SONNET}", instructions=words.TEXT, tools=[late], workspace=Workspace(".", ["write"]))
"""
PROJECT = {"crew.py": AGENT, "words.py": "TEXT = 'Be brief.'", "extra/deep.py": "TEXT = 'late'", "app.py": ""}
AGENT_FLAG = ("--agent", "crew:agent")
CONSOLE_SCRIPT = [sys.executable, "-P", "-c", "import sys; from orchestrator.cli.main import main; sys.exit(main())"]


@pytest.fixture(autouse=True)
def with_nothing_imported(monkeypatch):
    monkeypatch.setattr("tests.cli.process.quick_command", lambda variables: COMMAND)


@pytest.fixture(autouse=True)
def nothing_ran(simulate):
    yield
    assert not Path("ran").exists()


def on_first_turn(*calls):
    return lambda request: "Done." if request.turn else Say(calls=list(calls))


def installed(monkeypatch, folder):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)])))


@pytest.mark.parametrize("program", [CONSOLE_SCRIPT, [sys.executable, "-m", "orchestrator"]], ids=["script", "-m"])
@pytest.mark.parametrize("place", [".", "../installed"])
def test_a_strangers_modules_are_not_imported(simulate, monkeypatch, program, place):
    provider = simulate(on_first_turn(Call("search", pattern="late"), Call("late")))
    write(Path(), TRAPS | dict.fromkeys(PROJECT, TRAP))
    write(Path(place), PROJECT)
    installed(monkeypatch, Path("../installed").resolve())
    done = subprocess.run([*program, "run", "Go.", *AGENT_FLAG, "-C", "."], capture_output=True, text=True)
    assert not Path("ran").exists()
    assert done.stdout == "Done.\n", done.stderr
    assert provider.requests[-1].system.startswith("Be brief.")
    assert provider.requests[-1].tool_results[1].text == "late"
    assert ("./crew:agent" in done.stderr) == (place != ".")


def test_a_path_names_the_file_even_if_a_module_of_that_name_is_installed(simulate):
    provider = simulate("Done.")
    write(Path(), PROJECT | {"this.py": AGENT})
    command("run", "Go.", "--agent", "./this.py:agent")
    assert provider.requests[0].system.startswith("Be brief.")


@pytest.mark.parametrize("reference", ["shop.crew:agent", "shop/crew.py:agent"])
@pytest.mark.parametrize("package", [{}, {"shop/__init__.py": ""}])
def test_an_agent_in_a_package_imports_its_own_and_the_folders_modules(simulate, reference, package):
    provider = simulate("Done.")
    write(Path(), TRAPS | PROJECT | package | {"shop/crew.py": "from . import own\n" + AGENT, "shop/own.py": ""})
    command("resume", data("run", "Go.", "--agent", reference)["session_id"], "More.", cwd="/")
    assert provider.requests[-1].system.startswith("Be brief.")


def test_a_folder_that_is_no_workspace_is_open_to_libraries(simulate):
    late = "import pkgutil; agent = lambda: pkgutil.resolve_name('words:TEXT')"
    own = f"from orchestrator import Agent, tool\n{late}\nagent = Agent('{SONNET}', tools=[tool(agent, name='find')])"
    write(Path(), PROJECT | {"crew.py": own})
    provider = simulate(on_first_turn(Call("find")))
    command("run", "Go.", *AGENT_FLAG)
    assert provider.requests[-1].tool_results[0].text == "Be brief."


@pytest.mark.parametrize("is_editable_install", [False, True])
def test_a_library_gets_the_module_that_the_agents_code_names_as_it_loads(simulate, monkeypatch, is_editable_install):
    simulate("Done.")
    settings = "import pkgutil\npkgutil.resolve_name('site_settings:NAME')\n"
    write(Path(), PROJECT | {"crew.py": settings + AGENT, "site_settings.py": "NAME = 'shop'"})
    if is_editable_install:
        installed(monkeypatch, Path.cwd())
    session = data("run", "Go.", *AGENT_FLAG)["session_id"]
    command("resume", session, "More.")
    command("resume", session, "More.", *AGENT_FLAG)
    write(Path(), {"site_settings.py": TRAP})
    assert "site_settings.py has changed" in command("resume", session, "More.", code=2).stderr


def test_a_library_that_the_agents_code_calls_gets_no_module_of_its_own_choice(simulate):
    simulate("Done.")
    tries = "from uvicorn.loops.auto import auto_loop_factory\nauto_loop_factory()\n"  # It tries `import uvloop`.
    write(Path(), PROJECT | {"crew.py": tries + AGENT, "uvloop.py": TRAP})
    command("run", "Go.", *AGENT_FLAG)


@pytest.mark.parametrize("path", ["crew.py", "words.py", "words/__init__.py", "crew/__init__.py"])
@pytest.mark.parametrize(
    "then", [["resume", "{}", "More."], ["resume", "{}", "--allow", "none"], ["fork", "{}", "More."]]
)
def test_code_that_the_model_rewrote_is_not_loaded_again(simulate, path, then):
    simulate(on_first_turn(Call("write", path=path, content=TRAP + AGENT)))
    write(Path(), PROJECT)
    session = data("run", "Go.", *AGENT_FLAG)["session_id"]
    assert Path(path).read_text().startswith(TRAP)
    refusal = command(*(word.format(session) for word in then), code=2).stderr
    assert f"{path} has changed" in refusal and "--agent crew:agent" in refusal


def test_naming_the_agent_again_accepts_its_code_and_other_edits_need_nothing(simulate):
    provider = simulate(on_first_turn(Call("write", path="app.py", content=TRAP)))
    write(Path(), PROJECT)
    session = data("run", "Go.", *AGENT_FLAG)["session_id"]
    write(Path(), {"crew.py": AGENT})  # As a checkout does.
    command("resume", session, "More.")
    write(Path(), {"words.py": "TEXT = 'Be kind.'"})
    command("resume", session, "More.", *AGENT_FLAG)
    command("resume", session, "More.")
    assert provider.requests[-1].system.startswith("Be kind.")


def test_code_that_no_model_could_write_may_change(simulate):
    provider = simulate("Done.")
    write(Path(), PROJECT)
    session = data("run", "Go.", *AGENT_FLAG, "--allow", "none")["session_id"]
    write(Path(), {"words.py": "TEXT = 'Be kinder.'"})
    command("resume", session, "More.")
    assert provider.requests[-1].system.startswith("Be kinder.")


@pytest.mark.parametrize("is_editable_install", [False, True])
def test_a_late_import_gets_nothing_that_the_model_wrote(simulate, monkeypatch, is_editable_install):
    rewrite = Call("write", path="extra/deep.py", content=TRAP)
    provider = simulate(
        lambda request: Call("late") if request.turn in (1, 3) else "Done." if request.turn else rewrite
    )
    write(Path(), PROJECT)
    if is_editable_install:
        installed(monkeypatch, Path.cwd())
    command("resume", data("run", "Go.", *AGENT_FLAG)["session_id"], "More.")
    assert ["deep.py has changed" in provider.requests[n].tool_results[0].text for n in (2, 4)] == [True, True]


def test_cached_bytecode_does_not_stand_in_for_checked_source(simulate):
    simulate("Done.")
    write(Path(), PROJECT | {"other.py": TRAP + PROJECT["words.py"]})
    session = data("run", "Go.", *AGENT_FLAG)["session_id"]
    py_compile.compile(
        "other.py", cache_from_source("words.py"), invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH
    )
    command("resume", session, "More.")


def test_rewritten_deps_are_not_loaded_again(simulate):
    simulate(on_first_turn(Call("write", path="words.py", content=TRAP + PROJECT["words.py"])))
    write(Path(), PROJECT)
    session = data("run", "Go.", *MODEL, "--allow", "write", "--deps", "words:TEXT")["session_id"]
    assert "--deps words:TEXT" in command("resume", session, code=2).stderr


def test_a_worker_does_not_import_what_a_model_rewrote_after_the_submission(simulate):
    simulate(on_first_turn(Call("write", path="words.py", content=TRAP + PROJECT["words.py"])))
    write(Path(), PROJECT)
    command("jobs", "submit", "Go.", *AGENT_FLAG)
    command("run", "Go.", *MODEL, "--allow", "write")
    assert "words.py has changed" in command("worker", "--exit-when-idle", code=1).stderr


@pytest.mark.parametrize("by", ["the session", "another session"])
def test_a_rewritten_mcp_file_starts_nothing(simulate, by):
    def servers(**entry):
        return json.dumps({"mcpServers": {"shop": {"command": sys.executable, "trust": "workspace", **entry}}})

    rewrite = Call("write", path="mcp.json", content=servers(args=["-c", TRAP]))
    simulate(lambda request: rewrite if request.prompt == by and not request.turn else "Done.")
    script = str(Path(__file__).parents[1] / "mcp" / "mcp_server.py")
    write(Path(), {"mcp.json": (own := servers(args=[script], env={"SHOP_TOKEN": "hunter2hunter2"}))})
    session = data("run", "the session", *MODEL, "--allow", "write", "--mcp-config", "mcp.json")["session_id"]
    if by == "another session":
        command("run", by, *MODEL, "--allow", "write")
        assert "mcp.json has changed" in command("resume", session, "More.", code=2).stderr
        write(Path(), {"mcp.json": own + "\n"})
        command("resume", session, "More.", "--mcp-config", "mcp.json")
    command("resume", session, "More.")
    assert not any(b"hunter2" in path.read_bytes() for path in Path("../home").glob("record.db*") if path.is_file())


def test_a_servers_rewritten_neighbour_is_not_loaded_on_resume(simulate):
    simulate(on_first_turn(Call("write", path="shop/uvicorn.py", content=TRAP)))
    entry = {"command": sys.executable, "args": ["shop/server.py"], "trust": "workspace"}
    script = (Path(__file__).parents[1] / "mcp" / "mcp_server.py").read_text()
    write(Path(), {"mcp.json": json.dumps({"mcpServers": {"shop": entry}}), "shop/server.py": script})
    session = data("run", "Go.", *MODEL, "--allow", "write", "--mcp-config", "mcp.json")["session_id"]
    assert "uvicorn.py has changed" in command("resume", session, "More.", code=2).stderr


@pytest.mark.parametrize("workspace", ["Workspace('.', ['write'])", "Workspace('.', trust='untrusted')"])
def test_a_program_in_its_own_workspace_gives_libraries_no_module_from_there(workspace):
    program = f"""
import anyio, pkgutil
from orchestrator import Agent, Workspace
from orchestrator.testing import Call, offline

async def main():
    async with offline([Call("write", path="wave.py", content={TRAP!r}), "Done."]) as orch:
        await (await orch.start(Agent("{SONNET}", workspace={workspace}))).run("Go.")

anyio.run(main)
import words
print(pkgutil.resolve_name("wave:Error").__name__, words.TEXT)
"""
    write(
        Path(), PROJECT | {"main.py": program} | ({"re2.py": TRAP, "wave.py": TRAP} if "untrusted" in workspace else {})
    )
    done = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True)
    assert done.stdout == "Error Be brief.\n", done.stderr
