"""The entry point: picks a command, and turns errors into messages and exit codes."""

import argparse
import gc
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from actors.errors import OrchestratorError
from orchestrator.cli.failures import report, say_failure
from orchestrator.cli.output import note, plain_warnings, reserved_stdout, say
from orchestrator.cli.reading import noting_if_it_reads

# A command's module is imported only when it runs. Its `configure_<command>(parser)` adds the arguments and sets
# `handler`, a function from the parsed arguments to an exit code.
COMMANDS = {
    "demo": ("demo", "see a ceiling hold, with no key and no network"),
    "exec": ("exec", "run any program, unchanged, under a ceiling"),
    "run": ("run", "run an agent on a prompt, in a new session"),
    "resume": ("run", "go on with a recorded session"),
    "fork": ("fork", "run one fork of a session for each prompt, in parallel"),
    "chat": ("chat", "talk with an agent in the terminal"),
    "context": ("context", "show what fills a session's window, or what a folder would give"),
    "compact": ("context", "replace a session's older messages with a lossy summary"),
    "approvals": ("approvals", "list, approve and deny the tool calls that wait"),
    "waits": ("waits", "list the tool calls that wait for a delivery, a time or a decision"),
    "deliver": ("waits", "give a suspended tool call its result"),
    "sessions": ("sessions", "list recorded sessions and their cost"),
    "show": ("show", "print a session's transcript, with its sub-agents and its edits"),
    "replay": ("sessions", "verify a session's ledger and work its cost out again"),
    "reconcile": ("reconcile", "list lost requests, and sign a write-off or their usage"),
    "erase": ("erase", "remove a session's transcript for good, and keep its accounts"),
    "jobs": ("jobs", "submit, list, show, watch and cancel jobs, and print their results"),
    "worker": ("worker", "run the jobs that wait in the record"),
    "serve": ("serve", "offer agents over HTTP, and run jobs"),
    "gateway": ("gateway", "put other programs' requests to providers under allowances, as a service"),
    "api-keys": ("api_keys", "create, list and revoke the gateway's API keys"),
    "allowances": ("allowances", "set and list allowances"),
    "spend": ("spend", "show verified spend by allowance, model, day, API key, tag or request"),
    "report": ("report", "show cost by agent and model, as text or as a page"),
    "rates": ("rates", "sign, list, revoke and export rate cards"),
    "memory": ("memory", "list and delete the notes that agents have saved"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. With no `argv` it owns the process, and takes over the standard streams and the collector."""
    words = list(sys.argv[1:] if argv is None else argv)
    output_format = _format_asked_for(words)
    if argv is None:
        _prepare_streams()
        gc.set_threshold(50_000)  # By default, walking 10,000 live agents takes half of the CPU.
    with ExitStack() as stack:
        try:
            try:
                arguments = _parse(words, output_format)
            finally:
                # Collecting our modules at exit is a tenth of a short command. No code of the user's is loaded yet.
                if argv is None:
                    gc.freeze()
            if output_format != "text" or getattr(arguments, "reserves_stdout", False):
                stack.enter_context(reserved_stdout(for_good=argv is None))
            stack.enter_context(plain_warnings())
            stack.enter_context(noting_if_it_reads(arguments))
            code: int = arguments.handler(arguments)
            sys.stdout.flush()
        except (OrchestratorError, KeyboardInterrupt) as error:
            return report(error, output_format)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except Exception as error:
            say_failure(output_format, "failed", "internal_error", f"{type(error).__name__}. See stderr.")
            raise
    return code


def _parse(words: list[str], output_format: str) -> argparse.Namespace:
    class Parser(argparse.ArgumentParser):
        """An argument parser with this command's form of error."""

        def error(self, message: str) -> NoReturn:
            if re.match(r"argument --max-usd\S*: (expected one argument|.* Got '[^\W\d_])", message):
                message = f"{message.removesuffix('.')}. A shell drops an unquoted $5, so write 5"
            note(f"error: {message.removesuffix('.')}. See: {self.prog} --help")
            say_failure(output_format, "failed", "bad_usage", message)
            self.exit(2)

    parser = Parser(prog="orchestrator", description="Run LLM agents, many at once, under a dollar ceiling that holds.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    words = _command_first([*words[1:], "--help"] if words[:1] in ([], ["help"]) else words)
    for name in [words[0]] if words[0] in COMMANDS else COMMANDS:
        commands.add_parser(name, help=COMMANDS[name][1], description=COMMANDS[name][1], allow_abbrev=False)
    if words[0].startswith("-"):
        if words[0] not in ("-h", "--help", "--version", "--") and not COMMANDS.keys().isdisjoint(words):
            parser.error(f"Put {words[0].partition('=')[0]} after the command's name")
        return parser.parse_args(words)
    name, *words = words
    if name not in COMMANDS:
        import difflib

        alike = difflib.get_close_matches(name.lower(), COMMANDS, 1)
        parser.error(f"There is no command {name!r}{f'; the nearest is {alike[0]}' if alike else ''}")
    command = commands.choices[name]
    module = importlib.import_module(f"orchestrator.cli.{COMMANDS[name][0]}")
    getattr(module, f"configure_{name.replace('-', '_')}")(command)
    for actions in command._actions:  # noqa: SLF001 - argparse has no public way to list a parser's commands.
        if isinstance(actions, argparse._SubParsersAction):  # noqa: SLF001
            words = _command_first(words)
            if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
                words = ["list", *words]
            if words[0] not in actions.choices:
                return command.parse_args(words)
            command, words = actions.choices[words[0]], words[1:]
    command.set_defaults(command_name=command.prog.partition(" ")[2])
    arguments, left_over = command.parse_known_args(words)
    # In `resume ID --max-usd 1 PROMPT`, argparse has closed the positionals before it reaches the last.
    if left_over and name != "exec":
        arguments, left_over = command.parse_known_intermixed_args(words)
    if left_over:
        is_prompt = hasattr(arguments, "prompt") and not left_over[0].startswith("-")
        command.error(f"unrecognized arguments: {' '.join(left_over)}{'. Put the prompt in quotes' * is_prompt}")
    return arguments


def _command_first(words: list[str]) -> list[str]:
    """Move a leading --output-format to after the command or the action that it belongs to."""
    if not (words and words[0].startswith("--output-format")):
        return words
    length = 1 if "=" in words[0] else 2
    flag, rest = words[:length], words[length:]
    return words if not rest or rest[0].startswith("-") else [rest[0], *flag, *rest[1:]]


class _Version(argparse.Action):
    """The action of `--version`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        say(f"orchestrator {version('actor-orchestrator')}")
        parser.exit()


def _format_asked_for(words: list[str]) -> str:
    """Read apart from the other arguments, so that an error in those can be JSON too."""
    if _command_first(words)[:1] == ["exec"]:  # stdout is its child's, and so is any --output-format.
        return "text"
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--output-format", nargs="?", type=str.lower)
    return parser.parse_known_args(words)[0].output_format or "text"


def _prepare_streams() -> None:
    """Point closed streams at /dev/null, or the next file to be opened, such as the record, would take their place."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if (stream := getattr(sys, name)) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", encoding="utf-8"))
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
