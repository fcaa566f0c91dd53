"""The workspace's shell tool: one command, bounded in time and output, that leaves nothing running."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from actors.messages import Tier
from orchestrator import log
from orchestrator.files.environments import ACTIVE_VARIABLES
from orchestrator.threads import in_tool_thread
from orchestrator.tools.function import tool
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput
from orchestrator.workspace.boundary import Boundary
from orchestrator.workspace.sandbox import find_bubblewrap, sandbox_options
from orchestrator.workspace.survey import Survey, put_right, survey

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", *ACTIVE_VARIABLES)
_NOTICE_BYTES = 120
_MAX_COMMAND_BYTES = 100_000
_DRAIN_SECONDS = 1
_MAX_UNDONE_SHOWN = 5


def shell_tool(
    boundary: Boundary, trust: Tier, *, seconds: float, network: bool, readable: Sequence[Path], env: Mapping[str, str]
) -> Tool[Any]:
    bubblewrap = find_bubblewrap(boundary.root)

    async def run_sandboxed(program: str, argv: list[str], output: "_Output", undone: list[str]) -> int | None:
        found = await in_tool_thread(survey, boundary)
        with contextlib.ExitStack() as stack:
            options, descriptors = sandbox_options(boundary, found, network, readable, stack)
            info = stack.enter_context(tempfile.TemporaryFile())
            options += ["--info-fd", str(info.fileno())]
            environment = {**_environment(), "HOME": "/tmp/home", **env}
            # Bubblewrap itself runs outside the sandbox, and must load no library from the workspace.
            for name in [name for name in environment if name.startswith("LD_")]:
                options += ["--setenv", name, environment.pop(name)]
            try:
                argv = [program, *options, "--", *argv]
                return await _run(argv, boundary.root, environment, [*descriptors, info.fileno()], seconds, output)
            finally:
                with anyio.CancelScope(shield=True):
                    info.seek(0)
                    undone += await in_tool_thread(_clear_up, info.read(), boundary, found)
                if undone:
                    log.warn("command_partly_undone", first=undone[0], count=len(undone))

    # With the network, one command could save anyone's text where a later session takes it for instructions.
    @tool(approval=lambda ctx: bubblewrap is None or network or ctx.tier == "untrusted", trust=trust)
    async def shell(ctx: ToolContext, command: str) -> ToolOutput:
        if "\0" in command or len(command.encode()) > _MAX_COMMAND_BYTES:
            raise ToolError(f"A command has at most {_MAX_COMMAND_BYTES:,} bytes, and no NUL.")
        argv = ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", "-c", "--", command]
        output = _Output(max(ctx.max_result_bytes - _NOTICE_BYTES, 32))
        undone: list[str] = []
        try:
            if bubblewrap:
                status = await run_sandboxed(bubblewrap, argv, output, undone)
            else:
                status = await _run(argv, boundary.root, {**_environment(), **env}, [], seconds, output)
        except OSError as error:
            raise ToolError(f"The command could not be run: {error.strerror}.") from None
        ending = f"Stopped at the limit of {seconds:g} seconds." if status is None else f"Exit code {status}."
        notices = "".join(f"\n[{notice}]" for notice in (*undone[:_MAX_UNDONE_SHOWN], ending))
        # A failing test run is an answer, not a broken call. What came over the network may be anyone's text.
        return ToolOutput(
            f"{output.text()}{notices}".lstrip("\n"),
            tier="untrusted" if bubblewrap and network else None,
            is_error=status is None,
        )

    description = f"Run a command in a new shell in the workspace, with no input, for up to {seconds:g} seconds."
    if bubblewrap:
        description += " Only the workspace is writable, and .git is not." + " There is no network." * (not network)
    return replace(shell, spec=replace(shell.spec, description=description))


def _environment() -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return inherited | {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_TERMINAL_PROMPT": "0"}


class _Output:
    """A buffer that keeps the beginning and the end of a stream."""

    def __init__(self, max_bytes: int) -> None:
        self._half = max_bytes // 2
        self._head = self._tail = b""
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-self._half :]

    def text(self) -> str:
        left_out = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{left_out:,} bytes left out]\n".encode() if left_out else b""
        # Each bad byte becomes one "?", so the text is no larger than its bytes.
        text = (self._head + gap + self._tail).decode(errors="surrogateescape")
        return text.encode(errors="replace").decode().removesuffix("\n")


async def _run(
    argv: list[str], folder: Path, environment: dict[str, str], descriptors: list[int], seconds: float, output: _Output
) -> int | None:
    """The exit code, or None if time ran out."""
    # Not anyio.open_process: trio spawns from a passing thread, and bubblewrap dies with the thread that started it.
    process = subprocess.Popen(
        argv,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=descriptors,
        start_new_session=True,
    )
    assert process.stdout
    status = None
    with process.stdout as pipe:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_collect, pipe.fileno(), output)
            try:
                with anyio.move_on_after(seconds):
                    status = await _wait(process)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with anyio.move_on_after(_DRAIN_SECONDS, shield=True):
                    await _wait(process)
            # A process that left the group may still hold the pipe.
            tasks.cancel_scope.deadline = anyio.current_time() + _DRAIN_SECONDS
    return status


async def _wait(process: "subprocess.Popen[bytes]") -> int:
    pause = 0.001
    while (status := process.poll()) is None:
        await anyio.sleep(pause)
        pause = min(pause * 2, 0.05)
    return status


def _clear_up(info: bytes, boundary: Boundary, found: Survey) -> list[str]:
    """First wait for the killed sandbox's first process, which the kernel ends only after all the others."""
    first = re.search(rb'"child-pid": *(\d+)', info)
    deadline = time.monotonic() + _DRAIN_SECONDS
    with contextlib.suppress(OSError):
        while first and time.monotonic() < deadline:
            if b"\nState:\tZ" in Path("/proc", first[1].decode(), "status").read_bytes():
                break
            time.sleep(0.001)
    return put_right(boundary, found)


async def _collect(pipe: int, output: _Output) -> None:
    while True:
        await anyio.wait_readable(pipe)
        if not (chunk := os.read(pipe, 64 * 1024)):
            return
        output.add(chunk)
