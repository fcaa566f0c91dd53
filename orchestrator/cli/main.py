"""The entry point: picks a command, and turns errors into messages and exit codes."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from actors.errors import OrchestratorError, UsageError
from orchestrator.cli.output import note

# A command's module is imported only when it runs. Its `configure_<command>(parser)` adds the arguments and sets
# `handler`, a function from the parsed arguments to an exit code.
COMMANDS = {
    "rates": ("rates", "sign, list, revoke and export rate cards"),
    "memory": ("memory", "list and delete the notes that agents have saved"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="orchestrator", description="Run LLM agents, many at once, under a dollar ceiling that holds."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            getattr(importlib.import_module(f"orchestrator.cli.{module}"), f"configure_{name}")(command)
    arguments = parser.parse_args(words or ["--help"])
    try:
        code: int = arguments.handler(arguments)
        sys.stdout.flush()
    except OrchestratorError as error:
        note(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return code
