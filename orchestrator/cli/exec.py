"""`orchestrator exec`: any program, unchanged, with a gateway between it and the providers."""

import argparse
import errno
import io
import os
import re
import shutil
import signal
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from actors.errors import OrchestratorError, UsageError
from orchestrator.cli.arguments import add_allowance_argument, add_ceiling_argument, add_tag_argument
from orchestrator.cli.child import ENDING_SIGNALS, Child, signals_to_receive
from orchestrator.cli.output import note, one_line
from orchestrator.cli.refusals import Refusals
from orchestrator.cli.running import cost_line, ending_of, exit_code, print_warnings
from orchestrator.cli.tracing import tracing_from_environment
from orchestrator.gateway.environment import DETOURS
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Result
from orchestrator.serialise import to_json
from orchestrator.task_groups import alongside

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from orchestrator.running.gateways import Gateway

NOTICE_SECONDS = 1.0

_EXAMPLE = "orchestrator exec --max-usd 5 -- python app.py"
_MAX_HELD_CHARACTERS = 65_536
_ABOUT = (
    "The program gets a throwaway key, and each SDK's usual variables point it at a gateway on loopback. "
    "This can't bind a program that has a key, a login or a base URL of its own, and it is no sandbox: the program "
    "can read and reach all that you can. The exit code is the program's, or 3 if a ceiling was spent, "
    "or 4 if one closed or a rate card was missing."
)
_WAS_STOPPED = "The program was stopped, since it went on retrying requests that were refused."
_NOTHING_CAME = (
    "No request came through the gateway. If the program called a model, it has a key, a login or a base URL of its "
    "own, and what it spent is neither limited nor counted here."
)


def configure_exec(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--max-usd USD | --allowance KEY) [options] -- COMMAND..."
    parser.epilog = _ABOUT
    add = parser.add_argument
    add_ceiling_argument(parser, help="a ceiling on what the program and its own children spend")
    add_allowance_argument(parser)
    add("--max-output-tokens", type=int, metavar="N", help="the cap for a request that names none (default: 32768)")
    add("--wait-seconds", type=float, metavar="N", help="the longest that a request waits for room (default: 240)")
    add_tag_argument(parser)
    add("--result", type=os.path.expanduser, metavar="FILE", help="write the outcome and cost as JSON; - is stdout")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    parser.set_defaults(handler=_exec)


