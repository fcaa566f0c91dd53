import os
import shutil
import socket
import subprocess

import anyio
import pytest

from orchestrator.workspace import WorkspaceLimits
from tests.parts import program_path
from tests.tools.calling import call, context, text

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def bubblewrap():
    program_path("bwrap")


@pytest.fixture(params=["sandboxed", "bare"])
def open_shell(request, open_tools, monkeypatch, tmp_path):
    if request.param == "bare":
        broken = tmp_path / "bin" / "bwrap"
        broken.parent.mkdir()
        broken.symlink_to(shutil.which("false"))
        monkeypatch.setenv("PATH", f"{broken.parent}:{os.environ['PATH']}")

    def open_shell(**options):
        shell = open_tools(**options)["shell"]
        assert shell.needs_approval(context(), {}) == (request.param == "bare"), "These tests need bubblewrap"
        return shell

    return open_shell


async def test_command_gives_both_streams_and_its_exit_code(open_shell):
    output = await call(open_shell(), command="cat a.txt; cat; printf 'bad \\377\\n' >&2; exit 3")
    assert (output.text, output.is_error) == ("one\ntwo\nbad ?\n[Exit code 3.]", False)


async def test_environment_has_no_keys(open_shell, monkeypatch):
    monkeypatch.setenv("ANY_NAME", "SECRET")
    output = await text(open_shell(shell_env={"COLOUR": "red"}), command="env")
    assert "COLOUR=red" in output
    assert "SECRET" not in output
    assert "ORCHESTRATOR" not in output


async def test_long_output_keeps_both_ends(open_shell):
    output = await text(open_shell(), context(max_result_bytes=1000), command="seq 200000")
    assert len(output) <= 1000
    assert output.startswith("1\n2\n")
    assert "bytes left out" in output
    assert output.endswith("200000\n[Exit code 0.]")


async def test_endless_command_stops_at_the_time_limit(open_shell):
    output = await call(open_shell(limits=WorkspaceLimits(shell_seconds=0.1)), command="yes")
    assert output.is_error
    assert output.text.endswith("[Stopped at the limit of 0.1 seconds.]")


@pytest.mark.parametrize("ending", ["wait", "exit"])
async def test_nothing_outlives_a_cancelled_or_finished_command(open_shell, folder, tmp_path, ending):
    """A background process holds a pipe open, so the pipe's end shows that it died."""
    (tmp_path / "pipes").mkdir()
    os.mkfifo(path := tmp_path / "pipes" / "alive")
    shell = open_shell(shell_readable=[path.parent])
    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: call(shell, command=f"exec 3>{path}; sleep 100 & echo >&3; {ending}"))
            await anyio.wait_readable(pipe)
            assert os.read(pipe, 1) == b"\n"
            if ending == "wait":
                tasks.cancel_scope.cancel()
        await anyio.wait_readable(pipe)
    assert os.read(pipe, 1) == b""
    os.close(pipe)


async def test_sandbox_hides_secrets_the_home_the_record_and_other_processes(folder, tools):
    (folder / ".git" / "config").write_text("[remote]\nurl = https://me:SECRET@shop.test/x\n")
    command = f"grep -r SECRET . ..; test -e /proc/{os.getpid()}/environ && echo parent; cat a.txt"
    assert await text(tools["shell"], command=command) == "one\ntwo\n[Exit code 0.]"
    await call(tools["shell"], command="mv deep moved; mv .env plain; mv data elsewhere")
    assert await text(tools["shell"], command="grep -r SECRET .") == "[Exit code 1.]"
    assert await text(tools["search"], pattern="SECRET") == "No matches."
    assert (folder / "data" / "runs.db").read_text() == (folder / ".env").read_text() == "SECRET\n"


async def test_sandbox_writes_only_to_the_workspace(folder, tools):
    await call(tools["shell"], command="for f in new ../outside .git/HEAD .env data/home/notes; do echo x >$f; done")
    assert (folder / "new").read_text() == "x\n"
    assert all((folder / name).read_text() != "x\n" for name in ("../outside", ".git/HEAD", ".env", "data/home/notes"))


async def test_readable_folder_is_read_only_and_still_hides_the_home(folder, open_tools):
    shell = open_tools(shell_readable=[folder.parent])["shell"]
    assert await text(shell, command="grep -rl SECRET ..; test -w ../outside") == "../outside\n[Exit code 1.]"


async def test_git_can_read_its_repository_in_the_sandbox(folder, tools):
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    assert await text(tools["shell"], command="git status -s a.txt") == "?? a.txt\n[Exit code 0.]"


async def test_network_is_off_unless_asked_for_and_then_lowers_trust(open_tools):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f": </dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        closed = await call(open_tools()["shell"], command=command)
        opened = await call(open_tools(shell_network=True)["shell"], command=command)
    assert (closed.text.endswith("[Exit code 1.]"), closed.tier) == (True, None)
    assert (opened.text, opened.tier) == ("[Exit code 0.]", "untrusted")