def _exec(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UsageError(f"Name the program to run, as in: {_EXAMPLE}")
    if arguments.max_usd is None and arguments.allowance is None:
        raise UsageError(f"Give --max-usd or --allowance before the program's name, as in: {_EXAMPLE}")
    if arguments.result is not None:
        _check_result_file(arguments.result)
    with tracing_from_environment() as tracing:
        return anyio.run(_Execution(arguments, command).run, tracing)


class _Execution:
    """One run of the program: before it starts, while it runs, and the wait for its last replies."""

    def __init__(self, arguments: argparse.Namespace, command: Sequence[str]) -> None:
        self._arguments = arguments
        self._command = command
        self._child: Child | None = None
        self._interrupted_by: int | None = None
        self._gives_up: anyio.Event | None = None

    async def run(self, tracing: "TracerProvider | None") -> int:
        with anyio.open_signal_receiver(*signals_to_receive()) as signals, anyio.CancelScope() as whole:
            async with alongside(partial(self._listen, signals, whole)), Orchestrator(tracer_provider=tracing) as orch:
                return await self._run_in(orch)
        return 128 + (self._interrupted_by or signal.SIGINT)

    async def _listen(self, signals: AsyncIterator[signal.Signals], whole: anyio.CancelScope) -> None:
        async for number in signals:
            if self._child:
                await self._child.take(number)
            if number in ENDING_SIGNALS and (self._gives_up or not self._child):
                self._interrupted_by = number
                if self._gives_up:
                    self._gives_up.set()
                else:
                    whole.cancel()

    async def _run_in(self, orch: Orchestrator) -> int:
        arguments, refusals = self._arguments, Refusals()
        gateway = orch.gateway(
            max_usd=arguments.max_usd,
            allowance=None if arguments.allowance is None else await orch.allowance(arguments.allowance),
            tags=arguments.tags,
            max_output_tokens=arguments.max_output_tokens,
            wait_seconds=arguments.wait_seconds,
            on_refusal=lambda refusal: refusals.add(refusal, gateway.requests),
        )
        gateway.title = one_line(os.path.basename(self._command[0]), 80)  # Its arguments may hold a prompt or a key.
        has_ended = anyio.Event()
        async with alongside(partial(self._offer_to_give_up, orch, has_ended)), gateway:
            environment = gateway.environment()
            if left_out := [name for name in DETOURS if os.environ.get(name)]:
                note(f"warning: The program doesn't get {', '.join(left_out)}, which would lead past the gateway.")
            try:
                self._child = child = Child(self._command, environment)
            except OSError as error:
                return await self._not_started(gateway, error)
            with _holding_stderr():
                was_stopped = await _wait_for(child, refusals)
            has_ended.set()
            await orch.drain()  # Unlike leaving the gateway, this doesn't wait long for a provider that is silent.
        result = refusals.told_in(await gateway.result())
        if was_stopped:
            result = replace(result, warnings=(_WAS_STOPPED, *result.warnings))
        elif not (gateway.requests or result.warnings or result.message or self._interrupted_by):
            result = replace(result, warnings=(_NOTHING_CAME,))
        return self._report(result, child.status)

    async def _offer_to_give_up(self, orch: Orchestrator, has_ended: anyio.Event) -> None:
        await has_ended.wait()
        await anyio.sleep(NOTICE_SECONDS)  # Until then, a Ctrl-C was meant for the child.
        self._gives_up = anyio.Event()
        note("Waiting for the usage of requests in flight; Ctrl-C gives up, and leaves their cost unknown.")
        await self._gives_up.wait()
        await orch.engine.drain(0)

    async def _not_started(self, gateway: "Gateway", error: OSError) -> int:
        code, message = _why_not_started(self._command[0], error)
        note(f"error: {message}")
        result = replace(await gateway.result(), outcome="failed", reason="not_started", message=message)
        self._write_result(result, code)
        return code

    def _report(self, result: Result[Any], status: int) -> int:
        childs_code = code = status if status >= 0 else 128 - status
        print_warnings([result])
        if result.outcome != "completed":
            note(f"{ending_of(result)}: {result.message}")
            code = exit_code(result)
        elif self._interrupted_by and result.cost_usd is None:
            message = "The wait for the usage of requests in flight was given up."
            result = replace(result, outcome="cancelled", reason="cancelled", message=message)
            code = 128 + self._interrupted_by
        elif -status in ENDING_SIGNALS:
            result = replace(result, outcome="cancelled", reason="cancelled", message=_ending(status))
        elif status:
            result = replace(result, outcome="failed", reason="exit_code", message=_ending(status))
        note(cost_line(result))
        return code if self._write_result(result, childs_code) else code or 1

    def _write_result(self, result: Result[Any], childs_code: int) -> bool:
        try:
            if self._arguments.result is not None:
                fields = {name: getattr(result, name) for name in result.__dataclass_fields__}
                _write(self._arguments.result, to_json(fields | {"exit_code": childs_code}) + b"\n")
        except OrchestratorError as error:
            note(f"error: {error}")
            return False
        return True


async def _wait_for(child: Child, refusals: Refusals) -> bool:
    """Whether it had to be stopped."""
    with anyio.CancelScope() as waiting:

        async def watch() -> None:
            await refusals.keeps_retrying.wait()
            waiting.cancel()

        async with alongside(watch):
            await child.ended.wait()
    if waiting.cancelled_caught:
        await child.stop()
        await child.ended.wait()
    if waiting.cancelled_caught or child.status < 0:
        child.restore_terminal()
    return waiting.cancelled_caught


class _Held(io.StringIO):
    """The start of what was written to stderr."""

    def write(self, text: str) -> int:
        return super().write(text) if self.tell() < _MAX_HELD_CHARACTERS else len(text)


@contextmanager
def _holding_stderr() -> Iterator[None]:
    """Hold our warnings back while the child runs. It may be drawing a whole screen, or be in the middle of a line."""
    held = _Held()
    try:
        with redirect_stderr(held):
            yield
    finally:
        if text := held.getvalue():
            note(text.removesuffix("\n"))


def _ending(status: int) -> str:
    if status >= 0:
        return f"The program exited with code {status}."
    return f"The program was ended by signal {-status} ({signal.strsignal(-status)})."


def _why_not_started(name: str, error: OSError) -> tuple[int, str]:
    """The exit code that a shell would give, and a message, for a program that didn't start."""
    if error.errno == errno.ENOEXEC or (error.errno == errno.ENOENT and shutil.which(name)):
        advice = "If it is a script, check its #! line, or name its interpreter before it."
    elif error.errno == errno.ENOENT and ("=" in name or " " in name):
        advice = "Give the program and each argument as separate words, or use: sh -c 'A SHELL LINE'"
    elif error.errno == errno.ENOENT and os.path.isfile(name):
        advice = f"It isn't on PATH. Write ./{name}, or name its interpreter before it."
    elif error.errno == errno.ENOENT:
        advice = "Check its name, and PATH."
    else:
        advice = "Name a file that is executable, or put its interpreter before it."
    return 127 if error.errno == errno.ENOENT else 126, f"Can't run {name!r}: {error.strerror}. {advice}"


def _check_result_file(path: str) -> None:
    """Check that the result file can be written. An old result is emptied, so it can't pass for this run's, and no new
    file is left for the program to find."""
    if _descriptor(path) is not None:
        _write(path, b"")
    elif not os.path.lexists(path):
        _write(path, b"")
        os.unlink(path)
    elif os.path.isfile(path) or os.path.isdir(path) or not os.access(path, os.W_OK):  # Not a pipe.
        _write(path, b"")


def _descriptor(path: str) -> int | None:
    """The open file that a path names. Opened again, it would have a position of its own, and writes would overlap."""
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", path)
    return int(numbered[1]) if numbered else {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}.get(path)


def _write(path: str, data: bytes) -> None:
    descriptor = _descriptor(path)
    try:
        with open(path if descriptor is None else descriptor, "wb", closefd=descriptor is None) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"Can't write the result to {path!r}: {error.strerror}. Give --result another file.") from None
